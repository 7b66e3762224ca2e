"""Ops that change pixel values."""

from typing import Literal

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.ops._types import (
    Fill,
    FillLike,
    Interpolation,
    InterpolationLike,
    Interval,
    Json,
    JsonLike,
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

    p: float

    def __init__(self, p: float = 0.1) -> None:
        self._set("p", p, must.number, 0, 1)


@op
class ToBGR(Op):
    """Reverse the channels, for models from Caffe and OpenCV."""


@op
class GaussianBlur(Op):
    """Blur with a random sigma.

    Args:
        kernel_size: An odd side, or `(width, height)` as in torchvision.
        sigma: The standard deviation in pixels: its `(min, max)`, or one fixed number.
    """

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
            self._set("value", value, must.floats, -1e6, 1e6, 1, 3)


@op
class RandAugment(Op):
    """`num_ops` random changes of one strength. Its geometry moves the labels too.

    Args:
        num_ops: How many changes each sample gets.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many strengths there are, from none to full.
        interpolation: "bilinear", "bicubic" or "nearest". None follows the other ops, or else is
            bilinear.
        fill: The grey level or RGB of what lies outside the image, from 0 to 255. A dict gives each
            key its own: `{"image": 0, "mask": 255}`. None follows the other ops, or else is 0.
    """

    num_ops: int
    magnitude: int
    num_magnitude_bins: int
    interpolation: Interpolation | None
    fill: Fill

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationLike | None = None,
        fill: FillLike = None,
    ) -> None:
        self._set("num_magnitude_bins", num_magnitude_bins, must.integer, 2, 1000)
        self._set_optional("interpolation", interpolation, must.interpolation)
        self._set("fill", fill, must.fill)
        self._set("num_ops", num_ops, must.integer, 0, 16)
        self._set("magnitude", magnitude, must.integer, 0, self.num_magnitude_bins - 1)


@op
class TrivialAugmentWide(Op):
    """One random change of a random strength. Its geometry moves the labels too.

    Args:
        num_magnitude_bins: How many strengths there are, from none to full.
        interpolation: "bilinear", "bicubic" or "nearest". None follows the other ops, or else is
            bilinear.
        fill: The grey level or RGB of what lies outside the image, from 0 to 255. A dict gives each
            key its own: `{"image": 0, "mask": 255}`. None follows the other ops, or else is 0.
    """

    num_magnitude_bins: int
    interpolation: Interpolation | None
    fill: Fill

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationLike | None = None,
        fill: FillLike = None,
    ) -> None:
        self._set("num_magnitude_bins", num_magnitude_bins, must.integer, 2, 1000)
        self._set_optional("interpolation", interpolation, must.interpolation)
        self._set("fill", fill, must.fill)


@op
class Custom(Op):
    """Call a function that the server loaded with `--plugin`.

    Args:
        name: The function's name.
        **params: Its keyword arguments: numbers, strings, and lists and dicts of them.
    """

    name: str
    params: dict[str, Json]

    def __init__(self, name: str, **params: JsonLike) -> None:
        if not isinstance(name, str) or "op" in params:
            raise LoaderError(
                "Custom takes the name of a plugin's function as a string, then its parameters, "
                'of which none may be called "op".'
            )
        object.__setattr__(self, "name", name)
        self._set("params", params, must.data)

    def _arguments(self) -> dict[str, object]:
        return {"name": self.name, **self.params}
