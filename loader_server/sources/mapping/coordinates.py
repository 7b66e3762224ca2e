"""Which columns make a point or a box, by the words of their names."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from loader_server.sources.column_names import tokens, words

Names = Mapping[int, str]
_AXES = (("x",), ("y",), ("visible",))
# Words of a box's column that say nothing about which box it is.
_FILLERS = frozenset(
    ("box", "px", "pixel", "pixels", "coord", "pos", "norm", "normalized", "normalised", "rel")
) | {"%", "pct", "percent", "corner"}
_OTHER_WORDS = {"col": "x", "row": "y", "l": "left", "t": "top", "r": "right", "b": "bottom"}
_OTHER_WORDS |= {"start": "1", "end": "2", "c": "centre"}
_MAY_BE_SLOTS = frozenset(("row", "col", "start", "end", "c"))
# What each column of a box may be called.
_SLOTS = {
    frozenset(spelling.split()): slot
    for slot, spellings in {
        "x": "x",
        "y": "y",
        "left": "left, x left, x min, x top left",
        "top": "top, y top, y min, y top left",
        "right": "right, x right, x max, x bottom right",
        "bottom": "bottom, y bottom, y max, y bottom right",
        "cx": "x centre",
        "cy": "y centre",
        "w": "width",
        "h": "height",
        "scale": "scale",
        "cw": "centre width",
        "ch": "centre height",
        **{f"{axis}{count}": f"{axis} {count}" for axis in "xy" for count in "0123"},
    }.items()
    for spelling in spellings.split(", ")
}
# The slots of each way to write a box, its form, and a slot which shows that these are points.
HRNET = "scale and centre"
_BOXES = (
    ("left top right bottom", "xyxy", ""),
    ("left top w h", "xywh", ""),
    ("cx cy w h", "cxcywh", ""),
    ("x y w h", "xywh", ""),
    ("x0 y0 w h", "xywh", "x1"),
    ("x1 y1 w h", "xywh", "x2"),
    ("x0 y0 x1 y1", "xyxy", "x2"),
    ("x1 y1 x2 y2", "xyxy", "x0 x3"),
    ("x y x1 y1", "xyxy", "x0 x2"),
    ("x y x2 y2", "xyxy", "x1 x3"),
    ("scale cw ch", HRNET, ""),
)


class Point(NamedTuple):
    """The indices of its columns."""

    name: str
    x: int
    y: int
    visibility: int | None = None

    @property
    def columns(self) -> list[int]:
        return [self.x, self.y] if self.visibility is None else [self.x, self.y, self.visibility]


class Box(NamedTuple):
    """Its columns in the order of its `form`, which is a value of `--assume box`, or `HRNET`."""

    columns: list[int]
    slots: str
    form: str

    @property
    def is_numbered(self) -> bool:
        """As `x1, y1, x2, y2` are, which could be two points."""
        return self.form == "xyxy" and self.slots[0] == "x"


def _by_word(name: str) -> Iterator[tuple[str, str]]:
    as_axes = [{"col": "x", "column": "x", "row": "y"}.get(part, part) for part in tokens(name)]
    for parts in (tokens(name), words(name), as_axes):
        axes = [at for at, part in enumerate(parts) if words(part) in _AXES]
        if len(axes) == 1:
            yield "_".join([*parts[: axes[0]], *parts[axes[0] + 1 :]]), words(parts[axes[0]])[0]
            return


def _by_letter(name: str) -> Iterator[tuple[str, str]]:
    """For names without separators, where any x may be the axis."""
    name = "_".join(tokens(name))[:200]
    for found in reversed(list(re.finditer(r"[xy]|v(is(ible|ibility)?)?", name))):
        yield name[: found.start()] + name[found.end() :], words(found[0])[0]


def find_points(names: Names) -> list[Point]:
    """The pairs of columns whose names differ in their axis alone."""
    points, free = [], dict(names)
    for spelling in (_by_word, _by_letter):
        named: dict[str, dict[str, int]] = {}
        for at, name in free.items():
            for stem, axis in spelling(name):
                named.setdefault(stem, {}).setdefault(axis, at)
        for name, axes in named.items():
            if axes.keys() >= {"x", "y"} and free.keys() >= {*axes.values()}:
                points.append(Point(name, axes["x"], axes["y"], axes.get("visible")))
                for at in axes.values():
                    del free[at]
    points.sort(key=lambda point: min(point.x, point.y))
    stems = [re.fullmatch(r"(\D*)(\d{1,9})", point.name) for point in points]
    if all(stems) and len({stem[1] for stem in stems if stem}) == 1:
        points.sort(key=lambda point: int(re.sub(r"\D", "", point.name)))
    return points


def _slot_of(name: str) -> tuple[tuple[str, ...], str] | None:
    """The words that tell its box from others, and its slot there."""
    own = [word for word in words(name) if word not in _FILLERS]
    if len(own) >= 8:
        return None
    # Where `row` or `start` is left over, it may be a part of the slot.
    as_written = (each for each in _runs(own) if _MAY_BE_SLOTS.isdisjoint(each[0]))
    respelled = _runs([_OTHER_WORDS.get(word, word) for word in own])
    return next(itertools.chain(as_written, respelled), None)


def _runs(parts: list[str]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each run of words that spells a slot, the longest first: `left_hand_xmin` has two."""
    for length in range(len(parts), 0, -1):
        for start in range(len(parts) - length + 1):
            if slot := _SLOTS.get(frozenset(parts[start : start + length])):
                yield (*parts[:start], *parts[start + length :]), slot


def _slots_of(name: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Without separators, any end of the name may be the slot: `facex`, `facewidth`."""
    if found := _slot_of(name):
        yield found
    glued = "".join(tokens(name))
    for cut in range(1, len(glued)) if name.isalnum() and len(glued) < 40 else ():
        for part, rest in (glued[cut:], glued[:cut]), (glued[:cut], glued[cut:]):
            if len(rest) > 2 and (found := _slot_of(part)) and not found[0]:
                yield (rest, "glued"), found[1]


def find_boxes(names: Names) -> Iterator[Box]:
    """Each set of columns that spells a box, the plainest first."""
    groups: dict[tuple[str, ...], dict[str, list[int]]] = {}
    for at, name in names.items():
        for others, slot in _slots_of(name):
            groups.setdefault(others, {}).setdefault(slot, []).append(at)
    for slots, form, against in _BOXES:
        for group in (groups[key] for key in sorted(groups, key=len)):
            if group.keys() >= set(slots.split()) and group.keys().isdisjoint(against.split()):
                first = max(group[slots.split()[0]], key=lambda at: "box" in words(names[at]))
                yield Box(
                    [_beside(first, group[slot], names) for slot in slots.split()], slots, form
                )


def _beside(first: int, candidates: list[int], names: Names) -> int:
    """A file may have the image's width too. The box's is called like it, or stands nearer."""

    def distance(at: int) -> tuple[bool, float]:
        return ("box" in words(names[at])) != ("box" in words(names[first])), abs(at - first - 1.5)

    return min(candidates, key=distance)
