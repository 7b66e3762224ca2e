"""Instance masks: where they come from, and that they follow their pixels."""

import json

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from loader_client import LoaderError, ops
from loader_client.protocol import limits
from loader_server import op
from loader_server.store.folder import open_store
from tests.support import data, richer, sources, stepping

MASKS = ops.InstanceMasks()


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instances")
    file, masks = richer.scenes(folder, 8)
    data.build(file, folder / "store").close()
    return folder / "store", file, masks


def real(batch, sample, key="box_masks"):
    return batch[key][sample][batch["box_labels"][sample] >= 0]


def check_painted(batch, image_of=lambda image: image):
    """Wherever a channel is plainly on or off, its class's masks say the same."""
    for sample, image in enumerate(batch["image"]):
        masks, labels = real(batch, sample), real(batch, sample, "box_labels")
        for label, channel in enumerate(image_of(image), 1):
            ours, square = masks[labels == label].any(axis=0), np.ones((5, 5), np.uint8)
            assert ours[cv2.erode(channel, square) > 0.9].all()
            assert not ours[cv2.dilate(channel, square) < 0.02].any()


def check_boxes(batch):
    for sample in range(len(batch["image"])):
        wanted = [richer.box_of(mask) for mask in real(batch, sample)]
        assert real(batch, sample, "boxes").tolist() == wanted


def test_without_ops_they_are_those_of_pycocotools(scenes):
    store, file, _ = scenes
    theirs = COCO(file)
    for index in range(8):
        batch, annotations = data.render(store, [MASKS], [index]), theirs.imgToAnns[index]
        assert batch["box_masks"].dtype == bool
        assert np.array_equal(batch["box_masks"][0], [theirs.annToMask(x) for x in annotations])
        assert batch["boxes"][0, :, :2].tolist() == [x["bbox"][:2] for x in annotations]


def test_corners_on_the_ties_of_pycocotools_round_as_there(tmp_path):
    rng = np.random.default_rng(0)
    polygons = [richer.star(rng, 90, 80).round(1).tolist() for _ in range(40)]
    target = [{"bbox": [1, 1, 9, 9], "category_id": 1, "segmentation": [x]} for x in polygons]
    store = richer.store(tmp_path, [(data.picture(0, 90, 80), target)])
    wanted = [richer.filled([polygon], 90, 80) for polygon in polygons]
    assert np.array_equal(data.render(store, [MASKS])["box_masks"][0], wanted)


@pytest.mark.parametrize("seed", range(25))
def test_each_covers_its_painted_pixels_under_a_random_chain(scenes, seed):
    chain = richer.random_geometry(np.random.default_rng(seed))
    batch = data.render(scenes[0], [*chain, MASKS], seed=seed)
    check_painted(batch)
    assert not batch["box_masks"][batch["box_labels"] < 0].any()


def test_each_moves_exactly_as_a_mask_of_classes_does(scenes, tmp_path):
    samples = [
        {"image": np.zeros(masks[0].shape, np.uint8), "box_masks": masks[:1], "mask": masks[0]}
        for masks in scenes[2]
    ]
    store = richer.store(tmp_path, samples, mask_values="index")
    for seed in range(40):
        chain = richer.random_geometry(np.random.default_rng(seed))
        batch = data.render(store, [*chain, MASKS], seed=seed)
        # A box that has left a frame takes its mask along, and padding may not bring it back.
        if not any(getattr(each, "padding_mode", "constant") != "constant" for each in chain):
            assert np.array_equal(batch["box_masks"].any(axis=1), batch["mask"]), chain


@pytest.mark.parametrize(
    "chain",
    [
        [ops.RandomCrop(50)],
        [ops.Resize((64, 64)), ops.Pad(30, padding_mode="reflect")],
        [ops.RandomRotation((30, 60), expand=True), ops.Resize((64, 64))],
        [ops.Mosaic(48), ops.RandomAffine(10), ops.CenterCrop(64)],
        [ops.RandomIoUCrop(sampler_options=[0]), ops.Resize((64, 64))],
    ],
)
def test_after_a_rotation_or_a_crop_a_box_is_that_of_its_mask(scenes, chain):
    batch = data.render(scenes[0], [MASKS, *chain])
    check_boxes(batch)
    assert not np.array_equal(batch["boxes"], data.render(scenes[0], chain)["boxes"])


def test_a_resize_leaves_a_box_as_it_was_given(scenes):
    chain = [ops.Resize((77, 91)), ops.RandomHorizontalFlip(), ops.Pad(3)]
    boxes = [data.render(scenes[0], [*chain, *masks])["boxes"] for masks in ([], [MASKS])]
    assert np.array_equal(*boxes)


