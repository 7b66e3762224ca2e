"""A reader's columns one by one, and the refusal of those whose role is not clear."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import column_names
from loader_server.sources.assumptions import unsettled
from loader_server.sources.column_flags import COLUMN_ROLES, column_flags
from loader_server.sources.mapping import cells
from loader_server.sources.mapping.column_map import ColumnRole
from loader_server.sources.paths import clean_path
from loader_server.sources.reading.rows import Hint, Rows

_SHOWN_COLUMNS = 12
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@dataclass(frozen=True, eq=False)
class Column:
    """A column of `rows`, whose `number` counts from 1. Each conversion is made once."""

    name: str
    number: int
    array: pa.Array
    hint: Hint
    rows: Rows

    @functools.cached_property
    def kind(self) -> str:
        return cells.kind_of(self.array, self.hint)

    @property
    def words(self) -> tuple[str, ...]:
        return column_names.words(self.name)

    @functools.cached_property
    def parsed(self) -> tuple[np.ndarray, np.ndarray]:
        """Its numbers as a row for each cell, with NaN for blanks, and which cells are bad.

        A cell of a column of lists is bad unless it is as long as most are.
        """
        if self.kind not in ("numbers", "lists") and not (self.kind == "text" and self.has_digits):
            with self._explaining_marks():
                numbers, is_bad = cells.numbers(self.array, self.hint)
            return numbers[:, None], is_bad
        counts, items, is_bad = self.items()
        width = int(np.bincount(counts[counts > 0], minlength=2)[1:].argmax()) + 1
        numbers = np.full((len(counts), width), np.nan)
        numbers[counts == width] = items[np.repeat(counts == width, counts)].reshape(-1, width)
        return numbers, is_bad | (counts != width) & (counts > 0)

    @functools.cached_property
    def wholes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its exact whole numbers, which cells are blank, and which are neither."""
        with self._explaining_marks():
            return cells.wholes(self.array, self.hint)

    @property
    def has_digits(self) -> bool:
        """Whether its first cell has several numbers without brackets around them."""
        lists, is_bad = cells.lists(self.array.drop_null()[:1], self.hint)
        return len(lists.flatten()) > 1 and not is_bad.any()

    def items(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return how many numbers each cell holds, all of them end to end, and the bad cells."""
        lists, is_bad = cells.lists(self.array, self.hint)
        counts, items = flattened(lists)
        return counts, cells.numbers(items, Hint())[0], is_bad

    @functools.cached_property
    def known(self) -> np.ndarray:
        """Its numbers in the usable rows, without blanks."""
        numbers = np.delete(self.parsed[0], list(self.rows.faults), axis=0)
        return numbers[~np.isnan(numbers).any(axis=1)]

    def holds_only(self, *values: int) -> bool:
        return bool(np.isin(self.known, values).all())

    @functools.cached_property
    def encoded(self) -> tuple[list[str], np.ndarray]:
        """Its distinct cells as texts, and each row's place among those."""
        coded = cells.texts(self.array).dictionary_encode()
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()

    @functools.cached_property
    def distinct(self) -> list[str]:
        """The different texts that fill its usable rows."""
        texts, places = self.encoded
        used = np.flatnonzero(np.bincount(np.delete(places, list(self.rows.faults))))
        return [texts[place] for place in used.tolist() if texts[place].strip()]

    def texts(self, most: int | None = None) -> list[str]:
        return list(cells.texts(self.array[:most]).to_numpy(zero_copy_only=False))

    def paths(self, most: int | None = None) -> list[str]:
        """Return the files that its cells name, or "" where one names none."""
        if not pa.types.is_struct(self.array.type):
            return list(map(clean_path, self.texts(most))) if self.kind != "file" else []
        names = self.array[:most].flatten()[self.array.type.get_field_index("path")]
        encoded = names.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        return [(name or b"").decode(errors="surrogateescape") for name in encoded]

    def taking(self, indices: pa.Array, rows: Rows) -> "Column":
        return dataclasses.replace(self, array=self.array.take(indices), rows=rows)

    @contextlib.contextmanager
    def _explaining_marks(self) -> Iterator[None]:
        try:
            yield
        except cells.AmbiguousMark as error:
            doubt = (
                f"{self.rows.where(error.row)}: in '{printable(error.cell)}' of the column "
                f"{printable(self.name)}, the comma could be a decimal mark or separate thousands"
            )
            raise unsettled(doubt, "decimal") from None


class Bound(NamedTuple):
    """A column together with its role in a `ColumnMap`."""

    column: Column
    use: ColumnRole


def having(bound: Iterable[Bound], *roles: str) -> list[Bound]:
    return [pair for pair in bound if pair.use.role in roles]


def flattened(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return how many items each list holds at any depth, and all of them end to end."""
    counts = np.asarray(lists.value_lengths().fill_null(0), np.int64)
    if not isinstance(lists.type.value_type, _LISTS):
        return counts, lists.flatten()
    inner, items = flattened(cells.lists(lists.flatten(), Hint())[0])
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.bincount(owners, inner, len(counts)).astype(np.int64), items


def columns_of(rows: Rows, assumed: Mapping[str, str]) -> list[Column]:
    """Return the columns, with the parts of structs as columns called `outer.inner`."""
    found: list[Column] = []
    for outer, whole in zip(rows.table.column_names, rows.table.columns, strict=True):
        joined = whole.chunk(0) if whole.num_chunks == 1 else whole.combine_chunks()
        for name, array in _parts(outer, joined):
            hint = rows.hints.get(name) or rows.hint(outer)
            hint = replace(hint, decimal=assumed.get("decimal", hint.decimal))
            found.append(Column(name, len(found) + 1, array, hint, rows))
    return found


def _parts(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    is_list = isinstance(array.type, _LISTS)
    structs = array.flatten() if is_list else array
    if not pa.types.is_struct(structs.type) or cells.kind_of(structs, Hint()) == "file":
        yield name, array
        return
    if is_list:
        offsets = np.append(0, np.asarray(array.value_lengths().fill_null(0), np.int64).cumsum())
    for field, part in zip(structs.type, structs.flatten(), strict=True):
        inner = pa.LargeListArray.from_arrays(offsets, part) if is_list else part
        yield from _parts(f"{name}.{field.name}", inner)


def flags_for(columns: Sequence[Column], role: str) -> str:
    return column_flags([(column.number, column.name) for column in columns], role)


def unclear(columns: Sequence[Column], cause: str, *fixes: str) -> LoaderError:
    """Return the one refusal for columns that fit no rule.

    `cause` follows their names. A fix is a role for all of them, or whole flags.
    """
    rows, names = columns[0].rows, [column.name for column in columns]
    shown = f"{names[0]} to {names[-1]}" if len(names) > 6 else ", ".join(names)
    flags = [fix if fix.startswith("--") else flags_for(columns, fix) for fix in fixes]
    roles = f"{flags_for(columns, 'ROLE')}, where ROLE is one of {', '.join(COLUMN_ROLES)}"
    row = next((row for row in range(len(rows)) if row not in rows.faults), 0)
    example = ", ".join(
        f"{printable(column.name, 40)}={_shown(column, row)}"
        for column in columns_of(rows, {})[:_SHOWN_COLUMNS]
        if column.hint.role != "skip"
    )
    return LoaderError(
        f"{rows.where(row)}: the column{'s' if names[1:] else ''} {printable(shown)} {cause}. "
        f"Pass {', or '.join(flags) or roles}. This row has {example}. For data that no role "
        "fits, keep your own Dataset and give it to loader_client.DataLoader."
    )


def _shown(column: Column, row: int) -> str:
    is_plain = column.kind not in ("file", "other")
    return printable(cells.texts(column.array[row : row + 1])[0].as_py(), 40) if is_plain else "..."
