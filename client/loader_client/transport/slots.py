"""Who owns a slot of shared memory.

A slot is unused, free, lent to the server with a request, or filled. An unused slot takes no
memory. A filled slot is free again when the last array that views it is gone, which can be in any
thread and at any time. Nothing writes into a filled slot, and a ring outlives its connection for
as long as any batch views it.
"""

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from loader_client.protocol.arrays import ALIGNMENT


class _View(weakref.ref[np.ndarray]):
    __slots__ = ("slot",)
    slot: int


class Slots:
    """A link's slots. `memory` is None where batches come as frames.

    At most `limit` slots should take memory. `pinned` has the call that unpins each pinned slot.
    """

    def __init__(self, count: int, size: int, memory: mmap.mmap | None) -> None:
        self.count, self.size, self.memory, self.limit = count, size, memory, count
        self.pinned: dict[int, Callable[[], object]] = {}
        self._unused = list(reversed(range(count)))
        self._free: list[int] = []
        self._views: dict[int, _View] = {}
        self._returned: deque[_View] = deque()
        self._kept: set[int] = set()

    def _collect(self) -> None:
        while self._returned:
            slot = self._returned.popleft().slot
            self._kept.discard(slot)
            self._free.append(slot)

    @property
    def has_room(self) -> bool:
        return bool(self._free or self._returned) or self.count - len(self._unused) < self.limit

    @property
    def has_any(self) -> bool:
        """Whether `take` would succeed, if need be past the limit."""
        return bool(self._free or self._returned or self._unused)

    @property
    def is_past_limit(self) -> bool:
        return self.count - len(self._unused) > self.limit

    def take(self) -> int:
        self._collect()
        return (self._free or self._unused).pop()

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def view(self, slot: int, size: int) -> np.ndarray:
        assert self.memory is not None
        array = np.frombuffer(self.memory, np.uint8, size, slot * self.size)
        # The callback runs no Python code, in which Ctrl-C would be lost, and the slot with it.
        view = self._views[slot] = _View(array, self._returned.append)
        view.slot = slot
        return array

    def keep(self, slot: int, most: int) -> bool:
        """Count a filled slot as the trainer's, unless it has `most` already."""
        self._collect()
        if len(self._kept) >= most:
            return False
        self._kept.add(slot)
        return True

    def trim(self, may_unpin: bool) -> None:
        """Give free slots' pages back to the system, down to the limit."""
        assert self.memory is not None
        self._collect()
        for slot in sorted(self._free, key=self.pinned.__contains__):
            if not self.is_past_limit or slot in self.pinned and not may_unpin:
                return
            if slot in self.pinned:
                self.pinned.pop(slot)()
            with contextlib.suppress(OSError):  # Some sandboxes lack it.
                self.memory.madvise(mmap.MADV_REMOVE, slot * self.size, self.size)
            self._free.remove(slot)
            self._unused.append(slot)


class Recycler:
    """Private buffers that return with their last view. Fresh pages cost more than a copy."""

    def __init__(self, most: int = 8) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=most)

    def take(self, size: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            if len(owner := self._idle.pop()) == size + ALIGNMENT:
                break
            self._idle.appendleft(owner)
        else:
            owner = np.empty(size + ALIGNMENT, np.uint8)
        # Through a memoryview, so that views of the array keep it alive, and not just its owner.
        # The kernels write twice as fast into memory that is aligned.
        array = np.frombuffer(owner.data, np.uint8, size, -owner.ctypes.data % ALIGNMENT)
        weakref.finalize(array, self._idle.append, owner).atexit = False
        return array
