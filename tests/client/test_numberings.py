"""Datasets that are open together give each class name one number."""

import pytest
from torchvision.datasets import ImageFolder

from loader_client import LoaderError, ZmqDataset
from tests.support.sources import images, write

ONE = ["--workers", "1"]


def listed(folder, name, classes, has_boxes=False):
    images(folder, "a.png b.png c.png", 8, 8)
    header, box = (",xmin,ymin,xmax,ymax", ",1,1,5,5") if has_boxes else ("", "")
    lines = (f"{file}.png,{own}{box}" for file, own in zip("abc", classes, strict=False))
    return write(folder, [f"file,label{header}", *lines], name)


def test_the_second_is_refused_and_each_advice_works(tmp_path):
    train = listed(tmp_path, "train.csv", ["bird", "cat", "dog"])
    val = listed(tmp_path, "val.csv", ["cat", "dog"])

    def numbers(*more):
        with ZmqDataset(val, server_args=[*ONE, *more]) as ds:
            return next(iter(ds))["label"].tolist()

    with ZmqDataset(train, server_args=ONE):
        with pytest.raises(LoaderError, match=r"'cat' is 0 in .*val\.csv, and 1 in .*train\.csv"):
            numbers()
        assert numbers("--like", train) == [1, 2]
        assert numbers("--classes", write(tmp_path, ["dog", "cat"], "own.txt")) == [1, 0]
    assert numbers() == [0, 1]


def test_the_classes_of_boxes_count_and_a_dataset_that_nothing_refers_to_does_not(tmp_path):
    flags = [*ONE, "--per-image"]
    train = listed(tmp_path, "train.csv", ["bird", "cat"], has_boxes=True)
    val = listed(tmp_path, "val.csv", ["cat", "dog"], has_boxes=True)
    lost = [ZmqDataset(train, server_args=flags)]
    with pytest.raises(LoaderError, match=r"'cat' is 0 in .*val\.csv, and 1 in .*train\.csv"):
        ZmqDataset(val, server_args=flags)
    lost.append(lost)
    del lost
    ZmqDataset(val, server_args=flags).close()


def test_an_image_folder_counts_as_the_first_and_is_never_refused(tmp_path, address):
    images(tmp_path / "set", "1/0.png 2/1.png", 8, 8)
    folder = ImageFolder(tmp_path / "set")
    refusal = pytest.raises(LoaderError, match="'1' is 1 in .*, and 0 in .*set")
    with ZmqDataset(address), ZmqDataset(folder, server_args=ONE), refusal:
        ZmqDataset(address)
