"""Lists whose rows hold paths and at most a class: `images`, `class` and `pairs`."""

import re
from collections import Counter

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources.roles import doubts, phrases
from loader_server.sources.roots import Root
from loader_server.sources.rows import notation
from loader_server.sources.rows.cells import unquoted
from loader_server.sources.rows.listing import SUFFIX, Listing, bare, clean_path, split_path
from loader_server.sources.table import SECOND, Problem, Reason, Table, split_of

# Nearly every row is this simple, and a million of them take seconds in `split_path`.
_PATH_AND_WORD = re.compile(rf"([\w./-][^\\]*{SUFFIX})[ \t,;]++([\w-]++(?: [\w-]++)*+)")


def _table(listing: Listing, name: str, lines: list[int], paths: list[str]) -> Table:
    table = Table(listing.file, name, np.array(lines, np.int64), paths)
    table.reasons += [Reason(listing.file, 1, "", IMAGE, "it is the first")]
    return table


def read_images(listing: Listing, is_told: bool) -> Table:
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


def read_classes(listing: Listing, is_told: bool) -> Table:
    """`is_told` says that a flag has chosen this format."""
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
    if not is_told and len(counts) > 1 and phrases.are_splits(counts):
        table.splits, table.classes = np.array(list(map(split_of, classes)), np.int64), None
        role, why = "split", "its cells are train, val and test"
    elif not all(map(notation.is_number, counts)) or phrases.are_digit_codes(counts):
        table.notes += doubt_classes(listing, counts, is_told, "--format class")
    table.reasons.append(Reason(listing.file, 2, "", role, why))
    return table


def doubt_classes(listing: Listing, counts: Counter[str], is_told: bool, flag: str) -> list[str]:
    """`flag` keeps the reading as classes."""
    first = printable(next(iter(counts)), 60)
    if phrases.are_several_cells(list(counts), is_told):
        keeping = "" if is_told else f" Pass {flag} if they are one."
        return [
            f"{listing.where}: all of '{first}' is read as one class. If these are several cells, "
            "part all cells alike, and give their roles by number and no --format, as in "
            f"--column 2=label --column 3=skip.{keeping}"
        ]
    return [
        f"{listing.where}: the second column {doubt.text}. Pass {flag} if that is right, or else "
        f"--column 2={doubt.other}."
        for doubt in doubts.OF_CLASSES
        if not is_told and doubt.holds(counts)
    ][:1]


def read_pairs(listing: Listing, is_told: bool) -> Table:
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
