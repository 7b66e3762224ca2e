"""Map any number of boxes to a sample, or give each object a sample of its own."""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOX_LANDMARKS, BOX_MASKS, BOXES
from loader_server.fields import instances
from loader_server.fields.objects import BoxList, record_type
from loader_server.problems import Problem, location
from loader_server.sources.mapping import cells, classes, geometry
from loader_server.sources.mapping.column_map import CLASS_NAME, ColumnMap, Flags
from loader_server.sources.mapping.columns import Bound, Column, flaws_of, having, rows_among
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import Hint
from loader_server.sources.samples import Samples, renumbered
from loader_server.sources.spec import filling

_AS_SINGLE = {BOXES: "box", BOX_LANDMARKS: "landmarks", BOX_LABELS: "label"}


class ObjectArrays(NamedTuple):
    """Each array has a row for each box, but `is_blank` has one for each sample.

    `points` is `[N, K, 2]`, with NaN for missing ones. `masks` has the bytes of a `Segmentation`,
    or None.
    """

    owners: np.ndarray
    corners: np.ndarray
    labels: Column | None
    crowds: np.ndarray
    points: np.ndarray
    files: np.ndarray
    lines: np.ndarray
    is_blank: np.ndarray
    masks: np.ndarray | None = None


def items_of(column: Column) -> tuple[np.ndarray, Column]:
    """Return how many items each cell lists, and a column of all of them."""
    if column.kind == "names" and column.hint.is_written:
        lists = cells.tags(column.array, column.hint)
    else:
        lists = cells.lists(column.array, column.hint)[0]
    counts = np.asarray(lists.value_lengths().fill_null(0), np.int64)
    owners = np.repeat(np.arange(len(counts)), counts)
    files, lines = column.rows.files[owners], column.rows.lines[owners]
    rows = dataclasses.replace(column.rows, files=files, lines=lines, faults={})
    return counts, dataclasses.replace(column, array=lists.flatten(), rows=rows)


def _reader_part(boxes: Column, name: str) -> np.ndarray:
    """Return what the `ObjectColumn` of these boxes has under this name, for each object."""
    objects = boxes.rows.table[boxes.name.rpartition(".")[0]]
    part = pc.struct_field(pc.list_flatten(objects), name)
    return np.asarray(part.combine_chunks().to_numpy(zero_copy_only=False))


def listed_objects(samples: Samples, bound: Sequence[Bound], column_map: ColumnMap) -> ObjectArrays:
    """Return the objects of columns that have a list in each cell."""
    (boxes,), assumed = having(bound, BOXES), column_map.flags.assumed
    counts, box_items = items_of(boxes.column)
    blank, items = column_map.flags.blank, dict[str, Column]()
    is_blank = np.array(boxes.column.array.is_null()) & (filling(blank) is None)
    message = "its boxes are null, where [] is none. --blank 0 reads both alike."
    samples.note_blanks(BOXES, is_blank, message, blank)
    for column, use in having(bound, BOX_LABELS, BOX_CROWD, BOX_LANDMARKS):
        lengths, items[use.role] = items_of(column)
        message = f"its {column.name} must have an item for each of its boxes. Correct it."
        is_odd = lengths != counts
        samples.skip(is_odd & (lengths > 0) & ~is_blank, "wrong number of fields", message)
        # Without their list, the boxes are no crowds and have no points. A class has no default.
        if use.role == BOX_LABELS:
            is_bare = is_odd & (lengths == 0)
            samples.note_blanks(BOXES, is_bare, f"its boxes have no {column.name}.", blank)
            is_blank |= is_bare
        starts = np.repeat(lengths.cumsum() - lengths - (counts.cumsum() - counts), counts)
        indices = pa.array(starts + np.arange(len(starts)), mask=np.repeat(is_odd, counts))
        items[use.role] = items[use.role].taking(indices, box_items.rows)
    lengths, numbers, _ = box_items.items()
    given = np.full((len(lengths), 4), np.nan)
    given[lengths == 4] = numbers[np.repeat(lengths == 4, lengths)].reshape(-1, 4)
    corners = geometry.corners(given, [boxes.column], geometry.spelled_form(boxes), assumed)
    points = _padded_points(items.get(BOX_LANDMARKS), len(corners), column_map)
    if points.size and (is_boxless := lengths == 0).any():
        low, high = np.fmin.reduce(points, axis=1), np.fmax.reduce(points, axis=1)
        # A pixel reaches one past its point, and a fraction does not.
        corners[is_boxless] = np.hstack([low, high + (high.max(axis=1) > 1)[:, None]])[is_boxless]
    crowds = items[BOX_CROWD].parsed[0][:, 0] > 0 if BOX_CROWD in items else np.zeros_like(lengths)
    files, lines = box_items.rows.files, box_items.rows.lines
    if boxes.column.hint.role == OBJECTS:
        files, lines = _reader_part(boxes.column, "file"), _reader_part(boxes.column, "line")
    if points.shape[1] and boxes.column.hint.names:
        samples.item_names[BOX_LANDMARKS] = list(boxes.column.hint.names)
    owners = np.repeat(np.arange(len(counts)), counts)
    labels = items.get(BOX_LABELS)
    masks = _reader_part(boxes.column, "mask") if having(bound, BOX_MASKS) else None
    return ObjectArrays(owners, corners, labels, crowds, points, files, lines, is_blank, masks)


