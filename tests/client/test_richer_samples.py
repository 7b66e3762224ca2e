"""Instance masks, further images and deep pixels, through real servers and the commands."""

import os
import signal

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from loader_client import LoaderError, ZmqDataset, ops, show, to_original, to_targets
from tests.support import data, richer, servers

CHAIN = [
    ops.RandomRotation(20),
    ops.RandomResizedCrop((30, 37), (0.5, 1)),
    ops.ColorJitter(0.3, 0.3),
    ops.Normalize(0.5, 0.25),
    ops.InstanceMasks(),
]
SMALL = {"batch_size": 4, "shuffle": True}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return richer.store(tmp_path_factory.mktemp("richer"), richer.mixed(24), kinds=richer.KINDS)


@pytest.fixture(scope="module")
def remote(store):
    with servers.lasting("--store", store, "--workers=2", *servers.over_tcp()) as server:
        yield server


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16, "memory_format": torch.channels_last}]
)
def test_they_arrive_alike_over_tcp(store, remote, options):
    with (
        ZmqDataset(store, CHAIN, **SMALL, **options) as near,
        ZmqDataset(remote.address, CHAIN, **SMALL, **options) as far,
    ):
        assert servers.digests(near) == servers.digests(far)
        batch, kinds = next(iter(far)), far.info.fields
    dtype, count = options.get("dtype", torch.float32), batch["boxes"].shape[1]
    assert {key: (kinds[key], batch[key].dtype, *batch[key].shape) for key in richer.KINDS} == {
        "right": ("bands", dtype, 4, 3, 30, 37),
        "parts": ("mask", torch.int64, 4, 60, 74),
        "radar": ("raster", torch.float32, 4, 5, 30, 37),
    }
    masks, is_real = batch["box_masks"], batch["box_labels"] >= 0
    assert (masks.dtype, *masks.shape) == (torch.bool, 4, count, 30, 37)
    assert torch.equal(masks_to_boxes(masks[is_real])[:, :2], batch["boxes"][is_real][:, :2])


def test_a_recipe_is_refused_only_for_the_deep_pictures_that_it_gets_wrong(remote):
    recipe = [v2.ToImage(), v2.ToDtype(torch.uint8), v2.ToDtype(torch.float32, scale=True)]
    with pytest.raises(LoaderError, match="right has more than 8 bits.* at ToDtype"):
        ZmqDataset(remote.address, recipe, **SMALL)
    with ZmqDataset(remote.address, recipe, fields=["image"], **SMALL) as ds:
        assert next(iter(ds))[0].shape == (4, 3, 44, 60)


def test_a_resume_and_a_killed_worker_change_no_batch(remote):
    with ZmqDataset(remote.address, CHAIN, **SMALL) as ds:
        wanted = servers.digests(ds)
        ds.set_epoch(0)
        batches = iter(ds)
        seen = [servers.digest(next(batches)) for _ in range(2)]
        state = ds.state_dict()
    with ZmqDataset(remote.address, CHAIN, **SMALL) as ds:
        ds.load_state_dict(state)
        for pid in remote.workers():
            os.kill(pid, signal.SIGKILL)
        assert seen + servers.digests(ds) == wanted


@pytest.mark.parametrize("last", [[], [A.HorizontalFlip()]])
def test_each_view_has_its_own(store, last):
    views = [[ops.Resize((20, 24)), *last, ops.InstanceMasks(2)], CHAIN]
    fields = ["right", "radar", "box_masks"]
    with ZmqDataset(store, [ops.Views(views)], **SMALL, fields=fields) as ds:
        sizes = [[view.shape[-2:] for view in views] for views in next(iter(ds))]
    assert sizes == [[(20, 24), (30, 37)]] * 2 + [[(10, 12), (30, 37)]]


def test_targets_have_their_masks_without_any_padding(store):
    chain = [ops.RandomShortestSize((30, 44)), ops.PadToBatch(), ops.InstanceMasks()]
    forms = [ops.ConvertBoundingBoxFormat("CXCYWH"), ops.NormalizeBoxes()]
    with ZmqDataset(store, chain, batch_size=8) as ds, ZmqDataset(store, chain + forms) as other:
        batch, converted = next(iter(ds)), next(iter(other))
    images, targets = to_targets(batch)
    for image, target, sample in zip(images, targets, richer.mixed(8), strict=True):
        assert target["masks"].shape == (len(sample["box_masks"]), *image.shape[1:])
        assert len(image[0]) != 44 or np.array_equal(target["masks"], sample["box_masks"])
    assert torch.allclose(to_targets(converted)[1][3]["area"], targets[3]["area"])
    assert to_targets(converted)[1][3]["boxes"].max() <= 1
    restored = (to_original(each["boxes"], each)[:8] for each in (batch, converted))
    assert torch.allclose(*restored, atol=1e-3)


def test_targets_keep_the_stride_of_their_masks(store):
    with ZmqDataset(store, [ops.Resize((32, 30)), ops.InstanceMasks(4)]) as ds:
        batch = next(iter(ds))
    masks = to_targets(batch)[1][0]["masks"]
    assert masks.shape[1:] == (8, 8) and torch.equal(masks, batch["box_masks"][0, : len(masks)])


def test_check_tells_of_each_field(store):
    printed = servers.run("check", "--store", store).stdout
    assert ": raster" in printed and "masks for ops.InstanceMasks()" in printed


def test_show_draws_them(store):
    def shown(*chain):
        with ZmqDataset(store, chain, indices=[3]) as ds:
            return np.asarray(show(next(iter(ds))), int)

    plain, with_masks = shown(), shown(ops.InstanceMasks())
    assert plain.shape[1] == 4 * 256 + 4
    masks = list(richer.mixed(4))[3]["box_masks"].any(axis=0)
    is_tinted = (plain != with_masks).any(axis=2)[2 : 2 + 188, 2:258]
    assert (np.asarray(Image.fromarray(is_tinted).resize((60, 44), 0)) == masks).mean() > 0.85
    converted = shown(ops.ConvertBoundingBoxFormat("XYWH"), ops.NormalizeBoxes())
    assert (converted != plain).mean() < 0.01


def test_preview_draws_instance_masks_and_check_names_a_bad_one(tmp_path):
    file, _ = richer.scenes(tmp_path, 1)
    data.save(tmp_path / "0.png", np.asarray(Image.open(tmp_path / "0.png")) * 0)
    done = servers.run("preview", "--list", file, "--out", tmp_path / "seen.png")
    assert done.returncode == 0, done.stderr
    assert (np.asarray(Image.open(tmp_path / "seen.png")).max(axis=2) == 127).mean() > 0.1
    file.write_text(file.read_text().replace('"segmentation": [[', '"segmentation": [[1, 2], ['))
    said = servers.run("check", "--list", file).stdout
    assert "0.png: a segmentation, for box_masks, has a polygon of 2 numbers" in said
    assert "The mask is dropped" in said
