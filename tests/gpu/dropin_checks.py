"""What must hold for `DataLoader` on a GPU, beside torch's. They run as those in `checks` do."""

import functools
import gc
import io
import itertools
import os
import warnings

import numpy as np
import torch
from PIL import Image

from loader_client import DataLoader
from loader_client.delivery.cuda import QUEUED_BATCHES
from tests.gpu.checks import BUSY_CYCLES, NotRun, bytes_of

GPU = torch.device("cuda")
SIDE = 128


class Rows(torch.utils.data.Dataset):
    """Later batches are larger, so slots are outgrown."""

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return {"image": torch.arange(20_000 << index // 20) + index, "label": index}


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        try:
            from torchvision import transforms
        except ImportError:
            raise NotRun("it needs torchvision") from None
        normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.to_floats = transforms.Compose([transforms.ToTensor(), normalize])
        self.files = [io.BytesIO() for _ in range(8)]
        for seed, file in enumerate(self.files):
            pixels = np.random.default_rng(seed).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
            Image.fromarray(pixels).save(file, "png")

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index].getvalue())).convert("RGB")
        return {"image": self.to_floats(image), "label": index}


def channels_last(samples):
    batch = torch.utils.data.default_collate(samples)
    return batch | {"image": batch["image"].contiguous(memory_format=torch.channels_last)}


def loader_of(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 2, "num_workers": 1, "cache": None} | options)


def equals_torchs(loader, batches=None):
    """Compare two passes. The GPU lags, so a slot or a block that is reused too early shows."""
    kept = []
    for batch in itertools.chain(loader, loader) if batches is None else batches:
        assert all(tensor.is_cuda for tensor in batch.values())
        torch.cuda._sleep(BUSY_CYCLES)
        kept.append({key: tensor.clone() for key, tensor in batch.items()})
    torch.cuda.synchronize()
    plain = torch.utils.data.DataLoader(loader.dataset, 2, collate_fn=loader.collate_fn.function)
    for ours, wanted in zip(kept, [*plain] * 2, strict=True):
        assert bytes_of(ours) == bytes_of(wanted)
        assert ours["image"].stride() == wanted["image"].stride()


def prefetched(loader):
    """Copy each batch on a busy stream of its own and drop it at once, as timm does."""
    side = torch.cuda.Stream()
    for batch in itertools.chain(loader, loader):
        assert all(tensor.is_pinned() for tensor in batch.values())
        with torch.cuda.stream(side):
            torch.cuda._sleep(2 * BUSY_CYCLES)
            batch = {key: tensor.to(GPU, non_blocking=True) for key, tensor in batch.items()}
        torch.cuda.current_stream().wait_stream(side)
        for tensor in batch.values():
            tensor.record_stream(torch.cuda.current_stream())
        yield batch


def slot_mappings():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:loader" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def is_in_slot(tensor):
    return any(tensor.data_ptr() in mapping for mapping in slot_mappings())


def a_loader_with_a_device_gives_torchs_batches():
    started = []
    os.register_at_fork(before=lambda: started.append(torch.cuda.is_initialized()))
    for options in (
        {"num_workers": 2, "pin_memory": True},
        {"persistent_workers": True},
        {"num_workers": 0},
    ):
        equals_torchs(loader_of(Rows(), device="cuda", **options))
    assert started[:2] == [False, False]
    with torch.inference_mode():
        assert not next(iter(loader_of(Rows(), device="cuda")))["image"].is_inference()


def deferred_floats_are_exact_on_the_gpu():
    for workers, collate in itertools.product((1, 0), (None, channels_last)):
        loader = loader_of(Photos(), num_workers=workers, collate_fn=collate, device="cuda")
        equals_torchs(loader)
        assert loader.stats()["deferred"] == 16, str(loader)


def pinned_slots_outlast_the_trainers_own_copies():
    before = slot_mappings()
    for options in ({}, {"persistent_workers": True}, {"num_workers": 0}):
        loader = loader_of(Rows(), pin_memory=True, **options)
        equals_torchs(loader, prefetched(loader))
    loader = loader_of(Rows(), pin_memory=True)
    # The batches that come before the trainer first asks for one may be copies.
    assert all([is_in_slot(batch["image"]) for batch in loader][2:])
    del loader
    gc.collect()
    assert slot_mappings() == before


def few_of_a_loaders_batches_queue_on_the_gpu():
    loader, steps = loader_of(Rows(), sampler=range(4), num_workers=0, device="cuda"), []
    for _ in itertools.chain(*[loader] * 10):
        assert sum(not step.query() for step in steps) <= QUEUED_BATCHES + 1
        torch.cuda._sleep(10 * BUSY_CYCLES)
        steps.append(torch.cuda.Event())
        steps[-1].record()
    assert sum(not step.query() for step in steps) > 1, "the trainer was made to wait"


def a_loader_on_another_gpu_leaves_the_first_untouched():
    if torch.cuda.device_count() < 2:
        raise NotRun("it needs two GPUs")
    assert {batch["image"].device.index for batch in loader_of(Rows(), device="cuda:1")} == {1}
    loader = loader_of(Rows(), device="cuda")
    torch.cuda.set_device(1)
    assert {batch["image"].device.index for batch in loader} == {1}
    assert all(batch["image"].is_pinned() for batch in loader_of(Rows(), pin_memory=True))
    assert not torch._C._cuda_hasPrimaryContext(0)


def a_loader_that_cannot_pin_says_so_once():
    cudart = torch.cuda.cudart()
    register, taken = cudart.cudaHostRegister, torch.empty(1 << 20, dtype=torch.uint8)
    # CUDA refuses to pin what is pinned already.
    refused = functools.partial(register, taken.data_ptr(), taken.nbytes, 0)
    assert not int(refused())
    cudart.cudaHostRegister = lambda *_: refused()
    for options in ({"device": "cuda"}, {"pin_memory": True}):
        loader = loader_of(Rows(), **options)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            equals_torchs(loader, None if loader.device else prefetched(loader))
        assert sum("cannot be pinned" in str(warning.message) for warning in said) == 1


CHECKS = [
    a_loader_with_a_device_gives_torchs_batches,
    deferred_floats_are_exact_on_the_gpu,
    pinned_slots_outlast_the_trainers_own_copies,
    few_of_a_loaders_batches_queue_on_the_gpu,
    a_loader_on_another_gpu_leaves_the_first_untouched,
    a_loader_that_cannot_pin_says_so_once,
]
