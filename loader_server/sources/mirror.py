"""Which landmarks swap in a mirror: from a flag, from the points' names, or from a table."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LANDMARKS
from loader_server.sources import shapes
from loader_server.sources.rows import cells, text
from loader_server.sources.table import Table, location
from loader_server.storage import tree


def _nested(first: int, last: int) -> str:
    return " ".join(f"{first + at}-{last - at}" for at in range((last - first + 1) // 2))


_WFLW_OUTLINE = f"{_nested(0, 32)} 33-46 34-45 35-44 36-43 37-42 38-50 39-49 40-48 41-47"
SCHEMES = {
    "celeba5": (5, "0-1 3-4"),
    "dlib5": (5, "0-2 1-3"),
    "coco17": (17, " ".join(f"{at}-{at + 1}" for at in range(1, 17, 2))),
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
_SIDES = (("left", "right"), ("l", "r"))
_ALONG_THE_MIDDLE = re.compile("spine|tail|neck|back|nose|head|body|thorax|abdomen|chin|beak|bill")


@dataclass(frozen=True)
class Mirror:
    """`order[k]` is the point that takes place k. Without a scheme, `note` may suggest one."""

    scheme: str | None
    order: list[int] | None
    note: str = ""


def of_table(flag: str | None, table: Table) -> Mirror:
    """For its landmarks, or else for its boxes' points."""
    key = "landmarks" if "landmarks" in table.columns else BOX_LANDMARKS
    names = table.names.get(key, [])
    if flag is None and table.mirror_order:
        return Mirror("file", table.mirror_order)
    if flag is None and not names and table.assumed.all().get("skeleton") == "all":
        return Mirror(None, None, "Its skeletons differ: --assume skeleton=NAME reads one of them.")
    if key in table.columns or table.boxes is None:
        return choose(flag, table.columns[key], table.columns["labelled"], names)
    return choose(flag, table.boxes.records["points"], table.boxes.records["labelled"], names)


def choose(flag: str | None, points: np.ndarray, labelled: np.ndarray, names: list[str]) -> Mirror:
    count = points.shape[1]
    if flag == "none" or flag is None and count == 1:
        return Mirror("none", list(range(count)))
    mean, samples = shapes.mean_shape(points, labelled)
    if flag is None:
        return _guess(mean, samples, names)
    order, note = _from_flag(flag, count), ""
    if not _fits(mean, order, samples):
        note = (
            f"The pairs of --landmark-scheme {printable(flag)} don't mirror this data's mean "
            "shape. Look at `loader-server preview`."
        ) + (" If they are right, give them as a file." if flag in SCHEMES else "")
    return Mirror(flag if flag in SCHEMES else "file", order, note)


def _guess(mean: np.ndarray, samples: int, names: list[str]) -> Mirror:
    """By the names, or else by the table that fits the mean shape of that many samples."""
    tables = {name: table_order(name) for name, (size, _) in SCHEMES.items() if size == len(mean)}
    if len(names) == len(mean) and (named := _from_names(names)):
        same = next((name for name, order in tables.items() if order == named), None)
        # Seen from the side, a nose is far from the middle. So the shape only judges the points
        # whose names could hide a pair, such as mouth_1 and mouth_2.
        unpaired = [name if named[at] == at else "" for at, name in enumerate(names)]
        if same or _fits(mean, named, samples, _may_be_pairs(unpaired)):
            return Mirror(same or "names", named)
    if fitting := [name for name, order in tables.items() if _fits(mean, order, samples)]:
        best = min(fitting, key=lambda name: _misses(mean, tables[name]).sum())
        return Mirror(best, tables[best])
    return Mirror(None, None, _suggestion(mean, names))


def table_order(name: str) -> list[int]:
    count, pairs = SCHEMES[name]
    order = list(range(count))
    for pair in pairs.split():
        left, right = map(int, pair.split("-"))
        order[left], order[right] = right, left
    return order


