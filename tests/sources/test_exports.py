"""What other tools write: CVAT's XML, COCO with several skeletons, and their LMDBs."""

import json

import lmdb
import pytest

from loader_client import LoaderError, ZmqDataset, ops
from loader_server import build_store
from tests.support import data, sources
from tests.support.servers import run
from tests.support.sources import table_of

BOX = '<box label="{}" xtl="10" ytl="20" xbr="40" ybr="60" {}/>'


def cvat(folder, *contents):
    sources.images(folder, " ".join(f"{at}.png" for at in range(len(contents))))
    images = (
        f'<image id="{at}" name="{at}.png" width="100" height="80">{content}</image>'
        for at, content in enumerate(contents)
    )
    return sources.write(folder, ["<annotations>", *images, "</annotations>"], "a.xml")


def test_cvats_boxes_are_samples_with_their_classes(tmp_path):
    table = table_of(cvat(tmp_path, BOX.format("dog", "") + BOX.format("cat", 'rotation="90"'), ""))
    assert table.paths == ["0.png"] * 2 and not table.warnings
    assert sources.lists(table) == {"box": [[10, 20, 40, 60], [5, 25, 45, 55]], "label": [1, 0]}


def test_cvats_skeletons_go_by_their_points_names(tmp_path):
    def skeleton(*points):
        each = '<points label="{}" points="{}" outside="{}"/>'
        return f'<skeleton label="cat">{"".join(each.format(*p) for p in points)}</skeleton>'

    one = skeleton(("ear", "1,2", 0), ("paw", "3,4", 0))
    table = table_of(cvat(tmp_path, one, skeleton(("paw", "7,8", 0), ("ear", "5,6", 1))))
    assert table.names["landmarks"] == ["ear", "paw"]
    assert sources.lists(table) == {
        "landmarks": [[[1, 2], [3, 4]], [[0, 0], [7, 8]]],
        "labelled": [[True, True], [False, True]],
    }


def test_cvats_tags_are_classes_and_its_polygons_get_a_warning(tmp_path):
    file = cvat(tmp_path, '<tag label="sea"/>', '<tag label="air"/><polygon points="1,2;3,4;5,1"/>')
    table = table_of(file)
    assert sources.lists(table) == {"label": [1, 0]}
    assert "a.xml:3" in table.warnings[0] and "--format cvat" in table.warnings[0]
    assert not table_of(file, "--format", "cvat").warnings


def test_cvat_under_like_has_the_tags_and_points_that_it_lacks(tmp_path):
    sea, air = '<tag label="sea"/>', '<tag label="air"/>'
    ear, paw = '<points label="ear" points="1,2"/>', '<points label="paw" points="3,4"/>'
    train = cvat(tmp_path / "train", sea + air + ear + paw)
    table = sources.labels(cvat(tmp_path / "val", sea + paw), like=train)
    assert not table.warnings and sources.lists(table) == {
        "landmarks": [[[0, 0], [3, 4]]],
        "labelled": [[False, True]],
        "attributes": [[0, 1]],
    }


def test_cvats_attributes_get_a_warning_and_one_label_can_be_chosen(tmp_path):
    dog = BOX.format("dog", "").replace("/>", '><attribute name="age">3</attribute></box>')
    file = cvat(tmp_path, dog + BOX.format("cat", ""))
    assert "attributes" in table_of(file).warnings[0]
    told = table_of(file, "--format", "cvat", "--assume", "skeleton=cat")
    assert (len(told), told.names["label"], told.warnings) == (1, ["cat"], [])


