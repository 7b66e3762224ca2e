"""Under a Python step, labels follow their pixels, or the step is refused."""

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import LoaderError, ops
from loader_server import op
from tests.support import data
from tests.support.stepping import built, render

POINTS = np.rint(data.FACE * 14 + (46, 38))
MIRROR = [1, 0, 2, 4, 3]
BILINEAR = v2.InterpolationMode.BILINEAR


def painted():
    """Each landmark is the middle of a square, which has its number in the mask."""
    mask = np.zeros((80, 100), np.uint8)
    for number, (x, y) in enumerate(POINTS.astype(int), 1):
        mask[y - 3 : y + 4, x - 3 : x + 4] = number
    image = np.repeat((mask > 0)[..., None] * np.uint8(255), 3, axis=2)
    box = [*POINTS.min(axis=0) - 3, *POINTS.max(axis=0) + 4]
    return {
        "image": image,
        "mask": mask,
        "landmarks": POINTS,
        "box": box,
        "depth": mask * np.float32(0.5),
    }


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return built([painted()], tmp_path_factory.mktemp("painted") / "store")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    picture = data.picture(0, 50, 40)
    return built(
        [{"image": picture, "target_image": picture}], tmp_path_factory.mktemp("pairs") / "s"
    )


def keeps_pixels(image):
    return image


STILL = ops.Python(keeps_pixels, moves_pixels=False)


class OwnMirror(v2.RandomHorizontalFlip):
    pass


def own_flip(swaps, order=MIRROR):
    class OwnFlip(v2.Transform):
        def transform(self, given, params):
            flipped = v2.functional.horizontal_flip(given)
            return flipped[order] if swaps and isinstance(given, tv_tensors.KeyPoints) else flipped

    return OwnFlip()


def on_labels(kind, function):
    return v2.Lambda(function, kind)


def to_centres(boxes):
    return v2.functional.convert_bounding_box_format(boxes, new_format="CXCYWH").data


@pytest.mark.parametrize(
    ("transform", "slack"),
    [
        ([v2.RandomPerspective(0.3, 1)], 0.7),
        ([OwnMirror()], 0.01),
        ([ops.Python(np.array, moves_pixels=False), v2.RandomVerticalFlip(1)], 0.01),
        ([STILL, v2.Resize((200, 300))], 0.3),
        (
            [STILL, v2.RandomHorizontalFlip(), v2.RandomRotation(60, BILINEAR), v2.RandomCrop(50)],
            0.7,
        ),
        ([ops.RandomHorizontalFlip(), ops.Python(v2.RandomHorizontalFlip()), v2.Pad(3)], 0.01),
        (
            [
                v2.ToImage(),
                ops.Python(v2.RandomZoomOut(p=1)),
                v2.Resize((500, 500)),
                v2.ToPureTensor(),
            ],
            0.9,
        ),
        (
            A.Compose([A.HorizontalFlip(), A.Affine(rotate=(-40, 40), p=1), A.RandomCrop(50, 50)]),
            0.7,
        ),
        (
            A.Compose(
                [A.RandomCrop(56, 56), A.PadIfNeeded(90, 90), A.ToFloat(), ToTensorV2()],
                keypoint_params=A.KeypointParams("yx", ["names"]),
                bbox_params=A.BboxParams("yolo", ["classes"]),
            ),
            0.3,
        ),
        ([ops.Resize(120), A.Transpose(p=1), v2.RandomVerticalFlip()], 0.4),
    ],
)
def test_labels_follow_their_pixels(store, transform, slack):
    batch, checked = render(store, transform, [0] * 40, dtype="float32"), 0
    assert batch["mask"].dtype == np.int64 and not batch["affine"].any()
    assert np.array_equal(batch["depth"][:, 0] * 2, batch["mask"])
    for at, (mask, points) in enumerate(zip(batch["mask"], batch["landmarks"], strict=True)):
        paint = batch["image"][at, 0]
        assert ((paint > 0.5) ^ (mask > 0)).sum() <= 0.45 * (mask > 0).sum() + 8
        (a, b), (d, e) = points[1] - points[0], points[3] - points[0]
        assert a * e > b * d, "left and right have not swapped"
        spots, numbers, stats, centres = cv2.connectedComponentsWithStats(
            (paint > 0.5).astype("u1")
        )
        x, y = np.rint(points[batch["visible"][at]]).astype(int).T
        assert (paint[y, x] > 0.3).all()
        if spots == 6 and batch["visible"][at].all() and np.ptp(stats[1:, 4]) < 0.3 * stats[1, 4]:
            assert (mask[y, x] - 1).tolist() in (list(range(5)), MIRROR)
            assert np.abs((centres[numbers[y, x]] - points).mean(axis=0)).max() < slack
            checked += 1
        left, top, right, bottom = batch["box"][at]
        y, x = np.nonzero(paint > 0.5)
        assert ((x > left - 2) & (x < right + 1) & (y > top - 2) & (y < bottom + 1)).all()
    assert checked


