"""Draw instance masks through the passes of their image, each only where it may be seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_server import kernels
from loader_server.fields.boxes import Boxes
from loader_server.fields.instances import InstanceMask
from loader_server.fields.kind import Geometry
from loader_server.kernels import stages
from loader_server.pipeline.passes import Pass


class Bits(NamedTuple):
    """The part of an output that may hold a mask, from this byte of this row on."""

    values: np.ndarray
    byte: int
    top: int

    @property
    def box(self) -> tuple[int, int, int, int]:
        left, top, right, bottom = kernels.instances.bounds(self.values)
        return left + 8 * self.byte, top + self.top, right + 8 * self.byte, bottom + self.top

    def paste(self, out: np.ndarray) -> None:
        height, width = self.values.shape
        out[self.top : self.top + height, self.byte : self.byte + width] = self.values


class Routes:
    """The way from each output back to each of its layers.

    `first` has the first pass's stages for each layer, and `sizes` are those of the outputs.
    """

    def __init__(self, first: np.ndarray, later: Sequence[Pass], sizes: np.ndarray) -> None:
        self._first, self._later, self._sizes = first, later, sizes.T.astype(int).tolist()
        self._routes: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    def are_reframed(self, geometry: Geometry) -> np.ndarray:
        """Return for each output whether it is rotated, cropped, reflected or a mosaic."""
        count, matrices = len(self._sizes), geometry.matrices
        whole = np.zeros((len(matrices), 4), np.float32)
        whole[:, 2:] = geometry.fences[:, -1, stages.WIDTH : stages.MODE]
        is_cut = Boxes.moved(whole, geometry)[1] < 1 - 1e-6
        for own in self._first, *(each.plane_stages(1) for each in self._later):
            is_cut[:count] |= (own[:count, :, stages.MODE] > stages.CUT).any(axis=1)
        return (is_cut | matrices[:, [1, 3]].any(axis=1))[:count] | (len(matrices) > count)

    def draw(self, mask: InstanceMask, output: int, layer: int, stride: int = 1) -> Bits:
        """A cell of `stride` pixels takes the one at its centre."""
        if (route := self._routes.get((layer, stride))) is None:
            route = self._routes[layer, stride] = self._route(output, layer, stride)
        width, height = (math.ceil(side / stride) for side in self._sizes[output])
        runs = mask.run_lengths()
        return Bits(*kernels.instances.draw(runs, mask.width, mask.height, *route, width, height))

    def _route(self, output: int, layer: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
        later = [each.plane_stages(1)[output] for each in self._later[::-1] if each.active[output]]
        parts = [part[part[:, stages.MODE] != stages.OPEN] for part in (*later, self._first[layer])]
        if stride > 1:
            cells = stride, 0, 0, 0, stride, 0, *self._sizes[output], stages.EDGE
            parts.insert(0, np.array([cells], float))
        snaps = np.zeros(sum(map(len, parts)), bool)
        snaps[np.cumsum([len(part) for part in parts[:-1]], dtype=int) - 1] = True
        return np.concatenate(parts), snaps
