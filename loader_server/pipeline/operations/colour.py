"""Each colour op as steps on the canvas."""

import itertools
from typing import NamedTuple

import numpy as np

from loader_client import ops
from loader_server.fields.kind import Arrays
from loader_server.kernels import blur, colour
from loader_server.pipeline.operations import deep_colour
from loader_server.pipeline.passes import Number
from loader_server.pipeline.planner import Outputs, Planner, between

_JITTERS = {
    "brightness": colour.BRIGHTNESS,
    "contrast": colour.CONTRAST,
    "saturation": colour.SATURATION,
    "hue": colour.HUE,
}
_ROUNDINGS = {"floats": colour.ROUNDED, "cut_grey": colour.OF_TENSORS}
_CHANNEL_ORDERS = np.array(list(itertools.permutations(range(3)))) @ (1, 3, 9)
# These ops make one change with a probability. The string names the argument with its amount.
SOMETIMES: dict[type[ops.Op], tuple[int, str]] = {
    ops.RandomSolarize: (colour.SOLARIZE, "threshold"),
    ops.RandomPosterize: (colour.POSTERIZE, "bits"),
    ops.RandomAdjustSharpness: (colour.SHARPNESS, "sharpness_factor"),
    ops.RandomGrayscale: (colour.GREY, ""),
    ops.RandomInvert: (colour.INVERT, ""),
    ops.RandomEqualize: (colour.EQUALIZE, ""),
    ops.RandomAutocontrast: (colour.AUTOCONTRAST, ""),
}


class Adjust(NamedTuple):
    """Changes for `colour.adjust`, with a row for each and a column for each sample.

    They apply to the pictures that are augmented or, if `of_targets`, to the others.
    """

    changes: np.ndarray
    amounts: np.ndarray
    of_targets: bool = False

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        for name, canvas in canvases.items():
            if (name in outputs.inputs) != self.of_targets:
                change = colour.adjust if canvas.itemsize == 1 else deep_colour.adjust
                change(canvas, self.changes, self.amounts, sample)


class Blur(NamedTuple):
    active: np.ndarray
    sigmas: np.ndarray
    kernel_size: tuple[int, int]

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        for name in canvases.keys() & outputs.inputs.keys() if self.active[sample] else ():
            scale, canvas = outputs.inputs[name], canvases[name]
            sigma = self.sigmas[sample] * scale
            # Taps beyond four sigma weigh less than a tenth of a grey level.
            reaches = (min(side * scale // 2, int(4 * sigma + 1)) for side in self.kernel_size)
            (blur.blur if canvas.itemsize == 1 else deep_colour.blur)(canvas, sigma, *reaches)


def adjust(
    plan: Planner, active: np.ndarray, changes: int | np.ndarray, amounts: Number = 0.0
) -> None:
    """Add changes of colour. Those in a row become one step."""
    rows = np.atleast_2d(active * changes)
    step, steps = Adjust(rows, np.zeros(rows.shape) + amounts), plan.canvas_steps
    if steps and isinstance(last := steps[-1], Adjust):
        steps.pop()
        step = Adjust(np.vstack([last.changes, rows]), np.vstack([last.amounts, step.amounts]))
    plan.colour(rows.max(axis=0) > 0, step)


def _adjust_targets(plan: Planner, change: int) -> None:
    """Change the targets before all other steps, so that a plugin sees them as they are served."""
    earlier = sum(isinstance(step, Adjust) and step.of_targets for step in plan.canvas_steps)
    changes = np.full((1, plan.count), change)
    plan.canvas_steps.insert(earlier, Adjust(changes, np.zeros(changes.shape), of_targets=True))


def _jitter(op: ops.Op, name: str, uniform: np.ndarray) -> tuple[int, np.ndarray]:
    """Return one of the four changes with its amounts, as the op's library would make it."""
    change, amounts = _JITTERS[name], between(uniform, getattr(op, name))
    if change == colour.HUE:
        return change, np.trunc(amounts * 255) / 255 if op._quirk == "whole_hues" else amounts
    return change + _ROUNDINGS.get(op._quirk, 0), amounts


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
    adjust(plan, active, colour.GREY + _ROUNDINGS.get(op._quirk, 0))
    if active is plan.everyone:
        _adjust_targets(plan, colour.GREY)
        plan.channels = op.num_output_channels


def sometimes(op: ops.Op, plan: Planner, active: np.ndarray) -> None:
    change, argument = SOMETIMES[type(op)]
    change += _ROUNDINGS.get(op._quirk, 0) if change == colour.GREY else 0
    adjust(plan, active & (plan.uniform(1)[0] < vars(op)["p"]), change, vars(op).get(argument, 0))


def to_bgr(op: ops.ToBGR, plan: Planner, active: np.ndarray) -> None:
    adjust(plan, active, colour.SWAP)
    _adjust_targets(plan, colour.SWAP)


def gaussian_blur(op: ops.GaussianBlur, plan: Planner, active: np.ndarray) -> None:
    plan.colour(active, Blur(active, between(plan.uniform(1)[0], op.sigma), op.kernel_size))
