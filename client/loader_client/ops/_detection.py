"""The ops of detectors' recipes. Those that need no boxes serve any data."""

from collections.abc import Callable
from enum import Enum
from typing import Literal, TypeAlias, get_args

from loader_client.ops import _arguments as must
from loader_client.ops._arguments import (
    FillLike,
    FilterLike,
    Integers,
    Loose,
    Numbers,
    PairLike,
    SizeLike,
)
from loader_client.ops._base import Effect, Op, Stage, argument, op
from loader_client.protocol.fields import BOXES

_BoxFormat: TypeAlias = Literal["XYXY", "XYWH", "CXCYWH"]
_SSD_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)


def _box_format(value: object) -> _BoxFormat:
    return must.one_of(str(getattr(value, "name", value)).upper(), *get_args(_BoxFormat))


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
    size: SizeLike = argument(must.size)
    p: float = argument(must.fraction, default=1.0)
    fill: FillLike = argument(must.fill, default=114)


@op
class RandomIoUCrop(Op):
    """Crop to a window that overlaps a box enough, as SSD does. Boxes centred outside it go.

    Args:
        min_scale: The least length of the window's sides, as a fraction of the frame's.
        max_scale: Their greatest length.
        min_aspect_ratio: The window's least width for its height.
        max_aspect_ratio: Its greatest.
        sampler_options: The least overlaps (IoU), of which one is drawn. 1 keeps the whole frame.
        trials: How many windows are tried before another overlap is drawn.
    """

    _effect = Effect(Stage.GEOMETRY, needs=BOXES)
    min_scale: float = argument(must.fraction, default=0.3)
    max_scale: float = 1.0
    min_aspect_ratio: float = argument(must.number, 0, default=0.5)
    max_aspect_ratio: float = 2.0
    sampler_options: Loose[Numbers | None, tuple[float, ...]] = argument(
        must.several, must.number, 0, default=None
    )
    trials: int = argument(must.integer, 1, 1000, default=40)

    def _validate(self) -> None:
        self._convert("max_scale", must.number, self.min_scale, 1)
        self._convert("max_aspect_ratio", must.number, self.min_aspect_ratio)
        self._convert("sampler_options", lambda options: options or _SSD_OVERLAPS)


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
    fill: FillLike = argument(must.fill, default=0)
    side_range: PairLike = argument(must.interval, 1, 1e3, default=(1.0, 4.0))
    p: float = argument(must.fraction, default=0.5)


@op
class ScaleJitter(Op):
    """Fit the frame into `target_size` with its shape kept, and scale it by a random factor.

    Args:
        target_size: Two sides. As in torchvision, the first bounds the width.
        scale_range: The `(min, max)` of the factor.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or a library's name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    _effect = Effect(Stage.GEOMETRY)
    target_size: SizeLike = argument(must.size)
    scale_range: PairLike = argument(must.interval, 1e-3, 1e3, default=(0.1, 2.0))
    interpolation: FilterLike = argument(must.interpolation, default="bilinear")
    antialias: bool = argument(must.flag, default=True)


@op
class RandomShortestSize(Op):
    """Scale the short side to one of several lengths.

    Args:
        min_size: A length, or the lengths to draw from.
        max_size: The most that the long side may be. The short side then stays shorter.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or a library's name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    _effect = Effect(Stage.GEOMETRY)
    min_size: Loose[Integers, tuple[int, ...]] = argument(must.several, must.side)
    max_size: int | None = argument(must.side, default=None)
    interpolation: FilterLike = argument(must.interpolation, default="bilinear")
    antialias: bool = argument(must.flag, default=True)


@op
class PadToBatch(Op):
    """Pad right and below to the batch's largest sides, and give the sizes before as `image_size`.

    It is the last geometric op. Colour ops leave its padding alone.

    Args:
        multiple: The sides are rounded up to a multiple of this.
    """

    _effect = Effect(Stage.GEOMETRY, is_once=True)
    multiple: int = argument(must.side, default=32)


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
    min_size: float = argument(must.number, 0, default=1.0)
    min_area: float = argument(must.number, 0, 1e9, default=1.0)
    labels_getter: str | Callable | None = argument(lambda _: "default", default="default")
    min_visibility: float = argument(must.fraction, default=0.0)


@op
class InstanceMasks(Op):
    """Add `box_masks`, a mask for each box. After a rotation or a crop, a box is its mask's box.

    Args:
        stride: A mask has one cell for so many pixels along each side, and takes the middle one.
    """

    _effect = Effect(Stage.LABELS, BOXES, is_once=True)
    stride: int = argument(must.side, default=1)


@op
class ConvertBoundingBoxFormat(Op):
    """Serve the boxes in another format. If several of these stand in a chain, the last counts.

    Args:
        format: "XYXY", "XYWH" or "CXCYWH", or torchvision's `BoundingBoxFormat` of that name.
    """

    _effect = Effect(Stage.LABELS, BOXES)
    format: Loose[str | Enum, _BoxFormat] = argument(_box_format)


@op
class NormalizeBoxes(Op):
    """Serve the boxes as fractions of their image, without the padding of `PadToBatch`."""

    _effect = Effect(Stage.LABELS, BOXES, is_once=True)


@op
class RandomPhotometricDistort(Op):
    """Change brightness, contrast, saturation, hue and the channels' order, each by chance.

    Args:
        brightness: The factor's `(min, max)`.
        contrast: As `brightness`. It comes before the saturation or after the hue, by chance.
        saturation: As `brightness`.
        hue: The shift's `(min, max)` as fractions of the colour circle, within -0.5 and 0.5.
        p: The probability of each change.
    """

    _effect = Effect(Stage.COLOUR)
    brightness: PairLike = argument(must.interval, 0, 1e3, default=(0.875, 1.125))
    contrast: PairLike = argument(must.interval, 0, 1e3, default=(0.5, 1.5))
    saturation: PairLike = argument(must.interval, 0, 1e3, default=(0.5, 1.5))
    hue: PairLike = argument(must.interval, -0.5, 0.5, default=(-0.05, 0.05))
    p: float = argument(must.fraction, default=0.5)


@op
class RandomHSV(Op):
    """Multiply hue, saturation and value, each by a factor from 1 - x to 1 + x, as YOLO does.

    Args:
        h: The gain x of the hue, which counts from red.
        s: The gain of the saturation.
        v: The gain of the value.
    """

    _effect = Effect(Stage.COLOUR)
    h: float = argument(must.fraction, default=0.015)
    s: float = argument(must.fraction, default=0.7)
    v: float = argument(must.fraction, default=0.4)
