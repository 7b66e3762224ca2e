"""Whole chains give what the real libraries give: pixels, masks, boxes and points."""

import os
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import ops
from loader_client.ops.contract import from_plain, to_plain
from loader_client.protocol.fields import Schema
from loader_client.recipes.convert import as_ops
from loader_server.fields.table import ROLES
from loader_server.pipeline import fills, program
from tests.support import chains, data, richer, stepping
from tests.support.statistics import assert_same_distribution, features

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDS = int(os.environ.get("CHAIN_SEEDS", 120))
# Our draws are the cheap ones, so there are more of them.
OUR_DRAWS, DRAWS, BILINEAR = 1500, 400, v1.InterpolationMode.BILINEAR
SIZES = [(101, 75), (64, 97), (150, 120)]
BOXES = np.float32([[10, 12, 40, 50], [30, 5, 60, 30], [2, 40, 25, 70]])
POINTS = np.float32([[20.1, 20.2], [45.4, 31.3], [33.3, 60.1], [3.2, 4.4]])


def _sample(seed, width, height):
    """The picture has smooth colours, sharp edges and grain, and the mask has small regions."""
    rng = np.random.default_rng(seed)
    mask = rng.integers(1, 9, (height // 7 + 1, width // 7 + 1), np.uint8)
    mask = mask.repeat(7, 0).repeat(7, 1)[:height, :width]
    picture = data.picture(seed, width, height) * 0.6 + mask[..., None] * 9
    picture = (picture + rng.integers(0, 30, picture.shape)).astype(np.uint8)
    return {"image": picture, "mask": mask, "boxes": BOXES, "box_labels": [0, 1, 2]}


SAMPLES = [_sample(at, *size) for at, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return richer.store(
        tmp_path_factory.mktemp("s") / "s", [(each["image"], 0) for each in SAMPLES]
    )


def labelled_stores(folder):
    others = [{"image": each["image"], "landmarks": POINTS, "box": BOXES[0]} for each in SAMPLES]
    return (
        richer.store(folder / "boxes", SAMPLES, mask_values="index"),
        richer.store(folder / "points", others, landmark_scheme="none"),
    )


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """A store with masks and lists of boxes, and one with landmarks and a single box."""
    return labelled_stores(tmp_path_factory.mktemp("s"))


def ours(store, chain, index):
    if stepping.in_python(chain):
        return stepping.render(store, chain, [index], dtype="float32")
    return data.render(store, from_plain(to_plain(as_ops(chain))), [index])


def levels_off(chain, got, wanted):
    wanted = v2.functional.to_dtype(v2.functional.to_image(wanted), scale=True).numpy()
    assert got.shape == wanted.shape, chain
    is_normalized = any(type(each).__name__ == "Normalize" for each in chain)
    return np.abs(got - wanted).mean() * 255 * (np.mean(chains.STD) if is_normalized else 1)


def with_labels(chain, sample):
    """torchvision counts points from the image's corner, except in a mirror."""
    image, size = Image.fromarray(sample["image"]), sample["mask"].shape
    mask = tv_tensors.Mask(sample["mask"])
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=size)
    points, is_left, is_visible = torch.tensor(POINTS), np.ones(3, bool), np.ones(4, bool)
    for each in chain:
        offset = 0 if "Flip" in type(each).__name__ else 0.5
        given = tv_tensors.KeyPoints(points + offset, canvas_size=mask.shape)
        image, mask, boxes, given = each(image, mask, boxes, given)
        points = given.as_subclass(torch.Tensor) - offset
        is_left &= (boxes[:, 2:] - boxes[:, :2]).amin(1).numpy() > 0
        is_visible &= (
            ((points > -0.5) & (points < torch.tensor(mask.shape[::-1]) - 0.5)).all(1).numpy()
        )
    return image, mask.numpy(), boxes.numpy(), is_left, points.numpy(), is_visible


def misplaces_labels(chain, sample):
    """torchvision puts labels up to a pixel beside their pixels where a frame grows around them."""
    image = Image.fromarray(sample["image"])
    for each in chain:
        grows = isinstance(each, v2.CenterCrop) and np.any(
            np.less(v2.functional.get_size(image), each.size)
        )
        if grows or getattr(each, "expand", False):
            return True
        image = each(image)
    return False


def test_chains_of_v1_and_timm_give_their_pixels(plain):
    wrong, native = [], 0
    for seed in range(SEEDS):
        image = Image.fromarray(SAMPLES[seed % 3]["image"])
        chain = chains.random_chain(random.Random(seed), v1, image)
        off = levels_off(chain, ours(plain, chain, seed % 3)["image"][0], v1.Compose(chain)(image))
        wrong += [(seed, off, chain)] * bool(off > 1.5)
        native += not stepping.in_python(chain)
    assert not wrong
    assert native > 0.6 * SEEDS


def test_chains_of_v2_give_their_pixels_and_labels(labelled):
    wrong, native = [], 0
    for seed in range(SEEDS):
        sample = SAMPLES[seed % 3]
        chain = chains.random_chain(random.Random(seed), v2, Image.fromarray(sample["image"]), True)
        try:
            image, mask, boxes, is_left, points, is_visible = with_labels(chain, sample)
        except ValueError:  # It may expand an image and its labels to different sizes.
            continue
        got = ours(labelled[1], chain, seed % 3) | ours(labelled[0], chain, seed % 3)
        slack = 6 if misplaces_labels(chain, sample) else 0.01
        kept = got["box_labels"][0]
        faults = {
            "pixels": levels_off(chain, got["image"][0], image) / 1.5,
            "mask": (got["mask"][0] != mask).mean() / 0.01,
            "kept": 2 * (slack < 1 and kept.tolist() != np.flatnonzero(is_left).tolist()),
            "boxes": np.abs(got["boxes"][0] - boxes[kept]).max(initial=0) / slack,
            "box": np.abs(got["box"][0] - boxes[0]).max() * (0 in kept) / slack,
            "points": np.abs(got["landmarks"][0] - points).max() / slack,
            "visible": 2 * (slack < 1 and (got["visible"][0] != is_visible).any()),
        }
        wrong += [(seed, key, share, chain) for key, share in faults.items() if share > 1]
        native += not stepping.in_python(chain)
    assert not wrong
    assert native > 0.6 * SEEDS


@pytest.mark.parametrize(
    "chain",
    [
        [v1.RandomResizedCrop(48), v1.RandAugment(interpolation=BILINEAR)],
        [v1.RandomResizedCrop(48), v1.RandomHorizontalFlip(), v1.TrivialAugmentWide(fill=200)],
        [v2.ToImage(), v2.RandomCrop(48), v2.TrivialAugmentWide(interpolation=BILINEAR)],
        [v1.RandomCrop(48, 9, padding_mode="reflect"), v1.AutoAugment(), v1.RandomRotation(40)],
        [v1.ColorJitter(0.5, 0.9, 0.5, 0.2), v1.RandomCrop(48, 30), v1.RandomAffine(9, (0.4, 0.4))],
        [v2.RandomPhotometricDistort(), v2.RandomZoomOut(200, (1, 2)), v2.RandomResizedCrop(48)],
        [v2.RandomResize(8, 30), v2.RandomApply([v2.GaussianBlur(5)]), v2.Resize((48, 48))],
        [v1.RandomChoice([v1.RandomRotation(90), v1.Pad(40, 255)]), v1.RandomResizedCrop(48)],
    ],
    ids=lambda chain: "-".join(type(each).__name__ for each in chain),
)
def test_chains_with_chance_have_their_librarys_distribution(plain, chain):
    def measures(images):
        grey = np.asarray(images, float).mean(axis=3)
        detail, is_fill = np.abs(np.diff(grey)).mean(axis=(1, 2)), grey == grey[:, :1, :1]
        return np.column_stack(
            [features(images), np.rint(detail), is_fill.mean(axis=(1, 2)) // 0.05]
        )

    assert not stepping.in_python(chain)
    torch.manual_seed(0)
    random.seed(0)
    image = Image.fromarray(SAMPLES[0]["image"])
    drawn = (v2.functional.to_image(v1.Compose(chain)(image)) for _ in range(DRAWS))
    theirs = np.stack([each.permute(1, 2, 0) for each in drawn])
    got = data.levels(plain, as_ops(chain), [0] * OUR_DRAWS)
    assert_same_distribution(measures(got), measures(theirs))


def test_a_sample_drawn_in_passes_does_not_depend_on_its_batch(labelled):
    chain = [
        ops.RandomPhotometricDistort(),
        ops.RandomZoomOut({"image": 9, "mask": 255}, (1, 2)),
        ops.RandomApply([ops.RandomRotation(30, fill=50)]),
        ops.RandomResizedCrop(40, interpolation="bicubic"),
        ops.RandAugment(3),
        ops.RandomChoice([ops.RandomHorizontalFlip(), ops.RandomCrop(40, 5, padding_mode="edge")]),
    ]
    indices = [0, 1, 2] * 8
    whole = data.render(labelled[0], chain, indices)
    for at, index in enumerate(indices):
        alone = data.render(labelled[0], chain, [index], positions=[at])
        assert all(np.array_equal(alone[key][0], whole[key][at]) for key in ("image", "mask"))


def test_our_ops_fill_in_the_units_of_a_normalize_before_them(plain):
    normalize = ops.Normalize(chains.MEAN, chains.STD)
    for after in (ops.Pad(4), ops.CenterCrop(200), ops.RandomRotation((45, 45))):
        assert np.abs(data.render(plain, [normalize, after], [0])["image"][0, :, 0, 0]).max() < 0.01
    for dtype in ("float32", "float16"):
        images = data.render(plain, [normalize, ops.PadToBatch()], dtype=dtype)["image"]
        assert not images[0, :, 75:].any() and not images[0, :, :, 101:].any()
        assert images[0, :, :75, :101].any(axis=0).all()
    black = data.render(plain, [ops.PadToBatch(), normalize])["image"][0, :, -1, -1]
    assert np.allclose(black, -np.divide(chains.MEAN, chains.STD))


def test_a_recipe_that_needs_a_tensor_is_taken_to_get_one():
    pad = v2.Pad(1, {tv_tensors.Image: 9, "others": 0})
    resize = v2.Resize(8, antialias=False)
    for last, fill, antialias in ((v2.ToDtype(torch.float32), 9, False), (v2.ToImage(), 0, True)):
        padding, resizing, *_ = as_ops([pad, resize, last])
        found = fills.fills_of(padding, Schema([ROLES["image"].pixel_field("image")]))
        assert (found.get("image", 0) & 255, resizing.antialias) == (fill, antialias)


def test_an_unknown_version_or_argument_runs_in_python(monkeypatch):
    def with_more(self, size, mode="new"):
        self.size, self.mode = (size, size), mode

    crop = v1.CenterCrop(9)
    assert not stepping.in_python(crop)
    with monkeypatch.context() as patch:
        patch.setattr(v1.CenterCrop, "__init__", with_more)
        assert stepping.in_python(crop) == ["CenterCrop"]
    monkeypatch.setattr("torchvision.__version__", "0.30.0")
    assert stepping.in_python(crop) == ["CenterCrop"]


@pytest.mark.parametrize("encoding", ["raw", "blocks", "jpeg", "original"])
def test_colours_before_geometry_are_changed_on_what_any_store_holds(tmp_path, encoding):
    file = data.save(tmp_path / "a.jpg", SAMPLES[2]["image"])
    store = richer.store(tmp_path / "store", [(file, 0)], encoding=encoding)
    stored = Image.fromarray(data.levels(store, [])[0])
    for jitter in (v1.ColorJitter(brightness=(1.6, 1.6)), v1.ColorJitter(contrast=(1.6, 1.6))):
        chain = [jitter, v1.Pad((-70, -50, 9, -11), 200), v1.Resize((31, 37))]
        got = data.levels(store, as_ops(chain))[0].astype(int)
        assert np.abs(got - np.asarray(v1.Compose(chain)(stored))).max() <= 3


def test_a_larger_target_goes_through_the_same_passes(tmp_path):
    image = SAMPLES[0]["image"]
    sample = {"image": image, "target_image": image.repeat(2, 0).repeat(2, 1)}
    store = richer.store(tmp_path, [sample])
    chain = [
        ops.RandomCrop(40),
        ops.Pad(5, 9),
        ops.RandomVerticalFlip(),
        ops.Pad(4, 200),
        ops.RandomRotation((90, 90)),
        ops.RandomCrop(50),
    ]
    batch = data.render(store, chain, [0] * 6, dtype="uint8")
    assert np.array_equal(batch["target_image"], batch["image"].repeat(2, 2).repeat(2, 3))


def test_only_a_chain_that_first_resamples_at_random_may_read_a_copy():
    resize, crop, turn = ops.Resize(9), ops.RandomIoUCrop(), ops.RandomRotation(5)
    for chain in (
        [ops.RandomApply([turn]), ops.RandomResizedCrop(9)],
        [ops.RandomChoice([turn, ops.RandomResize(5, 9)]), resize],
        [ops.CropToLandmarks(9), ops.RandomApply([turn])],
        [crop, resize],
    ):
        assert program.resamples_at_random(chain)
    for chain in (
        [resize, ops.RandomCrop(5), ops.RandomHorizontalFlip(), ops.ColorJitter(0.5)],
        [resize, turn],
        [resize, crop],
        [ops.RandomApply([turn]), resize],
        [ops.RandomChoice([turn, resize]), ops.RandomResizedCrop(9)],
        [ops.RandomAffine((5, 5), (0.1, 0.1))],
        [ops.CropToLandmarks(9)],
    ):
        assert not program.resamples_at_random(chain)


def test_a_filter_that_picks_pixels_gets_no_shrunk_copy(tmp_path):
    sample = [(np.random.default_rng(0).integers(0, 256, (700, 900, 3), np.uint8), 0)]
    default = richer.store(tmp_path / "default", sample)
    exact = richer.store(tmp_path / "exact", sample, encoding="raw", max_side=0)
    for chain in (
        [ops.RandomAffine(9, scale=(0.2, 0.3))],
        [ops.RandomResizedCrop(30, interpolation="nearest")],
        [ops.RandomResizedCrop(30, antialias=False)],
    ):
        assert np.array_equal(data.levels(default, chain), data.levels(exact, chain))


@pytest.mark.parametrize(
    "chain",
    [
        [v2.ToImage(), v2.RandomErasing(0)],
        [v1.PILToTensor(), v1.RandomErasing(0, value="random")],
        [v2.CenterCrop((48, 63)), v2.ToImage(), v2.RandomRotation((90, 90))],
        [v1.CenterCrop((48, 63)), v1.RandomRotation((90, 90)), v1.ToTensor()],
        [v1.RandomAffine(0, scale=(0.8, 0.8)), v1.ToTensor()],
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.RandomInvert(1)],
        [v2.ToDtype(torch.float32), v1.ToTensor()],
        [v2.Resize(30, antialias=False), v2.ToDtype(torch.float32, scale=True), v2.ToImage()],
        [v1.Grayscale(), v1.ToTensor(), v1.Grayscale(3)],
        [v1.ColorJitter(contrast=(0.5, 0.5)), v1.RandomEqualize(1), v1.PILToTensor()],
        [v2.ScaleJitter((256, 256), (1, 1)), v2.ToImage()],
    ],
    ids=lambda chain: "-".join(type(each).__name__ for each in chain),
)
def test_odd_recipes_keep_their_librarys_type_and_values(plain, chain):
    for index, sample in enumerate(SAMPLES):
        wanted = v1.Compose(chain)(Image.fromarray(sample["image"])).numpy()
        if stepping.in_python(chain):
            got = stepping.render(plain, chain, [index])["image"][0]
        else:
            dtype = "uint8" if as_ops(chain).ends_in_levels else "float32"
            got = data.render(plain, as_ops(chain), [index], dtype=dtype)["image"][0]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert np.abs(got.astype(float) - wanted).mean() < (1 if got.dtype == np.uint8 else 1 / 255)


def test_a_seed_draws_what_it_drew_in_earlier_releases(tmp_path):
    colour = 200, 90, 40
    store = richer.store(tmp_path, [(np.full((90, 120, 3), colour, np.uint8), 0)])
    chain = [
        ops.RandomResizedCrop(64),
        ops.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 5, fill=colour),
        ops.RandomHorizontalFlip(),
        ops.RandAugment(magnitude=3, fill=colour),
        ops.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ]
    batch = data.render(store, chain, [0] * 4, seed=3, dtype="uint8")
    rows = [[0.54, -0.09, 6.52], [-0.89, 0.25, 91.58], [-0.72, -0.11, 82.24], [1.13, 0.16, -58.09]]
    colours = [[180, 117, 42], [177, 0, 1], [204, 33, 46], [178, 116, 5]]
    assert np.allclose(batch["affine"][:, 0], rows, atol=0.01)
    assert np.allclose(batch["image"][:, :, 32, 32], colours, atol=3)
