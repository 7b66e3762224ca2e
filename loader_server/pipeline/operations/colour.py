"""Each colour op as steps on the canvas. The kernels change levels, and numpy changes floats."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from loader_client import ops
from loader_server.fields.kind import Arrays
from loader_server.kernels import blur, colour
from loader_server.pipeline.passes import Number
from loader_server.pipeline.planner import Outputs, Planner, between

_JITTERS = {
    "brightness": colour.BRIGHTNESS,
    "contrast": colour.CONTRAST,
    "saturation": colour.SATURATION,
    "hue": colour.HUE,
}
_ROUNDINGS = {"floats": colour.ROUNDED, "cut_grey": colour.OF_TENSORS}
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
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
                change = colour.adjust if canvas.itemsize == 1 else _adjust_floats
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
            (blur.blur if canvas.itemsize == 1 else _blur_floats)(canvas, sigma, *reaches)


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
        return change, np.trunc(amounts * 255) / 255 if op.quirk == "whole_hues" else amounts
    return change + _ROUNDINGS.get(op.quirk, 0), amounts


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
    adjust(plan, active, colour.GREY + _ROUNDINGS.get(op.quirk, 0))
    if active is plan.everyone:
        _adjust_targets(plan, colour.GREY)
        plan.channels = op.num_output_channels


def sometimes(op: ops.Op, plan: Planner, active: np.ndarray) -> None:
    change, argument = SOMETIMES[type(op)]
    change += _ROUNDINGS.get(op.quirk, 0) if change == colour.GREY else 0
    adjust(plan, active & (plan.uniform(1)[0] < vars(op)["p"]), change, vars(op).get(argument, 0))


def to_bgr(op: ops.ToBGR, plan: Planner, active: np.ndarray) -> None:
    adjust(plan, active, colour.SWAP)
    _adjust_targets(plan, colour.SWAP)


def gaussian_blur(op: ops.GaussianBlur, plan: Planner, active: np.ndarray) -> None:
    plan.colour(active, Blur(active, between(plan.uniform(1)[0], op.sigma), op.kernel_size))


def _grey(planes: np.ndarray) -> np.ndarray:
    if len(planes) == 1:
        return planes[0]
    red, green, blue = planes
    # In this form, a grey pixel stays exactly as it is.
    return blue + (red - blue) * np.float32(0.299) + (green - blue) * np.float32(0.587)


def _blend(planes: np.ndarray, other: np.ndarray | float, factor: float) -> np.ndarray:
    summand = other * np.float32(1 - factor)
    planes *= np.float32(factor)
    planes += summand
    return planes.clip(0, 1, out=planes)


def _in_hsv(planes: np.ndarray, factors: np.ndarray, turn: float) -> np.ndarray:
    planes, factors = planes.clip(0, 1, out=planes), factors.astype(np.float32)
    if len(planes) == 1:
        return (planes * factors[2]).clip(0, 1)
    hue, saturation, value = cv2.split(cv2.cvtColor(cv2.merge(list(planes)), cv2.COLOR_RGB2HSV))
    hue = hue * factors[0] + 360 * turn
    hue = (hue - 360 * np.floor(hue / 360)).astype(np.float32)
    hsv = cv2.merge([hue, (saturation * factors[1]).clip(0, 1), (value * factors[2]).clip(0, 1)])
    return np.array(cv2.split(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)))


def _sharpened(planes: np.ndarray, factor: float) -> np.ndarray:
    smooth = planes.copy()
    for plane in smooth:
        plane[1:-1, 1:-1] = cv2.filter2D(plane, -1, _SMOOTH)[1:-1, 1:-1]
    return _blend(planes, smooth, factor)


def _stretched(planes: np.ndarray) -> np.ndarray:
    low, high = planes.min(axis=(1, 2), keepdims=True), planes.max(axis=(1, 2), keepdims=True)
    return (planes - low * (low < high)) / np.where(low < high, high - low, 1)


# These are torchvision's changes on floats. Each takes planes of red, green and blue, or one that
# stands for three equal ones, and the amounts from its own on. It may overwrite the planes.
_ON_FLOATS: dict[int, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    colour.BRIGHTNESS: lambda rgb, amounts: _blend(rgb, 0.0, amounts[0]),
    colour.CONTRAST: lambda rgb, amounts: _blend(rgb, _grey(rgb).mean(), amounts[0]),
    colour.SATURATION: lambda rgb, amounts: _blend(rgb, _grey(rgb), amounts[0]),
    colour.HUE: lambda rgb, amounts: _in_hsv(rgb, np.ones(3), amounts[0]),
    colour.HSV: lambda rgb, amounts: _in_hsv(rgb, amounts, 0),
    colour.GREY: lambda rgb, _: _grey(rgb)[None],
    colour.SWAP: lambda rgb, _: rgb[::-1],
    colour.PERMUTE: lambda rgb, amounts: rgb[int(amounts[0]) // np.array([1, 3, 9]) % len(rgb)],
    colour.SHARPNESS: lambda rgb, amounts: _sharpened(rgb, amounts[0]),
    colour.SOLARIZE: lambda rgb, amounts: np.where(rgb < amounts[0] / 255, rgb, 1 - rgb),
    colour.AUTOCONTRAST: lambda rgb, _: _stretched(rgb),
    colour.INVERT: lambda rgb, _: 1 - rgb,
}


def _adjust_floats(
    canvas: np.ndarray, changes: np.ndarray, amounts: np.ndarray, sample: int
) -> None:
    """Do to an H x W x C canvas of floats what `kernels.colour.adjust` does to one of levels."""
    if rows := np.flatnonzero(changes[:, sample]).tolist():
        planes = all_planes = canvas.transpose(2, 0, 1)
        planes = planes[:1] if (planes[1:] == planes[0]).all() else planes
        for row in rows:
            planes = _ON_FLOATS[changes[row, sample] % colour.ROUNDED](
                planes, amounts[row:, sample]
            )
        all_planes[...] = planes


def _blur_floats(canvas: np.ndarray, sigma: float, reach_x: int, reach_y: int) -> None:
    for plane in canvas.transpose(2, 0, 1):
        plane[...] = cv2.GaussianBlur(plane, (2 * reach_x + 1, 2 * reach_y + 1), sigma)
