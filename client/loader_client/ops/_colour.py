"""Ops that change pixel values."""

from typing import Any

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.protocol.errors import LoaderError


@op
class ColorJitter(Op):
    """Change brightness, contrast, saturation and hue, in a random order."""

    brightness: Any = None
    contrast: Any = None
    saturation: Any = None
    hue: Any = None

    def _check(self) -> None:
        for name in ("brightness", "contrast", "saturation"):
            self._set(name, must.optional, must.around, 1, 0, 1e3)
        self._set("hue", must.optional, must.around, 0, -0.5, 0.5)


@op
class Grayscale(Op):
    """Keep the luminance, in one channel or three."""

    num_output_channels: int = 1

    def _check(self) -> None:
        self._set("num_output_channels", must.integer, 1, 3)
        self._set("num_output_channels", must.one_of, 1, 3)


@op
class RandomGrayscale(Op):
    """Turn some samples grey, in as many channels as they had."""

    p: float = 0.1

    def _check(self) -> None:
        self._set("p", must.number, 0, 1)


@op
class ToBGR(Op):
    """Reverse the channels, for models from Caffe and OpenCV."""


@op
class GaussianBlur(Op):
    """Blur with an odd kernel, `(width, height)` as in torchvision, and a random sigma."""

    kernel_size: Any
    sigma: Any = (0.1, 2.0)

    def _check(self) -> None:
        self._set("kernel_size", must.size)
        self._set("sigma", must.floats, 1e-6, 1e3, 1, 2)
        self._set("sigma", lambda sigma: must.interval((sigma[0], sigma[-1]), 1e-6, 1e3))
        if not all(side % 2 for side in self.kernel_size):
            raise LoaderError(f"GaussianBlur: kernel_size must be odd, not {self.kernel_size}.")


@op
class RandomErasing(Op):
    """Overwrite a random rectangle. `value` is in the units of the floats, or "random"."""

    p: float = 0.5
    scale: Any = (0.02, 0.33)
    ratio: Any = (0.3, 3.3)
    value: Any = 0.0
    inplace: bool = False

    def _check(self) -> None:
        self._set("p", must.number, 0, 1)
        self._set("scale", must.interval, 0, 1)
        self._set("ratio", must.interval, 1e-3, 1e3)
        self._set("inplace", must.flag)
        if isinstance(self.value, str):
            self._set("value", must.one_of, "random")
        else:
            self._set("value", must.floats, -1e6, 1e6, 1, 3)


def _check_policy(policy: Op) -> None:
    policy._set("num_magnitude_bins", must.integer, 2, 1000)
    policy._set("interpolation", must.optional, must.interpolation)
    policy._set("fill", must.fill)


@op
class RandAugment(Op):
    """`num_ops` random changes of one strength. Its geometry moves the labels too."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Any = None
    fill: Any = None

    def _check(self) -> None:
        _check_policy(self)
        self._set("num_ops", must.integer, 0, 16)
        self._set("magnitude", must.integer, 0, self.num_magnitude_bins - 1)


@op
class TrivialAugmentWide(Op):
    """One random change of a random strength. Its geometry moves the labels too."""

    num_magnitude_bins: int = 31
    interpolation: Any = None
    fill: Any = None

    def _check(self) -> None:
        _check_policy(self)


@op
class Custom(Op):
    """Call a function that the server loaded with `--plugin`, with these parameters."""

    name: str
    params: dict[str, Any]

    def __init__(self, name: str, **params: Any) -> None:
        if not isinstance(name, str) or "op" in params:
            raise LoaderError(
                "Custom takes the name of a plugin's function as a string, then its parameters, "
                'of which none may be called "op".'
            )
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "params", params)
        self._set("params", must.data)

    def _arguments(self) -> dict[str, Any]:
        return {"name": self.name, **self.params}
