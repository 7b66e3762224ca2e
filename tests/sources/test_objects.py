"""An annotation file has one reading, whether a sample is an object or an image."""

import json
import random

import numpy as np
import pytest

from tests.sources.test_boxes import CORNERS, coco, coco_document, each, images, write, yolo
from tests.support import sources
from tests.support.sources import table_of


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


@pytest.mark.parametrize("make", [coco, yolo])
def test_another_formats_box_says_nothing_of_these(tmp_path, make):
    images(tmp_path)
    rows = ["file,x,y,w,h,label", "a.png,0.5,0.5,0.9,0.9,0", "b.png,0.6,0.6,0.7,0.7,1"]
    rows = rows if make is coco else [rows[0], "a.png,.1,.1,.2,.2,0", "b.png,.6,.6,.3,.3,1"]
    other = write(tmp_path / "train.csv", rows)
    assert table_of(other, "--per-image").assumed.guessed["box"] != (
        "xywh" if make is coco else "cxcywh"
    )
    table = sources.source(make(tmp_path / "val"), like=other, per_image=True).table
    assert each(table, "box") == CORNERS
