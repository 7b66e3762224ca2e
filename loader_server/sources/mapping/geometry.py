"""Map a sample's points and box, or its list of objects, and tell the unit of its coordinates."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOX_LANDMARKS, BOX_MASKS, BOXES
from loader_server.fields import instances
from loader_server.fields.objects import BoxList, record_type
from loader_server.problems import location
from loader_server.sources.mapping import cells, classes, coordinates
from loader_server.sources.mapping.column_map import ColumnMap
from loader_server.sources.mapping.columns import Columns, Series, numbers_of, unclear
from loader_server.sources.notation import tokens, words
from loader_server.sources.reading.annotated import corners_of
from loader_server.sources.reading.rows import OBJECTS, STATED_SIZE, Hint, Rows
from loader_server.sources.samples import LARGEST_FRACTION, Samples, renumbered
from loader_server.sources.spec import ambiguous

_FORMS = ("xyxy", "xywh", "cxcywh")
_PERCENT = {"%", "pct", "percent"}
_LENGTHS = {"mm", "cm", "um", "µm", "μm", "nm", "microns", "inches"}


def add_points(samples: Samples, columns: Columns) -> None:
    """Pair the columns by their names where those say the axis, and the others in their order.

    A point whose cells are empty is not labelled. Half a point makes all of them a blank.
    """
    given, assumed, parts, names = columns.having("landmarks"), columns.assumed, [], list[str]()
    first, paired = given[0], set[Series]()
    for name, axes in coordinates.find_points(given):
        if len({axis.parsed[0].shape[1] for axis in axes}) > 1:
            raise unclear(axes, "hold the axes of points, but differ in length", "values", "skip")
        parts.append(numbers_of(samples, axes).reshape(len(samples), len(axes), -1).swapaxes(1, 2))
        names.append(name)
        paired.update(axes)
    others = [column for column in given if column not in paired]
    if axes := [x for x in others if x.kind == "numbers" and {*x.words[-1:]} & {"x", "y", "z"}]:
        raise unclear(axes, "hold one axis, and points need an x and a y", "values", "skip")
    if others:
        was_usable, numbers = samples.is_usable, numbers_of(samples, others)
        are_pairs = others[0].use.origin == "flag"
        parts.append(_as_points(others, numbers, samples.is_usable, assumed, are_pairs))
        if len(others) == 1 and others[0].parsed[1].any():
            # Only now is it known how many numbers make a point, so that the fault can count those.
            usual = parts[-1].shape[1]
            counts = others[0].items()[0] * usual / numbers.shape[1]
            for row in np.flatnonzero(was_usable & (counts != usual) & (counts > 0)).tolist():
                del samples.faults[row]
                message = f"it has {counts[row]:g} points, and the other samples have {usual}."
                samples.skip_row(row, "wrong number of points", message)
        names += first.hint.names or [column.name for column in others[:: parts[-1].shape[2]]]
    points = np.concatenate(list(map(_visible, parts)), axis=1, dtype=np.float32)
    x, y = points[..., 0], points[..., 1]
    labelled = ~(np.isnan(x) & np.isnan(y))
    # A format with a mark of its own for missing points needs none of these.
    if not first.hint.role or first.rows.format == "sibling":
        labelled &= ~((x == y) & ((x == -1) | (x <= -99)))
        is_zero = labelled & (x == 0) & (y == 0) & any(part.shape[2] == 2 for part in parts)
        if "zeros" not in assumed and (rows := is_zero.any(axis=1) & samples.is_usable).any():
            where = samples.where(int(rows.argmax()))
            raise ambiguous(f"{where} has a point at 0, 0, as tools write a missing one", "zeros")
        labelled &= ~(is_zero & (assumed.get("zeros") == "missing"))
    is_partial = (labelled & np.isnan(x + y)).any(axis=1)
    is_absent = np.all([_lacks_points(column) for column in given], axis=0)
    samples.note_blanks("landmarks", is_partial, "a point lacks its x, y or visibility.")
    samples.note_blanks("landmarks", is_absent, "it has no points.")
    points[~labelled] = 0
    points[is_partial | is_absent], labelled[is_partial | is_absent] = np.nan, False
    samples.columns["landmarks"], samples.columns["labelled"] = points, labelled
    is_named = not first.name.isdigit() and (first.hint.names or not first.hint.role)
    if is_named and len(names) == points.shape[1]:
        samples.item_names["landmarks"] = names


def _lacks_points(column: Series) -> np.ndarray:
    """Return which rows lack the column, or have no list where the others list their points."""
    if column.kind not in cells.NUMBER_LISTS:
        return column.is_lacking
    is_null = np.array(column.array.is_null())
    return ~cells.is_filled(column.array) if column.hint.is_written else is_null


def _visible(points: np.ndarray) -> np.ndarray:
    """Return x and y from `[..., 2]`, or from `[..., 3]` with NaN where the visibility is 0."""
    if points.shape[-1] == 2:
        return points
    # Without its visibility, a point is only half there.
    is_kept = np.concatenate([~(points[..., 2:] <= 0), points[..., 2:] > 0], axis=-1)
    return np.where(is_kept, points[..., :2], np.nan)


def _as_points(
    columns: Sequence[Series],
    numbers: np.ndarray,
    usable: np.ndarray | slice,
    assumed: Mapping[str, str],
    are_pairs: bool = False,
) -> np.ndarray:
    """Cut rows of numbers into x and y, or into x, y and visibility. A depth is left out."""
    first, count, form = columns[0], numbers.shape[1], assumed.get("points", "")
    is_nested = first.kind == "lists" and not first.hint.role
    inner = cells.lists(first.array, first.hint)[0].flatten() if is_nested else None
    sizes = [] if inner is None else np.unique(cells.lengths(inner)).tolist()
    if first.hint.role or sizes == [2]:
        form = "xy"
    elif sizes == [3] and len(form) != 3:
        triples, form = np.nan_to_num(numbers[usable]).reshape(-1, 3), "xyv"
        if not np.isin(triples[:, 2], (0, 1, 2)).all() or triples.any() != triples[:, 2].any():
            cause = "have a third number for each point, which may be no visibility"
            raise unclear(columns, cause, "--assume points=xyz", "--assume points=xyv", "values")
    elif len(sizes) == 1 and 3 < sizes[0] < count and not form:
        cause = f"have lists of {sizes[0]} numbers, where a point has 2 or 3"
        raise unclear(columns, cause, "values", "--assume points=xy if each holds x y pairs")
    elif not form and count % 3 == 0 and not (are_pairs and count % 2 == 0):
        triples = np.nan_to_num(numbers[usable]).reshape(-1, 3)
        thirds, is_small = triples[:, 2], abs(triples[:, :2]).max(initial=0) <= 2
        if np.isin(thirds, (-1, 0, 1, 2)).all() or not is_small and (abs(thirds) <= 1).all():
            if count % 2 == 0 and triples.any():
                cause = "may be x y pairs, but every third number could be a point's visibility"
                raise unclear(columns, cause, "--assume points=xyv", "--assume points=xy")
            form = "xyv" if count % 2 else "xy"
    if count % (size := len(form or "xy")):
        cause = f"have {count} numbers, which make no whole points"
        raise unclear(columns, cause, "--assume points=xyv" if count % 3 == 0 else "values")
    return numbers.reshape(len(numbers), -1, size)[..., : 2 if form == "xyz" else 3]


def box_corners(samples: Samples, columns: Columns, may_drop: bool = False) -> np.ndarray:
    """Return each row's corners. An inverted box puts the form in doubt, unless we `may_drop`."""
    given = columns.having("box")
    named = next((x for x in coordinates.find_boxes(given) if len(x[0]) == len(given)), None)
    given, slots, form = named or (given, "", _spelled_form(given[0]))
    numbers = numbers_of(samples, given)
    if not named and numbers.shape[1] != 4:
        raise unclear(given, f"have {numbers.shape[1]} numbers, and a box has 4", BOXES, "values")
    if form == "hrnet":
        reach = numbers[:, :1] * 100
        return np.hstack([numbers[:, 1:] - reach, numbers[:, 1:] + reach])
    if columns.assumed.get("zeros") != "points":
        is_none = (numbers == 0).all(axis=1) | (numbers == -1).all(axis=1)
        message = "its box is all 0 or -1, so it has none. --assume zeros=points keeps it."
        samples.note_blanks("box", is_none, message)
        numbers[is_none] = np.nan
    known = numbers[samples.is_usable & ~np.isnan(numbers).any(axis=1)]
    # In fractions, a bare x and y are as often the centre as the corner.
    is_open = slots == "x y w h" and 0 < known.max(initial=0) <= LARGEST_FRACTION
    is_inverted = form == "xyxy" and (known[:, 2:] < known[:, :2]).any()
    is_open = is_open or is_inverted and not (may_drop and named)
    return _corners(numbers, given, "" if is_open else form, columns.assumed)


