"""What must hold on a GPU. `make gpu-check` runs it there, and pytest on a simulated one.

Only our dependencies are imported. Each check has a process of its own, forked before CUDA has
started, and gets the local and the TCP address of one server of photos with classes.
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import tempfile
import traceback
import warnings

import numpy as np
import torch

from loader_client import ZmqDataset, ops
from loader_client.delivery.cuda import QUEUED_BATCHES
from loader_server import build_store

CHAIN = [ops.RandomResizedCrop(64), ops.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
MIXED = [
    *CHAIN,
    ops.RandomErasing(value="random"),
    ops.RandomErasing(value=(1, 2, 3)),
    ops.RandomChoice([ops.MixUp(), ops.CutMix()]),
]
SMALL = {"batch_size": 2, "indices": range(40), "shuffle": True}
BUSY_CYCLES = 4_000_000
_PATIENCE = 60
CHECKS = []


class NotRun(Exception):
    """This machine cannot run the check."""


def check(function):
    CHECKS.append(function)
    return function


def run(function, *addresses, within=contextlib.nullcontext):
    """Returns `passed`, or the reason after `not run:` or `FAILED:`."""

    def child():
        torch.set_num_threads(1)
        warnings.simplefilter("error", UserWarning)
        try:
            with within():
                function(*addresses)
            theirs.send("passed")
        except NotRun as reason:
            theirs.send(f"not run: {reason}")
        except BaseException:
            theirs.send(f"FAILED: {traceback.format_exc()}")

    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    with ours:
        with theirs:
            process.start()
        try:
            return ours.recv() if ours.poll(_PATIENCE) else f"FAILED: no end in {_PATIENCE} s"
        except EOFError:
            return "FAILED: its process died"
        finally:
            process.kill()
            process.join()


def _slots(ds):
    return ds._session.fetcher.connection.links[0].slots


def bytes_of(batch):
    return {
        key: (
            tensor.dtype,
            tensor.shape,
            tensor.numel() and tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes(),
        )
        for key, tensor in batch.items()
    }


def _equals_the_cpus(ds, address, chain=CHAIN, **options):
    """The GPU lags, so a slot or a block that is reused too early shows."""
    kept = []
    for batch in itertools.chain(ds, ds):
        assert all(tensor.is_cuda for tensor in batch.values())
        torch.cuda._sleep(BUSY_CYCLES)
        kept.append({key: tensor.clone() for key, tensor in batch.items()})
    assert kept[0]["image"].is_contiguous(
        memory_format=options.get("memory_format", torch.contiguous_format)
    )
    with ZmqDataset(address, chain, **SMALL, **options) as plain:
        for ours, wanted in zip(kept, itertools.chain(plain, plain), strict=True):
            assert bytes_of(ours) == bytes_of(wanted), (chain, options)


@check
def batches_equal_those_on_the_cpu(local, remote):
    for address, (chain, options) in itertools.product(
        (local, remote),
        [
            (CHAIN, {}),
            (CHAIN, {"dtype": torch.bfloat16, "memory_format": torch.channels_last}),
            (CHAIN[:1], {"dtype": torch.uint8}),
            (MIXED, {"dtype": torch.float16}),
            (MIXED, {"memory_format": torch.channels_last}),
            ([CHAIN[0], ops.RandomErasing(value="random"), CHAIN[1]], {}),
        ],
    ):
        with ZmqDataset(address, chain, device="cuda", **SMALL, **options) as ds:
            _equals_the_cpus(ds, local, chain, **options)
            assert ds.stats()["copied_batches"] == 0, (address, chain, ds.stats())


@check
def no_batch_is_copied_when_passes_are_left_early(local, remote):
    with ZmqDataset(local, CHAIN, device="cuda", prefetch=3, **SMALL) as ds:
        for _ in range(4):
            for _ in itertools.islice(ds, 4):
                torch.cuda._sleep(BUSY_CYCLES)
                _wait_for_the_window(ds)
        assert ds.stats()["copied_batches"] == 0, ds.stats()


def _wait_for_the_window(ds):
    while ds._session.fetcher.connection.links[0].asks:
        with ds._session.lock:
            ds._session.fetcher.connection.wait(0.01)


@check
def masks_and_deep_pixels_equal_those_on_the_cpu(local, remote):
    rng = np.random.default_rng(0)
    samples = [
        {
            "image": rng.integers(65536, size=(30, 41, 5), dtype=np.uint16),
            "right": rng.integers(256, size=(30, 41, 3), dtype=np.uint8),
            "mask": rng.integers(300 if number < 4 else 256, size=(30, 41)),
            "box_masks": rng.random((number % 3, 30, 41)) < 0.5,
        }
        for number in range(40)
    ]
    chain = [ops.RandomCrop((24, 37)), ops.InstanceMasks()]
    with tempfile.TemporaryDirectory() as folder:
        store = build_store(samples, folder, kinds={"right": "extra_image"}, workers=1)
        with ZmqDataset(store, chain, device="cuda", **SMALL) as ds:
            _equals_the_cpus(ds, store, chain)


@check
def a_quarter_of_the_bytes_travel(local, remote):
    with ZmqDataset(local, MIXED, device="cuda") as ds, ZmqDataset(local, MIXED) as plain:
        assert next(iter(ds))["image"].dtype == torch.float32
        assert _slots(ds).size < _slots(plain).size / 3.9


@check
def a_dataset_can_be_made_before_a_fork(local, remote):
    with ZmqDataset(local, CHAIN, device="cuda", **SMALL) as ds:
        assert len(ds) == 20 and ds.state_dict() and not torch.cuda.is_initialized()
        outcome = run(lambda: _equals_the_cpus(ds, local))
        assert outcome == "passed", outcome


@check
def another_gpu_leaves_the_first_untouched(local, remote):
    if torch.cuda.device_count() < 2:
        raise NotRun("it needs two GPUs")
    for address in (local, remote):
        with ZmqDataset(address, CHAIN, device="cuda:1", **SMALL) as ds:
            assert {each.device.index for batch in ds for each in batch.values()} == {1}
    with ZmqDataset(local, CHAIN, device="cuda", **SMALL) as ds:
        torch.cuda.set_device(1)  # As Lightning does, after the dataset was made.
        assert {each.device.index for batch in ds for each in batch.values()} == {1}
    assert not torch._C._cuda_hasPrimaryContext(0)


@check
def a_pass_after_inference_mode_can_train(local, remote):
    with ZmqDataset(local, CHAIN, device="cuda", **SMALL) as ds:
        looked_ahead = 0
        while looked_ahead < 3:
            with torch.inference_mode():
                for _ in ds:
                    ds.labels()  # A round trip, in which the next batch arrives.
            looked_ahead += bool((ahead := ds._session.fetcher.ready()) and ahead.upload)
            assert not any(each.is_inference() for batch in ds for each in batch.values())


@check
def a_slot_is_pinned_from_its_first_use_to_the_end(local, remote):
    with ZmqDataset(local, CHAIN, device="cuda", prefetch=20, **SMALL) as ds:
        next(iter(ds))
        ring = np.frombuffer(_slots(ds).memory, np.uint8).reshape(_slots(ds).count, -1)
        assert 1 <= sum(torch.from_numpy(slot).is_pinned() for slot in ring) <= 2
    gc.collect()
    assert not any(torch.from_numpy(slot).is_pinned() for slot in ring)


@check
def few_batches_queue_on_the_gpu(local, remote):
    with ZmqDataset(local, CHAIN, device="cuda", **SMALL) as ds:
        steps = []
        for _ in itertools.chain(ds, ds):
            assert sum(not step.query() for step in steps) <= QUEUED_BATCHES + 1
            torch.cuda._sleep(10 * BUSY_CYCLES)
            steps.append(torch.cuda.Event())
            steps[-1].record()
        assert sum(not step.query() for step in steps) > 1, "the trainer was made to wait"


@check
def a_failed_pinning_is_a_warning_and_changes_no_batch(local, remote):
    with ZmqDataset(local, CHAIN, device="cuda", **SMALL) as ds:
        # CUDA refuses to pin what is pinned already.
        ring = np.frombuffer(_slots(ds).memory, np.uint8)
        torch.cuda.init()
        assert not int(torch.cuda.cudart().cudaHostRegister(ring.ctypes.data, len(ring), 0))
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            _equals_the_cpus(ds, local)
        assert sum("cannot be pinned" in str(each.message) for each in said) == 1
        assert ds.stats()["copied_batches"] >= 40


@check
def close_frees_everything_after_a_cuda_error(local, remote):
    def held():
        links = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
        return {link for link in links if "memfd:loader" in link or "/readers/" in link}

    before, ds = held(), ZmqDataset(local, CHAIN, device="cuda", **SMALL)
    next(iter(ds))
    assert held() - before
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # CUDA prints the failure that we cause here.
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]
        torch.cuda.synchronize()
        raise AssertionError("no CUDA error could be caused")
    with contextlib.suppress(RuntimeError):
        ds.close()
    gc.collect()
    assert held() <= before
