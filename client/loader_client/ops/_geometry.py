"""Ops that move pixels. The server folds them into one matrix for each sample."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from loader_client.ops import _arguments as must
from loader_client.ops._arguments import (
    FillLike,
    FilterLike,
    FilterOrNone,
    FloatsOrNone,
    Integers,
    Loose,
    Numbers,
    PaddingMode,
    PairLike,
    PairOrNone,
    SizeLike,
)
from loader_client.ops._base import Effect, Op, Stage, argument
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOXES

_Sides: TypeAlias = tuple[int, int, int, int]
_Template: TypeAlias = Loose[
    Sequence[Numbers] | Numbers | Literal["arcface"], tuple[tuple[float, ...], ...] | str
]
_SSD_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)


class Resize(Op, effect=Effect(Stage.GEOMETRY)):
    """Scale the short side to `size`, or both sides to `(height, width)`.

    Args:
        size: The short side, or `(height, width)`. None scales the long side to `max_size`.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or a library's name for one.
        max_size: The most that the long side may be. The short side then falls below `size`.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    size: Loose[Integers | None, int | tuple[int, int] | None] = argument(must.side_or_size)
    interpolation: FilterLike = argument(must.interpolation, default="bilinear")
    max_size: int | None = argument(must.side, default=None)
    antialias: bool = argument(must.flag, default=True)

    def _validate(self) -> None:
        if self.size is None and self.max_size is None:
            raise LoaderError("Resize needs size or max_size.")
        if self.max_size and (size := self.size):
            if not isinstance(size, int):
                raise LoaderError("Resize: with max_size, size must be one number.")
            if self.max_size <= size:
                raise LoaderError("Resize: max_size must be larger than size.")


