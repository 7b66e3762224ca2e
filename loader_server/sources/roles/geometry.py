"""Which columns are a box or points, and which only look like coordinates."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.sources.roles import coordinates
from loader_server.sources.roles.column_names import tokens
from loader_server.sources.roles.coordinates import Box
from loader_server.sources.roles.evidence import (
    NUMBERS,
    OPTIONAL_TEXT,
    Profile,
    Verdict,
    Verdicts,
)
from loader_server.sources.roles.overrides import column_flags

_UNMOVED = "may hold coordinates, which no op would move"
_PLACES = frozenset(("x", "y", "box", "left", "top", "right", "bottom", "centre", "row", "col"))
_PLACES |= {"point", "u", "coord", "coords", "polygon", "position", "location"}
_SHAPE_IN_TEXT = re.compile(r"""["'](c?x|bbox|box|(key|all_)?points(_x)?)["']\s*:""")
# With this many rows, a point that is never past a width shows that the width is the image's.
_ENOUGH = 20


def guess_box(free: Sequence[Profile], where: str, is_forced: bool) -> Verdicts:
    """`is_forced` is `--format csv`, under which x1, y1, x2, y2 are two points."""
    numeric = {column.at: column for column in free if column.sort == "numbers"}
    verdicts: Verdicts = {}
    for box in coordinates.find_boxes({at: column.name for at, column in numeric.items()}):
        own = [numeric[at] for at in box.columns]
        if verdict := _judge(box, own, list(numeric.values()), where, is_forced):
            if verdict.role == "box":
                return dict.fromkeys(box.columns, verdict)
            verdicts |= dict.fromkeys(box.columns[2:], verdict)
    called = [column for column in free if "box" in column.words]
    if len(parts := [column.at for column in called if column.at in numeric]) == 4:
        return dict.fromkeys(parts, Verdict("box", "four columns are called box"))
    for column in called:
        if column.sort == "lists" and column.length == 4:
            return {column.at: Verdict("box", "it is called box, and each cell has 4 numbers")}
    return verdicts


def _judge(
    box: Box, own: list[Profile], numeric: list[Profile], where: str, is_forced: bool
) -> Verdict | None:
    sure = Verdict("box", f"the names say {box.slots.replace(' ', ', ')}")
    if box.form == coordinates.HRNET or all("box" in column.words for column in own):
        is_quadrangle = any({"top", "right", "x"} <= set(column.words) for column in numeric)
        return None if is_quadrangle and "top" in own[0].words else sure
    x, y, right, bottom = (column.numbers for column in own)
    if box.form == "xyxy" and box.slots[0] == "x":
        if all(re.fullmatch(r"[xy]\d", "".join(tokens(column.name))) for column in own):
            if is_forced:
                return None
            flags = column_flags([(column.at, column.name) for column in own], "box")
            raise LoaderError(
                f"{where}: these four columns could be a box or two points. For a box, call them "
                f"xmin, ymin, xmax, ymax, or pass {flags}. For two points, pass --format csv."
            )
        if ((right < x) | (bottom < y)).mean() < 0.5:
            return sure._replace(doubt="may be two points, and is read as a box", other="landmarks")
        return None
    if any({"top", "right", "x"} <= set(column.words) for column in numeric):
        return None
    # A width that stands before the corner is the image's, unless the corner lies past it.
    is_size_first = own[2].at < own[0].at and tokens(own[2].name) == ["width"]
    if is_size_first and box.slots.split()[0] != "left" and not ((x > right) | (y > bottom)).any():
        is_sure = len(x) >= _ENOUGH or len(set(right)) == len(set(bottom)) == 1
        doubt = "" if is_sure else "is read as the image's size. A box needs its corner's too"
        return Verdict(NUMBERS, "it is the image's size", doubt, "box")
    return sure


def guess_points(free: Sequence[Profile], taken: Sequence[Profile]) -> Verdicts:
    """`taken` are the columns that a flag calls landmarks, whose partners may be free."""
    usable = [column for column in free if column.sort in ("numbers", "truths", "nothing")]
    columns = {column.at: column for column in (*usable, *taken)}
    names = {at: column.name for at, column in columns.items()}
    boxes = [box for box in coordinates.find_boxes(names) if box.slots == "left top right bottom"]
    verdicts: Verdicts = {}
    for point in coordinates.find_points(names):
        x, y = columns[point.x], columns[point.y]
        # `dx` and `dy` are no point, nor is a tile's row and column, or a second box's corner.
        is_long = len(point.name.rstrip("_0123456789")) > 2 and "row" not in y.words
        is_named = "x" in x.words or is_long
        is_corner = any(x.at in box.columns for box in boxes) and "top" not in x.words
        if not is_named or is_corner:
            verdicts |= dict.fromkeys((x.at, y.at), _unmoved("landmarks"))
        elif "truths" not in (x.sort, y.sort):
            own = [at for at in point[1:] if at is not None]
            verdicts |= dict.fromkeys(own, Verdict("landmarks", "the names differ in x and y"))
    if all(columns[at].sort == "nothing" for at in verdicts):
        verdicts = {}
    lists = [column for column in free if column.sort == "lists" and "point" in column.words]
    if not verdicts and not taken and lists and (size := lists[0].length):
        why = f"it is called points, and each cell has {size} numbers"
        return {lists[0].at: Verdict("landmarks", why)} if size % 2 == 0 or size % 3 == 0 else {}
    return {at: verdict for at, verdict in verdicts.items() if columns[at] not in taken}


def _unmoved(other: str, role: str = NUMBERS) -> Verdict:
    return Verdict(role, "it is no whole point, nor the sample's one box", _UNMOVED, other)


def doubt_others(free: Sequence[Profile], has_geometry: bool) -> Verdicts:
    """The columns left over that look like coordinates."""
    numeric = [column for column in free if column.sort == "numbers" and not column.holds_flags]
    about_box = {"id", "size", "area", "score", "conf", "confidence", "label", "count"}
    named = [c for c in numeric if _PLACES & {*c.words} and about_box.isdisjoint(c.words)]
    named += [
        c for c in numeric if tokens(c.name)[-1:] == ["v"] and any("u" in n.words for n in named)
    ]
    if len(named) < 2 and not (has_geometry and any({"x", "y"} & {*c.words} for c in named)):
        named = []
    # p1, p2, p3 and so on, with the size of pixels.
    stems = Counter(column.words[:-1] for column in numeric if column.name[-1:].isdigit())
    for stem, count in stems.items():
        own = [c for c in numeric if c.words[:-1] == stem and c.name[-1:].isdigit()]
        values = np.nan_to_num([column.numbers for column in own])
        if count >= 4 and count % 2 == 0 and values.min() >= -1 and np.median(values) > 2:
            named += own
    other = "box" if len(set(named)) == 4 else "landmarks" if len(set(named)) % 2 == 0 else "skip"
    verdicts = {column.at: _unmoved(other) for column in named}
    for column in free:
        is_called = column.sort == "lists" and (
            _PLACES & {*column.words} or column.length in (2, 4)
        )
        if is_called and "label" not in column.words or column.share(_SHAPE_IN_TEXT.search) > 0.5:
            size = column.length
            other = "box" if size == 4 else "landmarks" if size and size % 2 == 0 else "text"
            verdicts[column.at] = _unmoved(other, OPTIONAL_TEXT)
    return verdicts
