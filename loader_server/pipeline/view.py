"""Carry out one view's plan: each field's kind writes its arrays, and then the steps run."""

from typing import NamedTuple

import numpy as np

from loader_client.protocol.fields import Field
from loader_server.fields.kind import Arrays, Geometry, LabelKind, PlaneKind
from loader_server.fields.table import AFFINE, INDEX
from loader_server.kernels import frames
from loader_server.pipeline import workspace
from loader_server.pipeline.arrangement import Size
from loader_server.pipeline.images import ImageWriter, scaled_stages
from loader_server.pipeline.overlay import Overlay
from loader_server.pipeline.plan import Outputs, Plan
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec


class View(NamedTuple):
    """A plan, with its layers as the kernels' stages: `drawn` for images, and `stages` for planes.

    `overlay` has its further layers, if any.
    """

    program: Program
    plan: Plan
    size: Size
    stages: np.ndarray
    drawn: np.ndarray
    overlay: Overlay | None


class ViewWriter:
    def __init__(self, spec: Spec, view: View, images: list[Field], outputs: Outputs) -> None:
        self._spec, self._view, self._outputs = spec, view, outputs
        self.is_direct = not view.plan.canvas_steps and view.overlay is None
        self._writers = [
            ImageWriter(
                field,
                spec,
                view.program,
                scaled_stages(field, view.plan.drawn or view.plan.layers, view.drawn),
                view.size,
                outputs.work[field.name],
                not self.is_direct,
                view.plan.is_bilinear,
            )
            for field in images
            if field.name in outputs.work
        ]
        self._canvases = {
            writer.field.name: writer.canvas
            for writer in self._writers
            if writer.canvas is not None
        }

    def write_labels(
        self, fields: list[tuple[Field, LabelKind]], labels: Arrays, mirror: np.ndarray
    ) -> None:
        plan, work = self._view.plan, self._outputs.work
        own = slice(plan.sizes.shape[1])
        geometry = Geometry(plan.layers.matrices[own], plan.layers.clips[own], plan.sizes, mirror)
        work[INDEX.name][:] = plan.layers.samples[own]
        frames.to_affine(geometry.matrices, work[AFFINE.name])
        for field, kind in fields:
            kind.write(field, labels, geometry, work)

    def write_plane(self, field: Field, kind: PlaneKind, plane: np.ndarray, sample: int) -> None:
        view = self._view
        if (out := self._outputs.work.get(field.name)) is not None:
            fill = view.program.fills[field.name]
            kind.write(field, plane, view.stages[sample], fill, out[sample])
            if view.overlay is not None:
                view.overlay.draw_plane(field, kind, out[sample], sample)

    def write_images(self, sources: Arrays, start: int, stop: int, progress: np.ndarray) -> None:
        """Several samples at once only if `is_direct`."""
        view, canvases = self._view, self._canvases
        for writer in self._writers:
            writer.draw(sources[writer.field.name], start, stop, progress)
            if view.overlay is not None:
                view.overlay.draw_image(writer, canvases[writer.field.name], start)
        if canvases:
            for step in view.plan.canvas_steps:
                step.apply(canvases, start, self._outputs)
            for writer in self._writers:
                writer.emit(start)

    def finish(self) -> None:
        plan, program, outputs = self._view.plan, self._view.program, self._outputs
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
