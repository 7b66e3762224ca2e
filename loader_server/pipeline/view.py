"""One view of a planned batch: its checked plan, and what that reads of each sample."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from loader_client.protocol import limits
from loader_server.kernels import boxes, colour, frames, planes
from loader_server.pipeline.arrangement import Room, Size
from loader_server.pipeline.objects import PlacedObjects
from loader_server.pipeline.passes import Pass
from loader_server.pipeline.pixels import Inputs
from loader_server.pipeline.planner import CanvasStep, Layers, Planner, size_text
from loader_server.pipeline.program import Program

# It gives the inputs of some samples, from their numbers in the store and their windows.
Read = Callable[[np.ndarray, np.ndarray], Inputs]
_EVERYWHERE = np.ones((1, 1), np.int32)


class Composition:
    """The patches of a mosaic, which are the parts of its layers that are seen, by their outputs.

    Attributes:
        places: Each patch's left, top, width and height in its output.
        starts: The first patch of each output.
        origins: For each patch, its layer's place in `inputs`, or -1 for the output's own.
    """

    def __init__(self, first: Pass, layers: Layers, read: Read) -> None:
        count, whole = len(first.active), np.zeros((len(layers.outputs), 4), np.int64)
        whole[:, 2:] = first.sizes.T[layers.outputs]
        bounds = boxes.covered(layers.matrices, layers.fences, whole)
        seen = np.flatnonzero((bounds[:, 2:] > bounds[:, :2]).all(axis=1))
        seen = seen[layers.outputs[seen].argsort(kind="stable")]
        self.outputs, is_further = layers.outputs[seen], seen >= count
        self._matrices, self._fences = layers.matrices[seen], layers.fences[seen]
        self.places = np.hstack([bounds[seen, :2], bounds[seen, 2:] - bounds[seen, :2]])
        self.starts = self.outputs.searchsorted(np.arange(count + 1)).tolist()
        self.origins = np.where(is_further, is_further.cumsum() - 1, -1)
        sizes = self.places[is_further, 2:].T.astype(np.float64, order="C")
        windows = frames.needs(self.stages(1)[is_further], sizes, first.samplings[0].support)
        self.inputs = read(layers.samples[seen[is_further] - count], windows)

    def stages(self, scale: int) -> np.ndarray:
        """Return the stages that draw each patch on its own."""
        matrices = self._matrices.copy()
        matrices[:, [2, 5]] -= self.places[:, :2]
        return frames.to_stages(matrices * scale, self._fences)

    def overlays(
        self, below: np.ndarray, output: int, scale: int
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each further layer's place in `inputs`, its stages, and an array to draw it into.

        What the layer covers of that array is then copied over `below`.
        """
        patches = slice(*self.starts[output : output + 2])
        all_stages = frames.to_stages(self._matrices[patches] * scale, self._fences[patches])
        above, covered = np.empty_like(below), np.empty(below.shape[-2:], np.int32)
        for origin, stages in zip(self.origins[patches].tolist(), all_stages, strict=True):
            if origin >= 0:
                yield origin, stages, above
                planes.draw_plane(_EVERYWHERE, stages, covered, 0, 0)
                np.copyto(below, above, where=covered == 1)


class View:
    """A finished plan, and what follows from it.

    Attributes:
        first: The pass that reads the store. The later ones stand among the `steps`.
        is_fixed: No op drew a random number, and no sample depends on the rest of its batch.
        needs_whole: Which samples have a change of `of_sources` that goes by all of their image.
    """

    def __init__(self, program: Program, plan: Planner, size: Size, read: Read) -> None:
        self.program, self.plan, self.size = program, plan, size
        self.passes, self.geometry = plan.passes(), plan.geometry()
        self.steps: list[CanvasStep | Pass] = []
        for number, drawing in enumerate(self.passes):
            _check_numbers(plan, drawing)
            self.steps += [drawing, *plan.steps_after[number]]
        self.first = first = self.passes[0]
        self.steps, self.is_fixed = self.steps[1:], not plan.draws and plan.unpadded is None
        self.composition = None
        if plan.further_layers:
            self.composition = Composition(first, plan.layers(first.matrices, first.fences), read)
        if plan.of_sources:
            changes = plan.of_sources[0] % colour.ROUNDED
            self.needs_whole = np.isin(changes, colour.OF_ALL_PIXELS).max(axis=0)
        self.objects = plan.scene and PlacedObjects(plan.scene, self.geometry, plan.routes())
        self.room = Room(size, self.objects.most if self.objects else 0)

    def windows(self) -> np.ndarray:
        """Return the numbers of a `SourceWindow` for each sample."""
        first = self.first
        samplings = first.samplings[:1] if first.is_uniform else first.samplings
        windows = frames.needs(first.stages(), first.sizes, 0)
        windows[:, 6] = [sampling.support for sampling in samplings]
        # A filter that does not average reads single pixels, which no shrunk copy has.
        if any(picks := [sampling.filter_from == np.inf for sampling in samplings]):
            np.minimum(windows[:, 4:6], 1, out=windows[:, 4:6], where=np.array(picks)[:, None])
        if self.plan.of_sources and (is_whole := self.needs_whole).any():
            windows[is_whole, :2], windows[is_whole, 2:4] = 0, first.fences[is_whole, -1, 6:8]
        return windows


def joint_windows(views: Sequence[View]) -> np.ndarray:
    """Return for each sample a window that serves all views."""
    of_views = [view.windows() for view in views]
    if len(views) == 1:
        return of_views[0]
    windows, most = np.min(of_views, axis=0), np.max(of_views, axis=0)
    windows[:, 2:4] = most[:, 2:4]
    windows[:, 6] = most[:, 6] * (most[:, 4:6] / windows[:, 4:6]).max(axis=1)
    return windows


def _check_numbers(plan: Planner, drawing: Pass) -> None:
    """Refuse numbers that the kernels cannot turn into addresses. NaN fails these checks too."""
    largest = np.abs(drawing.stages()).max(axis=(1, 2)) + np.abs(drawing.matrices).max(axis=1)
    plan.refuse(~(largest < 1e12), lambda _: "the ops scale it beyond reason. Check its labels.")
    text = "the ops make it {} on the way, past the limit of 200 megapixels. Shrink it earlier."
    fits = drawing.sizes[0] * drawing.sizes[1] <= limits.IMAGE_PIXELS
    plan.refuse(~fits, lambda sample: text.format(size_text(drawing.sizes, sample)))


def one_size(plan: Planner, scale: int) -> Size:
    """Return the size that all outputs share. The largest field is `scale` times as large."""
    sizes, name_of = plan.sizes, plan.name_of or str
    plan.refuse(
        (sizes != sizes[:, :1]).any(axis=0),
        lambda sample: (
            f"the ops leave it at {size_text(sizes, sample)}, and {name_of(0)} at "
            f"{size_text(sizes, 0)}. A batch needs one size: end the geometry with CenterCrop, "
            "Resize((height, width)), Letterbox or PadToBatch, or use batch_size=1."
        ),
    )
    target = f" and its target at {scale} times that" if scale > 1 else ""
    text = f"{target}, past the limit of {limits.OUTPUT_SIDE} pixels for an output side. Resize it."
    is_large = sizes.max(axis=0) * scale > limits.OUTPUT_SIDE
    plan.refuse(is_large, lambda sample: f"the ops leave it at {size_text(sizes, sample)}{text}")
    return int(sizes[0, 0]), int(sizes[1, 0])