@pytest.mark.parametrize(
    "step",
    [
        ImageOps.mirror,
        v2.Lambda(ImageOps.mirror),
        v1.RandomPerspective(),
        v2.RandomApply([ImageOps.mirror]),
        ops.Python(v2.Compose([v2.Pad(1), ImageOps.mirror])),
    ],
)
def test_an_image_only_step_is_refused_beside_labels_that_move(store, pairs, step):
    for source, key in (
        (store, "mask"),
        (store, "box"),
        (store, "visible"),
        (pairs, "target_image"),
    ):
        with pytest.raises(LoaderError, match="takes only the image.*moves_pixels=False"):
            render(source, step, fields=["image", key])
    assert "mask" not in render(store, step, fields=["image"])


def test_a_step_that_moves_nothing_leaves_the_labels_and_their_ops_alone(store):
    start = [ops.RandomResizedCrop(32), ops.RandomHorizontalFlip()]
    end = [ops.NormalizeLandmarks(), ops.Heatmaps(8, 1), ops.OneHotMask(6)]
    wanted = data.render(store, [*start, *end], [0] * 9)
    for step in (STILL, [v2.ToImage(), v2.JPEG(50)], A.CLAHE(p=1)):
        ours = render(store, [*start, end[0], step, *end[1:]], [0] * 9)
        for key in wanted.keys() - {"image", "notices", "drift"}:
            assert np.array_equal(ours[key], wanted[key]), key
    with pytest.raises(LoaderError, match="changed the image's size"):
        render(store, ops.Python(lambda image: image.resize((9, 9)), moves_pixels=False))


def test_a_target_moves_and_is_normalised_but_not_augmented(pairs):
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])]
    for end in (floats, [ops.Python(each) for each in floats]):
        recipe = [v2.RandomPerspective(p=1), v2.RandomInvert(1), v2.RandomCrop(20), *end]
        batch = render(pairs, recipe, [0] * 4)
        assert np.allclose(batch["image"], -batch["target_image"], atol=1e-5)


def test_an_image_and_its_target_end_on_one_scale_or_are_refused(pairs):
    for last in (v2.ColorJitter(), ops.Python(v1.functional.to_tensor, moves_pixels=False)):
        batch = render(pairs, [A.VerticalFlip(p=1), last])
        assert np.allclose(batch["image"], batch["target_image"]) and not batch["notices"]
    levels = ops.Python(np.array, moves_pixels=False)
    with pytest.raises(
        LoaderError, match="image as uint8 and its target_image as float32.*ToTensor"
    ):
        render(pairs, levels)
    batch = render(pairs, [levels, v1.ToTensor()])
    assert np.allclose(batch["image"], batch["target_image"])


def test_visible_is_worked_out_again_after_an_op_function(store):
    @op
    def left_half(sample, rng):
        return (
            sample
            | {key: sample[key][..., :50] for key in ("mask", "depth")}
            | {"image": sample["image"][:, :50]}
        )

    batch = render(store, [left_half, ops.Heatmaps(10, 1)])
    assert batch["visible"][0].tolist() == (POINTS[:, 0] < 50).tolist()
    assert batch["heatmaps"][0].any(axis=(1, 2)).tolist() == batch["visible"][0].tolist()
    assert batch["box"][0, 2] == 50


