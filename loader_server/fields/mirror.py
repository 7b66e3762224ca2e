"""Which landmarks swap in a mirror: from a flag, from the points' names, or from a table.

A shape is an array of complex numbers, one for each point.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import location


def _nested(first: int, last: int) -> str:
    return " ".join(f"{first + step}-{last - step}" for step in range((last - first + 1) // 2))


_WFLW_OUTLINE = f"{_nested(0, 32)} 33-46 34-45 35-44 36-43 37-42 38-50 39-49 40-48 41-47"
SCHEMES = {
    "celeba5": (5, "0-1 3-4"),
    "dlib5": (5, "0-2 1-3"),
    "coco17": (17, " ".join(f"{left}-{left + 1}" for left in range(1, 17, 2))),
    "aflw19": (19, f"0-5 1-4 2-3 {_nested(6, 11)} 12-14 15-17"),
    "cofw29": (29, "0-1 2-3 4-6 5-7 8-9 10-11 12-14 13-15 16-17 18-19 22-23"),
    "ibug68": (
        68,
        f"{_nested(0, 16)} {_nested(17, 26)} {_nested(31, 35)} 36-45 37-44 38-43 39-42 40-47 41-46 "
        f"{_nested(48, 54)} {_nested(55, 59)} {_nested(60, 64)} 65-67",
    ),
    "wflw98": (
        98,
        f"{_WFLW_OUTLINE} {_nested(55, 59)} 60-72 61-71 62-70 63-69 64-68 65-75 66-74 67-73 "
        f"{_nested(76, 82)} {_nested(83, 87)} {_nested(88, 92)} 93-95 96-97",
    ),
    "lapa106": (
        106,
        f"{_WFLW_OUTLINE} {_nested(55, 65)} 66-79 67-78 68-77 69-76 70-75 71-82 72-81 73-80 74-83 "
        f"{_nested(84, 90)} {_nested(91, 95)} {_nested(96, 100)} 101-103 104-105",
    ),
}
_SIDES = (("left", "right"), ("right", "left"), ("l", "r"), ("r", "l"))
_ALONG_THE_MIDDLE = re.compile("spine|tail|neck|back|nose|head|body|thorax|abdomen|chin|beak|bill")
_PAIR = re.compile(r'[\[("]*([0-9]{1,9})"?\s*[\s,;-]\s*"?([0-9]{1,9})[\])",;\s]*')
_SAMPLES_FOR_THE_MEAN = 2000


@dataclass(frozen=True)
class Mirror:
    """`order[k]` is the point that takes place k. If that is unknown, `note` may say why."""

    scheme: str | None
    order: list[int] | None
    note: str = ""


def choose(
    flag: str | None,
    points: np.ndarray,
    labelled: np.ndarray,
    names: Sequence[str],
    read: Callable[[str], bytes] = lambda path: Path(path).read_bytes(),
) -> Mirror:
    """Return the pairs of the flag, or else of the names, or else of the table that fits."""
    count = points.shape[1]
    if flag is not None or count == 1:
        return from_flag(flag or "none", count, read)
    mean, samples = _mean_shape(points, labelled)
    tables = {name: table_order(name) for name, (size, _) in SCHEMES.items() if size == count}
    if len(names) == count and (named := _from_names(names)):
        same = next((name for name, order in tables.items() if order == named), None)
        # Seen from the side, a nose is far from the middle. So the shape only judges the points
        # whose names could hide a pair, such as mouth_1 and mouth_2.
        unpaired = [name if named[index] == index else "" for index, name in enumerate(names)]
        if same or _fits(_misses(mean, named) * _may_be_pairs(unpaired), samples):
            return Mirror(same or "names", named)
    misses = {name: _misses(mean, order) for name, order in tables.items()}
    fitting = [name for name in tables if _fits(misses[name], samples)]
    best = min(fitting, key=lambda name: misses[name].sum(), default=None)
    return Mirror(best, tables[best] if best else None)


def from_flag(flag: str, count: int, read: Callable[[str], bytes]) -> Mirror:
    """Return the pairs that `--landmark-scheme` names. `read` gives the bytes of a file."""
    if flag == "none":
        return Mirror(flag, list(range(count)))
    if flag in SCHEMES:
        if SCHEMES[flag][0] != count:
            raise LoaderError(
                f"--landmark-scheme {flag} is for {SCHEMES[flag][0]} points, and the data has "
                f"{count}. Give a file with a pair on each line, or none."
            )
        return Mirror(flag, table_order(flag))
    try:
        text = read(flag).decode("utf-8-sig")
    except (OSError, ValueError):
        raise LoaderError(
            f"--landmark-scheme {printable(flag)} is no file of UTF-8 text. Give one, or one of "
            f"{', '.join(SCHEMES)}, none."
        ) from None
    return Mirror("file", _parse_pairs(text, flag, count))


def table_order(name: str) -> list[int]:
    count, pairs = SCHEMES[name]
    return _parse_pairs(pairs.replace(" ", "\n"), name, count)


def _parse_pairs(text: str, file: str, count: int) -> list[int]:
    order = list(range(count))
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line.strip(',;" \t') or line.startswith("#"):
            continue
        match = _PAIR.fullmatch(line)
        if not match or max(pair := [int(match[1]), int(match[2])]) >= count:
            raise LoaderError(
                f"{location(file, number)}: write two point numbers from 0 to {count - 1}, as in "
                "'0 1'."
            )
        left, right = pair
        if order[left] not in pair or order[right] not in pair:
            raise LoaderError(
                f"{location(file, number)}: a point is in another pair too. Remove one."
            )
        order[left], order[right] = right, left
    return order


def _from_names(names: Sequence[str]) -> list[int] | None:
    places = {name.lower(): index for index, name in enumerate(names)}
    if len(places) != len(names):
        return None
    order = []
    for name, index in places.items():
        partner = next((places[other] for other in _other_sides(name) if other in places), index)
        if partner == index and ("left" in name or "right" in name):
            return None
        order.append(partner)
    unchanged = list(range(len(names)))
    return order if order != unchanged and [order[to] for to in order] == unchanged else None


def _other_sides(name: str) -> Iterator[str]:
    for side, opposite in _SIDES:
        for match in re.finditer(side, name):
            yield name[: match.start()] + opposite + name[match.end() :]


def _may_be_pairs(names: Sequence[str]) -> list[bool]:
    """Return for each name whether it has no word, or shares one. An empty name does neither."""
    words = [set(re.findall(r"[^\W\d_]{3,}", name.lower())) for name in names]
    uses = Counter(word for name_words in words for word in name_words)
    return [
        bool(name)
        and not _ALONG_THE_MIDDLE.search(name.lower())
        and (not name_words or any(uses[word] > 1 for word in name_words))
        for name, name_words in zip(names, words, strict=True)
    ]


def _misses(mean: np.ndarray, order: list[int]) -> np.ndarray:
    """Return how far each point of the mirrored and reordered mean lies from that of the mean."""
    return np.abs(_turned_to(-mean.conj()[order], mean) - mean)


def _fits(misses: np.ndarray, samples: int) -> bool:
    # A few faces may all look to one side. The mean of many is symmetric in every point.
    slack, overall = 1 / np.sqrt(samples), np.sqrt(np.mean(misses**2))
    return bool(overall < 0.12 + 0.4 * slack and misses.max() < 0.15 + 1.2 * slack)


def _mean_shape(points: np.ndarray, labelled: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the mean of the best-labelled samples, and how many there were."""
    if not len(points):
        return np.zeros(points.shape[1], complex), 1
    counts = labelled.sum(axis=1)
    rows = np.flatnonzero(counts >= 0.9 * counts.max())
    rows = rows[:: len(rows) // _SAMPLES_FOR_THE_MEAN + 1]
    known = labelled[rows]
    shapes = _normalized(points[rows] @ np.array([1, 1j]), known)
    mean = shapes[0]
    for _ in range(3):
        mean = _turned_to(shapes, mean).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    return _normalized(mean, known.sum(axis=0) > 0), len(rows)


def _normalized(shapes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Centre each shape, and give it a root mean square radius of 1. Unknown points become 0."""
    count = np.maximum(known.sum(axis=-1, keepdims=True), 1)
    centred = (shapes - (shapes * known).sum(axis=-1, keepdims=True) / count) * known
    size = np.sqrt((np.abs(centred) ** 2).sum(axis=-1, keepdims=True) / count)
    return centred / np.maximum(size, 1e-9)


def _turned_to(shapes: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Rotate each shape to lie closest to the model."""
    overlap = (shapes.conj() * model).sum(axis=-1, keepdims=True)
    return shapes * np.exp(1j * np.angle(overlap))