def test_a_step_that_repeats_an_object_is_refused(scenes):
    with pytest.raises(LoaderError, match="repeats the boxes of instance masks.*BORDER_CONSTANT"):
        stepping.render(scenes[0], [A.PadIfNeeded(300, 300, border_mode=cv2.BORDER_REFLECT), MASKS])


def test_masks_may_be_none_or_empty_and_polygons_may_be_arrays(tmp_path):
    image, polygon = data.picture(0, 30, 20), np.array([2.0, 2, 20, 2, 9, 15])
    given = [None, np.zeros((1, 20, 30), bool), [[polygon]]]
    samples = [{"image": image, "boxes": [[2, 2, 20, 15]], "box_masks": x} for x in given]
    store = richer.store(tmp_path, samples)
    batch = data.render(store, [MASKS])
    assert batch["box_labels"].tolist() == [[-1], [-1], [0]]
    assert np.array_equal(batch["box_masks"][2, 0], richer.filled([polygon.tolist()], 30, 20))
    with pytest.raises(LoaderError, match=r"Add ops.InstanceMasks\(\)"):
        data.render(store, [], fields=("box_masks",))


def test_a_mask_goes_with_its_box_by_the_size_of_that_mask(scenes):
    turn = [ops.Resize((80, 80)), ops.RandomRotation(45), ops.RandomCrop(40)]
    every = data.render(scenes[0], [*turn, MASKS])
    some = data.render(scenes[0], [*turn, ops.SanitizeBoundingBoxes(20), MASKS])
    assert 0 < (some["box_labels"] >= 0).sum() < (every["box_labels"] >= 0).sum()
    for sample in range(8):
        boxes = real(every, sample, "boxes")
        is_large = (boxes[:, 2:] - boxes[:, :2]).min(axis=1, initial=99) >= 20
        assert np.array_equal(real(some, sample), real(every, sample)[is_large])


@pytest.mark.parametrize("render", [data.render, stepping.render])
def test_a_stride_takes_the_middle_of_each_cell(scenes, render):
    chain = [ops.RandomRotation(20), ops.RandomCrop((50, 62))]
    chain += [] if render is data.render else [A.Blur(p=0)]
    full = render(scenes[0], [*chain, MASKS])
    coarse = render(scenes[0], [*chain, ops.InstanceMasks(4)])
    padded = np.pad(full["box_masks"], ((0, 0), (0, 0), (0, 2), (0, 2)), "edge")
    assert np.array_equal(coarse["box_masks"], padded[..., 2::4, 2::4])
    assert np.array_equal(coarse["boxes"], full["boxes"])


def test_a_converted_recipe_gives_the_masks_of_torchvision(scenes):
    store, file, _ = scenes
    recipe = v2.Compose([v2.Resize((77, 141)), v2.RandomHorizontalFlip(1), v2.CenterCrop(60)])
    theirs = datasets.wrap_dataset_for_transforms_v2(
        datasets.CocoDetection(file.parent, file, transforms=recipe), target_keys=["masks"]
    )
    batch = data.render(store, stepping.as_ops([recipe, MASKS]))
    for sample, (_, target) in enumerate(theirs):
        wanted = [mask for mask in target["masks"].numpy() if mask.any()]
        assert np.array_equal(real(batch, sample), np.reshape(wanted, (-1, 60, 60)))


@op
def transposed(sample, rng):
    swapped = {"image": sample["image"].swapaxes(0, 1), "boxes": sample["boxes"][:, [1, 0, 3, 2]]}
    return sample | swapped | {"box_masks": sample["box_masks"].swapaxes(1, 2)}


class OwnFlip(v2.Transform):
    def transform(self, given, params):
        return v2.functional.vertical_flip(given)


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomPerspective(0.4, p=1, fill={tv_tensors.Mask: 255, "others": 0}),
        ops.Python(v2.Compose([v2.RandomIoUCrop(), v2.Resize((50, 50))])),
        A.Compose([A.Rotate(60, fill_mask=9, p=1), A.RandomCrop(30, 30)]),
        A.Compose([A.Transpose(p=1), A.ToTensorV2()]),
        OwnFlip(),
        transposed,
    ],
)
def test_they_follow_python_steps(scenes, step):
    batch = stepping.render(scenes[0], [ops.CenterCrop((60, 70)), step, MASKS], dtype="float32")
    check_painted(batch)
    check_boxes(batch)


@pytest.mark.parametrize("step", [A.RandomCrop(20, 24), ops.Python(v2.RandomCrop((20, 24)))])
def test_a_step_may_get_no_objects(tmp_path, step):
    store = richer.store(tmp_path, richer.mixed(2), kinds=richer.KINDS)
    fields = ["image", "box_masks"]
    batch = stepping.render(store, [step, MASKS], [0], fields=fields)
    assert batch["box_masks"].shape == (1, 0, 20, 24)


