"""`--like`: a validation list is read as its training list was."""

import random

import msgspec
import numpy as np
import pytest
from loader_server.sources.like import Reading
from loader_server.sources.table import schema_of
from msgspec.structs import replace

from loader_client import LoaderError, ops
from loader_server.sources.spec import ListSpec
from tests.support import data
from tests.support.sources import labels, lists, noise, reading, save, source, write

TRAIN = [
    "path,label,hat,count,visit,note",
    "a.jpg,cat,0,0,20240001,x",
    "b.jpg,dog,1,5,20240003,y",
]


def val(folder, lines):
    return write(folder, lines, "val.csv")


@pytest.mark.parametrize("seed", range(40))
def test_any_part_of_a_list_in_any_order_reads_as_it_did_in_the_whole(tmp_path, seed):
    rng = random.Random(seed)
    draws = {
        "label": lambda: rng.choice(["ant", "bee", "cat", "7"]),
        "hat": lambda: rng.randrange(2),
        "smile": lambda: rng.choice([-1, 1]),
        "count": lambda: rng.randrange(3),
        "age": lambda: rng.choice([1, 30.5]),
        "visit": lambda: rng.choice([1, 2**40 + 1]),
        "words": lambda: rng.choice(["12", "a b", "c", "d"]),
        "kinds": lambda: "|".join(rng.sample(["sea lion", "rain", "road"], rng.randrange(3))),
    }
    columns = {name: draws[name] for name in ["kinds", *rng.sample(list(draws)[:-1], 5)]}
    columns |= dict.fromkeys(
        ["eye_x", "eye_y", "ear_x", "ear_y", *"pqrs"], lambda: rng.randrange(99)
    )
    rows = [
        {"path": f"{at}.jpg"} | {name: draw() for name, draw in columns.items()} for at in range(30)
    ]

    def saved(rows, name, spell):
        names = rng.sample(list(rows[0]), len(rows[0]))
        lines = [",".join(str(row[name]) for name in names) for row in rows]
        return write(tmp_path, [",".join(map(spell, names)), *lines], name)

    flags = f"kinds=tags [pqrs]={rng.choice(['box', 'landmarks'])}"
    train = saved(rows, "train.csv", str)
    whole, chosen = labels(train, columns=flags), rng.sample(range(30), rng.choice([1, 2, 5]))
    like = msgspec.json.decode(msgspec.json.encode(reading(train, flags)), type=Reading)
    file = saved([rows[at] for at in chosen], "val.csv", rng.choice([str, str.upper]))
    part = labels(file, like=like, columns=rng.choice(["", flags]))
    assert not part.problems and not part.notes
    assert lists(part) == lists(whole.select(chosen)) and schema_of(part) == schema_of(whole)


def test_what_the_other_never_had_is_a_bad_sample(tmp_path):
    rows = ["a.jpg,dog,1,1,1", "b.jpg,yak,1,1,1", "c.jpg,cat,2,1,1", "d.jpg,cat,1,1,1.5"]
    table = labels(
        val(tmp_path, ["path,label,hat,count,visit", *rows]), like=write(tmp_path, TRAIN)
    )
    assert lists(table) == {"label": [1], "attributes": [[1]], "values": [[1, 1]], "visit": [1]}
    problems = {problem.line: problem.message for problem in table.problems}
    assert "'yak' is no class of --like" in problems[3] and "hat holds 2" in problems[4]
    assert "'1.5' in the column visit" in problems[5]


def test_an_unknown_tag_is_a_bad_sample(tmp_path):
    train = write(tmp_path, ["path,t", "a.jpg,rain road"])
    table = labels(
        val(tmp_path, ["path,t", "a.jpg,road", "b.jpg,fog"]), columns="t=tags", like=train
    )
    assert lists(table) == {"attributes": [[0, 1]]} and "'fog'" in table.problems[0].message


def test_a_missing_column_is_an_error_and_an_extra_one_is_left_out(tmp_path):
    like = reading(write(tmp_path, TRAIN))
    file = val(tmp_path, ["file,label,count,visit,x,extra", "a.jpg,dog,1,1,,3"])
    with pytest.raises(LoaderError, match="val.csv lacks .* has: hat. .* NAME=skip"):
        labels(file, like=like)
    table = labels(file, like=like, columns="hat=skip")
    assert sorted(table.keys) == ["image", "label", "values", "visit"]
    assert "extra is left out" in table.warnings[0]
    table = labels(file, like=like, columns="hat=skip extra=values count=attributes")
    assert table.names["values"] == ["visit", "extra"] and table.names["attributes"] == ["count"]


