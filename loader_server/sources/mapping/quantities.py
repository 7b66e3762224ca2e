"""Map the numbers that no op moves: flags, tags, values, exact integers and arrays."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import printable
from loader_server.fields.classes import BLANK_CLASS
from loader_server.sources.mapping import cells
from loader_server.sources.mapping.classes import is_no_class
from loader_server.sources.mapping.column_map import ColumnMap
from loader_server.sources.mapping.columns import (
    LISTS,
    Bound,
    Column,
    fields_flag,
    having,
    unclear,
)
from loader_server.sources.samples import Samples
from loader_server.sources.spec import filling

_MOST_TAG_FLAGS = 1 << 30


def numbers_of(samples: Samples, columns: Sequence[Column]) -> np.ndarray:
    """Return the columns side by side, with NaN for blanks. A bad cell skips its sample."""
    is_huge = np.zeros(len(samples), bool)
    for column in columns:
        numbers, is_bad = column.parsed
        is_huge |= (abs(numbers) >= 1e30).any(axis=1)
        wanted = "a number" if numbers.shape[1] == 1 else f"{numbers.shape[1]} numbers"
        for row in np.flatnonzero(is_bad).tolist():
            cell = printable(cells.texts(column.array[row : row + 1])[0].as_py(), 60)
            message = f"'{cell}' in the column {column.name} must hold {wanted}. Correct it."
            samples.skip_row(row, "not a number", message)
    numbers = np.hstack([column.parsed[0] for column in columns], dtype=float)
    samples.skip(is_huge, "number not finite", "it has a number that is not finite. Correct it.")
    numbers[is_huge] = np.nan
    return numbers


def add_quantities(samples: Samples, bound: Sequence[Bound], column_map: ColumnMap) -> None:
    flags = column_map.flags
    for key in ("attributes", "values"):
        parts = [_filled(samples, pair, flags.blank) for pair in having(bound, key)]
        names = [name for _, part in parts for name in part]
        for column, _ in having(bound, "tags") if key == "attributes" else ():
            parts.append(_tags(samples, column, names, column_map))
            names += parts[-1][1]
        if names:
            samples.columns[key] = np.hstack([numbers for numbers, _ in parts])
            samples.item_names[key] = names
    for column, use in having(bound, "integer", "values"):
        if use.role == "integer" or use.is_exact:
            samples.columns[column.name] = _integers(samples, column, flags.blank)
        elif use.origin in ("rule", "like") and not use.alias and column.is_rounded:
            cause = "hold whole numbers that float32 would round"
            exact = "text" if column.wholes[2].any() else "integer"
            raise unclear([column], cause, exact, "values")
    for column, _ in having(bound, "array"):
        array, shape = column.array, [len(samples)]
        while pa.types.is_fixed_size_list(array.type):
            shape.append(array.type.list_size)
            array = array.flatten()
        samples.columns[column.name] = array.to_numpy(zero_copy_only=False).reshape(shape)


def _filled(samples: Samples, pair: Bound, blank: str | None) -> tuple[np.ndarray, Sequence[str]]:
    """Return a column's numbers and their names."""
    column, use = pair
    numbers = numbers_of(samples, [column]).astype(np.float32)
    is_flag = use.is_signed or use.role == "attributes" and use.origin in ("rule", "like")
    if is_flag and not column.holds_only(-1 if use.is_signed else 0, 1):
        fix = "attributes" if use.origin == "like" else "values"
        raise unclear([column], "hold other numbers than the flags that were expected", fix)
    if use.is_signed:
        numbers = np.maximum(numbers, 0)
    _settle_blanks(samples, use.role, column, numbers, blank)
    if column.kind not in ("numbers", "lists"):
        return numbers, [use.meaning]
    return numbers, column.hint.names or [f"{use.meaning}_{n}" for n in range(numbers.shape[1])]


