"""Tell from their names which columns make a point or a box, or might."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from loader_client.protocol.fields import BOXES
from loader_server.sources.column_names import tokens, words
from loader_server.sources.mapping.columns import Column, flags_for, unclear
from loader_server.sources.mapping.roles import Roles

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
_VISIBILITIES = [[word] for word in _AXIS_WORDS[2:]]
_AXES = {"col": "x", "column": "x", "row": "y"}
_CENTRES = {"cx": "x centre", "cy": "y centre", "xc": "x centre", "yc": "y centre"}
_LETTERS = {"l": "left", "t": "top", "r": "right", "b": "bottom"}
_SIDE = re.compile(r"[xy]|min|max|left|top|right|bottom|centre|width|height|scale|\d+")
# A point of such a name may be a box's corner.
_CORNER = re.compile(r"(?:\b|_)(b?box|m(in|ax)|start|end|tl|br|(top|bottom)_(left|right))(?:\b|_)")
# A name with one of the first words holds coordinates, unless it also has one of the second.
_PLACES = {"x", "y", "box", "left", "top", "right", "bottom", "centre", "point", "polygon", "coord"}
_ABOUT_PLACES = {"id", "size", "area", "score", "scores", "conf", "confidence", "label", "count"}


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


def _split_name(name: str) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the words that say which box a column belongs to, and those that say its side."""
    parts = " ".join(
        _CENTRES.get(word, word) for word in words(_LETTERS.get(name.lower(), name))
    ).split()
    sides = frozenset(filter(_SIDE.fullmatch, parts))
    return tuple(part for part in parts if part not in sides), sides


def find_boxes(names: Mapping[int, str]) -> Iterator[Box]:
    """Yield each box that these columns spell, and last a box that only its axes tell."""
    sides = {index: _split_name(name)[1] for index, name in names.items()}
    for slots, form in ((x, form) for form, ways in _BOXES.items() for x in ways.split(", ")):
        found = [[i for i in sides if sides[i] == _split_name(slot)[1]] for slot in slots.split()]
        if all(found):
            # A file may have the image's width too. The box's own stands nearer.
            middle = found[0][0] + 1.5
            yield Box([min(x, key=lambda index: abs(index - middle)) for x in found], slots, form)
    paired = [index for point in find_points(names) for index in point.columns]
    if paired and len(names) == 4:
        others = [index for index in names if index not in paired]
        yield Box(paired + others, "", "" if others else "xyxy")


def give_box(roles: Roles) -> None:
    """Find a box among the columns that share a prefix, or else in a list of four numbers."""
    groups: dict[tuple[str, ...], dict[int, str]] = {}
    for column in roles.free("number"):
        groups.setdefault(_split_name(column.name)[0], {})[column.number - 1] = column.name
    for prefix in sorted(groups, key=lambda prefix: ("box" not in prefix, len(prefix))):
        if not roles.having("box", BOXES):
            is_called = "box" in prefix or roles.flags.groups_boxes
            roles.give(_box_among(roles, groups[prefix], is_called), "box", "the names say so")
    if any(column.words == ("scale",) for column in roles.having("box")):
        repeated = [column for column in roles.free() if column.words == ("box", "size")]
        roles.give(repeated, "skip", "HRNet's scale says the same")
    listed = [x for x in roles.free("numbers") if "box" in x.words and x.parsed[0].shape[1] == 4]
    roles.give([] if roles.having("box", BOXES) else listed[:1], "box", "its name says so")


def _box_among(roles: Roles, names: Mapping[int, str], is_called: bool) -> list[Column]:
    """Return a box's columns, or none. Unless a box `is_called` for, some could be points."""
    has_more_points = sum(point.name[-1:].isdigit() for point in find_points(names)) > 2
    for box in find_boxes(names):
        columns = [roles.columns[index] for index in box.columns]
        is_numbered = re.search(r"\d", box.slots)
        if not box.slots or is_numbered and has_more_points:
            continue
        could_be_points = is_numbered and box.form == "xyxy" and not is_called
        if could_be_points and not roles.flags.format:
            raise unclear(columns, "could be a box or two points", "box", "landmarks")
        is_size_first = box.slots == "x y w h" and box.columns[2] < box.columns[0]
        return [] if could_be_points or is_size_first and not is_called else columns
    return []


