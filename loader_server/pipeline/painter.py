"""Carry out one view's plan: labels, images and masks go into the batch's arrays."""

import numpy as np

from loader_client import ops
from loader_client.protocol import untyped
from loader_server.kernels import colour, emit, masks, resample
from loader_server.pipeline.operations import labels
from loader_server.pipeline.outputs import SHARED_KEYS, Shapes, Spec
from loader_server.pipeline.pixels import Buffer
from loader_server.pipeline.plan import Adjustments, Arrays, Plan

_CANVASES = {key: Buffer() for key in untyped.PIXEL_KEYS}
_SPARE = np.empty(256, np.uint8)


class Painter:
    """`final` holds the arrays that the client gets. `work` adds those that are only a step on
    the way: labels that a plugin sees, classes before one-hot, floats before they are halved.
    """

    def __init__(
        self, spec: Spec, plan: Plan, stages: np.ndarray, shapes: Shapes, final: Arrays
    ) -> None:
        self.plan, self.stages, self.final, self.spec = plan, stages, final, spec
        program, count = plan.program, plan.count
        self.width, self.height = map(int, plan.sizes[:, 0])
        self.work = work = dict(final)
        for key, (dtype, shape) in shapes.items():
            large = key in (*untyped.PIXEL_KEYS, "mask", "heatmaps")
            if key not in final and large and (key == "heatmaps" or not program.has_plugins):
                continue
            if key == "mask" and program.find(ops.OneHotMask):
                work[key] = np.empty((count, self.height, self.width), np.int64)
            elif key == "label" and program.mixed_classes:
                work[key] = np.empty(count, np.int64)
            elif key == "image" and program.on_floats and dtype != "float32":
                size = count * int(np.prod(shape))
                work[key] = np.empty(size + 16, np.float32)[:size].reshape(count, *shape)
            elif key not in final:
                work[key] = np.empty((count, *shape), untyped.DTYPES[dtype])
        self._targets = {key: self._target(work[key]) for key in _CANVASES if key in work}
        self._canvases: Arrays = {}
        self._seen = {
            key: work[key] for key in work if key not in (*untyped.PIXEL_KEYS, "heatmaps")
        }
        self.is_direct = not plan.canvas_steps and not plan.target_changes
        if not self.is_direct:
            shape = (self.height, self.width, 4)
            size = self.height * self.width * 4
            self._canvases = {key: _CANVASES[key].get(size).reshape(shape) for key in self._targets}
            self._addresses = {key: canvas.ctypes.data for key, canvas in self._canvases.items()}
            self._spare = _SPARE.ctypes.data
            changes = np.array(plan.target_changes, np.int64).reshape(-1, 1)
            self._target_step = Adjustments(changes, np.zeros(changes.shape))
        self._fills = {
            key: fill if key == "mask" else fill[0] | fill[1] << 8 | fill[2] << 16
            for key, fill in program.fills.items()
        }

    def _target(self, images: np.ndarray) -> np.ndarray:
        program = self.plan.program
        dtype = "float32" if images.dtype == np.float32 else self.spec.pixel_type(program)
        targets = np.empty(len(images), emit.TARGET)
        kind, packed = untyped.PIXEL_TYPES.index(dtype), self.spec.channels_last
        targets[:] = 0, self.width, self.height, program.channels, kind, packed, program.affine
        targets["address"] = np.arange(len(images)) * images.strides[0] + images.ctypes.data
        return targets

    def start(self, fences: np.ndarray, mirror: np.ndarray) -> None:
        for key in SHARED_KEYS:
            if key in self.work:
                self.work[key][:] = self.plan.labels[key]
        labels.move(self.plan, fences, mirror, self.work)

    def draw_mask(self, sample: int, mask: np.ndarray, threshold: int) -> None:
        if "mask" in self.work:
            out = self.work["mask"][sample]
            masks.draw_mask(mask, self.stages[sample], out, self._fills["mask"], threshold)

    def draw(self, sources: Arrays, start: int, stop: int, progress: np.ndarray) -> None:
        """Several samples at once only if `is_direct`."""
        for key, targets in self._targets.items():
            canvas = 0 if self.is_direct else self._addresses[key]
            resample.draw(
                *(sources[key], self.stages, targets, start, stop, canvas, self._fills[key]),
                *(self.plan.program.filter_from, progress),
            )
        if self._canvases:
            self._colour(start)

    def _colour(self, sample: int) -> None:
        canvases, seen = self._canvases, self._seen
        if (target := canvases.get("target_image")) is not None:
            colour.adjust(target, self._target_step.changes, self._target_step.amounts, 0)
            rgb = target[..., : self.plan.program.channels]
            seen["target_image"] = np.lib.stride_tricks.as_strided(
                rgb, (self.plan.count, *rgb.shape), (0, *rgb.strides)
            )
        for step in self.plan.canvas_steps if "image" in canvases else ():
            if isinstance(step, Adjustments):
                colour.adjust(canvases["image"], step.changes, step.amounts, sample)
            else:
                step(canvases["image"], sample, seen)
        for key, address in self._addresses.items():
            emit.emit(self._targets[key], sample, address, self._spare)

    def finish(self) -> None:
        plan, work, final = self.plan, self.work, self.final
        if classes := plan.program.mixed_classes:
            mixed = (
                final["label"] if "label" in final else np.empty((plan.count, classes), np.float32)
            )
            labels.one_hot(work["label"], mixed)
            work["label"] = mixed
        if plan.float_steps:
            images = work.get("image")
            if images is None:
                # CutMix's labels depend on the size alone.
                images = np.zeros((plan.count, 1, self.height, self.width), np.float32)
            elif self.spec.channels_last:
                images = images.transpose(0, 3, 1, 2)
            for step in plan.float_steps if "image" in work or classes else ():
                step(images, work)
        if "image" in final and final["image"] is not work["image"]:
            halves, kind = final["image"], untyped.PIXEL_TYPES.index(self.spec.dtype)
            emit.to_half(halves.ctypes.data, work["image"].ctypes.data, halves.size, kind)
        if "mask" in final and final["mask"] is not work["mask"]:
            labels.one_hot(work["mask"], final["mask"])
        labels.finish(plan, work)
