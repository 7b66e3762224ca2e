"""The layouts of lists without a header: what follows the path, by the format's word."""

from collections.abc import Callable

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import IMAGE
from loader_server.sources.mapping.columns import Column, flags_for, unclear
from loader_server.sources.mapping.named import give_class, give_numbers
from loader_server.sources.mapping.roles import Roles
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.splits import are_splits

# A layout has a role and a name for each column, and is empty for a count that does not fit.
_Layout = list[tuple[str, str]]
_FACE_FLAGS = "pose expression illumination make-up occlusion blur"
# A column of whole numbers beside fractions is no chance in this many rows.
_ENOUGH_ROWS = 4


def _named(role: str, names: str) -> _Layout:
    return [(role, name) for name in names.split()]


def _points(count: int) -> _Layout:
    return [("landmarks", "")] * count


def _wflw(count: int) -> _Layout:
    rest = _named("box", "xmin ymin xmax ymax") + _named("attributes", _FACE_FLAGS)
    if count in (206, 146):
        return _points(count - 10) + rest
    return _points(count) if count in (196, 136) else []


def _pfld(count: int) -> _Layout:
    rest = _named("attributes", _FACE_FLAGS) + _named("values", "pitch yaw roll")
    return _points(count - 9) + rest if count >= 11 and count % 2 else []


def _mtfl(count: int) -> _Layout:
    points = [("landmarks", f"{axis}{number}") for axis in "xy" for number in range(5)]
    return {10: points, 14: points + _named("attributes", "gender smile glasses pose")}.get(
        count, []
    )


def _cuhk(count: int) -> _Layout:
    return _named("box", "xmin xmax ymin ymax") + _points(10) if count == 14 else []


_LAYOUTS: dict[str, Callable[[int], _Layout]] = {
    "class": lambda count: [("label", "")] if count == 1 else [],
    "pairs": lambda count: [(SECOND, "")] if count == 1 else [],
    "points": _points,
    "wflw": _wflw,
    "pfld": _pfld,
    "mtfl": _mtfl,
    "cuhk": _cuhk,
}


def give_by_layout(roles: Roles, wanted: str | None) -> str:
    """Give the free columns their roles, and return the word of `--format` that reads them so."""
    image, like = roles.having(IMAGE)[0], roles.flags.like
    if image.number == 2 and (ids := [x for x in roles.free("number") if x.number == 1]):
        roles.give(ids, "skip", "it is an id before the path")
    roles.give((x for x in roles.free("blank") if not x.hint.role), "skip", "it is empty")
    columns = [column for column in roles.columns if not column.hint.role and column is not image]
    flagged = [x for x in columns if x in roles.given and roles.given[x].origin in ("flag", "like")]
    columns = [column for column in columns if column in flagged or column not in roles.given]
    name = wanted if wanted in _LAYOUTS else None
    if not name and not flagged and like and like.format in _LAYOUTS and wanted is None:
        name = like.format if _LAYOUTS[like.format](len(columns)) else None
    if not name and (flagged or not columns):
        if others := [column for column in columns if column not in flagged]:
            raise unclear(others, "have no role yet")
        return "csv" if flagged or image.number == 2 else "images"
    if not (name := name or _detected(roles, columns, image)):
        return "csv"
    if not (layout := _LAYOUTS[name](len(columns))):
        raise LoaderError(
            f"{image.rows.where()}: a row has {len(columns)} cells beside its path, which does not "
            f"fit --format {name}. Pass another, or give their roles by number with --column."
        )
    unit = "fractions" if name == "pfld" else ""
    for column, (role, alias) in zip(columns, layout, strict=True):
        if column not in roles.given:
            roles.give(
                [column], role, f"the layout is {name}", origin="format", alias=alias, unit=unit
            )
    return name


def _detected(roles: Roles, columns: list[Column], image: Column) -> str | None:
    """Return a layout's name, or None if the columns have been given roles that make none."""
    first = columns[0]
    if len(columns) == 1 and first.kind == "path":
        return "pairs"
    if len(columns) == 1 and first.distinct[1:] and are_splits(first.distinct):
        roles.give(columns, "split", "its cells are train, val and test")
        return "class"
    if len(columns) == 1 and (first.kind != "number" or not (first.known % 1).any()):
        give_class(roles, first, "it is all that follows the path")
        return "class"
    if any(column.kind != "number" for column in columns):
        raise unclear(columns, "fit no layout that we know")
    values = np.delete(np.hstack([x.parsed[0] for x in columns]), list(first.rows.faults), axis=0)
    values, count = values[~np.isnan(values).any(axis=1)], len(columns)
    if count == 1 or np.isin(values, (0, 1)).all() or np.isin(values, (-1, 1)).all():
        for number, column in enumerate(columns):
            give_numbers(roles, column)
            roles.give([column], roles.given[column].role, "it has numbers", alias=str(number))
        return None
    if image.number > count and _wflw(count):
        return "wflw"
    if count > 11 and count % 2 and np.isin(values[:, -9:-3], (0, 1)).all():
        return "pfld"
    if count == 14 and np.isin(values[:, 10:], range(1, 6)).all() and _is_by_axis(values[:, :10]):
        return "mtfl"
    if count == 14 and _encloses(values[:, [0, 2, 1, 3]], values[:, 8:10]):
        return "cuhk"
    if "points" not in roles.flags.assumed and (doubt := _against_points(values)):
        box = [flags_for(columns[:4], "box")] if count >= 4 else []
        raise unclear(columns, doubt, "--format points", *box, "values")
    return "points"


def _against_points(values: np.ndarray) -> str:
    """Return why rows of numbers may be something else than x y pairs, or nothing."""
    count = values.shape[1]
    if count % 3 == 0 and count % 2 and np.isin(values[:, 2::3], (0, 1, 2)).all():
        return ""
    if count <= 4 or count % 2:
        return "could be several things"
    is_small, is_whole = abs(values).max(axis=0, initial=0) <= 2, (values % 1 == 0).all(axis=0)
    # A point that is missing in every row has two columns of that sort.
    is_used = ~np.isin(values, (-1, 0)).all(axis=0).reshape(-1, 2).all(axis=1).repeat(2)
    if (
        np.ptp(is_small[is_used] * 1)
        or len(values) >= _ENOUGH_ROWS
        and np.ptp(is_whole[is_used] * 1)
    ):
        return "may hold a class, flags or visibilities beside points"
    if count > 6 and (
        _encloses(values[:, :4], values[:, 4:]) or _encloses(values[:, -4:], values[:, :-4])
    ):
        return "may hold a box beside points"
    return "may be all x and then all y, as in --format mtfl" if _is_by_axis(values) else ""


def _encloses(corners: np.ndarray, points: np.ndarray) -> bool:
    pairs = points.reshape(len(points), -1, 2)
    return bool(((corners[:, None, :2] < pairs) & (pairs < corners[:, None, 2:])).mean() > 0.95)


def _is_by_axis(values: np.ndarray) -> bool:
    """Return whether the points lie closer together if all x come before all y."""
    paired = np.ptp(values.reshape(len(values), -1, 2), axis=1).prod(axis=1)
    by_axis = np.ptp(values.reshape(len(values), 2, -1), axis=2).prod(axis=1)
    return bool(by_axis.sum() < 0.7 * paired.sum())
