"""How many bytes rows of Arrow take once each repeat in them is written out."""

from typing import Any

import numpy as np

# Any value counts for at least this, a null too.
VALUE_BYTES = 8


def of_rows(batch: Any) -> np.ndarray:
    """Return the size of each row of a record batch. No value is copied for this."""
    return np.zeros(len(batch), np.int64) + sum(map(of_values, batch.columns))


def of_values(array: Any) -> np.ndarray | int:
    """Return the size of each of an array's values, or one number if they all have the same."""
    import pyarrow

    array = getattr(array, "storage", array)
    kind, types = array.type, pyarrow.types
    if not len(array):
        return VALUE_BYTES
    if types.is_struct(kind):
        return sum(map(of_values, array.flatten()), VALUE_BYTES)
    if types.is_dictionary(kind):
        sizes = of_values(array.dictionary)
        return sizes if isinstance(sizes, int) else sizes[_numbers(array.indices)]
    if types.is_map(kind):
        return of_values(array.view(pyarrow.list_(kind.field(0))))
    if hasattr(array, "value_lengths"):
        lengths, items = _numbers(array.value_lengths()), of_values(array.flatten())
        if isinstance(items, int):
            return VALUE_BYTES + lengths * items
        sums = np.append(0, items.cumsum())[np.append(0, lengths.cumsum())]
        return VALUE_BYTES + np.diff(sums)
    return VALUE_BYTES + _lengths(array)


def _lengths(array: Any) -> np.ndarray | int:
    name, start, stop = str(array.type), array.offset, array.offset + len(array)
    if name.endswith(("string", "binary")):
        offsets = np.frombuffer(array.buffers()[1], "i8" if "large" in name else "i4", stop + 1)
        return np.diff(offsets[start:]).astype(np.int64)
    if name in ("string_view", "binary_view"):  # A view has four words. The first is its length.
        return np.frombuffer(array.buffers()[1], "u4", 4 * stop)[4 * start :: 4].astype(np.int64)
    return array.type.byte_width if name.startswith("fixed_size_binary") else 0


def _numbers(array: Any) -> np.ndarray:
    """Return integers with 0 for a null. Arrow's own way to numpy would import pandas."""
    (valid, values), start, stop = array.buffers(), array.offset, array.offset + len(array)
    numbers = np.frombuffer(values, str(array.type), stop)[start:].astype(np.int64)
    if array.null_count:
        numbers *= np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[start:stop]
    return numbers
