"""Any list with a sample in each row, whose cells stand between blanks or a delimiter."""

import array
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import Fault, location
from loader_server.sources.assumptions import unsettled
from loader_server.sources.column_names import is_known, names_path, tokens
from loader_server.sources.paths import clean_path
from loader_server.sources.reading import foreign
from loader_server.sources.reading.dialect import (
    BLANK,
    MARKS,
    Dialect,
    delimiter_of,
    dialect_of,
    rows_in,
)
from loader_server.sources.reading.document import UNUSUAL, Document
from loader_server.sources.reading.header import Line, filled_width, first_sample, header_of
from loader_server.sources.reading.notation import PATH, PATH_END, SUFFIX, decimal_marks, is_number
from loader_server.sources.reading.rows import Hint, Request, Rows, rows_of
from loader_server.storage.roots import Root
from loader_server.storage.watch import is_image

_PROBE = 200
_MOST_COLUMNS = 1 << 15
_CELLS_AT_ONCE = 1 << 16
# Such a row goes on behind a path.
_LABELLED = re.compile(rf"""{SUFFIX}["']?(?:[\t,;|]| +[^\s"'])""")


def claims(request: Request, source: Document) -> bool:
    return True


def read(request: Request, source: Document) -> Rows:
    lines = rows_in(source.text)
    del source.text
    foreign.refuse(source.path)
    above, dialect, samples = _survey(request, lines)
    # This row has the usual width, and a cell wherever any such row has one.
    usual = mode(map(len, samples))
    columns = zip(*(cells for cells in samples if len(cells) == usual), strict=True)
    sample = [next(filter(None, column), "") for column in columns]
    header = header_of(request, above, dialect, sample)
    names = header.names or [str(number + 1) for number in range(filled_width(sample))]
    if len(names) > _MOST_COLUMNS:
        count = f"{len(names):,} columns, past the limit of {_MOST_COLUMNS:,}"
        raise LoaderError(f"{printable(source.path)} has {count}. {UNUSUAL}")
    # A row may end early where only texts are missing, or where an editor has trimmed its tabs.
    numeric = [index + 1 for index, cell in enumerate(sample) if is_number(cell)]
    least = 0 if dialect.delimiter == "\t" and header.names else max(numeric, default=0)
    repeated = {text for line, text in above if line <= header.end}
    blocks = _blocks(request, lines, header.end, dialect, len(names), repeated)
    # A character takes up to four bytes.
    is_large = sum(map(len, lines)) >= 1 << 29
    bare = next((index + 1 for index, cell in enumerate(sample) if PATH.search(cell)), 1)
    table, numbers, faults = _table(blocks, names, least, bare, is_large)
    if not header.names and len(faults) > max(2, len(numbers) / 4):
        raise LoaderError(
            f"{location(source.path, numbers[min(faults)])}: this row and many more don't have "
            f"{len(names)} cells, as the others do. Write one class or box a row. {UNUSUAL}"
        )
    mark = _decimal_mark(request, samples, dialect.delimiter)
    hints = {
        name: Hint(is_written=True, decimal=mark, unit="".join(tokens(unit)[-1:]))
        for name, unit in zip(names, [*header.units, *[""] * len(names)], strict=False)
    }
    name = "celeba" if header.is_counted else "csv"
    remarks = [f"{location(source.path, line)} is taken for a title." for line in header.titles]
    return replace(rows_of(source.path, name, table, numbers, hints, faults), remarks=remarks)


def _survey(request: Request, lines: list[str]) -> tuple[list[Line], Dialect, list[list[str]]]:
    """Return the rows above the first path, the dialect, and the cells of rows from all over."""
    top = list(itertools.islice(_filled(request, lines, range(len(lines))), _PROBE))
    start = first_sample([text for _, text in top]) if top else 0
    if start >= len(top):
        raise LoaderError(f"{printable(request.path)} lists no samples. It needs one on each line.")
    first, step = top[start][0], len(lines) // _PROBE + 1
    above, where = top[:start] or _commented(lines, first), location(request.path, first)
    probe = [text for _, text in _filled(request, lines, range(first - 1, len(lines), step))]
    probe = _labelled(probe, itertools.islice(lines, first - 1, None))
    dialect = dialect_of(request, probe, above[-1][1] if above else "", where)
    return above, dialect, list(map(dialect.cells, probe))


def _labelled(probe: list[str], every: Iterable[str]) -> list[str]:
    """Leave out rows that end with their path. However many, they say nothing of the others."""
    found = list(filter(_LABELLED.search, probe))
    if len(found) == sum(1 for text in probe if PATH_END.search(text)):
        return probe
    if len(found) < 2:
        # Among so many paths, a stray `a.jpg (1).jpg` is a name and no pair.
        rows = (text for text in every if not is_image(text) and text[:1] != "#")
        found = list(itertools.islice(filter(_LABELLED.search, rows), _PROBE))
    return found if len(found) > 1 else probe


def _filled(
    request: Request, lines: Sequence[str], indices: range, dialect: Dialect | None = None
) -> Iterator[Line]:
    """Yield those of these lines that are neither empty nor a comment."""
    root = Root(request.root, request.watch)
    for index in indices:
        if (text := lines[index])[:1].isalnum():
            yield index + 1, text
        elif text.lstrip().startswith("#"):
            if _is_hashed_sample(request, (index + 1, text.strip()), root, dialect):
                yield index + 1, text
        elif text.strip().strip(f'{MARKS} "'):
            yield index + 1, text


