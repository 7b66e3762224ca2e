"""A reader's columns one by one, and the refusal of those whose role is not clear."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET
from loader_server.fields.table import RESERVED
from loader_server.problems import Fault
from loader_server.sources import column_names
from loader_server.sources.assumptions import assume_flag, unsettled
from loader_server.sources.column_flags import COLUMN_ROLES, column_flags
from loader_server.sources.mapping import cells
from loader_server.sources.mapping.column_map import ColumnRole
from loader_server.sources.paths import clean_path
from loader_server.sources.reading.document import UNUSUAL
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import UNREAD, Hint, Rows

LISTS = ("numbers", "lists", "names")
_SINGULARS = {"are": "is", "have": "has", "hold": "holds", "fit": "fits", "differ": "differs"}
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Column:
    """A column of `rows`, whose `number` counts from 1. Each conversion is made once.

    A `width` says how long its lists are, where none of its cells tells that.
    """

    name: str
    number: int
    array: pa.Array
    hint: Hint
    rows: Rows
    width: int = 0

    @functools.cached_property
    def kind(self) -> str:
        return "numbers" if self.width else cells.kind_of(self.array, self.hint)

    @property
    def is_lacking(self) -> np.ndarray:
        """Return which rows have no such cell at all, not even an empty one."""
        is_null = np.array(self.array.is_null())
        if self.hint.is_written:
            return is_null
        return is_null & np.isin(np.arange(len(is_null)), list(self.rows.lacking))

    @property
    def is_empty(self) -> bool:
        """Return whether each cell is blank, or an empty list."""
        return self.kind == "blank" or self.kind in LISTS and not cells.is_filled(self.array).any()

    @property
    def holds_bytes(self) -> bool:
        return self.kind == "file" or self.array.type == UNREAD

    @property
    def words(self) -> tuple[str, ...]:
        return column_names.words(self.name)

    @functools.cached_property
    def parsed(self) -> tuple[np.ndarray, np.ndarray]:
        """Its numbers as a row for each cell, with NaN for blanks, and which cells are bad.

        A cell of a column of lists is bad unless it is as long as most are. The numbers are
        float32 where that is exact, which halves what a wide list of flags takes.
        """
        if self.kind not in ("numbers", "lists"):
            numbers, is_bad = self._converted(cells.numbers)
            narrow = numbers.clip(-1e30, 1e30).astype(np.float32)
            is_exact = np.array_equal(narrow, numbers, equal_nan=True)
            return (narrow if is_exact else numbers)[:, None], is_bad
        counts, items, is_bad = self.items()
        width = self.width or int(np.bincount(counts[counts > 0], minlength=2)[1:].argmax()) + 1
        numbers = np.full((len(counts), width), np.nan)
        numbers[counts == width] = items[np.repeat(counts == width, counts)].reshape(-1, width)
        return numbers, is_bad | (counts != width) & (counts > 0)

    @functools.cached_property
    def wholes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its exact whole numbers, which cells are blank, and which are neither."""
        return self._converted(cells.wholes)

    def items(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return how many numbers each cell holds, all of them end to end, and the bad cells."""
        items, is_bad = cells.lists(self.array, self.hint)
        owners = np.arange(len(items))
        while isinstance(items.type, cells.LIST_TYPES):
            lengths = np.asarray(items.value_lengths().fill_null(0))
            owners, items = owners.repeat(lengths), items.flatten()
        counts = np.bincount(owners, minlength=len(is_bad))
        return counts, cells.numbers(items, Hint())[0], is_bad

    @property
    def innermost(self) -> int:
        """Return how many numbers its lists within lists have, or 0 if that is not one count."""
        if self.kind != "lists":
            return 0
        lengths = cells.lists(self.array, self.hint)[0].flatten().value_lengths().unique()
        return int(lengths[0].as_py() or 0) if len(lengths) == 1 else 0

    @functools.cached_property
    def known(self) -> np.ndarray:
        """Its finite numbers in the usable rows."""
        is_known = np.isfinite(self.parsed[0]).all(axis=1)
        is_known[list(self.rows.faults)] = False
        return self.parsed[0] if is_known.all() else self.parsed[0][is_known]

    def holds_only(self, *values: int) -> bool:
        return bool(np.isin(self.known, values).all())

    @property
    def has_fractions(self) -> bool:
        return bool((self.known != np.floor(self.known)).any())

    @property
    def is_rounded(self) -> bool:
        """Return whether it holds only whole numbers, and float32 would round some of them."""
        numbers = self.known.astype(float).clip(-(2**53) - 2, 2**53 + 2)
        is_lossy = ((numbers.astype(np.float32) != numbers) | (abs(numbers) == 2**53)).any()
        if not is_lossy or numbers.shape[1] > 1 or self.has_fractions:
            return False
        # A number with an exponent is a measure, and no id.
        return not pc.any(pc.match_substring_regex(cells.texts(self.array), r"\d[eE]")).as_py()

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
        return cells.texts(self.array[:most]).to_numpy(zero_copy_only=False).tolist()

    def paths(self, most: int | None = None) -> list[str]:
        """Return the files that its cells name, or "" where one names none."""
        if not pa.types.is_struct(self.array.type):
            return list(map(clean_path, self.texts(most)))
        names = self.array[:most].flatten()[self.array.type.get_field_index("path")]
        encoded = names.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        return [(name or b"").decode(errors="surrogateescape") for name in encoded]

    def widened(self, width: int) -> "Column":
        return dataclasses.replace(self, width=width) if width and self.is_empty else self

    def taking(self, indices: pa.Array, rows: Rows) -> "Column":
        return dataclasses.replace(self, array=self.array.take(indices), rows=rows)

    def _converted(self, convert: Callable[[pa.Array, Hint], _T]) -> _T:
        try:
            return convert(self.array, self.hint)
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


def rows_among(bound: Iterable[Bound]) -> list[Rows]:
    """Return the rows of each list that these columns come from."""
    return list({id(column.rows): column.rows for column, _ in bound}.values())


def flaws_of(lists: Sequence[Rows]) -> tuple[dict[int, Fault], dict[int, str]]:
    """Return the `faults` and the `lacking` of joined lists. An earlier list speaks first."""
    faults = {row: fault for rows in reversed(lists) for row, fault in rows.faults.items()}
    return faults, {row: why for rows in reversed(lists) for row, why in rows.lacking.items()}


def columns_of(rows: Rows, assumed: Mapping[str, str]) -> list[Column]:
    """Return the columns, with the parts of structs as columns called `outer.inner`."""
    found: list[Column] = []
    for outer, whole in zip(rows.table.column_names, rows.table.columns, strict=True):
        joined = whole.chunk(0) if whole.num_chunks == 1 else whole
        # Written cells stay in their chunks, as a copy of them all would double a list's memory.
        if joined is whole and not rows.hint(outer).is_written:
            joined = whole.combine_chunks()
        for name, array in _parts(outer, joined):
            hint = rows.hints.get(name) or rows.hint(outer)
            hint = replace(hint, decimal=assumed.get("decimal", hint.decimal))
            found.append(Column(name, len(found) + 1, array, hint, rows))
    return found


def _parts(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    is_list = isinstance(array.type, cells.LIST_TYPES)
    structs = array.flatten() if is_list else array
    if not pa.types.is_struct(structs.type) or cells.kind_of_type(structs.type) == "file":
        yield name, array
        return
    if is_list:
        offsets = np.append(0, np.asarray(array.value_lengths().fill_null(0), np.int64).cumsum())
    for field, part in zip(structs.type, structs.flatten(), strict=True):
        inner = (
            pa.LargeListArray.from_arrays(offsets, part, mask=array.is_null()) if is_list else part
        )
        yield from _parts(f"{name}.{field.name}", inner)


def flags_for(columns: Sequence[Column], role: str) -> str:
    return column_flags([(column.number, column.name) for column in columns], role)


def fields_flag(rows: Rows, row: int, assumed: Mapping[str, str]) -> str:
    """Return the advice that adds this row of a shard to the samples which set the fields."""
    name = "/".join(rows.files[row].split("/")[-1 if rows.format == DATASET else -2 :])
    places = filter(None, (assumed.get("fields"), f"{name}:{rows.lines[row]}"))
    return f"{assume_flag('fields', ','.join(places))} to add this row to those"


def unlike_first(columns: Sequence[Column], assumed: Mapping[str, str], *fixes: str) -> LoaderError:
    """Return the refusal for columns of a shard that the first samples gave no idea of."""
    row = int(cells.is_filled(columns[0].array).argmax())
    cause = "have cells, unlike in the first samples, which set the fields"
    return unclear(
        columns, cause, fields_flag(columns[0].rows, row, assumed), *fixes, "skip", row=row
    )


def first_as(columns: Sequence[Column], role: str) -> str:
    """Return the flags that give the first column this role, and skip the others."""
    return f"{flags_for(columns[:1], role)} {flags_for(columns[1:], 'skip')}".strip()


def unclear(columns: Sequence[Column], cause: str, *fixes: str, row: int = 0) -> LoaderError:
    """Return the one refusal for columns that fit no rule.

    `cause` follows their names, and starts with a verb in the plural. A fix is a role for all of
    them, or whole flags.
    """
    rows, names = columns[0].rows, [column.name for column in columns]
    verb, _, rest = cause.partition(" ")
    shown = f"{names[0]} to {names[-1]}" if len(names) > 6 else ", ".join(names)
    noun, verb = ("columns", verb) if names[1:] else ("column", _SINGULARS.get(verb, verb))
    # These two roles would make a field under the column's own name.
    barred = () if RESERVED.isdisjoint(names) else ("text", "integer")
    flags = [x if x.startswith("--") else flags_for(columns, x) for x in fixes if x not in barred]
    roles = f"{flags_for(columns, 'ROLE')}, where ROLE is one of {', '.join(COLUMN_ROLES)}"
    row = next((index for index in range(row, len(rows)) if index not in rows.faults), row)
    example = {
        x.name: "..." if x.kind in ("file", "other") else cells.texts(x.array[row : row + 1])[0]
        for x in [*columns_of(rows, {})[:8], *columns[:4]]
        if x.hint.role not in ("skip", OBJECTS)
    }
    cut = ", ".join(f"{printable(name, 40)}={printable(x, 40)}" for name, x in example.items())
    return LoaderError(
        f"{rows.where(row)}: the {noun} {printable(shown)} {verb} {rest}. Pass "
        f"{', or '.join(flags) or roles}. This row has {cut}. {UNUSUAL}"
    )
