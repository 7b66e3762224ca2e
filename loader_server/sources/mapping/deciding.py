"""Make the `ColumnMap` from a source's first rows, their hints and the flags."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOXES, IMAGE, TEXT
from loader_server.sources import column_names
from loader_server.sources.assumptions import OF_COORDINATES, OF_ONE_FILE
from loader_server.sources.mapping import classes, geometry, joins, layouts, named, objects
from loader_server.sources.mapping import roles as rules
from loader_server.sources.mapping.applying import Mapper
from loader_server.sources.mapping.column_map import CLASS_NAME, ColumnMap, Flags
from loader_server.sources.mapping.columns import Column, columns_of, first_as, having, unclear
from loader_server.sources.mapping.roles import Roles
from loader_server.sources.reading.rows import Hint, Rows
from loader_server.sources.samples import Samples

_OF_A_BOX = ("box", "landmarks", "label", CLASS_NAME, BOX_CROWD, IMAGE, "skip")


def map_first(lists: Sequence[Rows], flags: Flags, is_whole: bool) -> tuple[ColumnMap, Samples]:
    """Return the map, as yet without its schema, and the samples that it makes of these rows.

    The first list gives the samples, and the others are joined to it. Unless it `is_whole`, a
    flag may speak of a column that only later rows have.
    """
    tables = [columns_of(_checked(rows), flags.assumed) for rows in lists]
    if not is_whole:
        tables[0] += _expected(tables, flags)
    flags = _with_inherited(flags, lists[0].format, tables)
    every = [Roles(x, replace(flags, format=None) if x is not tables[0] else flags) for x in tables]
    format_name = _give_roles(every[0], is_joined=False)
    for roles in every[1:]:
        try:
            _give_roles(roles, is_joined=True)
        except LoaderError as error:
            note = " A number in --column counts in every list, so give this one a header row."
            raise LoaderError(f"{error}{'' if roles.has_header else note}") from None
    if every[1:]:
        joins.give_partitions(every)
    found = tuple(joins.find_join(every[0], roles) for roles in every[1:])
    column_map = ColumnMap(format_name, flags, tuple(map(rules.finished, every)), found)
    mapper = Mapper(column_map, tables[1:])
    bound = mapper.bind(tables[0])
    labels, box_labels = objects.class_column(bound, "label"), None
    if listed := having(bound, BOX_LABELS):
        box_labels = objects.items_of(listed[0].column)[1]
    elif flags.groups_boxes and having(bound, "box"):
        labels, box_labels = None, labels
    has_boxes = bool(box_labels or having(bound, BOXES))
    mapper.column_map = replace(
        column_map,
        numbering=classes.choose_numbering(labels, flags, "label", not has_boxes),
        box_numbering=classes.choose_numbering(box_labels, flags, BOXES, has_boxes),
    )
    samples = mapper.samples_of(bound)
    if not samples.is_usable.any():
        raise _no_samples(format_name, list(map(str, samples.skipped()[:3])))
    units = geometry.units_of(samples, bound, flags.assumed)
    return replace(mapper.column_map, units=units), dataclasses.replace(samples, units=units)


def _checked(rows: Rows) -> Rows:
    if len(rows) == len(rows.faults):
        reasons = [f"{rows.where(row)}: {printable(x[1], 600)}" for row, x in rows.faults.items()]
        raise _no_samples(rows.format, [*reasons, *map(str, rows.problems)])
    return rows


def _no_samples(format_name: str, reasons: Sequence[str]) -> LoaderError:
    return LoaderError(
        f"The source gives no samples when it is read as {format_name}. If that is the wrong "
        "format, pass --format." + "".join(f"\n{reason}" for reason in reasons[:3])
    )


def _expected(tables: list[list[Column]], flags: Flags) -> list[Column]:
    """Return an empty column for each text that a flag names, and these rows lack."""
    names, first = [column.name for table in tables for column in table], tables[0][0]
    lacking = [x.name for x in flags.columns if x.role == TEXT and not x.matched(names)]
    empty = pa.nulls(len(first.rows))
    return [Column(name, 0, empty, Hint(), first.rows) for name in dict.fromkeys(lacking)]


def check_flags(column_map: ColumnMap, first: Rows, is_whole: bool) -> None:
    """Refuse a `--column` that stands for no column, here or in the data of `--like`."""
    flags, headers = column_map.flags, [[use.name for use in x] for x in column_map.lists]
    if flags.like:
        headers.append([*rules.their_roles(flags.like), *(x.name for x in flags.like.schema)])
    for flag in flags.columns:
        if not any(map(flag.matched, headers)) and (is_whole or flag.role != "skip"):
            raise LoaderError(
                f"{flag} matches no column. {printable(first.files[0])} has the columns "
                f"{column_names.listed(headers[0])}. Correct the flag, or leave it out."
            )


def _with_inherited(flags: Flags, format_name: str, tables: list[list[Column]]) -> Flags:
    """Add the assumptions of `--like` that hold for other data too."""
    if not (like := flags.like):
        return flags
    located = {name for name, role in like.roles.items() if role in ("box", "landmarks", BOXES)}
    names = [column.name for table in tables for column in table]
    is_same_format = like.format == format_name or column_names.are_numbers(names)
    is_alike = not located.isdisjoint(names) if located else is_same_format
    kept_back = OF_ONE_FILE if is_alike else (*OF_ONE_FILE, *OF_COORDINATES)
    inherited = {name: value for name, value in like.assumed.items() if name not in kept_back}
    return replace(flags, assumed=inherited | flags.assumed)


def _give_roles(roles: Roles, is_joined: bool) -> str:
    """Give every column of one list its role, and return the list's format."""
    rules.give_explicit(roles, is_joined)
    format_name = roles.columns[0].rows.format
    if not roles.has_header:
        layout = layouts.give_by_layout(roles, roles.flags.format)
        format_name = layout if format_name == "csv" else format_name
    named.give_by_names(roles)
    if roles.flags.groups_boxes and roles.having("box"):
        _skip_varying(roles)
    return format_name


def _skip_varying(roles: Roles) -> None:
    """With a row for each box, another column is the image's only if all its rows agree on it."""
    firsts = objects.first_rows(roles.having(IMAGE)[0].paths())
    sizes = (x for x in roles.having("values") if column_names.says_only(x.name, "box", "area"))
    roles.give(sizes, "skip", "the box says the same")
    numbers = roles.having("attributes", "values")
    roles.give((x for x in numbers if named.CROWD.fullmatch(x.name)), BOX_CROWD, "its name says so")
    others = [x for x, use in roles.given.items() if use.role not in _OF_A_BOX and x.kind != "file"]
    varying = [x for x in others if not np.array_equal(x.encoded[1], x.encoded[1][firsts])]
    cause = "differ among the rows of one image, and a box has only a class and points"
    if varying and not roles.having("label"):
        raise unclear(varying, cause, "skip", first_as(varying, "label"))
    for column in varying:
        if roles.given[column].origin == "flag" or roles.given[column].role == "split":
            row = int((column.encoded[1] != column.encoded[1][firsts]).argmax())
            raise unclear([column], cause, "skip", row=row)
    roles.give(varying, "skip", "it is not the same in all rows of an image")
