"""Put outputs together from patches: each layer is drawn only where it is seen.

An output's *area* is the part of it that a plan's inner steps act on, or else all of it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from loader_client.protocol.fields import Field
from loader_server.codecs.codec import Buffer
from loader_server.fields.kind import PlaneKind
from loader_server.kernels import boxes, emit, frames, patches, planes, resample, stages
from loader_server.kernels.records import SLACK
from loader_server.pipeline.images import ImageWriter, scaled_stages
from loader_server.pipeline.pixels import Pixels, as_source
from loader_server.pipeline.plan import Layers, Plan

_EVERYWHERE = np.frombuffer(b"\1", np.uint8).reshape(1, 1)
_UNWATCHED = np.zeros(1, np.int64)
_BAND_BYTES = 1 << 18
_PATCHES = Buffer()
_AREAS: dict[str, Buffer] = defaultdict(Buffer)


def _areas(plan: Plan, layers: Layers) -> np.ndarray:
    """Left, top, right and bottom. A frame that is rotated in its output does not narrow it."""
    count = plan.sizes.shape[1]
    whole = np.zeros((count, 4), np.int64)
    whole[:, 2:] = plan.sizes.T
    if plan.inner is None:
        return whole
    matrices, fences = layers.matrices[:count], plan.inner.fences.copy()
    a, b, _, d, e, _ = matrices.T[..., None]
    own_a, own_b, _, own_d, own_e, _ = fences[..., :6].transpose(2, 0, 1)
    slants = np.abs(b * own_a - a * own_b) + np.abs(d * own_e - e * own_d)
    fences[slants > 1e-9 * np.abs(own_a * own_e - own_b * own_d), stages.MODE] = stages.OPEN
    return boxes.covered(matrices, fences, whole)


class Composition:
    """One view's patches, in the order of their outputs. `inputs` are the further layers'.

    Attributes:
        places: Each patch's left, top, width and height in its output.
        starts: The first patch of each output.
        origins: For each patch, its layer's place in `inputs`, or -1 for the output's own.
    """

    def __init__(
        self,
        pixels: Pixels,
        plan: Plan,
        fields: Sequence[Field],
        support: int,
        may_approximate: bool,
    ) -> None:
        self.pixels, count, layers = pixels, plan.sizes.shape[1], plan.drawn or plan.layers
        self.areas = _areas(plan, layers)
        self.has_layers = len(layers.outputs) > count
        bounds = self.areas[layers.outputs]
        if self.has_layers:
            bounds = boxes.covered(layers.matrices, layers.clips, bounds)
        seen = np.flatnonzero((bounds[:, 2:] > bounds[:, :2]).all(axis=1))
        seen = seen[layers.outputs[seen].argsort(kind="stable")]
        self.places = np.hstack([bounds[seen, :2], bounds[seen, 2:] - bounds[seen, :2]])
        self.layers = Layers._make(part[seen] for part in layers)
        self.layers.matrices[:, [2, 5]] -= self.places[:, :2]
        self.stages = frames.to_stages(self.layers.matrices, self.layers.clips)
        self.starts = self.layers.outputs.searchsorted(np.arange(count + 1)).tolist()
        is_further = seen >= count
        self.origins = np.where(is_further, is_further.cumsum() - 1, -1)
        sizes = self.places[is_further, 2:].T.astype(np.float64, order="C")
        windows = frames.needs(self.stages[is_further], sizes, support)
        rows = pixels.store.rows(self.layers.samples[is_further])
        pixels.store.check_unchanged(rows)
        self.inputs = pixels.choose(rows, windows, fields, may_approximate)
        further = seen[is_further]
        self._plane_stages = frames.to_stages(
            plan.layers.matrices[further], plan.layers.clips[further]
        )

    def draw_plane(self, field: Field, kind: PlaneKind, below: np.ndarray, output: int) -> None:
        """The further layers, over the output's own."""
        origins = self.origins[self.starts[output] : self.starts[output + 1]]
        above, covered = np.empty_like(below), np.empty(below.shape[-2:], np.int64)
        for layer in origins[origins >= 0].tolist():
            decoded = self.pixels.decode(self.inputs, field, layer, use=1)
            kind.write(field, decoded.pixels, self._plane_stages[layer], 0, above)
            planes.draw_plane(_EVERYWHERE, self._plane_stages[layer], covered, 0, 0)
            np.copyto(below, above, where=covered == 1)


