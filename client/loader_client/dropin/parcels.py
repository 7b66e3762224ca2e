"""A batch on its way from the fetcher to the trainer, with the report on it.

torch's own queue carries a parcel. Large arrays and tensors go beside it in a slot, wherever they
lie in the batch: pickling finds them all.
"""

import dataclasses
import io
import math
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from loader_client.dropin.arena import ARENAS, HeldSlot, SlotWriter
from loader_client.dropin.fetch import Allocate
from loader_client.dropin.ledger import Report
from loader_client.dropin.tensors import new_tensor
from loader_client.transport.slots import Recycler

# Less than this travels inside the parcel, so that a trainer which collects labels holds no slot.
_LARGE = 1 << 16


@dataclasses.dataclass
class Parcel:
    """A batch that has arrived. `slot` holds its large values, if it came with one."""

    batch: Any
    report: Report
    slot: HeldSlot | None = None

    def pin_memory(self) -> "Parcel":
        """torch's loader calls this when it is asked to pin. It copies what is not pinned yet."""
        if self.slot is not None:
            self.slot.pin()
        return Parcel(pin_memory(self.batch), self.report, self.slot)


class Packer(Protocol):
    def begin(self) -> Allocate:
        """Start a batch, and return what gives memory for its tensors."""

    def pack(self, batch: object, report: Report) -> object:
        """Return what arrives as a `Parcel`."""


def _storage_of(buffer: Any) -> torch.UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _tensor_in(memory: np.ndarray | None, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    if memory is None:
        return new_tensor(shape, dtype)
    # A view would show the bytes as its `_base`.
    return new_tensor((0,), dtype).set_(_storage_of(memory)).resize_(shape)


class LocalPacker:
    """It serves a loader without workers, whose batches need not travel."""

    def __init__(self) -> None:
        self._recycler = Recycler()

    def begin(self) -> Allocate:
        return self._allocate

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        return _tensor_in(self._recycler.take(size) if size >= _LARGE else None, shape, dtype)

    def pack(self, batch: object, report: Report) -> Parcel:
        return Parcel(batch, report)


class _SlotPickler(ForkingPickler):
    """It leaves out of the pickle what it can put into the slot, and lists those `spans`."""

    def __init__(self, file: io.BytesIO, writer: SlotWriter | None) -> None:
        self._writer = writer
        self._movable: set[int] = set()
        self.spans: list[tuple[int, int]] = []
        super().__init__(file, 5, True, _Placer(writer, self.spans))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if self._can_move(value):
                self._movable.add(value.untyped_storage().data_ptr())
        elif type(value) is torch.UntypedStorage and value.data_ptr() in self._movable:
            data = new_tensor((0,), torch.uint8).set_(value).numpy()
            return _storage_of, (pickle.PickleBuffer(data.data),)
        elif type(value) is np.ndarray and not value.flags.writeable:
            # torch's queue gives the trainer an array that it can write to.
            return value.copy("K").__reduce_ex__(5)
        return NotImplemented

    def _can_move(self, tensor: torch.Tensor) -> bool:
        is_dense = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        if not (is_dense and torch._C._has_storage(tensor)):
            return False
        storage, writer = tensor.untyped_storage(), self._writer
        if not (size := storage.nbytes()) or storage.is_shared():
            return False
        if size < _LARGE or (writer and writer.offset_of(storage.data_ptr()) is not None):
            return True
        # A view of a far larger tensor goes torch's way, which shares that tensor only once.
        return writer is not None and size <= 4 * tensor.nbytes and writer.has_room()


@dataclasses.dataclass
class _Placer:
    """Pickle asks this of each buffer. It returns True for one that stays in the pickle."""

    writer: SlotWriter | None
    spans: list[tuple[int, int]]

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if self.writer is None or len(data) < _LARGE:
            return True
        if (offset := self.writer.offset_of(data.ctypes.data)) is None:
            if (piece := self.writer.take(len(data))) is None:
                return True
            piece[:], offset = data, self.writer.size - len(data)
        self.spans.append((offset, len(data)))
        return False


@dataclasses.dataclass
class _Packed:
    """A parcel in torch's queue."""

    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        """Open the parcel as it leaves the queue, while its worker still has its descriptors."""
        return _unpack, self.arguments


def _unpack(
    data: bytes, report: Report, arena: int, slot: int, size: int, spans: list[tuple[int, int]]
) -> Parcel:
    if not spans:
        return Parcel(pickle.loads(data), report)
    held, view = ARENAS[arena].receive(slot, size)
    buffers = [view[start : start + length] for start, length in spans]
    return Parcel(pickle.loads(data, buffers=buffers), report, held)


class SharingPacker:
    """It serves a worker. Without a writer or a free slot, tensors travel as under torch."""

    def __init__(self, writer: SlotWriter | None) -> None:
        self._writer = writer

    def begin(self) -> Allocate:
        if self._writer is not None:
            self._writer.begin()
        return self._allocate

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        memory = self._writer.take(size) if self._writer and size >= _LARGE else None
        return _tensor_in(memory, shape, dtype)

    def pack(self, batch: object, report: Report) -> _Packed:
        file, writer = io.BytesIO(), self._writer
        pickler = _SlotPickler(file, writer)
        pickler.dump(batch)
        place = writer.send() if writer is not None and pickler.spans else (0, 0, 0)
        return _Packed((file.getvalue(), report, *place, pickler.spans))
