"""Draw through stages that rotate or shear: each pixel is a sample of the source at its point."""

import numpy as np

from loader_server.kernels import bilinear, emit, precise
from loader_server.kernels.arrays import Source, Stages
from loader_server.kernels.code import ArrayValue, Code, Reals, RecordValue, routine
from loader_server.kernels.compiler import address_of, helper, keep, part
from loader_server.kernels.emit import Destination, OutputRow
from loader_server.kernels.frames import Box, as_matrix, product
from loader_server.kernels.sources import placement_of
from loader_server.kernels.stages import HEIGHT, MODE, OPEN, WIDTH, trace
from loader_server.kernels.taps import GROUP
from loader_server.kernels.vector import F32, I8, I16, I32, I64, Value, total

# Pillow's affine maps cut their sums to whole levels, as `CUT_BILINEAR` and `BICUBIC` do.
NEAREST, BILINEAR, CUT_BILINEAR, BICUBIC = range(4)
# The addresses of three arrays with a 32-bit lane for each pixel of a row: its x and its y in the
# source, and whether it is inside the image.
_Points = tuple[int, int, int]


@routine
def _trace_row(code: Code, points: list, width: Value, stages: ArrayValue, image: Reals) -> None:
    """Lead the points (0, 0) to (width - 1, 0) through float32 stages, into this box."""
    left, top, right, bottom = image
    with code.loop(width, code.lanes) as first:
        columns = code.counting(first, code.lanes).to(F32)
        x, y = trace(code, stages, {0: columns, 1: columns.like(0.0)}).values()
        inside = ((x >= left) & (x <= right) & (y >= top) & (y <= bottom)).to(I32, signed=True)
        for address, values in zip(points, (x, y, inside), strict=True):
            code.store(address + first * 4, values)


def _filled(code: Code, pixels: Value, inside: Value, x: Value, fill: Value) -> Value:
    within = code.load(inside + x * 4, I32, code.lanes) < 0
    return within.choose(pixels.view(I32), fill.to(I32))


def _weights(u: Value, down: Value) -> Value:
    """Pack the two negated weights across as bytes, for an x in 128ths, with `down` as a word."""
    return ((u & 127).view(I16) * -255 + 128).view(I32) & 0xFFFF | down << 16


@routine
def _locate(code: Code, points: list, width: Value, source: RecordValue, nearest: Value) -> None:
    """Replace each point's x by its offset in the source, and its y by its `_weights`."""
    (xs, ys, _), columns, rows = points, source["width"], source["height"]
    half = (nearest > 0).choose(code.constant(F32, 0.0), 63.5)
    mask = (nearest > 0).choose(code.constant(I32, -128), -1)
    with code.loop(width, code.lanes) as x:
        scaled = (code.load(axis + x * 4, F32, code.lanes) * 128 - half for axis in (xs, ys))
        u, v = (
            point.within(0, ((size - 1) * 128).to(F32)).to(I32) & mask
            for point, size in zip(scaled, (columns, rows), strict=True)
        )
        column = (u >> 7).at_most((columns - 1).to(I32))
        row = (v >> 7).at_most((rows - 2).at_least(0).to(I32))
        code.store(xs + x * 4, row * source["stride"].to(I32) + column * 3)
        code.store(ys + x * 4, _weights(u, ((v - (row << 7)) << 8).at_most(32767)))


@routine
def _locate_inner(code: Code, points: list, width: Value, stride: Value, line: Reals) -> None:
    """Give the bits of `_trace_row` and `_locate` sooner, for a line that is clear of all edges."""
    (xs, ys, _), (x0, y0, dx, dy) = points, line
    sizes = (stride << 16 | 3).to(I32).spread(code.lanes).view(I16)
    with code.loop(width, code.lanes) as x:
        # Lanes past the row's end stay at its last point, and so within the source.
        steps = code.counting(x, code.lanes).at_most((width - 1).to(I32)).to(F32)
        u = (steps * (dx * 128) + x0 * 128 - 63.5).to(I32)
        v = (steps * (dy * 128) + y0 * 128 - 63.5).to(I32)
        code.store(xs + x * 4, code.dot_pairs((u >> 7 | (v >> 7) << 16).view(I16), sizes))
        code.store(ys + x * 4, _weights(u, (v & 127) << 8))


@routine
def _sample_bilinear(
    code: Code, out: OutputRow[Value], points: list, source: RecordValue, less: Value
) -> None:
    """Draw a row from located points. If the third of their addresses is 0, all are inside.

    `less` is taken from each sum before it is rounded, in 128ths of a level.
    """
    offsets, weights, inside = points
    rows = source["address"], source["address"] + (source["height"] > 1).choose(source["stride"], 0)

    def sample(x: Value) -> Value:
        packed, halves = code.load(weights + x * 4, I16, 2 * code.lanes), []
        for half in (0, 2):
            pixels = [pixel for pixel in range(code.lanes) if pixel & 2 == half]
            starts = [code.load(offsets + (x + pixel) * 4, I32).to(I64) for pixel in pixels]
            across, down = (
                packed.pick([2 * pixel + word for pixel in pixels for _ in range(4)])
                for word in (0, 1)
            )
            taken = (bilinear.gathered(code, [row + start for start in starts]) for row in rows)
            upper, lower = (code.dot_pairs(levels, across.view(I8)) for levels in taken)
            halves.append(upper + code.scale_q15(lower - upper, down) + less.to(I16))
        return bilinear.to_levels(code, *halves)

    for sink in emit.sinks(code, out):
        with code.when(inside.equals(0)):
            sink(code.lanes, sample)
        with code.when(inside > 0):
            sink(code.lanes, lambda x: _filled(code, sample(x), inside, x, out.fill))


