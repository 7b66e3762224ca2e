"""JSON objects as Arrow columns."""

import pyarrow as pa
import pytest

from loader_client.protocol.errors import LoaderError
from loader_server.sources.reading.records import MOST_KEYS, columns_from


def table_of(records, where="a.json"):
    columns, hints = columns_from(records, where)
    return pa.table(columns), hints


def test_values_keep_their_types_and_nested_keys_get_a_dot():
    records = [{"a": "007", "b": {"c": 1, "d": [{"e": 2}]}}, {"a": "\ud800", "b": None, "f": True}]
    table, hints = table_of(records)
    expected = {"a": ["007", "\\ud800"], "b.c": [1, None], "b.d": [[{"e": 2}], None]}
    assert table.to_pydict() == {**expected, "f": [None, True]} and not hints


@pytest.mark.parametrize(
    ("values", "written"),
    [
        ([1, "a", None], ["1", "a", ""]),
        ([2**64, 1], [str(2**64), "1"]),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        ([["a"], "bc"], ['["a"]', "bc"]),
        ([0.5, True], ["0.5", "true"]),
    ],
)
def test_values_of_no_one_type_become_written_text(values, written):
    table, hints = table_of([{"a": value} for value in values])
    assert table["a"].to_pylist() == written and hints["a"].is_written


@pytest.mark.parametrize(
    "records", [[{f"k{x}": 1 for x in range(MOST_KEYS + 1)}], [{"a.b": 1, "a": {"b": 2}}]]
)
def test_too_many_keys_or_a_repeated_one_are_refused(records):
    with pytest.raises(LoaderError, match="a.json: the key"):
        table_of(records, "a.json")
