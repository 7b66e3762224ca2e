"""Which of a folder's files are masks or targets, and which image each belongs to.

Each has a few ways to tell, and those that pair the most files win. Only an exact match is sure:
`img_dir/7_sat.jpg` and `ann_dir/7_gt.png` may as well be two classes.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from loader_server.sources.column_names import tokens
from loader_server.sources.folders.names import folder_of, meaning
from loader_server.sources.roles.vocabulary import IMAGE_WORDS, MASK_ENDING, MASK_HINT, TARGET_WORDS
from loader_server.sources.roots import stem_of
from loader_server.sources.splits import SPLIT_WORD, split_in

_PARTS = re.compile(r"\d+|[^\W\d_]+")
_COUNTED = re.compile(r"[-_. ]\(?\d+\)?$")
# More folders than these, with none that is called masks, are classes.
_FEW = 3


@dataclass(frozen=True)
class Pairs:
    """What the names suggest.

    Attributes:
        of: Each image's second file, or None.
        seconds: The files that are called so, with a pair or without.
        names: What calls them so, and then what calls further files, which are not read.
        is_exact: Both lie in the same folders, but for `images` and `masks`, under one name.
        is_possible: Some make a pair, or the names promise pairs and do not tell which.
    """

    of: dict[str, str | None]
    seconds: list[str]
    names: list[str]
    is_exact: bool
    is_possible: bool

    @property
    def count(self) -> int:
        return len(set(self.of.values()) - {None})

    @property
    def further(self) -> list[str]:
        """Second files in no pair that are called after one in a pair, as `7_mask_1` is."""
        paired = set(filter(None, self.of.values()))
        stems = set(map(stem_of, paired))
        lone = (path for path in self.seconds if path not in paired)
        return [path for path in lone if _COUNTED.sub("", stem_of(path)) in stems]

    @property
    def is_sure(self) -> bool:
        is_target = meaning(self.names[0]) - IMAGE_WORDS <= TARGET_WORDS
        return self.is_exact and self.count > len(self.of) / 2 and not is_target


def find(paths: list[str], has_splits: bool) -> Pairs | None:
    """None if no file is called a mask or a target, or all are."""
    ways = dict.fromkeys(tuple(each) for each in _called(paths) if any(each) and not all(each))
    found = (_matched(paths, called, has_splits) for called in ways)
    return max(found, key=lambda pairs: (pairs.count, -len(pairs.of)), default=None)


def _matched(paths: list[str], called: tuple[str, ...], has_splits: bool) -> Pairs:
    first, *unread = _kinds(paths, called)
    images, seconds = _parted(paths, called, unread)
    own_folder, other = (os.path.dirname((*each, "")[0]) for each in (images, seconds))
    # `no_mask` beside `mask` is a class.
    is_hinted = bool(_hinting(first)) and not _hinting(own_folder)
    is_possible = "image" in meaning(own_folder) - meaning(other)
    for key in _KEYS:
        own, found = (
            key(images, has_splits),
            dict(zip(key(seconds, has_splits), seconds, strict=True)),
        )
        if len(found.keys() & own) <= min(len(found), len(own)) / 2:
            continue
        is_exact = key is _same_place
        if is_exact or is_hinted and len(set(own)) == len(own) and len(found) == len(seconds):
            of = dict(zip(images, map(found.get, own), strict=True))
            return Pairs(of, seconds, [first, *unread], is_exact=is_exact, is_possible=True)
        is_possible |= key is _same_words and is_hinted and _lie_in_few_folders(paths)
    return Pairs(dict.fromkeys(images), seconds, [first], is_exact=False, is_possible=is_possible)


def _parted(
    paths: list[str], called: tuple[str, ...], unread: list[str]
) -> tuple[list[str], list[str]]:
    """The images, and the second files."""
    named = list(zip(paths, called, strict=True))
    images = [path for path, name in named if not name and not is_array(path)]
    return images, [path for path, name in named if name and name not in unread]


def _kinds(paths: list[str], called: tuple[str, ...]) -> list[str]:
    """A name for each kind of second file, masks first.

    `TR/TR-Mask` and `TE/TE-Mask` hold one kind. Neighbours hold two.
    """
    first, *names = sorted(set(called) - {""}, key=_masks_first)
    places: dict[str, set[str]] = {}
    for path, name in zip(paths, called, strict=True):
        places.setdefault(name, set()).add(_place(path.rpartition("/")[0]))
    return [first, *(x for x in names if _kind(x) != _kind(first) and places[x] & places[first])]


def _lie_in_few_folders(paths: list[str]) -> bool:
    return len({os.path.basename(os.path.dirname(path)) for path in paths}) <= _FEW


def is_array(path: str) -> bool:
    return path.endswith(".npy")


@functools.lru_cache(1 << 12)
def _place(folder: str) -> str:
    """The folders above the first that hints at masks."""
    return "/".join(itertools.takewhile(lambda name: not _hinting(name), folder.split("/")))


def _masks_first(name: str) -> tuple[bool, str, str]:
    is_other = bool(meaning(name) & {"depth", *TARGET_WORDS})
    return is_other, SPLIT_WORD.sub("", "".join(tokens(name))), name


def _stem(path: str) -> str:
    return stem_of(path.rpartition("/")[2].removesuffix(".npy"))


def _called(paths: list[str]) -> Iterator[list[str]]:
    """For each file, the name that calls it a second file, or ""."""
    folders = [path.rpartition("/")[0] for path in paths]
    plain = [folder_of(path, False).second for path in paths]
    endings = [found[1] if (found := MASK_ENDING.search(_stem(path))) else "" for path in paths]
    for hints in map(_hinting, folders), plain:
        yield [own or hint or end for own, hint, end in zip(plain, hints, endings, strict=True)]
    if len(set(folders)) <= _FEW:
        yield ["mask" if _hinting(_stem(path)) else "" for path in paths]


@functools.lru_cache(1 << 12)
def _hinting(path: str) -> str:
    """Those of its names that hold a word for masks."""
    return "/".join(name for name in path.split("/") if MASK_HINT.search(" ".join(tokens(name))))


def _kind(name: str) -> frozenset[str]:
    """`trainannot` and `valannot` are one."""
    return meaning(SPLIT_WORD.sub("", " ".join(tokens(name))))


def split_at(path: str) -> int | None:
    """By any of its folders, `valannot` too."""
    return _split_at(path.rpartition("/")[0])


@functools.lru_cache(1 << 12)
def _split_at(folder: str) -> int | None:
    return split_in(MASK_HINT.sub(" ", " ".join(tokens(folder))))


def _own_name(path: str) -> str:
    return MASK_ENDING.sub("", _stem(path))


def _same_place(paths: list[str], has_splits: bool) -> list[Hashable]:
    folders = [folder_of(path, has_splits) for path in paths]
    return [(x.split, x.others, _own_name(path)) for x, path in zip(folders, paths, strict=True)]


def _same_words(paths: list[str], has_splits: bool) -> list[Hashable]:
    return [(split_at(path), *_PARTS.findall(_own_name(path))) for path in paths]


def _same_middle(paths: list[str], has_splits: bool, parts: re.Pattern[str]) -> list[Hashable]:
    """Of `img_7_sat` among its like, only the 7 is left."""
    names = [tuple(parts.findall(_own_name(path))) for path in paths]
    start, end = (len(os.path.commonprefix([own[::way] for own in names])) for way in (1, -1))
    middles = (own[start : len(own) - end] or own for own in names)
    return list(zip(map(split_at, paths), middles, strict=True))


# What an image may have in common with its second file, the surest first.
_KEYS: tuple[Callable[[list[str], bool], list[Hashable]], ...] = (
    _same_place,
    _same_words,
    functools.partial(_same_middle, parts=_PARTS),
    # So that `7_training` and `8_test` are alike.
    functools.partial(_same_middle, parts=re.compile(r"\d+")),
)
