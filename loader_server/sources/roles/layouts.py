"""Lists without a header: published layouts of a path and numbers, and what tells them apart."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.sources import positions, shapes
from loader_server.sources.roles import labels
from loader_server.sources.roles.evidence import ID, NUMBERS, Profile, Verdict, Verdicts
from loader_server.sources.roles.overrides import column_flags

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
    if np.isin(values, (-1, 1)).all() or np.isin(values, (0, 1)).all():
        return "attributes", "all numbers are flags", ""
    if count == 1:
        return "values", "the one number has fractions", ""
    if count % 2 and count > 11 and np.isin(values[:, -9:-3], (0, 1)).all():
        return "pfld", "6 flags and 3 numbers end each row", ""
    if count == 14 and np.isin(values[:, 10:], range(6)).all() and _is_face(values[:, :10], True):
        return "mtfl", "five x and five y make a face, and 4 codes follow", ""
    if count == 14 and _is_face(values[:, 4:], False) and _is_box_around(values):
        return "cuhk", "five points make a face inside a box", ""
    if count > 3 and positions.are_triples(values):
        return "points", "every third number is a visibility", ""
    if count % 2 or count == 4:
        raise unclear(guess_unnamed(numbers, 0), where)
    if _reads_better_by_axis(values):
        raise LoaderError(
            f"{where}: these look like all x and then all y. Pass --format mtfl for five such "
            "points that count from 1, add a header row (x1, x2, ..., y1, y2, ...), or pass "
            "--format points if they are x y pairs. If they hold more than points, give their "
            "roles by number, as in --column 2-5=box."
        )
    doubt = ""
    if codes := np.flatnonzero(_are_codes(values)).tolist():
        odd = numbers[codes[0]].at + 1
        doubt = f"is read as points, though column {odd} looks like a class or a flag"
    elif count == 2:
        doubt = "is read as one point, and may be a class and a value, or a number with a comma"
    return "points", "the numbers make x y pairs", doubt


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


def guess_unnamed(free: Sequence[Profile], image: int) -> Verdicts:
    """Columns without names, beside the image's. A doubt makes `decide` ask for flags."""
    verdicts = labels.guess_split(free)
    rest = [column for column in free if column.at not in verdicts]
    if rest and rest[0].at == 0 < image and _counts_rows(rest[0], is_alone=len(rest) == 1):
        verdicts[rest.pop(0).at] = Verdict(ID, "it stands before the path, and numbers the rows")
    words = [column for column in rest if column.sort != "numbers"]
    whole = [column for column in rest if column.sort == "numbers" and not column.has_fractions]
    if words:
        verdicts[words[0].at] = labels.guess_only_text(words[0])
    elif len(rest) % 2 and (ends := [c for c in (rest[0], rest[-1]) if c in whole]):
        label = min(ends, key=lambda column: np.nanmax(column.numbers))
        verdicts[label.at] = Verdict("label", "it is the one whole number left over")
    numbers = [column for column in rest if column.at not in verdicts]
    role = "box" if len(numbers) == 4 else "landmarks" if len(numbers) % 2 == 0 else NUMBERS
    role = NUMBERS if len(numbers) == 2 else role
    for column in numbers:
        own = role if column.sort == "numbers" else "skip"
        verdicts[column.at] = Verdict(own, "it has no name", "is no sure reading")
    return verdicts


def _counts_rows(column: Profile, is_alone: bool) -> bool:
    """Beside the path alone, numbers that differ may be classes unless they count up."""
    if column.has_fractions or not column.is_distinct:
        return False
    return not is_alone or column.sort == "numbers" and bool((np.diff(column.numbers) > 0).all())


def unclear(verdicts: Verdicts, where: str) -> LoaderError:
    """The error for columns without names that could be several things."""
    roles = {
        at: {NUMBERS: "values", ID: "skip"}.get(each.role, each.role)
        for at, each in verdicts.items()
    }
    flags = " ".join(
        column_flags([(at, "") for at in sorted(roles) if roles[at] == role], role)
        for role in dict.fromkeys(roles[at] for at in sorted(roles))
    )
    if "box" in roles.values():
        flags += " --assume box=xyxy (or xywh, or cxcywh)"
    as_pairs = "--format points if they are x y pairs, or " * (len(roles) % 2 == 0)
    return LoaderError(
        f"{where}: the {len(roles)} cells beside the path could be several things. Add a header "
        f"row that names them, or give their roles by number, as in {flags}. Pass {as_pairs}"
        "--format class if they are one name."
    )


def _as_points(values: np.ndarray, by_axis: bool) -> np.ndarray:
    if by_axis:
        return values.reshape(len(values), 2, -1).transpose(0, 2, 1)
    return values.reshape(len(values), -1, 2)


def _is_face(values: np.ndarray, by_axis: bool) -> bool:
    return shapes.face_misfit(_as_points(values, by_axis)) < 0.4


def _is_box_around(values: np.ndarray) -> bool:
    x, y = values[:, 8], values[:, 9]
    inside = (values[:, 0] < x) & (x < values[:, 1]) & (values[:, 2] < y) & (y < values[:, 3])
    return bool(inside.mean() > 0.9)


def _reads_better_by_axis(values: np.ndarray) -> bool:
    if values.shape[1] == 10 and _is_face(values, True) != _is_face(values, False):
        return _is_face(values, True)
    paired, by_axis = (
        np.ptp(_as_points(values, way), axis=1).prod(axis=1).mean() for way in (False, True)
    )
    return bool(by_axis < 0.5 * paired)
