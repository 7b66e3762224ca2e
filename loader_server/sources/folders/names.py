"""What the folders of a path say: a split, a class, or that their files are masks or targets."""

import functools
from typing import NamedTuple

from loader_server.sources.column_names import tokens, words
from loader_server.sources.roles.vocabulary import (
    IMAGE_WORDS,
    LABEL_FOLDER,
    MASK_WORDS,
    PLAIN_WORDS,
    TARGET_WORDS,
)
from loader_server.sources.splits import split_in

_SECOND_WORDS = MASK_WORDS | TARGET_WORDS | {"depth", "ground"}
_PART_WORDS = frozenset(("eval", "evaluation", "holdout", "fold", "split", "part", "set"))


class Folder(NamedTuple):
    """What a path's folders say.

    Attributes:
        second: The name that calls its files masks or targets.
        others: The names that tell neither that nor the split, nor that the files are images.
        own_class: Its class where nothing makes a pair, so that `mask` and `low` are classes too.
    """

    split: int | None
    second: str
    others: tuple[str, ...]
    own_class: str

    @property
    def class_of_pair(self) -> str:
        return self.others[0] if self.others else ""


def may_be_split(name: str) -> bool:
    return split_in(name) is not None or not _PART_WORDS.isdisjoint(tokens(name))


def meaning(name: str) -> frozenset[str]:
    """Its words but for the split: `train_masks` and `val_masks` mean the same."""
    return frozenset(word for word in words(name) if split_in(word) is None)


def folder_of(path: str, has_splits: bool) -> Folder:
    return _folder(path.rpartition("/")[0], has_splits)


@functools.lru_cache(1 << 12)
def _folder(folder: str, has_splits: bool) -> Folder:
    others: list[str] = []
    split, second, own_class = None, "", ""
    for name in filter(None, folder.split("/")):
        own = meaning(name)
        is_split = split_in(name) is not None and (not others and has_splits)
        if own & _SECOND_WORDS and own <= _SECOND_WORDS | IMAGE_WORDS:
            second = name
        elif not is_split and not (own and own <= IMAGE_WORDS):
            others.append(name)
        split = split_in(name) if is_split and split is None else split
        own_class = name if not is_split and is_no_class(own_class) else own_class
    return Folder(split, second, tuple(others), own_class)


def holds_labels(name: str) -> bool:
    return bool(LABEL_FOLDER.fullmatch("".join(tokens(name))))


def is_no_class(name: str) -> bool:
    return not name or bool(meaning(name)) and meaning(name) <= PLAIN_WORDS


def lie_in_splits(paths: list[str]) -> bool:
    """Whether all the first folders that say more than `images` or `masks` name splits."""
    found = {folder_of(path, True) for path in paths if "/" in path}
    splits = {each.split for each in found}
    return None not in splits and (len(splits) > 1 or any(each.others for each in found))
