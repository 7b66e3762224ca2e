"""How a row falls into cells. Quotes are left to the `csv` module."""

import contextlib
import csv
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from loader_client.protocol import limits

if TYPE_CHECKING:
    from _csv import Reader

# The default would refuse a long text in quotes.
csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))

BLANKS = " "
MARKS = ("\t", ";", ",", "|")
_DECIMAL_COMMA = re.compile(r"[-+\u2212]?[\d.]*\d(,\d+)?([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_BETWEEN_NUMBERS = re.compile(r"[\s,;|]+")


def delimiter_of(row: str) -> str:
    """A tab, semicolon, comma or bar outside of quotes, or else `BLANKS`."""
    outside = "".join(row.strip().split('"')[::2])
    return next((mark for mark in MARKS if mark in outside), BLANKS)


def _reader(lines: Iterable[str], delimiter: str, quote: str, strict: bool) -> "Reader":
    return csv.reader(
        lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict
    )


def split(row: str, delimiter: str, quote: str = '"') -> list[str]:
    """The cells, without the blanks around them."""
    if quote not in row:
        return row.split() if delimiter == BLANKS else [c.strip() for c in row.split(delimiter)]
    row = row.strip().replace("\t", BLANKS) if delimiter == BLANKS else row
    try:
        # Most programs write tabs without any quoting, so quotes that break CSV's rules are text.
        cells: list[str] = next(_reader([row], delimiter, quote, strict=delimiter == "\t"))
    except csv.Error:
        cells = row.split(delimiter)
    return [cell.strip() for cell in cells]


def unquoted(cell: str) -> str:
    """A text that is one cell in quotes, without them."""
    cell = cell.strip()
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'"
    parts = split(cell, "\t", cell[0]) if is_quoted else ()
    return parts[0] if len(parts) == 1 else cell


def record_at(lines: list[str], at: int) -> tuple[list[str], int]:
    """If CSV's strict rules take this line on to further ones: its cells, and how many lines."""
    for delimiter in (*MARKS, BLANKS) if delimiter_of(lines[at]) == BLANKS else MARKS:
        following = (lines[row] + "\n" for row in range(at, len(lines)))
        reader = _reader(following, delimiter, '"', strict=True)
        with contextlib.suppress(csv.Error):
            cells = next(reader)
            if reader.line_num > 1:
                return cells, reader.line_num
    return [], 1


def of_numbers(row: str, keeps_commas: bool = False) -> list[str]:
    """A run of numbers between any marks. An empty cell stays, and so does a decimal comma."""
    row = row.partition("#")[0].strip(BLANKS)
    delimiter = delimiter_of(row)
    if keeps_commas and delimiter == "," and not row.endswith(","):
        delimiter = BLANKS
    cells = split(row, delimiter, "'" if row.startswith("'") else '"')
    if delimiter == BLANKS and "," not in row and '"' not in row:
        return cells
    return _taken_apart(cells, keeps_commas or not commas_are_unclear(row) and len(cells) > 1)


def _taken_apart(cells: list[str], has_decimal_commas: bool) -> list[str]:
    """Each cell's numbers. Beside one without a comma, `1,250` is one number too."""
    has_lone_numbers = any(cell and "," not in cell for cell in cells)
    parts = []
    for cell in cells:
        is_decimal = has_decimal_commas and _DECIMAL_COMMA.fullmatch(cell)
        if not cell or is_decimal or has_lone_numbers and _THOUSANDS.fullmatch(cell):
            parts.append(cell)
        else:
            parts += filter(None, _BETWEEN_NUMBERS.split(cell))
    return parts


def filled(row: str) -> list[str]:
    """`of_numbers`, without the empty cells."""
    return list(filter(None, of_numbers(row)))


def commas_are_unclear(row: str) -> bool:
    """`12,5 30,2` is two numbers with decimal commas, or two points."""
    parts = row.split()
    return (
        "," in row
        and len(parts) > 1
        and ("\t" not in row or all("," in part for part in parts))
        and all(_DECIMAL_COMMA.fullmatch(part) for part in parts)
    )


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty ones at the end."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]
