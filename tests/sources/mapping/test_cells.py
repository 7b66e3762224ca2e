"""Columns of any type, as numbers, lists and texts."""

import datetime
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from loader_server.sources.mapping import cells
from loader_server.sources.reading.rows import FILE, Hint

WRITTEN = Hint(is_written=True)
NAN = float("nan")


@pytest.mark.parametrize(
    ("values", "written", "typed"),
    [
        (["", "NA", None], "blank", "blank"),
        (["1", "2,5", "", "x"], "number", "text"),
        (["Yes", "no"], "truth", "text"),
        (["[]", "[]", "[1, 2.5]"], "numbers", "text"),
        (["0.25 0.75", "10 2.5"], "numbers", "text"),
        (["[[1, 2], [3, 4]]"], "lists", "text"),
        (["['a', 'b']"], "names", "text"),
        (['[{"a": 1}]'], "other", "text"),
        (["a.JPG", "b.npy", "c"], "path", "path"),
        (["2007_000032", "(a dog)"], "text", "text"),
        ([""] * 5000 + ["1"], "number", "text"),
    ],
)
def test_only_written_strings_are_more_than_text(values, written, typed):
    column = pa.array(values, pa.string())
    assert (cells.kind_of(column, WRITTEN), cells.kind_of(column, Hint())) == (written, typed)


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (pa.array([1, None]), "number"),
        (pa.array([None], pa.int8()), "blank"),
        (pa.array([True]), "truth"),
        (pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2)), "numbers"),
        (pa.array([[[1]]]), "lists"),
        (pa.array([["a"]]), "names"),
        (pa.array([[{"a": 1}]]), "other"),
        (pa.array([b"a"]), "file"),
        (pa.array([{"path": b"a"}], FILE), "file"),
        (pa.array(["a.png"]).dictionary_encode(), "path"),
        (pa.array([datetime.date(2020, 1, 1)]), "text"),
    ],
)
def test_typed_columns_go_by_their_type(column, kind):
    assert cells.kind_of(column, Hint()) == kind


@pytest.mark.parametrize(("group", "mark"), ["_.", ",.", ".,", " ,", "\u202f,", "'."])
def test_random_numbers_come_back_in_each_spelling(group, mark):
    generator = random.Random(0)
    values = [round(generator.uniform(-1, 1) * 10 ** generator.randrange(8), 3) for _ in range(300)]
    marks = {ord(","): group.strip("_"), ord("."): mark}
    found, is_bad = cells.numbers(pa.array(f"{x:,}".translate(marks) for x in values), WRITTEN)
    assert found.tolist() == values and not is_bad.any()


def test_blanks_truths_and_odd_digits_are_told_from_what_is_no_number():
    column = pa.array([" １２ ", "\u22121e2", "yes", "N/A", None, "1_000", "0x10", "1,23,456", "."])
    found, is_bad = cells.numbers(column, WRITTEN)
    np.testing.assert_equal(found, [12, -100, 1] + [NAN] * 6)
    assert is_bad.tolist() == [False] * 5 + [True] * 4


def test_a_mark_that_nothing_settles_is_refused():
    with pytest.raises(cells.AmbiguousMark) as caught:
        cells.numbers(pa.array(["3", "1,250"]), WRITTEN)
    assert caught.value.args == (1,)
    for decimal, expected in ("point", [1250, 1.25]), ("comma", [1.25, 1250]):
        found, _ = cells.numbers(pa.array(["1,250", "1.250"]), Hint(decimal=decimal))
        assert found.tolist() == expected
    assert cells.numbers(pa.array(["1.250"]), WRITTEN)[0].tolist() == [1.25]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([str(2**63 - 1), "3.0", "+4", ""]), [2**63 - 1, 3, 4, "blank"]),
        (pa.array([str(2**63), "1.5", "x", "2.02E+11", "inf", "0x10"]), ["bad"] * 6),
        (pa.array([3.0, NAN, 0.5, 2.0**60, None]), [3, "blank", "bad", 2**60, "blank"]),
        (pa.array([2**63, 1], pa.uint64()), ["bad", 1]),
        (pa.array([True, None]), [1, "blank"]),
        (pa.array([Decimal("2.0"), Decimal("2.5")]), [2, "bad"]),
        (pa.nulls(1), ["blank"]),
    ],
)
def test_whole_numbers_are_exact(column, expected):
    found = zip(*cells.wholes(column, WRITTEN), strict=True)
    assert ["bad" if bad else "blank" if blank else x for x, blank, bad in found] == expected


@pytest.mark.parametrize(
    ("column", "expected", "bad_rows"),
    [
        (pa.array(["[1, 2]", "", "3 4;5", "[]"]), [[1, 2], None, [3, 4, 5], []], []),
        (pa.array(["[(1, 2), (3, 4)]", "[]", "NA"]), [[[1, 2], [3, 4]], [], None], []),
        (pa.array([[9], [1], None, [2]], pa.list_(pa.int8(), 1))[1:], [[1], None, [2]], []),
        (pa.array([[[1, 2], None]]), [[[1, 2], [None, None]]], []),
        (pa.array(["[None, [1, 2]]", "[[3, 4]]"]), [[[None, None], [1, 2]], [[3, 4]]], []),
        (pa.array(["[[1]]", "[[1], [x]]"]), None, [1]),
    ],
)
def test_lists_are_parsed_or_kept(column, expected, bad_rows):
    found, is_bad = cells.lists(column, WRITTEN)
    assert np.flatnonzero(is_bad).tolist() == bad_rows
    assert bad_rows or found.to_pylist() == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["a b", "", None], [["a", "b"], [], []]),
        (["a b", "c| d;e"], [["a b"], ["c", "d", "e"]]),
        (["['a, b' \"c\\u00e9\"]", "[d, e]"], [["a, b", "cé"], ["d", "e"]]),
        ([["a b", None], None], [["a b"], []]),
        ([[1, 2]], [["1", "2"]]),
    ],
)
def test_tags_part_at_marks_or_else_at_blanks(values, expected):
    assert cells.tags(pa.array(values), WRITTEN).to_pylist() == expected


def test_anything_has_a_text():
    columns = [[1, None], [2.0, NAN], [["é"], None], [{"a": 1}, None], [True, None]]
    found = [cells.texts(pa.array(values)).to_pylist() for values in columns]
    assert found == [["1", ""], ["2", ""], ['["é"]', ""], ['{"a": 1}', ""], ["true", ""]]
