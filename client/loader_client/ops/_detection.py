"""The ops of detectors' recipes. Those that need no boxes serve any data."""

from collections.abc import Callable
from enum import Enum
from typing import Literal

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.ops._effects import Effect, Stage
from loader_client.ops._types import (
    Fill,
    FillLike,
    Interpolation,
    InterpolationLike,
    Interval,
    Numbers,
    OneOrMoreIntegers,
)
from loader_client.protocol import limits
from loader_client.protocol.fields import BOXES

_SSD_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)


@op
class Mosaic(Op):
    """Let this sample and three others meet at a random point of a frame of twice `size`.

    It is the first op. The frame has the boxes of all four, and this sample's other labels.

    Args:
        size: The side, or `(height, width)`, that each image is fitted into with its shape kept.
        p: The probability of a mosaic. Otherwise the sample stands alone in the frame's middle.
        fill: The grey level or RGB where no image lies, from 0 to 255. It is also the fill of later
            ops that keep their default of 0. A mask gets 0, unless a dict gives each key its own.
    """

    _effect = Effect(Stage.GEOMETRY, is_once=True)
    size: tuple[int, int]
    p: float
    fill: Fill

    def __init__(self, size: OneOrMoreIntegers, p: float = 1.0, fill: FillLike = 114) -> None:
        self._set("size", size, must.size)
        self._set("p", p, must.number, 0, 1)
        self._set("fill", fill, must.fill)


@op
class RandomIoUCrop(Op):
    """SSD's crop: a window that overlaps a box enough. Boxes whose centres lie outside it go.

    Args:
        min_scale: The least length of the window's sides, as a fraction of the frame's.
        max_scale: Their greatest length.
        min_aspect_ratio: The window's least width for its height.
        max_aspect_ratio: Its greatest.
        sampler_options: The least overlaps (IoU), of which one is drawn. 1 keeps the whole frame.
        trials: How many windows are tried before another overlap is drawn.
    """

    _effect = Effect(Stage.GEOMETRY, needs=BOXES)
    min_scale: float
    max_scale: float
    min_aspect_ratio: float
    max_aspect_ratio: float
    sampler_options: tuple[float, ...]
    trials: int

    def __init__(
        self,
        min_scale: float = 0.3,
        max_scale: float = 1.0,
        min_aspect_ratio: float = 0.5,
        max_aspect_ratio: float = 2.0,
        sampler_options: Numbers | None = None,
        trials: int = 40,
    ) -> None:
        self._set("min_scale", min_scale, must.number, 0, 1)
        self._set("max_scale", max_scale, must.number, self.min_scale, 1)
        self._set("min_aspect_ratio", min_aspect_ratio, must.number, 0)
        self._set("max_aspect_ratio", max_aspect_ratio, must.number, self.min_aspect_ratio)
        options = _SSD_OVERLAPS if sampler_options is None else sampler_options
        self._set("sampler_options", options, must.each, lambda value: must.number(value, 0))
        self._set("trials", trials, must.integer, 1, 1000)


@op
class RandomZoomOut(Op):
    """Put the frame at a random place in a larger one.

    Args:
        fill: The grey level or RGB around it, from 0 to 255. Earlier colour ops leave it alone. A
            dict gives each key its own: `{"image": 0, "mask": 255}`.
        side_range: The `(min, max)` of the factor by which the sides grow.
        p: The probability that a sample is zoomed out.
    """

    _effect = Effect(Stage.GEOMETRY)
    fill: Fill
    side_range: Interval
    p: float

    def __init__(
        self, fill: FillLike = 0, side_range: Numbers = (1.0, 4.0), p: float = 0.5
    ) -> None:
        self._set("fill", fill, must.fill)
        self._set("side_range", side_range, must.interval, 1, 1e3)
        self._set("p", p, must.number, 0, 1)


@op
class ScaleJitter(Op):
    """Fit the frame into `target_size` with its shape kept, and scale it by a random factor.

    Args:
        target_size: Two sides. As in torchvision, the first bounds the width.
        scale_range: The `(min, max)` of the factor.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or torchvision's or Pillow's
            name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    _effect = Effect(Stage.GEOMETRY)
    target_size: tuple[int, int]
    scale_range: Interval
    interpolation: Interpolation
    antialias: bool

    def __init__(
        self,
        target_size: OneOrMoreIntegers,
        scale_range: Numbers = (0.1, 2.0),
        interpolation: InterpolationLike = "bilinear",
        antialias: bool = True,
    ) -> None:
        self._set("target_size", target_size, must.size)
        self._set("scale_range", scale_range, must.interval, 1e-3, 1e3)
        self._set("interpolation", interpolation, must.interpolation)
        self._set("antialias", antialias, must.flag)


@op
class RandomShortestSize(Op):
    """Scale the short side to one of several lengths.

    Args:
        min_size: A length, or the lengths to draw from.
        max_size: The most that the long side may be. The short side then stays shorter.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or torchvision's or Pillow's
            name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    _effect = Effect(Stage.GEOMETRY)
    min_size: tuple[int, ...]
    max_size: int | None
    interpolation: Interpolation
    antialias: bool

    def __init__(
        self,
        min_size: OneOrMoreIntegers,
        max_size: int | None = None,
        interpolation: InterpolationLike = "bilinear",
        antialias: bool = True,
    ) -> None:
        self._set("min_size", min_size, must.each, must.side)
        self._set_optional("max_size", max_size, must.side)
        self._set("interpolation", interpolation, must.interpolation)
        self._set("antialias", antialias, must.flag)


