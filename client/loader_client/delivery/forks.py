"""Give a forked child its own copy of each batch that the trainer holds.

The child would share the slot's pages, and the parent, which cannot see the child's references,
would have the slot filled again.
"""

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterator

import numpy as np

_MAP_FIXED = 0x10
_VIEWS: list[weakref.ref[np.ndarray]] = []
_VIEWS_LOCK = threading.RLock()
_forking = threading.local()


def protect(view: np.ndarray) -> None:
    """Have forks copy this view, which must start a slot and have its pages to itself."""
    with _VIEWS_LOCK:
        _VIEWS[:] = [*(ref for ref in _VIEWS if ref() is not None), weakref.ref(view)]


def _held() -> list[np.ndarray]:
    return [view for ref in _VIEWS.copy() if (view := ref()) is not None and view.size]


@contextlib.contextmanager
def sharing() -> Iterator[list[np.ndarray]]:
    """Fork without copies. The caller must keep the views that it gets until its children end."""
    _forking.shares = True
    try:
        yield _held()
    finally:
        _forking.shares = False


def _copy() -> None:
    # The parent goes on at once, so the child would be too late to make the copies.
    views = [] if getattr(_forking, "shares", False) else _held()
    _forking.copies = [(view, view.copy()) for view in views]


def _drop_copies() -> None:
    _forking.copies = []


def _move_in() -> None:
    """Give the child private pages at the views' addresses, and fill them from the copies."""
    global _VIEWS_LOCK
    _VIEWS_LOCK = threading.RLock()
    _VIEWS.clear()
    _forking.shares = False
    for view, copy in getattr(_forking, "copies", ()):
        ctypes.CDLL(None).mmap(
            ctypes.c_void_p(view.ctypes.data),
            ctypes.c_size_t(view.size),
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED,
            -1,
            ctypes.c_long(0),
        )
        view[:] = copy
    _drop_copies()


os.register_at_fork(before=_copy, after_in_parent=_drop_copies, after_in_child=_move_in)
