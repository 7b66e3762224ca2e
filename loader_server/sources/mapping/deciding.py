"""Make the `ColumnMap` from a source's first rows, their hints, their layout and the flags."""

import os
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOXES, IMAGE, TEXT
from loader_server.sources import notation
from loader_server.sources.mapping import classes, geometry, roles
from loader_server.sources.mapping.applying import SPELLINGS, Mapper
from loader_server.sources.mapping.column_map import CLASS_NAME, ColumnMap, ColumnRole, Flags
from loader_server.sources.mapping.columns import (
    Columns,
    Series,
    columns_of,
    flags_for,
    give,
    unclear,
)
from loader_server.sources.reading.rows import SECOND, Hint, Rows
from loader_server.sources.reading.table import LAYOUTS
from loader_server.sources.samples import Samples
from loader_server.sources.spec import ColumnFlag, ambiguous

# These assumptions say how one file was saved, so `--like` does not pass them on.
_OF_ONE_FILE = ("decimal", "hash", "ending", "encoding", "trailing", "skipped")
_FACE_FLAGS = "pose expression illumination make-up occlusion blur"
# A column of whole numbers beside fractions is no chance in this many rows.
_ENOUGH_ROWS = 4
# At most so many rows, from all over a list, tell its layout.
_PROBED_ROWS = 10_000


def map_first(
    lists: Sequence[Rows], flags: Flags, is_whole: bool, checks_flags: bool = True
) -> tuple[ColumnMap, Samples]:
    """Return the map, as yet without its schema, and the samples that it makes of these rows.

    The first list gives the samples, and the others are joined to it. Unless it `is_whole`, a
    flag may speak of a text or a value that only later rows have.
    """
    for rows in (rows for rows in lists if len(rows) == len(rows.faults)):
        reasons = [f"{rows.where(row)}: {printable(x[1], 600)}" for row, x in rows.faults.items()]
        raise _no_samples(rows.format, [*reasons, *rows.problems])
    first, *joined = tables = [columns_of(rows, flags) for rows in lists]
    names, format_name = [column.name for table in tables for column in table], lists[0].format
    for name, role in () if is_whole else dict(flags.columns).items():
        if role in (TEXT, "values") and not ColumnFlag(name, role).matched(names):
            blanks = pa.nulls(len(lists[0]))
            first.append(Series(name, blanks, Hint(), lists[0], ColumnRole(name, 0)))
    if like := flags.like:
        # The form and the unit of coordinates pass only to the same columns or the same format.
        located = {name for name, role in like.roles.items() if role in ("box", "landmarks", BOXES)}
        is_same_format = like.format == format_name or notation.are_numbers(names)
        is_alike = not located.isdisjoint(names) if located else is_same_format
        kept_back = _OF_ONE_FILE if is_alike else (*_OF_ONE_FILE, "box", "coordinates")
        inherited = {name: value for name, value in like.assumed.items() if name not in kept_back}
        flags = replace(flags, assumed=inherited | flags.assumed)
    format_name = _give_roles(first := Columns(first, flags), is_joined=False)
    for columns in (joined := [Columns(table, replace(flags, format=None)) for table in joined]):
        try:
            _give_roles(columns, is_joined=True)
        except LoaderError as error:
            note = " A number in --column counts in every list, so give this one a header row."
            raise LoaderError(f"{error}{'' if columns.has_header else note}") from None
    if joined:
        _give_partitions([first, *joined])
    joins = [_find_join(first, columns) for columns in joined]
    for columns in first, *joined:
        roles.finish(columns)
    uses = [[column.use for column in columns] for columns in (first, *joined)]
    column_map = ColumnMap(format_name, flags, uses, joins)
    columns = (mapper := Mapper(column_map, joined)).bind(first)
    labels, box_labels = classes.class_column(columns), None
    if listed := columns.having(BOX_LABELS):
        box_labels = geometry.items_of(listed[0])[1]
    elif flags.groups_boxes and columns.having("box"):
        labels, box_labels = None, labels
    has_boxes = bool(box_labels or columns.having(BOXES))
    column_map.numbering = classes.choose_numbering(labels, flags, "label", not has_boxes)
    column_map.box_numbering = classes.choose_numbering(box_labels, flags, BOXES, has_boxes)
    samples = mapper.samples_of(columns)
    if not samples.is_usable.any():
        raise _no_samples(format_name, samples.skipped())
    samples.units = column_map.units = geometry.units_of(samples, columns)
    headers = [[use.name for use in uses] for uses in column_map.lists]
    headers += [[*roles.their_roles(like), *(field.name for field in like.schema)]] if like else []
    for flag in flags.columns if checks_flags else ():
        if not any(map(flag.matched, headers)) and (is_whole or flag.role != "skip"):
            raise LoaderError(
                f"{flag} matches no column. {printable(lists[0].files[0])} has the columns "
                f"{notation.listed(headers[0])}. Correct the flag, or leave it out."
            )
    return column_map, samples


