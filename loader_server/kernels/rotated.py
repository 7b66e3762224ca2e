"""Draw through stages that rotate or shear: each pixel is a sample of the source at its point."""

from __future__ import annotations

import numpy as np
from numba import types

from loader_server.kernels import bilinear, precise
from loader_server.kernels.code import Code, Real, routine
from loader_server.kernels.compiler import address_of, helper, keep, part
from loader_server.kernels.emit import TARGET_TYPE, emit_row, plane_bytes, row_address, sinks
from loader_server.kernels.points import into_source, trace_row
from loader_server.kernels.sources import AHEAD, SOURCE_TYPE, Ahead, fetch
from loader_server.kernels.stages import HEIGHT, OWN_STAGES, WIDTH
from loader_server.kernels.taps import GROUP
from loader_server.kernels.vector import F32, I8, I16, I32, I64, Value, Variable, total

# Pillow's affine maps cut their sums to whole levels, as `CUT_BILINEAR` and `BICUBIC` do.
NEAREST, BILINEAR, CUT_BILINEAR, BICUBIC = range(4)


@routine
def _mark_inside(
    code: Code,
    inside: Value,
    xs: Value,
    ys: Value,
    width: Value,
    left: Real,
    top: Real,
    right: Real,
    bottom: Real,
) -> None:
    with code.loop(width * 4, code.width) as at:
        x, y = (code.load(each + at, F32, code.lanes) for each in (xs, ys))
        within = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
        code.store(inside + at, within.to(I32, signed=True))


def _filled(code: Code, pixels: Value, inside: Value, x: Value, fill: Value) -> Value:
    within = code.load(inside + x * 4, I32, code.lanes) < 0
    return within.choose(pixels.view(I32), fill.to(I32))


def _weights(u: Value, down: Value) -> Value:
    """For a point in 128ths: its two negated weights across as bytes, and `down` as a word."""
    return ((u & 127).view(I16) * -255 + 128).view(I32) & 0xFFFF | down << 16


@routine
def _locate(
    code: Code,
    xs: Value,
    ys: Value,
    width: Value,
    stride: Value,
    columns: Value,
    rows: Value,
    nearest: Value,
) -> None:
    """Replace coordinates: by byte offsets in `xs`, and by `_weights` in `ys`."""
    with code.loop(width * 4, code.width) as at:
        half = (nearest > 0).choose(code.constant(F32, 0.0), 63.5)
        mask = (nearest > 0).choose(code.constant(I32, -128), -1)
        points = (code.load(each + at, F32, code.lanes) * 128 - half for each in (xs, ys))
        u, v = (
            point.within(0, ((size - 1) * 128).to(F32)).to(I32) & mask
            for point, size in zip(points, (columns, rows), strict=True)
        )
        column = (u >> 7).at_most((columns - 1).to(I32))
        row = (v >> 7).at_most((rows - 2).at_least(0).to(I32))
        code.store(xs + at, row * stride.to(I32) + column * 3)
        code.store(ys + at, _weights(u, ((v - (row << 7)) << 8).at_most(32767)))


@routine
def _locate_inner(
    code: Code,
    xs: Value,
    ys: Value,
    width: Value,
    stride: Value,
    x0: Real,
    y0: Real,
    dx: Real,
    dy: Real,
) -> None:
    """The same bits from a straight line that keeps clear of all edges, in half the steps."""
    steps = Variable(code.constant(F32, [float(lane) for lane in range(code.lanes)]))
    with code.loop(width * 4, code.width) as at:
        # Lanes past the row's end stay at its last point, and so within the source.
        own = steps.get().at_most((width - 1).to(F32))
        u, v = (
            (own * (step * 128) + start * 128 - 63.5).to(I32)
            for start, step in ((x0, dx), (y0, dy))
        )
        sizes = (stride << 16 | 3).to(I32).spread(code.lanes).view(I16)
        code.store(xs + at, code.dot_pairs((u >> 7 | (v >> 7) << 16).view(I16), sizes))
        code.store(ys + at, _weights(u, (v & 127) << 8))
        steps.add(float(code.lanes))


@routine
def _sample_bilinear(
    code: Code,
    out: Value,
    plane: Value,
    terms: Value,
    offsets: Value,
    weights: Value,
    inside: Value,
    width: Value,
    source: Value,
    below: Value,
    fill: Value,
    less: Value,
) -> None:
    """`below` is the address of the source's second row. If `inside` is 0, all points are.

    `less` is taken from each sum before it is rounded, in 128ths of a level.
    """

    def sample(x: Value) -> Value:
        packed, halves = code.load(weights + x * 4, I16, 2 * code.lanes), []
        for half in (0, 2):
            pixels = [pixel for pixel in range(code.lanes) if pixel & 2 == half]
            starts = [code.load(offsets + (x + pixel) * 4, I32).to(I64) for pixel in pixels]
            across, down = (
                packed.pick([2 * pixel + word for pixel in pixels for _ in range(4)])
                for word in (0, 1)
            )
            taken = (
                bilinear.gathered(code, [row + at for at in starts]) for row in (source, below)
            )
            upper, lower = (code.dot_pairs(each, across.view(I8)) for each in taken)
            halves.append(upper + code.scale_q15(lower - upper, down) + less.to(I16))
        return bilinear.to_levels(code, *halves)

    for sink in sinks(code, out, plane, terms):
        with code.when(inside.equals(0)):
            sink(width, code.lanes, sample)
        with code.when(inside > 0):
            sink(width, code.lanes, lambda x: _filled(code, sample(x), inside, x, fill))