def test_doubtful_landmarks_are_not_passed_in_silence(tmp_path, store):
    sample = {"image": data.picture(0, 50, 50), "landmarks": [[9, 9], [20, 9], [9, 30]]}
    unknown = built([sample], tmp_path / "store")
    for flip in (A.HorizontalFlip(p=1), ops.Python(v2.RandomVerticalFlip(1)), own_flip(False)):
        with pytest.raises(LoaderError, match="which landmarks swap.*--landmark-scheme"):
            render(unknown, flip)
    render(unknown, A.Compose([A.HorizontalFlip(p=1), A.VerticalFlip(p=1)]))
    with pytest.raises(LoaderError, match="repeats the .* reflecting border"):
        render(store, A.PadIfNeeded(300, 300, border_mode=cv2.BORDER_REFLECT_101))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (ops.Python(v2.ConvertBoundingBoxFormat("CXCYWH")), "box as CXCYWH.*ops.Convert"),
        (on_labels(tv_tensors.BoundingBoxes, to_centres), "ends before it starts.*ops.Convert"),
        (op(lambda sample, rng: sample | {"box": sample["box"][::-1]}), "ends before it starts"),
        (on_labels(tv_tensors.Mask, lambda mask: mask / 2), "fractions in the mask"),
        (on_labels(tv_tensors.Mask, lambda mask: mask[..., 1:]), "its mask as .*both alike"),
        ([STILL, v2.CenterCrop(9), v2.SanitizeKeyPoints()], "changed the number of landmarks"),
        (ops.Python(A.CenterCrop(9, 9), moves_pixels=False), "changed the image's size"),
        (A.Compose([A.RandomGridShuffle()]), "left and right landmarks cannot be told"),
    ],
)
def test_labels_that_a_batch_could_not_hold_are_refused(store, step, words):
    with pytest.raises(LoaderError, match=words):
        render(store, step)


def test_several_crops_are_refused_beside_landmarks(store):
    with pytest.raises(LoaderError, match="gives several images"):
        render(store, v2.FiveCrop(9), fields=["image", "landmarks"])


def test_an_albumentations_lambda_needs_a_function_for_each_label(store):
    def planes(array, **_):
        return np.moveaxis(array, 2, 0) if array.ndim == 3 else array

    def noop(label, **_):
        return label

    with pytest.raises(LoaderError, match="would not follow.* as keypoints= and bboxes="):
        render(store, A.Compose([A.Lambda(image=planes, mask=noop)]))
    batch = render(store, A.Lambda(image=planes, mask=noop, keypoints=noop, bboxes=noop))
    assert batch["image"].shape == (1, 3, 80, 100)


def test_a_step_that_only_renumbers_the_mask_is_not_skipped(store):
    class Renumber(v2.Transform):
        def transform(self, given, params):
            return given + 1 if type(given) is tv_tensors.Mask else given

    plain = render(store, STILL)
    for step in (Renumber(), A.Lambda(mask=lambda mask, **_: mask + 1)):
        for wrapped in (step, ops.Python(step, moves_pixels=False)):
            batch = render(store, wrapped)
            assert np.array_equal(batch["mask"], plain["mask"] + 1)
            assert np.array_equal(batch["depth"], plain["depth"])


@pytest.mark.parametrize("removes", [False, True])
def test_a_dropout_drops_the_points_that_it_hides_if_its_compose_says_so(store, removes):
    hole = A.CoarseDropout((1, 1), (40, 40), (50, 50), fill_mask=9, p=1)
    step = A.Compose([hole], keypoint_params=A.KeypointParams("xy", remove_invisible=removes))
    batch = render(store, [ops.Views([[step], [step]])], [0] * 9)
    x, y = POINTS.astype(int).T
    for mask, visible in zip(batch["mask"], batch["visible"], strict=True):
        is_hidden = mask[:, y, x] == 9
        assert is_hidden.any() and np.array_equal(visible, ~(is_hidden & removes))


