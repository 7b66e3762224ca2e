"""A cell or a name has one reading, however its list is laid out or was saved."""

import json

import pytest

from loader_client import LoaderError
from tests.sources.test_boxes import images, write
from tests.support import sources
from tests.support.sources import confirming, first, table_of


@pytest.mark.parametrize(
    "cells",
    [
        ("-1", "1"),
        ("3", "7"),
        ("cat", "dog"),
        ("train", "val"),
        ("rain|road", "road"),
        ("12 kg", "7 kg"),
    ],
)
def test_a_class_is_doubted_alike_with_a_header_and_without(tmp_path, cells):
    images(tmp_path)
    rows = [f"{name}.png\t{cell}" for name, cell in zip("ab", cells, strict=True)]
    bare, named = (write(tmp_path / f"{len(x)}.txt", x + rows) for x in ([], ["path\tlabel"]))
    assert first(table_of(bare)) == first(table_of(named))
    assert len(table_of(bare).warnings) == len(table_of(named).warnings)
    for warning in table_of(bare).warnings:
        assert f"{bare}:1: " in warning and not table_of(bare, *confirming(warning)).warnings


@pytest.mark.parametrize("dumps", [json.dumps, repr, ascii])
def test_tags_lose_their_escapes(tmp_path, dumps):
    names = ['12" disc', "a\\b", "café", "it's"]
    cell = dumps(names).replace('"', '""')
    table = sources.labels(write(tmp_path / "a.csv", ["file,tags", f'a.png,"{cell}"']))
    assert table.names["attributes"] == names


def test_only_the_columns_in_percent_are_scaled(tmp_path):
    images(tmp_path)
    lines = ["file,x_pct,y_pct,xmin,ymin,xmax,ymax", "a.png,50,25,10,20,60,70"]
    file = write(tmp_path / "a.csv", lines)
    (warning,) = table_of(file).warnings
    for flags in [], confirming(warning):
        assert first(table_of(file, *flags)) == {"landmarks": [[50, 20]], "box": [10, 20, 60, 70]}


def test_a_wrong_encoding_merges_no_classes(tmp_path):
    (file := tmp_path / "a.txt").write_bytes("a.png tea\nb.png cafè\nc.png café\n".encode("cp1252"))
    with pytest.raises(LoaderError, match="a.txt:2: this is not utf-8"):
        sources.labels(file, assume=("encoding=utf-8",))


@pytest.mark.parametrize("name", ["box_size", "unnamed_count"])
def test_no_number_is_dropped_for_its_name_alone(tmp_path, name):
    lines = [f"Unnamed: 0,file,{name}", "0,a.png,12", "1,b.png,30"]
    assert sources.labels(write(tmp_path / "a.csv", lines)).names["values"] == [name]


@pytest.mark.parametrize("at", [1, 2, 3])
def test_a_broken_line_of_json_costs_only_itself(tmp_path, at):
    lines = [json.dumps({"file": f"{name}.png", "label": 1}) for name in "abc"]
    table = sources.labels(write(tmp_path / "a.jsonl", [*lines[:at], "oops", *lines[at:]]))
    assert len(table) == 3 and [problem.line for problem in table.problems] == [at + 1]


def test_a_point_that_is_null_is_missing(tmp_path):
    line = json.dumps({"file": "a.png", "keypoints": [[30, 40], None, [20, 25]]})
    table = sources.labels(write(tmp_path / "a.jsonl", [line]))
    assert table.columns["labelled"].tolist() == [[True, False, True]] and not table.warnings


def test_two_columns_that_could_be_the_class_are_doubted(tmp_path):
    images(tmp_path)
    file = write(tmp_path / "a.csv", ["file,coarse_label,fine_label", "a.png,2,17", "b.png,3,40"])
    (warning,) = table_of(file).warnings
    assert "--column coarse_label=label" in warning
    told = table_of(file, *confirming(warning))
    assert not told.warnings and first(told) == {"values": [2, 17]}


@pytest.mark.parametrize("header", ["lr,hr", "noisy,clean", "img1,img2"])
def test_names_of_files_make_a_header(tmp_path, header):
    table = sources.labels(write(tmp_path / "a.csv", [header, "a.png,b.png"]))
    assert table.header == header.split(",") and table.paths == ["a.png"]


def test_the_classes_of_a_flag_end_the_doubt_of_an_empty_folder(tmp_path):
    sources.images(tmp_path / "set", "ant/a.png cat/a.png")
    (tmp_path / "set/bee").mkdir()
    (warning,) = table_of(tmp_path / "set").warnings
    table = table_of(tmp_path / "set", "--classes", write(tmp_path / "names", ["ant", "cat"]))
    assert "still is class 1" in warning and not table.warnings
    assert table.columns["label"].tolist() == [0, 1]


def test_a_field_that_like_leaves_out_has_a_flag(tmp_path):
    images(tmp_path)
    train = write(tmp_path / "train.csv", ["file,nose_x,nose_y", "a.png,5,6"])
    box = "<box left='1' top='2' width='30' height='40'><part name='nose' x='5' y='6'/></box>"
    val = write(tmp_path / "val.xml", [f"<dataset><image file='a.png'>{box}</image></dataset>"])
    (warning,) = sources.source(val, like=train).table.warnings
    assert confirming(warning) == ["--format", "dlib"]
    assert not sources.source(val, like=train, format="dlib").table.warnings


def test_the_refusal_of_a_joined_list_says_whom_format_means(tmp_path):
    lists = write(tmp_path / "a.txt", ["a.png 1"]), write(tmp_path / "b.txt", ["a.png 5 6 30 40"])
    with pytest.raises(LoaderError, match="b.txt:1: .* this file must be the first --list"):
        sources.labels(*lists)
