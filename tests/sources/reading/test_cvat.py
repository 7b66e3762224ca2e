"""CVAT's XML for images, and the other XML that is read or refused."""

import re

import pytest

from tests.support import annotations, sources
from tests.support.annotations import boxes_of, cvat, write
from tests.support.sources import advice, refusal, source_of

BOX = "<box label='{}' xtl='10' ytl='20' xbr='40' ybr='60' {}/>"
POLYGON = "<polygon label='dog' points='1,2;3,4;5,1'/>"
PERSON = "<points label='person' points='50,25;70,25'/>"


def lists_of(source, *flags):
    return sources.lists(source_of(source, *flags).samples)


def test_boxes_are_samples_with_their_classes(tmp_path):
    file = cvat(
        tmp_path, {"a": BOX.format("dog", "") + BOX.format("cat", "rotation='90'"), "b": ""}
    )
    assert lists_of(file) == {"box": [[10, 20, 40, 60], [5, 25, 45, 55]], "label": [1, 0]}
    assert lists_of(file, "--assume", "skeleton=dog") == {"box": [[10, 20, 40, 60]], "label": [0]}


def test_a_projects_subsets_have_their_own_folders(tmp_path):
    sources.images(tmp_path, "images/Train/a.jpg images/Test/a.jpg")
    image = "<image name='a.jpg' subset='{}'>" + BOX.format("cat", "") + "</image>"
    lines = ["<annotations>", *map(image.format, ("Train", "Test")), "</annotations>"]
    samples = source_of(file := sources.write(tmp_path, lines, "annotations.xml")).samples
    assert samples.names.tolist() == ["Train/a.jpg", "Test/a.jpg"]
    assert samples.splits.tolist() == [0, 2] and samples.is_usable.all()
    assert "none of the 2" in refusal(source_of, file, "--root", tmp_path / "images/Train")


def test_a_skeletons_points_go_by_their_names(tmp_path):
    def skeleton(*points):
        parts = ("<points label='{}' points='{}' outside='{}'/>".format(*x) for x in points)
        return f"<skeleton label='cat'>{''.join(parts)}</skeleton>"

    first, second = (("ear", "1,2", 0), ("paw", "3,4", 0)), (("paw", "7,8", 0), ("ear", "5,6", 1))
    samples = source_of(cvat(tmp_path, {"a": skeleton(*first), "b": skeleton(*second)})).samples
    assert samples.item_names["landmarks"] == ["ear", "paw"]
    assert sources.lists(samples) == {"landmarks": [[[1, 2], [3, 4]], [[0, 0], [7, 8]]]}
    assert samples.columns["labelled"].tolist() == [[True, True], [False, True]]


def test_one_tag_an_image_is_its_class_and_several_are_attributes(tmp_path):
    sea, air = "<tag label='sea'/>", "<tag label='air'/>"
    assert lists_of(cvat(tmp_path, {"a": sea, "b": air})) == {"label": [1, 0]}
    assert lists_of(cvat(tmp_path, {"a": sea + air, "b": air})) == {"attributes": [[1, 1], [1, 0]]}


def test_a_polygon_is_a_box_of_its_image_or_is_waived(tmp_path):
    file = cvat(tmp_path, {"a": BOX.format("cat", ""), "b": POLYGON})
    message = refusal(source_of, file)
    as_boxes, waived = advice(message)
    assert "annotations.xml:3" in message
    assert boxes_of(file, *as_boxes) == [[[10, 20, 40, 60]], [[1, 1, 5, 4]]]
    assert lists_of(file, *waived)["box"] == [[10, 20, 40, 60]]


@pytest.mark.parametrize("tag", ["attribute", "ellipse", "mask"])
def test_what_is_not_read_is_refused_until_it_is_waived(tmp_path, tag):
    file = cvat(tmp_path, {"a": BOX.format("cat", "").replace("/>", f"><{tag}/></box>")})
    message = refusal(source_of, file)
    assert f"annotations.xml:2: CVAT's <{tag}>" in message
    assert lists_of(file, *advice(message)[0])["box"] == [[10, 20, 40, 60]]


def test_points_belong_to_a_lone_box_only_if_one_lies_in_it(tmp_path):
    dog = BOX.format("dog", "")
    file = cvat(tmp_path, {"a": dog + PERSON, "b": dog + PERSON.replace("50,", "30,")})
    boxes = [[[10, 20, 40, 60], [50, 25, 71, 26]], [[10, 20, 40, 60]]]
    assert boxes_of(file, "--per-image") == boxes


def test_sets_of_different_counts_of_points_need_a_skeleton(tmp_path):
    file = cvat(tmp_path, {"a": PERSON + "<points label='sign' points='1,2;3,4;5,6'/>"})
    assert "one of person, sign" in refusal(source_of, file)
    assert lists_of(file, "--assume", "skeleton=person") == {"landmarks": [[[50, 25], [70, 25]]]}
    assert lists_of(file, "--assume", "skeleton=all")["landmarks"][0] == [
        [50, 25],
        [70, 25],
        [0, 0],
    ]


def test_dlibs_parts_sort_as_numbers_and_a_missing_one_holds_its_place(tmp_path):
    points = [(n + 1, 5) if n in (0, 2, 10) else None for n in range(11)]
    known = annotations.Known(0, [0, 0, 20, 20], points=points)
    (read,) = lists_of(annotations.dlib(tmp_path, {"a": [known]}))["landmarks"]
    assert read == [list(point or (0, 0)) for point in points]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("<annotations><track id='0'/></annotations>", "Tracks of a video"),
        ("<?xml version='1.0'?><svg/>", "XML of <svg>.*DataLoader"),
        ("<annotation><object><polygon><pt></pt></polygon></object></annotation>", "LabelMe"),
    ],
)
def test_other_xml_is_refused_by_its_name(tmp_path, text, said):
    assert re.search(said, refusal(source_of, write(tmp_path / "a.xml", [text])))
