"""Each colour op as steps on the canvas, and the policies that also move the frame."""

import itertools
from dataclasses import dataclass

import numpy as np

from loader_client import ops
from loader_server.fields.kind import Arrays
from loader_server.kernels import blur, colour
from loader_server.pipeline.operations import geometry
from loader_server.pipeline.plan import CanvasStep, Outputs
from loader_server.pipeline.planner import Number, Planner, between

_JITTERS = {
    "brightness": colour.BRIGHTNESS,
    "contrast": colour.CONTRAST,
    "saturation": colour.SATURATION,
    "hue": colour.HUE,
}
_CHANNEL_ORDERS = np.array(list(itertools.permutations(range(3)))) @ (1, 3, 9)
# A policy's choices in torchvision's order. The first six leave the colours alone.
_SHEAR_X, _SHEAR_Y, _SHIFT_X, _SHIFT_Y, _ROTATE = range(1, 6)
_POLICY_CHANGES = np.array(
    [
        *[colour.NOTHING] * 6,
        *(colour.BRIGHTNESS, colour.SATURATION, colour.CONTRAST, colour.SHARPNESS),
        *(colour.POSTERIZE, colour.SOLARIZE, colour.AUTOCONTRAST, colour.EQUALIZE),
    ]
)
# The ops that make one change with a probability, and the argument that has its amount.
SOMETIMES: dict[type[ops.Op], tuple[int, str]] = {
    ops.RandomSolarize: (colour.SOLARIZE, "threshold"),
    ops.RandomPosterize: (colour.POSTERIZE, "bits"),
    ops.RandomAdjustSharpness: (colour.SHARPNESS, "sharpness_factor"),
    ops.RandomInvert: (colour.INVERT, ""),
    ops.RandomEqualize: (colour.EQUALIZE, ""),
    ops.RandomAutocontrast: (colour.AUTOCONTRAST, ""),
}


@dataclass(frozen=True)
class Adjust:
    """Changes in a row for `colour.adjust`: a row for each, and a column for each sample."""

    changes: np.ndarray
    amounts: np.ndarray

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        if (canvas := canvases.get("image")) is not None:
            colour.adjust(canvas, self.changes, self.amounts, sample)


@dataclass(frozen=True)
class AdjustTargets:
    """The same change to every sample of the images other than the sample's own."""

    change: int

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        for name, canvas in canvases.items():
            if name != "image":
                colour.adjust(canvas, np.array([[self.change]]), np.zeros((1, 1)), 0)


