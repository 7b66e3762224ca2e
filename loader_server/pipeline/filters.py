"""The table of filters, and the sampling that each geometric op asks for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from loader_client import ops
from loader_server.kernels import rotated


class Filter(NamedTuple):
    """`pieces` weigh an upright image's pixels in `kernels.taps`. `sampler` is for a rotation."""

    pieces: np.ndarray
    sampler: int


def _lanczos(whole: int) -> np.ndarray:
    """Return the piece that starts at this distance. Rounding keeps it the same on all machines."""
    rests = (1 + chebyshev.chebpts1(8)) / 2
    weights = np.sinc(whole + rests) * np.sinc((whole + rests) / 3)
    return np.rint(np.polyfit(rests, weights, 7) * 2.0**20) * 2.0**-20


_TRIANGLE = np.array([[-1.0], [1.0]])
# Pillow's bicubic has a = -0.5.
_CUBIC = np.array([[1.5, -0.5], [-2.5, 1.0], [0.0, -0.5], [1.0, 0.0]])
FILTERS = {
    "nearest": Filter(_TRIANGLE, rotated.NEAREST),
    "bilinear": Filter(_TRIANGLE, rotated.BILINEAR),
    "bicubic": Filter(_CUBIC, rotated.BICUBIC),
    "lanczos": Filter(np.stack([_lanczos(whole) for whole in range(3)], axis=1), rotated.BICUBIC),
    # Pillow's affine maps have a = -1, also where they only shift.
    "affine": Filter(np.array([[1.0, -1], [-2, 2], [0, -1], [1, 0]]), rotated.BICUBIC),
}


class Sampling(NamedTuple):
    """How one pass samples an image.

    Attributes:
        filter: The name of the filter for an upright image.
        sampler: What samples a rotated one.
        filter_from: The shrink above which a rotated image is filtered first. Where it is
            infinite, no filter grows with the shrink.
    """

    filter: str = "bilinear"
    sampler: int = rotated.BILINEAR
    filter_from: float = 1.5

    @property
    def arguments(self) -> tuple[np.ndarray, int, float]:
        """The three arguments for `resample.draw`."""
        return FILTERS[self.filter].pieces, self.sampler, self.filter_from

    @property
    def support(self) -> int:
        """How many times further than a bilinear filter it reads."""
        return int(FILTERS[self.filter].pieces.shape[1]) + (self.sampler == rotated.BICUBIC)


def of_resize(name: str, antialias: bool = True) -> Sampling:
    if name == "nearest":
        return Sampling(name, rotated.NEAREST, math.inf)
    return Sampling(name, rotated.BILINEAR, 1.15 if antialias else math.inf)


def of_warp(name: str) -> Sampling:
    """Return an affine map's sampling. Like Pillow's, it does not filter as it shrinks."""
    name = "affine" if FILTERS[name].sampler == rotated.BICUBIC else name
    return Sampling(name, FILTERS[name].sampler, math.inf)


def default_of(flat: Sequence[ops.Op]) -> Sampling:
    """Return the sampling for ops that name no filter: that of the first resize and rotation."""
    named = [op for op in flat if getattr(op, "interpolation", None) and not op.effect.warps]
    resize = next((vars(op) for op in named if not op.effect.can_rotate), None)
    turn = next((op for op in named if op.effect.can_rotate), None)
    turned = vars(turn)["interpolation"] if turn else None
    if resize is not None:
        default = of_resize(resize.get("interpolation", "bicubic"))
    elif turn and turned == "nearest":
        default = Sampling() if turn.quirk else of_resize("nearest")
    else:
        default = Sampling(turned or "bilinear")
    if default.filter == "nearest" or not any(op.effect.can_rotate for op in flat):
        return default
    return default._replace(sampler=FILTERS[turned or default.filter].sampler)
