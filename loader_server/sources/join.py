"""Join label files on the image path. The first gives the samples and their order."""

import os
import re

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.table import Table, location

_SIDE_BY_SIDE = ("attributes", "values")


def _read_partition(table: Table, is_first: bool) -> None:
    """A partition file has no header, and looks like a list with the classes 0, 1 and 2."""
    if table.format != "class" or not set(table.classes or ()) <= {"0", "1", "2"}:
        return
    named = re.search("partition|split|eval", os.path.basename(table.file), re.IGNORECASE)
    if named or not is_first:
        table.splits, table.classes = np.array(table.classes, np.int64), None
        if not named:
            table.notes.append(
                f"{printable(table.file)} is read as a partition: 0 train, 1 val, 2 test. "
                "If these are classes, add the header row 'path label'."
            )


def join(tables: list[Table]) -> Table:
    joined, *others = tables
    if others:
        for table in tables:
            _read_partition(table, table is joined)
    for other in others:
        joined = _add(joined, other)
    return joined


def _add(table: Table, other: Table) -> Table:
    rows: dict[str, int] = {}
    for row, path in enumerate(other.paths):
        if rows.setdefault(os.path.normpath(path), row) != row:
            raise LoaderError(
                f"{location(other.file, int(other.lines[row]))}: {printable(path)} is listed "
                "twice, so it cannot be joined. Remove one, or make this file the first --list."
            )
    matches = np.array([rows.get(os.path.normpath(path), -1) for path in table.paths], np.int64)
    if not (matches >= 0).any():
        raise LoaderError(
            f"{printable(other.file)} names none of the images of {printable(table.file)}: compare "
            f"{printable(other.paths[0])} with {printable(table.paths[0])}. Joined lists must "
            "write their paths alike."
        )
    reasons = "".join(f" Perhaps because of {problem}" for problem in other.problems[:1])
    for missing in np.flatnonzero(matches < 0).tolist():
        message = f"{table.paths[missing]} has no usable row in {other.file}.{reasons}"
        table.problems.append(table.problem(missing, "not in a joined list", message))
    table, other = table.select(np.flatnonzero(matches >= 0)), other.select(matches[matches >= 0])
    return _merged(table, other)


def _contents(table: Table) -> list[str]:
    others = {"class": table.classes, "split": table.splits}
    return table.keys[1:] + [key for key, given in others.items() if given is not None]


def _merged(table: Table, other: Table) -> Table:
    for key in _contents(other):
        if key not in _contents(table):
            continue
        if key in _SIDE_BY_SIDE:
            other.columns[key] = np.hstack([table.columns[key], other.columns[key]])
            other.names[key] = table.names[key] + other.names[key]
        elif other.is_spare(key):
            other.remove(key)
        elif table.is_spare(key):
            table.remove(key)
        else:
            raise LoaderError(
                f"{printable(other.file)} gives {printable(key)}, which an earlier --list gives "
                "too. Lists are joined on the path, not put end to end: leave one out, or merge "
                "the files."
            )
    table.columns |= other.columns
    table.texts |= other.texts
    table.files |= other.files
    table.names |= {key: names for key, names in other.names.items() if names}
    for name, role in other.roles.items():
        if table.roles.get(name, "skip") == "skip":
            table.roles[name] = role
    table.optional |= other.optional
    table.classes = table.classes or other.classes
    table.splits = other.splits if table.splits is None else table.splits
    if table.stated_sizes is None:
        table.stated_sizes = other.stated_sizes
    table.fractions |= other.fractions
    table.notes += other.notes
    return table
