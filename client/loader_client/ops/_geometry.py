"""Ops that move pixels. The server folds them into one matrix for each sample."""

from collections.abc import Sequence
from typing import Literal

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.ops._effects import Effect, Stage
from loader_client.ops._types import (
    Array,
    Fill,
    FillLike,
    Interpolation,
    InterpolationLike,
    Interval,
    Numbers,
    OneOrMoreIntegers,
    OneOrMoreNumbers,
    PaddingMode,
)
from loader_client.protocol.errors import LoaderError


@op
class Resize(Op):
    """Scale the short side to `size`, or both sides to `(height, width)`.

    Args:
        size: The short side, or `(height, width)`. None scales the long side to `max_size`.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or torchvision's or Pillow's
            name for one.
        max_size: The most that the long side may be. The short side then falls below `size`.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    _effect = Effect(Stage.GEOMETRY)
    size: int | tuple[int, int] | None
    interpolation: Interpolation
    max_size: int | None
    antialias: bool

    def __init__(
        self,
        size: OneOrMoreIntegers | None,
        interpolation: InterpolationLike = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        self._set_optional("size", size, must.side_or_size)
        self._set_optional("max_size", max_size, must.side)
        self._set("interpolation", interpolation, must.interpolation)
        self._set("antialias", antialias, must.flag)
        if self.size is None and self.max_size is None:
            raise LoaderError("Resize needs size or max_size.")
        if self.max_size and self.size:
            if not isinstance(self.size, int):
                raise LoaderError("Resize: with max_size, size must be one number.")
            if self.max_size <= self.size:
                raise LoaderError("Resize: max_size must be larger than size.")


@op
class RandomResize(Op):
    """Scale the short side to a length from `min_size` up to, but not including, `max_size`.

    Args:
        min_size: The least length of the short side.
        max_size: One more than its greatest length.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or torchvision's or Pillow's
            name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    _effect = Effect(Stage.GEOMETRY)
    min_size: int
    max_size: int
    interpolation: Interpolation
    antialias: bool

    def __init__(
        self,
        min_size: int,
        max_size: int,
        interpolation: InterpolationLike = "bilinear",
        antialias: bool = True,
    ) -> None:
        self._set("min_size", min_size, must.side)
        self._set("max_size", max_size, must.side)
        self._set("interpolation", interpolation, must.interpolation)
        self._set("antialias", antialias, must.flag)
        if self.min_size >= self.max_size:
            raise LoaderError("RandomResize: min_size must be smaller than max_size.")


@op
class CenterCrop(Op):
    """Keep the middle. A smaller image is padded.

    Args:
        size: The output's side, or `(height, width)`.
    """

    _effect = Effect(Stage.GEOMETRY)
    size: tuple[int, int]

    def __init__(self, size: OneOrMoreIntegers) -> None:
        self._set("size", size, must.size)


