"""How the columns of `landmarks` make points, and those of `box` make corners."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import BOXES, coordinate_of, key_of, listed
from loader_server.sources.overrides import column_flag
from loader_server.sources.roles import Column

# Too loose for a guess, but enough among columns that are known to be coordinates.
_AXIS_LAST, _AXIS_FIRST = r"(?P<point>.*)(?P<axis>[xy])", r"(?P<axis>[xy])(?P<point>.*)"
_WIDTH, _HEIGHT = re.compile(r"(.*_)?w|.*width.*"), re.compile(r"(.*_)?h|.*height.*")
_CENTRE = re.compile(r".*cent(er|re).*|(.*_)?(c_?[xy]|[xy]_?c)")


class Point(NamedTuple):
    """The indices of its columns."""

    name: str
    x: int
    y: int
    visibility: int | None = None


@dataclass(frozen=True)
class Box:
    """The indices of its columns, in the order that its form takes them."""

    columns: list[int]
    form: Literal["corners", "corner and size", "centre and size", "scale and centre"]

    def corners(self, values: list[float]) -> list[float]:
        if self.form == "corners":
            return values
        if self.form == "scale and centre":
            reach, x, y = values[0] * 100, values[1], values[2]
            return [x - reach, y - reach, x + reach, y + reach]
        x, y, width, height = values
        if self.form == "centre and size":
            x, y = x - width / 2, y - height / 2
        return [x, y, x + width, y + height]


def points_of(columns: Sequence[Column], where: str) -> list[Point]:
    """Pairs by their names where those say the axis, and the others in their order."""
    named: dict[str, dict[str, Column]] = {}
    others = []
    for column in columns:
        if coordinate := coordinate_of(key_of(column.name)):
            named.setdefault(coordinate[0], {})[coordinate[1]] = column
        else:
            others.append(column)
    points = []
    for name, axes in named.items():
        if not axes.keys() >= {"x", "y"}:
            lonely = (axes.get("x") or axes.get("y") or axes["v"]).name
            raise LoaderError(
                f"{where}: the column {printable(lonely)} has no partner for its other axis. Add "
                f"it, or pass {column_flag(lonely, 'values')}."
            )
        points.append(
            Point(name, axes["x"].at, axes["y"].at, axes["v"].at if "v" in axes else None)
        )
    stems = [re.fullmatch(r"(\D*)(\d{1,9})", point.name) for point in points]
    if all(stems) and len({stem[1] for stem in stems if stem}) == 1:
        points.sort(key=lambda point: int(re.sub(r"\D", "", point.name)))
    if len(others) % 2:
        raise LoaderError(
            f"{where}: landmarks need an x and a y for each point, and {len(others)} columns are "
            f"an odd count: {listed([column.name for column in others])}. Correct --column."
        )
    in_order = [Point(x.name, x.at, y.at) for x, y in zip(others[::2], others[1::2], strict=True)]
    return points + (_paired(others, _AXIS_LAST) or _paired(others, _AXIS_FIRST) or in_order)


def _paired(columns: Sequence[Column], pattern: str) -> list[Point]:
    """The points, if the pattern pairs all the columns."""
    named: dict[str, dict[str, int]] = {}
    for column in columns:
        if match := re.fullmatch(pattern, key_of(column.name)):
            named.setdefault(match["point"], {})[match["axis"]] = column.at
    points = [Point(name, axes["x"], axes["y"]) for name, axes in named.items() if len(axes) == 2]
    return points if 2 * len(points) == len(columns) else []


def box_of(columns: Sequence[Column], where: str) -> Box:
    """Corners, unless the names say a width and a height. Names that say no axis are in order."""
    bare = {key_of(column.name).replace("_", ""): column.at for column in columns}
    form = next((form for form in BOXES if set(form) == set(bare)), None)
    if form and form[0] == "scale":
        return Box([bare[name] for name in form], "scale and centre")
    if form:
        is_sized = form[2] in ("width", "w", "bboxwidth")
        return Box([bare[name] for name in form], "corner and size" if is_sized else "corners")
    if len(columns) != 4:
        raise LoaderError(
            f"{where}: a box needs 4 columns, and has {len(columns)}: "
            f"{listed([column.name for column in columns])}. Correct --column."
        )
    keys = {column.at: re.sub("b?box", "_", key_of(column.name)) for column in columns}
    widths = [at for at, key in keys.items() if _WIDTH.fullmatch(key)]
    heights = [at for at, key in keys.items() if _HEIGHT.fullmatch(key)]
    if len(widths) == len(heights) == 1:
        corner = _by_axis({at: keys[at] for at in keys if at not in widths + heights})
        is_centre = all(_CENTRE.fullmatch(keys[at]) for at in corner)
        return Box(corner + widths + heights, "centre and size" if is_centre else "corner and size")
    return Box(_by_axis(keys), "corners")


def _by_axis(keys: dict[int, str]) -> list[int]:
    """x and y in turn, the low ones first, if the names tell. Otherwise as they stand."""

    def axis(key: str) -> str:
        letters = re.findall("[xy]", key.replace("max", ""))
        if len(letters) == 1:
            return letters[0]
        return "x" if re.search("left|right", key) else "y" if re.search("top|bottom", key) else ""

    def rank(at: int) -> tuple[bool, str]:
        return bool(re.search("max|right|bottom|end", keys[at])), re.sub(r"\D", "", keys[at])

    xs, ys = (sorted((at for at in keys if axis(keys[at]) == each), key=rank) for each in "xy")
    if len(xs) == len(ys) == len(keys) // 2:
        return [at for pair in zip(xs, ys, strict=True) for at in pair]
    return list(keys)
