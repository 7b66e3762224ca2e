"""Where a batch's arrays lie in its slot or frame."""

import math

import msgspec
import numpy as np

from loader_client.protocol.fields import DTYPES

ALIGNMENT = 64


class Array(msgspec.Struct, frozen=True, array_like=True):
    """One array of a batch. `view` is -1 unless the key is a list with an entry for each view."""

    key: str
    view: int
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def within(self, buffer: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, DTYPES[self.dtype], buffer, self.offset)
