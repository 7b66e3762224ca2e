"""Join label files on the image path or on an id. The first gives the samples and their order."""

import os
from collections.abc import Iterator

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources.boxes import gather
from loader_server.sources.column_names import names_path, says_only
from loader_server.sources.like import NAMED_COLUMNS
from loader_server.sources.roles import partitions
from loader_server.sources.roots import stem_of
from loader_server.sources.rows.listing import lacks_ending
from loader_server.sources.table import Table, location


def join(tables: list[Table]) -> Table:
    joined, *others = tables
    if others:
        partitions.settle(tables)
    for other in others:
        joined = _add(joined, other)
    joined.ids = {}
    return joined


def _keys(table: Table, other: Table) -> Iterator[tuple[list[str], list[str]]]:
    """What the rows of both may be called, the surest first."""

    def ids(own: Table, of: Table) -> list[list[str]]:
        called = [reason.name for reason in of.reasons if reason.role == IMAGE]
        alike = [cells for name, cells in own.ids.items() if called and name == called[0]]
        names = sorted(own.ids, key=lambda name: says_only(name, "id"))
        return alike or [own.ids[name] for name in names if not name or names_path(name)]

    paths = [list(map(os.path.normpath, each.paths)) for each in (table, other)]
    yield paths[0], paths[1]
    yield from ((own, other.paths) for own in ids(table, other))
    yield from ((table.paths, theirs) for theirs in ids(other, table))
    yield list(map(stem_of, paths[0])), list(map(stem_of, paths[1]))
    # One list may leave out the folders, as long as the names alone tell the images apart.
    names = [[stem_of(os.path.basename(path)) for path in each] for each in paths]
    is_bare = any("/" not in each[0] for each in paths)
    if is_bare and len(set(names[0])) == len(set(paths[0])):
        yield names[0], names[1]


def _matches(table: Table, other: Table) -> np.ndarray:
    """For each row, the other's row, or -1."""
    keys = next(
        (pair for pair in _keys(table, other) if not set(pair[0]).isdisjoint(pair[1])), None
    )
    if keys is None:
        raise LoaderError(
            f"{printable(other.file)} names none of the images of {printable(table.file)}: compare "
            f"{printable(other.paths[0])} with {printable(table.paths[0])}. Joined lists must "
            "write their paths alike, or share a column of ids."
        )
    rows: dict[str, int] = {}
    for row, key in enumerate(keys[1]):
        if rows.setdefault(key, row) != row:
            raise LoaderError(
                f"{location(other.file, int(other.lines[row]))}: {printable(key)} is listed "
                "twice, so it cannot be joined. Remove one, or make this file the first --list."
            )
    return np.array([rows.get(key, -1) for key in keys[0]], np.int64)


def _add(table: Table, other: Table) -> Table:
    matches = _matches(table, other)
    reasons = "".join(f" Perhaps because of {problem}" for problem in other.problems[:1])
    for missing in np.flatnonzero(matches < 0).tolist():
        message = f"{table.paths[missing]} has no usable row in {other.file}.{reasons}"
        table.problems.append(table.problem(missing, "not in a joined list", message))
    table, other = table.select(np.flatnonzero(matches >= 0)), other.select(matches[matches >= 0])
    if lacks_ending(table.paths[0]) and not lacks_ending(other.paths[0]):
        table.ids[""], table.paths = table.paths, other.paths
    if all(each is None for each in table.image_ids):
        table.image_ids = other.image_ids
    return _merged(table, other)


def _contents(table: Table) -> list[str]:
    others = {"class": table.classes, "split": table.splits}
    return table.keys[1:] + [key for key, given in others.items() if given is not None]


def _merged(table: Table, other: Table) -> Table:
    for key in _contents(other):
        if key not in _contents(table):
            continue
        if key in NAMED_COLUMNS:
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
    if other.boxes is not None:
        table.boxes, table.mirror_order = other.boxes, other.mirror_order
        table.names.setdefault(gather.WRITTEN, [])
    table.dropped += other.dropped
    table.optional |= other.optional
    table.classes = table.classes or other.classes
    table.splits = other.splits if table.splits is None else table.splits
    if table.stated_sizes is None:
        table.stated_sizes = other.stated_sizes
    table.class_names |= other.class_names
    table.known_classes += other.known_classes
    table.fractions += other.fractions
    table.reasons += other.reasons
    table.remarks += other.remarks
    confirming = f"--format {other.format}, with this file as the first --list,"
    table.notes += [each.warning(confirming) for each in other.doubts] + other.notes
    return table