class Composer:
    """Draws one image field by a composition. `use` tells its buffers from other views'."""

    def __init__(self, composition: Composition, writer: ImageWriter, use: int) -> None:
        self._composition, self._writer, self._use = composition, writer, use
        self._field = field = writer.field
        self._fill = writer.program.fills[field.name]
        self._stages = scaled_stages(field, composition.layers, composition.stages)
        self._areas = (composition.areas * field.scale).tolist()
        # As `patches.compose` takes them: in their areas, with an output's patches end to end.
        places, outputs = composition.places * field.scale, composition.layers.outputs
        places[:, :2] -= composition.areas[outputs, :2] * field.scale
        sizes = places[:, 2] * places[:, 3] * 4 + SLACK
        offsets = sizes.cumsum() - sizes
        offsets -= offsets[np.take(composition.starts, outputs)]
        self._places = np.column_stack([places, offsets])
        self._offsets, self._room = offsets.tolist(), int((offsets + sizes).max(initial=0))
        self._origins = composition.origins.tolist()
        self._targets = np.zeros(len(self._places), emit.TARGET)
        self._targets["width"], self._targets["height"] = composition.places.T[2:] * field.scale
        self._sources = np.empty(0)
        self._is_packed: list[bool] = []

    def _all_sources(self, own: np.ndarray) -> np.ndarray:
        """In one array, so that each patch fetches the next one's pixels ahead."""
        if not len(self._sources):
            composition = self._composition
            self._sources = own[composition.layers.outputs]
            blobs = composition.inputs.blobs[self._field.name]
            further = composition.pixels.sources(blobs, self._field, self._use)
            self._sources[composition.origins >= 0] = further
            self._is_packed = (self._sources["address"] == 0).tolist()
        return self._sources

    def draw_area(self, own: np.ndarray, output: int, canvas: np.ndarray) -> np.ndarray:
        """`own` are the sources of the outputs' own samples. The area may be `canvas` itself."""
        left, top, right, bottom = self._areas[output]
        area, shape = canvas, (bottom - top, right - left, 4)
        if shape != canvas.shape:
            area = _AREAS[self._field.name].get(shape[0] * shape[1] * 4).reshape(shape)
        if self._composition.has_layers:
            first = _PATCHES.get(self._room).ctypes.data
            places = self._draw_patches(own, output, first, patches.NOTHING)
            patches.compose(area, self._fill, places, first, 1, 0)
        else:  # Its one patch is the area.
            self._draw_patches(own, output, area.ctypes.data, self._fill)
        return area

    def bands(self, own: np.ndarray, output: int, canvas: np.ndarray) -> Iterator[np.ndarray]:
        """A whole output a few rows at a time, which stay in the CPU's cache.

        Each band is written to the batch once the caller has changed it.
        """
        first, rows = _PATCHES.get(self._room).ctypes.data, _BAND_BYTES // canvas.strides[0] + 1
        places = self._draw_patches(own, output, first, patches.NOTHING)
        for start in range(0, len(canvas), rows):
            band = canvas[: min(rows, len(canvas) - start)]
            patches.compose(band, self._fill, places, first, 1, start)
            yield band
            emit.emit_band(self._writer.targets, output, band, start)

    def _draw_patches(self, own: np.ndarray, output: int, first: int, fill: int) -> np.ndarray:
        """End to end from the address `first`. Returns their places."""
        composition, sources = self._composition, self._all_sources(own)
        arrays, sampling = (sources, self._stages, self._targets), self._writer.sampling(output)
        start, stop = composition.starts[output : output + 2]
        for at in range(start, stop):
            if (origin := self._origins[at]) < 0:
                sources[at] = own[output]
            elif self._is_packed[at]:
                decoded = composition.pixels.decode(
                    composition.inputs, self._field, origin, self._use
                )
                sources[at] = as_source(decoded)
            resample.draw(
                *arrays, at, at + 1, first + self._offsets[at], fill, *sampling, _UNWATCHED
            )
        return self._places[start:stop]

    def paste_area(self, area: np.ndarray, output: int, canvas: np.ndarray) -> None:
        if area is not canvas:
            place = np.array([[*self._areas[output][:2], area.shape[1], len(area), 0]])
            patches.compose(canvas, self._fill, place, area.ctypes.data, 0, 0)
