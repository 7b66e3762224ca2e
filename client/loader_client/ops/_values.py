"""Ops that change values: colours, the finished floats, and the labels."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from enum import Enum
from typing import Literal, TypeAlias, get_args

from loader_client.ops import _arguments as must
from loader_client.ops._arguments import (
    FillLike,
    FilterLike,
    FilterOrNone,
    FloatsLike,
    Loose,
    Numbers,
    PairLike,
    PairOrNone,
    SizeLike,
)
from loader_client.ops._base import Effect, Op, Stage, argument
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOXES

_Patch: TypeAlias = Loose[Numbers | Literal["random"], tuple[float, ...] | Literal["random"]]
Policy: TypeAlias = Literal["imagenet", "cifar10", "svhn"]
_BoxFormat: TypeAlias = Literal["XYXY", "XYWH", "CXCYWH"]


class ColorJitter(Op, effect=Effect(Stage.COLOUR)):
    """Change brightness, contrast, saturation and hue, in a random order.

    Args:
        brightness: The factor's `(min, max)`, or one number `x` for `(1 - x, 1 + x)`. None leaves
            it as it is.
        contrast: As `brightness`, for the contrast.
        saturation: As `brightness`, for the saturation.
        hue: The shift's `(min, max)` as fractions of the colour circle, within -0.5 and 0.5, or one
            number `x` for `(-x, x)`.
    """

    brightness: PairOrNone = argument(must.around, 1, 0, 1e3, default=None)
    contrast: PairOrNone = argument(must.around, 1, 0, 1e3, default=None)
    saturation: PairOrNone = argument(must.around, 1, 0, 1e3, default=None)
    hue: PairOrNone = argument(must.around, 0, -0.5, 0.5, default=None)


class Grayscale(Op, effect=Effect(Stage.COLOUR)):
    """Keep the luminance, in 1 or 3 equal channels as `num_output_channels` says."""

    num_output_channels: int = argument(must.one_of, 1, 3, default=1)


class RandomGrayscale(Op, effect=Effect(Stage.COLOUR)):
    """Make a sample grey with probability `p`, in as many channels as it had."""

    p: float = argument(must.fraction, default=0.1)


class ToBGR(Op, effect=Effect(Stage.COLOUR, is_once=True)):
    """Reverse the channels, for models from Caffe and OpenCV."""


class GaussianBlur(Op, effect=Effect(Stage.COLOUR, is_local=True)):
    """Blur with a random sigma.

    Args:
        kernel_size: An odd side, or `(width, height)` as in torchvision.
        sigma: The standard deviation in pixels: its `(min, max)`, or one fixed number.
    """

    kernel_size: SizeLike = argument(must.size)
    sigma: PairLike = argument(must.floats, 1e-6, 1e3, 1, 2, default=(0.1, 2.0))

    def _validate(self) -> None:
        self._convert("sigma", lambda sigma: must.interval((sigma[0], sigma[-1]), 1e-6, 1e3))
        if not all(side % 2 for side in self.kernel_size):
            raise LoaderError(f"GaussianBlur: kernel_size must be odd, not {self.kernel_size}.")


class RandomErasing(Op, effect=Effect(Stage.FLOATS, is_local=True, per_channel=("value",))):
    """Overwrite a random rectangle.

    Args:
        p: The probability that a sample gets a rectangle.
        scale: The `(min, max)` of the rectangle's area, as a fraction of the image's.
        ratio: The `(min, max)` of the rectangle's height over its width.
        value: One number, one for each channel, or "random" for normal noise. After `Normalize` it
            is in that op's units, and otherwise runs from 0 to 1.
        inplace: Taken as in torchvision. It changes nothing.
    """

    p: float = argument(must.fraction, default=0.5)
    scale: PairLike = argument(must.interval, 0, 1, default=(0.02, 0.33))
    ratio: PairLike = argument(must.interval, 1e-3, 1e3, default=(0.3, 3.3))
    value: _Patch = argument(must.word_or, "random", must.bands, -1e6, 1e6, default=0.0)
    inplace: bool = argument(must.flag, default=False)


class RandomSolarize(Op, effect=Effect(Stage.COLOUR, is_local=True)):
    """With probability `p`, invert the grey levels from `threshold` (0 to 256) upwards."""

    threshold: float = argument(must.number, 0, 256)
    p: float = argument(must.fraction, default=0.5)


class RandomPosterize(Op, effect=Effect(Stage.COLOUR, is_local=True)):
    """With probability `p`, keep only each level's highest `bits`, from 0 to 8 of them."""

    bits: int = argument(must.integer, 0, 8)
    p: float = argument(must.fraction, default=0.5)


class RandomAdjustSharpness(Op, effect=Effect(Stage.COLOUR, is_local=True)):
    """With probability `p`, blur (a `sharpness_factor` below 1) or sharpen (above 1)."""

    sharpness_factor: float = argument(must.number, 0, 1e3)
    p: float = argument(must.fraction, default=0.5)


class _Sometimes(Op, effect=Effect(Stage.COLOUR, is_local=True)):
    p: float = argument(must.fraction, default=0.5)


class RandomInvert(_Sometimes):
    """Make a negative, with probability `p`."""


class RandomEqualize(_Sometimes):
    """Flatten each channel's histogram, with probability `p`."""


class RandomAutocontrast(_Sometimes):
    """Stretch each channel from black to white, with probability `p`."""


