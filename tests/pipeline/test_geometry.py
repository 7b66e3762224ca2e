"""Labels stay on their pixels, under any chain of ops."""

import random

import cv2
import numpy as np
import pytest

from loader_client import LoaderError, ops
from tests.support import data, richer

COLOURS = np.eye(3)
MIRROR = [1, 0, 2]


def any_chain(seed, modes=("constant",), subject=ops.CropToLandmarks, fill=0):
    rng = random.Random(seed)

    def size():
        return rng.randint(110, 170), rng.randint(110, 170)

    makers = [
        lambda: ops.Resize(size()),
        lambda: ops.Resize(rng.randint(110, 170)),
        lambda: ops.RandomResize(110, 170),
        lambda: ops.CenterCrop(size()),
        lambda: ops.RandomCrop(size(), 5, True, fill, rng.choice(modes)),
        lambda: ops.RandomResizedCrop(size(), scale=(0.6, 1)),
        lambda: ops.Pad([rng.randint(0, 9) for _ in range(4)], fill, rng.choice(modes)),
        lambda: ops.Letterbox(size(), fill),
        lambda: ops.RandomAffine(180, (0.1, 0.1), (0.8, 1.2), (-9, 9, -9, 9), fill=fill),
        lambda: ops.RandomRotation(60, expand=rng.random() < 0.5, fill=fill),
        lambda: ops.RandomHorizontalFlip(),
        lambda: ops.RandomVerticalFlip(),
        lambda: subject(size(), scale=rng.uniform(2, 3)),
        lambda: ops.RandomApply([ops.RandomRotation(20, fill=fill)]),
        lambda: ops.RandomChoice([ops.RandomHorizontalFlip(1), ops.Pad(3, fill)]),
    ]
    return [rng.choice(makers)() for _ in range(rng.randint(1, 4))] + [ops.Pad(0, fill)]


@pytest.fixture(scope="module")
def dotted(tmp_path_factory):
    """Each landmark is a soft dot in a channel of its own."""
    folder, rng, points = tmp_path_factory.mktemp("dots"), np.random.default_rng(1), []
    for at, (width, height) in enumerate([(160, 140), (131, 157), (533, 471), (903, 751)]):
        own = (
            np.array([[0.38, 0.4], [0.62, 0.4], [0.5, 0.62]]) + rng.uniform(-0.02, 0.02, (3, 2))
        ) * (width, height)
        ys, xs = np.ogrid[:height, :width]
        spread = 2 * (width / 60) ** 2
        dots = [np.exp(-((xs - x) ** 2 + (ys - y) ** 2) / spread) for x, y in own]
        data.save(folder / f"{at}.png", np.rint(np.stack(dots, -1) * 255).astype(np.uint8))
        np.savetxt(folder / f"{at}.txt", own)
        points.append(own)
    (folder / "pairs").write_text("0 1\n")
    return data.listing(folder, [f"{at}.png" for at in range(4)]), np.array(points)


def centroid(plane):
    ys, xs = np.mgrid[: plane.shape[0], : plane.shape[1]]
    return np.array([(plane * xs).sum(), (plane * ys).sum()]) / plane.sum()


@pytest.mark.parametrize(
    "options",
    [{}, {"encoding": "original"}, {"encoding": "raw", "max_side": 400, "subject_side": 0}],
    ids=str,
)
def test_a_dot_is_found_at_each_landmark(dotted, options):
    file, points = dotted
    store = data.build(file, landmark_scheme=str(file.parent / "pairs"), **options)
    checked = mirrored = 0
    for seed in range(100):
        sample = seed % 4
        chain = [ops.Resize(150), *any_chain(seed)]
        batch = data.render(store, chain, [sample], seed)
        image, affine = batch["image"][0], batch["affine"][0]
        order = MIRROR if np.linalg.det(affine[:, :2]) < 0 else [0, 1, 2]
        mirrored += order == MIRROR
        moved = points[sample] @ affine[:, :2].T + affine[:, 2]
        assert np.abs(moved[order] - batch["landmarks"][0]).max() < 1e-3
        for place, channel in enumerate(order):
            plane = image[channel]
            whole = (
                2
                * np.pi
                * (data.records(store)["size"][sample, 0] / 60) ** 2
                * abs(np.linalg.det(affine[:, :2]))
            )
            if plane.sum() > 0.985 * whole:  # No edge cuts the dot.
                assert np.abs(centroid(plane) - batch["landmarks"][0, place]).max() < 0.25, chain
                assert batch["visible"][0, place]
                checked += 1
    assert checked > 200 and mirrored > 8


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    """Red is 255 exactly where the mask is 7, in a box; green is 255 all over the image."""
    samples = []
    for width, height in [(160, 140), (131, 157)]:
        mask = np.full((height, width), 300)
        mask[41:100, 50:93] = 7
        image = np.stack([(mask == 7) * 255, mask * 0 + 255, mask * 0], -1).astype(np.uint8)
        samples.append({"image": image, "mask": mask, "box": [50, 41, 93, 100]})
    return richer.store(tmp_path_factory.mktemp("regions") / "store", samples)


