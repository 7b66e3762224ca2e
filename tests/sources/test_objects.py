"""An annotation file has one reading, whether a sample is an object or an image."""

import json
import random

import numpy as np
import pytest

from tests.sources.test_boxes import CORNERS, coco, coco_document, each, images, write, yolo
from tests.support import sources
from tests.support.sources import confirming, table_of


def known(seed):
    """By image, each object's corners and five points, of which some are None."""
    rng = random.Random(seed)

    def one():
        x, y = rng.randint(1, 40), rng.randint(1, 30)
        points = [(x + rng.randint(1, 30), y + rng.randint(1, 30)) for _ in range(5)]
        kept = [point if at == 0 or rng.random() < 0.8 else None for at, point in enumerate(points)]
        return [x, y, x + 31, y + 32], kept

    whole = [1, 2, 32, 34], [(5 + at, 9) for at in range(5)]
    return {"a": [whole, one()], "b": [], "c": [one() for _ in range(rng.randint(0, 3))]}


def as_coco(objects):
    annotations = [
        {
            "image_id": name,
            "category_id": 1,
            "bbox": [*box[:2], 31, 32],
            "keypoints": [n for point in points for n in ((*point, 2) if point else (0, 0, 0))],
        }
        for name, own in objects.items()
        for box, points in own
    ]
    listed = [{"id": name, "file_name": f"{name}.png"} for name in objects]
    return [json.dumps({"images": listed, "annotations": annotations})]


def as_dlib(objects):
    lines = ["<dataset><images>"]
    for name, own in objects.items():
        lines.append(f"<image file='images/{name}.png'>")
        for (x, y, *_), points in own:
            lines.append(f"<box left='{x}' top='{y}' width='31' height='32'>")
            lines += [
                f"<part name='{n}' x='{p[0]}' y='{p[1]}'/>" for n, p in enumerate(points) if p
            ]
            lines.append("</box>")
        lines.append("</image>")
    return [*lines, "</images></dataset>"]


def as_cvat(objects):
    lines = ["<annotations>"]
    for name, own in objects.items():
        lines.append(f"<image name='{name}.png'>")
        for group, ((a, b, c, d), points) in enumerate(own, 1):
            shared = f"label='face' group_id='{group}'"
            written = ";".join("{},{}".format(*point or (-1, -1)) for point in points)
            lines.append(f"<box {shared} xtl='{a}' ytl='{b}' xbr='{c}' ybr='{d}'/>")
            lines.append(f"<points {shared} points='{written}'/>")
        lines.append("</image>")
    return [*lines, "</annotations>"]


def as_retinaface(objects):
    lines = []
    for name, own in objects.items():
        lines.append(f"# {name}.png")
        for (x, y, *_), points in own:
            triples = " ".join("{} {} 0".format(*point or (-1, -1)) for point in points)
            lines.append(f"{x} {y} 31 32 {triples} 0.9")
    return lines


@pytest.mark.parametrize("written", [as_coco, as_dlib, as_cvat, as_retinaface])
def test_both_kinds_of_sample_have_the_known_objects(tmp_path, written):
    images(tmp_path / "images")
    for seed in range(20):
        objects = known(seed)
        flat = [one for own in objects.values() for one in own]
        wanted = {
            "box": [box for box, _ in flat],
            "points": [[list(point or (0, 0)) for point in points] for _, points in flat],
            "labelled": [[bool(point) for point in points] for _, points in flat],
        }
        file = write(tmp_path / "labels", written(objects))
        single, grouped = (
            table_of(file, "--format", written.__name__[3:]),
            table_of(file, "--format", written.__name__[3:], "--per-image"),
        )
        columns = single.columns | {"points": single.columns["landmarks"]}
        assert {key: columns[key].tolist() for key in wanted} == wanted
        assert {key: grouped.boxes.records[key].tolist() for key in wanted} == wanted
        assert np.repeat(grouped.paths, grouped.boxes.counts).tolist() == single.paths
        assert not single.problems + grouped.problems + grouped.dropped


def test_a_broken_box_that_is_ignored_skips_nothing(tmp_path):
    images(tmp_path / "images")
    lines = as_dlib(known(0))
    table = table_of(write(tmp_path / "a.xml", [*lines[:2], "<box ignore='1'/>", *lines[2:]]))
    assert len(table) and not table.problems


def test_keypoints_follow_the_assumed_form_of_their_boxes(tmp_path):
    document = coco_document(keypoints=[12, 22, 2], bbox=[10, 20, 50, 60], iscrowd=0)
    table = table_of(coco(tmp_path, document), "--assume", "box=xyxy")
    assert table.columns["box"].tolist() == [[10, 20, 50, 60]] * 3


def boxes_in_xml(folder, top, *images_of_shapes):
    """A file of CVAT's or dlib's, with each image's shapes."""
    images(folder)
    key = "name" if top == "annotations" else "file"
    lines = [
        f"<image {key}='{name}.png'>{shapes}</image>"
        for name, shapes in zip("abc", images_of_shapes, strict=False)
    ]
    return write(folder / "a.xml", [f"<{top}>", *lines, f"</{top}>"])


