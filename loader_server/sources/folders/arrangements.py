"""A folder's samples, by how it is arranged: as pairs, in splits, in class folders, or flat."""

from collections.abc import Sequence

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import listed
from loader_server.sources.folders import doubts, pairs, walk
from loader_server.sources.folders.doubts import AS_A_LIST
from loader_server.sources.folders.names import folder_of, is_no_class, lie_in_splits
from loader_server.sources.folders.pairs import Pairs, is_array
from loader_server.sources.formats import foreign
from loader_server.sources.table import SECOND, Table, as_utf8
from loader_server.sources.watch import Watch

FORMATS = ("folder", "splits")
READ_AS = (*FORMATS, "pairs", "images", "sibling")


class NoImages(LoaderError):
    """A folder holds none."""


def read_folder(root: str, wanted: str | None, watch: Watch) -> Table:
    folders, files = walk.entries(root, watch)
    if wanted not in ("images", "sibling"):
        files = walk.files_in(root, folders, watch) + files
    images = [file for file in files if not is_array(file)]
    if not images or wanted in ("folder", "images", "sibling"):
        return _as_they_lie(root, folders, images, wanted)
    has_splits = lie_in_splits(images)
    found = pairs.find(sorted(files, key=is_array), has_splits)
    _check_wanted(root, wanted, has_splits, found)
    if found and (found.is_sure or wanted == "pairs"):
        table = _paired(root, found, has_splits)
    elif has_splits:
        table = _by_folders(root, images, has_splits)
    else:
        table = _as_they_lie(root, folders, images, wanted)
    if not wanted:
        doubts.add_all(table, images, found, has_splits, watch)
    return table


def _check_wanted(root: str, wanted: str | None, has_splits: bool, found: Pairs | None) -> None:
    if wanted == "splits" and not has_splits:
        raise LoaderError(
            f"{printable(root)}: --format splits needs every folder with images to be called "
            "train, val or test. Rename or move the others, or give one of them as the source."
        )
    if wanted == "pairs" and not (found and found.count):
        raise LoaderError(
            f"{printable(root)}: the files' names do not tell which make a pair. In place of the "
            f"folder, {AS_A_LIST}."
        )


def _set_classes(table: Table, names: list[str], classes: Sequence[str]) -> None:
    numbers = {name: at for at, name in enumerate(names)}
    table.columns["label"] = np.array([numbers[name] for name in classes], np.int64)
    table.names["label"] = list(map(as_utf8, names))


def _doubt_unplaced(table: Table, paths: list[str]) -> None:
    if left := set(paths).difference(table.paths):
        table.doubt(
            f"{printable(table.file)}: {len(left)} images lie in no class folder, and are not "
            f"read, such as {printable(min(left))}.",
            "move them, or read their folder with --format images",
        )


def _as_they_lie(root: str, folders: list[str], images: list[str], wanted: str | None) -> Table:
    """Each folder at the top is a class, as to `ImageFolder`. Without any, the images alone."""
    paths = [path for path in images if "/" in path]
    if not paths:
        if not images or wanted == "folder":
            raise _no_samples(root, folders, bool(images))
        return Table.without_lines(root, "images", images)
    if not wanted and len(paths) < len(images) / 2:
        raise LoaderError(
            f"{printable(root)} holds both images and folders of images. Pass --format folder for "
            "the class folders, or --format images or sibling for the images beside them."
        )
    table = Table.without_lines(root, "folder", paths)
    _set_classes(table, folders, [path.partition("/")[0] for path in paths])
    _doubt_unplaced(table, images)
    return table


def _no_samples(root: str, folders: list[str], has_images: bool) -> LoaderError:
    for name in folders[:100]:
        foreign.refuse_lmdb(f"{root}/{name}")
    lacking = "class folders with images" if has_images else "images"
    usual = "Give a folder of class folders, a folder of images, or a list."
    return NoImages(f"{printable(root)} holds no {lacking}. {foreign.advice_on(root) or usual}")


def _class_names(classes: list[str]) -> list[str]:
    """Empty where the folders only say `images`, or where one stands beside loose files."""
    names = sorted(set(classes) - {""})
    is_lone = len(names) == 1 and "" in classes
    return [] if is_lone or all(map(is_no_class, names)) else names


def _by_folders(root: str, paths: list[str], has_splits: bool, are_pairs: bool = False) -> Table:
    """The first folder that says nothing else is the class."""
    folders = [folder_of(path, has_splits) for path in paths]
    classes = [each.class_of_pair if are_pairs else each.own_class for each in folders]
    rows: Sequence[int] = range(len(paths))
    if names := _class_names(classes):
        rows = [row for row in rows if classes[row]]
    if has_splits:
        rows = [row for row in rows if folders[row].split is not None]
    table = Table.without_lines(root, "splits", [paths[row] for row in rows])
    if names:
        _set_classes(table, names, [classes[row] for row in rows])
    if has_splits:
        table.splits = np.array([folders[row].split for row in rows], np.int64)
    _doubt_unplaced(table, paths)
    return table


def _paired(root: str, found: Pairs, has_splits: bool) -> Table:
    paths, (name, *unread) = list(found.of), found.names
    # Where few images have a second file, the others are no fault.
    if found.count <= len(paths) / 2:
        paths = [path for path in paths if found.of[path]]
    if found.is_exact:
        table = _by_folders(root, paths, has_splits, are_pairs=True)
    else:
        table = Table.without_lines(root, "pairs", paths)
        table.set_splits(list(map(pairs.split_at, paths)))
    seconds = [found.of[path] or "" for path in table.paths]
    table.format, table.files = "pairs", {SECOND: seconds}
    if left := len(found.of) - len(paths):
        table.remarks.append(f"{left} images are in no pair, and are not read.")
    if unread:
        table.doubt(
            f"{printable(root)}: each image makes a pair with its file in {printable(name)}, and "
            f"{listed(unread)} is not read.",
            AS_A_LIST,
        )
    if further := found.further:
        table.doubt(
            f"{printable(root)}: an image has one second file, and others are not "
            f"read, such as {printable(further[0])} ({len(further)} in all).",
            "join each image's masks in one file",
        )
    fault = f"no file of its name is called '{name}', to make a pair."
    lone = (row for row, second in enumerate(seconds) if not second)
    return table.without("missing file", dict.fromkeys(lone, fault))
