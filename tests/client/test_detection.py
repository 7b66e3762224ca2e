"""From the trainer's side: a mosaic's partners, `to_targets`, `to_original` and `show`."""

import itertools
import os
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, SubsetRandomSampler
from torchvision.models import detection

from loader_client import LoaderError, ZmqDataset, ops, show, to_original, to_targets
from loader_server import build_store
from tests.support import painted, servers

COUNT = 40
MOSAIC = [ops.Mosaic(64), ops.RandomAffine(0, interpolation="nearest")]
SAMPLES = list(painted.samples(COUNT, True))
OWNERS = {int(label): at for at, sample in enumerate(SAMPLES) for label in sample["box_labels"]}
SOME = [at for at in range(COUNT) if at % 2]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return painted.store(tmp_path_factory.mktemp("boxes") / "store", COUNT, True)


@pytest.fixture(scope="module")
def address(store):
    with servers.lasting("--store", store, "--workers", 2) as server:
        yield server.address


class Endless:
    def __iter__(self):
        return itertools.cycle(SOME)


ORDERS = {
    "indices": lambda: {"indices": SOME, "shuffle": True, "batch_size": 4},
    "weights": lambda: {"weights": [at % 2 for at in range(COUNT)], "batch_size": 4},
    "sampler": lambda: {
        "sampler": SubsetRandomSampler(SOME, torch.Generator().manual_seed(1)),
        "batch_size": 4,
    },
    "batch_sampler": lambda: {"batch_sampler": BatchSampler(SOME, 4, False)},
    "endless": lambda: {"sampler": Endless(), "batch_size": 4},
}


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


@pytest.mark.parametrize("order", ORDERS)
def test_partners_come_from_the_samples_served_and_repeat_after_a_resume(address, order):
    with ZmqDataset(address, MOSAIC, seed=3, **ORDERS[order]()) as ds:
        batches = iter(ds)
        first = [next(batches) for _ in range(2)]
        state, rest = ds.state_dict(), list(itertools.islice(batches, 3))
    strangers = 0
    for batch in first + rest:
        shown = {OWNERS[label] for label in batch["box_labels"].flatten().tolist() if label >= 0}
        assert shown <= set(SOME)
        strangers += len(shown - set(batch["index"].tolist()))
    assert strangers > 5
    with ZmqDataset(address, MOSAIC, seed=3, **ORDERS[order]()) as ds:
        ds.load_state_dict(state)
        assert [same(*pair) for pair in zip(rest, ds, strict=False)] == [True] * 3


def test_a_mosaic_depends_on_the_epoch_and_not_on_the_batch_size(address):
    def labels(ds):
        return [own[own >= 0].tolist() for batch in ds for own in batch["box_labels"]]

    with (
        ZmqDataset(address, MOSAIC, batch_size=4) as one,
        ZmqDataset(address, batch_size=7) as other,
    ):
        other.transform = MOSAIC
        first = labels(one)
        assert first == labels(other) and first != labels(one)


def test_an_endless_samplers_partners_do_not_depend_on_the_batch_size(address):
    def first(count):
        with ZmqDataset(address, MOSAIC, sampler=Endless(), batch_size=count) as ds:
            batches = list(itertools.islice(ds, 12 // count))
            return torch.cat([batch["image"] for batch in batches])

    assert torch.equal(first(1), first(6))


def test_a_mosaic_repeats_after_a_workers_death(store, serve):
    server = serve("--store", store, "--workers", 1)
    with ZmqDataset(server.address, MOSAIC, batch_size=2, prefetch=2) as ds:
        wanted = [{key: value.clone() for key, value in batch.items()} for batch in ds]
        ds.set_epoch(0)
        for at, batch in enumerate(ds):
            if at == 3:
                os.kill(server.workers()[0], signal.SIGKILL)
            assert same(batch, wanted[at])
        assert at == len(wanted) - 1


def test_a_batch_has_the_keys_of_boxes_even_without_any(address):
    with ZmqDataset(address, [ops.Resize((8, 8))], batch_size=2, indices=[0, 5]) as ds:
        (batch,) = ds
        assert ds.info.fields["boxes"] == "boxes" and ds.info.num_landmarks == 3
    found = {key: (tuple(batch[key].shape), batch[key].dtype) for key in batch if "box" in key}
    assert found == {
        "boxes": ((2, 0, 4), torch.float32),
        "box_labels": ((2, 0), torch.int64),
        "box_crowd": ((2, 0), torch.bool),
        "box_landmarks": ((2, 0, 3, 2), torch.float32),
        "box_visible": ((2, 0, 3), torch.bool),
    }
    assert to_targets(batch, label_offset=0)[1][0]["boxes"].shape == (0, 4)
    with ZmqDataset(address, batch_size=1, indices=[0], fields=["boxes"]) as ds:
        assert [boxes.shape for (boxes,) in ds] == [(1, 0, 4)]


def test_to_original_takes_boxes_and_their_points_back(address):
    chain = [
        ops.RandomShortestSize([40, 90]),
        ops.RandomHorizontalFlip(),
        ops.RandomZoomOut(),
        ops.PadToBatch(),
    ]
    with ZmqDataset(address, chain, batch_size=COUNT) as ds:
        (batch,) = ds
        boxes, points = (to_original(batch[key], batch) for key in ("boxes", "box_landmarks"))
        with pytest.raises(LoaderError, match="pad_sequence"):
            to_original([torch.zeros(1, 4), torch.zeros(2, 4)], batch)
    for at, sample in enumerate(SAMPLES):
        count = len(sample["boxes"])
        assert np.allclose(boxes[at, :count], np.reshape(sample["boxes"], (-1, 4)), atol=1e-2)
        assert np.allclose(
            points[at, :count], np.reshape(sample["box_landmarks"], (-1, 3, 2)), atol=1e-2
        )
        assert not boxes[at, count:].any()


def test_to_targets_is_what_torchvisions_detectors_take(address):
    with ZmqDataset(address, [ops.PadToBatch()], batch_size=5, dtype=torch.uint8) as ds:
        images, targets = to_targets(next(iter(ds)), label_offset=0)
    for image, target, sample in zip(images, targets, SAMPLES, strict=False):
        assert np.allclose(image.permute(1, 2, 0), sample["image"] / 255)
        assert target["boxes"].tolist() == sample["boxes"]
        assert target["labels"].tolist() == sample["box_labels"].tolist()
        assert target["iscrowd"].tolist() == sample["box_crowd"].tolist()
        assert target["keypoints"].shape == (len(sample["boxes"]), 3, 3)
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=20, min_size=64, max_size=96
    )
    assert sum(model(images, targets).values()).isfinite()
    with pytest.raises(LoaderError, match="--per-image"):
        to_targets({"image": torch.zeros(1, 3, 2, 2)})


def test_show_draws_each_box_with_its_class_name(tmp_path):
    def shown(name):
        sample = {"image": np.zeros((256, 256, 3), np.uint8), "boxes": [[50, 60, 200, 180]]}
        store = build_store([sample | {"box_labels": [name]}], tmp_path / name, workers=1)
        with ZmqDataset(store, batch_size=1) as ds:
            assert ds.info.classes == [name]
            return np.asarray(show(next(iter(ds))))[2:258, 2:258].any(axis=2)

    short, long = shown("ox"), shown("hippopotamus")
    assert (
        short[60, 50:200].all() and short[100:180, 199].all() and not short[100:170, 60:190].any()
    )
    assert 0 < short[62:80, 52:198].sum() * 2 < long[62:80, 52:198].sum()
