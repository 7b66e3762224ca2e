"""COCO's JSON, as a file and in folders."""

import json
import random

import numpy as np
import pytest

from loader_client import LoaderError, ops
from tests.support import annotations, data, sources
from tests.support.annotations import boxes_of, coco, coco_content, corners, per_image, write
from tests.support.sources import advice, refusal, source_of

OBJECTS = annotations.random_objects(0)


@pytest.mark.parametrize("seed", range(2))
def test_instances_are_those_of_pycocotools(tmp_path, seed):
    library, content = (
        pytest.importorskip("pycocotools.coco"),
        coco_content(annotations.random_objects(seed)),
    )
    for key in "images", "annotations":
        random.Random(seed).shuffle(content[key])
    for entry in (*content["categories"], *content["annotations"]):
        key = "category_id" if "bbox" in entry else "id"
        entry[key] = 90 - 7 * entry[key]
    theirs = library.COCO(file := coco(tmp_path, content))
    listed = [theirs.loadAnns(theirs.getAnnIds(image)) for image in theirs.imgs]
    with sources.store_of(file) as store:
        assert store.column("image_id").tolist() == list(theirs.imgs)
        sized = [[[x, y, r - x, b - y] for x, y, r, b in own] for own in per_image(store, "box")]
        assert sized == [[x["bbox"] for x in own] for own in listed]
        for key, name in ("label", "category_id"), ("crowd", "iscrowd"):
            assert per_image(store, key) == [[x[name] for x in own] for own in listed]
        names = store.schema.get("boxes").names
        assert all(names[number] == x["name"] for number, x in theirs.cats.items())


@pytest.mark.parametrize(
    ("more", "is_crowd"),
    [
        ({"ignore": 1}, True),
        ({"iscrowd": "0", "ignore": False}, False),
        ({"iscrowd": "true"}, True),
    ],
)
def test_ignore_is_a_crowd_and_a_flag_may_be_a_text(tmp_path, more, is_crowd):
    content = coco_content(OBJECTS)
    content["annotations"][0] |= more
    assert boxes_of(coco(tmp_path, content), key="crowd")[0] == [is_crowd, False, False]


def test_a_box_that_cvat_has_turned_gives_the_upright_one(tmp_path):
    content = coco_content(OBJECTS)
    content["annotations"][0] |= {"bbox": [10, 20, 30, 40], "attributes": {"rotation": 90.0}}
    assert boxes_of(coco(tmp_path, content))[0][0] == [5, 25, 45, 55]


def test_a_flag_gives_the_form_of_the_boxes(tmp_path):
    content = coco_content(OBJECTS)
    for annotation, box in zip(content["annotations"], sum(corners(OBJECTS), []), strict=True):
        annotation["bbox"] = box
    assert boxes_of(coco(tmp_path, content), "--assume", "box=xyxy") == corners(OBJECTS)


def test_categories_without_ids_are_refused(tmp_path):
    content = coco_content(OBJECTS)
    for category in content["categories"]:
        del category["id"]
    assert "lack the ids" in refusal(source_of, coco(tmp_path, content))


def test_two_images_of_one_id_are_refused(tmp_path):
    content = coco_content(OBJECTS)
    content["images"][2]["id"] = 7
    assert "a.png and c.png both have the id 7" in refusal(source_of, coco(tmp_path, content))


def with_skeletons(folder, **skeletons):
    """Write a file with an annotation for each category, in reverse, and a category without any."""
    categories = [
        {"id": number, "name": name, "keypoints": points}
        for number, (name, points) in enumerate(skeletons.items(), 1)
    ]
    triples = [60, 20, 2, 20, 20, 2, 40, 50, 1]
    content = coco_content({"a": []}) | {"categories": [{"id": 0, "name": "all"}, *categories]}
    content["annotations"] = [
        {
            "image_id": 7,
            "category_id": x["id"],
            "bbox": [9, 9, 60, 60],
            "keypoints": triples[: 3 * len(x["keypoints"])],
        }
        for x in categories[::-1]
    ]
    return coco(folder, content)


