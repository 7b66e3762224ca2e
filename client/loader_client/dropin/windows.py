"""What is recorded of an image: where its pixels lie, and which of them are wanted."""

from typing import Any, NamedTuple

import numpy as np

from loader_server.kernels.records import SLACK
from loader_server.kernels.units import UNIT_WIDTH

Box = tuple[int, int, int, int]


class Pixels(NamedTuple):
    """An RGB image's pixels, which never change.

    Attributes:
        address: Where they lie, or 0 while it is open which copy of them will serve.
        unit: The bytes in a unit of the block code, or 0 for plain rows.
        owner: An entry of the image cache, or an array of this process's own.
    """

    address: int
    width: int
    height: int
    unit: int
    owner: Any

    @classmethod
    def empty(cls, width: int, height: int) -> "Pixels":
        memory = np.empty(3 * width * height + SLACK, np.uint8)
        return cls(memory.ctypes.data, width, height, 0, memory)

    @classmethod
    def copy_of(cls, rows: np.ndarray) -> "Pixels":
        pixels = cls.empty(rows.shape[1], rows.shape[0])
        pixels.rows()[:] = rows
        return pixels

    @property
    def is_private(self) -> bool:
        return isinstance(self.owner, np.ndarray)

    @property
    def stride(self) -> int:
        """The bytes in a row of pixels, or in a row of units."""
        return -(-self.width // UNIT_WIDTH) * self.unit or 3 * self.width

    def rows(self) -> np.ndarray:
        """Return plain rows as an array of [H, W, 3]."""
        memory = self.owner if self.is_private else self.owner.pixels()
        return memory[: 3 * self.width * self.height].reshape(self.height, self.width, 3)


class Window(NamedTuple):
    """A crop, at most one resize, a further crop and mirrors, in this order.

    Attributes:
        box: The left, top, width and height of the pixels that are resized. In a shrunk copy they
            are fractions.
        filter: The name of the resize's filter, or "" if there is no resize.
        scaled: The size that `box` is resized to.
        part: The left, top, width and height of what is kept of that.
    """

    pixels: Pixels
    box: tuple[Any, ...]
    filter: str
    scaled: tuple[int, int]
    part: Box
    flips_x: bool
    flips_y: bool

    @classmethod
    def whole(cls, pixels: Pixels, filter: str = "") -> "Window":
        box = 0, 0, pixels.width, pixels.height
        return cls(pixels, box, filter, box[2:], box, False, False)

    @property
    def size(self) -> tuple[int, int]:
        return self.part[2:]

    @property
    def is_exact(self) -> bool:
        """Whether the window shows plain rows as they are."""
        return not (self.filter or self.pixels.unit)

    def cropped(self, left: int, top: int, right: int, bottom: int) -> "Window":
        """The box must lie within the window."""
        x, y, width, height = self.part
        x += width - right if self.flips_x else left
        y += height - bottom if self.flips_y else top
        return Window(*self[:4], (x, y, right - left, bottom - top), *self[5:])

    def resized(self, size: tuple[int, int], filter: str) -> "Window":
        """The window must have no resize yet. Filters are symmetric, so mirrors may stay last."""
        return Window(self.pixels, self.part, filter, size, (0, 0, *size), *self[5:])

    def mirrored(self, across: bool, down: bool) -> "Window":
        return Window(*self[:5], self.flips_x != across, self.flips_y != down)

    def view(self) -> np.ndarray:
        """Return an exact window's levels as an array of [H, W, 3], without a copy."""
        x, y, width, height = self.part
        rows = self.pixels.rows()[y : y + height, x : x + width]
        return rows[:: -1 if self.flips_y else 1, :: -1 if self.flips_x else 1]