def _spelled_form(column: Series) -> str:
    """Return the form of a box whose columns do not name its sides, if anything tells it."""
    default = "xyxy" if column.use.role == "box" and column.use.origin != "rule" else ""
    return next((form for form in _FORMS if form in tokens(column.meaning)), default)


def _corners(
    numbers: np.ndarray, columns: Sequence[Series], form: str, assumed: Mapping[str, str]
) -> np.ndarray:
    # A reader's boxes are corners already.
    if not (form := "xyxy" if columns[0].hint.role else assumed.get("box", form)):
        cause = "may be two corners, a corner and a size, or a centre and a size"
        raise unclear(columns, cause, *(f"--assume box={form}" for form in _FORMS))
    return np.column_stack(corners_of(list(numbers.T), form))


def units_of(samples: Samples, columns: Columns) -> dict[str, int]:
    """Return the coordinates that are not in pixels, each with the number that spans an image."""
    unit, arrays, said, small = columns.assumed.get("coordinates"), samples.coordinates(), {}, []
    for key, values in arrays.items():
        roles = {BOXES: (key, "box"), BOX_LANDMARKS: (key, "landmarks")}.get(key, (key,))
        first = columns.having(*roles)[:1]
        said[key] = {word for x in first for word in (*words(x.meaning), x.hint.unit)}
        # Fractions lie within one pixel. A few stray numbers do not count.
        is_small = (values != 0) & (abs(values) <= LARGEST_FRACTION)
        count = np.count_nonzero(values) - np.isnan(values).sum()
        if is_small.sum() > 0.95 * count and (values[is_small] % 1).any():
            small.append(key)
    fractions, where = [x for x in arrays if "fractions" in said[x]], printable(samples.files[0])
    if unit == "percent":
        return dict.fromkeys([key for key in arrays if said[key] & _PERCENT] or arrays, 100)
    if unit:
        return {} if unit == "pixels" else dict.fromkeys([*fractions, *small] or arrays, 1)
    for key in arrays:
        if other := said[key] & (_PERCENT | _LENGTHS):
            units = ("percent", "pixels") if other & _PERCENT else ("pixels",)
            raise ambiguous(f"{where}: the {key} may be in {min(other)}", "coordinates", *units)
        if key in small and key not in fractions:
            doubt = f"{where}: the {key} would lie within one pixel, as fractions of the image do"
            raise ambiguous(doubt, "coordinates", "fractions", "pixels")
    return dict.fromkeys(fractions, 1)


