"""Read a sheet into a table, by the roles of its columns."""

import re
from collections.abc import Sequence

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.fields.table import RESERVED, ROLES
from loader_server.sources import field_limits, positions
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.columns import located
from loader_server.sources.columns.values import Values, whole_blank
from loader_server.sources.like import Reading, only_flags
from loader_server.sources.roles.column_names import key_of, names_path, words
from loader_server.sources.roles.decide import Column, Decision
from loader_server.sources.roles.evidence import ID, NUMBERS, OPTIONAL_TEXT
from loader_server.sources.roles.layouts import LAYOUTS
from loader_server.sources.roles.overrides import Overrides, column_flag
from loader_server.sources.rows import notation
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.table import FILE_KEYS, SECOND, Reason, Table, split_of

_DIGITS = re.compile(r"[-+]?[0-9]+")
_MOST_TAG_FLAGS = 1 << 30
_UNUSED = (OPTIONAL_TEXT, ID, "skip")


def read_columns(
    sheet: Sheet, decision: Decision, name: str, overrides: Overrides, assumed: Assumptions
) -> Table:
    """`name` is the format's. The table has all rows until the bad ones go at the end."""
    columns, like = decision.columns, overrides.like

    def having(*roles: str) -> list[Column]:
        return [column for column in columns if column.role in roles]

    keys = dict.fromkeys(column.role for column in having(*ROLES))
    field_limits.check_columns(sheet.where, [*keys, *(c.name for c in having("text", "integer"))])
    values = Values(sheet, columns, assumed)
    paths = list(map(clean_path, sheet.column(having(IMAGE)[0].at)))
    table = Table(sheet.file, name, sheet.lines, paths, assumed=assumed, header=sheet.names)
    table.notes += decision.warnings
    _check_widths(values, columns, decision.layout)
    values.fault([not path for path in paths], "no image", "the row names no image. Fill it in.")
    has_flags = True
    if points := having("landmarks"):
        has_flags = located.add_points(table, values, points, decision.is_told)
    if box := having("box"):
        located.add_box(table, values, box)
    _add_words(table, values, having("label"), having("split", SECOND, *FILE_KEYS))
    for column in having("integer") + _exact_like(having("values"), like):
        table.columns[column.name] = values.integers(column, overrides.blank)
    for column in having("text", OPTIONAL_TEXT):
        table.texts[column.name] = sheet.column(column.at)
    table.optional = {column.name for column in having(OPTIONAL_TEXT)}
    # What another list may be joined on.
    for column in columns:
        is_id = "id" in words(column.name) or column.at == 0 and column.role in _UNUSED
        if (is_id or names_path(column.name)) and column.role not in (IMAGE, "label"):
            table.ids[column.meaning] = sheet.column(column.at)
    roles = _add_numbers(table, values, having(NUMBERS, "attributes", "values"), overrides)
    _add_tags(table, [sheet.column(column.at) for column in having("tags")], like)
    for column in columns:
        if _may_be_large(table, column, like):
            roles |= _add_large_integers(table, column, values, overrides)
    _record_roles(table, sheet, columns, roles)
    table = _without_faults(table, values)
    promised = [c.name for c in having("attributes") if c.origin == "like" and not c.holds_lists]
    table = only_flags(table, "attributes", promised, overrides.blank)
    located.note_stated_sizes(table)
    if not has_flags:
        positions.settle_zeros(table)
    if decision.layout:
        _apply_layout(table, decision)
    return table


def _check_widths(values: Values, columns: Sequence[Column], layout: str | None) -> None:
    """A row may end early where nothing that is read is missing, or where tabs were trimmed."""
    sheet = values.sheet
    used = [column.at + 1 for column in columns if column.role not in _UNUSED]
    least = 0 if sheet.delimiter == "\t" else max(used)
    width = len(sheet.names)
    for own in set(sheet.widths[(sheet.widths < least) | (sheet.widths > width)].tolist()):
        if layout in ("points", "wflw", "pfld", "mtfl", "cuhk"):
            cause = "wrong number of points"
            message = f"it has {own - 1} numbers, and the other samples have {width - 1}."
        else:
            cause, others = (
                "wrong number of fields",
                "the header" if sheet.has_names else "the others",
            )
            message = f"the row has {own} fields, and {others} {width}."
            message += " Put a text that holds the delimiter in quotes." * (own > width)
        values.fault(sheet.widths == own, cause, message)


def _without_faults(table: Table, values: Values) -> Table:
    for row, (cause, message) in sorted(values.faults.items()):
        name = table.paths[row] and f"{table.paths[row]}: "
        table.problems.append(table.problem(row, cause, name + message))
    return table.select([row for row in range(len(table)) if row not in values.faults])


def _add_words(table: Table, values: Values, labels: list[Column], others: list[Column]) -> None:
    if labels:
        first, *named = sorted(labels, key=lambda column: not column.holds_numbers)
        table.classes = values.words(first)
        if named:
            pairs = zip(table.classes, values.sheet.column(named[0].at), strict=True)
            table.class_names = {number: name for number, name in pairs if name}
    for column in others:
        cells = values.words(column)
        if column.role != "split":
            table.files[column.role] = list(map(clean_path, cells))
            continue
        splits = {cell: split_of(cell) for cell in set(cells)}
        for cell in (cell for cell in splits if splits[cell] is None):
            message = (
                f"the split '{cell}' is not train, val, test, 0, 1 or 2. Correct it, or pass "
                f"{column_flag(column.name, 'text')}."
            )
            values.fault([each == cell for each in cells], "bad field", message)
        table.splits = np.array([splits[cell] or 0 for cell in cells], np.int64)


