"""What was seen of URLs and archives is trusted until the end of one `with` block.

Outside such a block nothing is kept, so a caller without one is slow, but never sees stale data.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

_T = TypeVar("_T")
_kept: ContextVar[dict[object, Any] | None] = ContextVar("kept", default=None)
_dismissed: ContextVar[threading.Event | None] = ContextVar("dismissed", default=None)


@contextlib.contextmanager
def taken() -> Iterator[None]:
    """Look at each thing only once meanwhile. Inside another such block, that one goes on."""
    outer = _kept.get()
    token = _kept.set({} if outer is None else outer)
    try:
        yield
    finally:
        _kept.reset(token)


def kept(make: Callable[[], _T]) -> _T:
    """Return the value that this snapshot got from `make`, which is called once for it."""
    if (values := _kept.get()) is None:
        return make()
    return values[make] if make in values else values.setdefault(make, make())


class Threads(ThreadPoolExecutor):
    """Threads that share their maker's snapshot. Leaving their `with` block drops their work.

    With `waits`, it first waits for the requests that are under way.
    """

    def __init__(self, count: int, waits: bool = False) -> None:
        values, dismissed = _kept.get(), threading.Event()
        super().__init__(count, initializer=lambda: (_kept.set(values), _dismissed.set(dismissed)))
        self._dismissed, self._waits = dismissed, waits

    def __exit__(self, *_: object) -> None:
        self._dismissed.set()
        self.shutdown(wait=self._waits, cancel_futures=True)


def pause(seconds: float) -> None:
    """Sleep, but never keep a process from ending whose threads were dismissed."""
    if (dismissed := _dismissed.get()) is None:
        time.sleep(max(seconds, 0))
    elif dismissed.wait(seconds):
        raise CancelledError
