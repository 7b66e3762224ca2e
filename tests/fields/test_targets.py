"""A target that is a whole multiple of its image stays on the image's pixels."""

import random

import cv2
import numpy as np
import pytest

from loader_client import LoaderError, ops
from loader_server.sources.spec import ListSpec
from tests.support import data


def pairs(folder, sizes, suffix="png", grain=2):
    """Each of `sizes` is an image's width and height, and then its target's."""
    for at, (*small, width, height) in enumerate(sizes):
        large = data.picture(at, width, height, grain)
        data.save(folder / f"large{at}.{suffix}", large, quality=95)
        data.save(folder / f"{at}.png", cv2.resize(large, small, interpolation=cv2.INTER_AREA))
    return data.listing(folder, [f"{at}.png large{at}.{suffix}" for at in range(len(sizes))])


@pytest.mark.parametrize(
    ("scale", "encoding"), [(2, "original"), (3, "raw"), (4, "raw"), (7, "original")]
)
def test_crops_flips_and_right_angles_take_exactly_the_targets_pixels(tmp_path, scale, encoding):
    store = data.build(pairs(tmp_path, [(31, 26, 31 * scale, 26 * scale)]), encoding=encoding)
    large, rng = data.picture(0, 31 * scale, 26 * scale, 2), random.Random(scale)
    moves = [ops.RandomHorizontalFlip(), ops.RandomVerticalFlip(), ops.RandomRotation((90, 90))]
    for seed in range(30):
        chain = [ops.RandomCrop(rng.randint(1, 20)), *rng.sample(moves, rng.randint(0, 3))]
        batch = data.render(store, chain, seed=seed, dtype="uint8", channels_last=True)
        side, affine = batch["image"].shape[1] * scale, batch["affine"][0].astype(float)
        # The same matrix, between the centres of pixels that are `scale` times as fine.
        affine[:, 2] = affine[:, 2] * scale + (scale - 1) / 2 * (1 - affine[:, :2].sum(axis=1))
        wanted = cv2.warpAffine(large, affine, (side, side), flags=cv2.INTER_NEAREST)
        assert np.array_equal(batch["target_image"][0], wanted), chain


@pytest.mark.parametrize(
    "options", [{}, {"encoding": "jpeg"}, {"encoding": "original"}, {"max_side": 90}], ids=str
)
def test_under_any_geometry_the_shrunk_target_is_the_image(tmp_path, options):
    store = data.build(pairs(tmp_path, [(120, 100, 480, 400)], "jpg", grain=90), **options)
    for chain in (
        [ops.RandomResizedCrop(40)],
        [ops.Resize((12, 14))],
        [ops.RandomRotation(40), ops.CenterCrop(40)],
        [ops.RandomCrop(30), ops.Pad(5, fill=200), ops.ToBGR()],
    ):
        batch = data.render(store, chain, [0] * 8, dtype="uint8", channels_last=True)
        for image, target in zip(batch["image"], batch["target_image"], strict=True):
            shrunk = cv2.resize(target, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
            assert data.psnr(shrunk, image) > (26 if len(image) == 12 else 33), chain


def test_a_target_of_another_multiple_or_of_none_is_a_bad_sample(tmp_path):
    good = (10, 8, 40, 32)
    store = data.build(pairs(tmp_path, [good, (10, 8, 20, 16), good, (10, 8, 41, 32), good]))
    other, none = map(str, store.problems())
    assert "train.txt:2: large1.png is 20 x 16" in other and "target_image" in other
    assert "4 times" in other and "make it 40 x 32" in other
    assert "train.txt:4: large3.png is 41 x 32" in none
    assert "make it 40 x 32" in none
    with pytest.raises(LoaderError, match="(?s)train.txt:1: large0.png .*give the smaller file"):
        data.build(pairs(tmp_path, [(40, 32, 10, 8)]))
    with pytest.raises(LoaderError, match="its target at 4 times that, past the limit of 8192"):
        data.render(store, [ops.Resize((2100, 10))], [0])


def test_if_no_target_fits_the_advice_is_the_nearest_multiple(tmp_path):
    with pytest.raises(LoaderError, match="make it 128 x 96"):
        data.build(pairs(tmp_path, [(32, 24, 130, 97)]))


def test_another_multiple_than_that_of_like_is_refused(tmp_path):
    train, val = pairs(tmp_path / "a", [(8, 8, 32, 32)]), pairs(tmp_path / "b", [(8, 8, 16, 16)])
    with pytest.raises(LoaderError, match="is 16 x 16, .* must be 4 times"):
        data.build(ListSpec((str(val),), like=str(train)))
