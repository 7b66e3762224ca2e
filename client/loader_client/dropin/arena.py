"""Slots of shared memory in which workers send their batches, and which are used again and again.

Each worker has a few slots, which lie far apart in one sparse file, so a slot grows to fit its
batches. A worker writes a slot only while neither it nor the trainer has a view of it. The file
starts with two flags for each slot: whether it is on its way, and whether the trainer holds it.
"""

import itertools
import math
import mmap
import os
import weakref
from collections import deque
from multiprocessing import reduction
from typing import Any

import numpy as np

from loader_client.delivery import forks
from loader_server.workers.memfd import anonymous_file

_SLOT_SPACING = 1 << 36
_ALIGNMENT = 64
_NUMBERS = itertools.count()
# The trainer's arenas, by number. A parcel names the one that it came through.
ARENAS: weakref.WeakValueDictionary[int, "Arena"] = weakref.WeakValueDictionary()


class _Mappings:
    """One process's mapping of each slot. An outgrown one lasts as long as its views."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mapped: dict[int, mmap.mmap] = {}

    def of(self, slot: int, size: int) -> mmap.mmap:
        if len(self._mapped.get(slot, b"")) < size:
            room = min(-(-(size + size // 8) // mmap.PAGESIZE) * mmap.PAGESIZE, _SLOT_SPACING)
            offset = (slot + 1) * _SLOT_SPACING
            self._mapped[slot] = mmap.mmap(self._descriptor, room, offset=offset)
        return self._mapped[slot]


class _HeldView(weakref.ref[np.ndarray]):
    __slots__ = ("slot",)
    slot: int


class Arena:
    """The trainer's end. It outlives a pass, since fresh pages cost more than drawing into them."""

    def __init__(self, workers: int, slots_each: int, inherited: Any = None) -> None:
        self.workers, self.slots_each, count = workers, slots_each, workers * slots_each
        if inherited is None:
            self.number, self.descriptor = (
                next(_NUMBERS),
                anonymous_file((count + 1) * _SLOT_SPACING),
            )
            ARENAS[self.number] = self
        else:
            self.number, self.descriptor = inherited[0], inherited[1].detach()
        weakref.finalize(self, os.close, self.descriptor)
        self.flags = np.frombuffer(mmap.mmap(self.descriptor, 2 * count), np.uint8).reshape(2, -1)
        self.is_sent, self.is_held = self.flags
        self._mappings = _Mappings(self.descriptor)
        self._views: dict[int, _HeldView] = {}
        self._dropped: deque[_HeldView] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        inherited = self.number, reduction.DupFd(self.descriptor)
        return Arena, (self.workers, self.slots_each, inherited)

    def receive(self, slot: int, size: int) -> np.ndarray:
        """Return a view of a slot that has come. The slot is held until the last view is gone."""
        self.is_held[slot] = 1
        self.is_sent[slot] = 0
        view = np.frombuffer(self._mappings.of(slot, size), np.uint8, size)
        # The callback runs no Python code, in which Ctrl-C would be lost.
        held = self._views[slot] = _HeldView(view, self._dropped.append)
        held.slot = slot
        forks.protect(view)
        return view

    def collect(self) -> None:
        """Give the workers the slots whose views are gone."""
        while self._dropped:
            self.is_held[self._dropped.popleft().slot] = 0

    def restart(self) -> None:
        """Forget the batches that earlier workers, which have ended, left on their way."""
        self.is_sent[:] = 0
        self.collect()


class SlotWriter:
    """A worker's end. It takes a slot for a batch when that first needs room."""

    def __init__(self, arena: Arena, worker: int) -> None:
        self.arena, self._mappings = arena, _Mappings(arena.descriptor)
        slots = range(worker * arena.slots_each, (worker + 1) * arena.slots_each)
        self._lent: dict[int, list[weakref.ref[np.ndarray]]] = {slot: [] for slot in slots}
        self.begin()

    def begin(self) -> None:
        self.slot: int | None = None
        self.size = 0
        # The address, the length and the offset in the slot of each piece that is handed out.
        self._pieces: list[tuple[int, int, int]] = []

    def _is_free(self, slot: int) -> bool:
        # The trainer sets `is_held` before it clears `is_sent`, so they are read the other way.
        is_away = self.arena.is_sent[slot] or self.arena.is_held[slot]
        return not is_away and all(piece() is None for piece in self._lent[slot])

    def has_room(self) -> bool:
        if self.slot is None:
            self.slot = next(filter(self._is_free, self._lent), None)
            if self.slot is not None:
                self._lent[self.slot].clear()
        return self.slot is not None

    def take(self, size: int) -> np.ndarray | None:
        """Return bytes in the batch's slot, or None if there is no room."""
        start = math.ceil(self.size / _ALIGNMENT) * _ALIGNMENT
        if not self.has_room() or start + size > _SLOT_SPACING:
            return None
        assert self.slot is not None
        self.size = start + size
        piece = np.frombuffer(self._mappings.of(self.slot, self.size), np.uint8, size, start)
        self._lent[self.slot].append(weakref.ref(piece))
        self._pieces.append((piece.ctypes.data, size, start))
        return piece

    def offset_of(self, address: int) -> int | None:
        """Return where this address lies in the batch's slot, if it does."""
        for first, size, start in self._pieces:
            if first <= address < first + size:
                return start + address - first
        return None

    def send(self) -> None:
        if self.slot is not None:
            self.arena.is_sent[self.slot] = 1
