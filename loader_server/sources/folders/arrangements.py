"""A folder whose folders are no classes: splits, and images beside their masks."""

import os

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.folders import pairs, twins
from loader_server.sources.folders.names import (
    are_splits,
    folder_of,
    holds_labels,
    is_no_class,
)
from loader_server.sources.folders.pairs import Pairs
from loader_server.sources.roles.column_names import listed
from loader_server.sources.table import SECOND, Table, as_utf8, split_in, split_of

_AS_A_LIST = "give a list with 'image mask' on each line"


def read_arranged(
    root: str, paths: list[str], arrays: list[str], wanted: str | None, notes: list[str]
) -> Table | None:
    """None if they are plain class folders or images, with any doubt of that in `notes`."""
    has_splits = are_splits(paths)
    found = pairs.find(paths + arrays, has_splits)
    _check_wanted(root, wanted, has_splits, bool(found and found.count))
    tops = sorted({path.partition("/")[0] for path in paths if "/" in path})
    if found and (found.is_sure or wanted == "pairs"):
        table = _paired(root, found, has_splits, bool(wanted))
    else:
        notes += [] if wanted else _doubts(root, paths, found, tops, has_splits)
        if not has_splits:
            return None
        table = _table(root, paths, has_splits, bool(wanted))
        table.notes += notes
    if has_splits and not wanted:
        table.notes.append(_of_splits(table, tops))
    return table


def _check_wanted(root: str, wanted: str | None, has_splits: bool, has_pairs: bool) -> None:
    if wanted == "splits" and not has_splits:
        raise LoaderError(
            f"{printable(root)}: --format splits needs folders such as train and val."
        )
    if wanted == "pairs" and not has_pairs:
        raise LoaderError(
            f"{printable(root)}: the files' names do not tell which make a pair. In place of the "
            f"folder, {_AS_A_LIST}."
        )


def _of_splits(table: Table, tops: list[str]) -> str:
    alike = [top for top in tops if split_in(top) == split_in(tops[0])]
    merged = f"{listed(alike)} are one split. " if len(alike) > 1 and not table.files else ""
    return (
        f'{printable(table.file)} is read with its splits, so choose one with split="train". '
        f"{merged}Pass --format {table.format} if that is right, or --format folder if "
        f"{listed(tops[:3])} are classes."
    )


def _doubts(
    root: str, paths: list[str], found: Pairs | None, tops: list[str], has_splits: bool
) -> list[str]:
    """Of a folder that is not read as pairs."""
    where, read_as = printable(root), "splits" if has_splits else "folder" if tops else "images"
    if found and found.is_possible:
        unread = f", and leaves out {listed(found.names[1:])}" if found.names[1:] else ""
        pairing = f"--format pairs, which pairs {found.count} of {len(found.of)} images{unread}"
        return [
            f"{where}: {printable(found.seconds[0])} may be the other half of a pair, and is not "
            f"read so. Pass --format {read_as} if that is right, or else "
            f"{pairing if found.count else _AS_A_LIST}."
        ]
    if pair := twins.find(root, paths):
        return [
            f"{where}: {printable(pair[0])} and {printable(pair[1])} look like a pair, and are "
            f"read as two samples. Pass --format {read_as} if that is right, or else give a list "
            "with 'input target' or 'image mask' on each line."
        ]
    return [] if has_splits else _doubt_classes(where, paths, tops)


def _doubt_classes(where: str, paths: list[str], tops: list[str]) -> list[str]:
    keeping = "Pass --format folder if that is right, or else"
    if len(named := [x for x in tops if split_of(x) is not None and not x.isdigit()]) > 1:
        return [
            f"{where}: {listed(named)} are read as classes, and may be splits. Pass --format "
            "folder if they are classes, or else give one of these folders as the source."
        ]
    if named := list(filter(holds_labels, tops)):
        return [
            f"{where}: {printable(named[0])} is read as a class, and may hold the other images' "
            f"labels. {keeping} {_AS_A_LIST}."
        ]
    inner: dict[str, set[str]] = {top: set() for top in tops}
    for top, *folders in (folder.split("/") for folder in set(map(os.path.dirname, paths)) - {""}):
        inner[top].update(folders[:1])
    shared = sorted(set.intersection(*inner.values())) if len(tops) > 1 else []
    if len(shared) > 1 and not all(map(str.isdigit, shared)):
        return [
            f"{where}: {listed(tops[:3])} are read as classes, and each has the folders "
            f"{listed(shared[:3])}, which may be the classes, splits or the parts of a sample. "
            f"{keeping} give one of the folders as the source, or a list."
        ]
    return []


def _table(
    root: str, paths: list[str], has_splits: bool, is_told: bool, are_pairs: bool = False
) -> Table:
    """The first folder that says nothing else is the class."""
    folders = [folder_of(path, has_splits) for path in paths]
    classes = [(*each.others, "")[0] if are_pairs else each.own_class for each in folders]
    names = sorted(set(classes) - {""})
    names = names if not all(map(is_no_class, names)) and (names[1:] or all(classes)) else []
    usable = [
        at
        for at, folder in enumerate(folders)
        if (classes[at] or not names) and (folder.split is not None or not has_splits)
    ]
    table = Table(root, "splits", np.zeros(len(usable), np.int64), [paths[at] for at in usable])
    if has_splits:
        table.splits = np.array([folders[at].split for at in usable], np.int64)
    if names:
        numbers = {name: at for at, name in enumerate(names)}
        labels = [numbers[classes[at]] for at in usable]
        table.columns["label"] = np.array(labels, np.int64)
        table.names["label"] = list(map(as_utf8, names))
    if len(usable) < len(paths):
        table.doubt(unplaced(root, [*set(paths) - set(table.paths)]), is_told)
    return table


def unplaced(root: str, paths: list[str]) -> str:
    return (
        f"{printable(root)}: {len(paths)} images lie in no class folder, and are not read, such as "
        f"{printable(min(paths))}. Move them, or read their folder with --format images."
    )


def _paired(root: str, found: Pairs, has_splits: bool, is_told: bool) -> Table:
    """Where few images have a second file, the others are no fault."""
    paths, (name, *unread) = list(found.of), found.names
    is_partial = found.count <= len(paths) / 2
    paths = [path for path in paths if found.of[path] or not is_partial]
    if found.is_exact:
        table = _table(root, paths, has_splits, is_told, are_pairs=True)
    else:
        table = Table(root, "pairs", np.zeros(len(paths), np.int64), paths)
        splits = list(map(pairs.split_at, paths))
        table.splits = None if None in splits else np.array(splits, np.int64)
    table.format, table.files = "pairs", {SECOND: [found.of[path] or "" for path in table.paths]}
    if is_partial:
        left = len(found.of) - len(paths)
        table.remarks.append(f"{left} images are in no pair, and are not read.")
    if unread:
        keeping = "" if is_told else " Pass --format pairs if that is right."
        table.doubt(
            f"{printable(root)}: each image makes a pair with its file in {printable(name)}, and "
            f"{listed(unread)} is not read. To read that, {_AS_A_LIST}.{keeping}",
            is_told,
        )
    fault = f"no file of its name is called '{name}', to make a pair."
    lone = (row for row, path in enumerate(table.paths) if not found.of[path])
    return table.without("missing file", dict.fromkeys(lone, fault))
