"""How the rows of one list fall into cells, with a header above them or without."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from loader_client.protocol.fields import IMAGE
from loader_server.sources.column_names import names_class, names_path
from loader_server.sources.rows import cells, notation
from loader_server.sources.rows.cells import BLANKS
from loader_server.sources.rows.listing import IMAGE_END, Listing, Row, bare, split_path
from loader_server.sources.rows.sheet import Sheet

# In the place of a delimiter: a path and numbers, between whatever marks.
PATH_FIRST, PATH_LAST = "path first", "path last"


@dataclass(frozen=True)
class Dialect:
    """Between blanks, the path and the last cell may hold blanks themselves.

    Attributes:
        lead: Between blanks, the number of cells before the path.
        most: Between blanks, the number of cells, of which the last takes the rest of the row.
        keeps_commas: Among numbers, a comma is a decimal mark.
        keeps_gaps: Among numbers, an empty cell is a missing number and not a second mark.
    """

    delimiter: str
    quote: str = '"'
    lead: int = 0
    most: int = 0
    keeps_commas: bool = False
    keeps_gaps: bool = False

    def names(self, row: str) -> list[str]:
        """A header's cells. It may have another delimiter than the rows."""
        is_own = self.delimiter in row and self.delimiter != BLANKS
        names = cells.split(row, self.delimiter if is_own else cells.delimiter_of(row), self.quote)
        return [" ".join(cells.unquoted(name).split()) for name in names]

    def cells(self, row: str) -> list[str]:
        if self.delimiter == BLANKS:
            return self._between_blanks(row.strip())
        if self.delimiter == PATH_FIRST:
            path, rest = split_path(row)
            return [path, *self._numbers(rest.lstrip(BLANKS), skip=1)]
        if self.delimiter == PATH_LAST:
            numbers, path = split_path_last(row)
            return [*self._numbers(numbers.rstrip(",; \t"), skip=0), path]
        return cells.split(row, self.delimiter, self.quote)

    def sheet(self, listing: Listing, line: int, names: list[str], rows: list[Row]) -> Sheet:
        """`line` is the header's, or 0."""
        delimiter = self.delimiter
        if delimiter in (PATH_FIRST, PATH_LAST):
            delimiter = cells.delimiter_of(listing.probe[0]).replace("\t", ";")
        split = (self.cells(row) for _, row in rows)
        return Sheet(listing.file, line, names, split, [line for line, _ in rows], delimiter)

    def _numbers(self, row: str, skip: int) -> list[str]:
        keeps_commas = self.keeps_commas or row.startswith(";")
        found = cells.of_numbers(row[skip:] if row[:1] in ",;|\t" else row, keeps_commas)
        return found if self.keeps_gaps else list(filter(None, found))

    def _between_blanks(self, row: str) -> list[str]:
        *before, rest = row.split(None, self.lead) or [""]
        if IMAGE_END.search(rest):
            path, rest = split_path(rest)
            before, rest = [*before, path], bare(rest)
        if not self.most:
            return [*map(cells.unquoted, before), *cells.split(rest, BLANKS, self.quote)]
        words = [*before, *rest.split(None, max(self.most - len(before) - 1, 0))]
        found = list(map(cells.unquoted, words))
        return [*found, ""] if len(found) == self.most - 1 else found


def split_path_last(row: str) -> tuple[str, str]:
    """The numbers that a row starts with, and the path behind them."""
    row = row.strip().rstrip(",; \t")
    marks = ";\t" if ";" in row or "\t" in row else ", "
    end = at = 0
    for word in row.translate(dict.fromkeys(map(ord, marks), "\0")).split("\0"):
        at += len(word) + 1
        if word and not notation.is_number(word.strip(' "')):
            break
        end = at
    return row[:end], cells.unquoted(row[end:])


def _lead(listing: Listing) -> int:
    """The fewest words that stand before the one with an image ending."""
    ends = ((row, IMAGE_END.search(row)) for row in listing.probe)
    words = [row[: end.end()].split() for row, end in ends if end]
    numbers = [next(at for at, w in enumerate(row) if not notation.is_number(w)) for row in words]
    return min(numbers, default=0) or min(map(len, words), default=1) - 1


def _delimiter(listing: Listing) -> str:
    """The mark beside the path: commas in the text behind `a.jpg ` separate nothing."""

    def beside_path(row: str) -> str:
        ending = IMAGE_END.search(row)
        follows = row[ending.end() :].lstrip("\"'") if ending else ""
        if not follows:
            return cells.delimiter_of(row)
        mark = follows.lstrip(BLANKS)[:1]
        return mark if mark in cells.MARKS else BLANKS

    return Counter(map(beside_path, listing.probe)).most_common(1)[0][0]


def dialect_under(header: str, listing: Listing) -> Dialect:
    """The rows' dialect, if this is their header."""
    delimiter, names = cells.delimiter_of(header), header.split()
    if delimiter == BLANKS or delimiter not in listing.probe[0]:
        delimiter = _delimiter(listing) if IMAGE_END.search(listing.probe[0]) else delimiter
    if delimiter != BLANKS:
        return Dialect(delimiter, listing.quote)
    is_named_later = not names_path(names[0]) and any(map(names_path, names))
    lead = _lead(listing) if is_named_later or not listing.path_leads else 0
    dialect = Dialect(BLANKS, listing.quote, lead)
    if cells.delimiter_of(bare(split_path(listing.probe[0])[1])) != BLANKS and not lead:
        return Dialect(PATH_FIRST, keeps_gaps=True) if is_numeric(listing) else dialect
    is_worded = len(names) > 2 and names_class(names[-1]) and not is_numeric(listing)
    return _open_ended(dialect, listing, len(names)) if is_worded else dialect


def is_numeric(listing: Listing) -> bool:
    """Whether most rows are a path and several numbers."""
    rows = [cells.filled(bare(split_path(row)[1])) for row in listing.probe]
    runs = [row for row in rows if all(notation.is_number(c) or notation.is_blank(c) for c in row)]
    return listing.path_leads and sum(len(row) > 1 for row in runs) > len(rows) / 2


def of_numbers(listing: Listing, delimiter: str, keeps_commas: bool) -> Dialect:
    """Empty cells count where all rows have as many cells: otherwise they only align."""
    dialect = Dialect(delimiter, keeps_commas=keeps_commas, keeps_gaps=True)
    is_grid = len({len(dialect.cells(row)) for row in listing.probe}) == 1
    return dataclasses.replace(dialect, keeps_gaps=is_grid)


def without_header(listing: Listing, roles: Mapping[int, str]) -> Dialect:
    """`roles` are those that flags give to the columns, by index."""
    if (delimiter := _delimiter(listing)) != BLANKS:
        return Dialect(delimiter, listing.quote)
    told = [at for at, role in roles.items() if role == IMAGE]
    lead = told[0] if told else 0 if listing.path_leads else _lead(listing)
    dialect, last = Dialect(BLANKS, listing.quote, lead), max(roles, default=0)
    is_worded = roles.get(last) in ("text", "tags", "label") and last > lead
    return _open_ended(dialect, listing, last + 1) if is_worded else dialect


def _open_ended(dialect: Dialect, listing: Listing, count: int) -> Dialect:
    """The last of these cells takes the rest of each row, unless numbers follow it in all."""
    rests = [dialect.cells(row)[count:] for row in listing.probe]
    has_more = all(rest and notation.is_number(rest[0]) for rest in rests)
    return dialect if has_more else dataclasses.replace(dialect, most=count)