class RandomResize(Op, effect=Effect(Stage.GEOMETRY)):
    """Scale the short side to a length from `min_size` up to, but not including, `max_size`.

    Args:
        min_size: The least length of the short side.
        max_size: One more than its greatest length.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or a library's name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    min_size: int = argument(must.side)
    max_size: int = argument(must.side)
    interpolation: FilterLike = argument(must.interpolation, default="bilinear")
    antialias: bool = argument(must.flag, default=True)

    def _validate(self) -> None:
        if self.min_size >= self.max_size:
            raise LoaderError("RandomResize: min_size must be smaller than max_size.")


class CenterCrop(Op, effect=Effect(Stage.GEOMETRY)):
    """Keep the middle, of `size` or `(height, width)`. A smaller image is padded."""

    size: SizeLike = argument(must.size)


class RandomCrop(Op, effect=Effect(Stage.GEOMETRY)):
    """Keep a window at a random position, after any padding.

    Args:
        size: The output's side, or `(height, width)`.
        padding: One width, `(horizontal, vertical)` or `(left, top, right, bottom)`, in pixels.
        pad_if_needed: Whether an image that is smaller than `size` is padded, or is an error.
        fill: The grey level or RGB of the padding, or a dict such as `{"image": 0, "mask": 255}`.
        padding_mode: "constant" uses `fill`, and "edge" repeats the outermost pixels. "reflect"
            mirrors the image without those, and "symmetric" with them.
    """

    size: SizeLike = argument(must.size)
    padding: Loose[Integers | None, _Sides | None] = argument(must.padding, default=None)
    pad_if_needed: bool = argument(must.flag, default=False)
    fill: FillLike = argument(must.fill, default=0)
    padding_mode: PaddingMode = argument(must.one_of, *get_args(PaddingMode), default="constant")


class RandomResizedCrop(Op, effect=Effect(Stage.GEOMETRY)):
    """Scale a window of random area and shape to `size`.

    Args:
        size: The output's side, or `(height, width)`.
        scale: The `(min, max)` of the window's area, as a fraction of the image's.
        ratio: The `(min, max)` of the window's width over its height.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or a library's name for one.
        antialias: Whether shrinking averages over all the pixels that it covers.
    """

    size: SizeLike = argument(must.size)
    scale: PairLike = argument(must.interval, 0, 100, default=(0.08, 1.0))
    ratio: PairLike = argument(must.interval, 1e-3, 1e3, default=(3 / 4, 4 / 3))
    interpolation: FilterLike = argument(must.interpolation, default="bilinear")
    antialias: bool = argument(must.flag, default=True)


class Pad(Op, effect=Effect(Stage.GEOMETRY)):
    """Add a border. A negative width crops.

    Args:
        padding: One width, `(horizontal, vertical)` or `(left, top, right, bottom)`, in pixels.
        fill: The grey level or RGB of the border, or a dict such as `{"image": 0, "mask": 255}`.
        padding_mode: "constant" uses `fill`, and "edge" repeats the outermost pixels. "reflect"
            mirrors the image without those, and "symmetric" with them.
    """

    padding: Loose[Integers, _Sides] = argument(must.padding)
    fill: FillLike = argument(must.fill, default=0)
    padding_mode: PaddingMode = argument(must.one_of, *get_args(PaddingMode), default="constant")


class Letterbox(Op, effect=Effect(Stage.GEOMETRY)):
    """Scale the whole frame to fit `size` with its shape kept, centre it, and fill the rest.

    Args:
        size: The output's side, or `(height, width)`.
        fill: The grey level or RGB of the bars, or a dict such as `{"image": 0, "mask": 255}`.
    """

    size: SizeLike = argument(must.size)
    fill: FillLike = argument(must.fill, default=0)


class RandomAffine(Op, effect=Effect(Stage.GEOMETRY, can_rotate=True)):
    """Rotate, shift, scale and shear within the frame.

    Args:
        degrees: The angle's `(min, max)`, or one number `d` for `(-d, d)`.
        translate: The largest shift in `(x, y)`, as fractions of the width and the height.
        scale: The `(min, max)` of the zoom factor.
        shear: Degrees along x, in the forms of `degrees`, or `(x min, x max, y min, y max)`.
        interpolation: "bilinear", "bicubic" or "nearest". None takes that of the other ops.
        fill: The grey level or RGB of the corners, or a dict with a fill for each batch key.
        center: The `(x, y)` to rotate around, in pixels. None is the middle.
    """

    degrees: PairLike = argument(must.around, 0, -3600, 3600)
    translate: PairOrNone = argument(must.floats, 0, 1, 2, default=None)
    scale: PairOrNone = argument(must.interval, 1e-2, 1e2, default=None)
    shear: FloatsOrNone = argument(must.shear, default=None)
    interpolation: FilterOrNone = argument(must.interpolation, default=None)
    fill: FillLike = argument(must.fill, default=0)
    center: PairOrNone = argument(must.floats, -1e6, 1e6, 2, default=None)


class RandomRotation(Op, effect=Effect(Stage.GEOMETRY, can_rotate=True)):
    """Rotate anticlockwise by a random angle.

    Args:
        degrees: The angle's `(min, max)`, or one number `d` for `(-d, d)`.
        interpolation: "bilinear", "bicubic" or "nearest". None takes that of the other ops.
        expand: Whether the frame grows to hold the whole rotated image.
        center: The `(x, y)` to rotate around, in pixels. None is the middle.
        fill: The grey level or RGB of the corners, or a dict with a fill for each batch key.
    """

    degrees: PairLike = argument(must.around, 0, -3600, 3600)
    interpolation: FilterOrNone = argument(must.interpolation, default=None)
    expand: bool = argument(must.flag, default=False)
    center: PairOrNone = argument(must.floats, -1e6, 1e6, 2, default=None)
    fill: FillLike = argument(must.fill, default=0)


class RandomHorizontalFlip(Op, effect=Effect(Stage.GEOMETRY, is_mirror=True)):
    """Mirror left to right with probability `p`, and swap the left and right landmarks."""

    p: float = argument(must.fraction, default=0.5)


class RandomVerticalFlip(Op, effect=Effect(Stage.GEOMETRY, is_mirror=True)):
    """Mirror top to bottom with probability `p`, and swap the left and right landmarks."""

    p: float = argument(must.fraction, default=0.5)


class CropToLandmarks(Op, effect=Effect(Stage.GEOMETRY, "landmarks")):
    """Scale a window around the labelled points to `size`. It has the output's shape.

    Args:
        size: The output's side, or `(height, width)`.
        scale: The window's side over that of the smallest window that holds the points.
    """

    size: SizeLike = argument(must.size)
    scale: float = argument(must.number, 1e-2, 1e2, default=1.25)


class CropToBox(Op, effect=Effect(Stage.GEOMETRY, "box")):
    """Scale a window around the sample's box to `size`. `scale` is as in `CropToLandmarks`."""

    size: SizeLike = argument(must.size)
    scale: float = argument(must.number, 1e-2, 1e2, default=1.25)


class AlignToLandmarks(Op, effect=Effect(Stage.GEOMETRY, "landmarks", can_rotate=True)):
    """Rotate, scale and shift so that the labelled points come closest to a template's.

    Args:
        template: An `(x, y)` in the output's pixels for each landmark. "arcface" names the usual
            five, scaled from 112 pixels to the output's height, and centred across.
        size: The output's side, or `(height, width)`.
    """

    template: _Template = argument(must.word_or, "arcface", must.points)
    size: SizeLike = argument(must.size)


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
