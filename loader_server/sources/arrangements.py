"""What a folder's names say when they are no classes: splits, and images beside their masks."""

import functools
import re
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import loose_pairs
from loader_server.sources.column_names import listed, tokens, words
from loader_server.sources.roles.files import MASK_WORDS, TARGET_WORDS
from loader_server.sources.roots import stem_of
from loader_server.sources.table import SECOND, Problem, Table, as_utf8, split_of

_IMAGE_WORDS = frozenset(("image", "jpeg", "rgb", "input", "inputs", "raw", "original", "data"))
_IMAGE_WORDS |= {"lr", "lq", "low", "noisy", "blur", "blurry"}
_SECOND_WORDS = MASK_WORDS | TARGET_WORDS | {"depth", "ground"}
_SECOND_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|depth)$", re.IGNORECASE)
_AS_A_LIST = "give a list with 'image mask' on each line"


class _Folder(NamedTuple):
    """What a path's folders say. `second` is the name that calls its files masks or targets."""

    split: int | None
    second: str
    others: tuple[str, ...]


def split_in(name: str) -> int | None:
    """`train`, `seg_train` or `val2017`."""
    found = {split_of(token) for token in tokens(name) if not token.isdigit()} - {None}
    return found.pop() if len(found) == 1 else None


@functools.lru_cache(1 << 12)
def _folder(folder: str, has_splits: bool) -> _Folder:
    others: list[str] = []
    split, second = None, ""
    for name in filter(None, folder.split("/")):
        own = _kind(name)
        is_split = split_in(name) is not None and (not others and has_splits)
        if own & _SECOND_WORDS and own <= _SECOND_WORDS | _IMAGE_WORDS:
            second = name
        elif not is_split and not (own and own <= _IMAGE_WORDS):
            others.append(name)
        split = split_in(name) if is_split and split is None else split
    return _Folder(split, second, tuple(others))


def _has_splits(paths: list[str]) -> bool:
    """Whether all the first folders that say more than `images` or `masks` name splits."""
    folders = {path.rpartition("/")[0] for path in paths} - {""}
    found = [_folder(folder, True) for folder in folders]
    splits = {each.split for each in found}
    return None not in splits and (len(splits) > 1 or any(each.others for each in found))


def _pairs(paths: list[str], has_splits: bool) -> tuple[dict[str, str | None], list[str]]:
    """Each image's second file, and the names that call files so. Empty if there are none."""
    images: dict[str, object] = {}
    seconds: dict[str, dict[object, str]] = {}
    for path in paths:
        inner, _, name = path.rpartition("/")
        folder, stem = _folder(inner, has_splits), stem_of(name)
        ending = _SECOND_ENDING.search(stem)
        key = folder.split, folder.others, stem[: ending.start()] if ending else stem
        if called := folder.second or ending and ending[1]:
            seconds.setdefault(called, {})[key] = path
        else:
            images[path] = key
    if not seconds:
        return {}, []
    names = sorted(seconds, key=lambda name: (MASK_WORDS.isdisjoint(words(name)), name))
    # `train_masks` and `val_masks` are one kind of file.
    alike = [name for name in names if _kind(name) == _kind(names[0])]
    found = {key: path for name in alike for key, path in seconds[name].items()}
    unread = [name for name in names if name not in alike]
    return {path: found.get(key) for path, key in images.items()}, [names[0], *unread]


def _kind(name: str) -> set[str]:
    return {word for word in words(name) if split_in(word) is None}


