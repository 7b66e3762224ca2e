"""Datasets that are open together give each class name one number."""

import pytest
from torchvision.datasets import ImageFolder

from loader_client import LoaderError, ZmqDataset
from loader_server import build_store
from tests.support.sources import images, noise, write

ONE = ["--workers", "1"]


def listed(folder, name, classes, has_boxes):
    images(folder, "a.png b.png c.png", 8, 8)
    header, box = (",xmin,ymin,xmax,ymax", ",1,1,5,5") if has_boxes else ("", "")
    lines = (f"{file}.png,{own}{box}" for file, own in zip("abc", classes, strict=False))
    return write(folder, [f"file,label{header}", *lines], name)


@pytest.mark.parametrize("key", ["label", "box_labels"])
def test_the_second_is_refused_and_each_advice_works(tmp_path, key):
    has_boxes = key == "box_labels"
    train = listed(tmp_path, "train.csv", ["bird", "cat", "dog"], has_boxes)
    val = listed(tmp_path, "val.csv", ["cat", "dog"], has_boxes)
    flags = [*ONE, "--per-image"] if has_boxes else ONE

    def numbers(*more):
        with ZmqDataset(val, server_args=[*flags, *more]) as ds:
            return next(iter(ds))[key].flatten().tolist()

    with ZmqDataset(train, server_args=flags):
        with pytest.raises(LoaderError, match=r"'cat' is 0 in .*val\.csv, and 1 in .*train\.csv"):
            numbers()
        assert numbers("--like", train) == [1, 2]
        assert numbers("--classes", write(tmp_path, ["bird", "cat", "dog"], "all.txt")) == [1, 2]
        assert numbers("--classes", write(tmp_path, ["cat", "dog"], "own.txt")) == [0, 1]
    assert numbers() == [0, 1]


def test_an_image_folder_counts_as_the_first_and_is_never_refused(tmp_path):
    images(tmp_path / "set", "bird/0.png cat/1.png", 8, 8)
    folder = ImageFolder(tmp_path / "set")
    store = build_store([{"image": noise(8, 8), "label": "cat"}], tmp_path / "store", workers=1)
    refusal = pytest.raises(LoaderError, match="'cat' is 0 in .*store, and 1 in .*set")
    with ZmqDataset(store, server_args=ONE), ZmqDataset(folder, server_args=ONE), refusal:
        ZmqDataset(store, server_args=ONE)


def test_a_dataset_that_nothing_refers_to_is_not_open(tmp_path):
    lost = [ZmqDataset(listed(tmp_path, "a.csv", ["bird", "cat"], False), server_args=ONE)]
    lost.append(lost)
    del lost
    ZmqDataset(listed(tmp_path, "b.csv", ["cat", "dog"], False), server_args=ONE).close()
