"""Lists whose rows hold paths and at most a class: `images`, `class` and `pairs`."""

import re
from collections import Counter

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources.request import Request
from loader_server.sources.roles import doubts, phrases
from loader_server.sources.roots import Root
from loader_server.sources.rows import notation
from loader_server.sources.rows.cells import unquoted
from loader_server.sources.rows.listing import SUFFIX, Listing, bare, clean_path, split_path
from loader_server.sources.splits import are_splits, split_of
from loader_server.sources.table import SECOND, Doubt, Problem, Reason, Table

# Nearly every row is this simple, and a million of them take seconds in `split_path`.
_PATH_AND_WORD = re.compile(rf"([\w./-][^\\]*{SUFFIX})[ \t,;]++([\w-]++(?: [\w-]++)*+)")
_APART = (
    "part all cells alike, and give their roles by number and no --format, as in "
    "--column 2=label --column 3=skip"
)


def _table(listing: Listing, name: str, lines: list[int], paths: list[str]) -> Table:
    table = Table(listing.file, name, np.array(lines, np.int64), paths)
    table.reasons += [Reason(listing.file, 1, "", IMAGE, "it is the first")]
    return table


def read_images(request: Request, listing: Listing) -> Table:
    paths = []
    for _, row in listing.rows:
        path, rest = split_path(row, last=True)
        paths.append(clean_path(unquoted(row)) if bare(rest) and "." not in path else path)
    return _table(listing, "images", [line for line, _ in listing.rows], paths)


def split_class(row: str, root: Root) -> tuple[str, str]:
    path, rest = split_path(row, last=True)
    name, first = bare(rest), path.partition(" ")[0]
    if " " in path and "." not in path.rpartition(" ")[2]:
        # Without an ending, only the files tell where a path ends and a class with blanks begins.
        is_id = first.isdigit() or root.with_endings(first)
        if row.startswith(first) and is_id and not root.knows(path):
            path, name = first, bare(row[len(first) :])
        elif not name:
            path, _, name = path.rpartition(" ")
    return path, unquoted(name)


def read_classes(request: Request, listing: Listing) -> Table:
    lines, paths, classes, problems = [], [], [], []
    is_simple = _PATH_AND_WORD.fullmatch
    for line, row in listing.rows:
        path, name = match.groups() if (match := is_simple(row)) else split_class(row, listing.root)
        if name:
            lines.append(line)
            paths.append(path)
            classes.append(name)
        else:
            message = f"{path} has no class. Write it after the path."
            problems.append(Problem(listing.file, line, "no class", message))
    table, counts = _table(listing, "class", lines, paths), Counter(classes)
    table.classes, table.problems = classes, problems
    role, why = "label", "it is all that follows the path"
    if not _is_told(request) and len(counts) > 1 and are_splits(counts):
        table.set_splits(list(map(split_of, classes)))
        table.classes, role, why = None, "split", "its cells are train, val and test"
    elif phrases.are_several_cells(list(counts)):
        table.notes.append(f"{_as_one(listing, counts)} If these are several cells, {_APART}.")
    elif not all(map(notation.is_number, counts)) or phrases.are_digit_codes(counts):
        table.doubts += doubts_of_classes(request, listing, counts)
    table.reasons.append(Reason(listing.file, 2, "", role, why))
    return table


def _is_told(request: Request) -> bool:
    return bool(request.wanted) or request.overrides.knows_classes


def _as_one(listing: Listing, counts: Counter[str]) -> str:
    return f"{listing.where}: all of '{printable(next(iter(counts)), 60)}' is read as one class."


def doubts_of_classes(request: Request, listing: Listing, counts: Counter[str]) -> list[Doubt]:
    """At most one, of the second and last column."""
    if _is_told(request):
        return []
    if phrases.are_several_cells(list(counts)) or phrases.may_be_several_cells(list(counts)):
        return [Doubt(_as_one(listing, counts), _APART)]
    # A column's number would speak of the other lists too.
    flag = "add a header row, and pass --column NAME" if request.is_joined else "--column 2"
    return [
        Doubt(f"{listing.where}: the second column {sign.text}.", f"{flag}={sign.other}")
        for sign in doubts.OF_CLASSES
        if sign.holds(counts)
    ][:1]


def read_pairs(request: Request, listing: Listing) -> Table:
    lines, paths, seconds, problems = [], [], [], []
    for line, row in listing.rows:
        path, rest = split_path(row)
        if not bare(rest) and len(row.split()) == 2:
            path, rest = map(clean_path, row.split())
        second, more = split_path(bare(rest), last=True)
        if second and not bare(more):
            lines.append(line)
            paths.append(path)
            seconds.append(second)
        else:
            message = f"{path}: write two paths on the line."
            problems.append(Problem(listing.file, line, "wrong number of fields", message))
    table = _table(listing, "pairs", lines, paths)
    table.files, table.problems = {SECOND: seconds}, problems
    table.reasons.append(Reason(listing.file, 2, "", SECOND, "it is a second path"))
    return table
