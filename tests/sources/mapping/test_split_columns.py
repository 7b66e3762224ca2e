"""A column that tells the split is read as such or refused, so no test row passes for train."""

import datasets
import pytest

from loader_client import LoaderError, ZmqDataset
from tests.sources.shards.test_differing_shards import write as write_shard
from tests.support import sources
from tests.support.sources import advice, images, labels_of, lists, refusal, store_of, write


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


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("in_train", "1 0"),
        ("split", "True False"),
        ("train,val", "1,0 0,1"),
        ("is_val,is_test", "1,0 0,1"),
    ],
)
def test_other_flags_that_may_tell_the_split_are_refused(tmp_path, name, cells):
    file, flags = listed(tmp_path, name, cells), []
    for _ in range(1 + name.count(",is_")):
        flags += advice(refusal(labels_of, file, *flags))[-1]
    assert "attributes" in labels_of(file, *flags).samples.columns


def test_a_second_flag_is_refused_beside_one_that_is_the_split(tmp_path):
    file = listed(tmp_path, "is_val,is_test", "1,0 0,1")
    assert "is_test may tell" in refusal(labels_of, file, "--column", "is_val=split")
    assert "only one can have" in refusal(labels_of, file, "--column", "3-4=split")


@pytest.mark.parametrize("name", ["train", "train_station", "covid_test"])
def test_a_flag_that_says_what_an_image_shows_is_no_split(tmp_path, name):
    samples = labels_of(listed(tmp_path, f"{name},bus", "1,0 0,1")).samples
    assert samples.splits is None and samples.item_names["attributes"] == [name, "bus"]


@pytest.mark.parametrize("records", [{"is_train": (1, 0)}, {"Usage": (None, "test")}])
def test_a_split_that_only_a_later_shard_shows_is_refused(tmp_path, records):
    ((name, cells),) = records.items()
    for number, cell in enumerate(cells):
        write_shard(tmp_path / f"a-{number}.parquet", [{"label": 1, name: cell}])
    assert name in refusal(store_of, tmp_path / "a-*")


def test_a_flag_is_refused_where_a_datasets_first_rows_all_agree(tmp_path):
    images(tmp_path, "0.png", 8, 8)
    cells = {"image": [str(tmp_path / "0.png")] * 1100, "is_test": [False] * 1099 + [True]}
    dataset = datasets.Dataset.from_dict(cells).cast_column("image", datasets.Image())
    with pytest.raises(LoaderError, match="is_test may tell the split"):
        sources.dataset_store(dataset)


def test_odd_cells_do_not_hide_a_column_of_splits(tmp_path):
    samples = labels_of(listed(tmp_path, "fold", "train NA test holdout")).samples
    assert lists(samples)["split"] == [0, -1, 2] and "holdout" in str(*samples.skipped())


def test_test_rows_are_not_mixed_with_those_of_no_split(tmp_path):
    images(tmp_path, "0.png 1.png", 8, 8)
    with pytest.raises(LoaderError, match="1 of test, 1 of no split"):
        ZmqDataset(listed(tmp_path, "split", "NA test"), server_args=["--workers", "1"])


def test_longer_names_are_splits_beside_a_plain_one(tmp_path):
    file = listed(tmp_path, "Usage", "Training PublicTest PrivateTest")
    assert lists(labels_of(file).samples)["split"] == [0, 2, 2]
    assert labels_of(listed(tmp_path, "note", "toy_train test_tube")).samples.splits is None
    assert labels_of(listed(tmp_path, "note", "train not_train")).samples.splits is None
