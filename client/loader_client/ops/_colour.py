"""Ops that change pixel values."""

from typing import Literal

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.ops._effects import Effect, Stage
from loader_client.ops._types import (
    Interval,
    Numbers,
    OneOrMoreIntegers,
    OneOrMoreNumbers,
)
from loader_client.protocol.errors import LoaderError


@op
class ColorJitter(Op):
    """Change brightness, contrast, saturation and hue, in a random order.

    Args:
        brightness: The factor's `(min, max)`, or one number `x` for `(1 - x, 1 + x)`. None leaves
            it as it is.
        contrast: As `brightness`, for the contrast.
        saturation: As `brightness`, for the saturation.
        hue: The shift's `(min, max)` as fractions of the colour circle, within -0.5 and 0.5, or one
            number `x` for `(-x, x)`.
    """

    _effect = Effect(Stage.COLOUR)
    brightness: Interval | None
    contrast: Interval | None
    saturation: Interval | None
    hue: Interval | None

    def __init__(
        self,
        brightness: OneOrMoreNumbers | None = None,
        contrast: OneOrMoreNumbers | None = None,
        saturation: OneOrMoreNumbers | None = None,
        hue: OneOrMoreNumbers | None = None,
    ) -> None:
        self._set_optional("brightness", brightness, must.around, 1, 0, 1e3)
        self._set_optional("contrast", contrast, must.around, 1, 0, 1e3)
        self._set_optional("saturation", saturation, must.around, 1, 0, 1e3)
        self._set_optional("hue", hue, must.around, 0, -0.5, 0.5)


@op
class Grayscale(Op):
    """Keep the luminance, in one channel or three.

    Args:
        num_output_channels: 1, or 3 for three equal channels.
    """

    _effect = Effect(Stage.COLOUR)
    num_output_channels: int

    def __init__(self, num_output_channels: int = 1) -> None:
        self._set("num_output_channels", num_output_channels, must.integer, 1, 3)
        self._set("num_output_channels", self.num_output_channels, must.one_of, 1, 3)


@op
class RandomGrayscale(Op):
    """Make some samples grey, in as many channels as they had.

    Args:
        p: The probability that a sample becomes grey.
    """

    _effect = Effect(Stage.COLOUR)
    p: float

    def __init__(self, p: float = 0.1) -> None:
        self._set("p", p, must.number, 0, 1)


@op
class ToBGR(Op):
    """Reverse the channels, for models from Caffe and OpenCV."""

    _effect = Effect(Stage.COLOUR, is_once=True)


@op
class GaussianBlur(Op):
    """Blur with a random sigma.

    Args:
        kernel_size: An odd side, or `(width, height)` as in torchvision.
        sigma: The standard deviation in pixels: its `(min, max)`, or one fixed number.
    """

    _effect = Effect(Stage.COLOUR, is_local=True)
    kernel_size: tuple[int, int]
    sigma: Interval

    def __init__(
        self, kernel_size: OneOrMoreIntegers, sigma: OneOrMoreNumbers = (0.1, 2.0)
    ) -> None:
        self._set("kernel_size", kernel_size, must.size)
        self._set("sigma", sigma, must.floats, 1e-6, 1e3, 1, 2)
        self._set("sigma", (self.sigma[0], self.sigma[-1]), must.interval, 1e-6, 1e3)
        if not all(side % 2 for side in self.kernel_size):
            raise LoaderError(f"GaussianBlur: kernel_size must be odd, not {self.kernel_size}.")


@op
class RandomErasing(Op):
    """Overwrite a random rectangle.

    Args:
        p: The probability that a sample gets a rectangle.
        scale: The `(min, max)` of the rectangle's area, as a fraction of the image's.
        ratio: The `(min, max)` of the rectangle's height over its width.
        value: One number, one for each channel, or "random" for normal noise. After `Normalize` it
            is in that op's units, and otherwise runs from 0 to 1.
        inplace: Taken as in torchvision. It changes nothing.
    """

    _effect = Effect(Stage.FLOATS, is_local=True, per_channel=("value",))
    p: float
    scale: Interval
    ratio: Interval
    value: tuple[float, ...] | Literal["random"]
    inplace: bool

    def __init__(
        self,
        p: float = 0.5,
        scale: Numbers = (0.02, 0.33),
        ratio: Numbers = (0.3, 3.3),
        value: OneOrMoreNumbers | Literal["random"] = 0.0,
        inplace: bool = False,
    ) -> None:
        self._set("p", p, must.number, 0, 1)
        self._set("scale", scale, must.interval, 0, 1)
        self._set("ratio", ratio, must.interval, 1e-3, 1e3)
        self._set("inplace", inplace, must.flag)
        if isinstance(value, str):
            self._set("value", value, must.one_of, "random")
        else:
            self._set("value", value, must.bands, -1e6, 1e6)


@op
class RandomSolarize(Op):
    """Invert the levels at or above a threshold.

    Args:
        threshold: A grey level, from 0 to 256.
        p: The probability that a sample gets it.
    """

    _effect = Effect(Stage.COLOUR, is_local=True)
    threshold: float
    p: float

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self._set("threshold", threshold, must.number, 0, 256)
        self._set("p", p, must.number, 0, 1)


@op
class RandomPosterize(Op):
    """Keep each level's highest bits.

    Args:
        bits: How many are kept, from 0 to 8.
        p: The probability that a sample gets it.
    """

    _effect = Effect(Stage.COLOUR, is_local=True)
    bits: int
    p: float

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self._set("bits", bits, must.integer, 0, 8)
        self._set("p", p, must.number, 0, 1)


@op
class RandomAdjustSharpness(Op):
    """Sharpen or soften.

    Args:
        sharpness_factor: 0 blurs, 1 changes nothing, and 2 sharpens.
        p: The probability that a sample gets it.
    """

    _effect = Effect(Stage.COLOUR, is_local=True)
    sharpness_factor: float
    p: float

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self._set("sharpness_factor", sharpness_factor, must.number, 0, 1e3)
        self._set("p", p, must.number, 0, 1)


@op
class _Sometimes(Op):
    _effect = Effect(Stage.COLOUR, is_local=True)
    p: float = 0.5

    def __init__(self, p: float = 0.5) -> None:
        self._set("p", p, must.number, 0, 1)


@op
class RandomInvert(_Sometimes):
    """Make a negative.

    Args:
        p: The probability that a sample gets it.
    """


@op
class RandomEqualize(_Sometimes):
    """Flatten each channel's histogram.

    Args:
        p: The probability that a sample gets it.
    """


@op
class RandomAutocontrast(_Sometimes):
    """Stretch each channel from black to white.

    Args:
        p: The probability that a sample gets it.
    """
