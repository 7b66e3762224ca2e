"""Over TCP, batches travel in their narrowest types, and arrive as a local client gets them."""

import contextlib

import msgspec
import numpy as np
import pytest
import torch

from loader_client import LoaderError, ZmqDataset, ops
from loader_client.ops.converted import TimmFlatErasing
from loader_client.protocol.arrays import Array
from loader_server import build_store
from tests.gpu.checks import bytes_of
from tests.support import data, servers
from tests.support.rewriting import rewriting

CROP, NOISE = ops.RandomResizedCrop((19, 23)), ops.RandomErasing(0.7, value="random")
MIXES = {
    "mixing": [CROP, data.NORMALIZE, NOISE, ops.RandomChoice([ops.MixUp(), ops.CutMix()])],
    "erasing after mixing": [CROP, ops.MixUp(), ops.RandomErasing(1, value=(0.2, 3, -1))],
    "noise before Normalize": [CROP, NOISE, TimmFlatErasing(1, value="random"), data.NORMALIZE],
    "grey": [CROP, ops.Grayscale(), ops.Normalize(0.5, 0.2), NOISE, ops.CutMix()],
}
WITH_MASKS = {
    "padding": [data.NORMALIZE, ops.PadToBatch()],
    "views": [ops.Views([[CROP], [CROP, data.NORMALIZE, NOISE]])],
    "two passes": [ops.RandomRotation(30, fill={"mask": 255}), CROP, ops.Resize((9, 9))],
    "mosaic": [ops.Mosaic(24)],
    "one-hot": [CROP, ops.OneHotMask(7)],
}


@contextlib.contextmanager
def served(folder, label):
    """Serve 16 sets of pictures on a local and a TCP address, each with `label(number, shape)`."""
    samples = [
        {"image": left, "right": 255 - left, "deep": left * np.uint16(250)}
        | label(number, left.shape[:2])
        for number in range(16)
        for left in [data.picture(number, 30 + number % 3, 28 + number % 2)]
    ]
    kinds = dict.fromkeys(["right", "deep"], "extra_image")
    store = build_store(samples, folder / "store", kinds=kinds, workers=1)
    with servers.local_and_remote(store, folder) as both:
        yield both


@pytest.fixture(scope="module")
def with_classes(tmp_path_factory):
    with served(tmp_path_factory.mktemp("s"), lambda number, _: {"label": number % 4}) as both:
        yield both


@pytest.fixture(scope="module")
def with_masks(tmp_path_factory):
    """The samples have targets too. Only the last mask has classes past 255."""

    def mask(number, shape):
        classes = np.random.default_rng(number).integers(7, size=shape) + number // 15 * 300
        return {"mask": classes, "target_image": data.picture(number, 2 * shape[1], 2 * shape[0])}

    with served(tmp_path_factory.mktemp("s"), mask) as both:
        yield both


def views_apart(batch):
    return {
        (key, number): tensor
        for key, value in batch.items()
        for number, tensor in enumerate(value if isinstance(value, list) else [value])
    }


def types_sent(addresses, chain, **options):
    """Return each key's types on the wire, once the batches are seen to equal the local ones."""
    sent = {}

    def note(reply, frames):
        for array in msgspec.msgpack.decode(reply.get("arrays", b"\x90"), type=list[Array]):
            sent.setdefault(array.key, set()).add(array.dtype)
        return [(reply, frames)]

    options |= {"batch_size": 4, "prefetch": 1}
    with (
        rewriting(addresses[1], servers.free_address(), note) as relay,
        ZmqDataset(relay, chain, **options) as remote,
        ZmqDataset(addresses[0], chain, **options) as local,
    ):
        for ours, wanted in zip(remote, local, strict=True):
            assert bytes_of(views_apart(ours)) == bytes_of(views_apart(wanted))
    return sent


@pytest.mark.parametrize("name", MIXES | WITH_MASKS)
def test_pictures_and_masks_travel_as_bytes(with_classes, with_masks, name):
    addresses = with_classes if name in MIXES else with_masks
    for options in ({}, {"dtype": torch.bfloat16, "memory_format": torch.channels_last}):
        sent = types_sent(addresses, (MIXES | WITH_MASKS)[name], indices=range(12), **options)
        assert sent["image"] == sent["right"] == sent["mask" if name in WITH_MASKS else "image"]
        assert sent["image"] == {"uint8"} != sent["deep"]


@pytest.mark.parametrize(
    ("chain", "types"),
    [
        ([CROP], {"uint8", "int16"}),
        ([ops.Pad(2, fill={"mask": -1}), ops.CenterCrop(34)], {"int16"}),
    ],
)
def test_a_mask_travels_in_the_smallest_type_that_holds_its_batch(with_masks, chain, types):
    assert types_sent(with_masks, chain)["mask"] == types


@pytest.mark.parametrize(
    "change",
    [
        {"type": "paste", "rectangle": [-1, 0, 5, 5]},
        {"type": "erase", "patches": [], "offsets": []},
        {"type": "a change of a later release"},
    ],
)
def test_a_change_that_makes_no_sense_is_refused(with_classes, change):
    def spoil(reply, frames):
        return [(reply | {"changes": {0: [change]}}, frames)]

    with (
        rewriting(with_classes[1], servers.free_address(), spoil) as relay,
        ZmqDataset(relay, [CROP]) as ds,
        pytest.raises(LoaderError, match="broke the protocol"),
    ):
        next(iter(ds))
