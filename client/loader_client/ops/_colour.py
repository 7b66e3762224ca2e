"""Ops that change pixel values, and the policies that choose among such changes."""

from enum import Enum
from typing import Literal, TypeAlias, get_args

from loader_client.ops import _arguments as must
from loader_client.ops._arguments import (
    FillLike,
    FilterLike,
    FilterOrNone,
    Loose,
    Numbers,
    PairLike,
    PairOrNone,
    SizeLike,
)
from loader_client.ops._base import Effect, Op, Stage, argument
from loader_client.protocol.errors import LoaderError

_Patch: TypeAlias = Loose[Numbers | Literal["random"], tuple[float, ...] | Literal["random"]]
Policy: TypeAlias = Literal["imagenet", "cifar10", "svhn"]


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
