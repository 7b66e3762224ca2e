"""A text list, taken apart: what stands above the samples, and the path in each row."""

import csv
import re
from dataclasses import dataclass

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import text
from loader_server.sources.watch import IMAGE_SUFFIXES

_SUFFIX = "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES)
IMAGE_END = re.compile(rf"""\.(?i:{_SUFFIX})(?=["']?(?:[\s,;|]|$))""")
ARRAY_END = re.compile(r"""\.(?i:npy)(?=["']?(?:[\s,;|]|$))""")
_QUOTED = re.compile(r""""((?:[^"]|"")*)"(?=[\s,;|]|$)|'([^']*)'(?=[\s,;|]|$)""")
_BREAK = re.compile(r"[\t,;]")
_PROBE = 200

Row = tuple[int, str]

# The default would refuse a long text in quotes.
csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))


@dataclass(frozen=True)
class Listing:
    file: str
    lines: list[str]
    preamble: list[Row]
    rows: list[Row]

    def probe(self) -> list[Row]:
        """Rows from all over the list, to tell its format by."""
        return self.rows[:: len(self.rows) // _PROBE + 1]


def read_listing(file: str, notes: list[str]) -> Listing:
    try:
        lines = text.read_lines(file, notes)
    except text.LongLine as error:
        raise _long_text(error) or error from None
    rows = text.content(lines)
    if not rows:
        raise LoaderError(f"{printable(file)} lists no samples. It needs one on each line.")
    start = _first_sample(rows)
    return Listing(file, lines, rows[:start], rows[start:])


def _long_text(error: text.LongLine) -> LoaderError | None:
    """If one cell makes most of the line, an error that names its column."""
    first = next((row for _, row in text.content(error.above)), error.start[:_PROBE])
    delimiter = delimiter_of(first)
    sizes = [len(cell.encode()) for cell in split_fields(error.start, delimiter)]
    if len(sizes) < 2 or max(sizes) < limits.LINE_BYTES / 2:
        return None
    at, names = sizes.index(max(sizes)), split_fields(first, delimiter)
    is_named = at < len(names) and not IMAGE_END.search(first)
    return LoaderError(
        f"{error.where}: the text in column {printable(names[at], 60) if is_named else at + 1} "
        "takes the line past the limit of 1 MiB. Shorten it, or close its quotes."
    )


def _first_sample(rows: list[Row]) -> int:
    for at, (_, row) in enumerate(rows[:_PROBE]):
        first = (split_fields(row, delimiter_of(row)) or [""])[0]
        if IMAGE_END.search(row) or "/" in first or "\\" in first:
            return at
        if len(cells := text.cells(row)) > 2 and all(map(text.is_number, cells[1:])):
            is_numbered_header = cells[-2:] == [str(len(cells) - 2), str(len(cells) - 1)]
            if not is_numbered_header:
                return at
    # No name has a known ending, so only a row without any number can stand above the samples.
    numeric = (any(map(text.is_number, text.cells(row)[1:])) for _, row in rows[:3])
    return next((at for at, has_number in enumerate(numeric) if has_number), 0)


def split_path(row: str, last: bool = False) -> tuple[str, str]:
    """A row's leading path and the rest. The path ends at its first image ending, or its `last`."""
    if row[0] in "\"'" and (quoted := _QUOTED.match(row)):
        path, rest = (quoted[1] or quoted[2] or "").replace('""', '"'), row[quoted.end() :]
        ending = IMAGE_END.search(path)
        if ending and ending.end() < len(path) and not rest.strip(",; \t"):
            return split_path(path, last)
    elif ending := IMAGE_END.search(row):
        while last and (later := IMAGE_END.search(row, ending.end())):
            ending = later
        path, rest = row[: ending.end()], row[ending.end() :]
    elif gap := _BREAK.search(row):
        path, rest = row[: gap.start()], row[gap.start() :]
    else:
        words = row.split()
        count = len(words)
        while count > 1 and text.is_number(words[count - 1]):
            count -= 1
        path = row.rsplit(None, len(words) - count)[0]
        rest = row[len(path) :]
    if "#" in rest:
        rest = re.split(r"\s#", rest)[0]
    return clean_path(path), rest.strip().strip(",;| \t")


def clean_path(path: str) -> str:
    return path.strip().replace("\\", "/")


def unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
        return cell[1:-1].replace('""', '"').strip()
    return cell


def delimiter_of(row: str) -> str:
    """A tab, semicolon, comma or bar; or a space, which stands for any run of blanks."""
    bare = re.sub(r'"[^"]*"', "", row)
    return next((mark for mark in "\t;,|" if mark in bare), " ")


def split_fields(row: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return [unquoted(cell) for cell in re.findall(r'"[^"]*"|\S+', row)]
    if '"' not in row and "'" not in row:
        return [cell.strip() for cell in row.split(delimiter)]
    return [unquoted(cell) for cell in csv_fields(row, delimiter)]


def csv_fields(row: str, delimiter: str) -> list[str]:
    """The cells by the rules of CSV alone, so that a text keeps the quotes that belong to it."""
    try:
        return next(csv.reader([row], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [row]