def _settle_blanks(
    samples: Samples, key: str, column: Column, numbers: np.ndarray, blank: str | None
) -> None:
    """Fill the NaNs in place, skip their samples or note them, as `--blank` says."""
    if (fill := filling(blank)) is not None:
        numbers[np.isnan(numbers)] = fill
    else:
        is_blank = np.any(np.isnan(numbers), axis=1)
        samples.note_blanks(key, is_blank, f"{column.name} is empty.", blank)


def _integers(samples: Samples, column: Column, blank: str | None) -> np.ndarray:
    wholes, is_blank, is_bad = column.wholes
    message = f"the column {column.name} must hold a whole number of 64 bits. Correct it."
    samples.skip(is_bad, "bad field", message)
    (fill,), *faults = cells.wholes(pa.array([blank or ""]), column.hint)
    if np.any(faults):  # Only a whole number can fill these.
        fill = BLANK_CLASS
        samples.note_blanks(column.name, is_blank, f"{column.name} is empty.", blank)
    return np.where(is_blank, fill, wholes)


def _tags(
    samples: Samples, column: Column, taken: Sequence[str], column_map: ColumnMap
) -> tuple[np.ndarray, Sequence[str]]:
    """Return a flag for each name that is known already, or that the format or the cells have."""
    like = column_map.flags.like
    model = {field.name: field.names for field in column_map.schema or like and like.schema or ()}
    known = [name for name in model.get("attributes", ()) if name not in taken]
    # An empty list or cell has none of the tags. A null or an NA gives no answer.
    is_blank = np.array(column.array.is_null())
    if column.kind not in LISTS or column.hint.is_written:
        texts, text_rows = column.encoded
        # Where none is written as [], an empty cell is a null.
        nulls = [is_no_class(x) and x not in known and (x != "" or "[]" in texts) for x in texts]
        is_blank |= np.array(nulls)[text_rows]
    cell_rows = pa.array(np.arange(len(samples)), mask=is_blank)
    tags, stated = cells.tags(column.array.take(cell_rows), column.hint, known), column.hint.classes
    coded = tags.flatten().dictionary_encode()
    spelled = {str(number): name for number, name in stated.items()}
    written = [spelled.get(tag, tag) for tag in coded.dictionary.to_pylist()]
    owners = np.repeat(np.arange(len(samples)), np.diff(tags.offsets))
    used = itertools.compress(written, np.bincount(coded.indices, samples.is_usable[owners]))
    names = known or list(stated.values())
    if not names and not column_map.schema:
        names = sorted(used, key=lambda x: (len(x) if x.isdigit() else np.inf, x))
    if len(names) * len(samples) > _MOST_TAG_FLAGS:
        raise unclear([column], f"would make more than {_MOST_TAG_FLAGS} flags, the limit", "text")
    if twice := set(taken) & set(names):
        raise unclear([column], f"have the tag {printable(min(twice))}, as another has", "text")
    places = {name: place for place, name in enumerate(names)}
    found = np.array([places.get(tag, -1) for tag in written], np.int64)[np.asarray(coded.indices)]
    for item in np.flatnonzero(found < 0).tolist():
        tag = written[coded.indices[item].as_py()]
        if column_map.schema and not (stated or like):
            cause = f"have the tag {printable(tag)}, which the first samples lack"
            flag = fields_flag(column.rows, row := int(owners[item]), column_map.flags.assumed)
            raise unclear(
                [column], cause, flag, "text", "--like with a list that has all the tags", row=row
            )
        if not (stated and tag == "-1"):
            samples.skip_row(owners[item], "unknown tag", f"'{tag}' is no known tag. Correct it.")
    flags = np.zeros((len(samples), len(names)), np.float32)
    flags[owners[found >= 0], found[found >= 0]] = 1
    flags[is_blank] = np.nan
    _settle_blanks(samples, "attributes", column, flags, column_map.flags.blank)
    return flags, names
