"""Carry out one view's plan: each field's kind writes its arrays, and then the steps run."""

from typing import NamedTuple

import numpy as np

from loader_client import ops
from loader_client.protocol.fields import Field
from loader_server.fields.kind import Arrays, LabelKind, PlaneKind
from loader_server.fields.table import AFFINE, IMAGE_SIZE, INDEX
from loader_server.kernels import frames, planes
from loader_server.pipeline import workspace
from loader_server.pipeline.arrangement import Room, Size, pixel_type
from loader_server.pipeline.boxes import Placed
from loader_server.pipeline.composition import Composer, Composition
from loader_server.pipeline.images import ImageWriter
from loader_server.pipeline.operations.colour import is_pixelwise
from loader_server.pipeline.passes import Pass
from loader_server.pipeline.plan import Outputs, Plan
from loader_server.pipeline.program import Program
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
    return plane.reshape(plane.shape[-2:]).view(f"i{plane.itemsize}")


def write_plane(
    view: View, field: Field, kind: PlaneKind, plane: np.ndarray, sample: int, out: np.ndarray
) -> None:
    """Take a mask or a depth map through the same passes as its image."""
    passes = [each for each in (view.plan.first, *view.plan.later) if each.active[sample]]
    for own in passes:
        shape = *out.shape[:-2], *own.sizes[::-1, sample].astype(int)
        drawn = out if own is passes[-1] else np.empty(shape, out.dtype)
        stages, fill = own.plane_stages[sample], own.fills[sample].of(field.name)
        if own is not passes[0]:
            planes.draw_plane(_bits(plane).astype(np.int32), stages, _bits(drawn), fill, 0)
        else:
            kind.write(field, plane, stages, fill, drawn)
            if view.composition is not None:
                view.composition.draw_plane(field, kind, drawn, sample)
        plane = drawn


class ViewWriter:
    def __init__(
        self, spec: Spec, view: View, images: list[Field], outputs: Outputs, number: int = 0
    ) -> None:
        self._spec, self._view, self._outputs, plan = spec, view, outputs, view.plan
        # Rows of floats that fill no whole cache lines are written sooner from a canvas.
        width, height = view.size
        is_ragged = (
            width % 16 and width * height > _SMALL and pixel_type(spec, view.program) == "float32"
        )
        self.is_direct = not (plan.canvas_steps or view.composition or is_ragged)
        self._writers: dict[str, ImageWriter] = {}
        for field in images:
            if (out := outputs.work.get(field.name)) is not None:
                addresses = np.arange(len(out)) * out.strides[0] + out.ctypes.data
                writer = ImageWriter(field, spec, view.program, plan, addresses, out.dtype)
                self._writers[field.name] = writer
        self._composers = {
            name: Composer(view.composition, writer, use=1 + number)
            for name, writer in self._writers.items()
            if view.composition
        }
        is_plain = plan.unpadded is None and len(self._composers) == 1
        self._is_banded = is_plain and all(map(is_pixelwise, plan.canvas_steps))

    def write_labels(
        self, fields: list[tuple[Field, LabelKind]], labels: Arrays, mirror: np.ndarray
    ) -> None:
        plan, work = self._view.plan, self._outputs.work
        geometry = plan.geometry(mirror)
        work[INDEX.name][:] = plan.samples
        if plan.unpadded is not None:
            work[IMAGE_SIZE.name][:] = plan.unpadded[::-1].T
        if self._view.boxes:
            self._view.boxes.write(work)
        frames.to_affine(geometry.matrices, work[AFFINE.name])
        for field, kind in fields:
            kind.write(field, labels, geometry, work)

    def write_plane(self, field: Field, kind: PlaneKind, plane: np.ndarray, sample: int) -> None:
        if (out := self._outputs.work.get(field.name)) is not None:
            write_plane(self._view, field, kind, plane, sample, out[sample])

    def write_images(self, sources: Arrays, start: int, stop: int, progress: np.ndarray) -> None:
        """Several samples at once only if `is_direct`."""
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
        if canvases:
            self._run_steps(canvases, start)
        for name, canvas in canvases.items():
            if plan.unpadded is not None and self._view.program.has_plugins:
                self._restore_padding(name, canvas, start)
            writers[name].emit(canvas, start)

    def _run_steps(self, canvases: Arrays, sample: int) -> None:
        for step in self._view.plan.canvas_steps:
            if not isinstance(step, Pass):
                step.apply(canvases, sample, self._outputs)
            elif step.active[sample]:
                for name, canvas in canvases.items():
                    canvases[name] = self._writers[name].redraw(step, canvas, sample)

    def _fill_padding(self, name: str, rows: np.ndarray, sample: int, fill: int) -> None:
        assert (unpadded := self._view.plan.unpadded) is not None
        width, height = unpadded[:, sample].astype(int) * self._writers[name].field.scale
        rows[height:] = rows[:, width:] = fill

    def _restore_padding(self, name: str, canvas: np.ndarray, sample: int) -> None:
        """A plugin and the steps after it act on the padded canvas."""
        program = self._view.program
        pad = next(op for op in program.chain if isinstance(op, ops.PadToBatch))
        self._fill_padding(name, canvas.view(np.int32), sample, program.fills[id(pad)].of(name))

    def finish(self) -> None:
        plan, program, outputs = self._view.plan, self._view.program, self._outputs
        for name in self._writers if program.pads_floats else ():
            for sample, image in enumerate(outputs.work[name]):
                rows = image if self._spec.channels_last else image.transpose(1, 2, 0)
                self._fill_padding(name, rows, sample, 0)
        name = program.written[0].name
        images = outputs.work.get(name)
        if plan.float_steps and (images is not None or program.mixed_classes):
            if images is None:  # CutMix's labels depend on the size alone.
                floats = np.zeros((plan.sizes.shape[1], 1, *outputs.size[::-1]), np.float32)
            else:
                floats = images.transpose(0, 3, 1, 2) if self._spec.channels_last else images
            for float_step in plan.float_steps:
                float_step.apply(floats, outputs)
        if images is not None and outputs.final.get(name, images) is not images:
            workspace.narrow(images, outputs.final[name], self._spec.dtype)
        for label_step in plan.label_steps:
            label_step.apply(outputs)
