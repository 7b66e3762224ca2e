"""The types that codecs take, give and raise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loader_server.kernels.records import SLACK


class BadImage(Exception):
    """A file is unusable. The message follows its name, and faults are counted by `cause`."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Placement(NamedTuple):
    """A point x of the original image, counted on pixel edges, lies at `x * scale_x + shift_x`."""

    scale_x: float = 1.0
    scale_y: float = 1.0
    shift_x: float = 0.0
    shift_y: float = 0.0


class Rendition(NamedTuple):
    """Encoded pixels. `orientation` is the EXIF tag that a kept JPEG file still needs."""

    data: bytes | np.ndarray
    codec: int
    width: int
    height: int
    placement: Placement
    orientation: int = 1


class Blob(NamedTuple):
    """A rendition in a store. `kernels.records.BLOB` has the same fields, for arrays."""

    offset: int
    size: int
    checksum: int
    codec: int
    orientation: int
    width: int
    height: int
    scale_x: float
    scale_y: float
    shift_x: float
    shift_y: float

    @property
    def placement(self) -> Placement:
        return Placement(*self[-4:])


class SourceWindow(NamedTuple):
    """The part of the original image that is read, and its pixels to one pixel of the output.

    The filter reaches `support` times as far past it as a bilinear one would. With
    `may_approximate`, a JPEG file may be decoded at a smaller scale.
    """

    left: float
    top: float
    right: float
    bottom: float
    step_x: float
    step_y: float
    support: float
    may_approximate: bool = False


class Decoded(NamedTuple):
    """Pixels that cover at least a window. An image's are RGB rows, with `SLACK` after them.

    Bands are C x H x W, and `top` is their value that is served as 1.
    """

    pixels: np.ndarray
    placement: Placement = Placement()
    top: float = 255.0


class Buffer:
    """Scratch memory that only grows, with `SLACK` after it."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def get(self, size: int) -> np.ndarray:
        if len(self._bytes) < size + SLACK:
            self._bytes = np.empty(size + size // 4 + SLACK, np.uint8)
        return self._bytes[:size]

    def holding(self, values: np.ndarray) -> np.ndarray:
        """Return these bytes as they lie in this buffer. They are copied unless they are there."""
        room = self.get(values.size).reshape(values.shape)
        if not np.may_share_memory(room, values):
            room[:] = values
        return room


@dataclass(frozen=True)
class Codec:
    """One way to keep pixels.

    Attributes:
        number: What a store calls it. Released numbers never change.
        decode: It returns a window of a blob. It is None where the kernels read the blob in place.
        encode: It takes pixels and a quality, and returns a blob. By default it changes nothing.
        unit: For such a codec, the bytes in a unit of blocks, or 0 for RGB rows.
    """

    number: int
    decode: Callable[[np.ndarray, Blob, SourceWindow, Buffer], Decoded] | None
    encode: Callable[[np.ndarray, int], bytes | np.ndarray] = lambda pixels, quality: pixels
    is_lossy: bool = False
    unit: int = 0