def _no_samples(format_name: str, reasons: Sequence[object]) -> LoaderError:
    return LoaderError(
        f"The source gives no samples when it is read as {format_name}. If that is the wrong "
        "format, pass --format." + "".join(f"\n{reason}" for reason in reasons[:3])
    )


def _give_roles(columns: Columns, is_joined: bool) -> str:
    """Give every column of one list its role, and return the list's format."""
    roles.give_stated(columns, is_joined)
    format_name = columns[0].rows.format
    layout = "" if columns.has_header else _give_by_layout(columns)
    roles.give_by_names(columns)
    if columns.flags.groups_boxes and columns.having("box"):
        _skip_varying(columns)
    return layout if layout and format_name == "csv" else format_name


def _skip_varying(columns: Columns) -> None:
    """With a row for each box, keep another column only if each image's rows agree on it."""
    firsts = geometry.first_rows(columns.having(IMAGE)[0].paths())
    sizes = (x for x in columns.having("values") if notation.says_only(x.name, "box", "area"))
    give(sizes, "skip", "the box says the same")
    numbers = columns.having("attributes", "values")
    give((x for x in numbers if roles.CROWD.fullmatch(x.name)), BOX_CROWD, "its name says so")
    of_a_box = columns.having("box", "landmarks", "label", CLASS_NAME, BOX_CROWD, IMAGE, "skip")
    others = [column for column in columns if column not in of_a_box and column.kind != "file"]
    varying = {x: rows for x in others if (rows := x.encoded[1] != x.encoded[1][firsts]).any()}
    cause = "differ among the rows of one image, and a box has only a class and points"
    for column, differs in varying.items():
        fixes = ["skip"] if columns.having("label") else ["skip", "label"]
        if fixes[1:] or column.use.origin == "flag" or column.use.role == "split":
            raise unclear([column], cause, *fixes, row=int(differs.argmax()))
    give(varying, "skip", "it is not the same in all rows of an image")


def _ids(columns: Columns) -> list[Series]:
    """Return the columns beside the image that could name it, with a bare `id` last."""
    others = [column for column in columns if column.use.role not in (IMAGE, "label")]
    named = [x for x in others if notation.names_path(x.name) or x.name == "1"]
    return sorted(named, key=lambda column: column.words == ("id",))


def _find_join(first: Columns, joined: Columns) -> tuple[str, str, str]:
    """Return the names of the two columns on which the lists agree, and in which spelling."""
    image, other = first.having(IMAGE)[0], joined.having(IMAGE)[0]
    tries = [(column, other, "path") for column in (image, *_ids(first))]
    tries += [(image, column, "path") for column in _ids(joined)]
    for ours, theirs, spelling in *tries, (image, other, "stem"):
        spell = SPELLINGS[spelling]
        if not set(map(spell, ours.paths())).isdisjoint(map(spell, theirs.paths())):
            return ours.name, theirs.name, spelling
    raise LoaderError(
        f"{other.rows.where()}: {printable(other.paths(1)[0])} and the rows below name none of the "
        f"images of {image.rows.where()}, such as {printable(image.paths(1)[0])}. Joined lists "
        "must write their paths alike, or share a column of ids, in the first samples already."
    )


def _give_partitions(lists: Sequence[Columns]) -> None:
    """Read a headerless list of 0, 1 and 2 as splits, where it would not be the classes."""
    # Beside a list of ids and paths, the first that is joined gives the classes.
    of_classes = lists[1] if _ids(lists[0]) and not lists[0].having("label") else lists[0]
    for columns in lists:
        labels = [column for column in columns.having("label") if column.use.origin != "flag"]
        if columns.has_header or not labels or (written := {*labels[0].distinct}) - {"0", "1", "2"}:
            continue
        file = labels[0].rows.files[0]
        is_called = re.search("partition|split|eval", os.path.basename(file), re.IGNORECASE)
        if is_called or not (columns is lists[0] or columns is of_classes):
            is_clear = (is_called or of_classes.having("label")) and written != {"0", "1"}
            if not is_clear and "train" not in columns.assumed:
                raise ambiguous(
                    f"{printable(file)} may be a partition, in which 0 is usually train, but 1 is "
                    "in CUB. If it holds classes, add the header row 'path label'",
                    "train",
                )
            give(labels, "split", "it is joined, and holds 0, 1 and 2")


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