def stated_sizes(columns: Columns, box: np.ndarray | None) -> np.ndarray | None:
    """Return a reader's sizes, or the columns `width` and `height` unless those are the box's."""
    sides = {frozenset(column.words) - {"image"}: column for column in columns.having("values")}
    found = [sides[side] for x in ("width", "height") if (side := frozenset([x])) in sides]
    stated = columns.having(STATED_SIZE)[:1]
    if not stated and not (found[1:] and columns.having("landmarks", "box", BOXES)):
        return None
    sizes = np.hstack([column.parsed[0] for column in stated or found])
    if sizes.shape[1] != 2:
        return None
    if not stated and box is not None and not (abs(box[:, 2:] - box[:, :2] - sizes) > 1.01).any():
        return None
    return np.nan_to_num(sizes).clip(0, 2**31).astype(np.int64)


def items_of(column: Series) -> tuple[np.ndarray, Series]:
    """Return how many items each cell lists, and a column of all of them."""
    if column.kind == "names" and column.hint.is_written:
        lists = cells.tags(column.array, column.hint)
    else:
        lists = cells.lists(column.array, column.hint)[0]
    counts, rows = cells.lengths(lists), column.rows
    files, lines = rows.files.repeat(counts), rows.lines.repeat(counts)
    items = Rows(rows.format, rows.table, files, lines, rows.hints)
    return counts, column.with_array(lists.flatten(), rows=items)


