"""Each colour op as steps on the canvas."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from loader_client import ops
from loader_server.fields.kind import Arrays
from loader_server.kernels import blur, colour
from loader_server.pipeline.operations import deep_colour
from loader_server.pipeline.plan import Outputs
from loader_server.pipeline.planner import Number, Planner, between

_JITTERS = {
    "brightness": colour.BRIGHTNESS,
    "contrast": colour.CONTRAST,
    "saturation": colour.SATURATION,
    "hue": colour.HUE,
}
_WAYS = {"floats": colour.ROUNDED, "cut_grey": colour.OF_TENSORS}
_CHANNEL_ORDERS = np.array(list(itertools.permutations(range(3)))) @ (1, 3, 9)
# The ops that make one change with a probability, and the argument that has its amount.
SOMETIMES: dict[type[ops.Op], tuple[int, str]] = {
    ops.RandomSolarize: (colour.SOLARIZE, "threshold"),
    ops.RandomPosterize: (colour.POSTERIZE, "bits"),
    ops.RandomAdjustSharpness: (colour.SHARPNESS, "sharpness_factor"),
    ops.RandomInvert: (colour.INVERT, ""),
    ops.RandomEqualize: (colour.EQUALIZE, ""),
    ops.RandomAutocontrast: (colour.AUTOCONTRAST, ""),
}


def _adjuster(canvas: np.ndarray) -> Callable[[np.ndarray, np.ndarray, np.ndarray, int], None]:
    return colour.adjust if canvas.itemsize == 1 else deep_colour.adjust


@dataclass(frozen=True)
class Adjust:
    """Changes in a row for `colour.adjust`: a row for each, and a column for each sample."""

    changes: np.ndarray
    amounts: np.ndarray

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        for name, canvas in canvases.items():
            if name in outputs.inputs:
                _adjuster(canvas)(canvas, self.changes, self.amounts, sample)


@dataclass(frozen=True)
class AdjustTargets:
    """The same change to every sample of the targets."""

    change: int

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        for name, canvas in canvases.items():
            if name not in outputs.inputs:
                _adjuster(canvas)(canvas, np.array([[self.change]]), np.zeros((1, 1)), 0)


@dataclass(frozen=True)
class Blur:
    active: np.ndarray
    sigmas: np.ndarray
    kernel_size: tuple[int, int]

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        for name in canvases.keys() & outputs.inputs.keys() if self.active[sample] else ():
            # Taps beyond four sigma weigh less than a tenth of a grey level.
            scale, canvas = outputs.inputs[name], canvases[name]
            sigma = self.sigmas[sample] * scale
            reaches = (min(side * scale // 2, int(4 * sigma + 1)) for side in self.kernel_size)
            (blur.blur if canvas.itemsize == 1 else deep_colour.blur)(canvas, sigma, *reaches)


def is_pixelwise(step: object) -> bool:
    """Whether it gives the same on a part of a canvas."""
    changes = step.changes % colour.ROUNDED if isinstance(step, Adjust) else None
    return changes is not None and not np.isin(changes, colour.OF_SEVERAL_PIXELS).any()


def adjust(
    plan: Planner, active: np.ndarray, changes: int | np.ndarray, amounts: Number = 0.0
) -> None:
    """Adjustments in a row become one step, which is one call for each sample."""
    rows = np.atleast_2d(active * changes)
    step, steps = Adjust(rows, np.zeros(rows.shape) + amounts), plan.canvas_steps
    last = steps[-1] if len(steps) > plan.pass_start else None
    if isinstance(last, Adjust):
        step = Adjust(
            np.concatenate([last.changes, step.changes]),
            np.concatenate([last.amounts, step.amounts]),
        )
    plan.colour(rows.max(axis=0) > 0, step, replaces_last=isinstance(last, Adjust))


def _adjust_targets(plan: Planner, change: int) -> None:
    """These come first on their canvas, so that a plugin sees a target as it will be served."""
    earlier = sum(isinstance(each, AdjustTargets) for each in plan.canvas_steps[plan.pass_start :])
    plan.canvas_steps.insert(plan.pass_start + earlier, AdjustTargets(change))


def _jitter(op: ops.Op, name: str, uniform: np.ndarray) -> tuple[int, np.ndarray]:
    """Return one of the four changes with its amounts, as the op's library would make it."""
    change, amounts = _JITTERS[name], between(uniform, getattr(op, name))
    if change == colour.HUE:
        return change, np.trunc(amounts * 255) / 255 if op._quirk == "whole_hues" else amounts
    return change + _WAYS.get(op._quirk, 0), amounts


def color_jitter(op: ops.ColorJitter, plan: Planner, active: np.ndarray) -> None:
    uniform = plan.uniform(8)
    changes, amounts = np.zeros(4, np.int64), np.zeros((4, plan.count))
    for row, name in enumerate(_JITTERS):
        interval = getattr(op, name)
        if interval and interval != ((0, 0) if name == "hue" else (1, 1)):
            changes[row], amounts[row] = _jitter(op, name, uniform[row])
    order = uniform[4:].argsort(axis=0)
    adjust(plan, active, changes[order], amounts[order, np.arange(plan.count)])


def photometric_distort(
    op: ops.RandomPhotometricDistort, plan: Planner, active: np.ndarray
) -> None:
    uniform = plan.uniform(11)
    is_made, is_early = active & (uniform[:5] < op.p), uniform[5] < 0.5
    jitters = {name: _jitter(op, name, uniform[6 + row]) for row, name in enumerate(_JITTERS)}
    made = dict(zip(_JITTERS, is_made, strict=False))
    in_order = [("brightness", True), ("contrast", is_early), ("saturation", True), ("hue", True)]
    for name, is_due in (*in_order, ("contrast", ~is_early)):
        adjust(plan, made[name] & is_due, *jitters[name])
    orders = _CHANNEL_ORDERS[(uniform[10] * len(_CHANNEL_ORDERS)).astype(np.int64)]
    adjust(plan, is_made[4], colour.PERMUTE, orders)


def random_hsv(op: ops.RandomHSV, plan: Planner, active: np.ndarray) -> None:
    factors = 1 + (plan.uniform(3) * 2 - 1) * np.array([[op.h], [op.s], [op.v]])
    adjust(plan, active, np.array([[colour.HSV], [colour.NOTHING], [colour.NOTHING]]), factors)


def grayscale(op: ops.Grayscale, plan: Planner, active: np.ndarray) -> None:
    adjust(plan, active, colour.GREY + _WAYS.get(op._quirk, 0))
    if active is plan.everyone:
        _adjust_targets(plan, colour.GREY)
        plan.channels = op.num_output_channels


def random_grayscale(op: ops.RandomGrayscale, plan: Planner, active: np.ndarray) -> None:
    adjust(plan, active & (plan.uniform(1)[0] < op.p), colour.GREY + _WAYS.get(op._quirk, 0))


def sometimes(op: ops.Op, plan: Planner, active: np.ndarray) -> None:
    change, argument = SOMETIMES[type(op)]
    adjust(plan, active & (plan.uniform(1)[0] < vars(op)["p"]), change, vars(op).get(argument, 0))


def to_bgr(op: ops.ToBGR, plan: Planner, active: np.ndarray) -> None:
    adjust(plan, active, colour.SWAP)
    _adjust_targets(plan, colour.SWAP)


def gaussian_blur(op: ops.GaussianBlur, plan: Planner, active: np.ndarray) -> None:
    plan.colour(active, Blur(active, between(plan.uniform(1)[0], op.sigma), op.kernel_size))
