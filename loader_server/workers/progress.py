"""The words of shared memory through which a pool sees that a worker makes progress."""

import contextlib
import sys
from collections.abc import Iterator

# The place in its job of the sample in hand, or -1; 1 while it does work of ours that may be slow,
# such as compiling a kernel; and the number of modules that it has begun to import.
SAMPLE, PREPARING, IMPORTS = range(3)
BYTES = 24
# This stands in place of a sample while the user's code is being loaded.
LOADING = -2
_words = memoryview(bytearray(BYTES)).cast("q")


def share(words: memoryview) -> None:
    global _words
    _words = words.cast("q")


class _ImportCounter:
    def find_spec(self, *_: object) -> None:
        _words[IMPORTS] += 1


def count_imports() -> None:
    """Let each import count as progress, as a large package takes long to come from a cold disk."""
    sys.meta_path.insert(0, _ImportCounter())


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """Mark work that belongs to no sample, so that its time does not count as a hang."""
    _words[PREPARING] = 1
    try:
        yield
    finally:
        _words[PREPARING] = 0