@dataclass(frozen=True)
class Blur:
    active: np.ndarray
    sigmas: np.ndarray
    kernel_size: tuple[int, int]

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        if self.active[sample] and (canvas := canvases.get("image")) is not None:
            # Taps beyond four sigma weigh less than a tenth of a grey level.
            sigma, (width, height) = self.sigmas[sample], self.kernel_size
            reach = int(4 * sigma + 1)
            blur.blur(canvas, sigma, min(width // 2, reach), min(height // 2, reach))


# The steps that go by their canvas alone, whatever the size of the output.
OF_ANY_SIZE = (Adjust, AdjustTargets, Blur)


def is_pixelwise(step: CanvasStep) -> bool:
    """Whether it gives the same on a part of a canvas."""
    return isinstance(step, Adjust) and not np.isin(step.changes, colour.OF_SEVERAL_PIXELS).any()


def adjust(
    plan: Planner, active: np.ndarray, changes: int | np.ndarray, amounts: Number = 0.0
) -> None:
    """Adjustments in a row become one step, which is one call for each sample."""
    rows = np.atleast_2d(active * changes)
    step = Adjust(rows, np.zeros(rows.shape) + amounts)
    if plan.canvas_steps and isinstance(last := plan.canvas_steps[-1], Adjust):
        plan.canvas_steps[-1] = Adjust(
            np.concatenate([last.changes, step.changes]),
            np.concatenate([last.amounts, step.amounts]),
        )
    else:
        plan.canvas_steps.append(step)


def _adjust_targets(plan: Planner, change: int) -> None:
    """These come before all other steps, so that a plugin sees a target as it will be served."""
    earlier = sum(isinstance(step, AdjustTargets) for step in plan.canvas_steps)
    plan.canvas_steps.insert(earlier, AdjustTargets(change))


def color_jitter(op: ops.ColorJitter, plan: Planner, active: np.ndarray) -> None:
    uniform = plan.uniform(8)
    changes, amounts = np.zeros(4, np.int64), np.zeros((4, plan.count))
    for row, (name, change) in enumerate(_JITTERS.items()):
        interval = getattr(op, name)
        if interval and interval != ((0, 0) if name == "hue" else (1, 1)):
            changes[row], amounts[row] = change, between(uniform[row], interval)
    order = uniform[4:].argsort(axis=0)
    adjust(plan, active, changes[order], amounts[order, np.arange(plan.count)])


def photometric_distort(
    op: ops.RandomPhotometricDistort, plan: Planner, active: np.ndarray
) -> None:
    uniform = plan.uniform(11)
    is_made, is_early = active & (uniform[:5] < op.p), uniform[5] < 0.5
    amounts = {
        name: between(uniform[6 + row], getattr(op, name)) for row, name in enumerate(_JITTERS)
    }
    made = dict(zip(_JITTERS, is_made, strict=False))
    in_order = [("brightness", True), ("contrast", is_early), ("saturation", True), ("hue", True)]
    for name, is_due in (*in_order, ("contrast", ~is_early)):
        adjust(plan, made[name] & is_due, _JITTERS[name], amounts[name])
    orders = _CHANNEL_ORDERS[(uniform[10] * len(_CHANNEL_ORDERS)).astype(np.int64)]
    adjust(plan, is_made[4], colour.PERMUTE, orders)


def random_hsv(op: ops.RandomHSV, plan: Planner, active: np.ndarray) -> None:
    factors = 1 + (plan.uniform(3) * 2 - 1) * np.array([[op.h], [op.s], [op.v]])
    adjust(plan, active, np.array([[colour.HSV], [colour.NOTHING], [colour.NOTHING]]), factors)


def grayscale(op: ops.Grayscale, plan: Planner, active: np.ndarray) -> None:
    adjust(plan, active, colour.GREY)
    if active is plan.everyone:
        _adjust_targets(plan, colour.GREY)
        plan.channels = op.num_output_channels


def random_grayscale(op: ops.RandomGrayscale, plan: Planner, active: np.ndarray) -> None:
    adjust(plan, active & (plan.uniform(1)[0] < op.p), colour.GREY)


def sometimes(op: ops.Op, plan: Planner, active: np.ndarray) -> None:
    change, argument = SOMETIMES[type(op)]
    adjust(plan, active & (plan.uniform(1)[0] < vars(op)["p"]), change, vars(op).get(argument, 0))


def to_bgr(op: ops.ToBGR, plan: Planner, active: np.ndarray) -> None:
    adjust(plan, active, colour.SWAP)
    _adjust_targets(plan, colour.SWAP)


def gaussian_blur(op: ops.GaussianBlur, plan: Planner, active: np.ndarray) -> None:
    plan.canvas_steps.append(Blur(active, between(plan.uniform(1)[0], op.sigma), op.kernel_size))


def rand_augment(op: ops.RandAugment, plan: Planner, active: np.ndarray) -> None:
    strength = np.full(plan.count, op.magnitude / (op.num_magnitude_bins - 1))
    for _ in range(op.num_ops):
        _policy_step(plan, active, strength, (0.3, plan.sizes * (150 / 331), 30, 0.9, 4))


def trivial_augment(op: ops.TrivialAugmentWide, plan: Planner, active: np.ndarray) -> None:
    strength = np.floor(plan.uniform(1)[0] * op.num_magnitude_bins) / (op.num_magnitude_bins - 1)
    _policy_step(plan, active, strength, (0.99, np.full((2, 1), 32), 135, 0.99, 6))


def _policy_step(
    plan: Planner,
    active: np.ndarray,
    strength: np.ndarray,
    tops: tuple[float, np.ndarray, float, float, int],
) -> None:
    """One random choice. `tops`: the shear, shift, angle, factor and lost bits at full strength."""
    shear, shift, angle, factor, bits = tops
    uniform = plan.uniform(2)
    choice = (uniform[0] * len(_POLICY_CHANGES)).astype(np.int64)
    signed = np.where(uniform[1] < 0.5, -strength, strength)

    shear_x, shear_y, shift_x, shift_y, rotate = (
        signed * (choice == each) for each in (_SHEAR_X, _SHEAR_Y, _SHIFT_X, _SHIFT_Y, _ROTATE)
    )
    moves = np.trunc(shift_x * shift[0]), np.trunc(shift_y * shift[1])
    plan.move(active, (1, -shear * shear_x, moves[0], -shear * shear_y, 1, moves[1]))
    geometry.transform(
        plan, active & (rotate != 0), geometry.rotation(-angle * rotate), None, (0, 0)
    )

    changes = _POLICY_CHANGES[choice]
    amounts = np.where(
        changes == colour.POSTERIZE, np.rint(8 - strength * bits), 1 + factor * signed
    )
    adjust(
        plan, active, changes, np.where(changes == colour.SOLARIZE, 255 * (1 - strength), amounts)
    )
