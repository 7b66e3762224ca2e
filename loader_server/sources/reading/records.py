"""Read JSON objects into typed Arrow columns, as JSON Lines or as one list of them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import as_utf8
from loader_server.sources.notation import PATH
from loader_server.sources.reading import foreign
from loader_server.sources.reading.rows import UNUSUAL, Hint, Request, Rows, parse_line, rows_of
from loader_server.storage.texts import lines_of

MOST_KEYS = 16 * limits.FIELDS
_DEEPEST = 8


def read(request: Request) -> Rows:
    where, values, lines = printable(request.path), request.json, None
    if values is None:
        parsed = ((line, parse_line(text)) for line, text in lines_of(request.text()))
        lines, values = zip(*parsed, strict=True)
    else:
        if request.format is None:
            foreign.refuse(request.path)
        # A lone object is a sample only if it could name a file.
        is_sample = isinstance(values, dict) and str in map(type, values.values())
        values = values if isinstance(values, list) else [values] if is_sample else []
    columns, hints = columns_from([x if isinstance(x, dict) else {} for x in values], where)
    if not columns or any(map(PATH.search, columns)):
        raise LoaderError(
            f"{where} is neither COCO's JSON nor JSON Lines, where each line is like "
            f'{{"file_name": "a.jpg", "label": 1}}. Write it so. {UNUSUAL}'
        )
    rows = rows_of(request.path, "jsonl", columns, lines)
    fault = "broken JSON", "this is no whole JSON object. Correct it."
    rows.faults = {row: fault for row, value in enumerate(values) if not isinstance(value, dict)}
    rows.hints = hints
    return rows


def columns_from(
    records: Sequence[Mapping[str, Any]], where: str
) -> tuple[dict[str, pa.Array], dict[str, Hint]]:
    """Return a column for each key, with a nested object's keys as `outer.inner`, and their hints.

    A key whose values fit no one type becomes written text. `where` is for a refusal.
    """
    columns, hints = dict[str, pa.Array](), {}
    for name, values in _values_by_key(records, ""):
        if name in columns or len(columns) == MOST_KEYS:
            raise LoaderError(
                f"{where}: the key {printable(name, 60)} is there twice, or is past the limit of "
                f"{MOST_KEYS:,} keys. Give all samples the same keys. {UNUSUAL}"
            )
        columns[name] = _typed(values)
        if columns[name] is None:
            hints[name] = Hint(is_written=True)
            try:
                columns[name] = pa.array(map(_written, values), pa.large_string())
            except RecursionError:
                raise LoaderError(f"{where}: {printable(name)} is too deep. {UNUSUAL}") from None
    return columns, hints


def _values_by_key(records: Sequence[Mapping[str, Any]], prefix: str) -> Iterator[tuple[str, Any]]:
    for key in dict.fromkeys(key for record in records for key in record):
        name, values = as_utf8(f"{prefix}{key}"), [record.get(key) for record in records]
        if dict in map(type, values) and name.count(".") < _DEEPEST:
            inner = [value if isinstance(value, dict) else {} for value in values]
            yield from _values_by_key(inner, f"{name}.")
            values = [None if isinstance(value, dict) else value for value in values]
            if values.count(None) == len(values):
                continue
        yield name, values


def _typed(values: list[Any]) -> pa.Array | None:
    kinds = set(map(type, values)) - {type(None)}
    try:
        if kinds == {str}:
            return pa.array([value and as_utf8(value) for value in values], pa.large_string())
        # Arrow would take true for 1 beside a fraction, and a string for a list of its letters.
        column = pa.array(values) if len(kinds) < 2 or kinds == {int, float} else None
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
        return None
    return None if column is None or _nests_past(column.type, _DEEPEST) else column


def _nests_past(kind: pa.DataType, depth: int) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return depth < 0 or any(_nests_past(part, depth - 1) for part in inner)


def _written(value: object) -> str:
    if value is None or isinstance(value, str):
        return as_utf8(value or "")
    return as_utf8(json.dumps(value, ensure_ascii=False, default=str))
