"""Random chains give as Python steps what their library gives when it is called directly."""

import random
from typing import NamedTuple

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import ops
from tests.support import data
from tests.support.stepping import built, render

WIDTH, HEIGHT, ORDER = 56, 44, [1, 0, 2]
IMAGE = data.picture(0, WIDTH, HEIGHT)
MASK = (data.picture(1, WIDTH, HEIGHT)[..., 0] // 64).astype(np.uint8)
DEPTH = 1 + data.picture(2, WIDTH, HEIGHT)[..., 0].astype(np.float32) / 8
BOXES = np.float32([[18, 12, 40, 33], [1, 2, 9, 8], [44, 30, 55, 43], [20, 1, 24, 42]])
POINTS = (BOXES[:, None, :2] + [[1, 1], [3, 2], [2, 4]]).astype(np.float32)
BILINEAR, FILL = v2.InterpolationMode.BILINEAR, {tv_tensors.Mask: -100, "others": 0}
CHAINS = 40


@pytest.fixture(scope="module", params=["one box", "boxes"])
def store(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    (folder / "pairs.txt").write_text("0 1\n")
    sample = {"image": IMAGE, "mask": MASK, "depth": DEPTH}
    if request.param == "boxes":
        sample |= {"boxes": BOXES, "box_labels": np.arange(4), "box_landmarks": POINTS}
    else:
        sample |= {"box": BOXES[0], "landmarks": POINTS[0], "target_image": IMAGE[::-1]}
    path = built([sample], folder / "store", landmark_scheme=folder / "pairs.txt")
    return path, len(BOXES) if request.param == "boxes" else 1


class Wanted(NamedTuple):
    """`numbers` are those of the boxes that are left. `points` are those of all boxes."""

    image: np.ndarray
    target: np.ndarray
    mask: np.ndarray
    depth: np.ndarray
    boxes: np.ndarray
    numbers: np.ndarray
    points: np.ndarray


def compare(batch, wanted, mirrors, slack=1e-3):
    assert np.allclose(batch["image"][0], wanted.image, atol=1e-5)
    assert np.array_equal(batch["mask"][0], wanted.mask)
    assert np.allclose(batch["depth"][0, 0], wanted.depth)
    points = wanted.points[:, ORDER] if mirrors % 2 else wanted.points
    is_real = (wanted.boxes[:, 2:] > wanted.boxes[:, :2]).all(axis=1)
    if "box" in batch:
        assert np.allclose(batch["target_image"][0], wanted.target)
        assert np.allclose(batch["landmarks"], points, atol=slack)
        if is_real.any():
            assert np.allclose(batch["box"], wanted.boxes, atol=1e-3)
        return
    numbers = wanted.numbers[is_real]
    assert batch["box_labels"][0].tolist() == numbers.tolist()
    assert np.allclose(batch["boxes"][0], wanted.boxes[is_real], atol=1e-3)
    assert np.allclose(batch["box_landmarks"][0], points[numbers], atol=slack)


def reseed(*inputs):
    """Stands before each transform, so that it draws the same numbers in both runs."""
    torch.manual_seed(7)
    return inputs if len(inputs) > 1 else inputs[0]


RESEED = ops.Python(reseed, moves_pixels=False)
FLIPS = [v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)]
SHIFTS = [
    v2.RandomCrop((36, 40), pad_if_needed=True, fill=FILL),
    v2.CenterCrop((34, 38)),
    v2.Pad((1, 2, 3, 4), fill=FILL),
    v2.Pad(3, fill=1),
    v2.RandomZoomOut(FILL, (1, 1.5), p=1),
]
WARPS = [
    v2.Resize((40, 50), v2.InterpolationMode.NEAREST),
    v2.RandomResizedCrop((42, 48), (0.7, 1)),
    v2.RandomRotation(30, BILINEAR, fill=FILL),
    v2.RandomRotation(30, fill=1),
    v2.RandomAffine(10, (0.1, 0.1), (0.8, 1.2), 5, BILINEAR, FILL),
    v2.RandomPerspective(0.2, 1, fill=FILL),
]
COLOURS = [v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.GaussianBlur(3), v2.RandomGrayscale(1)]
CONTAINERS = [
    lambda chain: chain,
    lambda chain: [v2.Compose(chain)],
    lambda chain: [v2.RandomApply(chain, 1)],
    lambda chain: [v2.RandomChoice([v2.Compose(chain)])],
    lambda chain: [v2.RandomOrder([v2.Compose(chain)])],
    lambda chain: [ops.Python(v2.Compose(chain))],
]


def by_torchvision(transforms, count):
    """As our docs say, a box that leaves the image is dropped, and a target keeps its colours."""
    canvas = HEIGHT, WIDTH
    images = Image.fromarray(IMAGE), Image.fromarray(IMAGE[::-1])
    boxes = tv_tensors.BoundingBoxes(BOXES[:count], format="XYXY", canvas_size=canvas)
    labels = {"boxes": boxes, "labels": torch.arange(count)}
    mask, points = (
        tv_tensors.Mask(MASK.astype(np.int64)),
        tv_tensors.KeyPoints(POINTS[:count], canvas_size=canvas),
    )
    # Masks are filled with 1 or -100, so depth is moved as a mask in which neither can occur.
    given = images[0], labels, images[1], mask, tv_tensors.Mask(DEPTH + 1000), points
    for transform in transforms:
        target, given = given[2], list(transform(*reseed(*given)))
        given[2] = target if transform in COLOURS else given[2]
        if count > 1:
            boxes, numbers = given[1].values()
            is_real = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
            given[1] = {
                "boxes": tv_tensors.wrap(boxes[is_real], like=boxes),
                "labels": numbers[is_real],
            }
    image, labels, target, mask, depth, points = given
    arrays = image, target, mask, (depth - 1000).clamp(0), *labels.values(), points
    return Wanted(*(each.numpy() for each in arrays))


def test_torchvision(store):
    path, count = store
    for seed in range(CHAINS):
        rng = random.Random(seed)
        is_exact = seed % 2
        moves = FLIPS + SHIFTS + ([] if is_exact else WARPS)
        moves += [v2.SanitizeBoundingBoxes(7, 60)] if count > 1 else []
        floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
        transforms = [
            *rng.choices(moves + COLOURS, k=rng.randint(0, 2)),
            *floats,
            *rng.choices(moves + COLOURS, k=rng.randint(0, 2)),
            v2.Normalize([0.4] * 3, [0.3] * 3),
            *rng.choices(moves, k=rng.randint(0, 1)),
        ]
        chain = [each for transform in transforms for each in (RESEED, transform)]
        start = rng.randrange(0, len(chain), 2)
        chain[start:] = rng.choice(CONTAINERS)(chain[start:])
        batch = render(path, [*chain, RESEED])
        # Under a warp, torchvision counts points from a pixel's corner, and we from its centre.
        mirrors, slack = sum(each in FLIPS for each in transforms), 1e-3 if is_exact else 1
        try:
            compare(batch, by_torchvision(transforms, count), mirrors, slack)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {transforms}") from error


class Reseeding(A.ImageOnlyTransform):
    """All transforms of a `Compose` share its generators."""

    def apply(self, image, **params):
        self.py_random.seed(7)
        self.random_generator.bit_generator.state = np.random.PCG64(7).state
        return image


def albumentations_chain(rng, fill):
    """Return a chain, and how often it mirrors. Masks get this fill."""
    border = {"border_mode": cv2.BORDER_CONSTANT, "fill_mask": fill, "p": 1}
    flips = [A.HorizontalFlip(p=1), A.VerticalFlip(p=1), A.Transpose(p=1)]
    others = [
        A.RandomCrop(30, 34, pad_if_needed=True, **border),
        A.PadIfNeeded(64, 64, **border),
        A.Affine((0.8, 1.2), 0.1, rotate=(-30, 30), **border),
        A.Rotate(40, **border),
        A.Perspective(**border),
        A.CoarseDropout(fill_mask=fill, p=1),
        A.RandomRotate90(p=1),
        A.Resize(40, 50),
        A.RandomResizedCrop((36, 36), (0.6, 1)),
        A.RandomBrightnessContrast(p=1),
    ]
    chain = rng.choices(flips + others, k=rng.randint(1, 4))
    mirrors = sum(each in flips for each in chain)
    start, kind = rng.randrange(len(chain)), rng.choice([A.Compose, A.Sequential])
    chain[start:] = [A.OneOf([kind([Reseeding(p=1), *chain[start:]], p=1)], p=1)]
    return [Reseeding(p=1), *chain], mirrors


def by_albumentations(chain, count, mask, **filters):
    compose = A.Compose(
        chain,
        A.BboxParams("pascal_voc", ["numbers"], **filters),
        A.KeypointParams("xy", remove_invisible=False),
        {"target": "image"},
    )
    compose.set_random_state(np.random.default_rng(), random.Random())
    labels = {"bboxes": BOXES[:count], "numbers": np.arange(count)}
    labels["keypoints"] = POINTS[:count].reshape(-1, 2)
    return compose(image=IMAGE, target=IMAGE[::-1].copy(), mask=mask, **labels)


def test_albumentations(store):
    path, count = store
    for seed in range(CHAINS):
        fill, filters = (-100, 255, 1000)[seed % 3], {"min_visibility": seed % 2 * 0.4}

        def made(fill, seed=seed):
            return albumentations_chain(random.Random(seed), fill)

        chain, mirrors = made(fill)
        batch = render(path, A.Compose(chain, A.BboxParams("yolo", ["names"], **filters)))
        result = by_albumentations(made(fill)[0], count, MASK.astype(np.float32), **filters)
        wanted = Wanted(
            *(result[key].transpose(2, 0, 1) for key in ("image", "target")),
            result["mask"],
            by_albumentations(made(0)[0], count, DEPTH, **filters)["mask"],
            np.reshape(result["bboxes"], (-1, 4)),
            np.array(result["numbers"], int),
            np.reshape(result["keypoints"], (count, 3, 2)),
        )
        try:
            compare(batch, wanted, mirrors)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {chain}") from error
