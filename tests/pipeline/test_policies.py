"""timm's transforms and `AutoAugment`, beside their originals."""

import random

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import auto_augment, create_transform
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision import transforms as v1
from torchvision.models import EfficientNet_B0_Weights, ResNet50_Weights
from torchvision.transforms import v2

from loader_client import ops
from loader_client.ops.contract import from_plain, to_plain
from loader_client.ops.converted import CHANGES
from loader_client.recipes.convert import as_ops
from loader_server.pipeline.operations.policies import learned_policy
from tests.support import data, richer
from tests.support.statistics import assert_same_distribution, distinct, features
from tests.support.stepping import in_python

SIZES = [(50, 44), (301, 255), (200, 333)]
PICTURES = [data.picture(at, *size) // 4 * 3 + 20 for at, size in enumerate(SIZES)]
# Our draws are the cheap ones, so there are more of them.
OUR_DRAWS, DRAWS = 2000, 800


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    samples = [(picture, at) for at, picture in enumerate(PICTURES)]
    return richer.store(tmp_path_factory.mktemp("pictures") / "store", samples)


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def native(transform):
    assert not in_python(transform)
    return from_plain(to_plain(as_ops(transform)))


def theirs(transform, count, sample=0):
    return np.array(
        [np.asarray(transform(Image.fromarray(PICTURES[sample]))) for _ in range(count)]
    )


@pytest.mark.parametrize("name", CHANGES)
def test_each_of_timms_changes_gives_its_pixels(store, name):
    for magnitude, interpolation in (0, Image.BICUBIC), (7, Image.BILINEAR), (13, Image.BICUBIC):
        settings = {"translate_const": 11, "img_mean": (9, 99, 199), "magnitude_max": 20}
        change = auto_augment.AugmentOp(
            name, 1, magnitude, settings | {"interpolation": interpolation}
        )
        policy = auto_augment.RandAugment([change], 1)
        wanted = distinct(theirs(policy, 16)).astype(int)
        ours = distinct(data.levels(store, native(policy), [0] * 16))
        # Both signs occur. Only a frame's outermost pixels may differ by more than rounding.
        differing = np.array([(np.abs(wanted - image) > 2).mean(axis=(1, 2, 3)) for image in ours])
        assert differing.min(axis=1).max() < 0.02 and differing.min(axis=0).max() < 0.02


@pytest.mark.parametrize(
    "text",
    ["rand-m9-mstd0.5-inc1", "rand-m7-n3-p0.9-mstd101", "rand-m9-tweights", "original", "v0-mstd1"],
)
def test_timms_policies_have_its_distribution(store, text):
    make = (
        auto_augment.rand_augment_transform
        if "rand" in text
        else auto_augment.auto_augment_transform
    )
    policy = make(text, {"translate_const": 20, "img_mean": (124, 116, 104)})
    ours = data.levels(store, native(policy), [0] * OUR_DRAWS)
    assert_same_distribution(features(ours) // 2, features(theirs(policy, DRAWS)) // 2)


def test_timms_policy_fills_at_the_crops_edge_and_keeps_its_order(store):
    settings = {"img_mean": (200, 100, 0)}
    shift, invert = (
        auto_augment.AugmentOp(name, 1, 10, settings) for name in ("TranslateXRel", "Invert")
    )
    for order, fill in (([shift, invert], (55, 155, 255)), ([invert, shift], (200, 100, 0))):
        chain = native([v1.CenterCrop(40), auto_augment.AutoAugment([order])])
        for image in data.levels(store, chain, [1] * 8):
            assert (image == fill).all(axis=2).mean() == pytest.approx(0.45)


@pytest.mark.parametrize("kind", v2.AutoAugmentPolicy)
def test_auto_augment_has_torchvisions_policies_and_distribution(store, kind):
    policy = v2.AutoAugment(kind, fill=(1, 2, 3))
    for pair, *ours in zip(
        policy._policies, *(each.T for each in learned_policy(kind.value)), strict=True
    ):
        assert [(name, p, level or 0) for name, p, level in pair] == list(zip(*ours, strict=True))
    ours = data.levels(store, native(policy), [0] * OUR_DRAWS)
    assert_same_distribution(features(ours) // 2, features(theirs(policy, DRAWS)) // 2)


def test_a_warp_moves_every_label_with_the_pixels(tmp_path):
    image = np.zeros((90, 90, 3), np.uint8)
    image[36:45, 46:55] = 255
    sample = {"image": image, "landmarks": [[50, 40]], "mask": image[..., 0] // 255}
    store = richer.store(tmp_path / "store", [sample | {"box": [46, 36, 55, 45]}])
    policy = auto_augment.rand_augment_transform(
        "rand-n3-p1", transforms=["Rotate", "ShearX", "TranslateYRel"]
    )
    batch = data.render(store, native([ops.CenterCrop(70), policy]), [0] * 200)
    is_paint = batch["image"][:, 0] > 0.75
    assert (is_paint ^ (batch["mask"] == 1)).sum(axis=(1, 2)).max() < 30
    for at in np.flatnonzero(is_paint.sum(axis=(1, 2)) > 68):
        centre = np.argwhere(is_paint[at]).mean(axis=0)[::-1]
        assert np.abs(centre - batch["landmarks"][at, 0]).max() < 0.7
        assert np.abs(centre + 0.5 - batch["box"][at].reshape(2, 2).mean(axis=0)).max() < 1.5
    assert not is_paint[~batch["visible"][:, 0]].sum(axis=(1, 2)).max() > 45
    assert 20 < batch["visible"].sum() < 200


@pytest.mark.parametrize(
    "make",
    [
        lambda: create_transform(96, interpolation="bicubic", crop_pct=0.9),
        lambda: create_transform(96, crop_mode="squash"),
        lambda: create_transform(96, crop_mode="border", interpolation="bicubic"),
        lambda: create_transform((3, 80, 120), interpolation="lanczos"),
        ResNet50_Weights.IMAGENET1K_V2.transforms,
        EfficientNet_B0_Weights.DEFAULT.transforms,
    ],
)
def test_evaluation_transforms_give_their_originals_pixels(store, make):
    for sample in (1, 2):
        ours = data.render(store, native(make()), [sample])["image"]
        assert np.abs(ours - theirs(make(), 1, sample)).max() * 0.229 * 255 < 3.5


def test_timms_random_interpolation_is_either_filter_half_of_the_time(store):
    whole = {"scale": (1, 1), "ratio": (50 / 44,) * 2}
    crop = RandomResizedCropAndInterpolation(120, interpolation="random", **whole)
    drawn = data.levels(store, native(crop), [0] * 400)
    kinds = distinct(drawn)
    assert len(kinds) == 2 and 150 < (drawn == kinds[0]).all(axis=(1, 2, 3)).sum() < 250
    for wanted in distinct(theirs(crop, 20)).astype(int):
        assert np.abs(kinds - wanted).max(axis=(1, 2, 3)).min() <= 2


@pytest.mark.parametrize(("mode", "count"), [("const", 1), ("rand", 1), ("pixel", 3)])
def test_timms_erasing_has_its_distribution(store, mode, count):
    start = [v1.ToTensor(), v1.Normalize([0.4] * 3, [0.2] * 3)]
    recipe = v1.Compose([*start, RandomErasing(0.6, mode=mode, max_count=count, device="cpu")])
    clean = theirs(v1.Compose(start), 1)

    def traces(images):
        is_erased = np.abs(images - clean).max(axis=1) > 1e-3
        roughness = (np.abs(np.diff(images[:, 0])) * is_erased[..., 1:]).mean(axis=(1, 2))
        colour = (images[:, 1] * is_erased).mean(axis=(1, 2))
        extents = is_erased.any(axis=1).sum(axis=1), is_erased.any(axis=2).sum(axis=1)
        return np.column_stack([is_erased.mean(axis=(1, 2)), *extents, roughness, colour])

    ours = data.render(store, native(recipe), [0] * OUR_DRAWS)["image"]
    assert_same_distribution(traces(ours), traces(theirs(recipe, DRAWS)))


def test_a_warped_sample_does_not_depend_on_its_batch(store):
    chain = native(
        create_transform(
            32, True, auto_augment="rand-m9-mstd0.5", interpolation="random", re_prob=0.5
        )
    )
    together = data.render(store, chain, [1] * 24)
    for at in range(24):
        alone = data.render(store, chain, [1], positions=[at])
        assert all(np.array_equal(alone[key][0], together[key][at]) for key in ("image", "affine"))


def test_what_we_have_not_read_runs_in_python(monkeypatch):
    class Mine(RandomResizedCropAndInterpolation):
        pass

    assert "subclass of RandomResizedCrop" in as_ops(Mine(9)).steps[0].why
    for text in ("augmix-m5", "3a"):
        assert in_python(create_transform(32, True, auto_augment=text))
    changed, hooked = v2.AutoAugment(), v2.Resize(9)
    changed._policies = changed._policies[:1]
    hooked.register_forward_hook(print)
    assert in_python(changed) and in_python(hooked)
    monkeypatch.setitem(auto_augment.NAME_TO_OP, "Invert", lambda image, **_: image)
    assert in_python(auto_augment.rand_augment_transform("rand"))
    monkeypatch.setattr(timm, "__version__", "2.0.0")
    assert "timm 2.0.0" in as_ops(create_transform(32, True)).steps[0].why
