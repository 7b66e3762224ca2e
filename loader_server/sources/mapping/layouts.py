"""The layouts of lists without a header: what follows the path, by the format's word."""

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import IMAGE
from loader_server.sources.mapping.columns import Column, flags_for, unclear
from loader_server.sources.mapping.named import give_class
from loader_server.sources.mapping.roles import Roles
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.splits import are_splits

_FACE_FLAGS = "pose expression illumination make-up occlusion blur"
_FORMATS = ("class", "pairs", "points", "wflw", "pfld", "mtfl", "cuhk")
# A column of whole numbers beside fractions is no chance in this many rows.
_ENOUGH_ROWS = 4
# At most so many rows, from all over a list, tell its layout.
_PROBED_ROWS = 10_000


def _layout(name: str, count: int) -> list[tuple[str, str]]:
    """Return a role and a name for each of so many columns, or nothing if that count won't fit."""

    def named(role: str, names: str) -> list[tuple[str, str]]:
        return [(role, name) for name in names.split()]

    points, flags = [("landmarks", "")] * count, named("attributes", _FACE_FLAGS)
    match name, count:
        case "class" | "pairs", 1:
            return [("label" if name == "class" else SECOND, "")]
        case ("points", _) | ("wflw", 196 | 136):
            return points
        case "wflw", 206 | 146:
            return points[10:] + named("box", "xmin ymin xmax ymax") + flags
        case "pfld", _ if count >= 11 and count % 2:
            return points[9:] + flags + named("values", "pitch yaw roll")
        case "mtfl", 10 | 14:
            by_axis = named("landmarks", "x0 x1 x2 x3 x4 y0 y1 y2 y3 y4")
            return (by_axis + named("attributes", "gender smile glasses pose"))[:count]
        case "cuhk", 14:
            return named("box", "xmin xmax ymin ymax") + points[4:]
    return []


def give_by_layout(roles: Roles, wanted: str | None) -> str:
    """Give the free columns their roles, and return the word of `--format` that reads them so."""
    image, like = roles.having(IMAGE)[0], roles.flags.like
    unused = roles.free() if wanted in ("images", "sibling") else roles.free("blank")
    ids = [x for x in roles.free("number") if (x.number, image.number) == (1, 2) and _is_id(x)]
    roles.give((x for x in [*unused, *ids] if not x.hint.role), "skip", "it holds no label")
    if wanted not in _FORMATS:
        splits = (x for x in roles.free("text") if x.distinct[1:] and are_splits(x.distinct))
        roles.give(splits, "split", "its cells are train, val and test")
    flagged = [x for x in roles.given if roles.given[x].origin in ("flag", "like")]
    columns = [x for x in roles.columns if x in flagged or x not in roles.given]
    columns = [column for column in columns if not column.hint.role and column is not image]
    if wanted in _FORMATS:
        name = wanted
    elif not set(flagged).isdisjoint(columns) or not columns:
        if others := [column for column in columns if column not in flagged]:
            raise unclear(others, "have no role yet")
        return "csv" if columns or ids or roles.having("split") else "images"
    elif like and not wanted and _layout(like.format, len(columns)):
        name = like.format
    else:
        name = _detected(roles, columns, image)
    if wanted in _FORMATS and not _layout(name, len(columns)):
        raise LoaderError(
            f"{image.rows.where()}: a row has {len(columns)} cells beside its path, which does not "
            f"fit --format {name}. Pass another, or give their roles by number with --column."
        )
    why, unit = f"the layout is {name}", "fractions" if name == "pfld" else ""
    for column, (role, alias) in zip(columns, _layout(name, len(columns)), strict=False):
        if column not in roles.given:
            roles.give([column], role, why, origin="format", alias=alias, unit=unit)
    return name


def _is_id(column: Column) -> bool:
    """Return whether its numbers count up. Others before a path may be classes."""
    return bool((np.diff(column.known, axis=0) > 0).all())