def read_arranged(
    root: str, paths: list[str], wanted: str | None, notes: list[str]
) -> Table | None:
    """None if they are plain class folders or images, with any doubt of that in `notes`."""
    has_splits, where = _has_splits(paths), printable(root)
    pairs, seconds = _pairs(paths, has_splits)
    are_pairs = sum(map(bool, pairs.values())) > len(pairs) / 2
    tops = sorted({path.partition("/")[0] for path in paths if "/" in path})
    if wanted == "pairs" and not are_pairs:
        return _loosely_paired(root, paths)
    if wanted == "splits" and not has_splits:
        raise LoaderError(f"{where}: --format splits needs folders such as train and val.")
    loose = None if are_pairs or wanted else loose_pairs.find(paths)
    # `sharp` and `blurry` may as well be classes.
    if are_pairs and wanted != "pairs" and _kind(seconds[0]) - _IMAGE_WORDS <= TARGET_WORDS:
        are_pairs, loose = False, loose_pairs.Loose(seconds[0], pairs, True)
    if loose and not wanted and (loose.pairs or loose.has_images):
        read_as = "splits" if has_splits else "folder" if tops else "images"
        notes.append(
            f"{where}: {printable(loose.called)} may be the other half of a pair, and is read as a "
            f"sample of its own. Pass --format {read_as} if that is right, or else "
            f"{'--format pairs' if loose.pairs else _AS_A_LIST}."
        )
    elif not are_pairs and not has_splits:
        named = [top for top in tops if split_of(top) is not None and not top.isdigit()]
        if len(named) > 1:
            notes.append(
                f"{where}: {listed(named)} are read as classes, and may be splits. Pass --format "
                "folder if they are classes, or else give one of these folders as the source."
            )
    if not are_pairs and not has_splits:
        return None
    table = _table(root, list(pairs) if are_pairs else paths, has_splits, bool(wanted))
    table.notes += notes
    if are_pairs:
        table = _with_seconds(table, pairs, seconds, wanted)
    if has_splits and not wanted:
        alike = [top for top in tops if split_in(top) == split_in(tops[0])] * (not are_pairs)
        table.notes.append(
            f'{where} is read with its splits, so choose one with split="train". '
            + f"{listed(alike)} are one split. " * (len(alike) > 1)
            + f"Pass --format {table.format} if that is right, or --format folder if "
            f"{listed(tops[:3])} are classes."
        )
    return table


def _loosely_paired(root: str, paths: list[str]) -> Table:
    loose = loose_pairs.find(paths)
    if not loose or not loose.pairs:
        raise LoaderError(
            f"{printable(root)}: the files' names do not tell which make a pair. In place of the "
            f"folder, {_AS_A_LIST}."
        )
    pairs = {path: second for path, second in loose.pairs.items() if second}
    table = Table(root, "pairs", np.zeros(len(pairs), np.int64), list(pairs))
    table.files = {SECOND: list(pairs.values())}
    splits = [loose_pairs.split_at(path) for path in pairs]
    table.splits = np.array(splits, np.int64) if None not in splits else None
    if left := len(paths) - 2 * len(pairs):
        table.remarks.append(f"{left} images are in no pair, and are not read.")
    return table


def _table(root: str, paths: list[str], has_splits: bool, is_told: bool) -> Table:
    """The first folder that says nothing else is the class."""
    folders = [_folder(path.rpartition("/")[0], has_splits) for path in paths]
    names = sorted({folder.others[0] for folder in folders if folder.others})
    names = names if len(names) > 1 or all(folder.others for folder in folders) else []
    usable = [
        at
        for at, folder in enumerate(folders)
        if (folder.others or not names) and (folder.split is not None or not has_splits)
    ]
    table = Table(root, "splits", np.zeros(len(usable), np.int64), [paths[at] for at in usable])
    if has_splits:
        table.splits = np.array([folders[at].split for at in usable], np.int64)
    if names:
        numbers = {name: at for at, name in enumerate(names)}
        labels = [numbers[folders[at].others[0]] for at in usable]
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


def _with_seconds(
    table: Table, pairs: dict[str, str | None], seconds: list[str], wanted: str | None
) -> Table:
    for path in table.paths:
        if not pairs[path]:
            message = (
                f"{path} has no file of its name that is called '{seconds[0]}', to make a pair."
            )
            table.problems.append(Problem(table.file, 0, "missing file", message))
    table = table.select([row for row, path in enumerate(table.paths) if pairs[path]])
    table.format, table.files = "pairs", {SECOND: [pairs[path] or "" for path in table.paths]}
    if seconds[1:] and not wanted:
        table.notes.append(
            f"{printable(table.file)}: each image makes a pair with its file in "
            f"{printable(seconds[0])}, and {listed(seconds[1:])} is not read. Pass --format pairs "
            "if that is right, or else write a list."
        )
    return table
