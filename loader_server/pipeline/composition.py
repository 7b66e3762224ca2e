"""Put outputs together from patches: each layer is drawn only where it is seen."""

from collections.abc import Iterator, Sequence

import numpy as np

from loader_client.protocol.fields import Field
from loader_server.codecs.codec import Buffer
from loader_server.kernels import boxes, emit, frames, patches, planes, resample
from loader_server.kernels.records import SLACK
from loader_server.pipeline.images import UNWATCHED, ImageWriter
from loader_server.pipeline.passes import Pass
from loader_server.pipeline.pixels import Pixels, as_source
from loader_server.pipeline.plan import Layers

_EVERYWHERE = np.ones((1, 1), np.int32)
_BAND_BYTES = 1 << 18
_PATCHES = Buffer()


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
        first: Pass,
        layers: Layers,
        fields: Sequence[Field],
        may_approximate: bool,
    ) -> None:
        self.pixels, self.first, count = pixels, first, len(first.active)
        whole = np.zeros((len(layers.outputs), 4), np.int64)
        whole[:, 2:] = first.sizes.T[layers.outputs]
        bounds = boxes.covered(layers.matrices, layers.clips, whole)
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
        windows = frames.needs(self.stages[is_further], sizes, first.samplings[0].support)
        rows = pixels.store.rows(self.layers.samples[is_further])
        self.inputs = pixels.choose(rows, windows, fields, may_approximate)
        self._further = layers.matrices[seen[is_further]], layers.clips[seen[is_further]]

    def overlays(
        self, below: np.ndarray, output: int, scale: int
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each further layer's place in `inputs`, its stages, and an array to draw it into.

        What the layer covers of that array is then copied over the output's own.
        """
        origins = self.origins[self.starts[output] : self.starts[output + 1]]
        above, covered = np.empty_like(below), np.empty(below.shape[-2:], np.int32)
        for layer in origins[origins >= 0].tolist():
            matrices, clips = (part[layer : layer + 1] for part in self._further)
            (stages,) = frames.to_stages(matrices * scale, clips)
            yield layer, stages, above
            planes.draw_plane(_EVERYWHERE, stages, covered, 0, 0)
            np.copyto(below, above, where=covered == 1)


class Composer:
    """Draws one image field by a composition. `use` tells its buffers from other views'."""

    def __init__(self, composition: Composition, writer: ImageWriter, use: int) -> None:
        self._composition, self._writer, self._use = composition, writer, use
        self._field = field = writer.field
        self._fill = composition.first.fills[0].get(field.name, 0)
        self._sampling = composition.first.samplings[0].arguments
        layers = composition.layers
        self._stages = frames.to_stages(layers.matrices * field.scale, layers.clips)
        # As `patches.compose` takes them, with an output's patches end to end.
        places, outputs = composition.places * field.scale, layers.outputs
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

    def draw(self, own: np.ndarray, output: int, canvas: np.ndarray) -> None:
        """`own` are the sources of the outputs' own samples."""
        first = _PATCHES.get(self._room).ctypes.data
        patches.compose(canvas, self._fill, self._draw_patches(own, output, first), first, 0)

    def bands(self, own: np.ndarray, output: int, canvas: np.ndarray) -> Iterator[np.ndarray]:
        """A whole output a few rows at a time, which stay in the CPU's cache.

        Each band is written to the batch once the caller has changed it.
        """
        first, rows = _PATCHES.get(self._room).ctypes.data, _BAND_BYTES // canvas.strides[0] + 1
        places = self._draw_patches(own, output, first)
        for start in range(0, len(canvas), rows):
            band = canvas[: min(rows, len(canvas) - start)]
            patches.compose(band, self._fill, places, first, start)
            yield band
            emit.emit_band(self._writer.targets, output, band, start)

    def _draw_patches(self, own: np.ndarray, output: int, first: int) -> np.ndarray:
        """End to end from the address `first`. Returns their places."""
        composition, sources = self._composition, self._all_sources(own)
        arrays = sources, self._stages, self._targets
        start, stop = composition.starts[output : output + 2]
        for at in range(start, stop):
            if (origin := self._origins[at]) < 0:
                sources[at] = own[output]
            elif self._is_packed[at]:
                decoded = composition.pixels.decode(
                    composition.inputs, self._field, origin, self._use
                )
                sources[at] = as_source(decoded)
            place = first + self._offsets[at]
            resample.draw(*arrays, at, at + 1, place, patches.NOTHING, *self._sampling, UNWATCHED)
        return self._places[start:stop]