def _from_flag(flag: str, count: int) -> list[int]:
    if flag in SCHEMES:
        if SCHEMES[flag][0] != count:
            raise LoaderError(
                f"--landmark-scheme {flag} is for {SCHEMES[flag][0]} points, and the data has "
                f"{count}. Give a file with a pair on each line, or none."
            )
        return table_order(flag)
    if not tree.exists(flag):
        raise LoaderError(
            f"--landmark-scheme {printable(flag)} is no file. Give one, or one of "
            f"{', '.join(SCHEMES)}, none."
        )
    order = list(range(count))
    for line, row in text.read_rows(flag):
        written = cells.filled(re.sub(r"(?<=\d)\s*-\s*(?=\d)", " ", row))
        pair = [int(cell) for cell in written if re.fullmatch("[0-9]{1,9}", cell)]
        if len(written) != 2 or len(pair) != 2 or max(pair) >= count:
            raise LoaderError(
                f"{location(flag, line)}: write two point numbers from 0 to {count - 1}, as in "
                "'0 1'."
            )
        left, right = pair
        if order[left] not in pair or order[right] not in pair:
            raise LoaderError(
                f"{location(flag, line)}: a point is in another pair too. Remove one."
            )
        order[left], order[right] = right, left
    return order


def _from_names(names: list[str]) -> list[int] | None:
    places = {name.lower(): at for at, name in enumerate(names)}
    if len(places) != len(names):
        return None
    order = list(range(len(names)))
    for name, at in places.items():
        partner = next((places[other] for other in _other_sides(name) if other in places), None)
        if partner is None and ("left" in name or "right" in name):
            return None
        order[at] = at if partner is None else partner
    swaps = order != list(range(len(names))) and all(order[to] == at for at, to in enumerate(order))
    return order if swaps else None


def _other_sides(name: str) -> Iterator[str]:
    for pair in _SIDES:
        for this, that in (pair, pair[::-1]):
            for found in re.finditer(this, name):
                yield name[: found.start()] + that + name[found.end() :]


def _may_be_pairs(names: list[str]) -> np.ndarray:
    """For each name, whether it says too little, or shares a word with another. "" does neither."""
    words = [re.findall(r"[^\W\d_]{3,}", name.lower()) for name in names]
    uses = Counter(word for own in words for word in set(own))
    return np.array(
        [
            bool(name)
            and not _ALONG_THE_MIDDLE.search(name.lower())
            and (not own or any(uses[word] > 1 for word in own))
            for name, own in zip(names, words, strict=True)
        ]
    )


def _misses(mean: np.ndarray, order: list[int]) -> np.ndarray:
    """How far each point of the mirrored, reordered mean lies from the mean's own."""
    return np.abs(shapes.turned_to(-mean.conj()[order], mean) - mean)


def _fits(
    mean: np.ndarray, order: list[int], samples: int, among: np.ndarray | bool = True
) -> bool:
    # A few faces may all look to one side. The mean of many is symmetric in every point.
    misses, slack = _misses(mean, order) * among, 1 / np.sqrt(samples)
    overall = np.sqrt(np.mean(misses**2))
    return bool(overall < 0.12 + 0.4 * slack and misses.max() < 0.15 + 1.2 * slack)


def _suggestion(mean: np.ndarray, names: list[str]) -> str:
    if len(mean) > 500:
        return ""
    best: tuple[float, list[int]] = (0.12, [])
    for angle in sorted(np.linspace(-np.pi, np.pi, 181), key=abs):
        distances = np.abs((-mean.conj() * np.exp(1j * angle))[:, None] - mean)
        order = distances.argmin(axis=1)
        miss = float(np.sqrt(np.mean(distances.min(axis=1) ** 2)))
        if miss < best[0] - 1e-3 and (order[order] == np.arange(len(mean))).all():
            best = (miss, order.tolist())
    swapped = (name for at, (name, to) in enumerate(zip(names, best[1], strict=False)) if at != to)
    if any(_ALONG_THE_MIDDLE.fullmatch(name.lower()) for name in swapped):
        return ""
    pairs = " ".join(f"{at}-{to}" for at, to in enumerate(best[1]) if at < to)
    return f"The data's mean shape suggests these pairs: {pairs}." if pairs else ""