@op
class PadToBatch(Op):
    """Pad right and below to the batch's largest sides, and give the sizes before as `image_size`.

    It is the last geometric op. Colour ops leave its padding alone.

    Args:
        multiple: The sides are rounded up to a multiple of this.
    """

    _effect = Effect(Stage.GEOMETRY, is_once=True)
    multiple: int

    def __init__(self, multiple: int = 32) -> None:
        self._set("multiple", multiple, must.integer, 1, limits.OUTPUT_SIDE)


@op
class SanitizeBoundingBoxes(Op):
    """Drop the boxes that are too small at this point of the chain, with all that they have.

    Args:
        min_size: The least width and height, in pixels.
        min_area: The least area.
        labels_getter: As torchvision takes it. It is not needed, as a box's labels go with it.
        min_visibility: The least share of a box that must be left within the frames so far.
    """

    _effect = Effect(needs=BOXES)
    min_size: float
    min_area: float
    labels_getter: Literal["default"]
    min_visibility: float

    def __init__(
        self,
        min_size: float = 1.0,
        min_area: float = 1.0,
        labels_getter: str | Callable[..., object] | None = "default",
        min_visibility: float = 0.0,
    ) -> None:
        self._set("min_size", min_size, must.number, 0)
        self._set("min_area", min_area, must.number, 0, 1e9)
        self._set("labels_getter", labels_getter, lambda _: "default")
        self._set("min_visibility", min_visibility, must.number, 0, 1)


@op
class InstanceMasks(Op):
    """Add `box_masks`, a mask for each box. After a rotation or a crop, a box is its mask's box.

    Args:
        stride: A mask has one cell for so many pixels along each side, and takes the middle one.
    """

    _effect = Effect(Stage.LABELS, BOXES, is_once=True)
    stride: int

    def __init__(self, stride: int = 1) -> None:
        self._set("stride", stride, must.integer, 1, limits.OUTPUT_SIDE)


@op
class ConvertBoundingBoxFormat(Op):
    """Serve the boxes in another format. If several of these stand in a chain, the last counts.

    Args:
        format: "XYXY", "XYWH" or "CXCYWH", or torchvision's `BoundingBoxFormat` of that name.
    """

    _effect = Effect(Stage.LABELS, BOXES)
    format: Literal["XYXY", "XYWH", "CXCYWH"]

    def __init__(self, format: str | Enum) -> None:
        name = str(getattr(format, "name", format)).upper()
        self._set("format", name, must.one_of, "XYXY", "XYWH", "CXCYWH")


@op
class NormalizeBoxes(Op):
    """Serve the boxes as fractions of their image, without the padding of `PadToBatch`."""

    _effect = Effect(Stage.LABELS, BOXES, is_once=True)


@op
class RandomPhotometricDistort(Op):
    """SSD's colours: brightness, contrast, saturation, hue and the channels' order, each by chance.

    Args:
        brightness: The factor's `(min, max)`.
        contrast: As `brightness`. It comes before the saturation or after the hue, by chance.
        saturation: As `brightness`.
        hue: The shift's `(min, max)` as fractions of the colour circle, within -0.5 and 0.5.
        p: The probability of each change.
    """

    _effect = Effect(Stage.COLOUR)
    brightness: Interval
    contrast: Interval
    saturation: Interval
    hue: Interval
    p: float

    def __init__(
        self,
        brightness: Numbers = (0.875, 1.125),
        contrast: Numbers = (0.5, 1.5),
        saturation: Numbers = (0.5, 1.5),
        hue: Numbers = (-0.05, 0.05),
        p: float = 0.5,
    ) -> None:
        self._set("brightness", brightness, must.interval, 0, 1e3)
        self._set("contrast", contrast, must.interval, 0, 1e3)
        self._set("saturation", saturation, must.interval, 0, 1e3)
        self._set("hue", hue, must.interval, -0.5, 0.5)
        self._set("p", p, must.number, 0, 1)


@op
class RandomHSV(Op):
    """YOLO's colours: multiply hue, saturation and value, each by a factor from 1 - x to 1 + x.

    Args:
        h: The gain x of the hue, which counts from red.
        s: That of the saturation.
        v: That of the value.
    """

    _effect = Effect(Stage.COLOUR)
    h: float
    s: float
    v: float

    def __init__(self, h: float = 0.015, s: float = 0.7, v: float = 0.4) -> None:
        self._set("h", h, must.number, 0, 1)
        self._set("s", s, must.number, 0, 1)
        self._set("v", v, must.number, 0, 1)
