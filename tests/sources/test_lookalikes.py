"""Labels that look like something which we read, and are something else."""

import json
import re
import shlex

import pytest

from loader_client import LoaderError
from tests.sources.test_boxes import CORNERS, KNOWN, each, images, voc, write, yolo, yolo_rows
from tests.support import sources
from tests.support.sources import confirming, first, table_of


def offered(warning):
    return shlex.split(re.search(r"or else (?:another role, as in )?(--.*)\.$", warning)[1])


def records(folder, *rows):
    images(folder)
    lines = [json.dumps({"file_name": f"{x}.png"} | row) for x, row in zip("ab", rows, strict=True)]
    return write(folder / "a.jsonl", lines)


@pytest.mark.parametrize("name", ["label", "labels", "tags", "target", "things"])
@pytest.mark.parametrize("one", [{"name": "cat", "score": 0.9}, ["cat", 0.9], [1, 2, 3]])
def test_lists_of_objects_are_no_tags(tmp_path, name, one):
    file = records(tmp_path, {name: [one, one]}, {name: []})
    table = table_of(file)
    (warning,) = table.warnings
    assert not first(table) and "build_store" in warning
    assert not table_of(file, *confirming(warning)).warnings


@pytest.mark.parametrize("cell", ["['tube, chest', 'lung']", "['tube, chest' 'lung']"])
def test_a_quoted_tag_keeps_its_comma(tmp_path, cell):
    table = sources.labels(write(tmp_path / "a.csv", ["file,labels", f'a.png,"{cell}"']))
    assert table.names["attributes"] == ["lung", "tube, chest"]


def test_a_list_of_visibilities_is_no_list_of_points(tmp_path):
    row = {"joints_vis": [1, 1, 1, 1], "joints": [[5, 6], [7, 8], [9, 10], [11, 12]]}
    assert first(table_of(records(tmp_path, row, row))) == {"landmarks": row["joints"]}


def test_several_boxes_in_a_cell_are_refused_with_the_way(tmp_path):
    file = records(tmp_path, {"bbox": [[1, 2, 30, 40]]}, {"bbox": [[1, 2, 30, 40], [5, 6, 9, 9]]})
    for flags in [], ["--column", "bbox=box"]:
        with pytest.raises(LoaderError, match="a row for each.*build_store"):
            table_of(file, "--per-image", *flags)


@pytest.mark.parametrize(
    ("lines", "then"),
    [
        (["file,label", "a.png,-1", "b.png,1"], {"attributes": [0]}),
        (
            ["file|n|comment", "a.png|2|A dog sits on a mat", "b.png|3|Two cats play in the sun"],
            {"comment": "A dog sits on a mat", "values": [2]},
        ),
    ],
)
def test_signs_and_long_comments_are_doubted(tmp_path, lines, then):
    images(tmp_path)
    file = write(tmp_path / "a.csv", lines)
    (warning,) = table_of(file).warnings
    assert not table_of(file, *confirming(warning)).warnings
    assert first(table_of(file, *offered(warning))) == then


def test_a_row_that_starts_with_an_id_is_a_header(tmp_path):
    images(tmp_path, ["100", "101"])
    table = table_of(write(tmp_path / "a.csv", ["GalaxyID,smooth,disk", "100,.3,.6", "101,.2,.1"]))
    assert (first(table), table.warnings) == ({"values": [0.3, 0.6]}, [])


@pytest.mark.parametrize(
    ("name", "cells"),
    [("species_id", "1 0 1"), ("kind", "2 0 2"), ("Annotation tag", "dog cat dog")],
)
def test_a_column_that_may_be_the_boxes_class_is_offered_as_that(tmp_path, name, cells):
    images(tmp_path)
    rows = [f"{x}.png,{cell},1,2,30,40" for x, cell in zip("aab", cells.split(), strict=True)]
    file = write(tmp_path / "a.csv", [f"file,{name},xmin,ymin,xmax,ymax", *rows])
    (warning,) = table_of(file, "--per-image").warnings
    assert not table_of(file, "--per-image", *confirming(warning)).warnings
    high = 2 if "2" in cells else 1
    assert each(table_of(file, "--per-image", *offered(warning)), "label") == [[high, 0], [high]]


def test_four_numbers_that_stand_apart_are_offered_as_the_box(tmp_path):
    images(tmp_path)
    file = write(tmp_path / "a.csv", ["a.png,10,20,50,60,can,100,80", "a.png,1,2,5,6,can,100,80"])
    with pytest.raises(LoaderError) as raised:
        table_of(file, "--per-image")
    flags = shlex.split(re.search(r"as in (.*?) \(", str(raised.value))[1])
    assert each(table_of(file, "--per-image", *flags), "box") == [[[10, 20, 50, 60], [1, 2, 5, 6]]]


@pytest.mark.parametrize(
    ("of_images", "of_labels", "content"),
    [
        ("", "{}.json", '{"shapes": []}'),
        ("", "Label/{}.txt", "cat 10 20 50 60"),
        ("images", "labels/{}.txt", "Car 0.00 0 -1.5 10 20 50 60 1.6 1.6 3.6 -0.6 1.7 46.7 -1.59"),
        ("images", "annotations/{}.txt", "10,20,40,40,1,4,0,1"),
    ],
    ids=["LabelMe", "OIDv4", "KITTI", "VisDrone"],
)
def test_label_files_of_other_formats_are_told_of(tmp_path, of_images, of_labels, content):
    images(tmp_path / of_images)
    assert not any("no format" in warning for warning in table_of(tmp_path).warnings)
    for name in "abc":
        write(tmp_path / of_labels.format(name), [content])
    table = table_of(tmp_path)
    assert table.boxes is None and f"{of_labels.format('a')} and its like" in table.warnings[-1]
    assert not table_of(tmp_path, *confirming(table.warnings[-1])).warnings


