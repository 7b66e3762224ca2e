"""Pascal VOC's splits, its tools' dialects, and files that lack their partners."""

import math

import pytest

from tests.support import annotations
from tests.support.annotations import boxes_of, corners, voc, voc_lines, write
from tests.support.sources import advice, refusal, source_of

OBJECTS = annotations.random_objects(0)


@pytest.mark.parametrize(
    ("lists", "splits"),
    [
        ({"train": "a", "valid": "b", "test": "c"}, [0, 1, 2]),
        ({"Train": "a", "Validation": "c", "cat_val": "b"}, [0, -1, 1]),
        ({"trainval": "ac", "val": "c"}, [0, -1, 1]),
    ],
)
def test_the_lists_of_imagesets_are_the_splits(tmp_path, lists, splits):
    for name, stems in lists.items():
        write(tmp_path / f"ImageSets/Main/{name}.txt", stems)
    assert source_of(voc(tmp_path, OBJECTS)).samples.splits.tolist() == splits


def test_an_image_without_a_label_file_keeps_its_split(tmp_path):
    write(voc(tmp_path, OBJECTS) / "ImageSets/Main/train.txt", "ab")
    write(tmp_path / "ImageSets/Main/test.txt", "c")
    (tmp_path / "Annotations/c.xml").unlink()
    words = advice(refusal(source_of, tmp_path))[0]
    assert source_of(tmp_path, *words).samples.splits.tolist() == [0, 0, 2]


def test_an_image_in_two_splits_is_refused(tmp_path):
    write(voc(tmp_path, OBJECTS) / "ImageSets/Main/train.txt", "ab")
    file = write(tmp_path / "ImageSets/Main/val.txt", "cb")
    assert "val.txt:2: b is in another split" in refusal(source_of, tmp_path)
    assert source_of(file).samples.names.tolist() == ["c.png", "b.png"]


def test_cvats_label_map_says_that_corners_count_from_zero(tmp_path):
    write(voc(tmp_path, OBJECTS, origin=0) / "labelmap.txt", ["background:0,0,0::"])
    assert boxes_of(tmp_path) == corners(OBJECTS)


def with_object(folder, content):
    write(
        voc(folder, OBJECTS) / "Annotations/b.xml",
        [f"<annotation><object><name>cat</name>{content}</object></annotation>"],
    )
    return folder


def test_rolabelimgs_turned_box_gives_the_upright_one(tmp_path):
    turned = f"<cx>20</cx><cy>16</cy><w>20</w><h>8</h><angle>{math.pi / 2}</angle>"
    assert boxes_of(with_object(tmp_path, f"<robndbox>{turned}</robndbox>"))[1] == [[16, 6, 24, 26]]


def test_a_box_that_cvat_has_turned_gives_the_upright_one(tmp_path):
    box = "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>40</xmax><ymax>60</ymax></bndbox>"
    turn = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    assert boxes_of(with_object(tmp_path, box + turn))[1] == [[5, 25, 45, 55]]


def test_labelmes_polygons_are_refused_by_name(tmp_path):
    source = with_object(tmp_path, "<polygon><pt><x>1</x><y>2</y></pt></polygon>")
    assert "b.xml:1: this is LabelMe's XML" in refusal(source_of, source)


def test_an_image_without_a_file_is_refused_until_it_is_waived(tmp_path):
    annotations.images(voc(tmp_path, OBJECTS) / "JPEGImages", "d")
    message = refusal(source_of, tmp_path)
    assert "d.png" in message and boxes_of(tmp_path, *advice(message)[0]) == [*corners(OBJECTS), []]


def test_a_broken_file_and_one_without_an_image_are_counted(tmp_path):
    write(voc(tmp_path, OBJECTS) / "Annotations/e.xml", voc_lines([]))
    write(tmp_path / "Annotations/a.xml", [])
    samples = source_of(tmp_path).samples
    assert "a.xml:1" in str(*samples.skipped()) and "e.xml" in str(*samples.problems)


def test_an_edit_of_a_label_file_reaches_the_cached_store(tmp_path):
    for listed in OBJECTS["c"], OBJECTS["a"]:
        write(voc(tmp_path, {"a": []}) / "Annotations/a.xml", voc_lines(listed))
        assert boxes_of(tmp_path) == [[known.box for known in listed]]


def test_imagenets_class_folders_stay_classes_beside_its_annotations(tmp_path):
    for name in "n01", "n02":
        voc(tmp_path, OBJECTS, f"Data/CLS-LOC/train/{name}", f"Annotations/CLS-LOC/train/{name}")
    source = tmp_path / "Data/CLS-LOC/train"
    assert source_of(source).samples.columns["label"].tolist() == [0, 0, 0, 1, 1, 1]
    assert boxes_of(source, "--format", "voc") == corners(OBJECTS) * 2


def test_annotations_take_the_root_of_their_images(tmp_path):
    voc(tmp_path, OBJECTS, "pictures", "notes")
    assert "--root" in refusal(source_of, tmp_path / "notes")
    assert boxes_of(tmp_path / "notes", "--root", tmp_path / "pictures") == corners(OBJECTS)
