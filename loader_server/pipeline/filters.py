"""The table of filters, by the names that `interpolation` takes, and a chain's choice of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from loader_client import ops
from loader_client.ops._rules import filters_of
from loader_server.kernels import rotated


class Filter(NamedTuple):
    """How the pixels around a point are weighed.

    Attributes:
        pieces: Where the axes are filtered apart, as `kernels.taps` takes them. The filter grows
            with the shrink.
        sampler: Where the image is rotated.
    """

    pieces: np.ndarray
    sampler: int


def _lanczos(whole: int) -> np.ndarray:
    """The piece from this distance. Rounding its terms keeps them the same on every machine."""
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
}


class Sampling(NamedTuple):
    """A chain's filters, as `resample.draw` takes them.

    Attributes:
        filter_from: The shrink above which a rotated image is filtered first. Where it is
            infinite, no filter grows with the shrink.
    """

    pieces: np.ndarray
    sampler: int
    filter_from: float

    @property
    def support(self) -> int:
        """How many times further than a bilinear one it reads."""
        return int(self.pieces.shape[1]) + (self.sampler == rotated.BICUBIC)


def packed_fill(value: int | tuple[int, ...]) -> int:
    """A colour as RGBX."""
    return value if isinstance(value, int) else value[0] | value[1] << 8 | value[2] << 16


def sampling_of(flat: Sequence[ops.Op]) -> Sampling:
    """Resizes choose the filter of upright samples, and ops that can rotate that of the others."""
    resized, turned, antialias = filters_of(flat)
    if "nearest" in (resized, turned):
        return Sampling(*FILTERS["nearest"], math.inf)
    resized = "bicubic" if resized == "random" else resized  # But see `Plan.is_bilinear`.
    turns = any(op._effect.can_rotate for op in flat)
    pieces = FILTERS[resized or turned or "bilinear"].pieces
    sampler = FILTERS[turns and (turned or resized) or "bilinear"].sampler
    return Sampling(pieces, sampler, 1.5 if antialias is None else 1.15 if antialias else math.inf)
