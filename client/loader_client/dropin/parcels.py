"""A batch on its way from a worker to the trainer, and the slots of shared memory that it uses.

torch's own queue carries the pickled batch. Large arrays and tensors go beside it in a slot,
wherever they lie in the batch: pickling finds them all. Without a free slot they go torch's way.

Each worker has a few slots, which lie far apart in one sparse file, so a slot grows to fit its
batches. The file starts with a flag for each slot. The worker sets it when it sends the slot, and
the trainer clears it when no view of the slot is left and no GPU can still be reading it. A worker
writes a slot only while its flag is clear and the worker has no earlier view of it either.
"""

import contextlib
import dataclasses
import io
import itertools
import mmap
import os
import pickle
import resource
import weakref
from collections import Counter
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from loader_client.delivery import cuda, forks
from loader_client.dropin.fetch import LARGE, new_tensor, storage_of
from loader_client.dropin.ledger import BatchReport
from loader_client.protocol.arrays import ALIGNMENT
from loader_server.pages import MADV_POPULATE_READ, round_up
from loader_server.workers.memfd import anonymous_file

_LARGEST_SLOT = 1 << 36
# Once a GPU may still be reading this many of a worker's slots, the trainer waits for the GPUs.
_MOST_LENT = 2
_NUMBERS = itertools.count()
# The trainer's arenas, by number. A parcel names the one that it came through.
_ARENAS: weakref.WeakValueDictionary[int, "Arena"] = weakref.WeakValueDictionary()


class _Mapping:
    """One process's mapping of a slot. It lasts, and stays pinned, as long as any view of it."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self.size, self._memory = size, mmap.mmap(descriptor, size, offset=offset)
        self._whole, self._populated = np.frombuffer(self._memory, np.uint8), 0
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

    def pin(self, pinner: cuda.Pinner | None) -> None:
        if pinner is not None and self.registration is None:
            self.registration = pinner.pin(self._whole.ctypes.data, self.size, self._memory)
            if self.registration is not None:
                self.registration.end_with(self._whole)


@dataclasses.dataclass(frozen=True)
class HeldSlot:
    """A slot that the trainer has received. It is held while this or any value in it lives."""

    arena: "Arena"
    mapping: _Mapping
    keeper: np.ndarray  # The view whose end frees the slot.
    contents: weakref.ref[np.ndarray]  # The view of `keeper` on which the values are built.

    def pin(self) -> None:
        """Pin the slot through the current GPU, unless it is pinned or the pass pins none."""
        self.mapping.pin(self.arena.pinner)

    def hand_over(self) -> None:
        """Guard what the trainer is about to get of the slot, against forks and its own copies."""
        if (view := self.contents()) is not None:
            forks.protect(view)
            if self.mapping.registration is not None:
                self.mapping.registration.is_lent = True


@dataclasses.dataclass
class Parcel:
    """A batch that has arrived. `slot` holds its large values, if it came with one."""

    batch: Any
    report: BatchReport
    slot: HeldSlot | None = None

    def pin_memory(self) -> "Parcel":
        """Copy what is not pinned yet. torch's loader calls this when it is asked to pin."""
        if self.slot is not None:
            self.slot.pin()
        return Parcel(pin_memory(self.batch), self.report, self.slot)


