"""JSON, and `jsonl`: an object for each sample, on a line of its own or in one list."""

import json
import re
from collections.abc import Iterator

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.columns.fill import read_columns
from loader_server.sources.request import Request
from loader_server.sources.roles.decide import decide
from loader_server.sources.rows import listing, text
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.table import Problem, Table, as_utf8, location

# A line's number, and the value that starts there.
Parsed = list[tuple[int, object]]
# JSON has no comments, but a file with one should hear so.
OPENING = re.compile(r"(?:(?://|#|```).*+\s++)*+(?:\{|\[\s*+[{\]])")
MOST_KEYS = 16 * limits.FIELDS


def read_json(file: str, assumed: Assumptions) -> tuple[Parsed, list[Problem]]:
    """The one value of a document, or that of each line, with the lines that are broken."""
    try:
        return _values(file, listing.read_text(file, assumed, _has_lines))
    except json.JSONDecodeError as error:
        raise LoaderError(f"{location(file, error.lineno)}: {_broken(error)}") from None
    except (RecursionError, ValueError):
        raise LoaderError(
            f"{printable(file)}: the JSON is too deep or its numbers too long."
        ) from None


def read_document(file: str) -> object:
    (_, value), *others = read_json(file, Assumptions())[0]
    if others:
        raise LoaderError(f"{location(file, others[0][0])}: put these values into one JSON list.")
    return value


def _broken(error: json.JSONDecodeError) -> str:
    return f"this is not whole JSON ({error.msg}, column {error.colno}). Correct it."


def _values(file: str, content: str) -> tuple[Parsed, list[Problem]]:
    if not _has_lines(content):
        return [(0, json.loads(content))], []
    values: Parsed = []
    problems = []
    for line, row in enumerate(text.lines_of(content, file), 1):
        try:
            values += [(line, json.loads(row.rstrip(", \t")))] if row.strip() else []
        except json.JSONDecodeError as error:
            problems.append(Problem(file, line, "broken JSON", _broken(error)))
    return values, problems


def _has_lines(content: str) -> bool:
    """Whether it is JSON Lines, whose first line is a whole object."""
    first, *others = content.strip().replace("\r", "\n").split("\n", 1)
    try:
        return bool(others) and isinstance(json.loads(first.rstrip(", \t")), dict)
    except json.JSONDecodeError:
        return False


def cell_of(value: object) -> str:
    """As a list would write it. A date, a decimal or the like is its text."""
    if value is None or isinstance(value, str):
        return as_utf8(value or "")
    if isinstance(value, list) and None in value:  # A missing point has as many missing numbers.
        gap = next(([None] * len(each) for each in value if isinstance(each, list)), None)
        value = [gap if each is None else each for each in value]
    is_json = isinstance(value, int | float | list | dict)
    return as_utf8(json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value))


def cells_of(record: dict[str, object], prefix: str = "") -> Iterator[tuple[str, str, bool]]:
    """Each name, its cell, and whether that was a string. An inner object's are `outer.inner`."""
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from cells_of(value, f"{prefix}{key}.")
        else:
            yield as_utf8(prefix + key), cell_of(value), isinstance(value, str)


def read(request: Request, values: Parsed) -> Table:
    file, rows, problems = request.file, [], []
    for line, each in _records(values):
        if isinstance(each, dict):
            rows.append((line, {name: cell for name, cell, _ in cells_of(each)}))
        else:
            message = "this is no JSON object. Correct it."
            problems.append(Problem(file, line, "broken JSON", message))
    sheet = _sheet(file, rows)
    decision = decide(sheet, request.overrides, request.root, None)
    table = read_columns(sheet, decision, "jsonl", request.overrides, request.assumed)
    table.problems += problems
    return table


def _records(values: Parsed) -> Parsed:
    """Those of a list, or else of the lines. A lone object is one only if it could name a file."""
    first = values[0][1]
    if isinstance(first, list):
        return [(0, each) for each in first]
    is_lone = isinstance(first, dict) and len(values) == 1 and str not in map(type, first.values())
    return [] if is_lone else values


def _sheet(file: str, rows: list[tuple[int, dict[str, str]]]) -> Sheet:
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    if not names or len(names) > MOST_KEYS or any(map(listing.IMAGE_END.search, names)):
        raise LoaderError(
            f"{printable(file)} is neither COCO's JSON nor JSON Lines, where each line is "
            'like {"file_name": "a.jpg", "label": 1}. Write it so, or read it in Python, for '
            "build_store."
        )
    cells = ([row.get(name, "") for name in names] for _, row in rows)
    return Sheet(file, rows[0][0], names, cells, [line for line, _ in rows], has_names=True)
