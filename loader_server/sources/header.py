"""The row that names a list's columns, and how its other rows fall into those columns."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loader_client.protocol.fields import IMAGE
from loader_server.sources import text
from loader_server.sources.column_names import CLASS, PATH, SPLIT, is_known, key_of
from loader_server.sources.listing import (
    IMAGE_END,
    Listing,
    csv_fields,
    delimiter_of,
    split_fields,
    split_path,
    unquoted,
)


@dataclass(frozen=True)
class Header:
    """A list's columns.

    Attributes:
        line: 0 if no row names the columns. Their names are then their numbers.
        counted: A line with the count of the samples stands above it.
        path_leads: Between blanks, the first column is a path that may hold blanks itself.
        is_open_ended: Between blanks, the last column takes the rest of the row.
    """

    line: int
    names: list[str]
    delimiter: str
    counted: bool = False
    path_leads: bool = True
    is_open_ended: bool = False

    def cells(self, row: str) -> list[str]:
        if self.is_open_ended:
            lead, rest = [], row
            if self.path_leads:
                path, rest = split_path(row)
                lead = [path]
            parts = _words(rest, len(self.names) - len(lead))
            return lead + parts
        return (
            _fields(row, self.delimiter) if self.path_leads else split_fields(row, self.delimiter)
        )

    def texts(self, row: str, cells: list[str]) -> list[str]:
        """The row's cells again, with the quotation marks that belong to their words."""
        if self.delimiter == " " or row.startswith("'") or '"' not in row and "'" not in row:
            return cells
        exact = [cell.strip() for cell in csv_fields(row, self.delimiter)]
        return exact + cells[len(exact) :]

    def ends_in_quotes(self, row: str) -> bool:
        if self.delimiter == " " or '"' not in row:
            return False
        longer = csv_fields(row + self.delimiter, self.delimiter)
        return len(longer) == len(csv_fields(row, self.delimiter))


def _words(row: str, count: int) -> list[str]:
    """That many cells, of which the last is all that is left."""
    words = [unquoted(word) for word in row.split(None, count - 1)]
    return words + [""] * (len(words) == count - 1)


def _fields(row: str, delimiter: str) -> list[str]:
    if delimiter != " " or not IMAGE_END.search(row):
        return split_fields(row, delimiter)
    path, rest = split_path(row)
    return [path, *split_fields(rest, " ")]


def find_header(listing: Listing, is_expected: Callable[[str], bool]) -> Header | None:
    """The row above the samples that names their columns, as opposed to a title.

    A row is taken at its word if a flag expects one of its names.
    """
    counted = any(row.strip(",; \t").isdigit() for _, row in listing.preamble)
    candidates = listing.preamble[::-1]
    # numpy's savetxt writes the header as a comment.
    above = listing.rows[0][0] - 1
    comment = listing.lines[above - 1].strip() if above else ""
    words = [key_of(word) for word in text.cells(comment.lstrip("#"))]
    is_list = "," in comment or all(map(is_known, words[1:]))
    if comment.startswith("#") and words and PATH.fullmatch(words[0]) and is_list:
        candidates.append((above, comment.lstrip("# ")))
    for line, row in candidates:
        delimiter = delimiter_of(row)
        names = split_fields(row, delimiter)
        while names and not names[-1]:
            names.pop()
        if delimiter == " " and not IMAGE_END.search(split_path(listing.rows[0][1])[1]):
            delimiter = delimiter_of(split_path(listing.rows[0][1])[1] or " ")
        widths = {len(_trimmed(_fields(row, delimiter))) for _, row in listing.probe()}
        if not names or any(map(text.is_number, names)):
            continue
        if len(names) + 1 in widths and len(names) not in widths and (len(names) > 2 or counted):
            return Header(line, ["", *names], delimiter, counted)
        if len(names) > 1 and any(map(is_expected, names)):
            return Header(line, names, delimiter, counted)
        keys = [key_of(name) for name in names]
        known = any(CLASS.fullmatch(key) or SPLIT.fullmatch(key) for key in keys[1:])
        plausible = delimiter != " " or known or counted or PATH.fullmatch(keys[0])
        if len(names) > 1 and plausible and len(names) in widths:
            return Header(line, names, delimiter, counted)
    return None


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells = cells[:-1]
    return cells


def numbered_header(listing: Listing, roles_of: Callable[[list[str]], Mapping[int, str]]) -> Header:
    """Columns for a list that names none. `roles_of` gives the roles that flags give to names."""
    rows = [row for _, row in listing.probe()]
    delimiter = Counter(map(_delimiter_after_path, rows)).most_common(1)[0][0]
    widest = max(len(split_fields(row, delimiter)) for row in rows)
    roles = roles_of(_numbers(widest))
    path_leads = roles.get(0, IMAGE) == IMAGE and all(not at or roles[at] != IMAGE for at in roles)
    split = _fields if path_leads else split_fields
    probe = [split(row, delimiter) for row in rows]
    last = max(roles, default=0)
    if delimiter == " " and roles.get(last) in ("text", "tags", "label"):
        rests = [cells[last + 1 :] for cells in probe]
        if not all(rest and text.is_number(rest[0]) for rest in rests):
            return Header(0, _numbers(last + 1), " ", path_leads=path_leads, is_open_ended=True)
    filled = [len(_trimmed(cells)) for cells in probe]
    usual = Counter(filled if delimiter == " " else map(len, probe)).most_common(1)[0][0]
    # An empty cell at the end leaves no trace in a row of tabs, and may be no column at all.
    width = max(filled) if delimiter == "\t" else min(usual, max(filled))
    return Header(0, _numbers(width), delimiter, path_leads=path_leads)


def _delimiter_after_path(row: str) -> str:
    """Commas in the text behind `a.jpg ` separate nothing."""
    ending = IMAGE_END.search(row)
    follows = row[ending.end() :].lstrip("\"'") if ending else ""
    if not follows:
        return delimiter_of(row)
    return delimiter_of(follows.lstrip(" ")[:1])


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]
