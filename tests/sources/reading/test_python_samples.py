"""The reader of samples from Python."""

import itertools
import random
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from loader_client import LoaderError
from loader_client.protocol import limits
from loader_server.sources.reading import python_samples
from loader_server.sources.reading.python_samples import Rules

IMAGE = np.random.default_rng(0).integers(0, 256, (2, 4, 3), np.uint8)


@pytest.fixture
def read(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        yield lambda samples, has_classes=False: python_samples.read(
            samples, file, Rules(has_classes)
        )


def with_image(*samples):
    return [{"image": IMAGE} | sample for sample in samples]


class Mapped(torch.utils.data.Dataset):
    def __init__(self, count, sample):
        self.count, self.sample = count, sample

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample(index)


class Streamed(torch.utils.data.IterableDataset):
    """It shuffles in each pass."""

    def __init__(self, count, sample):
        self.count, self.sample = count, sample

    def __iter__(self):
        return map(self.sample, random.Random().sample(range(self.count), self.count))


def test_a_buffer_that_is_filled_again_keeps_each_samples_values(read):
    def samples(buffer):
        for buffer[0] in range(2):
            yield {"image": IMAGE, "extra": buffer, "values": buffer}

    table = read(samples(np.zeros(1))).table
    assert table["extra"].to_pylist() == table["values"].to_pylist() == [[0], [1]]


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("dataset", [Mapped, Streamed])
@pytest.mark.parametrize(
    "sample",
    [
        lambda index: (transforms.RandomHorizontalFlip()(Image.fromarray(IMAGE)), index),
        lambda index: {"image": IMAGE, "label": index, "caption": random.choice("ab")},
        lambda _: (IMAGE, {"boxes": [[0, 0, 1 + np.random.rand(), 1]]}),
    ],
)
def test_samples_that_change_are_refused(read, dataset, count, sample):
    with pytest.raises(LoaderError, match=r"change from one read.*a generator"):
        read(dataset(count, sample))
    assert len(read(map(sample, range(count)))) == count


@pytest.mark.parametrize("dataset", [Mapped, Streamed])
def test_reading_again_leaves_the_generators_as_one_pass_does(read, dataset):
    def draw():
        return random.random(), np.random.rand(), float(torch.rand(()))

    def after(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return draw()

    samples = dataset(50, lambda index: draw() and (IMAGE, index))
    assert after(lambda: read(samples)) == after(lambda: [draw() for _ in range(50)])


def test_an_iterable_that_can_be_read_once_loses_no_sample(read):
    class Once:
        stream = iter(with_image({"n": 0}, {"n": 1}))

        def __iter__(self):
            yield from self.stream

    assert read(Once()).table["n"].to_pylist() == [0, 1]


def test_a_pairs_text_is_a_class_only_with_classes(read):
    with pytest.raises(LoaderError, match="Sample 0: .* Pass classes="):
        read([(IMAGE, "cat")])
    for rows in read([(IMAGE, "cat")], True), read(with_image({"label": "cat"})):
        assert rows.table["label"].to_pylist() == ["cat"] and rows.hint("label").role == "label"


@pytest.mark.parametrize(("key", "meant"), [("bbox", "box"), ("Keypoints", "landmarks")])
def test_another_name_for_what_ops_move_is_refused(read, key, meant):
    with pytest.raises(LoaderError, match=f"'{key}': no op would move.* '{meant}'.* 'raw_{key}'"):
        read(with_image({key: [1, 1, 2, 2]}))
    rows = read(with_image({meant: [1, 1, 2, 2], f"raw_{key}": [1, 1, 2, 2], key: 3}))
    assert (rows.hint(meant).role, rows.hint(f"raw_{key}").role) == (meant, "array")


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        ([{"a": [1]}, {"a": [1, 2]}], r"Sample 1: 'a' is int64 of shape \(2,\), .* \(1,\)"),
        ([{"a": 1}, {"a": 0.5}], "Sample 1: 'a' is float64 .* earlier samples it is int64"),
        ([{"a": None}, {"a": 1}], "Sample 1: 'a' .* a blank number is NaN"),
        ([{"label": None}, {"label": 1}, {"label": "x"}], "Sample 2: 'label' is text"),
        ([{"label": None}, {}], "Sample 1: 'label' is missing"),
        ([{"a": 1}, {"a": "1"}], "Sample 1: 'a' is text"),
        ([{"label": 1}, {}], "Sample 1: 'label' is missing"),
        ([{}, {"a": 1}], "Sample 1: 'a' .* earlier samples it is missing"),
        *(
            ([{"a": bad}], "Sample 0: 'a': it must be a str, a number")
            for bad in (b"x", {}, ["x"], 1j, [], 2**63, 2**64, Image.new("L", (2, 2)))
        ),
        ([{"a": [[1], []]}], "Sample 0: 'a'"),
        ([{"index": 1}], "Sample 0: 'index': .* another use"),
        ([{3: 1}], "Sample 0: 3: this key is no valid name"),
        ([{f"k{number}": 1 for number in range(256)}], "'k255': .* limit of 256"),
        ([{"mask": np.zeros((2, 4))}], "Sample 0: 'mask': .* whole numbers"),
        ([{"image": Image.new("HSV", (2, 2))}], "Convert it to RGB"),
        ([{"image": Image.new("RGB", (0, 2))}], "Sample 0: 'image': it has no pixels"),
        ([{"label": float("inf")}], "no whole number"),
        ([{"label": [0, 1]}], "one whole number or name"),
        ([{"split": "other"}], "train, val or test"),
        ([{"box": [1, 2, 3]}], "x1, y1, x2, y2"),
        ([{"landmarks": np.zeros((2, 3))}], "K x 2"),
        ([{"landmarks": np.zeros((2, 2)), "labelled": [1]}], "K flags"),
        ([{"boxes": [1, 2, 3, 4]}], "N x 4"),
        ([{"boxes": [[1, 2, 3, 4]], "box_labels": [1, 2]}], "N box_labels"),
        ([{"boxes": [[1, 2, 3, 4]], "keypoints": [[1, 2]]}], "N x K x 2"),
        ([{"boxes": [[1, 2, 3, 4]], "box_labels": [0.5]}], "no whole number"),
        ([{"box_labels": [1]}], "'box_labels': it needs 'boxes'"),
    ],
)
def test_a_bad_field_names_its_sample(read, samples, words):
    with pytest.raises(LoaderError, match=words):
        read(with_image(*samples))


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ({"boxes": [[0, 0, 1, 1]], "masks": np.ones((2, 2, 4))}, "N box_masks"),
        (np.ones((8, 8)), "may be pixels"),
        (Image.new("P", (8, 8)), "may be pixels"),
        ({"age": 3}, "has no 'boxes'"),
        ([{"id": 3}], "not as torchvision gives it"),
    ],
)
def test_a_target_that_would_be_lost_or_left_unmoved_is_refused(read, target, words):
    with pytest.raises(LoaderError, match=words):
        read([(IMAGE, target)])


def test_a_text_past_the_limit_is_refused_at_once(read):
    endless = itertools.repeat({"image": IMAGE, "a": "é" * limits.TEXT_BYTES})
    with pytest.raises(LoaderError, match="Sample 0: 'a': .* limit of 1048576"):
        read(endless)
