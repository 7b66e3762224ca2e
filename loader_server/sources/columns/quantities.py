"""The columns of numbers that no op moves: flags, tags, values and exact integers."""

import itertools
import re

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields.table import RESERVED
from loader_server.sources.column_names import key_of
from loader_server.sources.columns.cell_reader import CellReader, whole_blank
from loader_server.sources.like import Reading
from loader_server.sources.roles.decide import Column, Decision
from loader_server.sources.roles.evidence import ID, NUMBERS
from loader_server.sources.roles.overrides import Overrides, column_flag
from loader_server.sources.rows import notation
from loader_server.sources.table import Table

_DIGITS = re.compile(r"[-+]?[0-9]+")
_MOST_TAG_FLAGS = 1 << 30


def add_all(
    table: Table, reader: CellReader, decision: Decision, overrides: Overrides
) -> dict[int, str]:
    """Returns the roles that only all the cells could tell."""
    having, like = decision.having, overrides.like
    for column in having("integer") + _exact_like(having("values"), like):
        table.columns[column.name] = reader.integers(column, overrides.blank)
    roles = _add_numbers(table, reader, having(NUMBERS, "attributes", "values"), overrides)
    _add_tags(table, [reader.sheet.column(column.at) for column in having("tags")], like)
    rounded = _past_float32(table)
    for column in decision.columns:
        if _may_be_large(table, column, like, rounded):
            roles |= _add_large_integers(table, column, reader, overrides)
    return roles


def _exact_like(columns: list[Column], like: Reading | None) -> list[Column]:
    """CellReader that have a field of their own there have one here, however small they are."""
    return [
        column
        for column in columns
        if like and like.roles_of([column.name]) == {0: "values"} and column.name not in RESERVED
        if like.field(column.name)
    ]


def _add_numbers(
    table: Table, reader: CellReader, columns: list[Column], overrides: Overrides
) -> dict[int, str]:
    """Columns of flags become `attributes`, and the others `values`. Returns which."""
    read = {}
    for column in columns:
        read[column] = numbers = reader.numbers([column]).astype(np.float32)
        if overrides.blank is None and not overrides.per_image:
            reader.blanks(np.isnan(numbers.sum(axis=1)), column, "--blank nan or --blank NUMBER")
    is_kept = np.ones(len(table), bool)
    is_kept[list(reader.faults)] = False
    roles: dict[int, str] = {}
    parts: dict[str, list[np.ndarray]] = {}
    for column, numbers in read.items():
        key = roles[column.at] = _settle_flags(column, numbers, is_kept)
        if overrides.blank is not None:
            numbers[np.isnan(numbers)] = float(overrides.blank)
        name, count = column.meaning or column.name or str(column.at + 1), numbers.shape[1]
        names = [f"{name}_{at}" for at in range(count)] if column.holds_lists else [name]
        table.names.setdefault(key, []).extend(names)
        parts.setdefault(key, []).append(numbers)
    table.columns |= {key: np.hstack(own) for key, own in parts.items()}
    return roles


def _settle_flags(column: Column, numbers: np.ndarray, is_kept: np.ndarray) -> str:
    """Returns its key. Flags of -1 and 1 become 0 and 1, in place."""
    seen = set(np.unique(numbers[is_kept][~np.isnan(numbers[is_kept])])[:4].tolist())
    key = column.role
    if key == NUMBERS:
        key = "attributes" if seen <= {0, 1} or seen <= {-1, 1} else "values"
    if key == "attributes" and seen <= {-1, 1}:
        numbers[numbers == -1] = 0
    return key


def _add_tags(table: Table, columns: list[list[str]], like: Reading | None) -> None:
    """They come behind any columns of flags."""
    theirs = like and like.field("attributes")
    known = [name for name in theirs.names if name not in like.roles] if like and theirs else []
    tags = [notation.tags(cells, known) for cells in columns]
    if not (names := _tag_names(table, tags)):
        return
    own = table.names.get("attributes", [])
    indices = {name: at for at, name in enumerate(names, len(own))}
    flags = np.zeros((len(table), len(own) + len(names)), np.float32)
    flags[:, : len(own)] = table.columns.get("attributes", 0)
    for column in tags:
        for row, cell in enumerate(column):
            flags[row, [indices[name] for name in cell]] = 1
    table.columns["attributes"], table.names["attributes"] = flags, own + names


def _tag_names(table: Table, tags: list[list[list[str]]]) -> list[str]:
    """Sorted, as numbers if all are."""
    names = sorted({name for column in tags for cell in column for name in cell})
    if len(names) * len(table) > _MOST_TAG_FLAGS:
        raise LoaderError(
            f"{printable(table.file)}: {len(names)} tags for {len(table)} samples are past the "
            f"limit of {_MOST_TAG_FLAGS} flags. Give their column the role text."
        )
    if twice := set(table.names.get("attributes", ())) & set(names):
        raise LoaderError(
            f"{printable(table.file)}: {printable(min(twice))} is both a tag and a column of "
            f"flags. Rename one, or pass {column_flag(min(twice), 'skip')}."
        )
    are_numbers = all(re.fullmatch("[0-9]{1,18}", name) for name in names)
    return sorted(names, key=int) if are_numbers else names


def _past_float32(table: Table) -> set[str]:
    """The names of the `values` among which float32 may have rounded a whole number."""
    if "values" not in table.columns:
        return set()
    are_large = (abs(table.columns["values"]) >= notation.EXACT_IN_FLOAT32).any(axis=0)
    return set(itertools.compress(table.names["values"], np.ravel(are_large)))


def _may_be_large(table: Table, column: Column, like: Reading | None, rounded: set[str]) -> bool:
    if column.role == ID:
        return like is None and key_of(column.meaning) == "id"
    is_free = column.name not in table.columns or column.name in RESERVED
    return is_free and column.name in rounded and column.meaning == column.name


def _add_large_integers(
    table: Table, column: Column, reader: CellReader, overrides: Overrides
) -> dict[int, str]:
    """Whole numbers that float32 rounds get a field of their own, or a warning says why not."""
    written = ["0" if row in reader.faults else x for row, x in enumerate(reader.plain(column))]
    exact = {cell: notation.whole(cell) for cell in written if not notation.is_blank(cell)}
    if not _would_lose_digits(exact):
        return {}
    fill = whole_blank(overrides.blank)
    numbers = [exact.get(cell, fill) for cell in written]
    if None in exact.values():
        advice = f"int64 cannot hold it. Pass {column_flag(column.name, 'text')}"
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
        f"{reader.sheet.where}: the column {printable(column.name)} is {fate}, as {advice} to get "
        "it exactly."
    )
    return {}


def _would_lose_digits(exact: dict[str, int | None]) -> bool:
    """Whether all cells are whole numbers, and float32 rounds some. None is for any other cell."""
    if others := [cell for cell, value in exact.items() if value is None]:
        return all(map(_DIGITS.fullmatch, others))
    return any(int(np.float32(value)) != value for value in filter(None, exact.values()))