def _detected(roles: Roles, columns: list[Column], image: Column) -> str:
    """Return a layout's name. Columns that make none get their roles here, and are `csv`."""
    first, count = columns[0], len(columns)
    if count == 1 and (first.kind != "number" or (first.known == first.known.round()).all()):
        if first.kind == "path":
            return "pairs"
        give_class(roles, first, "it is all that follows the path")
        return "class"
    if any(column.kind != "number" for column in columns):
        cause = "fit no layout, unless they are the words of one name for --format class"
        raise unclear(columns, cause)
    rows = np.delete(np.arange(len(first.rows)), list(first.rows.faults))
    probed = rows[:: len(rows) // _PROBED_ROWS + 1]
    values = np.hstack([column.parsed[0][probed] for column in columns], dtype=float)
    is_known = abs(values) < 1e30
    is_full = is_known.all(axis=1)
    values = values[is_full] if is_full.any() else np.where(is_known, values, -1)
    if count == 1 or any(all(x.holds_only(low, 1) for x in columns) for low in (0, -1)):
        for number, column in enumerate(columns):
            role = "values" if count == 1 else "attributes"
            roles.give([column], role, "it has only such numbers", alias=str(number))
        return "csv"
    if image.number > count and _layout("wflw", count):
        return "wflw"
    if count > 11 and count % 2 and np.isin(values[:, -9:-3], (0, 1)).all():
        return "pfld"
    has_codes = count == 14 and np.isin(values[:, 10:], range(6)).all()
    if has_codes and _is_face(values[:, :5], values[:, 5:10]):
        return "mtfl"
    has_face = count == 14 and _is_face(values[:, 4::2], values[:, 5::2])
    if has_face and _encloses(values[:, [0, 2, 1, 3]], values[:, 8:10]):
        return "cuhk"
    if "points" not in roles.flags.assumed and (doubt := _against_points(values)):
        forms = [form for form in ("xy", "xyv") if count % len(form) == 0]
        points = [f"--assume points={form}" for form in forms]
        box = [flags_for(columns[:4], "box")] if count >= 4 else []
        raise unclear(columns, doubt, *points, *box, "values")
    return "points"


def _against_points(values: np.ndarray) -> str:
    """Return why rows of numbers may be something else than points, or nothing."""
    count, x, y = values.shape[1], values[:, 0::2], values[:, 1::2]
    if count % 6 == 3 and count > 3 and np.isin(values[:, 2::3], (0, 1, 2)).all():
        return ""
    if count <= 4 or count % 2:
        return "could be several things"
    # A point that is missing in every row has two columns that look like flags.
    used = values[:, ~((x == y) & (x <= 0)).all(axis=0).repeat(2)]
    if not used.size:
        return ""
    is_small, is_whole = (abs(used) <= 2).all(axis=0), (used % 1 == 0).all(axis=0)
    has_rows = len(values) >= _ENOUGH_ROWS
    if is_small.any() != is_small.all() or has_rows and is_whole.any() != is_whole.all():
        return "may hold a class, flags or visibilities beside points"
    ends = (values[:, :4], values[:, 4:]), (values[:, -4:], values[:, :-4])
    has_face = count == 14 and (_is_face(x[:, :5], y[:, :5]) or _is_face(x[:, 2:], y[:, 2:]))
    if has_face or count > 6 and any(_encloses(box, points) for box, points in ends):
        return "may hold a box beside points"
    halves = np.split(values, 2, axis=1)
    if count == 10 and _is_face(*halves) and not _is_face(x, y) or 2 * _area(*halves) < _area(x, y):
        return "may be all x and then all y, as in --format mtfl"
    return ""


def _encloses(corners: np.ndarray, points: np.ndarray) -> bool:
    pairs = points.reshape(len(points), -1, 2)
    return bool(((corners[:, None, :2] < pairs) & (pairs < corners[:, None, 2:])).mean() > 0.9)


def _is_face(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether five points are, on average, two eyes above a nose above a mouth's corners."""
    x, y = x.mean(axis=0), y.mean(axis=0)
    return bool(x[0] < x[1] and x[3] < x[4] and y[:2].max() < y[2] < y[3:].min())


def _area(x: np.ndarray, y: np.ndarray) -> float:
    return float((np.ptp(x, axis=1) * np.ptp(y, axis=1)).sum())
