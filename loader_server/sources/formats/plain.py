"""How a row falls into cells where it holds paths and at most a class, with blanks in any."""

import re

from loader_server.sources.roots import Root
from loader_server.sources.rows.cells import unquoted
from loader_server.sources.rows.listing import SUFFIX, bare, clean_path, split_path

# Nearly every row is this simple, and a million of them take seconds in `split_path`.
_PATH_AND_WORD = re.compile(rf"([\w./-][^\\]*{SUFFIX})[ \t,;]++([\w-]++(?: [\w-]++)*+)")


def split_image(row: str, root: Root) -> tuple[str, ...]:
    path, rest = split_path(row, last=True)
    return (unquoted(row) if bare(rest) and "." not in path else path,)


def split_class(row: str, root: Root) -> tuple[str, ...]:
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


def split_pair(row: str, root: Root) -> tuple[str, ...]:
    """Whatever follows the second path is a third cell."""
    path, rest = split_path(row)
    if not bare(rest) and len(row.split()) == 2:
        path, rest = map(clean_path, row.split())
    second, more = split_path(bare(rest), last=True)
    return path, second, bare(more)
