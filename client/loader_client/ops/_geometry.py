"""Ops that move pixels. The server folds them into one matrix for each sample."""

from typing import Any

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.protocol.errors import LoaderError


def _check_sampling(resize: Op) -> None:
    resize._set("interpolation", must.interpolation)
    resize._set("antialias", must.flag)


def _check_turn(turn: Op) -> None:
    turn._set("degrees", must.around, 0, -3600, 3600)
    turn._set("interpolation", must.optional, must.interpolation)
    turn._set("fill", must.fill)
    turn._set("center", must.optional, must.floats, -1e6, 1e6, 2)


@op
class Resize(Op):
    """Scale the short side to `size`, or both sides to `(height, width)`."""

    size: Any
    interpolation: Any = "bilinear"
    max_size: int | None = None
    antialias: bool = True

    def _check(self) -> None:
        self._set("size", must.optional, must.side_or_size)
        self._set("max_size", must.optional, must.side)
        _check_sampling(self)
        if self.size is None and self.max_size is None:
            raise LoaderError("Resize needs size or max_size.")
        if self.max_size and self.size:
            if not isinstance(self.size, int):
                raise LoaderError("Resize: with max_size, size must be one number.")
            if self.max_size <= self.size:
                raise LoaderError("Resize: max_size must be larger than size.")


@op
class RandomResize(Op):
    """Scale the short side to a length from `min_size` up to, but not including, `max_size`."""

    min_size: int
    max_size: int
    interpolation: Any = "bilinear"
    antialias: bool = True

    def _check(self) -> None:
        self._set("min_size", must.side)
        self._set("max_size", must.side)
        _check_sampling(self)
        if self.min_size >= self.max_size:
            raise LoaderError("RandomResize: min_size must be smaller than max_size.")


@op
class CenterCrop(Op):
    """Keep the middle. A smaller image is padded."""

    size: Any

    def _check(self) -> None:
        self._set("size", must.size)


@op
class RandomCrop(Op):
    """Keep a window at a random place, after any padding."""

    size: Any
    padding: Any = None
    pad_if_needed: bool = False
    fill: Any = 0
    padding_mode: str = "constant"

    def _check(self) -> None:
        self._set("size", must.size)
        self._set("padding", must.optional, must.padding)
        self._set("pad_if_needed", must.flag)
        self._set("fill", must.fill)
        self._set("padding_mode", must.padding_mode)


@op
class RandomResizedCrop(Op):
    """Scale a window of random area and shape to `size`."""

    size: Any
    scale: Any = (0.08, 1.0)
    ratio: Any = (3 / 4, 4 / 3)
    interpolation: Any = "bilinear"
    antialias: bool = True

    def _check(self) -> None:
        self._set("size", must.size)
        self._set("scale", must.interval, 0, 100)
        self._set("ratio", must.interval, 1e-3, 1e3)
        _check_sampling(self)


@op
class Pad(Op):
    """Add a border: one width, (horizontal, vertical) or (left, top, right, bottom)."""

    padding: Any
    fill: Any = 0
    padding_mode: str = "constant"

    def _check(self) -> None:
        self._set("padding", must.padding)
        self._set("fill", must.fill)
        self._set("padding_mode", must.padding_mode)


@op
class Letterbox(Op):
    """Scale the whole frame to fit `size` with its shape kept, centre it, and fill the rest."""

    size: Any
    fill: Any = 0

    def _check(self) -> None:
        self._set("size", must.size)
        self._set("fill", must.fill)


@op
class RandomAffine(Op):
    """Rotate, shift, scale and shear within the frame."""

    degrees: Any
    translate: Any = None
    scale: Any = None
    shear: Any = None
    interpolation: Any = None
    fill: Any = 0
    center: Any = None

    def _check(self) -> None:
        _check_turn(self)
        self._set("translate", must.optional, must.floats, 0, 1, 2)
        self._set("scale", must.optional, must.interval, 1e-2, 1e2)
        self._set("shear", must.optional, must.shear)


@op
class RandomRotation(Op):
    """Rotate anticlockwise. With `expand`, the frame grows to hold all of it."""

    degrees: Any
    interpolation: Any = None
    expand: bool = False
    center: Any = None
    fill: Any = 0

    def _check(self) -> None:
        _check_turn(self)
        self._set("expand", must.flag)


@op
class RandomHorizontalFlip(Op):
    """Mirror left to right, and swap the left and right landmarks."""

    p: float = 0.5

    def _check(self) -> None:
        self._set("p", must.number, 0, 1)


@op
class RandomVerticalFlip(Op):
    """Mirror top to bottom. Like any mirror, it swaps the left and right landmarks."""

    p: float = 0.5

    def _check(self) -> None:
        self._set("p", must.number, 0, 1)


@op
class CropToLandmarks(Op):
    """A window of the output's shape, `scale` times the smallest that holds the labelled points."""

    size: Any
    scale: float = 1.25

    def _check(self) -> None:
        self._set("size", must.size)
        self._set("scale", must.number, 1e-2, 1e2)


@op
class CropToBox(Op):
    """A window of the output's shape, `scale` times the smallest that holds the sample's box."""

    size: Any
    scale: float = 1.25

    def _check(self) -> None:
        self._set("size", must.size)
        self._set("scale", must.number, 1e-2, 1e2)
