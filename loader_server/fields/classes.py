"""A class for each sample.

Where classes have names, a shard keeps a hash of the name and the manifest numbers the names. So a
new class, which moves the numbers of the others, changes no shard of theirs.
"""

from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from loader_client.protocol.fields import Field
from loader_server.fields.kind import Arrays, LabelKind

BY_NAME = "by name"
# A sample whose class or integer is blank has this number, which is never served.
BLANK_CLASS = np.iinfo(np.int64).min


def _hashes(names: Sequence[str]) -> np.ndarray:
    hashes = [xxhash.xxh3_64_intdigest(name.encode()) for name in names]
    return np.array(hashes, np.uint64).view(np.int64)


class Classes(LabelKind):
    name = "class"

    def encode(self, field: Field, columns: Arrays) -> Arrays:
        numbers = columns[field.name]
        if field.reading:
            numbers = np.append(_hashes(field.names), BLANK_CLASS)[np.maximum(numbers, -1)]
        return {field.name: numbers}

    def decoder(self, field: Field) -> Callable[[np.ndarray], np.ndarray] | None:
        if field.reading != BY_NAME:
            return None
        hashes = np.append(_hashes(field.names), BLANK_CLASS)
        order = np.argsort(hashes)
        ordered, numbers = hashes[order], np.where(order < len(field.names), order, BLANK_CLASS)
        return lambda stored: numbers.take(ordered.searchsorted(stored), mode="clip")
