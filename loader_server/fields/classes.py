"""A class for each sample.

Where classes have names, a shard keeps a hash of the name and the manifest numbers the names. So a
new class, which moves the numbers of the others, changes no shard of theirs.
"""

from collections.abc import Callable, Sequence

import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol.fields import Field
from loader_server.fields.kind import Arrays, Facts, LabelKind

BY_NAME = "by name"


def _hashes(names: Sequence[str]) -> np.ndarray:
    hashes = [xxhash.xxh3_64_intdigest(name.encode()) for name in names]
    return np.array(hashes, np.uint64).view(np.int64)


class Classes(LabelKind):
    name = "class"

    def settled(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> Field:
        lowest, highest = int(columns[field.name].min()), int(columns[field.name].max())
        count = len(field.names)
        is_named = lowest >= 0 and highest < count == len(np.unique(_hashes(field.names)))
        span = lowest, max(highest + 1, count, field.span[1])
        return replace(field, span=span, reading=BY_NAME if is_named else "")

    def encode(self, field: Field, columns: Arrays) -> Arrays:
        numbers = columns[field.name]
        return {field.name: _hashes(field.names)[numbers] if field.reading else numbers}

    def decoder(self, field: Field) -> Callable[[np.ndarray], np.ndarray] | None:
        if field.reading != BY_NAME:
            return None
        hashes = _hashes(field.names)
        numbers = np.argsort(hashes)
        ordered = hashes[numbers]
        return lambda stored: numbers.take(ordered.searchsorted(stored), mode="clip")