def _padded_points(column: Column | None, count: int, column_map: ColumnMap) -> np.ndarray:
    """Return each object's points. One with fewer than the others has the rest missing."""
    if column is None or not len((found := column.items())[1]):
        known = next((x.shape[1] for x in column_map.schema if x.name == BOXES), 0)
        return np.full((count, known, 2), np.nan)
    lengths, numbers, _ = found
    padded = np.full((count, lengths.max()), np.nan)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = numbers
    size = geometry.numbers_a_point([column], padded, column_map.flags.assumed, is_told=False)
    return geometry.visible_points(geometry.as_points(padded, size, column_map.flags.assumed))


def first_rows(names: Sequence[str]) -> np.ndarray:
    """Return, for each row, the first row that names the same image."""
    firsts: dict[str, int] = {}
    rows = (firsts.setdefault(os.path.normpath(name), row) for row, name in enumerate(names))
    return np.fromiter(rows, np.int64, len(names))


def grouped_objects(
    samples: Samples, bound: Sequence[Bound], column_map: ColumnMap
) -> tuple[Samples, ObjectArrays]:
    """Return a sample for each image, from rows that each have one box or none."""
    assumed, firsts = column_map.flags.assumed, first_rows(list(samples.names))
    # A fault of a box leaves its image a sample. Any other fault skips the image.
    rows = Samples(samples.files, samples.lines, samples.names)
    corners = geometry.box_corners(rows, having(bound, "box"), assumed, "skip", may_drop=True)
    points = np.empty((len(rows), 0, 2))
    if own_points := having(bound, "landmarks"):
        geometry.add_points(rows, own_points, assumed, "skip")
        points = np.where(rows.columns["labelled"][..., None], rows.columns["landmarks"], np.nan)
        samples.item_names[BOX_LANDMARKS] = rows.item_names.get("landmarks", [])
    samples.dropped.extend(rows.skipped())
    for row, fault in list(samples.faults.items()):
        samples.faults.setdefault(int(firsts[row]), fault)
    kept = np.flatnonzero(rows.is_usable & ~np.isnan(corners).all(axis=1))
    crowds = np.zeros(len(rows), bool)
    for column, _ in having(bound, BOX_CROWD):
        crowds |= column.parsed[0][:, 0] > 0
    labels = class_column(bound, "label")
    images, blank = np.unique(firsts), column_map.flags.blank
    is_lacking = having(bound, "box")[0].column.is_lacking & (filling(blank) is None)
    is_blank = np.bincount(firsts, is_lacking, len(rows)) > 0
    message = "it has no cells for a box, where empty ones are none. --blank 0 reads both alike."
    samples.note_blanks(BOXES, is_blank, message, blank)
    objects = ObjectArrays(
        images.searchsorted(firsts[kept]),
        corners[kept],
        labels and labels.taking(pa.array(kept), labels.rows.taking(pa.array(kept), {})),
        *(crowds[kept], points[kept], rows.files[kept], rows.lines[kept], is_blank[images]),
    )
    sizes = geometry.stated_sizes(dataclasses.replace(rows, columns={"box": corners}), bound)
    return dataclasses.replace(samples, stated_sizes=sizes).select(images), objects


