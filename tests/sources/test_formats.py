import json
import os
import re
import xml.etree.ElementTree

import numpy as np
import pytest
from loader_server.sources.formats import siblings
from loader_server.sources.lists import open_list
from loader_server.sources.table import SECOND
from torchvision.datasets import ImageFolder

from loader_client import LoaderError
from loader_server.sources.spec import ListSpec
from tests.support import data

FORMAT_BY_PREFIX = {
    "celeba_list_eval_partition.txt|celeba_identity|caffe": "class",
    "celeba": "celeba",
    "wflw|300w": "wflw",
    "pfld": "pfld",
    "mtfl": "mtfl",
    "sun": "cuhk",
    "retinaface": "retinaface",
    "pytorch|hrnet": "csv",
    "voc": "pairs",
}


def test_published_lists_give_their_expected_values(shared):
    for name, wanted in json.loads((shared / "lists/expected.json").read_text()).items():
        first, file = wanted["first"], shared / "lists" / name
        if name.endswith(".pts"):
            assert np.allclose(
                siblings.read_points_file(str(file))[:6], np.ravel(first["landmarks"]) - 1
            )
            continue
        table = data.labels(file)
        row = {key: column[0] for key, column in table.columns.items()}
        assert table.format == next(
            kind for start, kind in FORMAT_BY_PREFIX.items() if re.match(start, name)
        )
        assert (len(table), table.paths[0], table.problems) == (
            wanted["samples"],
            first["path"],
            [],
        )
        assert not table.warnings, name
        if "landmarks" in first:
            assert len(row["landmarks"]) == first["points"]
            assert np.allclose(row["landmarks"][:3] + (table.format == "mtfl"), first["landmarks"])
        if "attributes" in first:
            assert row["attributes"].tolist() == np.maximum(first["attributes"], 0).tolist()
            names = table.names["attributes"]
            assert names == wanted.get("attribute_names", names)
            chosen = [name for name, flag in zip(names, row["attributes"], strict=True) if flag]
            assert chosen == first.get("attributes_set", chosen)
        for theirs, ours in (
            ("box", row.get("box")),
            ("euler_angles", row.get("values")),
            ("label", row.get("label", None if table.splits is None else table.splits[0])),
        ):
            assert theirs not in first or np.allclose(ours, first[theirs]), name
        assert first.get("mask") == table.files.get(SECOND, [None])[0]


def test_a_face_without_points_is_unlabelled(shared):
    table = data.labels(shared / "lists/retinaface_train_label.txt")
    assert table.columns["labelled"][:3].sum(axis=1).tolist() == [5, 5, 0]


def test_celebas_files_join_on_the_name(shared):
    names = [
        "list_landmarks_align.txt",
        "list_attr.csv",
        "list_bbox.txt",
        "list_eval_partition.txt",
        "identity.txt",
    ]
    table = data.labels(*(shared / f"lists/celeba_{name}" for name in names))
    assert set(table.columns) == {"landmarks", "labelled", "attributes", "box", "label"}
    assert table.splits is not None
    assert len(table) == 8 and table.columns["label"][0] == 2880


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("coco", "coco17"),
        ("wflw", "wflw98"),
        ("300w", "ibug68"),
        ("cofw", "cofw29"),
        ("aflw", "aflw19"),
        ("lapa", "lapa106"),
    ],
)
def test_keypoint_json_gives_its_points_and_its_scheme(shared, name, scheme):
    file = shared / f"coco/{name}/test_{name}.json"
    store = data.build(file)
    annotations = [
        each for each in json.loads(file.read_text())["annotations"] if any(each["keypoints"])
    ]
    assert store.description.mirror.scheme == scheme and len(store) == len(annotations)
    assert not store.description.notes
    for at, annotation in enumerate(annotations):
        triples, (x, y, width, height) = (
            np.reshape(annotation["keypoints"], (-1, 3)),
            annotation["bbox"],
        )
        batch = data.render(store, [], [at])
        assert np.allclose(batch["landmarks"][0], triples[:, :2], atol=1e-3)
        assert np.array_equal(batch["labelled"][0], triples[:, 2] > 0)
        assert np.allclose(store.column("box")[at], [x, y, x + width, y + height])


def test_dlibs_xml_and_ibugs_pts(shared):
    file = shared / "coco/dlib/training_with_face_landmarks.xml"
    parts = [
        (float(part.get("x")), float(part.get("y")))
        for part in xml.etree.ElementTree.parse(file).iter("part")
    ]
    assert np.array_equal(data.table(file).columns["landmarks"], np.reshape(parts, (18, 68, 2)))
    table = data.table(shared / "faces_pts")
    for path, points in zip(table.paths, table.columns["landmarks"], strict=True):
        assert np.allclose(
            points, np.loadtxt(shared / "faces/images" / path.replace("png", "txt")), atol=0.01
        )


