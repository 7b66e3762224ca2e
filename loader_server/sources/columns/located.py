"""The points and the box that a sheet's columns of those roles make."""

from collections.abc import Sequence

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.sources import positions
from loader_server.sources.column_names import listed, tokens, words
from loader_server.sources.columns.cell_reader import CellReader
from loader_server.sources.roles import coordinates
from loader_server.sources.roles.decide import Column
from loader_server.sources.rows import notation
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.table import Table

_LENGTHS = frozenset(("mm", "cm", "um", "µm", "μm", "nm", "microns", "inches"))


def add_points(table: Table, reader: CellReader, columns: Sequence[Column], is_told: bool) -> bool:
    """Pairs by their names where those say the axis, and the others in their order.

    Returns whether the file says for each point if it is there.
    """
    by_index = {column.at: column for column in columns if not column.holds_lists}
    named = coordinates.find_points({at: column.meaning for at, column in by_index.items()})
    paired = {at for point in named for at in point.columns}
    parts, names = [], [point.name for point in named]
    for point in named:
        parts.append(_named_point(reader.numbers([by_index[at] for at in point.columns])))
    has_flags = all(point.visibility is not None for point in named)
    if others := [column for column in columns if column.at not in paired]:
        unnamed, step = _unnamed_points(table, reader, others, is_told)
        parts.append(unnamed)
        names += [column.name for column in others[:: 1 if others[0].holds_lists else step]]
        has_flags &= step == 3
    _set_points(table, reader, np.concatenate(parts, axis=1), names)
    _settle_unit(table, columns[0], reader.sheet)
    return has_flags


def _named_point(numbers: np.ndarray) -> np.ndarray:
    """Rows of x y, or of x y v, as [N, 1, 2] with NaN where it is missing."""
    is_there = (numbers[:, 2:] > 0).all(axis=1, keepdims=True)
    return np.where(is_there, numbers[:, :2], np.nan)[:, None]


def _unnamed_points(
    table: Table, reader: CellReader, columns: list[Column], is_told: bool
) -> tuple[np.ndarray, int]:
    """With how many numbers each point took."""
    flat, where = reader.numbers(columns), reader.sheet.where
    points = positions.unnamed_points(flat, table.assumed, where, is_told)
    if points.ndim == 2:
        triples = "" if flat.shape[1] % 3 else ", or pass --assume points=xyv"
        raise LoaderError(
            f"{where}: landmarks need an x and a y for each point, and "
            f"{flat.shape[1]} columns are an odd count: {listed([c.name for c in columns])}. "
            f"Correct --column or --format{triples}."
        )
    return points, flat.shape[1] // points.shape[1]


def _set_points(table: Table, reader: CellReader, points: np.ndarray, names: list[str]) -> None:
    labelled = ~positions.is_missing(points)
    is_partial = (labelled & np.isnan(points).any(axis=2)).any(axis=1)
    message = "a point has only one of x and y, or one that is not finite. Correct it."
    reader.fault(is_partial, "number not finite", message)
    table.columns["landmarks"] = np.where(labelled[..., None], points, 0).astype(np.float32)
    table.columns["labelled"] = labelled
    if reader.sheet.has_names and len(names) == points.shape[1]:
        table.names["landmarks"] = names


def mark_boxless(reader: CellReader, columns: Sequence[Column]) -> None:
    """Under `--per-image`, a row with an empty box only names its image. It is no fault."""
    cells = zip(*(reader.sheet.column(column.at) for column in columns), strict=True)
    reader.fault(
        [all(notation.is_blank(x) or x == "[]" for x in row) for row in cells], "no box", ""
    )


