"""Ops with a torchvision name: the same windows and pixels, and the same distributions."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import ops
from loader_client.recipes.convert import as_ops
from tests.support import data, richer
from tests.support.statistics import assert_same_distribution, distinct, features

SIZES = [(101, 75), (64, 97), (230, 33), (50, 50)]
PICTURES = [data.picture(at, *size) // 4 * 3 + 20 for at, size in enumerate(SIZES)]
# Our draws are the cheap ones, so there are more of them.
OUR_DRAWS, DRAWS = 2000, 600


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    samples = [(picture, at) for at, picture in enumerate(PICTURES)]
    return richer.store(tmp_path_factory.mktemp("pictures") / "store", samples)


def theirs(transform, sample):
    return transform(torch.from_numpy(PICTURES[sample]).permute(2, 0, 1)).permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("transform", "most"),
    [
        *((v2.CenterCrop(size), 0) for size in (31, 32, (40, 111), 120)),
        *(
            (v2.Pad((3, 5, 7, 2), 9, mode), 0)
            for mode in ("constant", "edge", "reflect", "symmetric")
        ),
        (v2.Pad((2, -3), (1, 2, 3)), 0),
        (v2.Compose([v2.CenterCrop(20), v2.Pad(6, padding_mode="reflect")]), 0),
        (v2.RandomHorizontalFlip(1), 0),
        (v2.RandomVerticalFlip(1), 0),
        *((v2.Resize(size), 3) for size in (20, 45, 120, (31, 77))),
        (v2.Resize(40, max_size=60), 3),
        (v2.Resize(None, max_size=60), 3),
        (v2.Resize(29, antialias=False), 3),
        (v2.Grayscale(), 1),
        *((v2.RandomSolarize(threshold, 1), 0) for threshold in (0, 99.5, 128, 255)),
        *((v2.RandomPosterize(bits, 1), 0) for bits in (0, 3, 8)),
        *((v2.RandomAdjustSharpness(factor, 1), 1) for factor in (0, 2.5)),
        *((v2.RandomInvert(1), 0), (v2.RandomEqualize(1), 0), (v2.RandomAutocontrast(1), 1)),
        *(
            (v2.ColorJitter(**{name: (factor, factor)}), 1)
            for name in ("brightness", "contrast", "saturation")
            for factor in (0.4, 1.7, 9)
        ),
        *((v2.ColorJitter(hue=(turn, turn)), 1) for turn in (-0.5, -0.1, 0.07, 0.4)),
        (v2.GaussianBlur((5, 9), 1.5), 2),
        (v2.GaussianBlur(23, 0.7), 2),
    ],
    ids=str,
)
def test_fixed_ops_give_torchvisions_pixels(store, transform, most):
    for sample in range(len(SIZES)):
        chain = as_ops([v2.ToImage(), transform])
        ours, wanted = data.levels(store, chain, [sample])[0], theirs(transform, sample)
        assert ours.shape == wanted.shape
        difference = np.abs(ours.astype(int) - wanted)
        assert difference.max() <= most and difference.mean() < 0.6


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomRotation((25, 25), "bilinear"),
        v2.RandomRotation((-70, -70), "bilinear", expand=True),
        v2.RandomRotation((90, 90), "bilinear", expand=True),
        v2.RandomRotation((25, 25), "bilinear", center=(20, 10)),
        v2.RandomAffine((15, 15), None, (1.2, 1.2), (10, 10, -20, -20), "bilinear"),
    ],
    ids=str,
)
def test_turns_give_torchvisions_pixels_away_from_the_edge(store, transform):
    for sample, picture in enumerate(PICTURES):
        ours, wanted = data.levels(store, as_ops(transform), [sample])[0], theirs(transform, sample)
        inner = transform(torch.ones(1, *picture.shape[:2]))[0].numpy() > 0.999
        assert ours.shape == wanted.shape
        assert np.abs(ours.astype(int) - wanted)[inner].max() <= 2


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomResizedCrop(16),
        v2.RandomResizedCrop(16, scale=(0.9, 1), ratio=(0.5, 0.6)),
        v2.RandomCrop(40, padding=(1, 2, 3, 4)),
        v2.RandomCrop((90, 50), pad_if_needed=True),
        v2.Compose([v2.RandomResize(40, 60), v2.CenterCrop(16)]),
        v2.RandomAffine(30, (0.1, 0.2), (0.8, 1.3), (-10, 10, 0, 20)),
        v2.RandomRotation((-10, 80)),
        v2.RandomHorizontalFlip(0.3),
        v2.RandomApply([v2.RandomVerticalFlip(1), v2.RandomRotation(9)], 0.7),
        v2.RandomChoice([v2.RandomVerticalFlip(1), v2.RandomRotation(40)], [1, 3]),
    ],
    ids=str,
)
def test_random_geometry_has_torchvisions_distribution(store, transform):
    torch.manual_seed(0)
    corners = np.array([[0.0, 0], [101, 0], [30, 75]])
    affine = data.render(store, as_ops(transform), [0] * OUR_DRAWS, fields=["affine"])["affine"]
    ours = (corners - 0.5) @ affine[:, :, :2].transpose(0, 2, 1) + affine[:, None, :, 2] + 0.5
    points = tv_tensors.KeyPoints(corners, canvas_size=(75, 101))
    wanted = np.array([transform(points).numpy() for _ in range(DRAWS)])
    if "Flip" in str(
        transform
    ):  # torchvision mirrors keypoints as centres, and turns them as edges.
        ours, wanted = ours[:, 1:] - ours[:, :1], wanted[:, 1:] - wanted[:, :1]
    assert_same_distribution(ours.reshape(OUR_DRAWS, -1), wanted.reshape(DRAWS, -1))


@pytest.mark.parametrize(
    "transform",
    [
        v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v2.RandomGrayscale(0.3),
        v2.GaussianBlur(9),
        *(v2.RandomSolarize(128, 0.2), v2.RandomPosterize(2, 0.7), v2.RandomInvert(0.3)),
        *(v2.RandomEqualize(), v2.RandomAutocontrast(), v2.RandomAdjustSharpness(5)),
        v2.RandomErasing(0.7),
        v2.RandAugment(),
        v2.TrivialAugmentWide(),
    ],
    ids=str,
)
def test_random_colour_has_torchvisions_distribution(store, transform):
    torch.manual_seed(0)
    chain = as_ops(transform)
    if hasattr(transform, "interpolation"):
        chain = [type(chain[0])(interpolation="nearest")]
    wanted = [theirs(transform, 3) for _ in range(DRAWS)]
    assert_same_distribution(features(data.levels(store, chain, [3] * OUR_DRAWS)), features(wanted))


@pytest.mark.parametrize(
    ("name", "given"),
    [("TrivialAugmentWide", {"num_magnitude_bins": 4}), ("RandAugment", {"num_ops": 1})],
)
def test_each_draw_of_a_policy_is_one_of_torchvisions_and_all_occur(store, name, given):
    torch.manual_seed(0)
    policy = getattr(v2, name)(interpolation="bilinear", **given)
    wanted = distinct([theirs(policy, 3) for _ in range(700)]).astype(np.int16)
    ours = distinct(data.levels(store, as_ops(policy), [3] * 700)).astype(np.int16)
    # Only the pixels along a turned edge may differ: torchvision blends them with the fill.
    differing = np.array([(np.abs(wanted - image) > 2).mean(axis=(1, 2, 3)) for image in ours])
    assert differing.min(axis=1).max() < 0.09 and differing.min(axis=0).max() < 0.09


def test_a_policy_moves_the_labels(tmp_path):
    image = np.zeros((90, 90, 3), np.uint8)
    image[38:43, 48:53] = 255
    store = richer.store(tmp_path / "store", [{"image": image, "landmarks": [[50, 40]]}])
    batch = data.render(store, [ops.TrivialAugmentWide()], [0] * 200)
    moved = np.abs(batch["landmarks"][:, 0] - (50, 40)).max(axis=1) > 4
    for sample in np.flatnonzero(moved & batch["visible"][:, 0]):
        x, y = np.rint(batch["landmarks"][sample, 0]).astype(int)
        assert batch["image"][sample, 0, y, x] > 0.9
    assert moved.sum() > 30


def test_normalize_and_caffes_means(store):
    pixels = torch.from_numpy(PICTURES[0]).permute(2, 0, 1)
    wanted = v2.Normalize(data.NORMALIZE.mean, data.NORMALIZE.std)(pixels / 255)
    assert (
        np.abs(data.render(store, [data.NORMALIZE], [0])["image"][0] - wanted.numpy()).max() < 1e-6
    )
    caffe = data.render(store, [ops.ToBGR(), ops.Normalize((104, 117, 123), 1, scale=255)], [0])
    assert np.array_equal(
        caffe["image"][0].transpose(1, 2, 0), PICTURES[0][..., ::-1] - np.array([104, 117, 123])
    )


def test_erasing_after_normalize_acts_on_the_floats(store):
    plain = data.render(store, [data.NORMALIZE], [3] * 20)["image"]
    zero = data.render(store, [data.NORMALIZE, ops.RandomErasing(1)], [3] * 20)["image"]
    noise = data.render(store, [data.NORMALIZE, ops.RandomErasing(1, value="random")], [3] * 20)[
        "image"
    ]
    erased = zero != plain
    assert erased.any(axis=(1, 2, 3)).all() and not zero[erased].any()
    assert abs(noise[erased].mean()) < 0.05 and abs(noise[erased].std() - 1) < 0.05


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_blends_images_and_labels_as_torchvision_does(store, name):
    torch.manual_seed(0)
    crop, mix = ops.CenterCrop(32), getattr(v2, name)(alpha=0.6, num_classes=4)
    plain = data.render(store, [crop])["image"]
    rolled, shares = np.roll(plain, 1, axis=0), []
    for seed in range(250):
        batch = data.render(store, [crop, *as_ops(mix)], seed=seed)
        own = batch["label"][0, 0]
        assert np.allclose(
            batch["label"], own * np.eye(4) + (1 - own) * np.roll(np.eye(4), 1, 0), atol=1e-6
        )
        if name == "MixUp":
            assert np.allclose(batch["image"], own * plain + (1 - own) * rolled, atol=1e-6)
        else:
            pasted = (batch["image"] != plain).any(axis=(0, 1))
            assert np.array_equal(batch["image"], np.where(pasted, rolled, plain))
            assert pasted.mean() == pytest.approx(1 - own)
        shares.append([own])
    wanted = [[mix(torch.from_numpy(plain), torch.arange(4))[1][0, 0]] for _ in shares]
    assert_same_distribution(np.array(shares), np.array(wanted))


def test_a_batch_gets_one_of_two_mixes(store):
    chain = [ops.CenterCrop(32), ops.RandomChoice([ops.MixUp(), ops.CutMix()])]
    plain = data.render(store, chain[:1])["image"]
    cut = [
        np.isin(data.render(store, chain, seed=seed)["image"], plain).all() for seed in range(60)
    ]
    assert 15 < sum(cut) < 45


@pytest.mark.parametrize(
    ("options", "bar"), [({"encoding": "original"}, 42), ({"encoding": "jpeg"}, 36.5)], ids=str
)
def test_real_photos_meet_the_fidelity_bar(shared, options, bar):
    transform = v2.Compose([v2.Resize(256), v2.CenterCrop(224)])
    store = data.build(shared / "photos/train.txt", **options)
    scores = [
        data.psnr(
            image, transform(Image.open(shared / "photos" / store.name_of(at)).convert("RGB"))
        )
        for at, image in enumerate(data.levels(store, as_ops(transform)))
    ]
    assert np.median(scores) > bar


def test_a_turned_image_that_shrinks_much_does_not_alias(tmp_path):
    checks = (np.indices((600, 600)).sum(axis=0) % 2 * 255).astype(np.uint8)
    store = richer.store(tmp_path / "store", [(checks, 0)], max_side=0)
    for side in (300, 150, 41):
        chain = [ops.Resize(side), ops.RandomRotation((10, 10)), ops.CenterCrop(24)]
        assert np.abs(data.levels(store, chain) - 127.5).max() < 6
