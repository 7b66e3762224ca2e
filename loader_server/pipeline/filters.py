"""The table of filters, by the names that `interpolation` takes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Filter:
    """How the pixels around a point are weighed.

    Attributes:
        support: The distance, in pixels, from which the weight is 0. It grows with the shrink.
        weight: At each distance up to there. The kernels keep 7 bits of it, and no sign.
        steps: They follow it in this many straight lines.
        is_nearest: The point moves to its pixel's centre first, and a shrink widens nothing.
    """

    support: float
    weight: Callable[[np.ndarray], np.ndarray]
    steps: int = 1
    is_nearest: bool = False

    def profile(self) -> np.ndarray:
        """As `resample.draw` takes it."""
        return np.append(self.support, self.weight(np.linspace(0, self.support, self.steps + 1)))


def _triangle(distances: np.ndarray) -> np.ndarray:
    return 1 - distances


FILTERS = {
    "bilinear": Filter(1.0, _triangle),
    "nearest": Filter(1.0, _triangle, is_nearest=True),
}
