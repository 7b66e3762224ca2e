"""One odd row, four odd numbers or one more file: each is told of, and the advice works."""

import re
import shlex

import numpy as np
import pytest

from tests.support import sources
from tests.support.sources import confirming, first, table_of, write

FACE = [30, 30, 70, 31, 50, 50, 35, 70, 66, 71]


def classes(folder, names, delimiter=" ", header=()):
    sources.images(folder, "a.png")
    return write(folder, [*header, *(f"a.png{delimiter}{name}" for name in names)])


@pytest.mark.parametrize(
    ("delimiter", "odd", "times"),
    [
        (",", "dog,blurry", 4),
        ("\t", "dog\tcheck again", 4),
        (" ", "dog 0.93", 4),
        (" ", "dog // unsure", 4),
        (" ", "1", 50),
        (" ", "dgo", 50),
    ],
)
def test_a_stray_class_is_told_of_with_its_line(tmp_path, delimiter, odd, times):
    file = classes(tmp_path, ["cat", "dog"] * times + [odd, "cat"], delimiter)
    (warning,) = table_of(file).warnings
    assert warning.startswith(f"{file}:{2 * times + 1}: ") and "--classes" in warning
    table = table_of(file, "--classes", write(tmp_path, ["cat", "dog"], "names.txt"))
    assert table.columns["label"].tolist() == [0, 1] * times + [0] and not table.warnings
    assert [problem.line for problem in table.problems] == [2 * times + 1]


@pytest.mark.parametrize("odd", ['"dog', 'dog"', "dog\u200b", "“dog”"])
def test_a_quote_makes_no_class_in_silence(tmp_path, odd):
    (warning,) = table_of(classes(tmp_path, ["cat", "dog"] * 3 + [odd])).warnings
    assert "are two classes" in warning


@pytest.mark.parametrize(
    "counts",
    [
        {"cat": 500, "dog": 90, "fox": 9, "elk": 1},
        {"good": 500, "flawed": 1},
        {"dog": 20, "cat": 20, "dog sled": 1},
        {"crane": 20, "cat": 20, "crane, grey": 1},
        {"C": 9, "C++": 9, "C#": 9},
    ],
)
def test_a_rare_class_is_no_stray(tmp_path, counts):
    names = [name for name, count in counts.items() for _ in range(count)]
    table = table_of(classes(tmp_path, names, "\t", ["file\tlabel"]))
    assert table.names["label"] == sorted(counts) and not table.warnings


def test_codes_with_a_dot_are_not_merged_in_silence(tmp_path):
    file = classes(tmp_path, ["1.1", "1.10", "2.1"] * 2, ",", ["file,label"])
    (warning,) = table_of(file).warnings
    assert "--column label=label" in warning and not table_of(file, *confirming(warning)).warnings
    assert table_of(file, "--column", "label=label").names["label"] == ["1.1", "1.10", "2.1"]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("box", "points"), [([20, 18, 60, 50], FACE), ([7, 40, 95, 70], [10, 45, 90, 50, 12, 65])]
)
def test_a_box_beside_points_is_told_of(tmp_path, box, points, is_first):
    numbers = np.array(box + points if is_first else points + box)
    file = classes(tmp_path, [" ".join(map(str, numbers + at)) for at in range(4)])
    (warning,) = table_of(file).warnings
    assert not table_of(file, *confirming(warning)).warnings
    flags = shlex.split(re.search("though (.*) would fit", warning)[1])
    wanted = {"box": box, "landmarks": np.reshape(points, (-1, 2)).tolist()}
    assert first(table_of(file, *flags)) == wanted


@pytest.mark.parametrize("header", ["file,x,y,x2,y2", "file,x,y,x1,y1"])
def test_a_corner_without_a_number_may_start_a_box(tmp_path, header):
    file = classes(tmp_path, ["10,8,60,50"], ",", [header])
    (warning,) = table_of(file).warnings
    assert first(table_of(file)) == {"box": [10, 8, 60, 50]} and "two points" in warning
    assert not table_of(file, *confirming(warning)).warnings


@pytest.mark.parametrize(
    ("image", "mask", "more"),
    [("{}", "{}_mask", "a_mask_1.png"), ("images/{}", "masks/{}", "masks/a (2).png")],
)
def test_a_second_mask_is_not_dropped_in_silence(tmp_path, image, mask, more):
    for name in "abc":
        sources.images(tmp_path, f"{image.format(name)}.png")
        sources.save(tmp_path / f"{mask.format(name)}.png", np.eye(80, 100, dtype=np.uint8))
    assert not table_of(tmp_path).warnings
    sources.save(tmp_path / more, np.eye(80, 100, dtype=np.uint8))
    (warning,) = table_of(tmp_path).warnings
    assert more in warning and not table_of(tmp_path, *confirming(warning)).warnings