def class_column(bound: Sequence[Bound], role: str) -> Column | None:
    """Return the column of this role, with the names that another gives its numbers."""
    if not (found := having(bound, role)):
        return None
    column = found[0].column
    for names, _ in having(bound, CLASS_NAME) if role == "label" else ():
        numbers, is_blank, is_bad = column.wholes
        pairs = zip(numbers.tolist(), names.texts(), is_blank | is_bad, strict=True)
        stated: dict[int, str] = {}
        for number, name, _ in (pair for pair in pairs if not pair[2]):
            stated[number] = name or stated.get(number, str(number))
        return dataclasses.replace(column, hint=replace(column.hint, classes=stated))
    return column


def with_boxes(samples: Samples, objects: ObjectArrays, column_map: ColumnMap) -> Samples:
    """Give the samples their boxes. A bad box is dropped and counted, and its image stays."""
    corners, count = objects.corners, len(objects.owners)
    first, second, faults = corners[:, :2], corners[:, 2:], {}
    labels = np.zeros(count, np.int64)
    if objects.labels:
        numbers, names, unknown = classes.numbered(objects.labels, column_map.box_numbering)
        samples.item_names[BOXES] = names
        if objects.labels.distinct:
            unknown |= dict.fromkeys(np.flatnonzero(numbers < 0).tolist(), "a class below 0.")
            faults = {box: ("unknown class", f"a box has {why}") for box, why in unknown.items()}
            labels = numbers
    for is_bad, cause, what in (
        ((second == first).any(axis=1), "empty box", "has no area"),
        ((second < first).any(axis=1), "inverted box", "ends before it starts"),
        (~(abs(corners) < 1e30).all(axis=1), "box not finite", "lacks four finite numbers"),
    ):
        for box in np.flatnonzero(is_bad).tolist():
            faults[box] = cause, f"a box {what} ({', '.join(f'{x:g}' for x in corners[box])})."
    is_unknown = objects.is_blank[objects.owners]
    for box, (cause, why) in sorted(x for x in faults.items() if not is_unknown[x[0]]):
        message = f"{samples.names[objects.owners[box]]}: {why} Correct it, or remove it."
        samples.dropped.append(Problem(objects.files[box], int(objects.lines[box]), cause, message))
    kept = np.delete(np.arange(count), [*faults, *np.flatnonzero(is_unknown)])
    kept = kept[objects.owners[kept].argsort(kind="stable")]
    records = np.zeros(len(kept), record_type(objects.points.shape[1]))
    records["box"], records["label"] = corners[kept], labels[kept]
    records["crowd"] = objects.crowds[kept]
    records["labelled"] = (abs(objects.points[kept]) < 1e30).all(axis=2)
    records["points"] = np.where(records["labelled"][..., None], objects.points[kept], 0)
    counts = np.bincount(objects.owners[kept], minlength=len(samples))
    if counts.max() > limits.BOXES:
        raise LoaderError(
            f"{samples.where(int(counts.argmax()))} has {counts.max()} boxes, past the limit of "
            f"{limits.BOXES} an image. Cut it into tiles, or remove some."
        )
    masks = None if objects.masks is None else _masks_of(samples, objects, objects.masks, kept)
    return dataclasses.replace(samples, boxes=BoxList(records, counts, objects.is_blank, masks))


