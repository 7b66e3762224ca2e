"""Write one image field of one view: straight into its array, or through a canvas for its steps."""

from collections import defaultdict

import numpy as np

from loader_client.protocol.fields import PIXEL_TYPES, Field
from loader_server.codecs.codec import Buffer
from loader_server.kernels import canvases, colour, emit, resample
from loader_server.kernels.records import SOURCE
from loader_server.kernels.stages import MODE, OPEN
from loader_server.pipeline.arrangement import pixel_type
from loader_server.pipeline.passes import Pass
from loader_server.pipeline.plan import Changes, Plan
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec

UNWATCHED = np.zeros(1, np.int64)
_CANVASES: dict[str, Buffer] = defaultdict(Buffer)
_SOURCE = Buffer()


def need_whole(changes: Changes) -> np.ndarray:
    """Return which samples have a change that goes by all of their image."""
    return np.isin(changes.kinds % colour.ROUNDED, colour.OF_ALL_PIXELS).max(axis=0)


def _canvas(buffer: Buffer, width: int, height: int) -> np.ndarray:
    return buffer.get(height * width * 4).reshape(height, width, 4)


class ImageWriter:
    """`addresses` say where each sample's image goes, whose type is `dtype`."""

    def __init__(
        self,
        field: Field,
        spec: Spec,
        program: Program,
        plan: Plan,
        addresses: np.ndarray,
        dtype: np.dtype,
    ) -> None:
        self.field, self._plan = field, plan
        name = "float32" if dtype == np.float32 else pixel_type(spec, program)
        form = program.channels, PIXEL_TYPES.index(name), spec.channels_last, program.level_terms
        self.targets = np.empty(len(addresses), emit.TARGET)
        self.targets[:] = 0, 0, 0, *form
        self.targets["address"] = addresses
        self.targets["width"], self.targets["height"] = plan.sizes * field.scale
        self._drawn = {id(each): self._targets_of(each) for each in (plan.first, *plan.later)}
        if (changes := plan.of_sources) is not None:
            self._is_coloured = changes.kinds.max(axis=0).tolist()
            self._needs_whole = need_whole(changes).tolist()
        # Apart, since drawing looks ahead to the next sample if that has a source.
        self._copies, self._canvases = np.zeros((2, len(addresses)), SOURCE)

    def _targets_of(self, own: Pass) -> np.ndarray:
        if not self._plan.canvas_steps:
            return self.targets
        targets = self.targets.copy()
        targets["width"], targets["height"] = own.sizes * self.field.scale
        return targets

    def canvas(self, own: Pass, sample: int) -> np.ndarray:
        """Return the field's one canvas, in the size that this pass gives the sample."""
        _, width, height, *_ = self._drawn[id(own)].item(sample)
        return _canvas(_CANVASES[self.field.name], width, height)

    def _draw(
        self,
        own: Pass,
        sources: np.ndarray,
        start: int,
        stop: int,
        canvas: int,
        progress: np.ndarray,
    ) -> None:
        arrays = sources, own.stages(self.field.scale), self._drawn[id(own)]
        fill, sampling = own.fills[start].get(self.field.name, 0), own.samplings[start]
        resample.draw(*arrays, start, stop, canvas, fill, *sampling.arguments, progress)

    def draw(
        self, sources: np.ndarray, start: int, stop: int, progress: np.ndarray, canvas: int = 0
    ) -> None:
        """Make the first pass, into the array or, for one sample, onto a canvas."""
        first, changes = self._plan.first, self._plan.of_sources
        if changes is None and first.is_uniform:
            self._draw(first, sources, start, stop, canvas, progress)
            return
        for at in range(start, stop):
            own = sources
            if changes is not None and self._is_coloured[at]:
                progress[0], own = at, self._coloured(sources, changes, at)
            self._draw(first, own, at, at + 1, canvas, progress)

    def recipe(self, blobs: np.ndarray, sample: int) -> bytes:
        """Return all that a sample's first pass depends on, which is not where its blob lies."""
        first, stages = self._plan.first, self._plan.first.stages(self.field.scale)[sample]
        fill, size = first.fills[sample].get(self.field.name), self.canvas(first, sample).shape
        changes = [part[:, sample].tolist() for part in self._plan.of_sources or ()]
        facts = blobs.item(sample)[1:-1], size, first.samplings[sample], fill, changes
        return repr(facts).encode() + stages[(stages[:, MODE] != OPEN).argmax() :].tobytes()

    def _coloured(self, sources: np.ndarray, changes: Changes, at: int) -> np.ndarray:
        """Return sources in which this sample's is a copy with the changes made."""
        first, own = self._plan.first, self._copies
        own[at : at + 2] = sources[at : at + 2]
        _, width, height, *_ = own.item(at)
        address = _SOURCE.get(width * height * 4).ctypes.data
        arrays = own, first.stages(), self._drawn[id(first)]
        support, needs_whole = first.samplings[at].support, self._needs_whole[at]
        width, height = canvases.from_source(*arrays, at, support, needs_whole, address)
        colour.adjust(_canvas(_SOURCE, width, height), *changes, at)
        canvases.to_source(address, address, width * height)
        return own

    def redraw(self, own: Pass, canvas: np.ndarray, sample: int) -> np.ndarray:
        """Make a later pass from the canvas, and return the new one."""
        (height, width, _), scale = canvas.shape, self.field.scale
        address = _SOURCE.get(width * height * 3).ctypes.data
        canvases.to_source(address, canvas.ctypes.data, width * height)
        self._canvases[sample] = address, width, height, 3 * width, 0, 0, scale, scale, 0, 0
        canvas = self.canvas(own, sample)
        self._draw(own, self._canvases, sample, sample + 1, canvas.ctypes.data, UNWATCHED)
        return canvas

    def emit(self, canvas: np.ndarray, sample: int) -> None:
        """Write the canvas into the array."""
        emit.emit(self.targets, sample, canvas.ctypes.data)
