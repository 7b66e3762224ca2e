"""Where a batch's arrays lie in its slot or frame."""

import math

import msgspec
import numpy as np

from loader_client.protocol.fields import BITS, DTYPES

ALIGNMENT = 64


class Array(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """One array of a batch. `view` is -1 unless the key is a list with an entry for each view.

    An array of `BITS` has the shape of its flags, and lies there as bytes. If `widened` is set,
    the client converts the array to that type.
    """

    key: str
    view: int
    dtype: str
    shape: tuple[int, ...]
    offset: int
    widened: str = ""

    def sent_as(self, dtype: str) -> "Array":
        """Return this array as it travels in a smaller type that holds its values."""
        widened = "" if dtype == self.dtype else self.dtype
        return msgspec.structs.replace(self, dtype=dtype, widened=widened)

    @property
    def stored(self) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and the type of its bytes in the slot."""
        if self.dtype == BITS:
            return (*self.shape[:-1], -(-self.shape[-1] // 8)), DTYPES["uint8"]
        return self.shape, DTYPES[self.dtype]

    @property
    def end(self) -> int:
        shape, dtype = self.stored
        return self.offset + math.prod(shape) * dtype.itemsize

    def within(self, buffer: np.ndarray) -> np.ndarray:
        return np.ndarray(*self.stored, buffer, self.offset)

    def values(self, buffer: np.ndarray) -> np.ndarray:
        """Return the array that lies in the buffer, with any bits unpacked to a byte each."""
        stored = self.within(buffer)
        return unpacked(stored, self.shape[-1]) if self.dtype == BITS else stored


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def unpacked(bits: np.ndarray, width: int) -> np.ndarray:
    return np.unpackbits(bits, axis=-1, count=width).view(bool)