def test_several_skeletons_are_refused_until_all_are_padded_or_one_is_chosen(tmp_path):
    file = with_skeletons(tmp_path, cat=["left_ear", "right_ear", "nose"], ant=["head", "tail"])
    assert "skeleton=NAME for one of cat, ant" in refusal(source_of, file)
    with sources.store_of(file, "--assume", "skeleton=all") as store:
        batch = data.render(store, [])
        assert (batch["label"].tolist(), batch["labelled"].sum(axis=1).tolist()) == ([0, 1], [2, 3])
        with pytest.raises(LoaderError, match="skeleton"):
            data.render(store, [ops.RandomHorizontalFlip()])
    with sources.store_of(file, "--assume", "skeleton=cat") as store:
        batch = data.render(store, [ops.RandomHorizontalFlip(1.0)])
        assert batch["landmarks"].tolist() == [[[79, 20], [39, 20], [59, 50]]]
        assert "label" not in batch and not store.description.skipped


def test_one_category_with_points_is_no_class(tmp_path):
    samples = source_of(with_skeletons(tmp_path, cat=["ear", "nose"])).samples
    assert "label" not in samples.columns and samples.item_names["landmarks"] == ["ear", "nose"]


def test_a_category_without_points_keeps_every_box(tmp_path):
    file = with_skeletons(tmp_path, cat=["ear", "nose"], car=[])
    assert boxes_of(file, key="labelled") == [[[False, False], [True, True]]]
    assert len(source_of(file, "--assume", "skeleton=cat").samples.columns["landmarks"]) == 1


def test_points_without_a_bbox_get_their_box_and_unlabelled_ones_are_no_sample(tmp_path):
    content = coco_content({"a": []})
    content["annotations"] = [
        {"image_id": 7, "keypoints": [0] * 9, "bbox": [1, 1, 5, 5]},
        {"image_id": 7, "keypoints": [12, 22, 2, -1, -1, 1, 30, 25, 1]},
    ]
    samples = source_of(coco(tmp_path, content)).samples
    assert sources.lists(samples)["box"] == [[12, 22, 31, 26]] and not samples.faults
    assert samples.columns["labelled"].tolist() == [[True, False, True]]


@pytest.mark.parametrize("name", ["coco", "wflw", "300w", "cofw", "aflw", "lapa"])
def test_real_keypoints_are_those_of_their_file(shared, name):
    file = shared / f"coco/{name}/test_{name}.json"
    listed = [x for x in json.loads(file.read_text())["annotations"] if any(x["keypoints"])]
    triples = np.reshape([x["keypoints"] for x in listed], (len(listed), -1, 3))
    with sources.store_of(file) as store:
        assert np.allclose(store.column("landmarks"), triples[..., :2] * (triples[..., 2:] > 0))
        assert np.array_equal(store.column("labelled"), triples[..., 2] > 0)
        assert store.description.mirror.order


def roboflow(folder, *splits):
    for split in splits:
        coco(folder, coco_content(OBJECTS), split, f"{split}/_annotations.coco.json")
    return folder


def test_a_folders_files_are_its_splits_and_must_number_their_classes_alike(tmp_path):
    samples = source_of(roboflow(tmp_path, "train", "valid", "test")).samples
    assert samples.splits.tolist() == [2] * 3 + [0] * 3 + [1] * 3
    assert samples.names[3] == "train/a.png"
    file = tmp_path / "test/_annotations.coco.json"
    file.write_text(file.read_text().replace("cat", "cow").replace("cowegor", "categor"))
    assert "number their categories or points differently" in refusal(source_of, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "annotations/person_keypoints_val2017.json",
        "annotations/instances_train2017.json",
        "test2017/z.png",
    ],
)
def test_what_a_folder_holds_beyond_its_instances_must_be_waived(tmp_path, name):
    coco(tmp_path, coco_content(OBJECTS))
    write(tmp_path / name, [json.dumps(coco_content({"z": []}))])
    message = refusal(source_of, tmp_path)
    assert name in message and boxes_of(tmp_path, *advice(message)[0]) == corners(OBJECTS)