def test_cvats_turned_box_is_the_same_in_each_export(tmp_path):
    label = voc(tmp_path) / "Annotations/c.xml"
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    label.write_text(label.read_text().replace("<object>", f"<object>{turn}"))
    box = {"image_id": 1, "category_id": 1, "bbox": [5, 4, 20, 40], "attributes": {"rotation": 90}}
    document = {"images": [{"id": 1, "file_name": "JPEGImages/c.png"}], "annotations": [box]}
    document["categories"] = [{"id": 1, "name": "cat"}]
    for source in tmp_path, write(tmp_path / "a.json", [json.dumps(document)]):
        assert each(table_of(source), "box")[-1] == [[-5, 14, 35, 34]]


@pytest.mark.parametrize("form", ["xyxy", "xywh"])
def test_yolo_rows_of_another_form_are_doubted(tmp_path, form):
    yolo(tmp_path)
    for name, own in KNOWN.items():
        boxes = [
            (a, b, c, d) if form == "xyxy" else (a, b, c - a, d - b) for _, (a, b, c, d), _ in own
        ]
        rows = [f"0 {a / 100} {b / 80} {c / 100} {d / 80}" for a, b, c, d in boxes]
        write(tmp_path / f"labels/{name}.txt", rows)
    (warning,) = table_of(tmp_path).warnings
    assert form in warning and not table_of(tmp_path, *confirming(warning)).warnings
    assert each(table_of(tmp_path, "--assume", f"box={form}"), "box") == CORNERS


@pytest.mark.parametrize("fifth", [90, -0.7, 0, 0.35])
def test_an_angle_or_a_score_behind_a_yolo_box_is_told_of_and_costs_no_box(tmp_path, fifth):
    yolo(tmp_path)
    for name, own in KNOWN.items():
        write(tmp_path / f"labels/{name}.txt", [f"{row} {fifth}" for row in yolo_rows(own)])
    table = table_of(tmp_path)
    (warning,) = table.warnings
    assert each(table, "box") == CORNERS and not table_of(tmp_path, *confirming(warning)).warnings


def test_a_cut_row_among_polygons_is_no_box(tmp_path):
    images(tmp_path / "images", "a")
    rows = ["0 .1 .1 .5 .1 .5 .5 .1 .5", "0 .2 .1 .6 .1 .6", "0 .2 .1 .6 .1 .4 .5"]
    write(tmp_path / "labels/a.txt", rows)
    table = table_of(tmp_path)
    assert each(table, "box") == [[[10, 8, 50, 40], [20, 8, 60, 40]]]
    assert "a.txt:2: images/a.png: a row has 5 numbers" in str(*table.dropped)


def test_cvats_yolo_export_is_read_as_it_is(tmp_path):
    yolo(tmp_path)
    write(tmp_path / "data.yaml", ["path: .", "train: train.txt"])
    write(tmp_path / "train.txt", [f"data/images/{name}.png" for name in "abc"])
    table = table_of(tmp_path)
    assert each(table, "box") == CORNERS and not table.warnings
    write(tmp_path / "train.txt", [f"gone/images/{name}.png" for name in "abc"])
    with pytest.raises(LoaderError, match=r"'gone/' in front. Remove that from the paths\.$"):
        table_of(tmp_path)


def test_tags_beside_boxes_without_a_class_are_doubted(tmp_path):
    rows = [{"objects": {"bbox": [[10, 12, 30, 20]], "categories": [at]}} for at in range(2)]
    file, flags = records(tmp_path, *rows), ["--per-image", "--assume", "box=xywh"]
    (warning,) = table_of(file, *flags).warnings
    assert not table_of(file, *flags, *confirming(warning)).warnings
    table = table_of(file, *flags, *offered(warning))
    assert each(table, "label") == [[0], [1]] and not table.warnings


@pytest.mark.parametrize("rows", [["a.png,cat", "b.png,dog"], ["1,a.png,cat", "2,b.png,dog"]])
def test_the_flag_that_confirms_a_title_keeps_the_samples(tmp_path, rows):
    images(tmp_path)
    file = write(tmp_path / "a.csv", ["exported,2020", *rows])
    (warning,) = table_of(file).warnings
    told = table_of(file, *confirming(warning))
    assert not told.warnings and told.names["label"] == ["cat", "dog"]


@pytest.mark.parametrize(
    "lines", [["0,1", "a.png,cat", "b.png,dog"], [",0,1", "0,a.png,cat", "1,b.png,dog"]]
)
def test_a_header_that_pandas_has_numbered_is_no_cause_to_warn(tmp_path, lines):
    images(tmp_path)
    table = table_of(write(tmp_path / "a.csv", lines))
    assert not table.warnings and table.names["label"] == ["cat", "dog"]


def test_the_advice_for_a_joined_list_works(tmp_path):
    images(tmp_path)
    points = write(tmp_path / "points.csv", ["file,nose_x,nose_y", "a.png,5,6", "b.png,7,8"])
    rows = ["a.png\ta dog runs on the beach", "b.png\ttwo cats sleep on a mat"]
    texts = write(tmp_path / "texts.txt", rows)
    (warning,) = table_of(points, "--list", texts, "--format", "csv").warnings
    assert "--format class, with this file as the first --list" in warning
    assert not table_of(texts, "--list", points, "--format", "class").warnings
    assert "--column NAME=text, under a header row" in warning
    write(texts, ["path\tcaption", *rows])
    table = table_of(points, "--list", texts, "--column", "caption=text")
    assert not table.warnings and first(table)["caption"] == "a dog runs on the beach"