def test_dlibs_parts_sort_as_numbers_and_may_be_missing(tmp_path):
    parts = "".join(f"<part name='{at}' x='{at}' y='1'/>" for at in (0, 1, 10, 2))
    (tmp_path / "a.xml").write_text(
        f"<dataset><image file='a.jpg'><box top='1' left='2' width='3' height='4'>"
        f"{parts}</box></image></dataset>"
    )
    columns = data.labels(tmp_path / "a.xml").columns
    assert columns["landmarks"][0, :, 0].tolist() == [0, 1, 2, *[0] * 7, 10]
    assert columns["labelled"].sum() == 4 and columns["box"].tolist() == [[2, 1, 5, 5]]


def test_class_folders_come_in_imagefolders_order(tmp_path):
    for path in ("b/2.png", "b/10.PNG", "b/in/1.png", "b/in-2/1.png", "B a/1.png", "a/z.png"):
        data.save(tmp_path / path, data.picture(0, 4, 4))
    wanted = ImageFolder(tmp_path)
    for hidden in ("a/._z.png", ".cache/1.png", "a/.hidden.png"):
        data.save(tmp_path / hidden, data.picture(0, 4, 4))
    table = data.table(tmp_path)
    assert (
        list(
            zip(
                map(os.fsdecode, table.references["image"]),
                table.columns["label"].tolist(),
                strict=True,
            )
        )
        == wanted.samples
    )
    assert table.names["label"] == wanted.classes


def test_classes_are_numbered_as_written_sorted_or_as_told(tmp_path):
    assert data.labels(data.listing(tmp_path, ["a.jpg 10", "b.jpg 2"])).columns[
        "label"
    ].tolist() == [10, 2]
    train = data.listing(tmp_path, ["a.jpg sea lion", "b.jpg cat", "c.jpg dog"])
    assert data.labels(train).columns["label"].tolist() == [2, 0, 1]
    val = data.listing(tmp_path, ["a.jpg sea lion", "b.jpg dog", "c.jpg yak"], "val.txt")
    for classes in (train, data.listing(tmp_path, ["cat", "dog", "sea lion"], "names.txt")):
        table = data.labels(val, classes=str(classes))
        assert table.columns["label"].tolist() == [2, 1]
        assert "val.txt:3: c.jpg: the class 'yak' is not in --classes" in str(table.problems[0])


def test_one_mistyped_class_does_not_renumber_the_others(tmp_path):
    table = data.labels(data.listing(tmp_path, ["a.jpg 10", "b.jpg 2", "c.jpg 1O"]))
    assert table.columns["label"].tolist() == [10, 2] and table.problems[0].line == 3


def test_columns_go_by_name(tmp_path):
    lines = [
        "age,Y2,x2,y1,x1,x3,y3,file,Smiling,Split,label",
        "31,4,3,2,1,,,a.jpg,-1,val,cat",
        "4.5,8,7,6,5,1,1,b.jpg,1,train,ant",
    ]
    table = data.labels(data.listing(tmp_path, lines))
    columns = {key: column.tolist() for key, column in table.columns.items()}
    assert columns["landmarks"][0] == [[1, 2], [3, 4], [0, 0]] and columns["labelled"][0] == [
        True,
        True,
        False,
    ]
    assert (columns["values"], columns["attributes"]) == ([[31], [4.5]], [[0], [1]])
    assert (table.splits.tolist(), columns["label"]) == ([1, 0], [1, 0])


def test_pflds_fractions_become_pixels(tmp_path):
    data.save(tmp_path / "imgs/a.png", data.picture(0, 200, 100))
    row = "/home/someone/data/imgs/a.png " + "0.25 0.5 " * 98 + "0 1 0 0 0 0 1.5 2 -3"
    batch = data.render(data.build(data.listing(tmp_path, [row])), [])
    assert batch["landmarks"][0, 0].tolist() == [50, 50] and batch["values"].tolist() == [
        [1.5, 2, -3]
    ]


def test_joined_lists_follow_the_first_and_report_gaps(tmp_path):
    first = data.listing(tmp_path, ["b.jpg 5", "c.jpg 6", "a.jpg 7"])
    flags = data.listing(tmp_path, ["path,hat", "a.jpg,1", "b.jpg,0"], "flags.csv")
    table = data.labels(first, flags)
    assert table.paths == ["b.jpg", "a.jpg"] and table.columns["attributes"].tolist() == [[0], [1]]
    assert "train.txt:2: c.jpg has no usable row" in str(table.problems[0])
    with pytest.raises(LoaderError, match="gives class, which an earlier"):
        data.labels(first, first)


def test_a_wrong_root_is_one_error_that_names_the_right_one(tmp_path):
    file = data.photos(tmp_path / "set", 3).rename(tmp_path / "list.txt")
    with pytest.raises(
        LoaderError,
        match=f"list.txt:1: none .* Tried {tmp_path}/images/0.jpg.* --root {tmp_path}/set",
    ):
        data.table(file)
    assert len(data.build(ListSpec((str(file),), root=str(tmp_path / "set")))) == 3


