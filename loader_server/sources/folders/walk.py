"""A folder of class folders, in the order of torchvision's `ImageFolder`, or a flat one."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.folders import arrangements
from loader_server.sources.folders.pairs import is_array
from loader_server.sources.formats import foreign
from loader_server.sources.rows import text
from loader_server.sources.rows.listing import IMAGE_END
from loader_server.sources.storage import tree
from loader_server.sources.table import Table, as_utf8
from loader_server.sources.watch import IMAGE_SUFFIXES, Watch

FORMATS = ("folder", "splits")
READ_AS = (*FORMATS, "pairs", "images", "sibling")
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml")


class NoImages(LoaderError):
    """A folder holds none."""


def _is_store(folder: str) -> bool:
    if not tree.is_here(folder):  # Three requests for each class would take long.
        return False
    if tree.exists(f"{folder}/manifest.json") and tree.is_folder(f"{folder}/shards"):
        return True
    return any(tree.exists(f"{folder}/loader-server.{end}") for end in ("store", "lock"))


def _entries(folder: str, watch: Watch) -> tuple[list[str], list[str]]:
    """The visible folders in a folder, and its images and arrays."""
    watch.add(folder)
    try:
        entries = [each for each in tree.entries(folder).items() if each[0][0] != "."]
    except OSError as error:
        raise LoaderError(f"{printable(folder)} cannot be listed: {error.strerror}.") from None
    folders = sorted(
        name
        for name, is_folder in entries
        if is_folder and name != "__MACOSX" and not _is_store(f"{folder}/{name}")
    )
    files = (name for name, is_folder in entries if not is_folder)
    return folders, sorted(
        name for name in files if name.lower().endswith(IMAGE_SUFFIXES) or is_array(name)
    )


def _walk(
    root: str, inner: str, watch: Watch, above: frozenset[str] = frozenset()
) -> Iterator[tuple[str, list[str]]]:
    real = tree.identity(os.path.join(root, inner))
    if real not in above:
        folders, images = _entries(os.path.join(root, inner), watch)
        yield inner, images
        for name in folders:
            yield from _walk(root, f"{inner}/{name}", watch, above | {real})


def images_under(folder: str, watch: Watch) -> list[str]:
    """At any depth, as whole paths."""
    inner = sorted(_walk(os.path.dirname(folder), os.path.basename(folder), watch))
    above = os.path.dirname(folder)
    return [f"{above}/{own}/{file}" for own, files in inner for file in files if not is_array(file)]


def _list_within(root: str) -> str | None:
    """A label file at the folder's top that names images."""
    names = [name for name in sorted(tree.entries(root)) if name.lower().endswith(_LIST_SUFFIXES)]
    for name in sorted(names, key=lambda name: not name.lower().startswith("train"))[:20]:
        with contextlib.suppress(LoaderError):
            is_table = name.lower().endswith(".csv") and re.match("train|label", name.lower())
            if IMAGE_END.search(text.opening(f"{root}/{name}")) or is_table:
                return f"{root}/{name}"
    return None


def metadata_in(root: str, watch: Watch) -> str | None:
    """Hugging Face's list of a folder's images, unless class folders say something else."""
    files = [f"{root}/metadata.{ending}" for ending in ("jsonl", "csv")]
    found = next((file for file in files if watch.add(file)), None)
    return found if found and len(_entries(root, watch)[0]) < 2 else None


def read_folder(root: str, wanted: str | None, watch: Watch) -> Table:
    table = _read(root, wanted, watch)
    # Where splits have no class folders, each may have a list of its own.
    inner = _entries(root, watch)[0] if table.format == "splits" and not table.columns else []
    lists = map(_list_within, [root, *(f"{root}/{name}" for name in inner)])
    if wanted is None and (file := next(filter(None, lists), None)):
        advice = f"If {printable(file)} holds the labels, give that file in place of the folder."
        if table.format == "folder" and len(table.names["label"]) == 1:
            raise LoaderError(
                f"{printable(root)} would be read as one class. {advice} Otherwise pass "
                "--format folder."
            )
        said = f"{printable(root)} is read as a folder, without any list. {advice}"
        if table.format in ("folder", "pairs"):
            table.remarks.append(said)
        else:
            table.notes.append(f"{said} Otherwise pass --format {table.format}.")
    return table


def _read(root: str, wanted: str | None, watch: Watch) -> Table:
    classes, files = _entries(root, watch)
    if wanted not in ("images", "sibling"):
        inner = (each for name in classes for each in sorted(_walk(root, name, watch)))
        files = [f"{folder}/{file}" for folder, own in inner for file in own] + files
    images, arrays = list(itertools.filterfalse(is_array, files)), list(filter(is_array, files))
    notes: list[str] = []
    if images and wanted in (None, "pairs", "splits"):
        table = arrangements.read_arranged(root, images, arrays, wanted, notes)
        if table is not None:
            return table
    if any("/" in path for path in images):
        table = _class_folders(root, classes, images, bool(wanted), watch)
    elif images and wanted != "folder":
        table = Table(root, "images", np.zeros(len(images), np.int64), images)
    else:
        raise _no_samples(root, classes, bool(images))
    table.notes[:0] = notes
    return table


def _no_samples(root: str, folders: list[str], has_images: bool) -> LoaderError:
    for name in folders[:100]:
        foreign.refuse_lmdb(f"{root}/{name}")
    advice = (
        foreign.advice_on(root) or "Give a folder of class folders, a folder of images, or a list."
    )
    return NoImages(
        f"{printable(root)} holds no {'class folders with ' if has_images else ''}images. {advice}"
    )


def _class_folders(
    root: str, classes: list[str], images: list[str], is_told: bool, watch: Watch
) -> Table:
    paths, loose = [x for x in images if "/" in x], [x for x in images if "/" not in x]
    if not is_told and len(loose) > len(paths):
        raise LoaderError(
            f"{printable(root)} holds both images and folders of images. Pass --format folder for "
            "the class folders, or --format images or sibling for the images beside them."
        )
    numbers = {name: at for at, name in enumerate(classes)}
    labels = [numbers[path.partition("/")[0]] for path in paths]
    table = Table(root, "folder", np.zeros(len(paths), np.int64), paths)
    table.columns["label"] = np.array(labels, np.int64)
    table.names["label"] = list(map(as_utf8, classes))
    for label in sorted(set(range(len(classes))) - set(labels))[:5]:
        table.doubt(
            f"{printable(root)}: the folder {printable(classes[label])} holds no images, and still "
            f"is class {label}. Pass --format folder if that is right, or else --classes with a "
            "file of the others' names.",
            is_told,
        )
    if len(classes) == 1 and not is_told and len(_entries(f"{root}/{classes[0]}", watch)[0]) > 1:
        table.notes.append(
            f"{printable(root)} is read as one class, {printable(classes[0])}. Pass --format "
            "folder if that is right, or else give that folder, whose own folders are then "
            "the classes."
        )
    if loose:
        table.doubt(arrangements.unplaced(root, loose), is_told)
    return table


def class_folders(root: str, watch: Watch) -> list[str]:
    return list(map(as_utf8, _entries(root, watch)[0]))