def _is_hashed_sample(request: Request, line: Line, root: Root, dialect: Dialect | None) -> bool:
    number, text = line
    if "hash" in request.assumed or not text[1:2].strip():
        return request.assumed.get("hash") == "sample" and bool(text[1:2].strip())
    first, *others = map(clean_path, (dialect or Dialect(delimiter_of(text))).cells(text))
    if dialect and not PATH.search(first) and any(PATH.search(x) and root.knows(x) for x in others):
        raise unsettled(f"{location(request.path, number)}: this may be a comment", "hash")
    return root.knows(first)


def _commented(lines: Sequence[str], first: int) -> list[Line]:
    """Return the comment above the first sample if it names the columns, as numpy's does."""
    text = lines[first - 2].strip().lstrip("# ") if first > 1 else ""
    delimiter = delimiter_of(text)
    names = Dialect(delimiter).cells(text)
    are_names = any(map(names_path, names)) and (delimiter != BLANK or all(map(is_known, names)))
    return [(first - 1, text)] if are_names and not PATH_END.search(text) else []


def _blocks(
    request: Request, lines: list[str], start: int, dialect: Dialect, width: int, skipped: set[str]
) -> Iterator[tuple[ArrayLike, pa.ListArray]]:
    """Yield the lines and the cells of many rows at a time."""
    step = _CELLS_AT_ONCE // width + 1
    for first in range(start, len(lines), step):
        texts = lines[first : first + step]
        cells = dialect.plain_cells(texts, width) if skipped.isdisjoint(texts) else None
        if cells is not None:
            yield np.arange(len(texts)) + first + 1, cells
        else:
            filled = _filled(request, lines, range(first, first + len(texts)), dialect)
            rows = {line: dialect.cells(text) for line, text in filled if text not in skipped}
            yield list(rows), pa.array(rows.values(), pa.list_(pa.string()))


def _table(
    blocks: Iterable[tuple[ArrayLike, pa.ListArray]],
    names: Sequence[str],
    least: int,
    bare: int,
    is_large: bool,
) -> tuple[pa.Table, np.ndarray, dict[int, Fault]]:
    """Return the columns, each row's line, and the faults of rows with too few or many cells.

    A row of `bare` cells ends with its path, so the rest of it is null. In any other short row,
    nothing tells which cell is missing.
    """
    numbers, faults, unlabelled, width = array.array("q"), {}, [], len(names)
    # Growing buffers hold each cell once. Joining a column's pieces would take twice the memory.
    code, kind = ("q", pa.LargeStringArray) if is_large else ("i", pa.StringArray)
    buffers = {name: (array.array(code, [0]), bytearray()) for name in names}
    for lines, cells in blocks:
        flat = pa.concat_arrays([pc.utf8_trim_whitespace(cells.values), pa.array([""])])
        starts, counts = np.array(cells.offsets[:-1]), np.diff(cells.offsets)
        for row in np.flatnonzero((counts < least) | (counts > width)).tolist():
            if counts[row] == bare:
                unlabelled.append(len(numbers) + row)
            elif counts[row] < least or filled_width(cells[row].as_py()) > width:
                message = f"it has {counts[row]} cells, and the other rows {width}. Correct it."
                faults[len(numbers) + row] = "wrong number of fields", message
        for place, (ends, text) in enumerate(buffers.values()):
            column = flat.take(np.where(place < counts, starts + place, len(flat) - 1))
            offsets = np.frombuffer(column.buffers()[1], np.int32, len(column) + 1)
            ends.frombytes(np.add(offsets[1:], len(text), dtype=code).tobytes())
            text += column.buffers()[2][: offsets[-1]]
        numbers.frombytes(np.array(lines, np.int64).tobytes())
    columns = {
        name: kind.from_buffers(len(numbers), *map(pa.py_buffer, parts))
        for name, parts in buffers.items()
    }
    if unlabelled:
        is_null = np.isin(np.arange(len(numbers)), unlabelled)
        columns |= {name: pc.if_else(is_null, None, columns[name]) for name in names[bare:]}
    return pa.table(columns), np.array(numbers), faults


def _decimal_mark(request: Request, samples: list[list[str]], delimiter: str) -> str:
    """Return the decimal mark that all clear cells agree on, if there is one."""
    found = {x: decimal_marks(x) for row in samples for x in row if "." in x or "," in x}
    sure = {marks[0] for marks in found.values() if len(marks) == 1}
    unclear = [cell for cell, marks in found.items() if len(marks) == 2]
    # Where semicolons part the cells, even a point may stand before thousands.
    if delimiter == ";" and unclear and not sure and "decimal" not in request.assumed:
        doubt = f"the mark in {printable(unclear[0])} could be a decimal one or separate thousands"
        raise unsettled(f"{printable(request.path)}: {doubt}", "decimal")
    # Between commas, a cell such as "1,2" says nothing of the other columns.
    return sure.pop() if sure == {"point"} or sure == {"comma"} and delimiter != "," else ""
