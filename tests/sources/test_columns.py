"""Text and integer columns, `--column` and `--blank`."""

import random

import numpy as np
import pytest
from loader_server.sources.table import schema_of

from loader_client import LoaderError
from loader_client.protocol import limits
from loader_server.sources.spec import ListSpec
from tests.support.sources import labels, lists, write


def test_ignored_text_is_an_optional_field_and_the_advice_makes_it_a_default_one(tmp_path):
    file = write(
        tmp_path, ["id,path,label,note", "k1,a.jpg,0,", 'k2,b.jpg,1,"""hi"", he ""said"""']
    )
    table = labels(file)
    assert table.texts == {"id": ["k1", "k2"], "note": ["", '"hi", he "said"']}
    assert [field.is_optional for field in schema_of(table)] == [False, False, True, True]
    assert "fields=" in table.reasons[-1].why and not table.warnings
    asked = labels(file, columns="note=text")
    assert asked.optional == {"id"} and not asked.notes


def test_ignored_text_never_causes_an_error(tmp_path):
    names = ["index", "affine", *(f"t{at}" for at in range(limits.FIELDS))]
    file = write(tmp_path, [",".join(["path", *names]), "a.jpg" + ",word" * len(names)])
    table = labels(file, file)
    assert list(table.texts) == names[2:-1] and not table.problems
    assert "index, affine" in table.notes[0] and names[-1] in table.notes[-1]
    with pytest.raises(LoaderError, match="train.csv:1: 257 fields .* limit of 256, from t255"):
        labels(file, columns="t*=text")


@pytest.mark.parametrize(
    ("name", "cells", "key"),
    [
        ("caption", ["A red boat.", "Two dogs", "No one"], "caption"),
        ("Alt Text", ["湖上的一条红船", "两只狗在田野里", "夜晚空荡的街道"], "Alt Text"),
        ("texture", ["very rough", "not rough", "quite smooth"], "label"),
    ],
)
def test_captions_are_no_classes(tmp_path, name, cells, key):
    table = labels(write(tmp_path, [f"file,{name}", *(f"a.jpg,{cell}" for cell in cells)]))
    assert table.keys == ["image", key] and not table.optional and not table.notes


def test_a_text_of_two_lines_is_whole(tmp_path):
    table = labels(write(tmp_path, ["path,text", 'a.jpg,"A red', 'boat"', 'b.jpg,A 5" nail']))
    assert table.texts == {"text": ["A red\nboat", 'A 5" nail']}
    assert table.lines.tolist() == [2, 4] and not table.problems


def test_a_long_text_in_quotes_is_whole(tmp_path):
    text = "a, b" * 50_000
    assert labels(write(tmp_path, ["path,text", f'a.jpg,"{text}"'])).texts == {"text": [text]}


def test_whole_numbers_that_float32_rounds_also_come_exactly(tmp_path):
    lines = ["path,visit,mass,even", f"a.jpg,{2**53 + 1},3.5e12,{2**30}", "b.jpg,7.0,20240001,2"]
    table = labels(write(tmp_path, lines))
    assert table.keys == ["image", "values", "visit"] and table.names["values"][0] == "visit"
    assert table.columns["visit"].tolist() == [2**53 + 1, 7]


@pytest.mark.parametrize("cell", ["1.5", "2.02E+11", '"1,5"', str(2**63), "1e999999999", "x"])
def test_an_integer_is_exact_or_reported(tmp_path, cell):
    table = labels(write(tmp_path, ["path,n", "a.jpg,-3", f"b.jpg,{cell}"]), columns="n=integer")
    assert lists(table) == {"n": [-3]} and "train.csv:3: b.jpg" in str(table.problems[0])


BLANKS = ["path,fever,signed,age", "a.jpg,1.0,-1,", "b.jpg,,NA,30", "c.jpg,0,1,31"]


def test_a_blank_skips_its_sample_or_gives_the_flags_number(tmp_path):
    file = write(tmp_path, BLANKS)
    table = labels(file, columns="signed=attributes")
    assert table.paths == ["c.jpg"] and "age holds no number" in str(table.problems[0])
    assert "--blank" in str(table.problems[0])
    assert lists(labels(file, blank="-1")) == {
        "attributes": [[1, 0], [-1, -1], [0, 1]],
        "values": [[-1], [30], [31]],
    }
    flags = labels(file, blank="nan").columns["attributes"]
    assert np.array_equal(flags, [[1, 0], [np.nan, np.nan], [0, 1]], equal_nan=True)
    assert labels(file, blank="-1", columns="age=integer").columns["age"].tolist() == [-1, 30, 31]
    with pytest.raises(LoaderError, match="train.csv:2: .*age .* nan cannot be an integer"):
        labels(file, blank="nan", columns="age=integer")


