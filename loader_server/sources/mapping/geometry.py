"""Map a sample's own points and box, and tell the unit of all its coordinates."""

from collections.abc import Mapping, Sequence

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOXES
from loader_server.sources.assumptions import unsettled
from loader_server.sources.column_names import tokens, words
from loader_server.sources.mapping import cells, coordinates
from loader_server.sources.mapping.columns import Bound, Column, having, unclear
from loader_server.sources.mapping.quantities import numbers_of
from loader_server.sources.reading.annotated import corners_of
from loader_server.sources.reading.rows import STATED_SIZE
from loader_server.sources.samples import LARGEST_FRACTION, Samples

_PERCENT = {"%", "pct", "percent"}
_ONE_AXIS = (("x",), ("y",), ("z",))
_LENGTHS = {"mm", "cm", "um", "µm", "μm", "nm", "microns", "inches"}


def add_points(
    samples: Samples, bound: Sequence[Bound], assumed: Mapping[str, str], blank: str | None
) -> None:
    """Pair the columns by their names where those say the axis, and the others in their order.

    A point whose cells are empty is not labelled. Half a point makes all of them a blank.
    """
    named = coordinates.find_points({index: pair.use.meaning for index, pair in enumerate(bound)})
    parts = [_by_axes(samples, [bound[i].column for i in point.columns]) for point in named]
    names, first = [point.name for point in named], bound[0].column
    paired = {index for point in named for index in point.columns}
    if others := [pair for index, pair in enumerate(bound) if index not in paired]:
        parts.append(_unnamed_points(samples, others, assumed))
        names += first.hint.names or [pair.use.name for pair in others[:: parts[-1].shape[2]]]
    points = np.concatenate(list(map(visible_points, parts)), axis=1, dtype=np.float32)
    x, y = points[..., 0], points[..., 1]
    labelled = ~(np.isnan(x) & np.isnan(y))
    # A format with a mark of its own for missing points needs none of these.
    if not first.hint.role or first.rows.format == "sibling":
        labelled &= ~((x == y) & ((x == -1) | (x <= -99)))
        if any(part.shape[2] == 2 for part in parts):
            labelled &= ~_missing_zeros(samples, labelled & (x == 0) & (y == 0), assumed)
    is_partial = (labelled & np.isnan(x + y)).any(axis=1)
    is_absent = np.all([_lacks_points(column) for column, _ in bound], axis=0)
    samples.note_blanks("landmarks", is_partial, "a point lacks its x, y or visibility.", blank)
    samples.note_blanks("landmarks", is_absent, "it has no points.", blank)
    points[~labelled] = 0
    points[is_partial | is_absent], labelled[is_partial | is_absent] = np.nan, False
    samples.columns["landmarks"], samples.columns["labelled"] = points, labelled
    is_named = not first.name.isdigit() and (first.hint.names or not first.hint.role)
    if is_named and len(names) == points.shape[1]:
        samples.item_names["landmarks"] = names


def _by_axes(samples: Samples, columns: Sequence[Column]) -> np.ndarray:
    """Return the points of a column for each axis. A cell has one point's number, or lists many."""
    if len({column.parsed[0].shape[1] for column in columns}) > 1:
        raise unclear(columns, "hold the axes of points, but differ in length", "values", "skip")
    return numbers_of(samples, columns).reshape(len(samples), len(columns), -1).swapaxes(1, 2)


def _lacks_points(column: Column) -> np.ndarray:
    """Return which rows lack the column, or have no list where the others list their points."""
    if column.kind not in ("numbers", "lists"):
        return column.is_lacking
    if column.hint.is_written:
        return ~cells.is_filled(column.array)
    return np.array(column.array.is_null())


def visible_points(points: np.ndarray) -> np.ndarray:
    """Return x and y from `[..., 2]`, or from `[..., 3]` with NaN where the visibility is 0."""
    if points.shape[-1] == 2:
        return points
    # Without its visibility, a point is only half there.
    is_kept = np.concatenate([~(points[..., 2:] <= 0), points[..., 2:] > 0], axis=-1)
    return np.where(is_kept, points[..., :2], np.nan)


