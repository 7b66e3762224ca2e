"""Who owns a slot of shared memory.

A slot is free, lent to the server with a request, or filled. A filled slot is free again when the
last array that views it is gone, which can be in any thread and at any time. Nothing writes into
a filled slot, and a ring outlives its connection for as long as any batch views it.
"""

import mmap
import weakref
from collections import deque

import numpy as np


class Slots:
    """`memory` is None where batches come as frames, which the server sends from its slots."""

    def __init__(self, count: int, size: int, memory: mmap.mmap | None) -> None:
        self.count, self.size, self.memory = count, size, memory
        # The slot freed last is used first, so that spare slots never take memory.
        self.free = deque(reversed(range(count)))
        self.kept: set[int] = set()

    def view(self, slot: int, size: int) -> np.ndarray:
        assert self.memory is not None
        array = np.frombuffer(self.memory, np.uint8, size, slot * self.size)
        weakref.finalize(array, self._release, slot).atexit = False
        return array

    def _release(self, slot: int) -> None:
        self.kept.discard(slot)
        self.free.append(slot)


class Recycler:
    """Private buffers that return with their last view. Fresh pages cost more than a copy."""

    def __init__(self, most: int = 8) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=most)

    def take(self, size: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            if len(owner := self._idle.pop()) == size:
                break
            self._idle.appendleft(owner)
        else:
            owner = np.empty(size, np.uint8)
        # Through a memoryview, so that views of the array keep it alive, and not just its owner.
        array = np.frombuffer(owner.data, np.uint8)
        weakref.finalize(array, self._idle.append, owner).atexit = False
        return array