@pytest.mark.parametrize(
    ("lines", "columns", "wanted"),
    [
        (["path,x1,y1,x2,y2", "a.jpg,1,2,3,4"], "[xy]?=box", {"box": [[1, 2, 3, 4]]}),
        (["path,x1,x2,y1,y2", "a.jpg,1,3,2,4"], "2-5=box", {"box": [[1, 2, 3, 4]]}),
        (["path,b_w,b_h,b_x,b_y", "a.jpg,3,4,1,2"], "B_*=box", {"box": [[1, 2, 4, 6]]}),
        (["path,cx,cy,w,h", "a.jpg,5,5,2,4"], "*=box", {"box": [[4, 3, 6, 7]]}),
        (["a.jpg 7 1 2 3 4"], "2=label 3-6=box", {"label": [7], "box": [[1, 2, 3, 4]]}),
        (["17 a.jpg 3"], "1=integer 2=image 3=label", {"1": [17], "label": [3]}),
        (["a.jpg A boat, red", "my b.jpg 2 dogs"], "2=text", {"2": ["A boat, red", "2 dogs"]}),
        (
            ["a.jpg\t1\t", "b.jpg\t0\tx y"],
            "3=text 2=values",
            {"values": [[1], [0]], "3": ["", "x y"]},
        ),
        (["path,a,A", "a.jpg,1,2"], "A=label a=skip", {"label": [2]}),
        (["path,label,b", "a.jpg,1,2"], "*=skip b=values b=label", {"label": [2]}),
        (["path,label,b", "a.jpg,5,2"], "b=label", {"label": [2], "values": [[5]]}),
        (["Cats,dogs", "a.jpg,0"], "dogs=label", {"label": [0]}),
        (["path,a=b", "a.jpg,0"], "a=b=values", {"values": [[0]]}),
        (["path,t", "a.jpg,b a", "b.jpg,"], "t=tags", {"attributes": [[1, 1], [0, 0]]}),
        (["path,t", "a.jpg,b c|a", "b.jpg,b c"], "t=tags", {"attributes": [[1, 1], [0, 1]]}),
    ],
)
def test_column_overrules_the_guess(tmp_path, lines, columns, wanted):
    table = labels(write(tmp_path, lines), columns=columns)
    assert lists(table) == wanted and not table.problems and not table.notes


@pytest.mark.parametrize("header", ["u1,v1_,u2,w2", "noseX,noseY,eyeX,eyeY", "p,q,r,s"])
def test_landmarks_are_pairs(tmp_path, header):
    table = labels(write(tmp_path, [f"path,{header}", "a.jpg,1,2,3,4"]), columns="2-5=landmarks")
    assert table.columns["landmarks"].tolist() == [[[1, 2], [3, 4]]]


def test_a_flag_applies_to_whichever_joined_list_has_the_column(tmp_path):
    first = write(tmp_path, ["a.jpg 5", "b.jpg 6"])
    other = write(tmp_path, ["path,hat", "b.jpg,0", "a.jpg,1"], "hats.csv")
    assert lists(labels(first, other, columns="hat=integer")) == {"label": [5, 6], "hat": [1, 0]}
    with pytest.raises(LoaderError, match="cap=text matches no .* 1 to 2.* columns path, hat"):
        labels(first, other, columns="cap=text")


@pytest.mark.parametrize(
    ("columns", "flags", "words"),
    [
        ("a=label b=label", {}, "one label.* a, b.* --column b=skip"),
        ("2-4=landmarks", {}, "3 columns are an odd count"),
        ("2-4=box", {}, "needs 4 columns, and has 3"),
        ("index=integer", {}, "train.csv:1: column 4 .* index is a batch key"),
        ("1=text 4=skip", {}, "no column is left for the image"),
        ("2-9=values", {}, "matches no column"),
        ("2=label", {"format": "class"}, "read as class, in which no column"),
    ],
)
def test_roles_that_cannot_be_are_refused(tmp_path, columns, flags, words):
    with pytest.raises(LoaderError, match=words):
        labels(write(tmp_path, ["path,a,b,index", "a.jpg,1,2,3"]), columns=columns, **flags)


