"""Pairs whose names don't say so, such as `hazy/7.png` and `clear/7.png`, told by their pixels.

Class folders often number their files alike, so names only give the candidates. Twins have one
shape, and show one scene, or one is a picture and the other a mask, a depth or the like.
"""

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from loader_server.codecs.errors import BadImage
from loader_server.sources.readers import Files
from loader_server.sources.roots import stem_of
from loader_server.sources.table import spread

# More files of one number, or in one folder, are a class's and no scene's.
_MOST_VERSIONS = 12
_LOOKED_AT, _WAYS_TRIED, _SIDE = 8, 4, 24
_PARTS = re.compile(r"\d+|[^\W\d_]+")
_NUMBER = re.compile(r"\d+")

Pair = tuple[str, str]


class _Look(NamedTuple):
    """`edges` are those of a thumbnail, as a vector of length 1. `sort` is what it may hold."""

    aspect: float
    edges: np.ndarray
    sort: Literal["picture", "grey", "mask", "measurements"]


def find(root: str, paths: list[str]) -> Pair | None:
    """One pair, if most candidates of its sort are twins."""
    for pairs in _candidates(paths):
        with contextlib.suppress(BadImage):
            looks = [(_look(f"{root}/{one}"), _look(f"{root}/{other}")) for one, other in pairs]
            if _are_twins(looks):
                return pairs[0]
    return None


def _number(path: str) -> str:
    """The first in its name, or else the name's first word."""
    stem = stem_of(os.path.basename(path))
    found = _NUMBER.search(stem) or _PARTS.search(stem)
    return found[0] if found else stem


def _name(path: str) -> str:
    """Without a scale, such as `x4`."""
    return re.sub(r"[_-]?[xX]\d$", "", stem_of(os.path.basename(path)))


def _numbers(path: str) -> str:
    return " ".join(_NUMBER.findall(_name(path))) or path


def _place(path: str) -> str:
    """Its number in its folder's folder: each split may count from 1."""
    return f"{os.path.dirname(os.path.dirname(path))}/{_number(path)}"


def _groupings(paths: list[str]) -> Iterator[list[list[str]]]:
    """Ways to gather the files that may belong together."""
    for key in (_name, stem_of, _numbers, _number, _place):
        yield _grouped(paths, key)
    yield (folders := _grouped(paths, os.path.dirname))
    # Two cameras' files have their own times or counts, and only their order in common.
    if len(folders) == 2 and len(folders[0]) == len(folders[1]):
        yield [list(pair) for pair in zip(*folders, strict=True)]


def _grouped(paths: list[str], key: Callable[[str], str]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(key(path), []).append(path)
    return list(groups.values())


def _candidates(paths: list[str]) -> Iterator[list[Pair]]:
    """A few pairs from all over the folder, whose paths all differ in the same way."""
    tried: set[Pair] = set()
    for groups in _groupings(paths):
        small = [group for group in groups if 1 < len(group) <= _MOST_VERSIONS]
        if sum(map(len, small)) <= len(paths) / 2:
            continue
        chosen = [small[at] for at in spread(len(small), _LOOKED_AT)]
        ways = [{_difference(*pair): pair for pair in itertools.combinations(x, 2)} for x in chosen]
        for way, count in Counter(itertools.chain(*ways)).most_common(_WAYS_TRIED):
            if count > max(len(chosen) / 2, 1) and way not in tried:
                tried.add(way)
                yield [own[way] for own in ways if way in own]


def _difference(one: str, other: str) -> Pair:
    """The words that each path has alone. Without any, two files only differ in a count."""
    own, theirs = (
        Counter(
            _PARTS.findall(path.replace(_name(path), "") if _name(one) == _name(other) else path)
        )
        for path in (one, other)
    )
    words = [[x for x in each if not x.isdigit()] for each in (own - theirs, theirs - own)]
    return (" ".join(words[0]), " ".join(words[1])) if any(words) else (one, other)


def _look(file: str) -> _Look:
    import cv2

    from loader_server.codecs import images

    data = Files().read(os.fsencode(file))
    if (header := images.read_header(data)).is_wide_grey:
        grey, is_grey = np.nan_to_num(images.decode_values(data), posinf=0, neginf=0), True
    else:
        pixels = images.decode(data)
        grey, is_grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), images.is_grey(pixels)
    small = cv2.resize(grey.astype(np.float32), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    edges = np.concatenate([np.diff(small, axis=axis).ravel() for axis in (0, 1)])
    edges -= edges.mean()
    aspect, edges = grey.shape[1] / len(grey), edges / (np.linalg.norm(edges) + 1e-6)
    if header.is_wide_grey:
        return _Look(aspect, edges, "measurements")
    counts = np.sort(np.bincount(grey.ravel()))[::-1]
    if counts[:16].sum() > 0.95 * grey.size and (grey[:, 1:] == grey[:, :-1]).mean() > 0.8:
        return _Look(aspect, edges, "mask")
    return _Look(aspect, edges, "grey" if is_grey else "picture")


def _are_twins(looks: list[tuple[_Look, _Look]]) -> bool:
    if any(abs(one.aspect / other.aspect - 1) > 0.02 for one, other in looks):
        return False
    ((sorts, count),) = Counter((one.sort, other.sort) for one, other in looks).most_common(1)
    if sorts[0] != sorts[1] and count >= 0.75 * len(looks):
        return True
    # Aligned faces all look alike, so a pair must look more alike than strangers do.
    ones, others = (np.array([look.edges for look in side]) for side in zip(*looks, strict=True))
    likeness = np.abs(ones @ others.T)
    strangers = likeness[~np.eye(len(looks), dtype=bool)].mean()
    return bool(np.median(likeness.diagonal()) > strangers + 0.4 * (1 - strangers) + 0.01)
