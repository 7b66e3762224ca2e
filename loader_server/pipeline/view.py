"""Carry out one view's plan: each field's kind writes its arrays, and then the steps run."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from loader_client import ops
from loader_client.protocol.changes import Change, Erase, Patch, Rectangle
from loader_client.protocol.fields import IMAGE, Field
from loader_server.codecs.codec import Decoded
from loader_server.fields.kind import Arrays, LabelKind, PlaneKind
from loader_server.fields.table import AFFINE, IMAGE_SIZE, INDEX
from loader_server.kernels import frames, planes
from loader_server.pipeline import workspace
from loader_server.pipeline.arrangement import Room, Size, pixel_type
from loader_server.pipeline.bands import BandWriter
from loader_server.pipeline.boxes import Placed
from loader_server.pipeline.composition import Composer, Composition
from loader_server.pipeline.images import UNWATCHED, ImageWriter
from loader_server.pipeline.operations.colour import is_pixelwise
from loader_server.pipeline.passes import Pass
from loader_server.pipeline.pixels import Inputs
from loader_server.pipeline.plan import Outputs, Plan
from loader_server.pipeline.program import Program
from loader_server.pipeline.results import ResultCache, are_worth_keeping
from loader_server.pipeline.spec import Spec

_SMALL = 128 * 128


class View(NamedTuple):
    """A plan. `composition` is there if outputs are made of patches, and `boxes` if any exist."""

    program: Program
    plan: Plan
    size: Size
    composition: Composition | None
    boxes: Placed | None

    @property
    def room(self) -> Room:
        return Room(self.size, self.boxes.most if self.boxes else 0)


def _bits(plane: np.ndarray) -> np.ndarray:
    plane = plane.reshape(plane.shape[-2:])
    return plane.view(np.int32) if plane.dtype == np.float32 else plane


def write_plane(
    view: View, field: Field, kind: PlaneKind, plane: np.ndarray, sample: int, out: np.ndarray
) -> None:
    """Take a mask or a depth map through the same passes as its image."""
    passes = [each for each in (view.plan.first, *view.plan.later) if each.active[sample]]
    for own in passes:
        shape = *out.shape[:-2], *own.sizes[::-1, sample].astype(int) * field.scale
        drawn = out if own is passes[-1] else np.empty(shape, out.dtype)
        stages, fill = own.plane_stages(field.scale)[sample], own.fills[sample].get(field.name, 0)
        if own is not passes[0]:
            planes.draw_plane(_bits(plane).astype(np.int32), stages, _bits(drawn), fill, 0)
        else:
            kind.write(field, plane, stages, fill, drawn)
            if (mosaic := view.composition) is not None:
                for layer, stages, above in mosaic.overlays(drawn, sample, field.scale):
                    theirs = mosaic.pixels.decode(mosaic.inputs, field, layer, use=1)
                    kind.write(field, theirs.pixels, stages, 0, above)
        plane = drawn


class ViewWriter:
    """`fields` are the pictures and the rasters that are read."""

    def __init__(
        self, spec: Spec, view: View, fields: list[Field], outputs: Outputs, number: int = 0
    ) -> None:
        self._spec, self._view, self._outputs, plan = spec, view, outputs, view.plan
        # Rows of floats that fill no whole cache lines are written sooner from a canvas.
        width, height = view.size
        is_ragged = (
            width % 16 and width * height > _SMALL and pixel_type(spec, view.program) == "float32"
        )
        is_ragged = is_ragged and any(field.kind == IMAGE for field in fields)
        self.is_direct = not (plan.canvas_steps or view.composition or is_ragged)
        self._writers: dict[str, ImageWriter] = {}
        self._of_bands: dict[str, BandWriter] = {}
        self._pictures = [x for x in fields if x.is_picture and x.name in outputs.work]
        for field in (field for field in fields if field.name in outputs.work):
            out = outputs.work[field.name]
            if field.kind != IMAGE:
                normalize = view.program.normalize if field.is_picture else None
                planar = self._planar(field.name) if field.is_picture else out
                self._of_bands[field.name] = BandWriter(
                    field, plan, view.composition, normalize, planar
                )
            else:
                addresses = np.arange(len(out)) * out.strides[0] + out.ctypes.data
                writer = ImageWriter(field, spec, view.program, plan, addresses, out.dtype)
                self._writers[field.name] = writer
        self._composers = {
            name: Composer(view.composition, writer, use=1 + number)
            for name, writer in self._writers.items()
            if view.composition
        }
        is_plain = plan.unpadded is None and len(self._composers) == len(self._pictures) == 1
        self._is_banded = is_plain and all(map(is_pixelwise, plan.canvas_steps))

    def _planar(self, name: str) -> np.ndarray:
        """Return a picture's array as `[B, C, H, W]`."""
        images = self._outputs.work[name]
        return images.transpose(0, 3, 1, 2) if self._spec.channels_last else images

    def write_labels(self, fields: list[tuple[Field, LabelKind]], labels: Arrays) -> None:
        plan, work = self._view.plan, self._outputs.work
        geometry = plan.own_geometry
        work[INDEX.name][:] = plan.samples
        if plan.unpadded is not None:
            work[IMAGE_SIZE.name][:] = plan.unpadded[::-1].T
        if self._view.boxes:
            self._view.boxes.write(work, self._view.program.mask_stride)
        frames.to_affine(geometry.matrices, work[AFFINE.name])
        for field, kind in fields:
            kind.write(field, labels, geometry, work)

    def write_plane(self, field: Field, kind: PlaneKind, plane: np.ndarray, sample: int) -> None:
        if (out := self._outputs.work.get(field.name)) is not None:
            write_plane(self._view, field, kind, plane, sample, out[sample])

    def write_bands(self, decoded: Mapping[str, Decoded], sample: int) -> None:
        """Write the rasters, and the deep pictures unless `write_images` has steps for them."""
        for name, writer in self._of_bands.items():
            if self.is_direct or not writer.field.is_picture:
                writer.write(decoded[name], sample)

    def write_images(
        self,
        sources: Arrays,
        start: int,
        stop: int,
        progress: np.ndarray,
        decoded: Mapping[str, Decoded],
    ) -> None:
        """Several samples at once only if `is_direct`. Else `decoded` has the deep pictures."""
        plan, writers = self._view.plan, self._writers
        if self.is_direct:
            for name, writer in writers.items():
                writer.draw(sources[name], start, stop, progress)
            return
        canvases = {name: writer.canvas(plan.first, start) for name, writer in writers.items()}
        for name, canvas in canvases.items():
            if self._is_banded:
                for band in self._composers[name].bands(sources[name], start, canvas):
                    self._run_steps({name: band}, start)
                return
            if self._composers:
                self._composers[name].draw(sources[name], start, canvas)
            else:
                writers[name].draw(sources[name], start, stop, progress, canvas.ctypes.data)
        for name, deep in self._of_bands.items():
            if deep.field.is_picture:
                canvases[name] = deep.first_pass(decoded[name], start)
        if canvases:
            self._run_steps(canvases, start)
        for name, canvas in canvases.items():
            if plan.unpadded is not None and self._view.program.has_plugins:
                self._restore_padding(name, canvas, start)
            self._writer_of(name).emit(canvas, start)

    def write_kept(
        self, kept: ResultCache, inputs: Inputs, sample: int, read: Callable[[Field], np.ndarray]
    ) -> None:
        """Write a sample's images from the cache. For a miss, `read` decodes a field's source."""

        def draw(writer: ImageWriter, canvas: np.ndarray) -> None:
            writer.draw(read(writer.field), sample, sample + 1, UNWATCHED, canvas.ctypes.data)

        canvases = {}
        for name, writer in self._writers.items():
            canvas = canvases[name] = writer.canvas(self._view.plan.first, sample)
            blobs, sizes = inputs.blobs[name], self._view.plan.first.sizes
            if are_worth_keeping(blobs[sample, ...], sizes[:, sample]):
                recipe = writer.recipe(blobs, sample)
                kept.fill(canvas, recipe, functools.partial(draw, writer, canvas))
            else:
                draw(writer, canvas)
        self._run_steps(canvases, sample)
        for name, canvas in canvases.items():
            self._writers[name].emit(canvas, sample)

    def _writer_of(self, name: str) -> ImageWriter | BandWriter:
        return self._writers.get(name) or self._of_bands[name]

    def _run_steps(self, canvases: Arrays, sample: int) -> None:
        for step in self._view.plan.canvas_steps:
            if not isinstance(step, Pass):
                step.apply(canvases, sample, self._outputs)
            elif step.active[sample]:
                for name, canvas in canvases.items():
                    canvases[name] = self._writer_of(name).redraw(step, canvas, sample)

    def _padding(self, name: str, sample: int) -> list[Rectangle]:
        """Return what `PadToBatch` has added below a picture, and to its right."""
        assert (unpadded := self._view.plan.unpadded) is not None
        sizes = np.array([unpadded[:, sample], self._view.size], int)
        (width, height), (right, bottom) = (sizes * self._writer_of(name).field.scale).tolist()
        sides = (0, height, right, bottom), (width, 0, right, height)
        return [side for side in sides if side[0] < side[2] and side[1] < side[3]]

    def _restore_padding(self, name: str, canvas: np.ndarray, sample: int) -> None:
        """A plugin and the steps after it act on the padded canvas."""
        program = self._view.program
        pad = next(op for op in program.chain if isinstance(op, ops.PadToBatch))
        rows = canvas.view(np.int32) if canvas.itemsize == 1 else canvas
        for left, top, right, bottom in self._padding(name, sample):
            rows[top:bottom, left:right] = program.fills[id(pad)].get(name, 0)

    def finish(self) -> dict[str, list[Change]]:
        """Run the steps for the whole batch, and return the changes that are left to the client."""
        plan, program, outputs = self._view.plan, self._view.program, self._outputs
        names = [field.name for field in self._pictures]
        for name in names if program.pads_floats else ():
            samples = range(len(plan.samples))
            patches = [Patch(x, side) for x in samples for side in self._padding(name, x)]
            outputs.change(name, self._planar(name), Erase(patches, offsets=(0.0,)))
        for float_step in plan.float_steps:
            float_step.apply({x: self._planar(x) for x in names if x in program.inputs}, outputs)
        for name in names:
            if outputs.final.get(name, floats := outputs.work[name]) is not floats:
                workspace.narrow(floats, outputs.final[name], self._spec.dtype)
        for label_step in plan.label_steps:
            label_step.apply(outputs)
        return outputs.deferred