@pytest.mark.parametrize(
    "flags", [{"columns": ("a",)}, {"columns": ("a=lable",)}, {"blank": "inf"}, {"blank": "x"}]
)
def test_a_malformed_flag_is_refused_before_any_file_is_read(flags):
    with pytest.raises(LoaderError, match="must be"):
        ListSpec(("/nowhere",), **flags)


@pytest.mark.parametrize("seed", range(60))
def test_flags_give_the_known_table_whatever_the_columns_are_called(tmp_path, seed):
    rng, rows = random.Random(seed), range(4)
    draws = {
        "label": lambda: rng.randrange(9),
        "attributes": lambda: rng.randrange(2),
        "values": lambda: rng.choice([0, 1, 2.5]),
        "integer": lambda: rng.randrange(2**62),
        "text": lambda: rng.choice(["7", "x.jpg", "two words"]),
        "skip": lambda: rng.choice(["?", "1"]),
    }
    roles = ["image", "label", *rng.choices(list(draws)[1:], k=rng.randrange(1, 7))]
    rng.shuffle(roles)
    cells = [[f"{row}.jpg" if role == "image" else draws[role]() for row in rows] for role in roles]
    has_header, mark = rng.random() < 0.7, rng.choice(",;\t")
    misleading = ["class", "split", "x1", "y1", "xmin", "id", "path", "caption", "width"]
    names = rng.sample(misleading, len(roles)) if has_header else []
    lines = [mark.join(map(str, row)) for row in [names, *zip(*cells, strict=True)]]
    names = names or [str(at + 1) for at in range(len(roles))]
    flags = [f"1-{len(roles)}=skip"]
    for at, (name, role) in enumerate(zip(names, roles, strict=True)):
        flags.append(f"{rng.choice([name, name.upper(), at + 1])}={role}")
    table = labels(write(tmp_path, lines), columns=" ".join(flags))

    wanted = {"label": cells[roles.index("label")]}
    for name, role, column in zip(names, roles, cells, strict=True):
        if role in ("text", "integer"):
            wanted[name] = column
        elif role in ("attributes", "values"):
            for row in rows:
                wanted.setdefault(role, [[] for _ in rows])[row].append(column[row])
    assert lists(table) == wanted and table.paths == cells[roles.index("image")]
    assert table.roles == dict(zip(names, roles, strict=True))


def test_a_large_id_comes_exactly_and_a_small_one_stays_out(tmp_path):
    train = write(tmp_path, ["path,id,age", f"a.jpg,{2**53 + 1},30"])
    assert lists(labels(train)) == {"values": [[30]], "id": [2**53 + 1]}
    small = write(tmp_path, ["path,id,age", "a.jpg,5,30"], "val.csv")
    assert lists(labels(small)) == {"values": [[30]]} and not labels(small).notes
    assert lists(labels(small, like=train)) == {"values": [[30]], "id": [5]}


@pytest.mark.parametrize("name", ["id", "hash"])
def test_whole_numbers_past_int64_get_advice_that_works(tmp_path, name):
    file = write(tmp_path, [f"path,{name}", f"a.jpg,{2**63 + 1}", "b.jpg,5"])
    assert f"Pass --column {name}=text" in labels(file).notes[0]
    assert lists(labels(file, columns=f"{name}=text")) == {name: [str(2**63 + 1), "5"]}


def test_numbers_that_are_large_only_in_validation_get_advice_that_works(tmp_path):
    train = write(tmp_path, ["path,visit", "a.jpg,7"])
    val = write(tmp_path, ["path,visit", f"a.jpg,{2**53 + 1}"], "val.csv")
    assert "Pass --column visit=integer for both" in labels(val, like=train).notes[0]
    assert lists(labels(val, like=train, columns="visit=integer")) == {"visit": [2**53 + 1]}


@pytest.mark.parametrize(("header", "named"), [(["path,caption,n"], "caption"), ([], "2")])
@pytest.mark.parametrize("word", ["word ", "猫, "])
def test_a_text_past_the_limit_is_named_by_its_line_and_column(tmp_path, header, named, word):
    file = write(tmp_path, [*header, "a.jpg,short,1", f'b.jpg,"{word * 300_000}",2'])
    with pytest.raises(LoaderError, match=f"csv:{len(header) + 2}: the text in column {named} "):
        labels(file)