def _unnamed_points(
    samples: Samples, bound: Sequence[Bound], assumed: Mapping[str, str]
) -> np.ndarray:
    columns = [pair.column for pair in bound]
    if axes := [x for x in columns if x.kind == "numbers" and x.words[-1:] in _ONE_AXIS]:
        raise unclear(axes, "hold one axis, and points need an x and a y", "values", "skip")
    counts = columns[0].items()[0] if columns[0].kind in ("numbers", "lists") else None
    if counts is not None and (usual := columns[0].parsed[0].shape[1]):
        # An empty list has no labelled points.
        for row in np.flatnonzero((counts != usual) & (counts > 0)).tolist():
            message = f"it has {counts[row] // 2} points, and the other samples have {usual // 2}."
            samples.skip_row(row, "wrong number of points", message)
    numbers = numbers_of(samples, columns)
    is_told = bound[0].use.origin == "flag" or bool(columns[0].hint.role)
    size = numbers_a_point(columns, numbers[samples.is_usable], assumed, is_told)
    return as_points(numbers, size, assumed)


def as_points(numbers: np.ndarray, size: int, assumed: Mapping[str, str]) -> np.ndarray:
    """Cut rows of numbers into points of this size, without a third number that is a depth."""
    points = numbers.reshape(len(numbers), -1, size)
    return points[..., :2] if assumed.get("points") == "xyz" else points


def numbers_a_point(
    columns: Sequence[Column], numbers: np.ndarray, assumed: Mapping[str, str], is_told: bool
) -> int:
    """Return 2 for rows of x y, and 3 for x y visibility. `is_told` says that they are pairs."""
    count, form = numbers.shape[1], assumed.get("points")
    if columns[0].hint.role or (nested := columns[0].innermost) == 2:
        return 2
    if nested == 3:
        filled = np.nan_to_num(numbers)
        thirds = filled[:, 2::3]
        are_flags = np.isin(thirds, (0, 1, 2)).all() and (thirds.any() or not filled.any())
        if form not in ("xyv", "xyz") and not are_flags:
            cause = "have a third number for each point, which may be no visibility"
            raise unclear(columns, cause, "--assume points=xyz", "--assume points=xyv", "values")
        return 3
    if 3 < nested < count and not form:
        cause = f"have lists of {nested} numbers, where a point has 2 or 3"
        raise unclear(columns, cause, "values", "--assume points=xy if each holds x y pairs")
    if not form and count % 3 == 0 and not (is_told and count % 2 == 0):
        triples = np.nan_to_num(numbers).reshape(-1, 3)
        thirds, is_small = triples[:, 2], abs(triples[:, :2]).max(initial=0) <= 2
        if np.isin(thirds, (-1, 0, 1, 2)).all() or not is_small and (abs(thirds) <= 1).all():
            if count % 2:
                form = "xyv"
            elif triples.any():
                doubt = "every third number could be a point's visibility"
                fixes = "--assume points=xyv", "--assume points=xy"
                raise unclear(columns, f"may be x y pairs, but {doubt}", *fixes)
    if count % len(form or "xy"):
        cause = f"have {count} numbers, which make no whole points"
        raise unclear(columns, cause, "--assume points=xyv" if count % 3 == 0 else "values")
    return len(form or "xy")


def _missing_zeros(samples: Samples, is_zero: np.ndarray, assumed: Mapping[str, str]) -> np.ndarray:
    rows = is_zero.any(axis=1) & samples.is_usable
    if rows.any() and "zeros" not in assumed:
        where = samples.where(int(rows.argmax()))
        raise unsettled(f"{where} has a point at 0, 0, as tools write a missing one", "zeros")
    return is_zero & (assumed.get("zeros") == "missing")


def box_corners(
    samples: Samples,
    bound: Sequence[Bound],
    assumed: Mapping[str, str],
    blank: str | None,
    may_drop: bool,
) -> np.ndarray:
    """Return each row's two corners. With `may_drop`, inverted boxes speak against no form."""
    boxes = coordinates.find_boxes({index: pair.use.meaning for index, pair in enumerate(bound)})
    box = next((box for box in boxes if len(box.columns) == len(bound)), None)
    columns = [bound[index].column for index in (box.columns if box else range(len(bound)))]
    numbers = numbers_of(samples, columns)
    if not box and numbers.shape[1] != 4:
        raise unclear(columns, f"have {numbers.shape[1]} numbers, and a box has 4", BOXES, "values")
    form = box.form if box else spelled_form(bound[0])
    if form == coordinates.HRNET:
        reach = numbers[:, :1] * 100
        return np.hstack([numbers[:, 1:] - reach, numbers[:, 1:] + reach])
    if assumed.get("zeros") != "points":
        is_none = (numbers == 0).all(axis=1) | (numbers == -1).all(axis=1)
        message = "its box is all 0 or -1, so it has none. --assume zeros=points keeps it."
        samples.note_blanks("box", is_none, message, blank)
        numbers[is_none] = np.nan
    known = numbers[samples.is_usable & ~np.isnan(numbers).any(axis=1)]
    # In fractions, a bare x and y are as often the centre as the corner.
    if box and box.slots == "x y w h" and 0 < known.max(initial=0) <= LARGEST_FRACTION:
        form = ""
    is_sure = columns[0].hint.role or may_drop and box
    if form == "xyxy" and not is_sure and (known[:, 2:] < known[:, :2]).any():
        form = ""
    return corners(numbers, columns, form, assumed)


