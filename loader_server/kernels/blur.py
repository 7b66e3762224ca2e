"""A Gaussian blur of an RGBX canvas, with the bytes of OpenCV's: weights in 256ths, one rounding.

It goes down first. Those sums take 16 bits, so their high and low bytes go across apart.
"""

import math

import numpy as np

from loader_server.kernels.arrays import Rgbx
from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import address_of, helper, keep, kernel
from loader_server.kernels.emit import copy_bytes
from loader_server.kernels.records import SLACK
from loader_server.kernels.vector import I8, I16, I64, Value, Variable

_STEP = 64


def _weight(code: Code, weights: Value, tap: Value | int) -> Value:
    return code.load(weights + tap * 2, I16).spread(_STEP)


@routine
def _down(
    code: Code, high: Value, low: Value, rows: Value, length: Value, weights: Value, reach: Value
) -> None:
    """Filter one row down. `rows` points at its address, in a list of all rows' addresses."""

    def levels(tap: Value | int, x: Value) -> Value:
        return code.load(code.load(rows + tap * 8, I64) + x, I8, _STEP).to(I16)

    with code.loop(length, _STEP) as x:
        total = Variable(levels(0, x) * _weight(code, weights, 0))
        with code.loop(reach) as tap:
            total.add((levels(tap + 1, x) + levels(-1 - tap, x)) * _weight(code, weights, tap + 1))
        code.store(high + x * 2, total.get() >> 8)
        code.store(low + x * 2, total.get() & 255)


@routine
def _across(
    code: Code, out: Value, high: Value, low: Value, length: Value, weights: Value, reach: Value
) -> None:
    with code.loop(length, _STEP) as x:
        starts, middle = (high + x * 2, low + x * 2), _weight(code, weights, 0)
        totals = [Variable(code.load(start, I16, _STEP) * middle) for start in starts]
        with code.loop(reach) as tap:
            for total, start in zip(totals, starts, strict=True):
                left, right = (code.load(start + (tap + 1) * by, I16, _STEP) for by in (-8, 8))
                total.add((left + right) * _weight(code, weights, tap + 1))
        code.store(out + x, ((totals[0].get() + (totals[1].get() >> 8) + 128) >> 8).to(I8))


@helper
def _fill_weights(weights: np.ndarray, sigma: float) -> int:
    """Fill in the weights from the middle outwards, and return how far they reach.

    Each takes on the rounding error of those further out.
    """
    total, error, reach = 1.0, 0.0, 0
    for tap in range(1, len(weights)):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    weights[0] = 256
    for tap in range(len(weights) - 1, 0, -1):
        exact = 256 * math.exp(-0.5 * (tap / sigma) ** 2) / total + error
        weights[tap] = np.rint(exact)
        weights[0], error = weights[0] - 2 * weights[tap], exact - weights[tap]
        reach = max(reach, tap * (weights[tap] != 0))
    return reach


@helper
def _reflected(place: int, size: int) -> int:
    period = max(2 * size - 2, 1)
    return min(place % period, period - place % period)


@kernel
def blur(canvas: Rgbx, sigma: float, most_x: int, most_y: int) -> None:
    """Blur a canvas in place. The filter reaches at most so many pixels to each side."""
    height, width, length = canvas.shape[0], canvas.shape[1], canvas.shape[1] * 4
    across, down = np.empty(most_x + 1, np.int16), np.empty(most_y + 1, np.int16)
    reach_x, reach_y = _fill_weights(across, sigma), _fill_weights(down, sigma)
    before = np.empty(height * length + SLACK, np.uint8)
    rows = np.empty(height + 2 * reach_y, np.int64)
    copy_bytes(before, canvas, height * length)
    for row in range(len(rows)):
        rows[row] = address_of(before) + _reflected(row - reach_y, height) * length
    # A pixel's four words count as one number here.
    margin = (reach_x + 7) & -8
    lines = np.empty((2, (width + 2 * margin + _STEP) & -8), np.int64)
    high = address_of(lines) + margin * 8
    low, sources = high + lines.shape[1] * 8, np.empty((reach_x, 2), np.int64)
    for tap in range(reach_x):
        sources[tap, 0] = margin + _reflected(-1 - tap, width)
        sources[tap, 1] = margin + _reflected(width + tap, width)
    for y in range(height):
        _down(high, low, address_of(rows) + (y + reach_y) * 8, length, down, reach_y)
        for part in range(2):
            for tap in range(reach_x):
                lines[part, margin - 1 - tap] = lines[part, sources[tap, 0]]
                lines[part, margin + width + tap] = lines[part, sources[tap, 1]]
        _across(address_of(canvas) + y * length, high, low, length, across, reach_x)
    keep(before), keep(rows), keep(lines)
