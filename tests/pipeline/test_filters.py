"""The filters beside Pillow's."""

import cv2
import numpy as np
import pytest
from PIL import Image

from loader_client import ops
from loader_server.kernels import blur
from loader_server.kernels.records import SLACK
from tests.support import data, richer
from tests.support.drawings import guarded

PILLOW = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC, "lanczos": Image.LANCZOS}


def store_of(folder, pictures):
    return richer.store(folder / "store", [(each, 0) for each in pictures], max_side=0)


def apart(ours, wanted):
    return np.abs(ours.astype(int) - np.asarray(wanted)).max()


@pytest.mark.parametrize("name", ["bicubic", "lanczos"])
def test_any_resize_of_noise_is_pillows(tmp_path, name):
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (1, 50), (2, 3), (5, 1), *rng.integers(1, 200, (25, 2)).tolist()]
    # Black and white overshoots most, and so shows where the levels are cut.
    pictures = [rng.choice(np.uint8([0, 255, 90]), (*shape, 3)) for shape in shapes]
    store, flips = (
        store_of(tmp_path, pictures),
        [ops.RandomHorizontalFlip(1), ops.RandomVerticalFlip(1)],
    )
    for at, picture in enumerate(pictures):
        for height, width in [picture.shape[:2], *rng.integers(1, 130, (4, 2)).tolist()]:
            # Across first. From version 13 Pillow goes down first where the height shrinks most.
            across = Image.fromarray(picture).resize((width, len(picture)), PILLOW[name])
            wanted = np.asarray(across.resize((width, height), PILLOW[name]))
            resize = ops.Resize((height, width), name)
            (ours,), (turned,) = (data.levels(store, [resize, *more], [at]) for more in ([], flips))
            assert apart(ours, wanted) <= 2 and data.psnr(ours, wanted) > 55
            assert apart(turned[::-1, ::-1], wanted) <= 2


@pytest.mark.parametrize("name", PILLOW)
def test_large_shrinks_of_fine_stripes_stay_within_two_levels(tmp_path, name):
    x, y = np.meshgrid(np.arange(1280), np.arange(640))
    pictures = [np.uint8(np.stack([x % n, y % n, (x + y) % n], -1) == 0) * 255 for n in (2, 3, 7)]
    store = store_of(tmp_path, pictures)
    for shrink in (3.1, 4, 5.5, 8, 16, 32, 64, 100, 640):
        size = round(1280 / shrink), round(640 / shrink)
        for ours, picture in zip(
            data.levels(store, [ops.Resize(size[::-1], name)]), pictures, strict=True
        ):
            assert apart(ours, Image.fromarray(picture).resize(size, PILLOW[name])) <= 2


@pytest.mark.parametrize("name", PILLOW)
def test_floats_are_the_levels_in_every_layout(photos, name):
    for width in (7, 8, 16, 24, 48):
        for more in ([], [ops.Pad((8, 1), 9)], [ops.RandomRotation(20, fill=9)]):
            chain = [ops.RandomResizedCrop((12, width), interpolation=name), *more]
            wanted = data.levels(photos, chain) * np.float32(1 / 255)
            assert np.array_equal(data.render(photos, chain, channels_last=True)["image"], wanted)
            assert np.array_equal(data.render(photos, chain)["image"], wanted.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_after_a_resize_repeats_its_pixels(photos, mode):
    resize = ops.Resize((40, 52), "bicubic")
    wanted = np.pad(data.levels(photos, [resize]), [(0, 0), (30, 30), (21, 21), (0, 0)], mode)
    assert apart(data.levels(photos, [resize, ops.Pad((21, 30), padding_mode=mode)]), wanted) <= 1


@pytest.mark.parametrize("degrees", [7, 45, 100, 200])
def test_a_bicubic_rotation_is_pillows(tmp_path, degrees):
    pictures = [data.picture(0, *size, grain=1) for size in ((90, 70), (3, 40), (33, 2), (1, 1))]
    store, turn = store_of(tmp_path, pictures), ops.RandomRotation((degrees,) * 2, "bicubic")
    for at, picture in enumerate(pictures):
        wanted = Image.fromarray(picture).rotate(degrees, Image.BICUBIC)
        # Pillow rounds down. A point on the image's very edge may fall on either side.
        differs = np.abs(data.levels(store, [turn], [at])[0].astype(int) - wanted) > 1
        assert differs.mean() < 0.002


@pytest.mark.parametrize("turned", ["bilinear", "bicubic", None])
def test_a_bicubic_crop_and_a_rotation_meet_in_one_chain(tmp_path, turned):
    picture = data.picture(0, 400, 300, grain=7)
    store, resize = store_of(tmp_path, [picture]), ops.Resize((120, 160), "bicubic")
    chain = [resize, ops.RandomApply([ops.RandomRotation((20, 20), turned)])]
    upright = Image.fromarray(picture).resize((160, 120), Image.BICUBIC)
    rotated = upright.rotate(20, PILLOW[turned or "bicubic"])
    batch, inner = data.render(store, chain, [0] * 12, dtype="uint8"), np.s_[30:-30, 30:-30]
    is_turned = batch["affine"][:, 0, 1] != 0
    assert 0 < is_turned.sum() < 12
    for ours, wanted in zip(batch["image"], np.where(is_turned, 1, 0), strict=True):
        wanted = np.asarray([upright, rotated][wanted])
        assert apart(ours.transpose(1, 2, 0)[inner], wanted[inner]) <= 2


@pytest.mark.parametrize("name", PILLOW)
def test_torchvisions_and_pillows_names_are_understood(name):
    transforms = pytest.importorskip("torchvision.transforms")
    for given in (transforms.InterpolationMode(name), PILLOW[name], Image.Resampling(PILLOW[name])):
        assert ops.Resize(9, given) == ops.Resize(9, name)


def test_a_blur_has_the_bytes_of_opencvs():
    rng = np.random.default_rng(0)
    for _ in range(300):
        height, width, across, down = np.rint(2 ** rng.uniform(0, [6, 6, 4, 4])).astype(int)
        sigma, canvas = 2 ** rng.uniform(-3, 3), guarded(height * width * 4, SLACK)
        canvas[:] = rng.choice([0, 255, *rng.integers(0, 256, 3)], len(canvas))
        canvas = canvas.reshape(height, width, 4)
        wanted = cv2.GaussianBlur(canvas, (2 * across - 1, 2 * down - 1), sigma)
        blur.blur(canvas, sigma, across - 1, down - 1)
        assert np.array_equal(canvas, wanted)
