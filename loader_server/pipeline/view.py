"""Carry out one view's plan: each field's kind writes its arrays, and then the steps run."""

from typing import NamedTuple

import numpy as np

from loader_client.protocol.fields import Field
from loader_server.fields.kind import Arrays, LabelKind, PlaneKind
from loader_server.fields.table import AFFINE, IMAGE_SIZE, INDEX
from loader_server.kernels import frames
from loader_server.pipeline import workspace
from loader_server.pipeline.arrangement import Room, Size
from loader_server.pipeline.boxes import Placed
from loader_server.pipeline.composition import Composer, Composition
from loader_server.pipeline.images import ImageWriter, scaled_stages
from loader_server.pipeline.operations.colour import is_pixelwise
from loader_server.pipeline.plan import Outputs, Plan
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec


class View(NamedTuple):
    """A plan, with its layers as the kernels' stages: `drawn` for images, and `stages` for planes.

    `composition` is there if outputs are made of patches, and `boxes` if the data has them.
    """

    program: Program
    plan: Plan
    size: Size
    stages: np.ndarray
    drawn: np.ndarray
    composition: Composition | None
    boxes: Placed | None

    @property
    def room(self) -> Room:
        return Room(self.size, self.boxes.most if self.boxes else 0)


class ViewWriter:
    def __init__(
        self, spec: Spec, view: View, images: list[Field], outputs: Outputs, number: int = 0
    ) -> None:
        self._spec, self._view, self._outputs = spec, view, outputs
        self.is_direct = not view.plan.canvas_steps and view.composition is None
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
        self._composers = {
            writer.field.name: Composer(view.composition, writer, use=1 + number)
            for writer in self._writers
            if view.composition
        }
        plan = view.plan
        is_plain = plan.inner is None and plan.unpadded is None and len(self._composers) == 1
        self._is_banded = is_plain and all(map(is_pixelwise, plan.canvas_steps))

    def write_labels(
        self, fields: list[tuple[Field, LabelKind]], labels: Arrays, mirror: np.ndarray
    ) -> None:
        plan, work = self._view.plan, self._outputs.work
        geometry = plan.geometry(mirror)
        work[INDEX.name][:] = plan.layers.samples[: len(geometry.matrices)]
        if plan.unpadded is not None:
            work[IMAGE_SIZE.name][:] = plan.unpadded[::-1].T
        if self._view.boxes:
            self._view.boxes.write(work)
        frames.to_affine(geometry.matrices, work[AFFINE.name])
        for field, kind in fields:
            kind.write(field, labels, geometry, work)

    def write_plane(self, field: Field, kind: PlaneKind, plane: np.ndarray, sample: int) -> None:
        view = self._view
        if (out := self._outputs.work.get(field.name)) is not None:
            fill = view.program.fills[field.name]
            kind.write(field, plane, view.stages[sample], fill, out[sample])
            if view.composition is not None:
                view.composition.draw_plane(field, kind, out[sample], sample)

    def write_images(self, sources: Arrays, start: int, stop: int, progress: np.ndarray) -> None:
        """Several samples at once only if `is_direct`."""
        plan, canvases = self._view.plan, self._canvases
        if self._is_banded:
            ((name, composer),) = self._composers.items()
            for band in composer.bands(sources[name], start, canvases[name]):
                for step in plan.canvas_steps:
                    step.apply({name: band}, start, self._outputs)
            return
        if self._composers:
            self._compose(sources, start)
        else:
            for writer in self._writers:
                writer.draw(sources[writer.field.name], start, stop, progress)
        if canvases:
            for step in plan.canvas_steps:
                step.apply(canvases, start, self._outputs)
            for writer in self._writers:
                if plan.canvas_steps and plan.unpadded is not None:
                    writer.clear_padding(*plan.unpadded[:, start].astype(int))
                writer.emit(start)

    def _compose(self, sources: Arrays, sample: int) -> None:
        inner, canvases = self._view.plan.inner, self._canvases
        areas = {
            name: composer.draw_area(sources[name], sample, canvases[name])
            for name, composer in self._composers.items()
        }
        if inner and all(area.size for area in areas.values()):
            for step in inner.steps:
                step.apply(areas, sample, self._outputs)
        for name, composer in self._composers.items():
            composer.paste_area(areas[name], sample, canvases[name])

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
