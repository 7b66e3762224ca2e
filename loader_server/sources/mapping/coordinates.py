"""Tell from their names which columns make a point or a box, or might."""

import re
from collections.abc import Iterator, Sequence

from loader_client.protocol.fields import BOXES
from loader_server.sources.mapping.cells import NUMBER_LISTS
from loader_server.sources.mapping.columns import Columns, Series, flags_for, give, unclear
from loader_server.sources.notation import tokens, words

# These are the ways to name a box's columns, in the order of its form.
_BOXES = {
    "xyxy": "xmin ymin xmax ymax, left top right bottom, x0 y0 x1 y1, x1 y1 x2 y2, x y x1 y1, "
    "x y x2 y2",
    "cxcywh": "cx cy w h",
    "xywh": "left top w h, xmin ymin w h, x y w h, x0 y0 w h, x1 y1 w h",
    "hrnet": "scale center_w center_h",
}
_VISIBILITIES = ("v", "vis", "visible", "visibility")
_AXES = {"col": "x", "column": "x", "row": "y"}
_CENTRES = {"cx": "x centre", "cy": "y centre", "xc": "x centre", "yc": "y centre"}
_LETTERS = {"l": "left", "t": "top", "r": "right", "b": "bottom"}
_SIDE = re.compile(r"[xy]|min|max|left|top|right|bottom|centre|width|height|scale|\d+")
# A point of such a name may be a box's corner.
_CORNER = re.compile(r"(?:\b|_)(b?box|m(in|ax)|start|end|tl|br|(top|bottom)_(left|right))(?:\b|_)")
# A name with one of the first words holds coordinates, unless it also has one of the second.
_PLACES = {"x", "y", "box", "left", "top", "right", "bottom", "centre", "point", "polygon", "coord"}
_NO_PLACES = {"z", "id", "size", "area", "score", "scores", "conf", "confidence", "label", "count"}


def find_points(columns: Sequence[Series]) -> list[tuple[str, list[Series]]]:
    """Return the columns whose names differ in their axis alone, as each point's name and axes."""
    free = {"_".join(_AXES.get(x, x) for x in tokens(column.meaning)): column for column in columns}
    points = []
    for name, place in [(key, x.start()) for key in free for x in re.finditer("x", key)]:
        axes = [f"{name[:place]}{axis}{name[place + 1 :]}" for axis in ("x", "y", *_VISIBILITIES)]
        if axes[0] in free and axes[1] in free:
            found = [free.pop(axis) for axis in axes if axis in free][:3]
            points.append(("_".join(tokens(name[:place] + name[place + 1 :])), found))
    numbered = [re.fullmatch(r"(\D*)\d{1,9}", name) for name, _ in points]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        return sorted(points, key=lambda point: int(re.sub(r"\D", "", point[0])))
    return sorted(points, key=lambda point: min(axis.use.number for axis in point[1][:2]))


def _paired(columns: Sequence[Series]) -> list[Series]:
    return [axis for _, axes in find_points(columns) for axis in axes]