def test_coco_with_one_of_the_skeletons_of_like_is_padded_and_keeps_its_class(tmp_path):
    def coco(name, **skeletons):
        document = {"images": [{"id": 1, "file_name": "a.png"}]}
        document["categories"] = [
            {"id": k, "name": k, "keypoints": v} for k, v in skeletons.items()
        ]
        document["annotations"] = [
            {"image_id": 1, "category_id": key, "keypoints": [5, 6, 2] * len(points)}
            for key, points in skeletons.items()
        ]
        return sources.write(tmp_path, [json.dumps(document)], name)

    train = coco("train.json", cat=["ear", "nose", "paw"], moth=["head", "tail"])
    read = sources.lists(sources.labels(coco("val.json", moth=["head", "tail"]), like=train))
    assert (read["label"], read["labelled"]) == ([1], [[True, True, False]])


def test_several_skeletons_are_padded_or_one_is_chosen(tmp_path):
    sources.images(tmp_path, "a.png")
    skeletons = {"cat": ["left_ear", "right_ear", "nose"], "moth": ["head", "tail"]}
    triples = [60, 20, 2, 20, 20, 2, 40, 50, 1]
    document = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [
            {"id": at, "name": name, "keypoints": points}
            for at, (name, points) in enumerate(skeletons.items())
        ],
        "annotations": [
            {"image_id": 1, "category_id": 1, "keypoints": triples[:6], "iscrowd": "0"},
            {"image_id": 1, "category_id": 0, "keypoints": triples},
        ],
    }
    file = sources.write(tmp_path, [json.dumps(document)], "a.json")
    with sources.store_of(file) as store:
        batch = data.render(store, [])
        assert batch["label"].tolist() == [1, 0] and batch["labelled"].sum(axis=1).tolist() == [
            2,
            3,
        ]
        assert "--assume skeleton=" in store.description.notes[0]
        with pytest.raises(LoaderError, match="skeleton"):
            data.render(store, [ops.RandomHorizontalFlip()])
    with sources.store_of(file, "--assume", "skeleton=cat") as store:
        flipped = data.render(store, [ops.RandomHorizontalFlip(1.0)])["landmarks"]
        assert flipped.tolist() == [[[79, 20], [39, 20], [59, 50]]] and not store.description.notes


def test_left_and_right_swap_on_a_side_view(tmp_path):
    sources.images(tmp_path, "a.png")
    names = ",".join(f"{name}_x,{name}_y" for name in ("nose", "left_eye", "right_eye", "tail"))
    file = sources.write(tmp_path, [f"file,{names}", "a.png,5,30,12,20,14,21,90,40"])
    assert sources.store_of(file).description.mirror.order == [0, 2, 1, 3]


@pytest.mark.parametrize("flag", ["--list", "--store", "--like", "build into"])
def test_another_tools_lmdb_is_left_alone_and_shown_the_way(tmp_path, flag):
    with (
        lmdb.open(str(folder := tmp_path / "theirs")) as theirs,
        theirs.begin(write=True) as writing,
    ):
        writing.put(b"image-1", b"pixels")
    before, file = {each: each.read_bytes() for each in folder.iterdir()}, data.photos(tmp_path, 2)
    words = {
        "--like": ["check", "--list", file, "--like"],
        "build into": ["build", "--list", file, "--store"],
    }
    result = run(*words.get(flag, ["check", flag]), folder)
    said = result.stdout + result.stderr
    assert result.returncode == 2 and "delete" not in said.lower()
    assert ("did not make" if flag == "build into" else "build_store") in said
    assert {each: each.read_bytes() for each in folder.iterdir()} == before


def test_the_way_from_another_tools_lmdb_works(tmp_path):
    picture = data.save(tmp_path / "a.png", data.picture(0, 20, 20)).read_bytes()
    with lmdb.open(str(folder := tmp_path / "theirs")) as theirs:
        with theirs.begin(write=True) as writing:
            writing.put(b"7", picture)
        with pytest.raises(LoaderError, match="another tool(.|\n)*build_store"):
            ZmqDataset(folder)
        with theirs.begin() as reading:
            samples = ((value, int(key)) for key, value in reading.cursor())
            store = build_store(samples, tmp_path / "data.store", workers=1)
    assert data.render(store, [])["label"].tolist() == [7]
