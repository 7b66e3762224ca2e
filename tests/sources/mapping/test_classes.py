"""Classes keep their numbers, or get them by their names. A slip is refused."""

import pytest

from loader_server.fields.classes import BLANK_CLASS
from tests.support import sources
from tests.support.sources import labels_of, lists, refusal, source_of, write


def listing(folder, cells):
    sources.images(folder, "a.png")
    return write(folder, ["file\tlabel", *(f"a.png\t{cell}" for cell in cells)])


@pytest.mark.parametrize(
    ("cells", "known", "labels", "names"),
    [
        (["3", "-1", "3.0"], "", [3, -1, 3], []),
        (["dog", "C++", "C#"], "", [2, 1, 0], ["C#", "C++", "dog"]),
        (["sea\xa0lion", "sea lion", "cafe\u0301", "café"], "", [1, 1, 0, 0], ["café", "sea lion"]),
        (["dog", "yak", "ant"], "dog ant", [0, 1], ["dog", "ant"]),
        (["1", "0"], "dog ant", [1, 0], ["dog", "ant"]),
        (["007", "7"], "007 7", [0, 1], ["007", "7"]),
    ],
)
def test_classes_are_numbered(tmp_path, cells, known, labels, names):
    words = ["--classes", write(tmp_path, known.split(), "names.txt")] if known else []
    samples = labels_of(listing(tmp_path, cells), *words).samples
    assert (lists(samples)["label"], samples.item_names["label"]) == (labels, names)


@pytest.mark.parametrize(
    "cells", ["dog Dog", "dog dog\u200b", "dog “dog”", "dog null", "007 7", "1 2 1O"]
)
def test_a_slip_is_refused_until_classes_names_it(tmp_path, cells):
    file = listing(tmp_path, cells.split() * 2)
    assert "--classes" in refusal(source_of, file)
    source = source_of(file, "--classes", write(tmp_path, cells.split(), "names.txt"))
    assert lists(source.samples)["label"] == [*range(len(cells.split()))] * 2


def test_a_class_keeps_its_id_and_gets_its_name(tmp_path):
    lines = ["file,ClassId,ClassName", "a.png,2,ant", "b.png,0,zebra"]
    samples = labels_of(write(tmp_path, lines)).samples
    assert (lists(samples)["label"], samples.item_names["label"]) == ([2, 0], ["zebra", "1", "ant"])


def test_classes_may_come_from_another_list(tmp_path):
    train = write(tmp_path, ["a.png ant", "b.png dog"], "train.txt")
    assert lists(labels_of(listing(tmp_path, ["dog"]), "--classes", train).samples)["label"] == [1]


@pytest.mark.parametrize("words", [[], ["--blank", "nan"]])
def test_most_classes_may_be_blank(tmp_path, words):
    file = write(tmp_path, ["file,label", "a.png,", "b.png,", "c.png,", "d.png,4"])
    assert lists(labels_of(file, *words).samples)["label"] == [BLANK_CLASS] * 3 + [4]


def test_a_blank_name_erases_no_name(tmp_path):
    file = write(tmp_path, ["file,class_id,class_name", "a.png,0,cat", "b.png,1,dog", "c.png,1,"])
    assert labels_of(file).samples.item_names["label"] == ["cat", "dog"]
