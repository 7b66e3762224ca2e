"""Lists without a header: published layouts of a path and numbers, and what tells them apart."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.sources import positions, shapes
from loader_server.sources.roles import unnamed
from loader_server.sources.roles.evidence import Profile, Verdict, Verdicts
from loader_server.sources.roles.overrides import column_flags
from loader_server.sources.table import Unclear

# A role and a name for each number.
_Columns = list[tuple[str, str]]
_FLAGS = "pose expression illumination make-up occlusion blur"


class Layout(NamedTuple):
    """`columns` is empty for a count of numbers that does not fit. `first` is its first pixel."""

    columns: Callable[[int], _Columns]
    needs: str
    first: int = 0
    has_fractions: bool = False


def _named(role: str, names: str) -> _Columns:
    return [(role, name) for name in names.split()]


def _points(count: int) -> _Columns:
    return [("landmarks", "")] * count


def _wflw(count: int) -> _Columns:
    rest = _named("box", "xmin ymin xmax ymax") + _named("attributes", _FLAGS)
    if count in (206, 146):
        return _points(count - 10) + rest
    return _points(count) if count in (196, 136) else []


def _pfld(count: int) -> _Columns:
    rest = _named("attributes", _FLAGS) + _named("values", "pitch yaw roll")
    return _points(count - 9) + rest if count >= 11 and count % 2 else []


def _mtfl(count: int) -> _Columns:
    points = [("landmarks", f"{axis}{at}") for axis in "xy" for at in range(5)]
    flags = _named("attributes", "gender smile glasses pose")
    return {10: points, 14: points + flags}.get(count, [])


def _cuhk(count: int) -> _Columns:
    return _named("box", "xmin xmax ymin ymax") + _points(10) if count == 14 else []


def _all(role: str) -> Layout:
    return Layout(lambda count: [(role, str(at)) for at in range(count)], "some")


FORMATS = {
    "points": Layout(_points, "an x and a y for each point"),
    "wflw": Layout(_wflw, "196 or 136, with or without 10 more"),
    "pfld": Layout(_pfld, "the points, 6 flags and 3 angles", has_fractions=True),
    "mtfl": Layout(_mtfl, "five x, five y and 4 attributes", first=1),
    "cuhk": Layout(_cuhk, "a box and 5 points"),
}
LAYOUTS = FORMATS | {"attributes": _all("attributes"), "values": _all("values")}


def assign(name: str, numbers: Sequence[Profile], where: str, why: str, doubt: str) -> Verdicts:
    if not (columns := LAYOUTS[name].columns(len(numbers))):
        raise LoaderError(
            f"{where}: a sample has {len(numbers)} numbers, and {name} needs "
            f"{LAYOUTS[name].needs}. If that is the wrong format, pass another --format."
        )
    return {
        column.at: Verdict(role, why, doubt, "values" if role != "values" else "skip", alias)
        for column, (role, alias) in zip(numbers, columns, strict=True)
    }


def detect(numbers: Sequence[Profile], where: str) -> tuple[str, str, str]:
    """The layout of the numbers behind a path, why, and any doubt."""
    count, values = len(numbers), np.array([column.numbers for column in numbers]).T
    whole = values[~np.isnan(values).any(axis=1)]
    values = whole if len(whole) else np.nan_to_num(values, nan=2.5)
    for layout, holds, why in _SIGNS:
        if holds(values):
            return layout, why, ""
    if count % 2 or count == 4:
        raise unnamed.unclear(unnamed.guess(numbers, 0), where, may_be_points=count == 4)
    if _reads_better_by_axis(values):
        raise Unclear(
            f"{where}: these look like all x and then all y. Pass --format mtfl for five such "
            "points that count from 1, add a header row (x1, x2, ..., y1, y2, ...), or pass "
            "--format points if they are x y pairs. If they hold more than points, give their "
            "roles by number, as in --column 2-5=box."
        )
    return "points", "the numbers make x y pairs", _against_points(numbers, values)


def _against_points(numbers: Sequence[Profile], values: np.ndarray) -> str:
    if codes := np.flatnonzero(_are_codes(values)).tolist():
        odd = numbers[codes[0]].at + 1
        return f"is read as points, though column {odd} looks like a class or a flag"
    if len(numbers) == 2:
        return "is read as one point, and may be a class and a value, or a number with a comma"
    places = [(column.at, "") for column in numbers]
    for box, rest in (slice(4), slice(4, None)), (slice(-4, None), slice(-4)):
        if _is_box_of(values[:, box], values[:, rest]):
            flags = f"{column_flags(places[box], 'box')} {column_flags(places[rest], 'landmarks')}"
            return f"is read as points, though {flags} would fit too"
    return ""


def _is_box_of(box: np.ndarray, points: np.ndarray) -> bool:
    """Whether these four are corners around the points, or stand beside a whole face."""
    if points.shape[1] == 10 and _is_face(points, False):
        return True
    own = _as_points(points, False)
    are_inside = ((box[:, None, :2] < own) & (own < box[:, None, 2:])).all(axis=2)
    return own.shape[1] > 1 and bool(are_inside.mean() > 0.8)


def _are_codes(values: np.ndarray) -> np.ndarray:
    """For each column, whether it is unlike the others as a class, a flag or a score would be."""
    is_whole, tops = (values % 1 == 0).all(axis=0), np.abs(values).max(axis=0)
    is_small = (tops <= 2) & (np.median(tops) > 4)
    is_small |= (
        is_whole & (values.min(axis=0) <= 1) & (tops * 8 < np.median(tops)) & (len(values) > 2)
    )
    # Among numbers with fractions, a column of whole ones is no chance.
    chance = (values[:, ~is_whole] % 1 == 0).mean() if (~is_whole).sum() > 2 else 1.0
    is_odd = is_whole & (max(chance, 0.1) ** len(values) * len(tops) < 0.01)
    # A point that is missing everywhere has two such columns.
    is_missing = (values[:, 0::2] == values[:, 1::2]).all(axis=0) & (tops[0::2] <= 1)
    return (is_small | is_odd) & ~is_missing.repeat(2)


def _as_points(values: np.ndarray, by_axis: bool) -> np.ndarray:
    if by_axis:
        return values.reshape(len(values), 2, -1).transpose(0, 2, 1)
    return values.reshape(len(values), -1, 2)


def _is_face(values: np.ndarray, by_axis: bool) -> bool:
    return shapes.face_misfit(_as_points(values, by_axis)) < 0.4


def _reads_better_by_axis(values: np.ndarray) -> bool:
    if values.shape[1] == 10 and _is_face(values, True) != _is_face(values, False):
        return _is_face(values, True)
    paired, by_axis = (
        np.ptp(_as_points(values, way), axis=1).prod(axis=1).mean() for way in (False, True)
    )
    return bool(by_axis < 0.5 * paired)


def _are_flags(values: np.ndarray) -> bool:
    return bool(np.isin(values, (-1, 1)).all() or np.isin(values, (0, 1)).all())


def _is_pfld(values: np.ndarray) -> bool:
    count = values.shape[1]
    return count % 2 == 1 and count > 11 and bool(np.isin(values[:, -9:-3], (0, 1)).all())


def _is_mtfl(values: np.ndarray) -> bool:
    has_codes = values.shape[1] == 14 and bool(np.isin(values[:, 10:], range(6)).all())
    return has_codes and _is_face(values[:, :10], True)


def _is_cuhk(values: np.ndarray) -> bool:
    if values.shape[1] != 14 or not _is_face(values[:, 4:], False):
        return False
    left, right, top, bottom, x, y = values[:, [0, 1, 2, 3, 8, 9]].T
    return bool(((left < x) & (x < right) & (top < y) & (y < bottom)).mean() > 0.9)


def _are_triples(values: np.ndarray) -> bool:
    return values.shape[1] > 3 and positions.are_triples(values)


# What makes a layout sure, by the numbers of all rows. The first that holds counts.
_SIGNS: tuple[tuple[str, Callable[[np.ndarray], bool], str], ...] = (
    ("attributes", _are_flags, "all numbers are flags"),
    ("values", lambda values: values.shape[1] == 1, "the one number has fractions"),
    ("pfld", _is_pfld, "6 flags and 3 numbers end each row"),
    ("mtfl", _is_mtfl, "five x and five y make a face, and 4 codes follow"),
    ("cuhk", _is_cuhk, "five points make a face inside a box"),
    ("points", _are_triples, "every third number is a visibility"),
)