def give_points(roles: Roles) -> None:
    """Find pairs of x and y, or else a list of points. A flagged x brings its y along."""
    listed = [column for column in roles.free("numbers") if "point" in column.words]
    columns = roles.free("number", "truth", "blank") + listed + roles.having("landmarks")
    paired, found = [], []
    for point in find_points(dict(enumerate(column.name for column in columns))):
        axes = [columns[index] for index in point.columns]
        is_plain = "x" in tokens(axes[0].name) and not _CORNER.search(point.name)
        paired += axes
        found += axes if is_plain or not roles.given.keys().isdisjoint(axes) else []
    sizes = [x for x in roles.free("number") if {"width", "height"} & {*x.words[-1:]}]
    sizes = [column for column in sizes if "image" not in column.words]
    if paired and len(paired) == len(sizes) and not roles.having("box", "landmarks"):
        as_points = f"{flags_for(paired, 'landmarks')} {flags_for(sizes, 'values')}"
        as_box = ["box"] if len(paired) == 2 else []
        raise unclear(paired + sizes, "could be boxes, or points and sizes", *as_box, as_points)
    if any(column.kind in ("number", "numbers") for column in found):
        roles.give((x for x in found if x not in roles.given), "landmarks", "the names say x and y")
    elif not roles.having("landmarks", BOXES):
        called = [x for x in roles.free("numbers", "lists") if _is_place(x) and "point" in x.words]
        roles.give(called[:1], "landmarks", "it is a list that is called points")


def _is_place(column: Column) -> bool:
    is_about = not _ABOUT_PLACES.isdisjoint(column.words) or "vis" in column.name.lower()
    return not _PLACES.isdisjoint(column.words) and not is_about and "z" not in column.words


def refuse_others(roles: Roles) -> None:
    """Refuse numbers that no rule has taken, if their names say that they may be coordinates."""
    numbers = roles.free("number")
    pairs = find_points(dict(enumerate(column.name for column in numbers)))
    doubted = {numbers[index] for point in pairs for index in point.columns}
    series = [column for column in numbers if column.name[-1:].isdigit()]
    if sum(column.known.max(initial=0) > 10 for column in series) >= 4:
        doubted.update(series)
    places = [x for x in numbers if (x in doubted or _is_place(x)) and not x.holds_only(-1, 0, 1)]
    # One number is no place, unless it is an axis that the points or the box have left over.
    is_left_over = roles.having("box", "landmarks") and any({"x", "y"} & {*x.words} for x in places)
    if len(places) < 2 and not is_left_over:
        places = _listed_places(roles)
    if places:
        raise unclear(
            places, "may hold coordinates, which no op would move", *fitting_roles(places)
        )
    seen = [x for x in roles.free("numbers", "lists") if tokens(x.name)[-1:] in _VISIBILITIES]
    if seen and roles.having("landmarks"):
        cause = "may say which points are visible, which we read only as each point's third number"
        raise unclear(seen, cause, "skip", "values")


def _listed_places(roles: Roles) -> list[Column]:
    """Return lists of x and of y, or else the first list that is called a place."""
    lists = roles.free("numbers", "lists")
    for point in find_points(dict(enumerate(column.name for column in lists))):
        return [lists[index] for index in point.columns]
    return [column for column in lists if _is_place(column)][:1]


def fitting_roles(columns: list[Column]) -> list[str]:
    """Return the roles that so many numbers could have."""
    count = sum(column.parsed[0].shape[1] for column in columns)
    if any(column.parsed[1].any() and column.kind != "number" for column in columns):
        return ["skip"]  # Its cells differ in length.
    fits = {"box": count == 4 and len(columns) != 2, "landmarks": count % 2 == 0, "values": True}
    return [role for role in fits if fits[role]]
