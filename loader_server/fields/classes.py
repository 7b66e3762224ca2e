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


def _hashes(names: Sequence[str]) -> np.ndarray:
    hashes = [xxhash.xxh3_64_intdigest(name.encode()) for name in names]
    return np.array(hashes, np.uint64).view(np.int64)


class Classes(LabelKind):
    name = "class"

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