def _reader_part(boxes: Series, name: str) -> np.ndarray:
    """Return what the `ObjectColumn` of these boxes has under this name, for each object."""
    part = pc.struct_field(pc.list_flatten(boxes.rows.table[boxes.name.rpartition(".")[0]]), name)
    return np.asarray(part.combine_chunks().to_numpy(zero_copy_only=False))


def add_listed_objects(samples: Samples, columns: Columns, column_map: ColumnMap) -> None:
    """Give the samples the objects of columns that have a list in each cell."""
    (boxes,), items = columns.having(BOXES), dict[str, Series]()
    counts, box_items = items_of(boxes)
    is_blank = np.array(boxes.array.is_null()) & (columns.flags.filling is None)
    message = "its boxes are null, where [] is none. --blank 0 reads both alike."
    samples.note_blanks(BOXES, is_blank, message)
    for column in columns.having(BOX_LABELS, BOX_CROWD, BOX_LANDMARKS):
        lengths, found = items_of(column)
        message = f"its {column.name} must have an item for each of its boxes. Correct it."
        is_odd = lengths != counts
        samples.skip(is_odd & (lengths > 0) & ~is_blank, "wrong number of fields", message)
        # Without their list, the boxes are no crowds and have no points. A class has no default.
        if column.use.role == BOX_LABELS:
            samples.note_blanks(BOXES, is_odd & (lengths == 0), f"its boxes have no {column.name}.")
            is_blank |= is_odd & (lengths == 0)
        starts = np.repeat(lengths.cumsum() - lengths - (counts.cumsum() - counts), counts)
        indices = pa.array(starts + np.arange(len(starts)), mask=np.repeat(is_odd, counts))
        items[column.use.role] = found.take(indices, box_items.rows)
    lengths, numbers, _ = box_items.items()
    given = np.full((len(lengths), 4), np.nan)
    given[lengths == 4] = numbers[np.repeat(lengths == 4, lengths)].reshape(-1, 4)
    corners = _corners(given, [boxes], _spelled_form(boxes), columns.assumed)
    known = next((field.shape[1] for field in column_map.schema if field.name == BOXES), 0)
    points = np.full((len(corners), known, 2), np.nan)
    if BOX_LANDMARKS in items and len((listed := items[BOX_LANDMARKS].items())[1]):
        # An object with fewer points than the others has the rest missing.
        sizes, numbers, _ = listed
        padded = np.full((len(corners), sizes.max()), np.nan)
        padded[np.arange(padded.shape[1]) < sizes[:, None]] = numbers
        points = _visible(_as_points([items[BOX_LANDMARKS]], padded, slice(None), columns.assumed))
        low, high = np.fmin.reduce(points[lengths == 0], 1), np.fmax.reduce(points[lengths == 0], 1)
        # An object without a box gets the one around its points. A pixel reaches past its point.
        corners[lengths == 0] = np.hstack([low, high + (high.max(axis=1) > 1)[:, None]])
    if points.shape[1] and boxes.hint.names:
        samples.item_names[BOX_LANDMARKS] = list(boxes.hint.names)
    files, lines = box_items.rows.files, box_items.rows.lines
    if boxes.hint.role == OBJECTS:
        files, lines = _reader_part(boxes, "file"), _reader_part(boxes, "line")
    objects = Samples(files, lines, samples.names.repeat(counts))
    objects.columns = {"owner": np.arange(len(counts)).repeat(counts), "box": corners}
    crowds = items[BOX_CROWD].parsed[0][:, 0] if BOX_CROWD in items else np.zeros(len(corners))
    objects.columns |= {"points": points, "crowd": crowds > 0}
    if columns.having(BOX_MASKS):
        objects.columns["mask"] = _reader_part(boxes, "mask")
    _add_objects(samples, objects, items.get(BOX_LABELS), is_blank, column_map)