class RandAugment(Op, effect=Effect(Stage.GEOMETRY | Stage.COLOUR, can_rotate=True)):
    """Make `num_ops` random changes of one strength. Its geometry moves the labels too.

    Args:
        num_ops: How many changes each sample gets.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many strengths there are, from none to full.
        interpolation: "bilinear", "bicubic" or "nearest". None takes that of the other ops.
        fill: The grey level or RGB of the corners, or a dict with a fill for each batch key.
            None follows the other ops, or else is 0.
    """

    num_ops: int = argument(must.integer, 0, 16, default=2)
    magnitude: int = 9
    num_magnitude_bins: int = argument(must.integer, 2, 1000, default=31)
    interpolation: FilterOrNone = argument(must.interpolation, default=None)
    fill: FillLike = argument(must.fill, default=None)

    def _validate(self) -> None:
        self._convert("magnitude", must.integer, 0, self.num_magnitude_bins - 1)


class TrivialAugmentWide(Op, effect=Effect(Stage.GEOMETRY | Stage.COLOUR, can_rotate=True)):
    """Make one random change of a random strength. Its geometry moves the labels too.

    Args:
        num_magnitude_bins: How many strengths there are, from none to full.
        interpolation: "bilinear", "bicubic" or "nearest". None takes that of the other ops.
        fill: The grey level or RGB of the corners, or a dict with a fill for each batch key.
            None follows the other ops, or else is 0.
    """

    num_magnitude_bins: int = argument(must.integer, 2, 1000, default=31)
    interpolation: FilterOrNone = argument(must.interpolation, default=None)
    fill: FillLike = argument(must.fill, default=None)


class AutoAugment(Op, effect=Effect(Stage.GEOMETRY | Stage.COLOUR, can_rotate=True, warps=True)):
    """Make a random pair of changes from a learned policy. Its geometry moves the labels too.

    Args:
        policy: "imagenet", "cifar10" or "svhn", or torchvision's `AutoAugmentPolicy`.
        interpolation: "nearest", "bilinear" or "bicubic", for this op alone.
        fill: The grey level or RGB of the corners, or a dict with a fill for each batch key.
            None is 0.
    """

    policy: Loose[Policy | Enum, Policy] = argument(
        must.one_of, *get_args(Policy), default="imagenet"
    )
    interpolation: FilterLike = argument(must.interpolation, default="nearest")
    fill: FillLike = argument(must.fill, default=None)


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

    The gains x are `h`, `s` and `v`. The hue counts from red.
    """

    h: float = argument(must.fraction, default=0.015)
    s: float = argument(must.fraction, default=0.7)
    v: float = argument(must.fraction, default=0.4)


class Normalize(Op, effect=Effect(Stage.FLOATS, is_once=True, per_channel=("mean", "std"))):
    """Compute `(pixel - mean) / std` for each channel, where pixels run from 0 to `scale`.

    Args:
        mean: One number, or one for each band.
        std: One number above 0, or one for each band.
        inplace: Taken as in torchvision. It changes nothing.
        scale: The value of white in the units of `mean` and `std`: 255 for Caffe's means.
    """

    mean: FloatsLike = argument(must.bands, -1e9, 1e9)
    std: FloatsLike = argument(must.bands, 1e-6, 1e9)
    inplace: bool = argument(must.flag, default=False)
    _: KW_ONLY
    scale: float = argument(must.number, 1e-6, 1e6, default=1.0)

    def _validate(self) -> None:
        if 1 < len(self.mean) != len(self.std) > 1:
            raise LoaderError(f"Normalize has {len(self.mean)} means and {len(self.std)} of std.")


class NormalizeLandmarks(Op, effect=Effect(Stage.LABELS, "landmarks", is_once=True)):
    """Serve landmarks as fractions of the output: `(x + 0.5) / W` and `(y + 0.5) / H`."""


class Heatmaps(Op, effect=Effect(Stage.LABELS, "landmarks", is_once=True)):
    """Add `heatmaps`: a Gaussian of peak 1 at each visible landmark.

    Args:
        size: A heatmap's side, or `(height, width)`.
        sigma: The Gaussian's standard deviation, in heatmap pixels.
        rounded: Whether the peak moves to the nearest whole pixel, where it is exactly 1.
        convention: "msra" gives HRNet's targets, and "udp" those of mmpose's UDP codec. Both add
            `heatmap_weights`.
    """

    size: SizeLike = argument(must.size)
    sigma: float = argument(must.number, 1e-3, 1e4)
    rounded: bool = argument(must.flag, default=False)
    convention: Literal["msra", "udp"] | None = argument(must.one_of, "msra", "udp", default=None)

    def _validate(self) -> None:
        if self.rounded and self.convention == "udp":
            raise LoaderError("Heatmaps: the convention 'udp' does not round. Leave out rounded.")


class OneHotMask(Op, effect=Effect(Stage.LABELS, "mask", is_once=True)):
    """Serve `mask` as `num_classes` float planes. Other values, such as 255, are in no plane."""

    num_classes: int = argument(must.integer, 1, 65536)


class _Mix(Op):
    _: KW_ONLY
    alpha: float = argument(must.number, 1e-3, 1e3, default=1.0)
    num_classes: int | None = argument(must.integer, 1, 2**24, default=None)
    labels_getter: Literal["default"] = argument(must.one_of, "default", default="default")


class MixUp(_Mix, effect=Effect(Stage.FLOATS, "label", is_mix=True)):
    """Blend each image and label with the one before it in the batch.

    Args:
        alpha: The two images' shares come from `Beta(alpha, alpha)`.
        num_classes: The width of `label`, which becomes floats. None takes the store's.
        labels_getter: Taken as in torchvision. It must be "default".
    """


class CutMix(_Mix, effect=Effect(Stage.FLOATS, "label", is_mix=True, is_local=True)):
    """Paste in a rectangle of the image before it in the batch, and blend the labels by area.

    `alpha`, `num_classes` and `labels_getter` are as in `MixUp`.
    """


def _box_format(value: object) -> _BoxFormat:
    return must.one_of(str(getattr(value, "name", value)).upper(), *get_args(_BoxFormat))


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
