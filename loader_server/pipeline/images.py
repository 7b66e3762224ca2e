"""Write one image field of one view: straight into its array, or through a canvas for its steps."""

from collections import defaultdict

import numpy as np

from loader_client.protocol.fields import PIXEL_TYPES, Field
from loader_server.codecs.codec import Buffer
from loader_server.kernels import emit, frames, resample
from loader_server.pipeline.arrangement import Size, pixel_type
from loader_server.pipeline.filters import FILTERS, Sampling
from loader_server.pipeline.plan import Layers
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec

_CANVASES: dict[str, Buffer] = defaultdict(Buffer)


def scaled_stages(field: Field, layers: Layers, stages: np.ndarray) -> np.ndarray:
    """The stages for a field whose output has `scale` pixels for each of the image's."""
    if field.scale == 1:
        return stages
    return frames.to_stages(layers.matrices * field.scale, layers.clips)


class ImageWriter:
    def __init__(
        self,
        field: Field,
        spec: Spec,
        program: Program,
        stages: np.ndarray,
        size: Size,
        images: np.ndarray,
        needs_canvas: bool,
        is_bilinear: np.ndarray | None,
    ) -> None:
        self.field, self.stages, self.program = field, stages, program
        width, height = size[0] * field.scale, size[1] * field.scale
        dtype = "float32" if images.dtype == np.float32 else pixel_type(spec, program)
        form = program.channels, PIXEL_TYPES.index(dtype), spec.channels_last, program.level_terms
        self.targets = np.empty(len(images), emit.TARGET)
        self.targets[:] = 0, width, height, *form
        self.targets["address"] = np.arange(len(images)) * images.strides[0] + images.ctypes.data
        self.canvas: np.ndarray | None = None
        self._address = 0
        if needs_canvas:
            self.canvas = _CANVASES[field.name].get(height * width * 4).reshape(height, width, 4)
            self._address = self.canvas.ctypes.data
        self._is_bilinear = is_bilinear

    def sampling(self, sample: int) -> Sampling:
        chains = self.program.sampling
        if self._is_bilinear is not None and self._is_bilinear[sample]:
            return Sampling(*FILTERS["bilinear"], chains.filter_from)
        return chains

    def draw(self, sources: np.ndarray, start: int, stop: int, progress: np.ndarray) -> None:
        """Several samples at once only without a canvas."""
        runs = [(start, stop, self.program.sampling)]
        if self._is_bilinear is not None:
            runs = [(at, at + 1, self.sampling(at)) for at in range(start, stop)]
        arrays, fill = (sources, self.stages, self.targets), self.program.fills[self.field.name]
        for first, last, sampling in runs:
            resample.draw(*arrays, first, last, self._address, fill, *sampling, progress)

    def clear_padding(self, width: int, height: int) -> None:
        """Fill the canvas right of and below an image of this size."""
        assert self.canvas is not None
        pixels, scale = self.canvas.view(np.int32), self.field.scale
        pixels[height * scale :] = pixels[:, width * scale :] = self.program.fills[self.field.name]

    def emit(self, sample: int) -> None:
        """From the canvas into the array."""
        emit.emit(self.targets, sample, self._address)