def test_a_mask_keeps_its_values_and_stays_on_its_image(regions):
    seen = set()
    for seed in range(100):
        modes = ("constant", "edge", "reflect", "symmetric")
        chain = any_chain(seed, modes, ops.CropToBox, {"image": 0, "mask": 255})
        batch = data.render(regions, chain, [seed % 2], seed)
        mask, (red, green, _) = batch["mask"][0], batch["image"][0]
        seen |= set(np.unique(mask).tolist())
        # Each pass blends the image at an edge, and moves the mask's by up to half a pixel.
        near = np.ones((2 * int(4 * batch["drift"][0]) + 1,) * 2, np.uint8)
        inner = {
            value: cv2.erode((mask == value).astype(np.uint8), near, borderValue=0) > 0
            for value in (7, 300, 255)
        }
        assert (red[inner[7]] > 0.5).all() and (red[inner[300]] < 0.5).all(), chain
        assert (green[inner[255]] < 0.5).all() and (green[inner[7] | inner[300]] > 0.5).all(), chain
    assert seen == {7, 300, 255, 0}  # CenterCrop pads with 0.


def test_a_box_holds_its_object(regions):
    for seed in range(100):
        batch = data.render(regions, any_chain(seed, subject=ops.CropToBox), [seed % 2], seed)
        ys, xs = np.nonzero(batch["mask"][0] == 7)
        left, top, right, bottom = batch["box"][0]
        # The last pass takes each pixel at its centre, so only those before it count.
        within = batch["drift"][0] - 0.49
        assert len(xs) and left - within <= xs.min() + 0.5 and xs.max() + 0.5 <= right + within
        assert top - within <= ys.min() + 0.5 and ys.max() + 0.5 <= bottom + within


def test_an_unturned_box_is_exact(regions):
    box = data.render(regions, [ops.Resize((70, 80)), ops.RandomHorizontalFlip(1)], [0])["box"]
    assert box.tolist() == [[33.5, 20.5, 55, 50]]


def test_a_rotation_sees_past_our_own_windows_alone(regions):
    def darkest(*chain):
        return data.levels(regions, [*chain, ops.RandomRotation((45, 45))])[..., 1].min()

    window = ops.CropToBox(40, scale=0.6)
    assert darkest(window) == darkest(window, ops.RandomHorizontalFlip(), ops.Resize(30)) == 255
    for closing in (ops.CenterCrop(30), ops.Pad(1, 255), ops.Resize(50), ops.RandomEqualize(1)):
        assert darkest(window, closing) == 0
    assert darkest(ops.CenterCrop(60)) == 0


def test_the_landmark_window_is_centred_and_scaled(faces):
    points = data.render(faces, [ops.CropToLandmarks((60, 40), scale=2)])["landmarks"] + 0.5
    low, high = points.min(axis=1), points.max(axis=1)
    assert np.allclose((low + high) / 2, (20, 30), atol=1e-3)
    assert np.allclose(((high - low) / (40, 60)).max(axis=1), 0.5, atol=1e-4)


