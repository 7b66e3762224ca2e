"""A batch in the trainer's hands never changes, and slots leave nothing behind."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from loader_client import DataLoader
from loader_client.dropin.parcels import Arena, SlotWriter
from tests.gpu.checks import run

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
WIDTH = 20_000


class Numbers(torch.utils.data.Dataset):
    """Each sample is filled with its index, and is large enough for a slot."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.full((WIDTH,), index, dtype=torch.int32), index


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return map(Numbers().__getitem__, range(worker.id, 32, worker.num_workers))


def loader_of(dataset=None, **options):
    options = {"batch_size": 2, "num_workers": 2, "cache": None} | options
    return DataLoader(Numbers() if dataset is None else dataset, **options)


def is_intact(batch):
    values, indices = batch
    return bool((values == indices[:, None]).all())


def is_in_slot(batch):
    address = batch[0].data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= address < end:
            return "memfd:loader" in line


def slot_files():
    """Return the count of descriptors, of mappings and of bytes that slots take."""
    sizes = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:loader" in os.readlink(path):
                sizes.append((path.stat().st_ino, 512 * path.stat().st_blocks))
    mappings = Path("/proc/self/maps").read_text().count("memfd:loader")
    return len(sizes), mappings, sum(dict(sizes).values())


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Numbers(), {"shuffle": True, "persistent_workers": True}),
        (Numbers(), {"shuffle": True, "in_order": False}),
        (Streamed(), {}),
    ],
)
def test_kept_batches_outlast_whole_and_dropped_passes(dataset, options):
    if "in_order" in options and torch.__version__ < "2.6":
        pytest.skip("torch lacks in_order")
    loader, kept = loader_of(dataset, **options), []
    for length in (3, None, 5, None):
        for number, batch in enumerate(itertools.islice(loader, length)):
            assert is_intact(batch)
            if number == 2:
                kept.append(batch)
    assert all(map(is_intact, kept)) and is_in_slot(kept[0]) and is_in_slot(kept[1])


def test_a_trainer_can_keep_every_batch():
    loader = loader_of(shuffle=True)
    kept = [*loader, *loader]
    assert len(kept) == 32 and all(map(is_intact, kept))
    assert sum(map(is_in_slot, kept)) == 12
    del kept
    assert all(map(is_in_slot, loader))


def test_two_live_passes_of_one_loader():
    loader = loader_of(shuffle=True)
    for _ in range(2):
        for pair in zip(loader, loader, strict=True):
            assert all(map(is_intact, pair)) and all(map(is_in_slot, pair))


def test_a_killed_worker_costs_no_slot_and_changes_no_batch():
    loader = loader_of(shuffle=True, num_workers=1)
    kept = next(iter(loader))
    for _ in range(3):
        batches = iter(loader)
        next(batches)
        batches._timeout = 0.1  # torch would look after its workers only every five seconds.
        with pytest.raises(RuntimeError, match="DataLoader worker"):
            os.kill(batches._workers[0].pid, signal.SIGKILL)
            batches._workers[0].join()
            list(batches)
        batches._shutdown_workers()
    assert all(is_intact(batch) and is_in_slot(batch) for batch in loader) and is_intact(kept)


def test_a_fork_and_its_parent_leave_each_others_batches_alone():
    loader = loader_of(shuffle=True, num_workers=1)
    inherited = [next(iter(loader))]
    ours, theirs = multiprocessing.Pipe()

    def child():
        theirs.recv()
        theirs.send(all(map(is_intact, loader)) and is_intact(inherited[0]))

    process = multiprocessing.get_context("fork").Process(target=child)
    with ours, theirs:
        process.start()
        inherited.clear()
        kept = list(itertools.islice(loader, 4))
        ours.send("go")
        assert ours.poll(60) and ours.recv()
        process.join()
    assert all(map(is_intact, kept))


def test_a_batch_that_the_worker_keeps_is_not_overwritten():
    earlier = []

    def collate(samples):
        earlier.append(torch.utils.data.default_collate(samples))
        return earlier[-1], all(map(is_intact, earlier))

    assert all(is_intact(batch) and kept for batch, kept in loader_of(collate_fn=collate))


def test_other_memory_is_never_taken_for_an_outgrown_mapping():
    writer = SlotWriter(Arena(1, 1), 0)
    address = writer.take(1 << 20).ctypes.data
    writer.take(1 << 22)
    maps = Path("/proc/self/maps").read_text().splitlines()
    is_mapped = any(line.startswith(f"{address:x}-") and "memfd:loader" in line for line in maps)
    assert is_mapped or writer.offset_of(address) is None


def test_batches_that_grow_and_read_only_arrays_arrive_as_under_torch():
    def collate(samples):
        size = 1 << 14 + samples[0][1] // 8
        return np.frombuffer(bytes([samples[0][1]]) * size, np.uint8)

    for number, array in enumerate(loader_of(collate_fn=collate)):
        assert array.flags.writeable and (array == 2 * number).all()


@pytest.mark.parametrize("persistent", [False, True])
def test_slots_do_not_grow_and_end_with_their_loader(persistent):
    before, loader = slot_files(), loader_of(persistent_workers=persistent, num_workers=1)
    descriptors = []
    for _ in range(7):
        assert all(map(is_intact, loader))
        # How soon the last slot is made depends on timing, and their number is checked below.
        descriptors.append(len(os.listdir("/proc/self/fd")) - slot_files()[0])
    files, mappings, size = np.subtract(slot_files(), before)
    # Four slots are enough for two prefetched batches, the trainer's, and the one that it gets.
    assert 0 < files <= 2 + 4 and 0 < mappings <= 1 + 4 and 0 < size < 4.5 * 8 * WIDTH
    assert min(descriptors[-2:]) <= min(descriptors[:2]) + 2
    del loader
    assert slot_files() == before


@pytest.mark.parametrize(("limit", "uses_slots"), [(1 << 30, True), (1 << 18, False)])
def test_a_limit_on_file_sizes(limit, uses_slots):
    def check():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        before, loader = slot_files(), loader_of(num_workers=1)
        for _ in range(2):
            assert {(is_intact(b), is_in_slot(b)) for b in loader} == {(True, uses_slots)}
        del loader
        assert slot_files() == before

    assert (outcome := run(check)) == "passed", outcome


def test_a_limit_on_addresses():
    def check():
        loader = loader_of(num_workers=1)
        writer = SlotWriter(Arena(1, 1), 0)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        assert all(is_intact(batch) and is_in_slot(batch) for batch in loader)
        assert writer.take(1 << 31) is None and writer.take(1 << 20) is not None

    assert (outcome := run(check)) == "passed", outcome