def dlib_box(label="", more=""):
    return f"<box left='1' top='2' width='30' height='40' {more}><label>{label}</label></box>"


def test_dlibs_labels_are_classes_and_what_is_ignored_makes_none(tmp_path):
    shapes = dlib_box("dog") + dlib_box(more="ignore='1'"), dlib_box("cat")
    file = boxes_in_xml(tmp_path, "dataset", *shapes)
    single, grouped = table_of(file), table_of(file, "--per-image")
    assert single.names["label"] == grouped.names["boxes"] == ["cat", "dog"]
    assert single.columns["label"].tolist() == [1, 0] and each(grouped, "label") == [[1, 0], [0]]
    assert not single.warnings + grouped.warnings + grouped.dropped


def test_a_box_without_a_class_among_others_is_no_class(tmp_path):
    file = boxes_in_xml(tmp_path, "dataset", dlib_box() + dlib_box("dog"), dlib_box("cat"))
    (warning,) = table_of(file).warnings
    assert (
        "1 boxes have no <label>" in warning and not table_of(file, *confirming(warning)).warnings
    )
    grouped = table_of(file, "--per-image")
    assert grouped.names["boxes"] == ["cat", "dog"] and each(grouped, "label") == [[1], [0]]
    assert [(problem.line, problem.cause) for problem in grouped.dropped] == [(2, "no class")]


DOG = "<box label='dog' xtl='55' ytl='5' xbr='95' ybr='60'/>"
PERSON = "<points label='person' points='20,25;40,25'/>"


def test_points_outside_a_lone_box_are_another_object(tmp_path):
    table = table_of(boxes_in_xml(tmp_path, "annotations", DOG + PERSON), "--per-image")
    assert table.names["boxes"] == ["dog", "person"] and not table.dropped
    assert each(table, "box") == [[[55, 5, 95, 60], [20, 25, 41, 26]]]


def test_shapes_with_fewer_points_are_doubted_until_one_skeleton_is_chosen(tmp_path):
    sign = "<points label='sign' points='1,2;3,4;5,6'/>"
    file = boxes_in_xml(tmp_path, "annotations", PERSON + sign, DOG)
    (warning,) = table_of(file, "--per-image").warnings
    assert "has 2 points, and another 3" in warning
    table = table_of(file, "--per-image", "--assume", "skeleton=person")
    assert not table.warnings and each(table, "labelled") == [[[True] * 2], [[False] * 2]]


def test_a_visible_point_at_minus_one_is_missing(tmp_path):
    document = coco_document(keypoints=[12, 22, 2, -1, -1, 1], iscrowd=0)
    assert table_of(coco(tmp_path, document)).columns["labelled"][0].tolist() == [True, False]


def test_a_list_without_boxes_joins_a_list_of_boxes(tmp_path):
    images(tmp_path)
    rows = ["file,xmin,ymin,xmax,ymax,label", "a.png,1,2,30,40,0", "a.png,5,6,30,40,1"]
    weights = write(tmp_path / "w.csv", ["file,name,weight", "a.png,Rex,2.5"])
    table = table_of(write(tmp_path / "a.csv", rows), "--list", weights, "--per-image")
    assert each(table, "label") == [[0, 1]] and table.columns["values"].tolist() == [[2.5]]


@pytest.mark.parametrize("make", [coco, yolo])
@pytest.mark.parametrize("form", ["xyxy", "xywh", "cxcywh"])
def test_another_formats_numbers_say_nothing_of_these(tmp_path, make, form):
    images(tmp_path)
    rows = ["file,bbox,label", "a.png,.3 .3 .4 .4,cat", "b.png,.2 .2 .3 .3,dog"]
    flags = {"per_image": True, "assume": (f"box={form}", "coordinates=fractions")}
    other = sources.reading(write(tmp_path / "train.csv", rows), **flags)
    assert each(sources.source(make(tmp_path / "val"), like=other).table, "box") == CORNERS


def test_like_passes_a_form_and_a_unit_only_to_the_same_columns(tmp_path):
    images(tmp_path)
    train = write(tmp_path / "train.csv", ["file,bbox", "a.png,.1 .25 .4 .5"])
    other = sources.reading(train, assume=("box=xywh", "coordinates=fractions"))

    def read(*lines, **flags):
        table = sources.source(write(tmp_path / "val.csv", lines), like=other, **flags).table
        return sources.first(table)["box"], table.warnings

    assert read("file,bbox", "a.png,.1 .25 .4 .5") == ([10, 20, 50, 60], [])
    roles = "bbox=skip 2-5=box"
    assert read("file,xmin,ymin,xmax,ymax", "a.png,10,20,50,60", columns=roles) == (
        [10, 20, 50, 60],
        [],
    )
    assert "look like pixels" in read("file,bbox", "a.png,10 20 40 40")[1][0]
    pixels = ("coordinates=pixels",)
    assert read("file,bbox", "a.png,10 20 40 40", assume=pixels) == ([10, 20, 50, 60], [])
