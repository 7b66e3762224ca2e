"""Resample one row. Sources are RGB bytes; results are RGBX, one 32-bit lane a pixel.

Loops run in whole vectors, so every buffer, the source included, needs `SLACK` spare bytes.
Weights have 7 bits and are stored negated, because -128 fits a signed byte and 128 does not.
"""

from __future__ import annotations

from loader_server.kernels.vector import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Code,
    Real,
    Value,
    Variable,
    routine,
)

SLACK = 64
# What lies outside a padded frame.
OPEN, CONSTANT, EDGE, REFLECT, SYMMETRIC = range(5)

# `Code.narrow` of two vectors that hold these pixels gives the eight in order.
_HALVES = ((0, 1, 4, 5), (2, 3, 6, 7))
_NEIGHBOURS = [8 * pixel + byte for pixel in range(4) for byte in (0, 3, 1, 4, 2, 5, 2, 5)]
_ZIPPED = [
    [part + 16 * lane + byte + row for lane in (0, 1) for byte in range(8) for row in (0, 32)]
    for part in (0, 8)
]


def _levels(code: Code, first: Value, second: Value) -> Value:
    return code.narrow((64 - first) >> 7, (64 - second) >> 7)


def _pairs(code: Code, base: Value, offsets: list[Value]) -> Value:
    """Four pixels and their right neighbours, channel beside channel."""
    return code.gather([base + offset for offset in offsets]).pick(_NEIGHBOURS)


def _offsets(code: Code, table: Value, x: Value, pixels: tuple[int, ...]) -> list[Value]:
    return [code.load(table + (x + pixel) * 4, I32).to(I64) for pixel in pixels]


@routine
def blend_rows(
    code: Code, out: Value, rows: Value, weights: Value, pairs: Value, length: Value
) -> None:
    """The weighted sum of `2 * pairs` source rows, whose addresses are in `rows`."""
    with code.loop(length, 32) as x:
        sums = [Variable(code.constant(I16, [0] * 16)) for _ in _ZIPPED]
        with code.loop(pairs) as pair:
            upper, lower = (
                code.load(code.load(rows + pair * 16 + at, I64) + x, I8, 32) for at in (0, 8)
            )
            weight = code.load(weights + pair * 2, I16).spread(16).view(I8)
            for total, order in zip(sums, _ZIPPED, strict=True):
                total.add(code.dot_pairs(upper.pick(order, lower), weight))
        code.store(out + x, _levels(code, sums[0].get(), sums[1].get()))


@routine
def blend_columns(
    code: Code, out: Value, row: Value, offsets: Value, weights: Value, pairs: Value, width: Value
) -> None:
    """Each output pixel from `2 * pairs` neighbours in `row`. `weight_place` orders `weights`."""
    with code.loop(width, LANES) as x:
        halves = []
        for half, pixels in enumerate(_HALVES):
            starts = _offsets(code, offsets, x, pixels)
            total = Variable(code.constant(I16, [0] * 16))
            with code.loop(pairs) as pair:
                weight = code.load(weights + (x * pairs + pair * 8) * 8 + half * 32, I8, 32)
                total.add(code.dot_pairs(_pairs(code, row + pair * 6, starts), weight))
            halves.append(total.get())
        code.store(out + x * 4, _levels(code, *halves))


@routine
def weight_place(code: Code, x: Value, pair: Value, pairs: Value) -> Value:
    """Which 8 bytes of `blend_columns`'s weights hold this pixel's pair, once for each channel."""
    return (x & -8) * pairs + pair * 8 + ((x & 1) | (x & 2) << 1 | (x & 4) >> 1)


@routine
def start_points(
    code: Code, xs: Value, ys: Value, width: Value, x0: Real, y0: Real, dx: Real, dy: Real
) -> None:
    with code.loop(width, LANES) as x:
        steps = (code.constant(I32, list(range(LANES))) + x.to(I32)).to(F32)
        code.store(xs + x * 4, steps * dx + x0)
        code.store(ys + x * 4, steps * dy + y0)


