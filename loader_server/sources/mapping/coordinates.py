"""Tell from their names which columns make a point or a box."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from loader_server.sources.column_names import tokens, words

HRNET = "scale and centre"
# These are the ways to name a box's columns, in the order of its form.
_BOXES = {
    "xmin ymin xmax ymax": "xyxy",
    "left top right bottom": "xyxy",
    "left top w h": "xywh",
    "xmin ymin w h": "xywh",
    "cx cy w h": "cxcywh",
    "x y w h": "xywh",
    "x0 y0 x1 y1": "xyxy",
    "x1 y1 x2 y2": "xyxy",
    "x y x1 y1": "xyxy",
    "x y x2 y2": "xyxy",
    "x0 y0 w h": "xywh",
    "x1 y1 w h": "xywh",
    "scale center_w center_h": HRNET,
}
_AXES = {"col": "x", "column": "x", "row": "y"}
_CENTRES = {"cx": "x centre", "cy": "y centre", "xc": "x centre", "yc": "y centre"}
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
    for name in list(free):
        for before, after in ((name[: x.start()], name[x.end() :]) for x in re.finditer("x", name)):
            axes = (
                f"{before}{axis}{after}" for axis in ["x", "y", "v", "vis", "visible", "visibility"]
            )
            if name in free and f"{before}y{after}" in free:
                columns = [free.pop(axis) for axis in axes if axis in free][:3]
                points.append(Point("_".join(tokens(before + after)), columns))
    numbered = [re.fullmatch(r"(\D*)\d{1,9}", point.name) for point in points]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        return sorted(points, key=lambda point: int(re.sub(r"\D", "", point.name)))
    return sorted(points, key=lambda point: min(point.columns[:2]))


def split_name(name: str) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the words that say which box a column belongs to, and those that say its side."""
    parts = " ".join(_CENTRES.get(word, word) for word in words(name)).split()
    return tuple(x for x in parts if not _SIDE.fullmatch(x)), frozenset(
        filter(_SIDE.fullmatch, parts)
    )


def find_boxes(names: Mapping[int, str]) -> Iterator[Box]:
    """Yield each box that these columns spell, and last a box that only its axes tell."""
    sides = {index: split_name(name)[1] for index, name in names.items()}
    for slots, form in _BOXES.items():
        found = [[i for i in sides if sides[i] == split_name(slot)[1]] for slot in slots.split()]
        if all(found):
            # A file may have the image's width too. The box's own stands nearer.
            middle = found[0][0] + 1.5
            yield Box([min(x, key=lambda index: abs(index - middle)) for x in found], slots, form)
    if paired := [index for point in find_points(names) for index in point.columns]:
        others = [index for index in names if index not in paired]
        if len(names) == 4:
            yield Box(paired + others, "", "" if others else "xyxy")
