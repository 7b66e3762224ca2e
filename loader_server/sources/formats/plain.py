"""How a row falls into cells where it holds paths and at most a class, with blanks in any."""

import itertools
import re
from collections.abc import Iterable, Iterator

from loader_server.sources.roots import Root
from loader_server.sources.rows.cells import unquoted
from loader_server.sources.rows.listing import SUFFIX, bare, clean_path, split_path
from loader_server.sources.rows.sheet import ROWS_AT_ONCE

Cells = tuple[str, ...]
# Nearly every row is this simple, and a million of them take seconds in `split_path`.
_PATH_AND_WORD = re.compile(rf"^([\w./-].*{SUFFIX})[ \t,;]++([\w-]++(?: [\w-]++)*+)$", re.MULTILINE)


def split_images(rows: Iterable[str], root: Root) -> Iterator[Cells]:
    for row in rows:
        path, rest = split_path(row, last=True)
        yield (unquoted(row) if bare(rest) and "." not in path else path,)


def split_classes(rows: Iterable[str], root: Root) -> Iterator[Cells]:
    """One search for many rows takes half the time."""
    rows = iter(rows)
    while chunk := list(itertools.islice(rows, ROWS_AT_ONCE)):
        lines = "\n".join(chunk)
        simple = _PATH_AND_WORD.findall(lines)
        are_simple = len(simple) == len(chunk) == lines.count("\n") + 1
        yield from simple if are_simple else (split_class(row, root) for row in chunk)


def split_class(row: str, root: Root) -> Cells:
    if simple := _PATH_AND_WORD.fullmatch(row):
        return simple.groups()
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


def split_pairs(rows: Iterable[str], root: Root) -> Iterator[Cells]:
    """Whatever follows the second path is a third cell."""
    for row in rows:
        path, rest = split_path(row)
        if not bare(rest) and len(row.split()) == 2:
            path, rest = map(clean_path, row.split())
        second, more = split_path(bare(rest), last=True)
        yield path, second, bare(more)