def test_a_further_target_is_refused_with_advice_that_works(tmp_path):
    picture = data.picture(0, 20, 20)
    store = built([{"image": picture, "post": picture}], tmp_path / "store")
    flip = A.Compose([A.HorizontalFlip(p=1)], additional_targets={"post": "image"})
    with pytest.raises(LoaderError, match="would take post for what it is not.*extra_image.*@op"):
        render(store, flip)
    both = op(lambda sample, rng: sample | flip(image=sample["image"], post=sample["post"]))
    batch = render(store, both)
    assert np.array_equal(batch["post"][0], picture[:, ::-1])
    assert np.array_equal(batch["image"][0].transpose(1, 2, 0), picture[:, ::-1])


def test_a_torchvision_that_clamps_points_is_refused(store, monkeypatch):
    monkeypatch.setattr("torchvision.__version__", "0.23.0+cu128")
    with pytest.raises(LoaderError, match="clamps them.*Upgrade it to 0.24"):
        render(store, v2.RandomPerspective())
    assert "mask" in render(store, v2.RandomPerspective(), fields=["image", "mask"])


class OwnAlbumentationsFlip(A.HorizontalFlip):
    def __init__(self, order, columns):
        super().__init__(p=1)
        self.order, self.columns = order, columns

    def apply_to_keypoints(self, keypoints, **params):
        flipped = super().apply_to_keypoints(keypoints, **params)
        flipped[:, : self.columns] = flipped[self.order, : self.columns]
        return flipped


def test_pairs_swap_once_whoever_swaps_them(tmp_path):
    """In a view from the side, swapped points still look mirrored."""
    (scheme := tmp_path / "pairs.txt").write_text("0 1\n")
    order, nothing = [1, 0, 2, 3, 4], [np.nan] * 2
    side = [[20, 10], [22, 11], [5, 30], [40, 33], [21, 45]]
    poses = [side, [nothing, *side[1:]]]
    samples = [{"image": data.picture(0, 50, 50), "landmarks": each} for each in poses]
    store = built(samples, tmp_path / "store", landmark_scheme=scheme)
    wanted = data.render(store, [ops.RandomHorizontalFlip(1)])
    stock = A.HorizontalFlip(p=1)
    for flip in (
        own_flip(False),
        own_flip(True, order),
        ops.Python(v2.Compose([v2.RandomHorizontalFlip(1)])),
        OwnAlbumentationsFlip(list(range(5)), None),
        OwnAlbumentationsFlip(order, 2),
        OwnAlbumentationsFlip(order, None),
        A.Compose([stock, OwnAlbumentationsFlip(order, 2), stock]),
        [stock, stock, stock],
    ):
        batch = render(store, flip)
        for key in ("landmarks", "labelled", "visible"):
            assert np.allclose(batch[key], wanted[key], atol=1e-3), (flip, key)


@pytest.mark.parametrize("encoding", ["raw", "blocks", "original"])
def test_samples_of_many_sizes_start_as_each_would_alone(tmp_path, encoding):
    @op
    def corner(sample, rng):
        return sample | {key: sample[key][:20, :20] for key in ("image", "target_image", "mask")}

    pictures = [data.picture(at, 40 + 9 * at, 50 - at) for at in range(4)]
    samples = [
        {
            "image": each,
            "target_image": each[::-1],
            "mask": each[..., 0] // 99,
            "box": [1, 2, 9, 9],
            "text": "a",
        }
        for each in pictures
    ]
    store = built(samples, tmp_path / "store", encoding=encoding)
    for start in [], [ops.Resize(33), ops.RandomRotation(20)], ops.ColorJitter(0.5), v1.ToTensor():
        together = render(store, [start, corner])
        for at in range(4):
            alone = render(store, [start, corner], [at], [at])
            for key in ("image", "target_image", "mask", "box", "index", "text"):
                assert np.array_equal(alone[key][0], together[key][at]), (start, key)
