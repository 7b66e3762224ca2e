"""Slots of shared memory in which workers send their batches, and which are used again and again.

Each worker has a few slots, which lie far apart in one sparse file, so a slot grows to fit its
batches. The file starts with a flag for each slot. The worker sets it when it sends the slot, and
the trainer clears it when no view of the slot is left and no GPU can still be reading it. A worker
writes a slot only while its flag is clear and the worker has no earlier view of it either.
"""

import contextlib
import dataclasses
import itertools
import mmap
import os
import resource
import weakref
from collections import Counter, deque
from multiprocessing import reduction
from typing import Any

import numpy as np

from loader_client.delivery import cuda, forks
from loader_client.protocol.arrays import ALIGNMENT
from loader_server.pages import MADV_POPULATE_READ, round_up
from loader_server.workers.memfd import anonymous_file

_LARGEST_SLOT = 1 << 36
# Once a worker has this many slots that wait for the GPUs, the trainer waits for them too.
_MOST_LENT = 2
_NUMBERS = itertools.count()
# The trainer's arenas, by number. A parcel names the one that it came through.
ARENAS: weakref.WeakValueDictionary[int, "Arena"] = weakref.WeakValueDictionary()


class _Mapping:
    """One process's mapping of a slot. It lasts, and stays pinned, as long as any view of it."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self.size, self._memory = size, mmap.mmap(descriptor, size, offset=offset)
        self._whole = np.frombuffer(self._memory, np.uint8)
        self._populated = 0
        self.registration: cuda.Registration | None = None

    def view(self, start: int, size: int) -> np.ndarray:
        # Through a memoryview, so that slices of the view keep it alive, and not just the whole.
        return np.frombuffer(self._whole.data, np.uint8, size, start)

    def populate(self, size: int) -> None:
        """Map the first bytes in one call, which takes a third of the time of a fault a page."""
        if size > (start := self._populated):
            self._populated = round_up(size, mmap.PAGESIZE)
            with contextlib.suppress(OSError):  # Linux before 5.14 lacks it.
                self._memory.madvise(MADV_POPULATE_READ, start, self._populated - start)

    def pin(self, pinner: cuda.Pinner) -> None:
        if self.registration is None:
            self.registration = pinner.pin(self._whole.ctypes.data, self.size, self._memory)
            if self.registration is not None:
                self.registration.end_with(self._whole)


@dataclasses.dataclass(frozen=True)
class HeldSlot:
    """A slot that has come. It is held as long as this object lives, or any value that lies in it.

    Attributes:
        keeper: The view whose end frees the slot.
        contents: The view of `keeper` on which the batch's values are built.
    """

    arena: "Arena"
    mapping: _Mapping
    keeper: np.ndarray
    contents: weakref.ref[np.ndarray]

    def pin(self) -> None:
        """Pin the slot through the current GPU, unless it is pinned or the pass pins none."""
        if (pinner := self.arena.pinner) is not None:
            self.mapping.pin(pinner)

    def hand_over(self) -> None:
        """Guard what the trainer is about to get of the slot, against forks and its own copies."""
        if (view := self.contents()) is not None:
            forks.protect(view)
            if self.mapping.registration is not None:
                self.mapping.registration.is_lent = True


class _Keeper(weakref.ref[np.ndarray]):
    __slots__ = ("slot",)
    slot: int


class SlotFile:
    """The file and its flags, as one process sees them. It can be sent to a spawned worker."""

    def __init__(
        self, number: int, workers: int, slots_each: int, spacing: int, descriptor: Any
    ) -> None:
        self.number, self.workers, self.slots_each = number, workers, slots_each
        self.spacing = spacing
        self._descriptor = descriptor if isinstance(descriptor, int) else descriptor.detach()
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.is_away = np.frombuffer(mmap.mmap(self._descriptor, workers * slots_each), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        layout = self.number, self.workers, self.slots_each, self.spacing
        return SlotFile, (*layout, reduction.DupFd(self._descriptor))

    def map(self, mappings: dict[int, _Mapping], slot: int, size: int) -> _Mapping:
        """Return the slot's entry in `mappings`, which is replaced if it is too small."""
        if slot not in mappings or mappings[slot].size < size:
            room = min(round_up(size + size // 8, mmap.PAGESIZE), self.spacing)
            mappings[slot] = _Mapping(self._descriptor, (slot + 1) * self.spacing, room)
        return mappings[slot]


class Arena(SlotFile):
    """The trainer's end. It outlives a pass, since fresh pages cost more than drawing into them.

    Attributes:
        pinner: What pins the slots that come, or None if they are to stay as they are.
    """

    def __init__(self, workers: int, slots_each: int) -> None:
        parts, spacing = workers * slots_each + 1, _LARGEST_SLOT
        # A sparse file counts in full against `ulimit -f`.
        if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            spacing = min(spacing, limit // parts // mmap.PAGESIZE * mmap.PAGESIZE)
        if spacing < parts:
            raise OSError("the limit on file sizes leaves no room for slots")
        descriptor = anonymous_file(parts * spacing)
        super().__init__(next(_NUMBERS), workers, slots_each, spacing, descriptor)
        self.pinner: cuda.Pinner | None = None
        self._process = os.getpid()
        self._mappings: dict[int, _Mapping] = {}
        self._held: dict[int, _Keeper] = {}
        self._dropped: deque[_Keeper] = deque()
        self._lent: dict[int, cuda.Registration] = {}
        ARENAS[self.number] = self

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, which cannot see what the arena's owner holds."""
        return self._process != os.getpid()

    def receive(self, slot: int, size: int) -> tuple[HeldSlot, np.ndarray]:
        """Return a slot that has come, and the view on which to build the batch's values."""
        mapping = self.map(self._mappings, slot, size)
        keeper = mapping.view(0, size)
        # The callback runs no Python code, in which Ctrl-C would be lost.
        reference = _Keeper(keeper, self._dropped.append)
        reference.slot, self._held[slot] = slot, reference
        contents = np.frombuffer(keeper.data, np.uint8)
        return HeldSlot(self, mapping, keeper, weakref.ref(contents)), contents

    def collect(self, most_lent: int = _MOST_LENT) -> None:
        """Give the workers the slots whose views are gone, and which no GPU can be reading."""
        if self.is_inherited:
            return
        while self._dropped:
            slot = self._dropped.popleft().slot
            if (registration := self._mappings[slot].registration) and registration.is_lent:
                self._lent[slot] = registration
            else:
                self._free(slot)
        if not self._lent:
            return
        waiting = Counter(slot // self.slots_each for slot in self._lent)
        if max(waiting.values()) >= most_lent and cuda.wait_for_gpus():
            while self._lent:
                slot, registration = self._lent.popitem()
                registration.is_lent = False
                self._free(slot)

    def _free(self, slot: int) -> None:
        del self._held[slot]
        self.is_away[slot] = 0

    def restart(self) -> None:
        """Forget the batches that earlier workers, which have ended, left on their way."""
        self.collect(most_lent=1)
        self.is_away[:] = [slot in self._held for slot in range(len(self.is_away))]


class SlotWriter:
    """A worker's end. It takes a slot for a batch when that first needs room."""

    def __init__(self, file: SlotFile, worker: int) -> None:
        self._file = file
        self._mappings: dict[int, _Mapping] = {}
        slots = range(worker * file.slots_each, (worker + 1) * file.slots_each)
        self._views: dict[int, list[weakref.ref[np.ndarray]]] = {slot: [] for slot in slots}
        self.begin()

    def begin(self) -> None:
        self._slot: int | None = None
        self.size = 0
        # The batch's pieces, with their offsets. They are kept, since the addresses of a mapping
        # that is outgrown and unmapped would pass to other memory, and mislead `offset_of`.
        self._pieces: list[tuple[np.ndarray, int, int]] = []

    def _is_free(self, slot: int) -> bool:
        return not self._file.is_away[slot] and all(view() is None for view in self._views[slot])

    def has_room(self) -> bool:
        """Return whether the batch has a slot. The lowest is taken, so that few are ever filled."""
        if self._slot is None:
            self._slot = next(filter(self._is_free, self._views), None)
            if self._slot is not None:
                self._views[self._slot].clear()
        return self._slot is not None

    def take(self, size: int) -> np.ndarray | None:
        """Return bytes in the batch's slot, or None if there is no room."""
        start = round_up(self.size, ALIGNMENT)
        if not self.has_room() or start + size > self._file.spacing:
            return None
        assert self._slot is not None
        try:
            mapping = self._file.map(self._mappings, self._slot, start + size)
        except OSError:  # Addresses or descriptors have run out.
            return None
        self.size, piece = start + size, mapping.view(start, size)
        mapping.populate(self.size)
        self._views[self._slot].append(weakref.ref(piece))
        self._pieces.append((piece, piece.ctypes.data, start))
        return piece

    def offset_of(self, address: int) -> int | None:
        """Return where this address lies in the batch's slot, if it does."""
        for piece, first, start in self._pieces:
            if first <= address < first + len(piece):
                return start + address - first
        return None

    def send(self) -> tuple[int, int, int]:
        """Give the slot to the trainer. Return the arena's number, the slot and its size."""
        assert self._slot is not None
        self._file.is_away[self._slot] = 1
        return self._file.number, self._slot, self.size
