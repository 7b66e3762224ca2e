"""Batches arrive on a device, whatever holds their tensors. The GPUs here are simulated."""

import collections
import dataclasses
import itertools
import threading
import types
import warnings

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate
from torchvision import tv_tensors

from loader_client.delivery.batch import Batch
from tests.gpu import dropin_checks
from tests.gpu.checks import run
from tests.gpu.dropin_checks import GPU, SIDE, Photos, Rows, is_in_slot, loader_of
from tests.gpu.simulated import Gpus

Pair = collections.namedtuple("Pair", "image name")


@dataclasses.dataclass(frozen=True)
class Frozen:
    image: torch.Tensor


class Nested:
    def __init__(self, image):
        self.image, self.device = image, None

    def to(self, device):
        self.image, self.device = self.image.to(device), device


class Checked(dict):
    def __setitem__(self, key, value):
        assert isinstance(value, torch.Tensor)
        super().__setitem__(key, value)


def containers(samples):
    def image():
        return default_collate(samples)["image"]

    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(5, 6))
    return {
        "pair": Pair(image(), "name"),
        "frozen": Frozen(image()),
        "default": collections.defaultdict(list, image=image()),
        "batch": Batch(image=image()),
        "checked": Checked(image=image()),
        "nested": [Nested(image())],
        "boxes": boxes,
        "packed": pack_sequence([torch.ones(2), torch.ones(1)]),
        "size": torch.Size([1, 2]),
    }


def images_in(batch):
    """Check the types of what `containers` made, and return its images."""
    assert batch["pair"].name == "name" and batch["default"].default_factory is list
    assert type(batch["checked"]) is Checked and type(batch["size"]) is torch.Size
    assert type(batch["boxes"]) is tv_tensors.BoundingBoxes and batch["boxes"].canvas_size == (5, 6)
    assert batch["packed"].batch_sizes.is_cpu and batch["nested"][0].device is not None
    assert not batch["packed"].data.is_cpu and not batch["boxes"].is_cpu
    images = [holder.image for holder in (batch["pair"], batch["frozen"], *batch["nested"])]
    images += [batch[key]["image"] for key in ("default", "batch", "checked")]
    assert all(type(image) is torch.Tensor and not image.is_cpu for image in images)
    return images


def on_simulated_gpus(check):
    """Run a function of the GPUs in a process of its own."""

    def within():
        with Gpus() as gpus:
            check(gpus)

    assert (outcome := run(within)) == "passed", outcome


@pytest.mark.parametrize("check", dropin_checks.CHECKS, ids=lambda check: check.__name__)
def test_on_a_simulated_gpu(check):
    on_simulated_gpus(lambda _: check())


@pytest.mark.parametrize("workers", [0, 1])
def test_every_container_reaches_a_gpu_without_a_blocking_copy(workers):
    def check(_):
        loader = loader_of(Photos(), num_workers=workers, collate_fn=containers, device="cuda")
        for batch, wanted in zip(loader, torch.utils.data.DataLoader(Photos(), 2), strict=True):
            assert all(torch.equal(image.cpu(), wanted["image"]) for image in images_in(batch))

    on_simulated_gpus(check)


@pytest.mark.parametrize("workers", [0, 1])
def test_every_container_reaches_another_kind_of_device(workers):
    loader = loader_of(Photos(), num_workers=workers, collate_fn=containers, device="meta")
    for image in images_in(next(iter(loader))):
        assert image.is_meta and image.dtype == torch.float32 and image.shape == (2, 3, SIDE, SIDE)


def test_a_mapping_with_its_own_method_reaches_a_gpu():
    features = pytest.importorskip("transformers.feature_extraction_utils")

    def collate(samples):
        return features.BatchFeature(default_collate(samples))

    def check(_):
        loader = loader_of(Rows(), collate_fn=collate, device="cuda")
        assert type(next(iter(loader))) is features.BatchFeature
        dropin_checks.equals_torchs(loader)

    on_simulated_gpus(check)


@pytest.mark.parametrize("collate", [None, dropin_checks.channels_last])
def test_deferred_floats_travel_as_uint8_straight_from_their_slot(collate):
    def check(gpus):
        list(loader_of(Photos(), collate_fn=collate, device="cuda", pin_memory=True))
        levels = 8 * 3 * SIDE * SIDE
        assert levels < gpus.uploaded_bytes < 1.1 * levels
        assert sum(copy.nbytes for copy in gpus.kept) < 0.1 * levels

    on_simulated_gpus(check)


def test_what_stays_in_a_pinned_slot_outlasts_the_trainers_own_copies():
    def hidden(samples):
        return types.SimpleNamespace(**default_collate(samples))

    def check(_):
        for batch in loader_of(Rows(), collate_fn=hidden, device="cuda"):
            assert is_in_slot(batch.image)
            batch.image.to(GPU, non_blocking=True)
        torch.cuda.synchronize()

    on_simulated_gpus(check)


def test_a_dropped_pass_and_a_dropped_loader_wait_for_their_copies():
    def check(gpus):
        for options in ({"device": "cuda"}, {"pin_memory": True}):
            loader = loader_of(torch.utils.data.Subset(Rows(), range(20)), shuffle=True, **options)
            for _ in range(3):
                for batch in itertools.islice(loader, 5):
                    batch["image"].to(GPU, non_blocking=True)
            del loader, batch
        torch.cuda.synchronize()
        assert len(gpus.pinned) == len(gpus.kept)

    on_simulated_gpus(check)


def test_no_wait_for_a_whole_gpu_during_a_capture_or_in_another_thread():
    def check(gpus):
        batches, copied = iter(loader_of(Rows(), pin_memory=True)), []

        def take(count):
            for batch in itertools.islice(batches, count):
                copied.append(batch["image"].to(GPU, non_blocking=True))

        take(5)
        gpus.is_capturing = True
        take(5)
        gpus.is_capturing = False
        take(5)
        thread = threading.Thread(target=gpus.in_thread(take), args=(None,))
        thread.start()
        thread.join()
        torch.cuda.synchronize()
        assert len(copied) == 24

    on_simulated_gpus(check)


@pytest.mark.skipif(torch.cuda.device_count(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_without_a_gpu_is_as_under_torch(workers, recwarn):
    said = []
    for make in (torch.utils.data.DataLoader, loader_of):
        warnings.simplefilter("always")
        (batch, *_) = make(Rows(), batch_size=2, num_workers=workers, pin_memory=True)
        assert batch["label"].tolist() == [0, 1]
        said.append({str(warning.message) for warning in recwarn})
        recwarn.clear()
    assert said[0] == said[1]
