"""Tell from their names which columns make a point or a box."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from loader_server.sources.column_names import tokens, words

HRNET = "scale and centre"
# These are the ways to name a box's columns, in the order of its form.
_BOXES = {
    "xyxy": "xmin ymin xmax ymax, left top right bottom, x0 y0 x1 y1, x1 y1 x2 y2, x y x1 y1, "
    "x y x2 y2",
    "cxcywh": "cx cy w h",
    "xywh": "left top w h, xmin ymin w h, x y w h, x0 y0 w h, x1 y1 w h",
    HRNET: "scale center_w center_h",
}
_AXIS_WORDS = ("x", "y", "v", "vis", "visible", "visibility")
_AXES = {"col": "x", "column": "x", "row": "y"}
_CENTRES = {"cx": "x centre", "cy": "y centre", "xc": "x centre", "yc": "y centre"}
_LETTERS = {"l": "left", "t": "top", "r": "right", "b": "bottom"}
_SIDE = re.compile(r"[xy]|min|max|left|top|right|bottom|centre|width|height|scale|\d+")


class Point(NamedTuple):
    """`columns` are the indices of its x, its y and any visibility."""

    name: str
    columns: list[int]


class Box(NamedTuple):
    """Its columns are in the order of its `form`: a value of `--assume box`, `HRNET`, or none."""

    columns: list[int]
    slots: str
    form: str


def find_points(names: Mapping[int, str]) -> list[Point]:
    """Return the columns whose names differ in their axis alone, as points."""
    free = {"_".join(_AXES.get(x, x) for x in tokens(name)): i for i, name in names.items()}
    points = []
    for name, place in [(key, x.start()) for key in free for x in re.finditer("x", key)]:
        axes = [f"{name[:place]}{axis}{name[place + 1 :]}" for axis in _AXIS_WORDS]
        if axes[0] in free and axes[1] in free:
            columns = [free.pop(axis) for axis in axes if axis in free][:3]
            points.append(Point("_".join(tokens(name[:place] + name[place + 1 :])), columns))
    numbered = [re.fullmatch(r"(\D*)\d{1,9}", point.name) for point in points]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        return sorted(points, key=lambda point: int(re.sub(r"\D", "", point.name)))
    return sorted(points, key=lambda point: min(point.columns[:2]))


def split_name(name: str) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the words that say which box a column belongs to, and those that say its side."""
    parts = " ".join(
        _CENTRES.get(word, word) for word in words(_LETTERS.get(name.lower(), name))
    ).split()
    sides = frozenset(filter(_SIDE.fullmatch, parts))
    return tuple(part for part in parts if part not in sides), sides


def find_boxes(names: Mapping[int, str]) -> Iterator[Box]:
    """Yield each box that these columns spell, and last a box that only its axes tell."""
    sides = {index: split_name(name)[1] for index, name in names.items()}
    for slots, form in ((x, form) for form, ways in _BOXES.items() for x in ways.split(", ")):
        found = [[i for i in sides if sides[i] == split_name(slot)[1]] for slot in slots.split()]
        if all(found):
            # A file may have the image's width too. The box's own stands nearer.
            middle = found[0][0] + 1.5
            yield Box([min(x, key=lambda index: abs(index - middle)) for x in found], slots, form)
    paired = [index for point in find_points(names) for index in point.columns]
    if paired and len(names) == 4:
        others = [index for index in names if index not in paired]
        yield Box(paired + others, "", "" if others else "xyxy")
