"""Ops that shape the finished batch: its floats and its labels."""

from dataclasses import KW_ONLY
from typing import Literal

from loader_client.ops import _arguments as must
from loader_client.ops._arguments import FloatsLike, SizeLike
from loader_client.ops._base import Effect, Op, Stage, argument
from loader_client.protocol.errors import LoaderError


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

    Args:
        alpha: The two images' shares come from `Beta(alpha, alpha)`.
        num_classes: The width of `label`, which becomes floats. None takes the store's.
        labels_getter: Taken as in torchvision. It must be "default".
    """