@pytest.mark.parametrize(
    ("lines", "flag"),
    [
        (["a.jpg " + " ".join(map(str, (data.FACE * 20 + 100).T.ravel()))], "--format mtfl"),
        (["a.jpg 10 20 30 40"], "--format points"),
        (["a.jpg 10,5 20,5 30,1 40,2"], "--format points"),
        (["path,x1,y1,x2,y2", "a.jpg,1,2,3,4"], "--format csv"),
        (["a.jpg,cat,3,4"], "--format class"),
    ],
)
def test_a_file_that_reads_two_ways_names_the_flag(tmp_path, lines, flag):
    file = data.listing(tmp_path, lines)
    with pytest.raises(LoaderError, match=f"train.txt:1: .*{flag}"):
        data.labels(file)
    assert len(data.labels(file, format=flag.split()[1])) == 1


@pytest.mark.parametrize(
    ("lines", "key", "wanted"),
    [
        (["filename,width,height,x,y,w,h", "a.jpg,640,480,10,20,30,40"], "box", [[10, 20, 40, 60]]),
        (["image,target", "a.jpg,0.5", "b.jpg,2"], "values", [[0.5], [2]]),
        (["Image,Id", "a.jpg,whale b", "b.jpg,whale a"], "label", [1, 0]),
        (
            ["path,a_x,a_y,a_v,b_x,b_y,c_x,c_y", "a.jpg,1,2,0,-1,-1,3,4"],
            "labelled",
            [[False, False, True]],
        ),
        (["# path,age,height", "a.jpg,31,170"], "values", [[31, 170]]),
        (["# images of cats", "a.jpg 31 170"], "landmarks", [[[31, 170]]]),
        (["a.jpg\t10,5\t20\t3\t4,25\t5\t9"], "landmarks", [[[10.5, 20], [3, 4.25], [5, 9]]]),
    ],
)
def test_columns_that_look_like_others(tmp_path, lines, key, wanted):
    assert data.labels(data.listing(tmp_path, lines)).columns[key].tolist() == wanted


@pytest.mark.parametrize(
    "lines",
    [
        ["Cats and dogs, training images", "a.jpg,0"],
        ["Some of the faces we labelled", "a.jpg 1 2 3 4 5 6"],
        ["a.jpg\t10,20\t30,40\t50,60"],
        ["path,x0,y0,x1,y1", "a.jpg,1,2,3,4"],
    ],
)
def test_no_title_or_comma_is_guessed_in_silence(tmp_path, lines):
    with pytest.raises(LoaderError, match="train.txt:1: .*could be.*--format"):
        data.labels(data.listing(tmp_path, lines))


def test_a_store_among_the_class_folders_is_no_class(tmp_path):
    data.save(tmp_path / "set/cat/0.png", data.picture(0, 4, 4))
    (tmp_path / "set/dog").mkdir()
    store = data.build(tmp_path / "set", tmp_path / "set/cache")
    assert (
        store.schema.get("label").names == ("cat", "dog")
        and "dog holds no images" in store.description.notes[0]
    )
    with pytest.raises(LoaderError, match="takes no --root"):
        data.table(tmp_path / "set", root=str(tmp_path))


def test_only_ibugs_pts_counts_from_one(tmp_path):
    for text, wanted in (("version: 1\nn_points: 1\n{\n5 6\n}", [4, 5]), ("5 6\n", [5, 6])):
        (tmp_path / "a.pts").write_text(text)
        assert siblings.read_points_file(str(tmp_path / "a.pts")) == wanted


def test_class_names_that_look_alike_are_one_or_get_a_warning(tmp_path):
    table = data.labels(
        data.listing(tmp_path, ["a.jpg caf\u00e9", "b.jpg cafe\u0301", "c.jpg Caf\u00e9"])
    )
    assert table.columns["label"].tolist() == [1, 1, 0] and "spell them alike" in table.notes[0]


def test_a_folder_that_holds_a_list_points_to_it(tmp_path):
    data.photos(tmp_path, 3)
    with pytest.raises(LoaderError, match="one class.*train.txt.*--format folder"):
        data.table(tmp_path)
    assert not data.table(tmp_path, format="folder").notes
    data.save(tmp_path / "masks/0.png", data.picture(0, 4, 4))
    assert "train.txt holds the labels" in data.table(tmp_path).remarks[0]


@pytest.mark.parametrize(
    ("name", "tests", "trains", "offered"),
    [
        ("train.csv", 50, 30, ["train"]),
        ("train.csv", 50, 27, ["train"]),
        ("labels.csv", 10, 30, ["train"]),
        ("labels.csv", 50, 30, ["test", "train"]),
    ],
)
def test_advice_on_the_root_never_picks_among_folders_with_the_same_names(
    tmp_path, name, tests, trains, offered
):
    for folder, count in (("test", tests), ("train", trains)):
        (tmp_path / folder).mkdir()
        for at in range(count):
            (tmp_path / f"{folder}/same{at}.png").touch()
    file = data.listing(tmp_path, ["file,label", *(f"same{at}.png,1" for at in range(30))], name)
    with pytest.raises(LoaderError, match="none of the 30 images") as raised:
        open_list(ListSpec((str(file),)))
    assert re.findall(r"--root \S+/(\w+)", str(raised.value)) == offered