def _give_by_layout(columns: Columns) -> str:
    """Give the free columns their roles, and return the word of `--format` that reads them so."""
    image, like, wanted = columns.having(IMAGE)[0], columns.flags.like, columns.flags.format
    unused = columns.free() if wanted in ("images", "sibling") else columns.free("blank")
    # Numbers before the path are ids if they count up. Others may be classes.
    ids = [x for x in columns.free("number") if (x.use.number, image.use.number) == (1, 2)]
    ids = [column for column in ids if (np.diff(column.known, axis=0) > 0).all()]
    give((x for x in [*unused, *ids] if not x.hint.role), "skip", "it holds no label")
    if wanted not in LAYOUTS:
        varied = (column for column in columns.free("text") if len(column.distinct) > 1)
        splits = (column for column in varied if all(map(notation.is_split, column.distinct)))
        give(splits, "split", "its cells are train, val and test")
    cells = [x for x in columns if x.use.origin in ("flag", "like") or not x.use.role]
    cells = [column for column in cells if not column.hint.role and column is not image]
    free = [column for column in cells if not column.use.role]
    if wanted in LAYOUTS:
        if not _layout(name := wanted, len(cells)):
            raise LoaderError(
                f"{image.rows.where()}: a row has {len(cells)} cells beside its path, which does "
                f"not fit --format {name}. Pass another, or give their roles with --column."
            )
    elif not free:
        return "csv" if cells or ids or columns.having("split") else "images"
    elif free != cells:
        raise unclear(free, "have no role yet")
    elif like and not wanted and _layout(like.format, len(cells)):
        name = like.format
    else:
        name = _detected(columns, cells)
    for column, (role, alias) in zip(cells, _layout(name, len(cells)), strict=False):
        if not column.use.role:
            give([column], role, f"the layout is {name}", "format")
            column.use = replace(column.use, alias=alias)
            column.hint = replace(column.hint, unit="fractions") if name == "pfld" else column.hint
    return name


def _detected(columns: Columns, cells: list[Series]) -> str:
    """Return a layout's name. Columns that make none get their roles here, and are `csv`."""
    first, count = cells[0], len(cells)
    if count == 1 and first.kind == "path":
        return "pairs"
    if count == 1 and (first.kind != "number" or not first.has_fractions):
        roles.give_class(first, columns.flags, "it is all that follows the path")
        return "class"
    if any(column.kind != "number" for column in cells):
        cause = "fit no layout, unless they are the words of one name for --format class"
        raise unclear(cells, cause)
    if count == 1 or any(all(x.holds_only(low, 1) for x in cells) for low in (0, -1)):
        give(cells, "values" if count == 1 else "attributes", "it has only such numbers")
        for number, column in enumerate(cells):
            column.use = replace(column.use, alias=str(number))
        return "csv"
    rows = np.delete(np.arange(len(first.rows)), list(first.rows.faults))
    probed = rows[:: len(rows) // _PROBED_ROWS + 1]
    values = np.hstack([column.parsed[0][probed] for column in cells], dtype=float)
    is_full = (is_known := abs(values) < 1e30).all(axis=1)
    values = values[is_full] if is_full.any() else np.where(is_known, values, -1)
    if columns.having(IMAGE)[0].use.number > count and _layout("wflw", count):
        return "wflw"
    if count > 11 and count % 2 and np.isin(values[:, -9:-3], (0, 1)).all():
        return "pfld"
    has_codes = count == 14 and np.isin(values[:, 10:], range(6)).all()
    if has_codes and _is_face(values[:, :5], values[:, 5:10]):
        return "mtfl"
    has_face = count == 14 and _is_face(values[:, 4::2], values[:, 5::2])
    if has_face and _encloses(values[:, [0, 2, 1, 3]], values[:, 8:10]):
        return "cuhk"
    if "points" not in columns.assumed and (doubt := _against_points(values)):
        points = [f"--assume points={form}" for form in ("xy", "xyv") if count % len(form) == 0]
        box = [flags_for(cells[:4], "box")] if count >= 4 else []
        raise unclear(cells, doubt, *points, *box, "values")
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