def first_rows(names: Sequence[str]) -> np.ndarray:
    """Return, for each row, the first row that names the same image."""
    firsts: dict[str, int] = {}
    rows = (firsts.setdefault(os.path.normpath(name), row) for row, name in enumerate(names))
    return np.fromiter(rows, np.int64, len(names))


def grouped(samples: Samples, columns: Columns, column_map: ColumnMap) -> Samples:
    """Return a sample for each image, from rows that each have one box or none."""
    images, owners = np.unique(firsts := first_rows(list(samples.names)), return_inverse=True)
    # A fault of a box leaves its image a sample. Any other fault skips the image.
    rows = Samples(samples.files, samples.lines, samples.names, skips_blanks=True)
    corners, points = box_corners(rows, columns, may_drop=True), np.empty((len(rows), 0, 2))
    if columns.having("landmarks"):
        add_points(rows, columns)
        points = np.where(rows.columns["labelled"][..., None], rows.columns["landmarks"], np.nan)
        samples.item_names[BOX_LANDMARKS] = rows.item_names.get("landmarks", [])
    samples.dropped += rows.skipped()
    for row, fault in list(samples.faults.items()):
        samples.faults.setdefault(int(firsts[row]), fault)
    is_lacking = columns.having("box")[0].is_lacking & (columns.flags.filling is None)
    is_blank = np.bincount(firsts, is_lacking, len(rows)) > 0
    message = "it has no cells for a box, where empty ones are none. --blank 0 reads both alike."
    samples.note_blanks(BOXES, is_blank, message)
    kept = np.flatnonzero(rows.is_usable & ~np.isnan(corners).all(axis=1))
    crowds = np.any([column.parsed[0][:, 0] > 0 for column in columns.having(BOX_CROWD)], axis=0)
    rows.columns = {"owner": owners, "box": corners, "points": points}
    rows.columns["crowd"] = np.broadcast_to(crowds, len(rows))
    if labels := classes.class_column(columns):
        labels = labels.take(pa.array(kept), labels.rows.take(pa.array(kept), {}))
    samples.stated_sizes = stated_sizes(columns, corners)
    samples = samples.select(images)
    _add_objects(samples, rows.select(kept), labels, is_blank[images], column_map)
    return samples


def _add_objects(
    samples: Samples, objects: Samples, labels: Series | None, is_blank: np.ndarray, by: ColumnMap
) -> None:
    """Give the samples their boxes. A bad box or mask is dropped and counted.

    `objects` has a row for each box, with the columns `owner`, `box`, `crowd`, `points` and
    perhaps `mask`. A missing point is NaN. A sample that `is_blank` gets no boxes.
    """
    owners, corners, points = (objects.columns[key] for key in ("owner", "box", "points"))
    cure, numbers = "Correct it, or remove it.", np.zeros(len(owners), np.int64)
    for is_bad, cause, what in (
        (~(abs(corners) < 1e30).all(axis=1), "box not finite", "lacks four finite numbers"),
        ((corners[:, 2:] < corners[:, :2]).any(axis=1), "inverted box", "ends before it starts"),
        ((corners[:, 2:] == corners[:, :2]).any(axis=1), "empty box", "has no area"),
    ):
        for box in np.flatnonzero(is_bad).tolist():
            shown = ", ".join(f"{number:g}" for number in corners[box])
            objects.skip_row(box, cause, f"a box {what} ({shown}). {cure}")
    if labels:
        found, samples.item_names[BOXES], unknown = classes.numbered(labels, by.box_numbering)
        if labels.distinct:
            numbers = found
            objects.skip(numbers < 0, "unknown class", f"a box has a class below 0. {cure}")
            for box, why in unknown.items():
                objects.skip_row(box, "unknown class", f"a box has {why} {cure}")
    kept = np.flatnonzero(objects.is_usable & ~is_blank[owners])
    kept = kept[owners[kept].argsort(kind="stable")]
    objects.faults = {box: x for box, x in objects.faults.items() if not is_blank[owners[box]]}
    samples.dropped += objects.skipped()
    records = np.zeros(len(kept), record_type(points.shape[1]))
    records["label"], records["crowd"] = numbers[kept], objects.columns["crowd"][kept]
    records["box"], records["labelled"] = corners[kept], (abs(points[kept]) < 1e30).all(axis=2)
    records["points"] = np.where(records["labelled"][..., None], points[kept], 0)
    masks, polygon_points = objects.columns.get("mask"), np.zeros(len(samples), np.int64)
    if masks is not None:
        masks = masks[kept]
        for place in np.flatnonzero(masks).tolist():
            masks[place] = mask = instances.decode_segmentation(masks[place])
            polygon_points[owners[box := kept[place]]] += mask.point_count
            if mask.fault:
                fault = instances.fault_of(objects.names[box], mask.fault)
                samples.dropped.append(objects.problem(box, fault))
    counts = np.bincount(owners[kept], minlength=len(samples))
    as_boxes = f"Simplify them, or pass --column {OBJECTS}.mask=skip to read only the boxes"
    for totals, what, limit, advice in (
        (counts, "boxes", limits.BOXES, "Cut it into tiles, or remove some"),
        (polygon_points, "polygon points", limits.POLYGON_POINTS, as_boxes),
    ):
        if totals.max() > limit:
            raise LoaderError(
                f"{samples.where(int(totals.argmax()))} has {totals.max():,} {what}, past the "
                f"limit of {limit:,} an image. {advice}."
            )
    samples.boxes = BoxList(records, counts, is_blank, masks)


