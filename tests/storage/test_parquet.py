"""Damaged Parquet is an error, and what expands without bound is refused quickly."""

import itertools
import sys
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from loader_client import LoaderError
from loader_client.protocol import arrow_sizes
from loader_server.storage import objects, parquet
from tests.support import capped, data, packed, servers
from tests.support.sources import spec_of

IMAGE, LONG = packed.encoded(np.zeros((4, 4, 3), np.uint8), "PNG"), "x" * 900_000


def repeated(value, count):
    return pyarrow.DictionaryArray.from_arrays(np.zeros(count, np.int32), [value])


def one_list(items):
    return pyarrow.ListArray.from_arrays([0, len(items), len(items)], items)


def write(file, column, name="caption", **options):
    table = pyarrow.table({"image": repeated(IMAGE, len(column))} | {name: column})
    usual = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    pyarrow.parquet.write_table(table, file, **usual | options)
    return file


def batches(file):
    with (
        objects.Blocks(str(file), objects.look(str(file))) as blocks,
        parquet.opened(blocks) as opened,
    ):
        yield from opened[0]


@pytest.mark.parametrize("command", ["build", "check", "preview --out=a.png"])
def test_a_page_that_fails_its_checksum_is_an_error(tmp_path, monkeypatch, command):
    labels = np.array([0, 1, 2, 0, 1, 2], "<i8")
    plain = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    file = write(tmp_path / "a.parquet", labels, "label", **plain)
    data.build(file).close()
    file.write_bytes(file.read_bytes().replace(labels.tobytes(), labels[::-1].tobytes()))
    monkeypatch.chdir(tmp_path)
    ended = servers.call(*command.split(), "--list", file)
    assert ended.returncode == 2 and "a.parquet is cut short or damaged" in ended.stderr


def test_a_damaged_footer_is_an_error_and_no_abort(tmp_path):
    file = write(tmp_path / "a.parquet", pyarrow.array([["a", "b"]] * 3), write_statistics=True)
    # The schema's last column, which was optional, is now required.
    optional, required = b"%\x02\x18\x07element", b"%\x00\x18\x07element"
    file.write_bytes(file.read_bytes().replace(optional, required))
    status, said = capped.build(file)
    assert status == 2 and "a.parquet is cut short or damaged" in said, said


BOMBS = {
    "text": lambda file: write(file, repeated(LONG, 100_000)),
    "categories": lambda file: write(file, repeated(LONG, 100_000), store_schema=True),
    "long text": lambda file: write(file, repeated(LONG * 30, 1000)),
    "images": lambda file: write(file, repeated(IMAGE + bytes(5 << 20), 10_000), "image"),
    "numbers": lambda file: write(file, one_list(np.zeros(40_000_000, np.int8))),
    "list of texts": lambda file: write(file, one_list(repeated(LONG, 100_000))),
    "pages": lambda file: write(file, pyarrow.chunked_array([[LONG]] * 400), use_dictionary=False),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_tiny_file_that_expands_too_far_is_refused_quickly(tmp_path, kind):
    BOMBS[kind](file := tmp_path / "a.parquet")
    status, said = capped.build(file)
    assert status == 2 and "a.parquet" in said and "plus 200 times its size" in said, said


def test_a_long_list_skips_its_sample_without_being_spelled_out(tmp_path):
    dates = pyarrow.nulls(5_000_000, pyarrow.date32())
    file = write(
        tmp_path / "a.parquet", pyarrow.ListArray.from_arrays([0, 1, 2, len(dates)], dates)
    )
    tracemalloc.start()
    with data.build(spec_of(file, "--column", "caption=text")) as store:
        causes = [problem.cause for problem in store.problems()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20 and causes == ["too large"]


def test_long_rows_behind_short_ones_are_refused_as_they_come(tmp_path):
    indices = np.repeat([0, 1], [200, 10_000])
    column = pyarrow.DictionaryArray.from_arrays(indices, ["a", LONG])
    file, seen = write(tmp_path / "a.parquet", column, row_group_size=200), []
    with pytest.raises(LoaderError, match="past the limit"):
        seen += map(len, batches(file))
    assert sum(seen) == 200


def test_a_file_that_proves_within_the_limit_is_read_on_as_before(tmp_path):
    indices = np.repeat([0, 1, 0], [1000, 64, 999_000])
    column = pyarrow.DictionaryArray.from_arrays(indices, ["a", "x" * 20_000])
    file = write(tmp_path / "a.parquet", column)
    assert [len(x) for x in itertools.islice(batches(file), 30)] == [64] * 30


def test_long_shared_prefixes_are_read_few_rows_at_a_time(tmp_path):
    shared = {"use_dictionary": False, "column_encoding": {"caption": "DELTA_BYTE_ARRAY"}}
    column = pyarrow.array([LONG * 5] * 12)
    file = write(tmp_path / "a.parquet", column, data_page_size=1 << 30, **shared)
    assert len(next(batches(file))) < 12


@pytest.mark.parametrize("kind", ["classes", "names", "lists"])
def test_large_good_columns_are_read_many_rows_at_a_time(tmp_path, kind):
    numbers = np.arange(500_000)
    column = pyarrow.array(packed.CLASSES).take(numbers % 5)
    if kind != "classes":
        column = pyarrow.array(numbers).cast("string")
    if kind == "lists":
        column = pyarrow.ListArray.from_arrays(numbers[::5], column)
    assert len(next(batches(write(tmp_path / "a.parquet", column)))) > 32


DATASETS = """
import datasets, sys
from loader_client import LoaderError, ZmqDataset
one = datasets.Dataset.from_dict({"caption": ["a"] * 999 + ["x" * 9_000_000]})
for rows in (one.select([999] * 1000), datasets.concatenate_datasets([one] * 1000)):
    try:
        ZmqDataset(rows)
    except LoaderError as error:
        print(error)
"""


def test_a_dataset_that_repeats_a_long_row_is_refused_quickly():
    _, said = capped.run(sys.executable, "-c", DATASETS, memory=2 << 30)
    assert said.count("The Dataset expands from 8.6 MiB") == 2, said


@pytest.mark.parametrize(
    ("values", "kind", "extra"),
    [
        (["abc", None, "a" * 20], pyarrow.large_string(), [3, 0, 20]),
        (["abc", None, "a" * 20], pyarrow.string_view(), [3, 0, 20]),
        (["abc", "a", "abc"], pyarrow.dictionary(pyarrow.int8(), pyarrow.string()), [3, 1, 3]),
        ([[None] * 4, None, []], pyarrow.list_(pyarrow.null()), [32, 0, 0]),
        ([[["ab"], []], None], pyarrow.list_(pyarrow.list_(pyarrow.string())), [26, 0]),
        ([["a", "bc"], None], pyarrow.list_(pyarrow.string(), 2), [19, 0]),
        ([[("ab", 1)], None], pyarrow.map_(pyarrow.string(), pyarrow.int8()), [26, 0]),
        ([{"a": b"xyz"}, None], pyarrow.struct({"a": pyarrow.binary()}), [11, 8]),
    ],
)
def test_each_type_s_values_are_measured_in_a_slice(values, kind, extra):
    array = pyarrow.array(values * 2, kind).slice(len(values))
    assert (arrow_sizes.of_values(array) - arrow_sizes.VALUE_BYTES).tolist() == extra
