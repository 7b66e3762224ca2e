"""Which of the rows above the samples name the columns, and which are titles or units."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from loader_server.sources.column_names import is_known, names_path, says_only, words
from loader_server.sources.roles.vocabulary import FILE_WORDS
from loader_server.sources.rows import cells, notation
from loader_server.sources.rows.dialects import Dialect, dialect_under
from loader_server.sources.rows.listing import IMAGE_END, Listing, Row, bare


@dataclass(frozen=True)
class Header:
    """A list's columns.

    Attributes:
        is_counted: A line with the count of the samples stands above it.
        samples: Rows below it that looked like none, and are no units either.
    """

    line: int
    names: list[str]
    dialect: Dialect
    is_counted: bool = False
    samples: list[Row] = field(default_factory=list)
    units: list[str] = field(default_factory=list)

    @property
    def is_sure(self) -> bool:
        """Otherwise it could be a title."""
        if self.is_counted or any(map(is_known, self.names)):
            return True
        starts_with_id = not self.names[0] or words(self.names[0])[-1:] == ("id",)
        names_files = any(says_only(name.rstrip(string.digits), *FILE_WORDS) for name in self.names)
        return self.dialect.delimiter != cells.BLANKS and (starts_with_id or names_files)


def find_header(listing: Listing, is_expected: Callable[[str], bool]) -> Header | None:
    """The row with the most names that we know, or that a flag expects."""
    is_counted = any(bare(row).isdigit() for _, row in listing.preamble)

    rows = dict([*listing.preamble, *_commented(listing)])

    def rank(header: Header) -> tuple[int, ...]:
        known = sum(is_known(name) or is_expected(name) for name in header.names)
        # Among equals, a row with gaps holds units or groups, and one with blanks is a title.
        is_title = cells.delimiter_of(bare(rows[header.line])) == cells.BLANKS
        place = header.line if is_title else -header.line
        return known, not is_title, sum(map(bool, header.names)), place

    found = [_as_header(listing, row, is_counted, is_expected) for row in rows.items()]
    header = max(filter(None, found), key=rank, default=None)
    if header is None:
        return None
    above = [row for line, row in listing.preamble if line < header.line]
    below = [row for row in listing.preamble if row[0] > header.line]
    names = _stacked([*map(header.dialect.names, above)], header.names)
    samples = [row for row in below if not _is_units(header.dialect, row[1], listing)]
    units = next((header.dialect.names(row[1]) for row in below if row not in samples), [])
    return Header(header.line, names, header.dialect, is_counted, samples, units)


def only_counts(row: str) -> bool:
    """The samples, as CelebA's first line does, or the columns, as pandas' header does."""
    return bare(row).isdigit() or notation.counts_up(cells.filled(row))


def seems_title(row: str, listing: Listing) -> bool:
    parts = cells.filled(row) or [""]
    is_wordy = cells.delimiter_of(bare(row)) == cells.BLANKS
    is_file = re.search(r"\w\.[a-zA-Z]\w+$", parts[0]) or listing.root.knows(parts[0])
    return is_wordy and not is_file and sum(map(is_known, parts)) < len(parts) / 2


def _commented(listing: Listing) -> list[Row]:
    """numpy's savetxt writes the header as a comment, and some call their first column `#`."""
    for line, comment in listing.comments:
        if line == listing.rows[0][0] - 1 and not IMAGE_END.search(comment):
            row = comment.strip().lstrip("# ")
            first, *others = cells.split(row, cells.delimiter_of(row)) or [""]
            is_list = cells.delimiter_of(row) != cells.BLANKS
            if is_list and any(map(names_path, [first, *others])):
                return [(line, row)]
            if names_path(first) and all(map(is_known, others)):
                return [(line, row)]
    return []


def _as_header(
    listing: Listing, row: Row, is_counted: bool, is_expected: Callable[[str], bool]
) -> Header | None:
    dialect = dialect_under(row[1], listing)
    names = cells.trimmed(dialect.names(row[1]))
    if not _may_be_names(names):
        return None
    rows = [dialect.cells(row) for row in listing.probe]
    widths = {len(cells.trimmed(each)) for each in rows}
    if _lacks_first(names, widths, is_counted):
        return Header(row[0], ["", *names], dialect)
    if dialect.delimiter == cells.BLANKS:
        fits = len(names) in widths and (is_counted or _are_plausible(names))
    else:
        fits = len(names) in widths or dialect.delimiter in row[1] and _end_early(rows, names)
    is_header = len(names) > 1 and (fits or any(map(is_expected, names)))
    return Header(row[0], names, dialect) if is_header else None


def _lacks_first(names: list[str], widths: set[int], is_counted: bool) -> bool:
    """R and CelebA leave the first column without a name."""
    return len(names) + 1 in widths and len(names) not in widths and (len(names) > 2 or is_counted)


def _are_plausible(names: list[str]) -> bool:
    """Between blanks, a title may have as many words as the rows have cells."""
    return names_path(names[0]) or any(map(is_known, names[1:]))


def _may_be_names(names: list[str]) -> bool:
    numbers = list(filter(notation.is_number, names))
    is_numbered = len(numbers) == len(names) - 1 and notation.counts_up(numbers)
    return bool(names) and (not numbers or not is_numbered and any(map(is_known, names)))


def _end_early(rows: list[list[str]], names: list[str]) -> bool:
    """Whether the rows could have these names, with their last columns empty."""
    is_plausible = any(map(is_known, names)) or len(rows[0]) == len(names)
    filled = max(len(cells.trimmed(row)) for row in rows)
    return is_plausible and max(map(len, rows)) > 1 and filled < len(names)


def _stacked(above: list[list[str]], names: list[str]) -> list[str]:
    """Names that repeat or are missing take the rows above them along: `nose` and `x`."""
    for upper in reversed(above):
        repeated = {name for name, count in Counter(names).items() if name and count > 1}
        upper = (upper + [""] * len(names))[: len(names)]
        if sum(map(bool, upper)) < 2:
            continue
        # A merged cell is saved in the first of its columns.
        spread = list(itertools.accumulate(upper, _own_or_left))
        groups = {group for group, name in zip(spread, names, strict=True) if name in repeated}
        tells_apart = len(groups - {""}) > 1
        names = [
            f"{group}_{name}" if tells_apart and group and name in repeated else name or own
            for own, group, name in zip(upper, spread, names, strict=True)
        ]
    return names


def _own_or_left(left: str, own: str) -> str:
    return own or left


def _is_units(dialect: Dialect, row: str, listing: Listing) -> bool:
    """Whether the row has no number, and words where the samples have numbers."""
    own, first = dialect.names(row), dialect.cells(listing.probe[0])
    return not any(map(notation.is_number, own)) and any(
        notation.is_number(below) and not notation.is_blank(cell)
        for cell, below in zip(own, first, strict=False)
    )