def _cubic(point: Value, size: Value) -> tuple[list[Value], list[Value]]:
    """Four pixels and their weights. It is the cubic of Pillow's `rotate`, with a = -1."""
    point = point.within(0, size.to(F32)) - 0.5
    first = point.floor()
    t = point - first
    before, after = t * (t * (2 - t) - 1), t * t * (t - 1)
    places = [(first.to(I32) + tap).within(0, (size - 1).to(I32)) for tap in range(-1, 3)]
    return places, [before, 1 + t * t * (t - 2), t * (1 + t * (1 - t)), after]


@routine
def _sample_bicubic(
    code: Code,
    out: Value,
    xs: Value,
    ys: Value,
    inside: Value,
    width: Value,
    source: Value,
    stride: Value,
    columns: Value,
    rows: Value,
    fill: Value,
) -> None:
    offsets, lanes = code.room(4 * code.width), code.lanes
    with code.loop(width, lanes) as x:
        places, weights = _cubic(code.load(xs + x * 4, F32, lanes), columns)
        whole = [(weight * 16384 + 0.5).floor().to(I32) for weight in weights]
        # At the image's edge several taps fall on one pixel, and their weights add up.
        across = [
            total(
                (place - places[0]).equals(tap).choose(weight, 0)
                for place, weight in zip(places[tap:], whole[tap:], strict=True)
            )
            for tap in range(4)
        ]
        pairs = [across[at] & 0xFFFF | across[at + 1] << 16 for at in (0, 2)]
        lines, down = _cubic(code.load(ys + x * 4, F32, lanes), rows)
        for tap, line in enumerate(lines):
            code.store(offsets + tap * code.width, line * stride.to(I32) + places[0] * 3)
        levels = []
        for quarter in range(4):
            pixels = range(quarter, lanes, 4)
            own = [pixel for pixel in pixels for _ in range(4)]
            terms = []
            for tap, weight in enumerate(down):
                starts = (code.load(offsets + (tap * lanes + at) * 4, I32) for at in pixels)
                taken = code.gather([source + start.to(I64) for start in starts], 16)
                first, second = (
                    code.dot_pairs(precise.as_words(taken, at), pair.pick(own).view(I16))
                    for at, pair in enumerate(pairs)
                )
                terms.append((first + second).to(F32) * weight.pick(own))
            levels.append((total(terms) * 2.0**-14 + 0.05).to(I32))
        code.store(out + x * 4, _filled(code, precise.to_bytes(code, levels), inside, x, fill))


@part(*[types.int64] * 5, SOURCE_TYPE, types.int64)
def bicubic_row(
    out: int, xs: int, ys: int, inside: int, width: int, source: np.void, fill: int
) -> None:
    address, stride = source["address"], source["stride"]
    _sample_bicubic(
        out, xs, ys, inside, width, address, stride, source["width"], source["height"], fill
    )


@helper
def _holds(box: tuple[float, float, float, float], x: float, y: float) -> bool:
    return box[0] <= x <= box[2] and box[1] <= y <= box[3]


@part(SOURCE_TYPE, OWN_STAGES, types.int64, TARGET_TYPE, types.int64, types.int64, AHEAD)
def draw(
    source: np.void,
    stages: np.ndarray,
    sampler: int,
    target: np.void,
    canvas: int,
    fill: int,
    ahead: Ahead,
) -> None:
    width = target["width"]
    size = 4 * ((width + GROUP - 1) & -GROUP)
    scratch = np.empty(4 * size + 64, np.uint8)
    xs = address_of(scratch, 64)
    ys, inside, row = xs + size, xs + 2 * size, xs + 3 * size
    left, top = source["shift_x"], source["shift_y"]
    right = left + stages[-1, WIDTH] * source["scale_x"]
    bottom = top + stages[-1, HEIGHT] * source["scale_y"]
    plane, terms = plane_bytes(target, canvas) * (sampler != BICUBIC), target["terms"].ctypes.data
    address, stride = source["address"], source["stride"]
    columns, rows = source["width"], source["height"]
    less = 63 * (sampler == CUT_BILINEAR)
    below = address + stride * (rows > 1)
    # `_locate_inner` has 16 bits for a row and a stride.
    is_simple = len(stages) == 1 and NEAREST < sampler < BICUBIC and max(stride, rows) < 1 << 15
    a, b, c, d, e, f = into_source(source, stages[0])
    inner = max(left, 0) + 1, max(top, 0) + 1, min(right, columns) - 1, min(bottom, rows) - 1
    for y in range(target["height"]):
        out = row_address(target, y, canvas, plane, row)
        fetch(y, ahead[0], ahead[1], ahead[2], ahead[3])
        x0, y0 = a / 2 + b * (y + 0.5) + c, d / 2 + e * (y + 0.5) + f
        is_inner = is_simple and _holds(inner, x0, y0)
        is_inner = is_inner and _holds(inner, x0 + a * (width - 1), y0 + d * (width - 1))
        if is_inner:
            _locate_inner(xs, ys, width, stride, x0, y0, a, d)
        else:
            trace_row(source, stages, y, width, xs, ys)
            _mark_inside(inside, xs, ys, width, left, top, right, bottom)
        if sampler == BICUBIC:
            bicubic_row(out, xs, ys, inside, width, source, fill)
        else:
            if not is_inner:
                _locate(xs, ys, width, stride, columns, rows, sampler == NEAREST)
            marks = 0 if is_inner else inside
            _sample_bilinear(out, plane, terms, xs, ys, marks, width, address, below, fill, less)
        if out == row:
            emit_row(target, y, out)
    keep(scratch)
