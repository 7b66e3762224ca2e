"""Read a sheet into a table, by the roles of its columns."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from loader_client.protocol.fields import IMAGE
from loader_server.fields.table import ROLES
from loader_server.sources import field_limits, positions
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.boxes import rows
from loader_server.sources.column_names import names_path, words
from loader_server.sources.columns import located, quantities
from loader_server.sources.columns.cell_reader import CellReader
from loader_server.sources.conforming import only_flags
from loader_server.sources.like import Reading
from loader_server.sources.roles.decide import Column, Decision
from loader_server.sources.roles.evidence import ID, NUMBERS, OPTIONAL_TEXT
from loader_server.sources.roles.layouts import FORMATS, LAYOUTS
from loader_server.sources.roles.overrides import Overrides, column_flag
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.splits import split_of
from loader_server.sources.table import FILE_KEYS, SECOND, Reason, Table

_UNUSED = (OPTIONAL_TEXT, ID, "skip")


def read_columns(
    sheet: Sheet, decision: Decision, name: str, overrides: Overrides, assumed: Assumptions
) -> Table:
    """`name` is the format's. The table has all rows until the bad ones go at the end."""
    having = decision.having
    keys = dict.fromkeys(column.role for column in having(*ROLES))
    field_limits.check_columns(sheet.where, [*keys, *(c.name for c in having("text", "integer"))])
    assumed.read_as(decision.layout)
    _adopt_if_alike(decision, overrides.like, assumed)
    per_image = overrides.per_image and bool(having("box"))
    overrides = dataclasses.replace(overrides, per_image=per_image)
    reader = CellReader(sheet, decision.columns, assumed)
    paths = list(map(clean_path, sheet.column(having(IMAGE)[0].at)))
    table = Table(sheet.file, name, sheet.lines, paths, assumed=assumed, header=sheet.names)
    table.notes += decision.warnings
    # With a row for each box, a fault of a box leaves its image a sample, and one in another
    # column only leaves that column out.
    of_box = of_others = reader
    if per_image:
        of_box, of_others = reader.apart(), reader.apart()
        located.mark_boxless(of_box, having("box"))
    _check_widths(of_box, decision.columns, decision.layout)
    if not all(paths):
        reader.fault([not x for x in paths], "no image", "the row names no image. Fill it in.")
    has_flags = True
    if points := having("landmarks"):
        has_flags = located.add_points(table, of_box, points, decision.is_told)
    if box := having("box"):
        located.add_box(table, of_box, box, per_image)
    _add_class(table, of_box, having("label"))
    _add_files_and_split(table, reader, having("split", SECOND, *FILE_KEYS))
    _add_texts(table, sheet, decision)
    roles = quantities.add_all(table, of_others, decision, overrides)
    _record_roles(table, sheet, decision.columns, roles)
    table = _with_their_flags(_without_faults(table, reader, per_image), decision, overrides)
    located.note_stated_sizes(table)
    if not has_flags:
        positions.settle_zeros(table)
    if decision.layout:
        _apply_layout(table, decision)
    return _by_image(table, of_box, decision) if per_image and len(table) else table


def _adopt_if_alike(decision: Decision, like: Reading | None, assumed: Assumptions) -> None:
    """Whether its coordinates stand in the columns that have them in the data of `--like`."""
    if like is None:
        return
    own = {column.name for column in decision.having("box", "landmarks")}
    theirs = {name for name, role in like.roles.items() if role in ("box", "landmarks")}
    if own & theirs:
        assumed.adopt()


def _with_their_flags(table: Table, decision: Decision, overrides: Overrides) -> Table:
    """What is a flag in the data of `--like` must be one here."""
    promised = [x for x in decision.having("attributes") if x.origin == "like"]
    names = [column.name for column in promised if not column.holds_lists]
    return only_flags(table, "attributes", names, overrides.blank)


def _by_image(table: Table, of_box: CellReader, decision: Decision) -> Table:
    faults = {int(of_box.sheet.lines[row]): fault for row, fault in of_box.faults.items()}
    return rows.grouped(table, faults, {x.name for x in decision.columns if x.origin == "flag"})


