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
from loader_client.ops._base import Effect, Op, Stage, argument
from loader_client.protocol.fields import BOXES

_BoxFormat: TypeAlias = Literal["XYXY", "XYWH", "CXCYWH"]
_SSD_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)


def _box_format(value: object) -> _BoxFormat:
    return must.one_of(str(getattr(value, "name", value)).upper(), *get_args(_BoxFormat))


class Mosaic(Op, effect=Effect(Stage.GEOMETRY, is_once=True)):
    """Let this sample and three others meet at a random point of a frame of twice `size`.

    It is the first op. The frame has the boxes of all four, and this sample's other labels.

    Args:
        size: The side, or `(height, width)`, that each image is fitted into with its shape kept.
        p: The probability of a mosaic. Otherwise the sample stands alone in the frame's middle.
        fill: The grey level or RGB where no image lies, from 0 to 255. It is also the fill of later
            ops that keep their default of 0. A mask gets 0, unless a dict gives each key its own.
    """

    size: SizeLike = argument(must.size)
    p: float = argument(must.fraction, default=1.0)
    fill: FillLike = argument(must.fill, default=114)


class RandomIoUCrop(Op, effect=Effect(Stage.GEOMETRY, needs=BOXES)):
    """Crop to a window that overlaps a box enough, as SSD does. Boxes centred outside it go.

    Args:
        min_scale: The least length of the window's sides, as a fraction of the frame's.
        max_scale: Their greatest length.
        min_aspect_ratio: The window's least width for its height.
        max_aspect_ratio: Its greatest.
        sampler_options: The least overlaps (IoU), of which one is drawn. 1 keeps the whole frame.
        trials: How many windows are tried before another overlap is drawn.
    """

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


class RandomZoomOut(Op, effect=Effect(Stage.GEOMETRY)):
    """Put the frame at a random place in a larger one.

    Args:
        fill: The grey level or RGB around it, from 0 to 255. Earlier colour ops leave it alone. A
            dict gives each key its own: `{"image": 0, "mask": 255}`.
        side_range: The `(min, max)` of the factor by which the sides grow.
        p: The probability that a sample is zoomed out.
    """

    fill: FillLike = argument(must.fill, default=0)
    side_range: PairLike = argument(must.interval, 1, 1e3, default=(1.0, 4.0))
    p: float = argument(must.fraction, default=0.5)


class ScaleJitter(Op, effect=Effect(Stage.GEOMETRY)):
    """Fit the frame into `target_size` with its shape kept, and scale it by a random factor.

    Args:
        target_size: Two sides. As in torchvision, the first bounds the width.
        scale_range: The `(min, max)` of the factor.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or a library's name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    target_size: SizeLike = argument(must.size)
    scale_range: PairLike = argument(must.interval, 1e-3, 1e3, default=(0.1, 2.0))
    interpolation: FilterLike = argument(must.interpolation, default="bilinear")
    antialias: bool = argument(must.flag, default=True)


class RandomShortestSize(Op, effect=Effect(Stage.GEOMETRY)):
    """Scale the short side to one of several lengths.

    Args:
        min_size: A length, or the lengths to draw from.
        max_size: The most that the long side may be. The short side then stays shorter.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or a library's name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    min_size: Loose[Integers, tuple[int, ...]] = argument(must.several, must.side)
    max_size: int | None = argument(must.side, default=None)
    interpolation: FilterLike = argument(must.interpolation, default="bilinear")
    antialias: bool = argument(must.flag, default=True)


class PadToBatch(Op, effect=Effect(Stage.GEOMETRY, is_once=True)):
    """Pad right and below to the batch's largest sides, rounded up to a `multiple`.

    It is the last geometric op, and colour ops leave its padding alone. `image_size` has the sizes
    before it.
    """

    multiple: int = argument(must.side, default=32)


class SanitizeBoundingBoxes(Op, effect=Effect(needs=BOXES)):
    """Drop the boxes that are too small at this point of the chain, with all that they have.

    Args:
        min_size: The least width and height, in pixels.
        min_area: The least area.
        labels_getter: As torchvision takes it. It is not needed, as a box's labels go with it.
        min_visibility: The least share of a box that must be left within the frames so far.
    """

    min_size: float = argument(must.number, 0, default=1.0)
    min_area: float = argument(must.number, 0, 1e9, default=1.0)
    labels_getter: str | Callable | None = argument(lambda _: "default", default="default")
    min_visibility: float = argument(must.fraction, default=0.0)


class InstanceMasks(Op, effect=Effect(Stage.LABELS, BOXES, is_once=True)):
    """Add `box_masks`, a mask for each box. After a rotation or a crop, a box is its mask's box.

    A mask has one cell for each `stride` pixels along a side, and takes the middle one.
    """

    stride: int = argument(must.side, default=1)


class ConvertBoundingBoxFormat(Op, effect=Effect(Stage.LABELS, BOXES)):
    """Serve the boxes in the `format` "XYXY", "XYWH" or "CXCYWH". The last such op counts."""

    format: Loose[str | Enum, _BoxFormat] = argument(_box_format)


class NormalizeBoxes(Op, effect=Effect(Stage.LABELS, BOXES, is_once=True)):
    """Serve the boxes as fractions of their image, without the padding of `PadToBatch`."""


class RandomPhotometricDistort(Op, effect=Effect(Stage.COLOUR)):
    """Change brightness, contrast, saturation, hue and the channels' order, each by chance.

    Args:
        brightness: The factor's `(min, max)`.
        contrast: As `brightness`. It comes before the saturation or after the hue, by chance.
        saturation: As `brightness`.
        hue: The shift's `(min, max)` as fractions of the colour circle, within -0.5 and 0.5.
        p: The probability of each change.
    """

    brightness: PairLike = argument(must.interval, 0, 1e3, default=(0.875, 1.125))
    contrast: PairLike = argument(must.interval, 0, 1e3, default=(0.5, 1.5))
    saturation: PairLike = argument(must.interval, 0, 1e3, default=(0.5, 1.5))
    hue: PairLike = argument(must.interval, -0.5, 0.5, default=(-0.05, 0.05))
    p: float = argument(must.fraction, default=0.5)


class RandomHSV(Op, effect=Effect(Stage.COLOUR)):
    """Multiply hue, saturation and value, each by a factor from 1 - x to 1 + x, as YOLO does.

    Args:
        h: The gain x of the hue, which counts from red.
        s: The gain of the saturation.
        v: The gain of the value.
    """

    h: float = argument(must.fraction, default=0.015)
    s: float = argument(must.fraction, default=0.7)
    v: float = argument(must.fraction, default=0.4)
