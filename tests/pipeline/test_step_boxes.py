"""Lists of boxes follow their paint through Python steps."""

import albumentations
import cv2
import numpy as np
import pytest
from torchvision.transforms import v2

from loader_client import LoaderError, ops
from loader_server import op
from tests.support import data, painted, stepping

NEAREST = v2.InterpolationMode.NEAREST_EXACT
SQUARE = ops.Resize((64, 64), "nearest")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return painted.store(tmp_path_factory.mktemp("boxes") / "store", 20, True)


def rendered(store, transform, **spec):
    return stepping.render(store, transform, dtype="uint8", channels_last=True, **spec)


def by_albumentations(*transforms, **bbox_params):
    params = albumentations.BboxParams("coco", label_fields=["names"], **bbox_params)
    return albumentations.Compose(list(transforms), bbox_params=params)


@op
def left_half(sample, rng):
    return sample | {"image": sample["image"][:, :32]}


@pytest.mark.parametrize(
    "start", [[], [ops.Mosaic(50), ops.RandomAffine(0, interpolation="nearest")]]
)
@pytest.mark.parametrize(
    "steps",
    [
        [by_albumentations(albumentations.HorizontalFlip(), albumentations.RandomCrop(40, 44))],
        [albumentations.RandomSizedBBoxSafeCrop(48, 48, interpolation=cv2.INTER_NEAREST_EXACT)],
        [ops.Python(v2.RandomHorizontalFlip()), v2.RandomCrop(40), v2.SanitizeBoundingBoxes()],
        [ops.Python(v2.Compose([v2.RandomCrop(36), v2.SanitizeBoundingBoxes()]))],
        [SQUARE, left_half],
    ],
)
def test_boxes_and_their_points_follow_a_step(store, start, steps):
    batch = rendered(store, [*start, *steps])
    counts = [
        painted.check(x, painted.boxes_of(batch, at), may_drop=1)
        for at, x in enumerate(batch["image"])
    ]
    assert max(counts) == batch["boxes"].shape[1] > min(counts)
    points, visible = batch["box_landmarks"], batch["box_visible"]
    assert visible.any() and (points[..., 0, 0] <= points[..., 1, 0]).all()
    for at, box, point in zip(*visible.nonzero(), strict=True):
        corners = batch["boxes"][at, box].reshape(2, 2)
        assert (corners[0] - 1 <= points[at, box, point]).all() and (
            points[at, box, point] <= corners[1]
        ).all()


def test_albumentations_keeps_its_own_rule_for_dropping_boxes(store):
    crop = albumentations.CenterCrop(40, 40)
    every, some = (
        (rendered(store, by_albumentations(crop, min_visibility=least))["box_labels"] >= 0).sum()
        for least in (0, 0.3)
    )
    assert 0 < some < every


def test_sanitize_after_a_step_drops_the_small_boxes(store):
    blur = ops.Python(lambda image: image, moves_pixels=False)
    batch = rendered(store, [SQUARE, blur, v2.SanitizeBoundingBoxes(25)], fields=["boxes"])
    sides = (batch["boxes"][..., 2:] - batch["boxes"][..., :2]).min(axis=2)
    assert sides[sides > 0].min() >= 25 and (sides > 0).any()


def test_a_wrapped_sanitize_drops_the_small_boxes_too(store):
    plain = data.render(store, [SQUARE, ops.SanitizeBoundingBoxes(25)])["box_labels"]
    for step in (sanitize := v2.SanitizeBoundingBoxes(25), v2.Compose([sanitize])):
        chain = [SQUARE, ops.Python(step), ops.Python(v2.Identity())]
        assert np.array_equal(rendered(store, chain)["box_labels"], plain)


def test_a_function_may_drop_boxes_in_all_their_keys_and_not_in_some(store):
    def dropping(*keys):
        return op(lambda sample, rng: sample | {key: sample[key][:1] for key in keys})

    keys = "boxes", "box_labels", "box_crowd", "box_landmarks", "box_visible"
    assert rendered(store, [SQUARE, dropping(*keys)])["boxes"].shape == (20, 1, 4)
    with pytest.raises(LoaderError, match="box_crowd.* Drop or add a box in all of boxes"):
        rendered(store, [SQUARE, dropping(*keys[:2])])


def test_a_users_v2_transform_gets_the_real_classes(store):
    class Shift(v2.Transform):
        def forward(self, image, target, *others):
            return image, target | {"labels": target["labels"] + 1000}, *others

    plain = rendered(store, [SQUARE, ops.Python(v2.RandomHorizontalFlip(0))])["box_labels"]
    shifted = rendered(store, [SQUARE, Shift()])["box_labels"]
    assert np.array_equal(shifted, np.where(plain >= 0, plain + 1000, -1))


def test_a_users_v2_transform_cannot_part_boxes_from_their_points(store):
    class Reverse(v2.Transform):
        def forward(self, image, target, *others):
            return image, {key: value.flip(0) for key, value in target.items()}, *others

    with pytest.raises(LoaderError, match="the order of the boxes"):
        rendered(store, [SQUARE, Reverse()])


def test_a_step_for_the_image_alone_is_refused_beside_boxes(store):
    with pytest.raises(LoaderError, match="boxes would not follow"):
        rendered(store, [SQUARE, lambda image: image])


def test_image_size_outlasts_a_step_that_moves_nothing(store):
    still = ops.Python(lambda image: image, moves_pixels=False)
    sizes = [list(sample["image"].shape[:2]) for sample in painted.samples(20)]
    assert rendered(store, [ops.PadToBatch(), still])["image_size"].tolist() == sizes
    flipped = rendered(store, [ops.PadToBatch(), albumentations.HorizontalFlip()])
    assert flipped["image_size"].tolist() == [[128, 128]] * 20