def test_a_function_that_leaves_the_masks_behind_is_refused(scenes):
    @op
    def cropped(sample, rng):
        return sample | {"image": sample["image"][:20]}

    with pytest.raises(LoaderError, match=r"returned box_masks as \[3, \d+, \d+\] bool, where"):
        stepping.render(scenes[0], [cropped, MASKS], [0])


def test_each_view_has_its_own(scenes):
    views = [[ops.RandomCrop(48), MASKS], [ops.Resize((32, 32)), ops.InstanceMasks(2)]]
    batch = data.render(scenes[0], [ops.Views(views)])
    assert [masks.shape[2:] for masks in batch["box_masks"]] == [(48, 48), (16, 16)]
    check_painted({key: batch[key][0] for key in ("image", "box_masks", "box_labels")})
    with pytest.raises(LoaderError, match="InstanceMasks .* in every view"):
        data.render(scenes[0], [ops.Views([views[0], [ops.RandomCrop(48)]])])


def test_they_are_not_read_unless_they_are_asked_for(scenes, monkeypatch):
    monkeypatch.delattr("loader_server.store.reader.Store.masks")
    assert "box_masks" not in data.render(scenes[0], [ops.RandomCrop(40)])


def test_they_take_few_bytes_in_a_store_and_a_bit_in_a_slot(scenes):
    with open_store(scenes[0]) as store:
        stored = sum(map(len, store.texts(store.rows(np.arange(8)), store.layout.masks)))
        maker = data.renderer(store, [ops.Resize((64, 64)), MASKS], 8, fields=["box_masks"])
        assert maker.slot_bytes() == 8 * 3 * 64 * 64 // 8
    assert stored < sum(mask.size for masks in scenes[2] for mask in masks) / 40


def test_yolos_polygons_are_fractions_of_their_image(tmp_path):
    rng = np.random.default_rng(0)
    polygons = [richer.star(rng, 100, 80).clip(0, 80), np.array([10, 10, 90, 10, 50, 70])]
    sources.images(tmp_path, "images/a.png")
    rows = [" ".join(map(str, x / np.resize((100, 80), len(x)))) for x in polygons]
    sources.write(tmp_path, [f"0 {rows[0]}", "1 0.5 0.5 0.2 0.2", f"2 {rows[1]}"], "labels/a.txt")
    with sources.store_of(tmp_path) as store:
        batch, without = data.render(store, [MASKS]), data.render(store, [])
    wanted = [richer.filled([polygon.tolist()], 100, 80) for polygon in polygons]
    assert np.array_equal(batch["box_masks"][0], wanted)
    assert (batch["box_labels"].tolist(), without["box_labels"].tolist()) == ([[0, 2]], [[0, 1, 2]])
    assert "no mask: 1 in all" in batch["notices"][0] and "a.png" in batch["notices"][0]
    assert not without["notices"]


def test_polygons_are_scaled_to_an_image_of_another_size_than_is_stated(tmp_path):
    file, masks = richer.scenes(tmp_path, 1)
    with Image.open(tmp_path / "0.png") as image:
        image.resize((2 * image.width, 2 * image.height)).save(tmp_path / "0.png")
    with data.build(file) as store:
        batch = data.render(store, [MASKS])
    assert batch["box_masks"].shape[1:] == (3, *(2 * np.array(masks[0][0].shape)))
    check_painted(batch)


def test_cvats_polygons_are_masks(tmp_path):
    sources.images(tmp_path, "a.png")
    polygon = '<polygon label="kite" points="10,10;90,20;40,70"/>'
    image = f'<image id="0" name="a.png" width="100" height="80">{polygon}</image>'
    file = sources.write(tmp_path, [f"<annotations>{image}</annotations>"], "annotations.xml")
    with sources.store_of(file, "--per-image") as store:
        (mask,) = data.render(store, [MASKS])["box_masks"][0]
    assert np.array_equal(mask, richer.filled([[10, 10, 90, 20, 40, 70]], 100, 80))


