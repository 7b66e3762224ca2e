"""`--column` and `--blank` overrule the rules."""

import random

import numpy as np
import pytest

from loader_client import LoaderError
from tests.support import sources
from tests.support.sources import labels_of, lists, refusal, write


def flags(columns):
    return [word for column in columns.split() for word in ("--column", column)]


@pytest.mark.parametrize(
    ("lines", "columns", "wanted"),
    [
        (["path,x1,y1,x2,y2", "a.jpg,1,2,3,4"], "[xy]?=box", {"box": [[1, 2, 3, 4]]}),
        (["path,x1,x2,y1,y2", "a.jpg,1,3,2,4"], "2-5=box", {"box": [[1, 2, 3, 4]]}),
        (["path,b_w,b_h,b_x,b_y", "a.jpg,3,4,1,2"], "B_*=box", {"box": [[1, 2, 4, 6]]}),
        (["path,cx,cy,w,h", "a.jpg,5,5,2,4"], "*=box", {"box": [[4, 3, 6, 7]]}),
        (["path,p,q,r,s", "a.jpg,1,2,3,4"], "2-5=landmarks", {"landmarks": [[[1, 2], [3, 4]]]}),
        (["a.jpg 7 1 2 3 4"], "2=label 3-6=box", {"label": [7], "box": [[1, 2, 3, 4]]}),
        (["17 a.jpg 3"], "1=integer 2=image 3=label", {"1": [17], "label": [3]}),
        (["path,a,A", "a.jpg,1,2"], "A=label a=skip", {"label": [2]}),
        (["path,label,b", "a.jpg,1,2"], "*=skip b=values b=label", {"label": [2]}),
        (["path,label,b", "a.jpg,5,2"], "b=label", {"label": [2], "values": [[5]]}),
        (
            ["path,pic,n", "a.jpg,b.jpg,2"],
            "pic*=image path=text",
            {"path": ["a.jpg"], "values": [[2]]},
        ),
        (["path,a=b", "a.jpg,0"], "a=b=values", {"values": [[0]]}),
        (["path,label", "a.jpg,1.1", "b.jpg,1.10"], "label=label", {"label": [0, 1]}),
        (["path,t", "a.jpg,b a", "b.jpg,"], "t=tags", {"attributes": [[1, 1], [0, 0]]}),
        (["path,t", "a.jpg,b c|a", "b.jpg,b c"], "t=tags", {"attributes": [[1, 1], [0, 1]]}),
    ],
)
def test_column_overrules_the_rules(tmp_path, lines, columns, wanted):
    assert lists(labels_of(write(tmp_path, lines), *flags(columns)).samples) == wanted


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ("a=label b=label", "a, b have the role label.* --column b=skip"),
        ("2-4=landmarks", "3 numbers"),
        ("2-4=box", "a box has 4"),
        ("index=integer", "index cannot be served under the name of a batch key"),
        ("1=text 4=skip", "--column NAME=image"),
        ("2-9=values", "matches no column"),
        ("a", "must be NAME=ROLE"),
        ("a=lable", "must be NAME=ROLE"),
    ],
)
def test_roles_that_cannot_be_are_refused(tmp_path, columns, words):
    with pytest.raises(LoaderError, match=words):
        labels_of(write(tmp_path, ["path,a,b,index", "a.jpg,1,2,3"]), *flags(columns))


@pytest.mark.parametrize("words", ["--blank inf", "--blank x", "--assume box", "--assume bits=0"])
def test_a_malformed_flag_is_refused_before_any_file_is_read(words):
    assert "must be" in refusal(sources.spec_of, "absent.csv", *words.split())


@pytest.mark.parametrize("seed", range(12))
def test_flags_give_the_known_samples_whatever_the_columns_are_called(tmp_path, seed):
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
    misleading = ["class", "split", "x1", "y1", "xmin", "id", "path", "caption", "width"]
    header, mark = rng.sample(misleading, len(roles)) if seed % 3 else [], rng.choice(",;\t")
    lines = [mark.join(map(str, row)) for row in [header, *zip(*cells, strict=True)]]
    names = header or [str(index + 1) for index in range(len(roles))]
    columns, wanted = f"1-{len(roles)}=skip", {"label": cells[roles.index("label")]}
    for number, (name, role, column) in enumerate(zip(names, roles, cells, strict=True), 1):
        columns += f" {rng.choice([name, name.upper(), number])}={role}"
        if role in ("text", "integer"):
            wanted[name] = column
        for row in rows if role in ("attributes", "values") else ():
            wanted.setdefault(role, [[] for _ in rows])[row].append(column[row])
    source = labels_of(write(tmp_path, lines), *flags(columns))
    assert lists(source.samples) == wanted
    assert source.column_map.roles == dict(zip(names, roles, strict=True))


@pytest.mark.parametrize("cell", ["1.5", "2.02E+11", str(2**63), "1e999999999", "x"])
def test_an_integer_is_exact_or_its_sample_is_skipped(tmp_path, cell):
    file = write(tmp_path, ["path,n", "a.jpg,-3", f"b.jpg,{cell}"])
    samples = labels_of(file, "--column", "n=integer").samples
    assert lists(samples) == {"n": [-3]} and "train.csv:3: b.jpg" in str(*samples.skipped())


def test_a_blank_stays_nan_unless_the_flag_fills_or_skips_it(tmp_path):
    lines = ["path,fever,signed,age", "a.jpg,1.0,-1,", "b.jpg,,NA,30", "c.jpg,0,1,31"]
    file, with_nan = write(tmp_path, lines), [[1, 0], [np.nan, np.nan], [0, 1]]
    for words, noted in ([], {"attributes", "values"}), (["--blank", "nan"], set()):
        samples = labels_of(file, *words).samples
        assert np.array_equal(samples.columns["attributes"], with_nan, equal_nan=True)
        assert samples.blanks.keys() == noted and not samples.faults
    assert lists(labels_of(file, "--blank", "skip").samples)["values"] == [[31]]
    filled = lists(labels_of(file, "--blank=-1", "--column", "age=integer").samples)
    assert filled == {"attributes": [[1, 0], [-1, -1], [0, 1]], "age": [-1, 30, 31]}


def test_a_sample_may_have_a_mask_and_a_larger_target(tmp_path):
    sources.images(tmp_path, "a.png", 8, 6)
    sources.images(tmp_path, "large.png", 24, 18)
    sources.save(tmp_path / "m.png", np.eye(6, 8, dtype=np.uint8))
    file = write(tmp_path, ["image,seg,hr,label", "a.png,m.png,large.png,1"])
    schema = sources.source_of(file, "--column", "hr=target_image").column_map.schema
    scales = {field.name: field.scale for field in schema}
    assert scales == {"image": 1, "target_image": 3, "label": 0, "mask": 1}