@routine
def map_points(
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
    with code.loop(width * 4, LANES * 4) as at:
        x, y = code.load(xs + at, F32, LANES), code.load(ys + at, F32, LANES)
        code.store(xs + at, x * a + y * b + c)
        code.store(ys + at, x * d + y * e + f)


@routine
def fence_points(code: Code, points: Value, width: Value, size: Real, mode: Value) -> None:
    """Bring coordinates outside 0..size back into it, or make them NaN, which means fill."""
    with code.loop(width * 4, LANES * 4) as at:
        point = code.load(points + at, F32, LANES)
        margin = mode.equals(REFLECT).choose(size.like(0.5), 0.0)
        span = (size - margin * 2).at_least(1e-3)
        turned = point - margin
        turned = turned - (turned / (span * 2)).floor() * (span * 2)
        folded = span.spread() - (turned - span).abs() + margin
        outside = mode.equals(EDGE).choose(point.at_least(0.5).at_most(size - 0.5), folded)
        outside = mode.equals(CONSTANT).choose(float("nan"), outside)
        code.store(points + at, ((point < 0) | (point > size)).choose(outside, point))


@routine
def locate_points(
    code: Code,
    xs: Value,
    ys: Value,
    inside: Value,
    width: Value,
    stride: Value,
    columns: Value,
    rows: Value,
    left: Real,
    top: Real,
    right: Real,
    bottom: Real,
    nearest: Value,
) -> None:
    """Replace source coordinates by byte offsets in `xs` and by packed weights in `ys`."""
    with code.loop(width * 4, LANES * 4) as at:
        x, y = code.load(xs + at, F32, LANES), code.load(ys + at, F32, LANES)
        within = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
        code.store(inside + at, within.to(I32, signed=True))
        rounding = (nearest > 0).choose(code.constant(I32, 64), 0)
        keep = (nearest > 0).choose(code.constant(I32, -128), -1)
        u, v = (
            (
                (point * 128 - 63.5).at_least(0).at_most(((size - 1) * 128).to(F32)).to(I32)
                + rounding
            )
            & keep
            for point, size in ((x, columns), (y, rows))
        )
        column = (u >> 7).at_most((columns - 1).to(I32))
        row = (v >> 7).at_most((rows - 2).at_least(0).to(I32))
        across, down = u & 127, ((v - (row << 7)) << 8).at_most(32767)
        code.store(xs + at, row * stride.to(I32) + column * 3)
        code.store(ys + at, (across + 128) | ((0 - across) & 255) << 8 | down << 16)


@routine
def sample_points(
    code: Code,
    out: Value,
    offsets: Value,
    weights: Value,
    inside: Value,
    width: Value,
    source: Value,
    below: Value,
    fill: Value,
) -> None:
    """Bilinear samples at located points. `below` is the address of the source's second row."""
    with code.loop(width, LANES) as x:
        packed = code.load(weights + x * 4, I16, 16)
        halves = []
        for pixels in _HALVES:
            starts = _offsets(code, offsets, x, pixels)
            across, down = (
                packed.pick([2 * pixel + part for pixel in pixels for _ in range(4)])
                for part in (0, 1)
            )
            upper, lower = (
                code.dot_pairs(_pairs(code, row, starts), across.view(I8))
                for row in (source, below)
            )
            halves.append(upper + code.scale_q15(lower - upper, down))
        pixels_out = _levels(code, *halves).view(I32)
        within = code.load(inside + x * 4, I32, LANES) < 0
        code.store(out + x * 4, within.choose(pixels_out, fill.to(I32)))


@routine
def fill_outside(code: Code, out: Value, inside: Value, width: Value, fill: Value) -> None:
    with code.loop(width * 4, LANES * 4) as at:
        within = code.load(inside + at, I32, LANES) < 0
        code.store(out + at, within.choose(code.load(out + at, I32, LANES), fill.to(I32)))


@routine
def fill_row(code: Code, out: Value, width: Value, fill: Value) -> None:
    with code.loop(width * 4, LANES * 4) as at:
        code.store(out + at, fill.to(I32).spread())


@routine
def prefetch(code: Code, address: Value, length: Value) -> None:
    with code.loop(length, 64) as at:
        code.prefetch(address + at)