def spelled_form(pair: Bound) -> str:
    """Return the form of a box whose columns do not name its sides, if anything tells it."""
    spelled = [form for form in ("cxcywh", "xywh", "xyxy") if form in tokens(pair.use.meaning)]
    is_told = pair.column.hint.role or pair.use.role == "box" and pair.use.origin != "rule"
    return spelled[0] if spelled else "xyxy" if is_told else ""


def corners(
    numbers: np.ndarray, columns: Sequence[Column], form: str, assumed: Mapping[str, str]
) -> np.ndarray:
    form = form if columns[0].hint.role else assumed.get("box", form)
    if not form:
        cause = "may be two corners, a corner and a size, or a centre and a size"
        raise unclear(columns, cause, *(f"--assume box={x}" for x in ("xyxy", "xywh", "cxcywh")))
    return np.column_stack(corners_of(list(numbers.T), form))


def units_of(
    samples: Samples, bound: Sequence[Bound], assumed: Mapping[str, str]
) -> dict[str, int]:
    """Return the coordinates that are not in pixels, each with the number that spans an image."""
    unit, arrays = assumed.get("coordinates"), samples.coordinates()
    roles = {BOXES: (BOXES, "box"), BOX_LANDMARKS: (BOX_LANDMARKS, "landmarks")}
    said = {key: _units_said(having(bound, *roles.get(key, (key,)))) for key in arrays}
    small = [key for key, values in arrays.items() if _are_fractions(values)]
    where = printable(samples.files[0])
    if unit == "pixels":
        return {}
    if unit == "percent":
        return dict.fromkeys([key for key in arrays if said[key] & _PERCENT] or arrays, 100)
    fractions = [key for key in arrays if "fractions" in said[key]]
    if unit:
        return dict.fromkeys([*fractions, *small] or arrays, 1)
    for key in arrays:
        if other := said[key] & (_PERCENT | _LENGTHS):
            values = ("percent", "pixels") if other & _PERCENT else ("pixels",)
            raise unsettled(f"{where}: the {key} may be in {min(other)}", "coordinates", *values)
        if key in small and key not in fractions:
            doubt = f"{where}: the {key} would lie within one pixel, as fractions of the image do"
            raise unsettled(doubt, "coordinates", "fractions", "pixels")
    return dict.fromkeys(fractions, 1)


def _units_said(bound: Sequence[Bound]) -> set[str]:
    said = {word for column, use in bound[:1] for word in (*words(use.meaning), column.hint.unit)}
    return said | {use.unit for _, use in bound[:1]}


def _are_fractions(values: np.ndarray) -> bool:
    """Return whether nearly all numbers lie within one pixel. A few stray ones do not count."""
    is_small = (values != 0) & (abs(values) <= LARGEST_FRACTION)
    count = np.count_nonzero(values) - np.isnan(values).sum()
    return bool(is_small.sum() > 0.95 * count and (values[is_small] % 1).any())


def stated_sizes(samples: Samples, bound: Sequence[Bound]) -> np.ndarray | None:
    """Return a reader's sizes, or the columns `width` and `height` unless those are the box's."""
    sides = {frozenset(column.words) - {"image"}: column for column, _ in having(bound, "values")}
    columns = [sides.get(frozenset([side])) for side in ("width", "height")]
    if stated := having(bound, STATED_SIZE):
        sizes = stated[0].column.parsed[0]
    elif all(columns) and samples.coordinates():
        sizes, box = np.hstack([x.parsed[0] for x in columns if x]), samples.columns.get("box")
        if box is not None and not (abs(box[:, 2:] - box[:, :2] - sizes) > 1.01).any():
            return None
    else:
        return None
    return np.nan_to_num(sizes).clip(0, 2**31).astype(np.int64) if sizes.shape[1] == 2 else None
