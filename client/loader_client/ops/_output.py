"""Ops that shape the finished batch: its floats and its labels."""

from dataclasses import KW_ONLY
from typing import Any

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op


@op
class Normalize(Op):
    """`(pixel - mean) / std` for each channel, where pixels run from 0 to `scale`."""

    mean: Any
    std: Any
    inplace: bool = False
    _: KW_ONLY
    scale: float = 1.0

    def _check(self) -> None:
        self._set("mean", must.floats, -1e6, 1e6, 1, 3)
        self._set("std", must.floats, 1e-6, 1e6, 1, 3)
        self._set("inplace", must.flag)
        self._set("scale", must.number, 1e-6, 1e6)


@op
class NormalizeLandmarks(Op):
    """Landmarks as fractions of the output: `(x + 0.5) / W` and `(y + 0.5) / H`."""


@op
class Heatmaps(Op):
    """Add `heatmaps`: a Gaussian of peak 1 at each visible landmark; `sigma` in heatmap pixels."""

    size: Any
    sigma: float

    def _check(self) -> None:
        self._set("size", must.size)
        self._set("sigma", must.number, 1e-3, 1e4)


@op
class OneHotMask(Op):
    """`mask` as a float plane for each class. Other values, such as 255, are in no plane."""

    num_classes: int

    def _check(self) -> None:
        self._set("num_classes", must.integer, 1, 65536)


@op
class _Mix(Op):
    _: KW_ONLY
    alpha: float = 1.0
    num_classes: int | None = None
    labels_getter: str = "default"

    def _check(self) -> None:
        self._set("alpha", must.number, 1e-3, 1e3)
        self._set("num_classes", must.optional, must.integer, 1, 2**24)
        self._set("labels_getter", must.one_of, "default")


@op
class MixUp(_Mix):
    """Blend each image and label with the one before it in the batch."""


@op
class CutMix(_Mix):
    """Paste in a rectangle of the image before it in the batch, and blend the labels by area."""
