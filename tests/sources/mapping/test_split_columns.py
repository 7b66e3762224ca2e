"""A column that tells the split is read as such or refused, so no test row passes for train."""

import pytest

from tests.support.sources import advice, labels_of, lists, refusal, write


def listed(folder, name, cells):
    rows = (f"{row}.png,{row},{cell}" for row, cell in enumerate(cells.split()))
    return write(folder, [f"file,label,{name}", *rows])


@pytest.mark.parametrize(
    ("name", "cells", "splits"),
    [("is_valid", "False True", [0, 1]), ("is_test", "1 0", [2, 0]), ("isTrain", "1 0", [0, 2])],
)
def test_a_flag_is_true_for_the_split_of_its_name(tmp_path, name, cells, splits):
    as_split, as_flag = advice(refusal(labels_of, file := listed(tmp_path, name, cells)))
    assert lists(labels_of(file, *as_split).samples)["split"] == splits
    assert "attributes" in labels_of(file, *as_flag).samples.columns


def test_longer_names_are_splits_beside_a_plain_one(tmp_path):
    file = listed(tmp_path, "Usage", "Training PublicTest PrivateTest")
    assert lists(labels_of(file).samples)["split"] == [0, 2, 2]
    assert labels_of(listed(tmp_path, "note", "toy_train test_tube")).samples.splits is None
    assert labels_of(listed(tmp_path, "note", "train not_train")).samples.splits is None