def exploded(columns: Columns) -> Columns:
    """Return a row for each of a reader's objects that is a sample, in the order of their file."""
    boxes, flags = columns.having(BOXES)[0], columns.flags
    rows, others = boxes.rows, [column for column in columns if column.hint.role != OBJECTS]
    numbers, files, lines = (_reader_part(boxes, name) for name in ("number", "file", "line"))
    has_polygons = rows.format == "cvat" and (numbers < 0).any()
    if has_polygons and not (flags.format or "skeleton" in flags.assumed):
        raise LoaderError(
            f"{location(files[0], lines[numbers.argmin()])}: a polygon is no sample of its own. "
            "Pass --per-image to read its box and mask, or --format cvat to leave polygons out."
        )
    if rows.format == "cvat" and (numbers < 0).all():
        return Columns(others, flags)
    kept = np.flatnonzero(numbers >= 0)
    kept = kept[np.lexsort((numbers[kept], pa.array(files[kept]).dictionary_encode().indices))]
    owners = np.asarray(pc.list_parent_indices(boxes.array))[kept]
    table = rows.table.drop_columns([OBJECTS]).take(owners)
    taken = Rows(rows.format, table, files[kept], lines[kept], rows.hints)
    taken.faults, taken.problems = renumbered(columns.faults, owners), rows.problems + rows.dropped
    found = Columns((column.take(pa.array(owners), taken) for column in others), flags)
    for listed, single in (BOXES, "box"), (BOX_LANDMARKS, "landmarks"), (BOX_LABELS, "label"):
        for column in columns.having(listed):
            array, use = column.array.flatten().take(kept), replace(column.use, role=single)
            found.append(column.with_array(array, rows=taken, use=use))
            if single != "label" and not len(array.flatten()):
                found.pop()
    for labels in (column for column in found.having("label") if column.hint.role == OBJECTS):
        # A single class counts only if it is asked for, or is the written name of a box.
        stated, (written, places) = labels.hint.sample_classes, labels.encoded
        is_asked = flags.classes or flags.like and flags.like.field("label")
        counts_alone = is_asked or found.having("box") and not stated
        found.remove(labels)
        if len(stated or labels.distinct) > (0 if counts_alone else 1):
            # Samples number their classes in the order of the names, and not by their ids.
            names = {str(number): name for number, name in labels.hint.classes.items()}
            array = pa.array([names.get(x, x) or None for x in written], pa.string()).take(places)
            hint = Hint("label", classes=dict(enumerate(stated)))
            found.append(labels.with_array(array, hint=hint))
    return found
