"""How long what was seen of URLs and archives is trusted: until the end of one `with` block.

Outside such a block nothing is kept, so a caller without one is slow, but never sees stale data.
"""

import contextlib
import threading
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


def own(make: Callable[[], _T]) -> _T:
    """Return the value that this snapshot got from `make`, which is called once for it."""
    kept = _kept.get()
    if kept is None:
        return make()
    value: _T = kept[make] if make in kept else kept.setdefault(make, make())
    return value


class Threads(ThreadPoolExecutor):
    """Threads that share their maker's snapshot. Leaving their `with` block drops their work."""

    def __init__(self, count: int) -> None:
        kept, dismissed = _kept.get(), threading.Event()
        super().__init__(count, initializer=lambda: (_kept.set(kept), _dismissed.set(dismissed)))
        self._dismissed = dismissed

    def dismiss(self) -> None:
        self._dismissed.set()
        self.shutdown(wait=False, cancel_futures=True)

    def __exit__(self, *_: object) -> None:
        self.dismiss()


def pause(seconds: float) -> None:
    """Sleep, but never keep a process from ending whose threads were dismissed."""
    if (_dismissed.get() or threading.Event()).wait(seconds):
        raise CancelledError