def _exact_like(columns: list[Column], like: Reading | None) -> list[Column]:
    """Values that have a field of their own there have one here, however small they are."""
    return [
        column
        for column in columns
        if like and like.roles_of([column.name]) == {0: "values"} and column.name not in RESERVED
        if like.field(column.name)
    ]


def _add_numbers(
    table: Table, values: Values, columns: list[Column], overrides: Overrides
) -> dict[int, str]:
    """Columns of flags become `attributes`, and the others `values`. Returns which."""
    read = {}
    for column in columns:
        read[column] = numbers = values.numbers([column]).astype(np.float32)
        if overrides.blank is None:
            values.blanks(np.isnan(numbers.sum(axis=1)), column, "--blank nan or --blank NUMBER")
    is_kept = np.ones(len(table), bool)
    is_kept[list(values.faults)] = False
    roles: dict[int, str] = {}
    parts: dict[str, list[np.ndarray]] = {}
    for column, numbers in read.items():
        seen = set(np.unique(numbers[is_kept][~np.isnan(numbers[is_kept])])[:4].tolist())
        holds_flags = seen <= {0, 1} or seen <= {-1, 1}
        key = "attributes" if holds_flags else "values"
        key = roles[column.at] = key if column.role == NUMBERS else column.role
        if key == "attributes" and seen <= {-1, 1}:
            numbers[numbers == -1] = 0
        if overrides.blank is not None:
            numbers[np.isnan(numbers)] = float(overrides.blank)
        name, count = column.meaning or column.name or str(column.at + 1), numbers.shape[1]
        names = [f"{name}_{at}" for at in range(count)] if column.holds_lists else [name]
        table.names.setdefault(key, []).extend(names)
        parts.setdefault(key, []).append(numbers)
    table.columns |= {key: np.hstack(own) for key, own in parts.items()}
    return roles


def _add_tags(table: Table, columns: list[list[str]], like: Reading | None) -> None:
    """They come behind any columns of flags."""
    theirs = like and like.field("attributes")
    known = [name for name in theirs.names if name not in like.roles] if like and theirs else []
    tags = [notation.tags(cells, known) for cells in columns]
    names = sorted({name for column in tags for cell in column for name in cell})
    if all(name.isascii() and name.isdigit() and len(name) < 19 for name in names):
        names.sort(key=int)
    if not names:
        return
    if len(names) * len(table) > _MOST_TAG_FLAGS:
        raise LoaderError(
            f"{printable(table.file)}: {len(names)} tags for {len(table)} samples are past the "
            f"limit of {_MOST_TAG_FLAGS} flags. Give their column the role text."
        )
    own = table.names.get("attributes", [])
    if twice := set(own) & set(names):
        raise LoaderError(
            f"{printable(table.file)}: {printable(min(twice))} is both a tag and a column of "
            f"flags. Rename one, or pass {column_flag(min(twice), 'skip')}."
        )
    indices = {name: at for at, name in enumerate(names, len(own))}
    flags = np.zeros((len(table), len(own) + len(names)), np.float32)
    flags[:, : len(own)] = table.columns.get("attributes", 0)
    for column in tags:
        for row, cell in enumerate(column):
            flags[row, [indices[name] for name in cell]] = 1
    table.columns["attributes"], table.names["attributes"] = flags, own + names


def _may_be_large(table: Table, column: Column, like: Reading | None) -> bool:
    if column.role == ID:
        return like is None and key_of(column.meaning) == "id"
    names = table.names.get("values", [])
    if column.name not in names or column.name in table.columns and column.name not in RESERVED:
        return False
    rounded = table.columns["values"][:, names.index(column.name)]
    return bool(column.meaning == column.name and (abs(rounded) >= notation.EXACT_IN_FLOAT32).any())


def _add_large_integers(
    table: Table, column: Column, values: Values, overrides: Overrides
) -> dict[int, str]:
    """Whole numbers that float32 rounds get a field of their own, or a warning says why not."""
    written = ["0" if row in values.faults else x for row, x in enumerate(values.plain(column))]
    exact = {cell: notation.whole(cell) for cell in written if not notation.is_blank(cell)}
    wholes = [value for value in exact.values() if value is not None]
    fill = whole_blank(overrides.blank)
    numbers = [exact.get(cell, fill) for cell in written]
    if len(wholes) < len(exact):
        if not all(value is not None or _DIGITS.fullmatch(cell) for cell, value in exact.items()):
            return {}
        advice = f"int64 cannot hold it. Pass {column_flag(column.name, 'text')}"
    elif all(int(np.float32(value)) == value for value in wholes):
        return {}
    elif column.name in RESERVED:
        advice = "its name is a batch key. Rename it"
    elif overrides.like:
        flag = column_flag(column.name, "integer")
        advice = f"the data of --like has only small numbers there. Pass {flag} for both"
    elif None in numbers:
        advice = "its empty cells give no integer. Pass a whole number, as in --blank=-1,"
    else:
        table.columns[column.name] = np.array(numbers, np.int64)
        return {column.at: "integer"} if column.role == ID else {}
    fate = "left out" if column.role == ID else "only in values, where float32 rounds it"
    table.notes.append(
        f"{values.sheet.where}: the column {printable(column.name)} is {fate}, as {advice} to get "
        "it exactly."
    )
    return {}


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
