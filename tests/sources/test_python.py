"""Samples from Python as a source."""

import itertools
import tempfile

import numpy as np
import pytest
import torch
from loader_server.sources.python.samples import open_samples

from loader_client import LoaderError
from loader_client.protocol import limits
from loader_server.codecs import images
from tests.support.sources import noise

IMAGE = noise(4, 2)


@pytest.fixture
def read(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        yield lambda samples, **options: open_samples(samples, file, **options)


def with_image(*samples):
    return [{"image": IMAGE} | sample for sample in samples]


@pytest.mark.parametrize(
    ("value", "dtype", "shape"),
    [
        (2**53 + 1, "int64", ()),
        (np.uint8(3), "int64", ()),
        (torch.tensor(3, dtype=torch.int32), "int64", ()),
        (True, "bool", ()),
        (0.1, "float64", ()),
        (np.float16(0.5), "float16", ()),
        ([[1, 2]], "int64", (1, 2)),
        (np.ones((2, 3), ">u2"), "uint16", (2, 3)),
        (torch.ones(2, dtype=torch.bfloat16, requires_grad=True), "float32", (2,)),
    ],
)
def test_any_other_key_is_a_field(read, value, dtype, shape):
    opened = read(with_image({"own": value, "caption": "caf\udce9"}))
    field = opened.schema.get("own")
    assert (field.dtype, field.shape) == (dtype, shape) and not opened.table.notes
    wanted = value.tolist() if hasattr(value, "tolist") else value
    assert opened.table.columns["own"].tolist() == [wanted]
    assert opened.table.texts == {"caption": ["caf\\udce9"]}
    assert not opened.schema.get("caption").is_optional


def test_a_buffer_that_is_filled_again_keeps_each_samples_values(read):
    def samples(buffer):
        for buffer[0] in range(2):
            yield {"image": IMAGE, "own": buffer, "values": buffer}

    columns = read(samples(np.zeros(1, np.float32))).table.columns
    assert columns["own"].tolist() == columns["values"].tolist() == [[0], [1]]


def test_pixels_come_back_from_the_spool(read):
    mask, target = np.eye(2, 4, dtype=int) * 300, noise(8, 4)
    sample = {"mask": mask, "target_image": target, "label": "cat", "split": "val", "values": [1]}
    opened = read(with_image(sample), classes=["dog", "cat"], value_names=["age"])
    files = {key: opened.reader.read(each[0]) for key, each in opened.table.references.items()}
    assert np.array_equal(images.decode(files["target_image"]), target)
    assert np.array_equal(images.decode_mask(files["mask"]), mask)
    assert opened.schema.get("target_image").scale == 2
    assert opened.schema.get("values").names == ("age",)
    assert (opened.table.columns["label"].tolist(), opened.table.splits.tolist()) == ([1], [1])


def test_a_sample_that_lacks_a_batch_key_is_skipped(read):
    table = read(with_image({"label": 1, "n": 0}, {"n": 1}, {"label": 2, "n": 2})).table
    assert table.columns["n"].tolist() == [0, 2] and "sample 1 has 0 for label" in str(
        table.problems[0]
    )


@pytest.mark.parametrize(
    ("key", "meant"), [("lable", "label"), ("bbox", "box"), ("keypoints", "landmarks")]
)
def test_a_near_miss_of_a_batch_key_gets_a_note(read, key, meant):
    (note,) = read(with_image({key: [1, 2]})).table.notes
    assert f"'{key}'" in note and "no op moves" in note and f"'{meant}'" in note


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        ([{"a": [1]}, {"a": [1, 2]}], r"Sample 1: 'a' is int64 of shape \(2,\), .* \(1,\)"),
        ([{"a": 1}, {"a": 0.5}], "Sample 1: 'a' is one float64, and in sample 0 it is one int64"),
        ([{"a": 1}, {"a": "1"}], "Sample 1: 'a' is text"),
        ([{"a": 1}, {}], "Sample 1: it lacks 'a'"),
        ([{}, {"a": 1}], "Sample 1: it has 'a'"),
        *(
            ([{"a": bad}], "Sample 0: 'a' .* no text, number")
            for bad in (None, b"x", {}, ["x"], 1j, [[1], []])
        ),
        ([{"a": 2**63}], "'a' .* int64 cannot hold"),
        ([{"a": []}], "'a' is an empty array"),
        ([{"index": 1}], "Sample 0: 'index' is a key that batches have"),
        ([{3: 1}], "Sample 0: the key 3 is no name"),
        ([{f"k{at}": 1 for at in range(256)}], "Sample 0: 257 fields .* limit of 256, from k255"),
        ([{"mask": np.zeros((2, 4))}], "Sample 0: 'mask': .* whole numbers"),
        ([{"label": float("inf")}], "label must be one whole number"),
    ],
)
def test_a_bad_field_names_its_sample(read, samples, words):
    with pytest.raises(LoaderError, match=words):
        read(with_image(*samples))


def test_a_text_past_the_limit_is_refused_at_once(read):
    endless = itertools.repeat({"image": IMAGE, "a": "é" * limits.TEXT_BYTES})
    with pytest.raises(LoaderError, match="Sample 0: 'a' .* 2097152 bytes, .* limit of 1048576"):
        read(endless)