def _split_name(name: str) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the words that say which box a column belongs to, and those that say its side."""
    parts = " ".join(_CENTRES.get(x, x) for x in words(_LETTERS.get(name.lower(), name))).split()
    sides = frozenset(filter(_SIDE.fullmatch, parts))
    return tuple(part for part in parts if part not in sides), sides


def find_boxes(columns: Sequence[Series]) -> Iterator[tuple[list[Series], str, str]]:
    """Yield each box that these spell: its columns in order, their spelling and its form.

    The last may be a box that only its axes tell, which has no spelling.
    """
    sides = {column: _split_name(column.meaning)[1] for column in columns}
    for slots, form in ((x, form) for form, ways in _BOXES.items() for x in ways.split(", ")):
        wanted = [_split_name(slot)[1] for slot in slots.split()]
        if all(found := [[x for x in columns if sides[x] == side] for side in wanted]):
            # A file may have the image's width too. The box's own stands nearer.
            middle = found[0][0].use.number + 1.5
            yield [min(x, key=lambda y: abs(y.use.number - middle)) for x in found], slots, form
    if len(columns) == 4 and (paired := _paired(columns)):
        others = [column for column in columns if column not in paired]
        yield paired + others, "", "" if others else "xyxy"


def give_box(columns: Columns) -> None:
    """Find a box among the columns that share a prefix, or else in a list of four numbers."""
    groups: dict[tuple[str, ...], list[Series]] = {}
    for column in columns.free("number"):
        groups.setdefault(_split_name(column.name)[0], []).append(column)
    for prefix in sorted(groups, key=lambda prefix: ("box" not in prefix, len(prefix))):
        is_called = "box" in prefix or columns.flags.groups_boxes
        has_more_points = sum(name[-1:].isdigit() for name, _ in find_points(groups[prefix])) > 2
        for box, slots, form in () if columns.having("box", BOXES) else find_boxes(groups[prefix]):
            if not slots or (is_numbered := re.search(r"\d", slots)) and has_more_points:
                continue
            could_be_points = is_numbered and form == "xyxy" and not is_called
            if could_be_points and not columns.flags.format:
                raise unclear(box, "could be a box or two points", "box", "landmarks")
            is_size_first = slots == "x y w h" and box[2].use.number < box[0].use.number
            if not could_be_points and (is_called or not is_size_first):
                give(box, "box", "the names say so")
            break
    if any(column.words == ("scale",) for column in columns.having("box")):
        repeated = [column for column in columns.free() if column.words == ("box", "size")]
        give(repeated, "skip", "HRNet's scale says the same")
    listed = [x for x in columns.free("numbers") if "box" in x.words and x.parsed[0].shape[1] == 4]
    give([] if columns.having("box", BOXES) else listed[:1], "box", "its name says so")


def give_points(columns: Columns) -> None:
    """Find pairs of x and y, or else a list of points. A flagged x brings its y along."""
    listed = [column for column in columns.free("numbers") if "point" in column.words]
    candidates = columns.free("number", "truth", "blank") + listed + columns.having("landmarks")
    paired, found = [], []
    for name, axes in find_points(candidates):
        is_plain = "x" in tokens(axes[0].name) and not _CORNER.search(name)
        paired += axes
        found += axes if is_plain or any(axis.use.role for axis in axes) else []
    sizes = [x for x in columns.free("number") if {"width", "height"} & {*x.words[-1:]}]
    sizes = [column for column in sizes if "image" not in column.words]
    if paired and len(paired) == len(sizes) and not columns.having("box", "landmarks"):
        as_points = f"{flags_for(paired, 'landmarks')} {flags_for(sizes, 'values')}"
        as_box = ["box"] if len(paired) == 2 else []
        raise unclear(paired + sizes, "could be boxes, or points and sizes", *as_box, as_points)
    if any(column.kind in ("number", "numbers") for column in found):
        give((x for x in found if not x.use.role), "landmarks", "the names say x and y")
    elif not columns.having("landmarks", BOXES):
        called = [x for x in columns.free(*NUMBER_LISTS) if _is_place(x) and "point" in x.words]
        give(called[:1], "landmarks", "it is a list that is called points")


def _is_place(column: Series) -> bool:
    is_other = not _NO_PLACES.isdisjoint(column.words) or "vis" in column.name.lower()
    return not _PLACES.isdisjoint(column.words) and not is_other


def refuse_others(columns: Columns) -> None:
    """Refuse numbers that no rule has taken, if their names say that they may be coordinates."""
    numbers, lists = columns.free("number"), columns.free(*NUMBER_LISTS)
    doubted = set(_paired(numbers))
    series = [column for column in numbers if column.name[-1:].isdigit()]
    if sum(column.known.max(initial=0) > 10 for column in series) >= 4:
        doubted.update(series)
    places = [x for x in numbers if (x in doubted or _is_place(x)) and not x.holds_only(-1, 0, 1)]
    # A lone column is no coordinate, unless it is an x or a y beside the points or the box.
    is_axis = any({"x", "y"} & {*column.words} for column in places)
    if len(places) < 2 and not (is_axis and columns.having("box", "landmarks")):
        places = _paired(lists) or list(filter(_is_place, lists))[:1]
    if places:
        cause = "may hold coordinates, which no op would move"
        raise unclear(places, cause, *fitting_roles(places))
    seen = [column for column in lists if "".join(tokens(column.name)[-1:]) in _VISIBILITIES]
    if seen and columns.having("landmarks"):
        cause = "may say which points are visible, which we read only as each point's third number"
        raise unclear(seen, cause, "skip", "values")


def fitting_roles(columns: list[Series]) -> list[str]:
    """Return the roles that so many numbers could have."""
    count = sum(column.parsed[0].shape[1] for column in columns)
    if any(column.parsed[1].any() and column.kind != "number" for column in columns):
        return ["skip"]  # Its cells differ in length.
    fits = {"box": count == 4 and len(columns) != 2, "landmarks": count % 2 == 0, "values": True}
    return [role for role in fits if fits[role]]
