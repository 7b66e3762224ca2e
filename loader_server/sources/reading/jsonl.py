"""JSON Lines, or one JSON list, with an object for each sample."""

import json
from typing import Any

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading import foreign
from loader_server.sources.reading.document import UNUSUAL, Document
from loader_server.sources.reading.notation import PATH
from loader_server.sources.reading.records import table_of
from loader_server.sources.reading.rows import Request, Rows, rows_of


def claims(request: Request, source: Document) -> bool:
    return True


def read(request: Request, source: Document) -> Rows:
    where, values = printable(source.path), source.json
    if values is None:
        lines, values = zip(*((n, _parsed(text)) for n, text in source.lines()), strict=True)
    else:
        if request.format is None:
            foreign.refuse(source.path)
        # A lone object is a sample only if it could name a file.
        is_sample = isinstance(values, dict) and str in map(type, values.values())
        values = values if isinstance(values, list) else [values] if is_sample else []
        lines = (0,) * len(values)
    records = [value if isinstance(value, dict) else {} for value in values]
    table, hints = table_of(records, where)
    if not table.num_columns or any(map(PATH.search, table.column_names)):
        raise LoaderError(
            f"{where} is neither COCO's JSON nor JSON Lines, where each line is like "
            f'{{"file_name": "a.jpg", "label": 1}}. Write it so. {UNUSUAL}'
        )
    fault = "broken JSON", "this is no whole JSON object. Correct it."
    faults = {row: fault for row, value in enumerate(values) if not isinstance(value, dict)}
    return rows_of(source.path, "jsonl", table, lines, hints, faults)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line.rstrip(", \t"))
    except (ValueError, RecursionError):
        return None