@op
class RandomCrop(Op):
    """Keep a window at a random position, after any padding.

    Args:
        size: The output's side, or `(height, width)`.
        padding: One width, `(horizontal, vertical)` or `(left, top, right, bottom)`, in pixels.
        pad_if_needed: Whether an image that is smaller than `size` is padded, or is an error.
        fill: The grey level or RGB of the padding, from 0 to 255. A dict gives each key its own:
            `{"image": 0, "mask": 255}`.
        padding_mode: "constant" uses `fill`, and "edge" repeats the outermost pixels. "reflect"
            mirrors the image without those, and "symmetric" with them.
    """

    _effect = Effect(Stage.GEOMETRY)
    size: tuple[int, int]
    padding: tuple[int, int, int, int] | None
    pad_if_needed: bool
    fill: Fill
    padding_mode: PaddingMode

    def __init__(
        self,
        size: OneOrMoreIntegers,
        padding: OneOrMoreIntegers | None = None,
        pad_if_needed: bool = False,
        fill: FillLike = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        self._set("size", size, must.size)
        self._set_optional("padding", padding, must.padding)
        self._set("pad_if_needed", pad_if_needed, must.flag)
        self._set("fill", fill, must.fill)
        self._set("padding_mode", padding_mode, must.padding_mode)


@op
class RandomResizedCrop(Op):
    """Scale a window of random area and shape to `size`.

    Args:
        size: The output's side, or `(height, width)`.
        scale: The `(min, max)` of the window's area, as a fraction of the image's.
        ratio: The `(min, max)` of the window's width over its height.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or torchvision's or Pillow's
            name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    _effect = Effect(Stage.GEOMETRY)
    size: tuple[int, int]
    scale: Interval
    ratio: Interval
    interpolation: Interpolation
    antialias: bool

    def __init__(
        self,
        size: OneOrMoreIntegers,
        scale: Numbers = (0.08, 1.0),
        ratio: Numbers = (3 / 4, 4 / 3),
        interpolation: InterpolationLike = "bilinear",
        antialias: bool = True,
    ) -> None:
        self._set("size", size, must.size)
        self._set("scale", scale, must.interval, 0, 100)
        self._set("ratio", ratio, must.interval, 1e-3, 1e3)
        self._set("interpolation", interpolation, must.interpolation)
        self._set("antialias", antialias, must.flag)


@op
class Pad(Op):
    """Add a border. A negative width crops.

    Args:
        padding: One width, `(horizontal, vertical)` or `(left, top, right, bottom)`, in pixels.
        fill: The grey level or RGB of the border, from 0 to 255. A dict gives each key its own:
            `{"image": 0, "mask": 255}`.
        padding_mode: "constant" uses `fill`, and "edge" repeats the outermost pixels. "reflect"
            mirrors the image without those, and "symmetric" with them.
    """

    _effect = Effect(Stage.GEOMETRY)
    padding: tuple[int, int, int, int]
    fill: Fill
    padding_mode: PaddingMode

    def __init__(
        self, padding: OneOrMoreIntegers, fill: FillLike = 0, padding_mode: PaddingMode = "constant"
    ) -> None:
        self._set("padding", padding, must.padding)
        self._set("fill", fill, must.fill)
        self._set("padding_mode", padding_mode, must.padding_mode)


@op
class Letterbox(Op):
    """Scale the whole frame to fit `size` with its shape kept, centre it, and fill the rest.

    Args:
        size: The output's side, or `(height, width)`.
        fill: The grey level or RGB of the bars, from 0 to 255. A dict gives each key its own:
            `{"image": 0, "mask": 255}`.
    """

    _effect = Effect(Stage.GEOMETRY)
    size: tuple[int, int]
    fill: Fill

    def __init__(self, size: OneOrMoreIntegers, fill: FillLike = 0) -> None:
        self._set("size", size, must.size)
        self._set("fill", fill, must.fill)


@op
class RandomAffine(Op):
    """Rotate, shift, scale and shear within the frame.

    Args:
        degrees: The angle's `(min, max)`, or one number `d` for `(-d, d)`.
        translate: The largest shift in `(x, y)`, as fractions of the width and the height.
        scale: The `(min, max)` of the zoom factor.
        shear: Degrees along x, in the forms of `degrees`, or `(x min, x max, y min, y max)`.
        interpolation: "bilinear", "bicubic" or "nearest". None follows the other ops, or else is
            bilinear.
        fill: The grey level or RGB of what lies outside the image, from 0 to 255. A dict gives each
            key its own: `{"image": 0, "mask": 255}`.
        center: The `(x, y)` to rotate around, in pixels. None is the middle.
    """

    _effect = Effect(Stage.GEOMETRY, can_rotate=True)
    degrees: Interval
    translate: tuple[float, float] | None
    scale: Interval | None
    shear: tuple[float, float, float, float] | None
    interpolation: Interpolation | None
    fill: Fill
    center: tuple[float, float] | None

    def __init__(
        self,
        degrees: OneOrMoreNumbers,
        translate: Numbers | None = None,
        scale: Numbers | None = None,
        shear: OneOrMoreNumbers | None = None,
        interpolation: InterpolationLike | None = None,
        fill: FillLike = 0,
        center: Numbers | None = None,
    ) -> None:
        self._set("degrees", degrees, must.around, 0, -3600, 3600)
        self._set_optional("interpolation", interpolation, must.interpolation)
        self._set("fill", fill, must.fill)
        self._set_optional("center", center, must.floats, -1e6, 1e6, 2)
        self._set_optional("translate", translate, must.floats, 0, 1, 2)
        self._set_optional("scale", scale, must.interval, 1e-2, 1e2)
        self._set_optional("shear", shear, must.shear)


@op
class RandomRotation(Op):
    """Rotate anticlockwise by a random angle.

    Args:
        degrees: The angle's `(min, max)`, or one number `d` for `(-d, d)`.
        interpolation: "bilinear", "bicubic" or "nearest". None follows the other ops, or else is
            bilinear.
        expand: Whether the frame grows to hold the whole rotated image.
        center: The `(x, y)` to rotate around, in pixels. None is the middle.
        fill: The grey level or RGB of what lies outside the image, from 0 to 255. A dict gives each
            key its own: `{"image": 0, "mask": 255}`.
    """

    _effect = Effect(Stage.GEOMETRY, can_rotate=True)
    degrees: Interval
    interpolation: Interpolation | None
    expand: bool
    center: tuple[float, float] | None
    fill: Fill

    def __init__(
        self,
        degrees: OneOrMoreNumbers,
        interpolation: InterpolationLike | None = None,
        expand: bool = False,
        center: Numbers | None = None,
        fill: FillLike = 0,
    ) -> None:
        self._set("degrees", degrees, must.around, 0, -3600, 3600)
        self._set_optional("interpolation", interpolation, must.interpolation)
        self._set("fill", fill, must.fill)
        self._set_optional("center", center, must.floats, -1e6, 1e6, 2)
        self._set("expand", expand, must.flag)


@op
class RandomHorizontalFlip(Op):
    """Mirror left to right, and swap the left and right landmarks.

    Args:
        p: The probability that a sample is mirrored.
    """

    _effect = Effect(Stage.GEOMETRY, is_mirror=True)
    p: float

    def __init__(self, p: float = 0.5) -> None:
        self._set("p", p, must.number, 0, 1)


@op
class RandomVerticalFlip(Op):
    """Mirror top to bottom. Like any mirror, it swaps the left and right landmarks.

    Args:
        p: The probability that a sample is mirrored.
    """

    _effect = Effect(Stage.GEOMETRY, is_mirror=True)
    p: float

    def __init__(self, p: float = 0.5) -> None:
        self._set("p", p, must.number, 0, 1)


@op
class CropToLandmarks(Op):
    """Scale a window around the labelled points to `size`. It has the output's shape.

    Args:
        size: The output's side, or `(height, width)`.
        scale: The window's side over that of the smallest window that holds the points.
    """

    _effect = Effect(Stage.GEOMETRY, "landmarks")
    size: tuple[int, int]
    scale: float

    def __init__(self, size: OneOrMoreIntegers, scale: float = 1.25) -> None:
        self._set("size", size, must.size)
        self._set("scale", scale, must.number, 1e-2, 1e2)


@op
class CropToBox(Op):
    """Scale a window around the sample's box to `size`. It has the output's shape.

    Args:
        size: The output's side, or `(height, width)`.
        scale: The window's side over that of the smallest window that holds the box.
    """

    _effect = Effect(Stage.GEOMETRY, "box")
    size: tuple[int, int]
    scale: float

    def __init__(self, size: OneOrMoreIntegers, scale: float = 1.25) -> None:
        self._set("size", size, must.size)
        self._set("scale", scale, must.number, 1e-2, 1e2)


@op
class AlignToLandmarks(Op):
    """Rotate, scale and shift so that the labelled points come closest to a template's.

    Args:
        template: An `(x, y)` in the output's pixels for each landmark. "arcface" names the usual
            five, scaled from 112 pixels to the output's height, and centred across.
        size: The output's side, or `(height, width)`.
    """

    _effect = Effect(Stage.GEOMETRY, "landmarks", can_rotate=True)
    template: tuple[tuple[float, float], ...] | Literal["arcface"]
    size: tuple[int, int]

    def __init__(
        self, template: Sequence[Numbers] | Array | Literal["arcface"], size: OneOrMoreIntegers
    ) -> None:
        if isinstance(template, str):
            self._set("template", template, must.one_of, "arcface")
        else:
            self._set("template", template, must.points)
        self._set("size", size, must.size)
