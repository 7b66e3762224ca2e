"""The words through which a worker's pool follows it."""

import contextlib
from collections.abc import Iterator

# The place in its job of the sample in hand, or -1; and 1 while it loads or compiles a kernel.
SAMPLE, PREPARING = range(2)
BYTES = 16
_own = memoryview(bytearray(BYTES)).cast("q")


def share(words: memoryview) -> None:
    global _own
    _own = words.cast("q")


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """The time that passes here is no sample's, and so no hang."""
    _own[PREPARING] = 1
    try:
        yield
    finally:
        _own[PREPARING] = 0