def test_unlabelled_points_are_zero_and_swap_with_their_flags(tmp_path):
    sample = {
        "image": data.picture(0, 50, 50),
        "landmarks": [[10, 10], [np.nan, np.nan], [25, 60], [15, 30], [35, 30]],
        "labelled": [True, False, True, True, True],
    }
    store = richer.store(tmp_path / "store", [sample], landmark_scheme="celeba5")
    chain = [ops.RandomHorizontalFlip(1), ops.Heatmaps(25, 2), ops.NormalizeLandmarks()]
    batch = data.render(store, chain)
    assert batch["labelled"].tolist() == [[False, True, True, True, True]]
    assert batch["visible"].tolist() == [[False, True, False, True, True]]
    assert np.allclose(batch["landmarks"][0, :2], [[0, 0], [39.5 / 50, 10.5 / 50]])
    ys, xs = np.mgrid[:25, :25]
    wanted = np.exp(-((xs - 19.25) ** 2 + (ys - 4.75) ** 2) / 8)
    assert np.allclose(batch["heatmaps"][0, 1], wanted, atol=1e-6)
    assert not batch["heatmaps"][0, [0, 2]].any()


def test_one_hot_leaves_ignored_values_in_no_plane(regions):
    planes = data.render(regions, [ops.OneHotMask(8)], [0])["mask"]
    assert planes.shape == (1, 8, 140, 160) and planes.dtype == np.float32
    assert planes[0, 7].sum() == planes.sum() == 59 * 43


def test_a_target_gets_the_geometry_and_no_colour_change(tmp_path):
    image = data.picture(0, 70, 60)
    store = richer.store(tmp_path / "store", [{"image": image, "target_image": image}] * 4)
    moves = [ops.RandomResizedCrop(32), ops.RandomRotation(20)]
    plain = data.render(store, [*moves, ops.ToBGR(), data.NORMALIZE])
    jitter = data.render(store, [*moves, ops.ColorJitter(0.5), ops.ToBGR(), data.NORMALIZE])
    assert np.array_equal(plain["image"], plain["target_image"])
    assert np.array_equal(plain["image"], jitter["target_image"])
    assert not np.array_equal(plain["image"], jitter["image"])


def test_past_the_subject_crop_come_real_pixels_and_a_hint(tmp_path):
    file = data.faces(tmp_path, 4)
    wide = [ops.CropToLandmarks(64, scale=3.2)]
    cropped = data.render(data.build(file), wide)
    assert np.array_equal(
        cropped["image"], data.render(data.build(file, subject_side=0), wide)["image"]
    )
    assert "--subject-margin" in cropped["notices"][0]
    assert not data.render(data.build(file), data.FACE_OPS)["notices"]
    assert (
        "--subject-side"
        in data.render(data.build(file, subject_side=30), data.FACE_OPS)["notices"][0]
    )
    small = data.build(file, subject_side=0, max_side=40)
    assert data.render(small, data.FACE_OPS)["notices"] == []


def test_an_image_of_one_pixel_renders(tmp_path):
    store = richer.store(tmp_path / "store", [(np.full((1, 1, 3), (9, 90, 200), np.uint8), 0)])
    for chain in ([ops.Resize(9)], [ops.Resize(30), ops.RandomRotation(40), ops.CenterCrop(9)]):
        assert (data.levels(store, chain) == (9, 90, 200)).all()


@pytest.mark.parametrize(
    ("chain", "words"),
    [
        ([ops.Resize(32)], r"images/\d+.jpg: the ops leave it at .* batch_size=1"),
        ([ops.RandomCrop(500)], "images/0.jpg: RandomCrop .* pad_if_needed"),
        ([ops.CropToLandmarks(32)], "CropToLandmarks needs landmarks"),
        ([data.NORMALIZE, ops.Pad(1, 9)], "Pad before Normalize"),
        ([data.NORMALIZE, ops.RandomErasing(), ops.CenterCrop(9)], "CenterCrop before it"),
        ([ops.Resize((8000, 8000)), ops.Pad(8000, 0, "edge"), ops.Resize((9, 9))], "200 megap"),
        ([data.NORMALIZE, ops.ColorJitter(1)], "before Normalize"),
        ([ops.Grayscale(), data.NORMALIZE], "1 channel"),
        ([ops.RandomApply([data.NORMALIZE])], "every sample"),
        ([ops.Resize(9), ops.Views([[]])], "only op"),
        ([ops.Resize((8000, 8000)), ops.Pad(200)], "limit of 8192"),
        ([ops.Resize((4000, 4000))], "limit of 2 GiB"),
        ([ops.Custom("absent")], "--plugin"),
        ([ops.MixUp(num_classes=2)], "from 0 to 4"),
    ],
)
def test_ops_that_cannot_work_say_why(photos, chain, words):
    with pytest.raises(LoaderError, match=words):
        data.render(photos, chain)