def _masks_of(
    samples: Samples, objects: ObjectArrays, encoded: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """Return the masks of these boxes. A bad one is counted, and its box stays."""
    masks, points = np.full(len(kept), None), np.zeros(len(samples), np.int64)
    for place, box in enumerate(kept.tolist()):
        if encoded[box]:
            masks[place] = mask = instances.decode_segmentation(encoded[box])
            points[objects.owners[box]] += mask.point_count
            if mask.fault:
                fault = instances.fault_of(samples.names[objects.owners[box]], mask.fault)
                samples.dropped.append(Problem(objects.files[box], int(objects.lines[box]), *fault))
    if points.max() > limits.POLYGON_POINTS:
        raise LoaderError(
            f"{samples.where(int(points.argmax()))} has {points.max():,} polygon points, past the "
            f"limit of {limits.POLYGON_POINTS:,} an image. Simplify its polygons, or pass --column "
            f"{OBJECTS}.mask=skip to read only the boxes."
        )
    return masks


def exploded(bound: Sequence[Bound], flags: Flags) -> list[Bound]:
    """Return a row for each of a reader's objects that is a sample, in the order of their file."""
    boxes = having(bound, BOXES)[0].column
    rows, others = boxes.rows, [pair for pair in bound if pair.column.hint.role != OBJECTS]
    numbers, files, lines = (_reader_part(boxes, name) for name in ("number", "file", "line"))
    is_waived = flags.format or "skeleton" in flags.assumed
    if rows.format == "cvat" and (numbers < 0).any() and not is_waived:
        raise LoaderError(
            f"{location(files[0], lines[numbers.argmin()])}: a polygon is no sample of its own. "
            "Pass --per-image to read its box and mask, or --format cvat to leave polygons out."
        )
    if rows.format == "cvat" and (numbers < 0).all():
        return others
    owners = np.asarray(pc.list_parent_indices(boxes.array))
    kept = np.flatnonzero(numbers >= 0)
    kept = kept[np.lexsort((numbers[kept], pa.array(files[kept]).dictionary_encode().indices))]
    faults, lacking = flaws_of(rows_among(bound))
    images, objects = pa.array(owners[kept]), pa.array(kept)
    plain = dataclasses.replace(rows, table=rows.table.drop_columns([OBJECTS]))
    taken = dataclasses.replace(
        plain.taking(images, renumbered(faults, owners[kept])),
        lacking=renumbered(lacking, owners[kept]),
        lines=lines[kept],
        files=files[kept],
        problems=[*rows.problems, *rows.dropped],
        dropped=(),
    )
    found = [Bound(column.taking(images, taken), use) for column, use in others]
    for column, use in having(bound, *_AS_SINGLE):
        items = dataclasses.replace(column, array=column.array.flatten()).taking(objects, taken)
        if use.role != BOX_LABELS and len(items.array.flatten()):
            found.append(Bound(items, replace(use, role=_AS_SINGLE[use.role])))
        elif use.role == BOX_LABELS and _has_classes(items, flags, bool(having(found, "box"))):
            found.append(Bound(_by_name(items), replace(use, role="label")))
    return found


def _has_classes(labels: Column, flags: Flags, has_boxes: bool) -> bool:
    """Return whether the samples get a class. A single one counts only as a box's written name."""
    stated = labels.hint.sample_classes
    is_asked = flags.classes or flags.like and flags.like.field("label")
    return len(stated or labels.distinct) > (0 if is_asked or has_boxes and not stated else 1)


def _by_name(labels: Column) -> Column:
    """Return the names of the classes, which samples number in sorted order, not by their ids."""
    written, places = labels.encoded
    names = {str(number): name for number, name in labels.hint.classes.items()}
    array = pa.array([names.get(cell, cell) or None for cell in written], pa.string()).take(places)
    hint = Hint(role="label", classes=dict(enumerate(labels.hint.sample_classes)))
    return dataclasses.replace(labels, array=array, hint=hint)
