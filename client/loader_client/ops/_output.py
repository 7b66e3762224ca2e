"""Ops that shape the finished batch: its floats and its labels."""

from dataclasses import KW_ONLY
from typing import Literal

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.ops._effects import Effect, Stage
from loader_client.ops._types import (
    OneOrMoreIntegers,
    OneOrMoreNumbers,
)
from loader_client.protocol.errors import LoaderError


@op
class Normalize(Op):
    """`(pixel - mean) / std` for each channel, where pixels run from 0 to `scale`.

    Args:
        mean: One number, or one for each band.
        std: One number above 0, or one for each band.
        inplace: Taken as in torchvision. It changes nothing.
        scale: The value of white in the units of `mean` and `std`: 255 for Caffe's means.
    """

    _effect = Effect(Stage.FLOATS, is_once=True, per_channel=("mean", "std"))
    mean: tuple[float, ...]
    std: tuple[float, ...]
    inplace: bool
    _: KW_ONLY
    scale: float

    def __init__(
        self,
        mean: OneOrMoreNumbers,
        std: OneOrMoreNumbers,
        inplace: bool = False,
        *,
        scale: float = 1.0,
    ) -> None:
        self._set("mean", mean, must.bands, -1e9, 1e9)
        self._set("std", std, must.bands, 1e-6, 1e9)
        if 1 < len(self.mean) != len(self.std) > 1:
            raise LoaderError(f"Normalize has {len(self.mean)} means and {len(self.std)} of std.")
        self._set("inplace", inplace, must.flag)
        self._set("scale", scale, must.number, 1e-6, 1e6)


@op
class NormalizeLandmarks(Op):
    """Landmarks as fractions of the output: `(x + 0.5) / W` and `(y + 0.5) / H`."""

    _effect = Effect(Stage.LABELS, "landmarks", is_once=True)


@op
class Heatmaps(Op):
    """Add `heatmaps`: a Gaussian of peak 1 at each visible landmark.

    Args:
        size: A heatmap's side, or `(height, width)`.
        sigma: The Gaussian's standard deviation, in heatmap pixels.
        rounded: Whether the peak moves to the nearest whole pixel, where it is exactly 1.
        convention: "msra" gives HRNet's targets, and "udp" those of mmpose's UDP codec. Both add
            `heatmap_weights`.
    """

    _effect = Effect(Stage.LABELS, "landmarks", is_once=True)
    size: tuple[int, int]
    sigma: float
    rounded: bool
    convention: Literal["msra", "udp"] | None

    def __init__(
        self,
        size: OneOrMoreIntegers,
        sigma: float,
        rounded: bool = False,
        convention: Literal["msra", "udp"] | None = None,
    ) -> None:
        self._set("size", size, must.size)
        self._set("sigma", sigma, must.number, 1e-3, 1e4)
        self._set("rounded", rounded, must.flag)
        self._set("convention", convention, must.one_of, None, "msra", "udp")
        if rounded and convention == "udp":
            raise LoaderError("Heatmaps: the convention 'udp' does not round. Leave out rounded.")


@op
class OneHotMask(Op):
    """`mask` as a float plane for each class. Other values, such as 255, are in no plane.

    Args:
        num_classes: How many planes there are, for the values from 0 to `num_classes - 1`.
    """

    _effect = Effect(Stage.LABELS, "mask", is_once=True)
    num_classes: int

    def __init__(self, num_classes: int) -> None:
        self._set("num_classes", num_classes, must.integer, 1, 65536)


@op
class _Mix(Op):
    _: KW_ONLY
    # Type checkers make the subclasses' signatures from these fields, so they have the defaults.
    alpha: float = 1.0
    num_classes: int | None = None
    labels_getter: Literal["default"] = "default"

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels_getter: Literal["default"] = "default",
    ) -> None:
        self._set("alpha", alpha, must.number, 1e-3, 1e3)
        self._set_optional("num_classes", num_classes, must.integer, 1, 2**24)
        self._set("labels_getter", labels_getter, must.one_of, "default")


@op
class MixUp(_Mix):
    """Blend each image and label with the one before it in the batch.

    Args:
        alpha: The two images' shares come from `Beta(alpha, alpha)`.
        num_classes: The width of `label`, which becomes floats. None takes the store's.
        labels_getter: Taken as in torchvision. It must be "default".
    """

    _effect = Effect(Stage.FLOATS, "label", is_mix=True)


@op
class CutMix(_Mix):
    """Paste in a rectangle of the image before it in the batch, and blend the labels by area.

    Args:
        alpha: The two images' shares come from `Beta(alpha, alpha)`.
        num_classes: The width of `label`, which becomes floats. None takes the store's.
        labels_getter: Taken as in torchvision. It must be "default".
    """

    _effect = Effect(Stage.FLOATS, "label", is_mix=True, is_local=True)
