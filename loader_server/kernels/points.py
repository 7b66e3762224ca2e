"""Where the pixels of one output row lie in the source, under any stages."""

from __future__ import annotations

import numpy as np

from loader_server.kernels.code import Code, Real, routine
from loader_server.kernels.compiler import helper
from loader_server.kernels.stages import CUT, EDGE, HEIGHT, MODE, REFLECT, WIDTH
from loader_server.kernels.vector import F32, I32, Value


@routine
def _start(
    code: Code, xs: Value, ys: Value, width: Value, x0: Real, y0: Real, dx: Real, dy: Real
) -> None:
    with code.loop(width, code.lanes) as x:
        steps = (code.constant(I32, list(range(code.lanes))) + x.to(I32)).to(F32)
        code.store(xs + x * 4, steps * dx + x0)
        code.store(ys + x * 4, steps * dy + y0)


@routine
def _map(
    code: Code,
    xs: Value,
    ys: Value,
    width: Value,
    a: Real,
    b: Real,
    c: Real,
    d: Real,
    e: Real,
    f: Real,
) -> None:
    with code.loop(width * 4, code.width) as at:
        x, y = (code.load(each + at, F32, code.lanes) for each in (xs, ys))
        code.store(xs + at, x * a + y * b + c)
        code.store(ys + at, x * d + y * e + f)


@routine
def fence(code: Code, points: Value, width: Value, size: Real, mode: Value) -> None:
    """Bring coordinates outside 0..size back into it, or make them NaN, which means fill."""
    with code.loop(width * 4, code.width) as at:
        point = code.load(points + at, F32, code.lanes)
        margin = mode.equals(REFLECT).choose(size.like(0.5), 0.0)
        span = (size - margin * 2).at_least(1e-3)
        turned = point - margin
        turned = turned - (turned / (span * 2)).floor() * (span * 2)
        folded = point.like(span) - (turned - span).abs() + margin
        outside = mode.equals(EDGE).choose(point.within(0.5, size - 0.5), folded)
        outside = (mode <= CUT).choose(float("nan"), outside)
        code.store(points + at, ((point < 0) | (point > size)).choose(outside, point))


@helper
def into_source(source: np.void, m: np.ndarray) -> tuple[float, float, float, float, float, float]:
    """The last stage's matrix, led on from the original image into the source's pixels."""
    x, y, left, top = source["scale_x"], source["scale_y"], source["shift_x"], source["shift_y"]
    return m[0] * x, m[1] * x, m[2] * x + left, m[3] * y, m[4] * y, m[5] * y + top


@helper
def trace_row(source: np.void, stages: np.ndarray, y: int, width: int, xs: int, ys: int) -> None:
    """Write float32 coordinates at `xs` and `ys`. Those outside the image itself are left so."""
    last = len(stages) - 1
    for stage in range(len(stages)):
        m = stages[stage]
        a, b, c, d, e, f = m[0], m[1], m[2], m[3], m[4], m[5]
        if stage == last:
            a, b, c, d, e, f = into_source(source, m)
        if stage == 0:
            _start(xs, ys, width, a / 2 + b * (y + 0.5) + c, d / 2 + e * (y + 0.5) + f, a, d)
        else:
            _map(xs, ys, width, a, b, c, d, e, f)
        if stage < last:
            fence(xs, width, m[WIDTH], int(m[MODE]))
            fence(ys, width, m[HEIGHT], int(m[MODE]))