def _add_texts(table: Table, sheet: Sheet, decision: Decision) -> None:
    """The fields of text, and what another list may be joined on."""
    for column in decision.having("text", OPTIONAL_TEXT):
        table.texts[column.name] = sheet.column(column.at)
    table.optional = {column.name for column in decision.having(OPTIONAL_TEXT)}
    for column in decision.columns:
        is_id = "id" in words(column.name) or column.at == 0 and column.role in _UNUSED
        if (is_id or names_path(column.name)) and column.role not in (IMAGE, "label"):
            table.ids[column.meaning] = sheet.column(column.at)


def _check_widths(reader: CellReader, columns: Sequence[Column], layout: str | None) -> None:
    """A row may end early where nothing that is read is missing, or where tabs were trimmed."""
    sheet = reader.sheet
    used = [column.at + 1 for column in columns if column.role not in _UNUSED]
    least = 0 if sheet.delimiter == "\t" else max(used)
    width = len(sheet.names)
    for own in set(sheet.widths[(sheet.widths < least) | (sheet.widths > width)].tolist()):
        if layout in FORMATS:
            cause = "wrong number of points"
            message = f"it has {own - 1} numbers, and the other samples have {width - 1}."
        else:
            cause = "wrong number of fields"
            others = "the header" if sheet.has_names else "the others"
            message = f"the row has {own} fields, and {others} {width}."
            if own > width and sheet.delimiter:
                message += " Put a text that holds the delimiter in quotes."
        reader.fault(sheet.widths == own, cause, message)


def _without_faults(table: Table, reader: CellReader, per_image: bool) -> Table:
    """With `per_image`, an image's other rows go too, as it would lack a box."""
    if not reader.faults:
        return table
    for row, (cause, message) in sorted(reader.faults.items()):
        name = table.paths[row] and f"{table.paths[row]}: "
        table.problems.append(table.problem(row, cause, name + message))
    gone = {table.paths[row] for row in reader.faults} if per_image else ()
    rows = enumerate(table.paths)
    return table.select([row for row, x in rows if row not in reader.faults and x not in gone])


def _add_class(table: Table, reader: CellReader, labels: list[Column]) -> None:
    if labels:
        first, *named = sorted(labels, key=lambda column: not column.holds_numbers)
        table.classes = reader.filled(first)
        if named:
            pairs = zip(table.classes, reader.sheet.column(named[0].at), strict=True)
            table.class_names = {number: name for number, name in pairs if name}


def _add_files_and_split(table: Table, reader: CellReader, columns: list[Column]) -> None:
    for column in columns:
        cells = reader.filled(column)
        if column.role != "split":
            table.files[column.role] = list(map(clean_path, cells))
            continue
        splits = {cell: split_of(cell) for cell in set(cells)}
        for cell in (cell for cell in splits if splits[cell] is None):
            message = (
                f"the split '{cell}' is not train, val, test, 0, 1 or 2. Correct it, or pass "
                f"{column_flag(column.name, 'text')}."
            )
            reader.fault([each == cell for each in cells], "bad field", message)
        table.splits = np.array([splits[cell] or 0 for cell in cells], np.int64)


def _record_roles(table: Table, sheet: Sheet, columns: list[Column], found: dict[int, str]) -> None:
    """`found` are the roles that only all the cells could tell."""
    for column in columns:
        role, why = found.get(column.at, column.role), column.why
        if (column.role, role) == (NUMBERS, "attributes"):
            why = "its cells are 0 and 1, or -1 and 1"
        if column.name and table.roles.get(column.name, "skip") == "skip":
            table.roles[column.name] = {OPTIONAL_TEXT: "text", ID: "skip"}.get(role, role)
        role = "skip" if role == ID or role == OPTIONAL_TEXT and column.doubt else role
        name = column.name if sheet.has_names else ""
        table.reasons.append(Reason(sheet.file, column.at + 1, name, role, why))


def _apply_layout(table: Table, decision: Decision) -> None:
    layout = LAYOUTS[decision.layout or ""]
    if layout.first and "landmarks" in table.columns:
        table.columns["landmarks"][table.columns["labelled"]] -= layout.first
    table.fractions = ["landmarks"] if layout.has_fractions and "landmarks" in table.columns else []
    # `--like` then goes by the format, whatever the count of numbers.
    if all(column.origin == "guess" for column in decision.columns):
        table.roles = {}
