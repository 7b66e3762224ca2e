"""Draw a plan's further layers over their outputs' own."""

from collections.abc import Sequence

import numpy as np

from loader_client.protocol.fields import Field
from loader_server.codecs.codec import Buffer
from loader_server.fields.kind import PlaneKind
from loader_server.kernels import frames, planes, resample
from loader_server.pipeline.images import ImageWriter, scaled_stages
from loader_server.pipeline.pixels import Pixels, as_source
from loader_server.pipeline.plan import Layers, Plan

# A drawn pixel's spare byte is 0 or repeats its blue, so this fill is no pixel of any image.
_NOTHING = 1 << 24
_EVERYWHERE = np.frombuffer(b"\1", np.uint8).reshape(1, 1)
_CANVAS = Buffer()


class Overlay:
    def __init__(self, pixels: Pixels, plan: Plan, fields: Sequence[Field], support: int) -> None:
        self._pixels = pixels
        self._layers = layers = Layers._make(part[plan.sizes.shape[1] :] for part in plan.layers)
        stages = frames.to_stages(layers.matrices, layers.clips)
        self._stages = {field.name: scaled_stages(field, layers, stages) for field in fields}
        windows = frames.needs(stages, plan.sizes.take(layers.outputs, axis=1), support)
        self.inputs = pixels.choose(pixels.store.rows(layers.samples), windows, fields)

    def _layers_of(self, output: int) -> list[int]:
        return np.flatnonzero(self._layers.outputs == output).tolist()

    def draw_image(self, writer: ImageWriter, canvas: np.ndarray, output: int) -> None:
        field, program, below = writer.field, writer.program, canvas.view(np.int32)
        above = _CANVAS.get(canvas.size).view(np.int32).reshape(below.shape)
        for layer in self._layers_of(output):
            blobs = self.inputs.blobs[field.name][layer : layer + 1]
            sources = self._pixels.sources(blobs, field, use=1)
            if not sources["address"][0]:
                sources[0] = as_source(self._pixels.decode(self.inputs, field, layer, use=1))
            resample.draw(
                sources,
                self._stages[field.name][layer : layer + 1],
                writer.targets[output : output + 1],
                *(0, 1, above.ctypes.data, _NOTHING, *program.sampling),
                np.zeros(1, np.int64),
            )
            np.copyto(below, above, where=above != _NOTHING)

    def draw_plane(self, field: Field, kind: PlaneKind, below: np.ndarray, output: int) -> None:
        above, covered = np.empty_like(below), np.empty(below.shape[-2:], np.int64)
        for layer in self._layers_of(output):
            stages = self._stages[field.name][layer]
            decoded = self._pixels.decode(self.inputs, field, layer, use=1)
            kind.write(field, decoded.pixels, stages, 0, above)
            planes.draw_plane(_EVERYWHERE, stages, covered, 0, 0)
            np.copyto(below, above, where=covered == 1)