@pytest.mark.parametrize("form", ["ours", "v2", "without boxes", "lists", "CocoDetection"])
def test_build_store_takes_arrays_and_torchvisions_targets(scenes, tmp_path, form):
    _, file, masks = scenes
    theirs = datasets.CocoDetection(file.parent, file)
    boxes = [[richer.box_of(mask) for mask in own] for own in masks]
    samples = {
        "ours": (
            {"image": x[0], "boxes": own, "box_masks": np.array(y) * np.uint8(255)}
            for x, own, y in zip(theirs, boxes, masks, strict=True)
        ),
        "v2": datasets.wrap_dataset_for_transforms_v2(theirs, ["boxes", "masks", "labels"]),
        "without boxes": (
            (x[0], {"masks": torch.tensor(np.array(y))}) for x, y in zip(theirs, masks, strict=True)
        ),
        "lists": (
            {"image": x[0], "box_masks": np.array(y, int).tolist()}
            for x, y in zip(theirs, masks, strict=True)
        ),
        "CocoDetection": theirs,
    }
    store = richer.store(tmp_path, samples[form])
    for index in (0, 7):
        batch = data.render(store, [MASKS], [index])
        assert np.array_equal(batch["box_masks"][0], masks[index])
        assert batch["boxes"][0].tolist() == boxes[index]


def test_an_array_of_class_numbers_is_no_instance_mask(tmp_path):
    sample = {"image": data.picture(0, 8, 8), "box_masks": np.arange(64).reshape(1, 8, 8)}
    with pytest.raises(LoaderError, match="Sample 0: 'boxes': its masks must be N x H x W"):
        richer.store(tmp_path, [sample])


BAD = {
    "has a polygon of 4 numbers": [[1, 1, 9, 9]],
    "has a polygon of 7 numbers": [[1, 1, 9, 9, 1, 9, 5]],
    "has corners that are not finite": [[1, 1, 9, 9, 1, float("nan")]],
    "edges past the limit": [[1, 1, 9, 9, 1, 1e300]],
    "do not add up to 5 x 4": {"counts": [3, 4, 5], "size": [4, 5]},
    "do not add up to 6 x 4": {"counts": [-3, 27], "size": [4, 6]},
    "do not add up to 7 x 4": {"counts": "52", "size": [4, 7]},
    "do not add up to 8 x 4": {"counts": "é~" + "o" * 40, "size": [4, 8]},
    "is 5 x 4, and its image is": {"counts": [3, 4, 13], "size": [4, 5]},
    "has run lengths for 99999 x 99999": {"counts": [1], "size": [99999, 99999]},
    "covers no pixel": [[0.2, 0.2, 0.5, 0.2, 0.5, 0.4]],
    "covers no pixel of": [[900, 900, 990, 900, 990, 990]],
    "is neither a list of polygons": {"counts": [1.5]},
}


@pytest.mark.parametrize("said", BAD)
def test_a_bad_mask_is_named_and_costs_nothing_else(tmp_path, said):
    file, masks = richer.scenes(tmp_path, 2)
    content = json.loads(file.read_text())
    content["annotations"][4]["segmentation"] = BAD[said]
    file.write_text(json.dumps(content))
    with data.build(file) as store:
        (warning,) = store.description.of_skipped
        assert "1 mask is dropped" in warning and said in warning
        assert "1.png: a segmentation, for box_masks," in warning
        assert np.array_equal(data.render(store, [MASKS], [1])["box_masks"][0], masks[1][::2])
        assert data.render(store, [], [1])["box_labels"].tolist() == [[1, 2, 3]]
    with pytest.raises(LoaderError, match="Without --strict, this mask is dropped"):
        data.build(file, tmp_path / "strict", strict=True)


def test_numbers_in_quotes_give_the_same_masks(tmp_path):
    file, masks = richer.scenes(tmp_path, 1)
    file.write_text(json.dumps(json.loads(file.read_text(), parse_int=str, parse_float=str)))
    with data.build(file) as store:
        assert np.array_equal(data.render(store, [MASKS])["box_masks"][0], masks[0])


def test_the_good_polygons_of_an_object_stay(tmp_path):
    file, masks = richer.scenes(tmp_path, 1)
    content = json.loads(file.read_text())
    content["annotations"][0]["segmentation"].insert(0, [3, 3, 4, 4])
    file.write_text(json.dumps(content))
    with data.build(file) as store:
        assert "has a polygon of 4 numbers" in store.description.of_skipped[0]
        assert np.array_equal(data.render(store, [MASKS])["box_masks"][0], masks[0])


def test_too_many_points_are_refused_with_a_flag_that_works(tmp_path):
    file, _ = richer.scenes(tmp_path, 1)
    content = json.loads(file.read_text())
    content["annotations"][0]["segmentation"] = [[1, 2] * (limits.POLYGON_POINTS + 1)]
    file.write_text(json.dumps(content))
    message = sources.refusal(sources.labels_of, file)
    assert "0.png has 100,001 polygon points, past the limit of 100,000" in message
    with sources.store_of(file, *sources.advice(message)[0]) as store:
        assert data.render(store, [])["boxes"].shape == (1, 3, 4)
        with pytest.raises(LoaderError, match="InstanceMasks needs a mask for each box"):
            data.render(store, [MASKS])
