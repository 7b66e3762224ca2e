"""The words through which a worker's pool follows it."""

import contextlib
import sys
from collections.abc import Iterator

# The place in its job of the sample in hand, or -1; 1 while it does work of ours that may be slow,
# such as compiling a kernel; and the number of modules that it has begun to import.
SAMPLE, PREPARING, IMPORTS = range(3)
BYTES = 24
# This stands in place of a sample while the user's code is being loaded.
LOADING = -2
_own = memoryview(bytearray(BYTES)).cast("q")


def share(words: memoryview) -> None:
    global _own
    _own = words.cast("q")


class _ImportCounter:
    def find_spec(self, *_: object) -> None:
        _own[IMPORTS] += 1


def count_imports() -> None:
    """Let each import count as progress, as a large package takes long to come from a cold disk."""
    sys.meta_path.insert(0, _ImportCounter())


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """The time that passes here is no sample's, and so no hang."""
    _own[PREPARING] = 1
    try:
        yield
    finally:
        _own[PREPARING] = 0
