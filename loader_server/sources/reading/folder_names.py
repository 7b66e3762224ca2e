"""Tell splits and classes from the names of the folders that images lie in."""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from loader_client.protocol.fields import SPLITS
from loader_server.problems import as_utf8
from loader_server.sources.column_names import tokens, words
from loader_server.sources.reading.rows import Hint, Rows
from loader_server.sources.splits import split_in

# These say no more than that the files are images.
PLAIN_WORDS = frozenset(("image", "jpeg", "data", "rgb"))


class Place(NamedTuple):
    """A folder's split, its class or "", and the path where that split's classes lie."""

    split: str | None
    label: str
    start: str


def split_named(name: str) -> str | None:
    """Return the split of a folder such as `train`, `seg_train` or `val2017`."""
    if (split := split_in(name)) is not None:
        return SPLITS[split]
    return "test" if {"eval", "evaluation"} & set(tokens(name)) else None


def meaning(name: str) -> frozenset[str]:
    """Return a name's words but for its split, so that `train_masks` and `val_masks` are alike."""
    return frozenset(word for word in words(name) if not split_named(word))


def kind_of(name: str) -> frozenset[str]:
    """Return what tells folders of one split apart, as in `trainA` and `trainB`."""
    return frozenset(word for word in meaning(name) if not word.isdigit())


def next_name(folder: str, start: str) -> str:
    """Return the name that follows `start` in a folder's path, or "". Both end in a slash."""
    return folder[len(start) :].partition("/")[0]


def _common_start(folders: Collection[str], start: str) -> str:
    """Extend `start` by what all the folders share, if it says only `images` or its split again."""
    while len(names := {next_name(folder, start) for folder in folders}) == 1:
        name = names.pop()
        is_plain = meaning(name) and meaning(name) <= PLAIN_WORDS and not split_named(name)
        if not is_plain and not (name and f"/{name}/" in f"/{start}"):
            break
        start += f"{name}/"
    return start


def places_of(folders: Collection[str], is_told: bool) -> dict[str, Place]:
    """Return what each folder's path says. Either all of them lie in splits, or none does.

    `toy_train` beside `test_tube` are no splits, unless a flag `is_told`.
    """
    top, groups = _common_start(folders, ""), collections.defaultdict(list)
    for folder in folders:
        groups[next_name(folder, top)].append(folder)
    splits = {name: split_named(name) for name in groups}
    is_clear = len(set(map(kind_of, groups))) == 1 and len(set(splits.values())) == len(groups)
    if not all(splits.values()) or not (is_clear or is_told):
        return {folder: Place(None, next_name(folder, ""), "") for folder in folders}
    starts = {name: _common_start(groups[name], f"{top}{name}/") for name in groups}
    return {
        folder: Place(splits[name], next_name(folder, start), start)
        for name, start in starts.items()
        for folder in groups[name]
    }


def with_classes(rows: Rows, labels: Sequence[str], classes: Iterable[str]) -> Rows:
    """Add each row's class. The classes are numbered in sorted order, as `ImageFolder` does."""
    hint = Hint(role="label", classes=dict(enumerate(map(as_utf8, sorted(set(classes))))))
    return rows.with_column("label", pa.array(list(map(as_utf8, labels)), pa.string()), hint)


def with_splits(rows: Rows, splits: Sequence[str | None], name: str = "split") -> Rows:
    if not any(splits):
        return rows
    return rows.with_column(name, pa.array(splits, pa.string()), Hint(role="split"))