def cubic_weights(t: Value) -> list[Value]:
    """Return the weights of four pixels, for a point at `t` past the second. Pillow's a is -1."""
    return [t * (t * (2 - t) - 1), 1 + t * t * (t - 2), t * (1 + t * (1 - t)), t * t * (t - 1)]


def clamped(first: Value, weights: list[Value], size: Value) -> tuple[Value, list[Value]]:
    """Return the first pixel and the weights of a run whose taps past an edge fall on that edge."""
    places = [(first + tap).within(0, (size - 1).to(I32)) for tap in range(len(weights))]
    merged = []
    for tap in range(len(weights)):
        pairs = zip(places[tap:], weights[tap:], strict=True)
        merged.append(total((x - places[0]).equals(tap).choose(weight, 0) for x, weight in pairs))
    return places[0], merged


def _cubic(code: Code, address: Value, size: Value) -> tuple[Value, list[Value]]:
    """Return the first of four pixels around each coordinate at this address, and their weights."""
    point = code.load(address, F32, code.lanes).within(0, size.to(F32)) - 0.5
    return point.floor().to(I32) - 1, cubic_weights(point - point.floor())


@routine
def _sample_bicubic(code: Code, out: list, points: list, source: RecordValue) -> None:
    (address, width, fill), (xs, ys, inside) = out, points
    offsets, lanes = code.room(4 * code.width), code.lanes
    with code.loop(width, lanes) as x:
        left, weights = _cubic(code, xs + x * 4, source["width"])
        whole = [(weight * 16384 + 0.5).floor().to(I32) for weight in weights]
        left, across = clamped(left, whole, source["width"])
        pairs = [across[tap] & 0xFFFF | across[tap + 1] << 16 for tap in (0, 2)]
        top, down = _cubic(code, ys + x * 4, source["height"])
        for tap in range(4):
            line = (top + tap).within(0, (source["height"] - 1).to(I32))
            code.store(offsets + tap * code.width, line * source["stride"].to(I32) + left * 3)
        levels = []
        for quarter in range(4):
            pixels = range(quarter, lanes, 4)
            spread, terms = [pixel for pixel in pixels for _ in range(4)], []
            for tap, weight in enumerate(down):
                starts = (code.load(offsets + (tap * lanes + pixel) * 4, I32) for pixel in pixels)
                taken = code.gather([source["address"] + start.to(I64) for start in starts], 16)
                first, second = (
                    code.dot_pairs(precise.as_words(taken, number), pair.pick(spread).view(I16))
                    for number, pair in enumerate(pairs)
                )
                terms.append((first + second).to(F32) * weight.pick(spread))
            levels.append((total(terms) * 2.0**-14 + 0.05).to(I32))
        code.store(address + x * 4, _filled(code, precise.to_bytes(code, levels), inside, x, fill))


@part
def bicubic_row(out: int, width: int, fill: int, points: _Points, source: Source) -> None:
    _sample_bicubic((out, width, fill), points, source)


@helper
def _holds(box: Box, x: float, y: float) -> bool:
    return box[0] <= x <= box[2] and box[1] <= y <= box[3]


@part
def draw(source: Source, stages: Stages, sampler: int, out: Destination) -> None:
    width = out.target["width"]
    size = 4 * ((width + GROUP - 1) & -GROUP)
    scratch = np.empty(4 * size + 64, np.uint8)
    spare = address_of(scratch, 64)
    points = spare + size, spare + 2 * size, spare + 3 * size
    scale_x, _, left, _, scale_y, top = placement_of(source)
    right, bottom = left + stages[-1, WIDTH] * scale_x, top + stages[-1, HEIGHT] * scale_y
    columns, rows, stride = source["width"], source["height"], source["stride"]
    inner = max(left, 0) + 1, max(top, 0) + 1, min(right, columns) - 1, min(bottom, rows) - 1
    # `_locate_inner` has 16 bits for a row and a stride.
    is_simple = len(stages) == 1 and NEAREST < sampler < BICUBIC and max(stride, rows) < 1 << 15
    plane = 0 if sampler == BICUBIC else emit.plane_bytes(out)

    # The last stage leads on into the source, where the image's box takes the place of its fence.
    rounded, last = stages.astype(np.float32), product(placement_of(source), stages[-1])
    m = rounded[-1]
    m[0], m[1], m[2], m[3], m[4], m[5] = last
    m[WIDTH], m[HEIGHT], m[MODE] = np.inf, np.inf, OPEN
    a, b, c, d, e, f = as_matrix(stages[0]) if len(stages) > 1 else last
    for y in range(out.target["height"]):
        row = emit.begin_row(out, y, plane, spare)
        x0, y0 = a / 2 + b * (y + 0.5) + c, d / 2 + e * (y + 0.5) + f
        is_inner = is_simple and _holds(inner, x0, y0)
        is_inner = is_inner and _holds(inner, x0 + a * (width - 1), y0 + d * (width - 1))
        if is_inner:
            _locate_inner(points, width, stride, (x0, y0, a, d))
        else:
            rounded[0, 2], rounded[0, 5] = x0, y0
            _trace_row(points, width, rounded, (left, top, right, bottom))
        if sampler == BICUBIC:
            bicubic_row(row.address, width, out.fill, points, source)
        else:
            if not is_inner:
                _locate(points, width, source, sampler == NEAREST)
            located = points[0], points[1], 0 if is_inner else points[2]
            _sample_bilinear(row, located, source, 63 * (sampler == CUT_BILINEAR))
        emit.end_row(out, row)
    keep(scratch)
