"""Which columns are a box or points, and which only look like coordinates."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from loader_server.sources.column_names import tokens
from loader_server.sources.roles import coordinates
from loader_server.sources.roles.coordinates import Box
from loader_server.sources.roles.evidence import (
    NUMBERS,
    OPTIONAL_TEXT,
    Profile,
    Verdict,
    Verdicts,
)
from loader_server.sources.roles.overrides import column_flags
from loader_server.sources.table import Unclear

_UNMOVED = "may hold coordinates, which no op would move"
_PLACES = frozenset(("x", "y", "box", "left", "top", "right", "bottom", "centre", "row", "col"))
_PLACES |= {"point", "u", "coord", "coords", "polygon", "position", "location"}
_ABOUT_A_BOX = frozenset(("id", "size", "area", "score", "conf", "confidence", "label", "count"))
_ABOUT_POINTS = frozenset(("visible", "score", "scores", "conf", "confidence", "id"))
_SHAPE_IN_TEXT = re.compile(r"""["'](c?x|bbox|box|(key|all_)?points(_x)?)["']\s*:""")
# With this many rows, a point that is never past a width shows that the width is the image's.
_ENOUGH = 20


def guess_box(free: Sequence[Profile], where: str, is_forced: bool) -> Verdicts:
    """`is_forced` is `--format csv`, under which x1, y1, x2, y2 are two points."""
    numeric = {column.at: column for column in free if column.content == "numbers"}
    sizes: Verdicts = {}
    for box in _boxes_in(free):
        own = [numeric[at] for at in box.columns]
        if verdict := _judge(box, own, list(numeric.values()), where, is_forced):
            if verdict.role == "box":
                return dict.fromkeys(box.columns, verdict) | _said_twice(box, free)
            sizes |= dict.fromkeys(box.columns[2:], verdict)
    return _called_box([column for column in free if "box" in column.words]) or sizes


def _said_twice(box: Box, free: Sequence[Profile]) -> Verdicts:
    sizes = (x for x in free if x.words == ("box", "size") and box.form == coordinates.HRNET)
    return {column.at: Verdict("skip", "HRNet's scale says the same") for column in sizes}


def _boxes_in(columns: Sequence[Profile]) -> Iterator[Box]:
    return coordinates.find_boxes({x.at: x.name for x in columns if x.content == "numbers"})


def _called_box(columns: list[Profile]) -> Verdicts:
    if len(parts := [column.at for column in columns if column.content == "numbers"]) == 4:
        return dict.fromkeys(parts, Verdict("box", "four columns are called box"))
    for column in columns:
        if column.content == "lists" and column.length == 4:
            return {column.at: Verdict("box", "it is called box, and each cell has 4 numbers")}
    return {}


def numbered_corners(free: Sequence[Profile]) -> Verdicts:
    """Where each row is known to have a box, `x1, y1, x2, y2` are no two points."""
    box = next(_boxes_in(free), None)
    if box and box.is_numbered:
        return dict.fromkeys(box.columns, Verdict("box", "each row has one"))
    return {}


def _judge(
    box: Box, own: list[Profile], numeric: list[Profile], where: str, is_forced: bool
) -> Verdict | None:
    """None if these columns are no box, whatever their names say."""
    sure = Verdict("box", f"the names say {box.slots.replace(' ', ', ')}")
    is_quadrangle = any({"top", "right", "x"} <= set(column.words) for column in numeric)
    if box.form == coordinates.HRNET or all("box" in column.words for column in own):
        return None if is_quadrangle and "top" in own[0].words else sure
    if box.is_numbered:
        return _judge_numbered_corners(sure, own, where, is_forced)
    if is_quadrangle:
        return None
    return sure if box.slots.startswith("left") else _as_image_size(own) or sure


def _judge_numbered_corners(
    sure: Verdict, own: list[Profile], where: str, is_forced: bool
) -> Verdict | None:
    """`x1, y1, x2, y2` may be two points."""
    if not all(re.fullmatch(r"[xy]\d", "".join(tokens(column.name))) for column in own):
        x, y, right, bottom = (column.numbers for column in own)
        is_ordered = ((right < x) | (bottom < y)).mean() < 0.5
        doubt = "may be two points, and is read as a box"
        return sure._replace(doubt=doubt, other="landmarks") if is_ordered else None
    if is_forced:
        return None
    flags = column_flags([(column.at, column.name) for column in own], "box")
    raise Unclear(
        f"{where}: these four columns could be a box or two points. For a box, call them "
        f"xmin, ymin, xmax, ymax, or pass {flags}. For two points, pass --format csv."
    )


def _as_image_size(own: list[Profile]) -> Verdict | None:
    """A width that stands before the corner is the image's, unless the corner lies past it."""
    x, y, width, height = (column.numbers for column in own)
    is_size_first = own[2].at < own[0].at and tokens(own[2].name) == ["width"]
    if not is_size_first or ((x > width) | (y > height)).any():
        return None
    is_sure = len(x) >= _ENOUGH or len(set(width)) == len(set(height)) == 1
    doubt = "" if is_sure else "is read as the image's size. A box needs its corner's too"
    return Verdict(NUMBERS, "it is the image's size", doubt, "box")


def guess_points(free: Sequence[Profile], taken: Sequence[Profile]) -> Verdicts:
    """`taken` are the columns that a flag calls landmarks, whose partners may be free."""
    usable = [column for column in free if column.content in ("numbers", "truths", "nothing")]
    columns = {column.at: column for column in (*usable, *taken)}
    verdicts = _named_points(columns)
    if all(columns[at].content == "nothing" for at in verdicts):
        return {} if taken else _listed_points(free)
    return {at: verdict for at, verdict in verdicts.items() if columns[at] not in taken}


def _named_points(columns: dict[int, Profile]) -> Verdicts:
    names = {at: column.name for at, column in columns.items()}
    boxes = [box for box in coordinates.find_boxes(names) if box.slots == "left top right bottom"]
    in_a_box = {at for box in boxes for at in box.columns}
    verdicts: Verdicts = {}
    for point in coordinates.find_points(names):
        x, y = columns[point.x], columns[point.y]
        # `dx` and `dy` are no point, nor is a tile's row and column, or a second box's corner.
        is_long = len(point.name.rstrip("_0123456789")) > 2 and "row" not in y.words
        is_named = "x" in x.words or is_long
        if not is_named or x.at in in_a_box and "top" not in x.words:
            verdicts |= dict.fromkeys((x.at, y.at), _unmoved("landmarks"))
        elif "truths" not in (x.content, y.content):
            verdicts |= dict.fromkeys(
                point.columns, Verdict("landmarks", "the names differ in x and y")
            )
    return verdicts


def _may_list_places(column: Profile) -> bool:
    """Not `joints_vis` or `keypoint_scores`."""
    return column.content == "lists" and _ABOUT_POINTS.isdisjoint(column.words)


def _listed_points(free: Sequence[Profile]) -> Verdicts:
    lists = [column for column in free if _may_list_places(column) and "point" in column.words]
    size = lists[0].length if lists else 0
    if not size or size % 2 and size % 3:
        return {}
    why = f"it is called points, and each cell has {size} numbers"
    return {lists[0].at: Verdict("landmarks", why)}


def _unmoved(other: str, role: str = NUMBERS) -> Verdict:
    return Verdict(role, "it is no whole point, nor the sample's one box", _UNMOVED, other)


def doubt_others(free: Sequence[Profile], has_geometry: bool) -> Verdicts:
    """The columns left over that look like coordinates."""
    numeric = [column for column in free if column.content == "numbers" and not column.holds_flags]
    suspects = {*_called_places(numeric, has_geometry), *_numbered_pixels(numeric)}
    verdicts = {column.at: _unmoved(role_for(len(suspects), "skip")) for column in suspects}
    for column in filter(_holds_shapes, free):
        verdicts[column.at] = _unmoved(role_for(column.length, "text"), OPTIONAL_TEXT)
    return verdicts


def role_for(count: int, otherwise: str) -> str:
    """The role that this many coordinates could have."""
    if count == 4:
        return "box"
    return "landmarks" if count and count % 2 == 0 else otherwise


def _called_places(numeric: list[Profile], has_geometry: bool) -> list[Profile]:
    """One alone is no suspect, unless it is an x or a y beside points or a box."""
    called = [c for c in numeric if _PLACES & {*c.words} and _ABOUT_A_BOX.isdisjoint(c.words)]
    if any("u" in column.words for column in called):
        called += [column for column in numeric if tokens(column.name)[-1:] == ["v"]]
    has_axis = any({"x", "y"} & {*column.words} for column in called)
    return called if len(called) > 1 or has_geometry and has_axis else []


def _numbered_pixels(numeric: list[Profile]) -> Iterator[Profile]:
    """p1, p2, p3 and so on, with the size of pixels."""
    series: dict[tuple[str, ...], list[Profile]] = {}
    for column in numeric:
        if column.name[-1:].isdigit():
            series.setdefault(column.words[:-1], []).append(column)
    for own in series.values():
        values = np.nan_to_num([column.numbers for column in own])
        if len(own) >= 4 and len(own) % 2 == 0 and values.min() >= -1 and np.median(values) > 2:
            yield from own


def _holds_shapes(column: Profile) -> bool:
    if column.share(_SHAPE_IN_TEXT.search) > 0.5:
        return True
    is_list = _may_list_places(column) and "label" not in column.words
    return is_list and (not _PLACES.isdisjoint(column.words) or column.length in (2, 4))