def test_a_schema_without_roles_is_enough(tmp_path):
    train = write(tmp_path, ["path,label,b,a", "a.jpg,cat,2,3", "b.jpg,dog,2,3"])
    like = replace(reading(train), roles={})
    table = labels(val(tmp_path, ["path,a,b,c,class", "a.jpg,0,1,,dog"]), like=like)
    assert lists(table) == {"label": [1], "values": [[1, 0]]}
    with pytest.raises(LoaderError, match="lacks .* has: a"):
        labels(val(tmp_path, ["path,b,class", "a.jpg,1,dog"]), like=like)
    with pytest.raises(LoaderError, match="gives no label"):
        labels(val(tmp_path, ["path,a,b", "a.jpg,0,1"]), like=like)


@pytest.mark.parametrize(
    ("train", "flags", "row", "wanted"),
    [
        (["a.jpg 0.5", "b.jpg 2.5"], "", "a.jpg 1", {"values": [[1]]}),
        (["a.jpg 1", "b.jpg 10", "c.jpg x", "d.jpg y", "e.jpg z"], "", "a.jpg 10", {"label": [1]}),
        (
            ["a.jpg 3 1 2 3 4"],
            "2=label 3-6=box",
            "a.jpg 3 0 0 1 1",
            {"label": [3], "box": [[0, 0, 1, 1]]},
        ),
        (
            ["a.jpg 5 9 7 3 2 8"],
            "",
            "a.jpg 0 1 1 0 1 1",
            {"landmarks": [[[0, 1], [1, 0], [1, 1]]], "labelled": [[True] * 3]},
        ),
    ],
)
def test_a_list_without_a_header_gets_the_same_format(tmp_path, train, flags, row, wanted):
    like = reading(write(tmp_path, train), flags)
    assert lists(labels(val(tmp_path, [row]), like=like)) == wanted


def test_another_count_of_points_is_refused(tmp_path):
    with pytest.raises(LoaderError, match="has 1 landmarks, and the data of --like has 3"):
        labels(val(tmp_path, ["a.jpg 1 2"]), like=write(tmp_path, ["a.jpg 5 9 7 3 2 8"]))


def test_a_folder_gets_the_others_class_numbers(tmp_path):
    for path in ("train/1", "train/10", "train/2", "val/2", "val/7"):
        save(tmp_path / path / "a.png", noise(4, 4))
    table = source(tmp_path / "val", like=tmp_path / "train").table
    assert lists(table) == {"label": [2]} and table.problems[0].cause == "unknown class"


def test_sibling_files_are_read_however_few_there_are(tmp_path):
    for name in "abc":
        save(tmp_path / f"{name}.png", noise(4, 4))
    write(tmp_path, ["1 2"], "a.txt")
    opened = source(val(tmp_path, ["a.png", "b.png", "c.png"]), like=write(tmp_path, ["a.png"]))
    assert opened.table.columns["landmarks"].tolist() == [[[1, 2]]]


def test_second_files_keep_their_kind_reading_and_scale(tmp_path):
    save(tmp_path / "a.png", noise(8, 8))
    save(tmp_path / "large.png", noise(16, 16))
    save(tmp_path / "two.png", np.eye(8, dtype=np.uint8) * 255)
    save(tmp_path / "three.png", np.eye(8, dtype=np.uint8) * 3)
    file = val(tmp_path, ["a.png two.png"])

    def second(rows, **flags):
        field = source(file, like=write(tmp_path, rows), **flags).schema[1]
        return field.name, field.reading, field.scale

    assert second(["a.png two.png", "a.png three.png"]) == ("mask", "index", 1)
    assert second(["a.png two.png"]) == ("mask", "binary", 1)
    with pytest.raises(LoaderError, match="each target_image is 1 times .* --like it is 2 times"):
        second(["a.png large.png"])
    like = reading(write(tmp_path, ["a.png large.png"]))
    assert source(file, like=like, mask_values="index").schema.names == ["image", "mask"]


def test_numbered_classes_are_as_many_without_the_highest(tmp_path):
    save(tmp_path / "a.png", noise(8, 8))
    train = write(tmp_path, [f"a.png {at}" for at in range(3)], "train.txt")
    file = write(tmp_path, ["a.png 0", "a.png 1"], "val.txt")
    for like in (train, data.build(train).folder):
        store = data.build(ListSpec((str(file),), like=str(like)))
        assert data.render(store, [ops.MixUp()])["label"].shape == (2, 3)
