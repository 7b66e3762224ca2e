"""The ops of detectors' recipes draw as torchvision's and YOLO's do."""

import cv2
import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import ops
from loader_client.recipes.convert import as_ops
from loader_server.store.folder import open_store
from tests.support import data, richer, stepping

# Our draws are the cheap ones, so there are more of them.
OUR_DRAWS, DRAWS, LIMIT = 1500, 500, 0.1
BOXES = [[4, 6, 30, 28], [20, 10, 58, 44], [44, 2, 52, 9]]
IMAGE = data.picture(1, 60, 48)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    sample = {"image": IMAGE, "boxes": BOXES, "box_labels": [0, 1, 2]}
    with open_store(richer.store(tmp_path_factory.mktemp("one"), [sample])) as opened:
        yield opened


def measures(image, boxes, labels):
    """Its size, each box or zeros, its mean colour, its contrast and a corner's colour."""
    by_label = np.zeros((3, 4))
    by_label[labels] = boxes
    return [
        *image.shape[1:],
        *by_label.ravel(),
        *image.mean(axis=(1, 2)),
        image.std(),
        *image[:, 0, 0],
    ]


def ours(store, transform):
    batch = data.render(
        store, [*as_ops(transform), ops.PadToBatch(1)], [0] * OUR_DRAWS, dtype="uint8"
    )
    keys = "image", "image_size", "boxes", "box_labels"
    return np.array(
        [
            measures(image[:, :height, :width], boxes[labels >= 0], labels[labels >= 0])
            for image, (height, width), boxes, labels in zip(*map(batch.get, keys), strict=True)
        ]
    )


def theirs(transform):
    torch.manual_seed(0)
    image = tv_tensors.Image(torch.from_numpy(IMAGE.transpose(2, 0, 1).copy()))
    boxes = tv_tensors.BoundingBoxes(
        BOXES, format="XYXY", canvas_size=(48, 60), dtype=torch.float32
    )
    drawn = (transform(image, {"boxes": boxes, "labels": torch.arange(3)}) for _ in range(DRAWS))
    return np.array(
        [measures(x.numpy(), y["boxes"].numpy(), y["labels"].numpy()) for x, y in drawn]
    )


def distance(one, other, slack):
    """Kolmogorov and Smirnov's, where values that lie within `slack` count as equal."""
    places = np.concatenate([one, other])
    below = [
        [np.searchsorted(np.sort(x), places + shift, "right") / len(x) for x in (one, other)]
        for shift in (0, slack)
    ]
    return max((below[0][0] - below[1][1]).max(), (below[0][1] - below[1][0]).max())


@pytest.mark.parametrize(
    "transforms",
    [
        [v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()],
        [v2.RandomIoUCrop(0.5, 0.9, 1, 1.5, [0.4, 0.6], 5), v2.SanitizeBoundingBoxes(12, 200)],
        [v2.RandomZoomOut((1, 2, 3), (1, 2.5), 0.7)],
        [v2.ScaleJitter((90, 40), (0.5, 1.5))],
        [v2.RandomShortestSize([24, 40, 64], 70)],
        [v2.RandomPhotometricDistort()],
        [
            v2.RandomPhotometricDistort(p=0.9),
            v2.RandomZoomOut({tv_tensors.Image: (123, 117, 104), "others": 0}, (1, 2)),
        ],
    ],
    ids=lambda transforms: type(transforms[0]).__name__,
)
def test_it_agrees_with_torchvision_in_distribution(store, transforms):
    transform = v2.Compose(transforms)
    assert stepping.in_python(transform) == []
    slacks = [0] * 2 + [0.01] * 12 + [1.5] * 7
    wanted = theirs(transform).T
    assert max(map(distance, ours(store, transform).T, wanted, slacks)) < LIMIT
    if getattr(transforms[0], "min_scale", None) == 0.3:  # It tells other arguments apart.
        other = ours(store, [v2.RandomIoUCrop(0.55), transforms[1]])
        assert distance(other[:, 0], wanted[0], 0) > LIMIT


def test_an_overlap_that_no_window_meets_leaves_the_sample_whole(store):
    batch = data.render(store, [ops.RandomIoUCrop(0.1, 0.2, sampler_options=[0.99])])
    assert batch["boxes"].tolist() == [BOXES]


@pytest.mark.parametrize("axis", range(3))
def test_random_hsv_multiplies_each_by_its_gain(store, axis):
    gains = np.eye(3)[axis] * (0.3, 0.7, 0.4)
    hsv = cv2.cvtColor(IMAGE.astype(np.float32) / 255, cv2.COLOR_RGB2HSV)

    def scaled(factor):
        own = hsv * np.where(gains, factor, 1).astype(np.float32)
        own[..., 0] %= 360
        return cv2.cvtColor(np.minimum(own, np.float32([360, 1, 1])), cv2.COLOR_HSV2RGB) * 255

    factors = np.linspace(1 - gains[axis], 1 + gains[axis], 1200)
    candidates, found = np.array([scaled(factor)[::4, ::4] for factor in factors]), []
    for image in data.levels(store, [ops.RandomHSV(*gains)], [0] * 60)[:, ::4, ::4]:
        errors = np.abs(candidates - image).max(axis=(1, 2, 3))
        assert errors.min() < 1
        found.append(errors.argmin() / len(factors))
    assert min(found) < 0.1 and max(found) > 0.85 and 0.35 < np.mean(found) < 0.65


def test_random_hsv_without_gains_changes_nothing(store):
    assert np.array_equal(data.levels(store, [ops.RandomHSV(0, 0, 0)])[0], IMAGE)