def add_box(table: Table, reader: CellReader, columns: Sequence[Column], may_drop: bool) -> None:
    """Corners, unless the names or the numbers say otherwise. `may_drop` is `--per-image`."""
    where, by_index = reader.sheet.where, {column.at: column for column in columns}
    _check_one_box(reader.sheet, columns[0])
    boxes = coordinates.find_boxes({at: column.meaning for at, column in by_index.items()})
    box = next((box for box in boxes if len(box.columns) == len(columns)), None)
    numbers = reader.numbers([by_index[at] for at in box.columns] if box else columns)
    if not box and numbers.shape[1] != 4:
        raise LoaderError(
            f"{where}: a box needs 4 columns, and has {numbers.shape[1]}: "
            f"{listed([column.name for column in columns])}. Correct --column."
        )
    named, is_sure = _named_form(columns, box, numbers)
    _fault_missing_boxes(table, reader, numbers)
    if may_drop and box and is_sure:
        form = named if named == coordinates.HRNET else table.assumed.get("box") or named
    else:
        form = positions.box_form(numbers, named, is_sure, table.assumed, where)
    table.columns["box"] = positions.corners(numbers, form).astype(np.float32)
    _settle_unit(table, columns[0], reader.sheet)


def _fault_missing_boxes(table: Table, reader: CellReader, numbers: np.ndarray) -> None:
    message = "its box lacks a number. Fill it in, or pass --per-image to keep images without one."
    reader.fault(np.isnan(numbers).any(axis=1), "not a number", message)
    if table.assumed.get("zeros") != "points":
        message = "its box is all 0 or -1, so it has none. Pass --assume zeros=points to keep it."
        reader.fault((numbers == 0).all(axis=1) | (numbers == -1).all(axis=1), "no box", message)


def _check_one_box(sheet: Sheet, column: Column) -> None:
    cells = sheet.probe[column.at] if column.holds_lists else ()
    counts = [len(notation.numbers_in(cell) or ()) for cell in cells]
    if sum(count > 4 and count % 4 == 0 for count in counts) > len(counts) / 20:
        raise LoaderError(
            f"{sheet.where}: the cells of {listed([column.name])} hold more than one box's four "
            "numbers. Write a row for each box, for --per-image, or read the file in Python, for "
            "build_store."
        )


def _named_form(
    columns: Sequence[Column], box: coordinates.Box | None, numbers: np.ndarray
) -> tuple[str, bool]:
    """What the columns' names say of the box's numbers, and whether that is sure."""
    if box:
        # In fractions, x and y are as often the centre.
        return box.form, box.slots != "x y w h" or bool(np.nanmax(numbers, initial=0) > 1.5)
    spelled = [each for each in ("cxcywh", "xywh", "xyxy") if each in tokens(columns[0].meaning)]
    if "height" in words(columns[-1].meaning):
        spelled.append("xywh")
    return (*spelled, "xyxy")[0], columns[0].origin != "guess" or bool(spelled)


def _settle_unit(table: Table, column: Column, sheet: Sheet) -> None:
    """By its name, or by a row of units."""
    said, where = {*words(column.meaning), *words(sheet.units.get(column.at, ""))}, sheet.where
    if said & {"%", "pct", "percent"}:
        doubt = f"{where}: the coordinates are read as percent of the image's width and height."
        if table.assumed.settle("coordinates", "percent", doubt) == "percent":
            table.fractions.append(column.role)
    elif lengths := said & _LENGTHS:
        doubt = f"{where}: the coordinates are in {min(lengths)}, and are read as pixels."
        other = "fractions, once you have divided them by the image's size"
        table.assumed.settle("coordinates", "pixels", doubt, other)


def note_stated_sizes(table: Table) -> None:
    """Beside points or a box, `width` and `height` are the image's, unless they are the box's."""
    names = [set(words(name)) - {"image"} for name in table.names.get("values", [])]
    if {"width"} in names and {"height"} in names and table.columns.keys() & {"box", "landmarks"}:
        sizes = table.columns["values"][:, [names.index({"width"}), names.index({"height"})]]
        box = table.columns.get("box")
        if box is None or not np.allclose(box[:, 2:] - box[:, :2], sizes, atol=1.01):
            table.stated_sizes = np.nan_to_num(sizes).clip(0, 2**31).astype(np.int64)
