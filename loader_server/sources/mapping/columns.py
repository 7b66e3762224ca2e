"""A reader's columns one by one, and the refusal of those whose role is not clear."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields.table import RESERVED
from loader_server.problems import Fault
from loader_server.sources import notation
from loader_server.sources.mapping import cells
from loader_server.sources.mapping.column_map import ColumnRole, Flags
from loader_server.sources.reading.rows import OBJECTS, UNREAD, UNUSUAL, Hint, Rows, list_column
from loader_server.sources.samples import Samples
from loader_server.sources.spec import COLUMN_ROLES, ambiguous, column_flags

_SINGULARS = {"are": "is", "have": "has", "hold": "holds", "fit": "fits", "differ": "differs"}
_T = TypeVar("_T")


@dataclasses.dataclass(eq=False)
class Series:
    """A column of `rows`, with its role as far as it has one. Each conversion is made once.

    Attributes:
        width: How long its lists are, where none of its cells tells that.
        absent: The rows that a joined list lacks, or that had no such cell before a `take`.
    """

    name: str
    array: pa.Array
    hint: Hint
    rows: Rows
    use: ColumnRole
    width: int = 0
    absent: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.words = notation.words(self.name)

    @property
    def meaning(self) -> str:
        return self.use.alias or self.name

    @cached_property
    def kind(self) -> str:
        return "numbers" if self.width else cells.kind_of(self.array, self.hint)

    @property
    def is_lacking(self) -> np.ndarray:
        """Which rows have no such cell at all, not even an empty one."""
        is_unwritten = np.array(self.array.is_null()) & self.hint.is_written
        return is_unwritten if self.absent is None else self.absent

    @property
    def is_empty(self) -> bool:
        is_listed = self.kind in cells.LISTS
        return not cells.is_filled(self.array).any() if is_listed else self.kind == "blank"

    @property
    def holds_bytes(self) -> bool:
        return self.kind == "file" or self.array.type == UNREAD

    @cached_property
    def parsed(self) -> tuple[np.ndarray, np.ndarray]:
        """Its numbers as a row for each cell, with NaN for blanks, and which cells are bad.

        A cell of a column of lists is bad unless it is as long as most are. The numbers are
        float32 where that is exact, which halves what a wide list of flags takes.
        """
        if self.kind not in cells.NUMBER_LISTS:
            numbers, is_bad = self._converted(cells.numbers)
            narrow = numbers.clip(-1e30, 1e30).astype(np.float32)
            is_exact = np.array_equal(narrow, numbers, equal_nan=True)
            return (narrow if is_exact else numbers)[:, None], is_bad
        counts, items, is_bad = self.items()
        width = self.width or int(np.bincount(counts[counts > 0], minlength=2)[1:].argmax()) + 1
        numbers = np.full((len(counts), width), np.nan)
        numbers[counts == width] = items[np.repeat(counts == width, counts)].reshape(-1, width)
        return numbers, is_bad | (counts != width) & (counts > 0)

    @cached_property
    def wholes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its exact whole numbers, which cells are blank, and which are neither."""
        return self._converted(cells.wholes)

    def items(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return how many numbers each cell holds, all of them end to end, and the bad cells."""
        items, is_bad = cells.lists(self.array, self.hint)
        owners = np.arange(len(items))
        while isinstance(items.type, cells.LIST_TYPES):
            owners, items = owners.repeat(cells.lengths(items)), items.flatten()
        return np.bincount(owners, minlength=len(is_bad)), cells.numbers(items, Hint())[0], is_bad

    @cached_property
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
        """Whether it holds only whole numbers, and float32 would round some of them."""
        numbers = self.known.astype(float).clip(-(2**53) - 2, 2**53 + 2)
        is_lossy = ((numbers.astype(np.float32) != numbers) | (abs(numbers) == 2**53)).any()
        is_whole = is_lossy and numbers.shape[1] == 1 and not self.has_fractions
        # A number with an exponent is a measure, and no id.
        return bool(is_whole) and not self.has_match(r"\d[eE]")

    def has_match(self, pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(cells.texts(self.array), pattern)).as_py())

    @cached_property
    def encoded(self) -> tuple[list[str], np.ndarray]:
        """Its distinct cells as texts, and each row's place among those."""
        coded = cells.texts(self.array).dictionary_encode()
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()

    @cached_property
    def distinct(self) -> list[str]:
        """The different texts that fill its usable rows."""
        texts, places = self.encoded
        used = np.flatnonzero(np.bincount(np.delete(places, list(self.rows.faults))))
        return [texts[place] for place in used.tolist() if texts[place].strip()]

    def texts(self, start: int = 0, stop: int | None = None) -> list[str]:
        return cells.texts(self.array[start:stop]).to_numpy(zero_copy_only=False).tolist()

    def paths(self, most: int | None = None) -> list[str]:
        """Return the files that its cells name, or "" where one names none."""
        if not pa.types.is_struct(self.array.type):
            return list(map(notation.clean_path, self.texts(0, most)))
        names = self.array[:most].flatten()[self.array.type.get_field_index("path")]
        encoded = names.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        return [(name or b"").decode(errors="surrogateescape") for name in encoded]

    def take(self, indices: pa.Array, rows: Rows) -> "Series":
        absent = np.array(pa.array(self.is_lacking).take(indices).fill_null(True))
        return dataclasses.replace(self, array=self.array.take(indices), rows=rows, absent=absent)

    def with_array(self, array: pa.Array, **changes: Any) -> "Series":
        return dataclasses.replace(self, array=array, absent=None, **changes)

    def _converted(self, convert: Callable[[pa.Array, Hint], _T]) -> _T:
        try:
            return convert(self.array, self.hint)
        except cells.AmbiguousMark as error:
            (row,), doubt = error.args, "the comma could be a decimal mark or separate thousands"
            cell = printable(f"'{self.texts(row, row + 1)[0]}' of the column {self.name}")
            raise ambiguous(f"{self.rows.where(row)}: in {cell}, {doubt}", "decimal") from None


class Columns(list[Series]):
    """The columns of a list, or of several that are joined, and the flags that speak of them."""

    def __init__(self, columns: Iterable[Series], flags: Flags) -> None:
        super().__init__(columns)
        self.flags, self.assumed = flags, flags.assumed

    @property
    def has_header(self) -> bool:
        return not notation.are_numbers([column.name for column in self if not column.hint.role])

    @property
    def lists(self) -> list[Rows]:
        return list({id(column.rows): column.rows for column in self}.values())

    @property
    def faults(self) -> dict[int, Fault]:
        """The bad rows of all the lists. An earlier list speaks first."""
        return {row: fault for rows in reversed(self.lists) for row, fault in rows.faults.items()}

    def having(self, *roles: str) -> list[Series]:
        return [column for column in self if column.use.role in roles]

    def free(self, *kinds: str) -> list[Series]:
        """Return the columns without a role, or those of them that are of these kinds."""
        return [column for column in self.having("") if not kinds or column.kind in kinds]


def give(columns: Iterable[Series], role: str, why: str, origin: Any = "rule") -> None:
    for column in list(columns):
        column.use = replace(column.use, role=role, why=why, origin=origin)


def columns_of(rows: Rows, flags: Flags | None = None) -> Columns:
    """Return the columns, with the parts of structs as columns called `outer.inner`."""
    found = Columns([], flags or Flags())
    for outer, whole in zip(rows.table.column_names, rows.table.columns, strict=True):
        joined = whole.chunk(0) if whole.num_chunks == 1 else whole.combine_chunks()
        for name, array in _parts(outer, joined):
            hint = rows.hints.get(name) or rows.hint(outer)
            hint = replace(hint, decimal=found.assumed.get("decimal", hint.decimal))
            found.append(Series(name, array, hint, rows, ColumnRole(name, len(found) + 1)))
    return found


def _parts(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    is_list = isinstance(array.type, cells.LIST_TYPES)
    structs = array.flatten() if is_list else array
    if not pa.types.is_struct(structs.type) or cells.kind_of_type(structs.type) == "file":
        yield name, array
        return
    for field, part in zip(structs.type, structs.flatten(), strict=True):
        inner = list_column(cells.lengths(array), part, array) if is_list else part
        yield from _parts(f"{name}.{field.name}", inner)


def numbers_of(samples: Samples, columns: Sequence[Series]) -> np.ndarray:
    """Return the columns side by side, with NaN for blanks. A bad cell skips its sample."""
    is_huge = np.zeros(len(samples), bool)
    for column in columns:
        numbers, is_bad = column.parsed
        is_huge |= (abs(numbers) >= 1e30).any(axis=1)
        wanted = "a number" if numbers.shape[1] == 1 else f"{numbers.shape[1]} numbers"
        for row in np.flatnonzero(is_bad).tolist():
            cell = printable(column.texts(row, row + 1)[0], 60)
            message = f"'{cell}' in the column {column.name} must hold {wanted}. Correct it."
            samples.skip_row(row, "not a number", message)
    numbers = np.hstack([column.parsed[0] for column in columns], dtype=float)
    samples.skip(is_huge, "number not finite", "it has a number that is not finite. Correct it.")
    numbers[is_huge] = np.nan
    return numbers


def flags_for(columns: Sequence[Series], role: str, skipped: Sequence[Series] = ()) -> str:
    """Return the flags that give these columns a role, and that skip some others."""
    flags = column_flags([(column.use.number, column.name) for column in columns], role)
    return f"{flags} {flags_for(skipped, 'skip')}" if skipped else flags


def unclear(columns: Sequence[Series], cause: str, *fixes: str, row: int = 0) -> LoaderError:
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
        x.name: "..." if x.kind in ("file", "other") else "".join(x.texts(row, row + 1))
        for x in [*columns_of(rows)[:8], *columns[:4]]
        if x.hint.role not in ("skip", OBJECTS)
    }
    cut = ", ".join(f"{printable(name, 40)}={printable(x, 40)}" for name, x in example.items())
    return LoaderError(
        f"{rows.where(row)}: the {noun} {printable(shown)} {verb} {rest}. Pass "
        f"{', or '.join(flags) or roles}. This row has {cut}. {UNUSUAL}"
    )
