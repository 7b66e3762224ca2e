"""Turn a received batch's bytes into tensors in host memory, and its grey levels into floats."""

import math

import numpy as np
import torch

from loader_client.delivery import forks
from loader_client.protocol.arrays import Array, unpacked
from loader_client.protocol.changes import NUMPY
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BITS, DTYPES, IMAGE, Field
from loader_client.transport.received import ReceivedBatch
from loader_client.transport.slots import Recycler

# Floats are made in pieces that stay in the CPU's second-level cache between two passes.
_PIECE = 1 << 16


def as_tensor(array: Array, values: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if array.dtype == "bfloat16" else tensor


def needs_floats(array: Array, field: Field, dtype: torch.dtype) -> bool:
    is_drawn = field.kind == IMAGE and not field.is_final
    return is_drawn and array.dtype == "uint8" and dtype != torch.uint8


def channel_terms(array: Array, received: ReceivedBatch, channels_last: bool) -> np.ndarray:
    """Return each channel's factor and offset, shaped for one image."""
    channels = array.shape[3 if channels_last else 1]
    if channels not in (1, 3):
        raise LoaderError(f"The server broke the protocol: an image has {channels} channels.")
    of_view = received.level_terms[max(array.view, 0)]
    terms = np.array(of_view, np.float32).reshape(2, 3)[:, :channels]
    return terms.reshape((2, 1, 1, -1) if channels_last else (2, -1, 1, 1))


class Host:
    """Hands out views of the slot while slots are plentiful, and copies once they run low."""

    def __init__(self, device: torch.device, dtype: torch.dtype, channels_last: bool) -> None:
        self._device, self._dtype, self._channels_last = device, dtype, channels_last
        self._on_cpu = device.type == "cpu"
        self._recycler = Recycler()
        self.copies = 0

    def bind(self) -> None:
        """Do nothing: only a GPU is chosen anew for each pass."""

    def start(self, received: ReceivedBatch) -> None:
        """Do nothing: only a copy to a GPU gains by starting early."""

    def finish(self, received: ReceivedBatch, started: object) -> list[torch.Tensor]:
        slots = received.slots
        may_view = slots is not None and slots.keep(received.slot, received.spare_slots)
        if may_view:
            forks.protect(received.data)
        self.copies += slots is not None and not may_view
        tensors = []
        for number, (array, field) in enumerate(received.layout):
            values = array.within(received.data)
            if needs_floats(array, field, self._dtype):
                floats = self._floats(values, channel_terms(array, received, self._channels_last))
                planar = floats.transpose(0, 3, 1, 2) if self._channels_last else floats
                for change in received.changes.get(number, ()):
                    change.apply(planar, NUMPY)
                tensor = torch.from_numpy(floats).to(self._dtype)
            elif array.widened:
                tensor = torch.from_numpy(self._copy(values, DTYPES[array.widened]))
            elif array.dtype == BITS:
                tensor = torch.from_numpy(self._unpacked(values, array.shape))
            elif not field.is_large:
                # A trainer that collects labels must keep no slot.
                tensor = as_tensor(array, values.copy())
            else:
                tensor = as_tensor(array, values if may_view else self._copy(values, values.dtype))
            tensors.append(tensor if self._on_cpu else tensor.to(self._device))
        return tensors

    def flags(self, values: np.ndarray) -> torch.Tensor:
        flags = torch.from_numpy(values.copy())
        return flags if self._on_cpu else flags.to(self._device)

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self._recycler.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def _copy(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        copy = self._empty(values.shape, dtype)
        copy[:] = values
        return copy

    def _unpacked(self, bits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return masks with a byte for each bit. Their count varies, so buffers double."""
        size = math.prod(shape)
        flags = self._recycler.take(1 << size.bit_length())[:size].view(bool).reshape(shape)
        is_empty = bits.max(axis=(-2, -1), initial=0) == 0
        flags[is_empty] = False
        for mask in zip(*np.nonzero(~is_empty), strict=True):
            flags[mask] = unpacked(bits[mask], shape[-1])
        return flags

    def _floats(self, levels: np.ndarray, terms: np.ndarray) -> np.ndarray:
        floats = out = self._empty(levels.shape, DTYPES["float32"])
        factor, offset = terms
        if self._channels_last:  # numpy is slow along an axis of three.
            factor, offset = (np.tile(term.ravel(), levels.shape[2]) for term in terms)
            levels, out = (array.reshape(*levels.shape[:2], -1) for array in (levels, out))
        step = max(_PIECE // max(levels[0].size, 1), 1)
        for start in range(0, len(levels), step):
            piece = out[start : start + step]
            piece[:] = levels[start : start + step]
            piece *= factor
            piece += offset
        return floats

    def close(self) -> None:
        self._recycler = Recycler()