class SlotFile:
    """The file and its flags, as one process sees them. It can be sent to a spawned worker."""

    def __init__(self, number: int, shape: tuple[int, int], spacing: int, descriptor: Any) -> None:
        self.number, self.shape, self.spacing = number, shape, spacing
        self._descriptor = descriptor if isinstance(descriptor, int) else descriptor.detach()
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.is_away = np.frombuffer(mmap.mmap(self._descriptor, shape[0] * shape[1]), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return SlotFile, (self.number, self.shape, self.spacing, reduction.DupFd(self._descriptor))

    def map(self, mappings: dict[int, _Mapping], slot: int, size: int) -> _Mapping:
        """Return the slot's entry in `mappings`, which is replaced if it is too small."""
        if slot not in mappings or mappings[slot].size < size:
            room = min(round_up(size + size // 8, mmap.PAGESIZE), self.spacing)
            mappings[slot] = _Mapping(self._descriptor, (slot + 1) * self.spacing, room)
        return mappings[slot]


class Arena(SlotFile):
    """The trainer's end. It outlives a pass, since fresh pages cost more than drawing into them."""

    pinner: cuda.Pinner | None = None  # It pins the slots that come, if they are to be pinned.

    def __init__(self, workers: int, slots_each: int) -> None:
        parts, spacing = workers * slots_each + 1, _LARGEST_SLOT
        # A sparse file counts in full against `ulimit -f`.
        if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            spacing = min(spacing, limit // parts // mmap.PAGESIZE * mmap.PAGESIZE)
        if spacing < parts:
            raise OSError("the limit on file sizes leaves no room for slots")
        descriptor = anonymous_file(parts * spacing)
        super().__init__(next(_NUMBERS), (workers, slots_each), spacing, descriptor)
        self.owner = os.getpid()  # A forked child cannot see which slots this process holds.
        self._mappings: dict[int, _Mapping] = {}
        self._held: dict[int, weakref.ref[np.ndarray]] = {}
        _ARENAS[self.number] = self

    def receive(self, slot: int, size: int) -> tuple[HeldSlot, np.ndarray]:
        """Return a slot that a worker sent, and the view on which to build the batch's values."""
        mapping = self.map(self._mappings, slot, size)
        keeper = mapping.view(0, size)
        self._held[slot], contents = weakref.ref(keeper), np.frombuffer(keeper.data, np.uint8)
        return HeldSlot(self, mapping, keeper, weakref.ref(contents)), contents

    def collect(self, most_lent: int = _MOST_LENT) -> None:
        """Give the workers the slots whose views are gone, and which no GPU can be reading."""
        if not self._held or self.owner != os.getpid():
            return
        lent = {}
        for slot in [slot for slot, keeper in self._held.copy().items() if keeper() is None]:
            if (registration := self._mappings[slot].registration) and registration.is_lent:
                lent[slot] = registration
            else:
                self._free(slot)
        is_due = lent and max(Counter(slot // self.shape[1] for slot in lent).values()) >= most_lent
        if is_due and cuda.wait_for_gpus():
            for slot, registration in lent.items():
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
    """A worker's end, which has no slots without a `file`. A batch takes one once it needs room."""

    def __init__(self, file: Any, worker: int) -> None:
        self._file, count = file, file.shape[1] if file else 0
        self._mappings: dict[int, _Mapping] = {}
        slots = range(worker * count, (worker + 1) * count)
        self._views: dict[int, list[weakref.ref[np.ndarray]]] = {slot: [] for slot in slots}
        self.begin()

    def begin(self) -> None:
        self._slot: Any = None
        self._size = 0
        # The batch's pieces, with their addresses and offsets. They are kept, since the addresses
        # of a mapping that is outgrown would pass to other memory, and mislead `offset_of`.
        self._pieces: list[tuple[np.ndarray, int, int]] = []
        self._spans: list[slice] = []

    def _is_free(self, slot: int) -> bool:
        return not self._file.is_away[slot] and all(view() is None for view in self._views[slot])

    def has_room(self) -> bool:
        """Return whether the batch has a slot. The lowest is taken, so that few are ever filled."""
        if self._slot is None:
            self._slot = next(filter(self._is_free, self._views), None)
            self._views.get(self._slot, []).clear()
        return self._slot is not None

    def take(self, size: int) -> np.ndarray | None:
        """Return bytes in the batch's slot, or None if there is no room."""
        start = round_up(self._size, ALIGNMENT)
        if not self.has_room() or start + size > self._file.spacing:
            return None
        try:
            mapping = self._file.map(self._mappings, self._slot, start + size)
        except OSError:  # Addresses or descriptors have run out.
            return None
        self._size, piece = start + size, mapping.view(start, size)
        mapping.populate(self._size)
        self._views[self._slot].append(weakref.ref(piece))
        self._pieces.append((piece, piece.ctypes.data, start))
        return piece

    def offset_of(self, address: int) -> int | None:
        """Return where this address lies in the batch's slot, if it does."""
        for piece, first, start in self._pieces:
            if first <= address < first + len(piece):
                return start + address - first
        return None

    def _stays_in_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        """Put a large buffer into the slot, unless it is there already or there is no room."""
        if len(data := np.frombuffer(buffer.raw(), np.uint8)) < LARGE:
            return True
        if (offset := self.offset_of(data.ctypes.data)) is None:
            if (piece := self.take(len(data))) is None:
                return True
            piece[:], offset = data, self._size - len(data)
        self._spans.append(slice(offset, offset + len(data)))
        return False

    def pack(self, batch: object, report: BatchReport) -> "_Packed":
        """Give the slot to the trainer, and return what arrives there as a `Parcel`."""
        pickler = _SlotPickler(file := io.BytesIO(), 5, True, self._stays_in_pickle)
        pickler.writer, pickler.movable = self, set()
        pickler.dump(batch)
        if not self._spans:
            return _Packed((file.getvalue(), tuple(report), None, []))
        self._file.is_away[self._slot] = 1
        place = self._file.number, self._slot, self._size
        return _Packed((file.getvalue(), tuple(report), place, self._spans))


class _SlotPickler(reduction.ForkingPickler):
    """Offers a tensor's storage as a plain buffer, where that is quicker than torch's sharing."""

    writer: SlotWriter
    movable: set[int]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if self._can_move(value):
                self.movable.add(value.untyped_storage().data_ptr())
        elif type(value) is torch.UntypedStorage and value.data_ptr() in self.movable:
            data = new_tensor((0,), torch.uint8).set_(value).numpy()
            return storage_of, (pickle.PickleBuffer(data.data),)
        elif type(value) is np.ndarray and not value.flags.writeable:
            # torch's queue gives the trainer an array that it can write to.
            return value.copy("K").__reduce_ex__(5)
        return NotImplemented

    def _can_move(self, tensor: torch.Tensor) -> bool:
        is_dense = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        if not (is_dense and torch._C._has_storage(tensor)):
            return False
        storage = tensor.untyped_storage()
        if not (size := storage.nbytes()) or storage.is_shared():
            return False
        if size < LARGE or self.writer.offset_of(storage.data_ptr()) is not None:
            return True
        # A view of a far larger tensor goes torch's way, which shares that tensor only once.
        return size <= 4 * tensor.nbytes and self.writer.has_room()


class _Packed(tuple[Any, ...]):
    """Is unpickled as a `Parcel` by torch's queue, while the worker still has its files open."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, tuple(self)


def _unpack(data: bytes, report: tuple[Any, ...], place: Any, spans: list[slice]) -> Parcel:
    held, view = _ARENAS[place[0]].receive(*place[1:]) if place else (None, b"")
    batch = pickle.loads(data, buffers=[view[span] for span in spans])
    return Parcel(batch, BatchReport(*report), held)
