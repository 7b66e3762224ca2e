"""Draw planes of any depth through an image's stages, in floats.

It weighs the same pixels as `resample` does. A plane's coordinates lie on its pixels' edges.
"""

import math

import numpy as np

from loader_server.kernels import rotated, sources
from loader_server.kernels.arrays import Floats, Planes, Singles, Stages, StoredBytes
from loader_server.kernels.code import ArrayValue, Code, routine
from loader_server.kernels.compiler import address_of, allocating, helper, kernel, part
from loader_server.kernels.frames import Matrix, around, product
from loader_server.kernels.resample import Filtering, filtering_of, smoothing
from loader_server.kernels.sources import WholeBox
from loader_server.kernels.stages import is_upright, region, trace, trace_axis, used_stages
from loader_server.kernels.taps import NEAREST, Pieces
from loader_server.kernels.vector import F32, I32, I64, Value, Variable

# The values' index in `BAND_TYPES`, and then their bands, their height and their width.
_Shape = tuple[int, int, int, int]
# Planes and their shape, the frame that is resampled, and the part of it that shows them.
_Stored = tuple[StoredBytes, _Shape, WholeBox, WholeBox]
_Span = tuple[int, int]
# The terms have a row for each band of the output, and these columns.
TOP, FILL, LOW, HIGH, MEAN, STD = range(6)
_ROUNDING = 1e-6
_LANES = 8


@helper
def _weight(distance: float, pieces: np.ndarray) -> float:
    piece, total = int(distance), 0.0
    for degree in range(len(pieces) if piece < pieces.shape[1] else 0):
        total = total * (distance - piece) + pieces[degree, piece]
    return total


@allocating
def _taps(
    points: np.ndarray, frame: _Span, seen: _Span, reach: float, pieces: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return each point's first pixel, its count of pixels, their weights, and the image's share.

    The filter weighs the pixels of the `frame`. Those outside of `seen` are fill.
    """
    width, count = max(reach, 1.0), len(points)
    support = width * pieces.shape[1]
    firsts, counts = np.full(count, seen[0]), np.zeros(count, np.int64)
    weights = np.zeros((count, min(int(2 * support) + 2, max(seen[1] - seen[0], 1))), np.float32)
    shares = np.zeros(count, np.float32)
    for index in range(count):
        if math.isnan(points[index]):
            continue
        centre = min(max(points[index], frame[0] + 1e-3), frame[1] - 1e-3)
        low = max(math.floor(centre - support + 0.5 + _ROUNDING), frame[0])
        high = min(math.ceil(centre + support - 0.5 - _ROUNDING), frame[1])
        is_centred = width < 1 + _ROUNDING and abs(centre % 1 - 0.5) < _ROUNDING
        if reach == NEAREST or is_centred:
            low, high, centre = math.floor(centre), math.floor(centre) + 1, np.floor(centre) + 0.5
        first, stop, total, shown = max(low, seen[0]), min(high, seen[1]), 0.0, 0.0
        for pixel in range(low, high):
            total += _weight(abs(pixel + 0.5 - centre) / width, pieces)
        for pixel in range(first, stop):
            weight = _weight(abs(pixel + 0.5 - centre) / width, pieces)
            weights[index, pixel - first], shown = weight / total, shown + weight
        if first < stop:
            firsts[index], counts[index], shares[index] = first, stop - first, shown / total
    return firsts, counts, weights, shares


@helper
def _weigh_rows(
    out: np.ndarray, values: np.ndarray, start: int, stride: int, weights: np.ndarray
) -> None:
    """Set `out` to the weighted sum of the rows from `start` on."""
    for tap in range(len(weights)):
        first, weight = np.uint64(start + tap * stride), weights[tap]
        if tap:
            for x in range(len(out)):
                out[x] += weight * np.float32(values[first + np.uint64(x)])
        else:
            for x in range(len(out)):
                out[x] = weight * np.float32(values[first + np.uint64(x)])


@routine
def _weigh_runs(
    code: Code, out: Value, values: Value, firsts: Value, weights: ArrayValue, runs: list
) -> None:
    """Set each of `out` to a weighted sum of the floats from its place in `firsts` on.

    `weights` has a row for each tap. The taps come in runs of an even length, which lie `stride`
    apart. A value without a weight is left out, even if it is not finite.
    """
    run, stride = runs
    with code.loop(weights.columns, _LANES) as x:
        places = [code.load(firsts + (x + lane) * 4, I32).to(I64) for lane in range(_LANES)]
        sums = Variable(code.constant(F32, [0.0] * _LANES))
        start, left = Variable(values), Variable(run)
        with code.loop(weights.rows, 2) as tap:
            pairs = code.gather([start.get() + place * 4 for place in places]).view(F32)
            for side in (0, 1):
                cell = weights.address + ((tap + side) * weights.columns + x) * 4
                weight = code.load(cell, F32, _LANES)
                term = weight * pairs.pick(range(side, 2 * _LANES, 2))
                sums.add(weight.equals(0).choose(0.0, term))
            is_last = left.get().equals(2)
            start.add(is_last.choose(stride - run + 2, 2) * 4)
            left.set(is_last.choose(run, left.get() - 2))
        code.store(out + x * 4, sums.get())


@helper
def _finish(
    out: np.ndarray, sums: np.ndarray, shares: np.ndarray, share: np.float32, terms: np.ndarray
) -> None:
    """Write one band's row. The image's part of a pixel is `shares * share`, and the rest fill."""
    top, fill, low, high = terms[TOP], terms[FILL], terms[LOW], terms[HIGH]
    mean, factor = terms[MEAN], np.float32(1) / terms[STD]
    for x in range(len(out)):
        value = sums[x] / top + (np.float32(1) - shares[x] * share) * fill
        out[x] = ((low if value < low else high if value > high else value) - mean) * factor


@part
def filter_axes(
    source: _Stored, columns: Floats, lines: Floats, how: Filtering, terms: Singles, out: Planes
) -> None:
    """Draw an output whose columns and lines lie at these places of the planes. NaN means fill."""
    data, (kind, bands, height, width), frame, seen = source
    xs, across, weights_x, shares_x = _taps(columns, frame[::2], seen[::2], how.reach_x, how.pieces)
    ys, down, weights_y, shares_y = _taps(lines, frame[1::2], seen[1::2], how.reach_y, how.pieces)
    left, right, most = width, 0, 0
    for x in range(len(xs)):
        if across[x]:
            left, right = min(left, xs[x]), max(right, xs[x] + across[x])
            most = max(most, across[x])
    # After a crop or a mirror alone, the columns are neighbours and need no weighing.
    step = (1 if xs[0] == left else -1) if most == 1 and right - left == len(xs) else 0
    padded, run, length = (len(xs) + _LANES - 1) & -_LANES, (most + 1) & -2, max(right - left, 0)
    firsts, weights = np.zeros(padded, np.int32), np.zeros((run, padded), np.float32)
    for x in range(len(xs)):
        for tap in range(across[x]):
            firsts[x], weights[tap, x] = xs[x] - left, weights_x[x, tap]
        if step and (weights[0, x] != 1 or xs[x] != xs[0] + step * x):
            step = 0
    row, sums = np.empty(length + run, np.float32)[:length], np.empty(padded, np.float32)
    halves, floats = data[: len(data) & -2], data[: len(data) & -4].view(np.float32)
    unsigned, signed = halves.view(np.uint16), halves.view(np.int16)
    for plane in range(min(bands, len(out))):
        for y in range(len(ys)):
            start, factors = (plane * height + ys[y]) * width + left, weights_y[y, : down[y]]
            if not down[y]:
                row[:] = 0
            elif kind == 0:
                _weigh_rows(row, data, start, width, factors)
            elif kind == 1:
                _weigh_rows(row, unsigned, start, width, factors)
            elif kind == 2:
                _weigh_rows(row, signed, start, width, factors)
            else:
                _weigh_rows(row, floats, start, width, factors)
            if step < 0:
                for x in range(length):
                    sums[x] = row[np.uint64(length - 1 - x)]
            elif not step:
                _weigh_runs(sums, row, firsts, weights, (run, 0))
            # The last plane serves the further bands too.
            for band in range(plane, plane + 1 if plane < bands - 1 else len(out)):
                _finish(out[band, y], row if step > 0 else sums, shares_x, shares_y[y], terms[band])


def _spread(point: Value, size: Value, sampler: int) -> tuple[Value, list[Value]]:
    """Return the first pixel around each point along one axis, and the weights from there on."""
    if sampler == rotated.NEAREST:
        return rotated.clamped(point.floor().to(I32), [point.like(1.0), point.like(0.0)], size)
    first = (point - 0.5 + _ROUNDING).floor()
    t = point - 0.5 - first
    t = (t > _ROUNDING).choose(t, 0.0)
    if sampler == rotated.BICUBIC:
        return rotated.clamped(first.to(I32) - 1, rotated.cubic_weights(t), size)
    return rotated.clamped(first.to(I32), [1 - t, t], size)


@routine
def _locate_row(
    code: Code, out: list, weights: ArrayValue, stages: ArrayValue, into: list, row: list
) -> None:
    """Write a row's first pixels, shares and weights, for `_weigh_runs` and `_finish`."""
    (firsts, shares), (y, width, height, sampler) = out, row
    for kind in rotated.NEAREST, rotated.BILINEAR, rotated.BICUBIC:
        with code.when(sampler.equals(kind)), code.loop(weights.columns, _LANES) as x:
            u = code.centres(x, _LANES)
            u, v = trace(code, stages, {0: u, 1: u.like(y.to(u.kind) + 0.5)}).values()
            is_inside = (u + v).equals(u + v)
            left, across = _spread(is_inside.choose(u * into[0] + into[2], 0.0), width, kind)
            top, down = _spread(is_inside.choose(v * into[4] + into[5], 0.0), height, kind)
            code.store(firsts + x * 4, top * width.to(I32) + left)
            code.store(shares + x * 4, is_inside.to(I32).to(F32))
            for tap, weight in enumerate(one * other for one in down for other in across):
                cell = weights.address + (weights.columns * tap + x) * 4
                code.store(cell, is_inside.choose(weight, 0.0).to(F32))


@part
def sample_points(
    planes: Planes, stages: Stages, into: Matrix, sampler: int, terms: Singles, out: Planes
) -> None:
    """Take one sample for each pixel. `into` leads from the last stage's frame into the planes.

    The last plane serves further bands too. Four rows and four values past it must be readable.
    """
    sampler = rotated.BILINEAR if sampler == rotated.CUT_BILINEAR else sampler
    run, padded = 4 if sampler == rotated.BICUBIC else 2, (out.shape[2] + _LANES - 1) & -_LANES
    firsts, weights = np.empty(padded, np.int32), np.empty((run * run, padded), np.float32)
    shares, sums = np.empty(padded, np.float32), np.empty(padded, np.float32)
    located, (height, width) = (address_of(firsts), address_of(shares)), planes.shape[1:]
    for y in range(out.shape[1]):
        _locate_row(located, weights, stages, into, (y, width, height, sampler))
        for band in range(len(out)):
            if band < len(planes):
                _weigh_runs(sums, planes[band], firsts, weights, (run, width))
            _finish(out[band, y], sums, shares, np.float32(1), terms[band])


@kernel
def draw(
    data: StoredBytes,
    shape: _Shape,
    stages: Stages,
    pieces: Pieces,
    sampler: int,
    filter_from: float,
    terms: Singles,
    out: Planes,
) -> None:
    """Fill `out` with `(value / top - mean) / std`, where the quotient stays from low to high.

    A lone plane serves all bands. `pieces`, `sampler` and `filter_from` are those of a `Sampling`.
    """
    stages, (height, width) = used_stages(stages), shape[2:]
    placement = sources.spanning(stages, width, height)
    how = filtering_of(stages, placement, (pieces, sampler, filter_from))
    last = sources.resampled_stage(stages) % len(stages)
    into, frame, seen = sources.extents(stages, last, placement)
    seen = max(seen[0], 0), max(seen[1], 0), min(seen[2], width), min(seen[3], height)
    outer = stages[: last + 1]
    if is_upright(stages):
        columns = trace_axis(outer, 0, into[0], into[2], out.shape[2])
        lines = trace_axis(outer, 1, into[4], into[5], out.shape[1])
        filter_axes((data, shape, frame, seen), columns, lines, how, terms, out)
        return
    # The samples are taken from a copy in floats, which is smoothed where it shrinks much.
    if max(how.reach_x, how.reach_y) <= filter_from:
        how = Filtering(pieces, sampler, filter_from, 1.0, 1.0)
    step_x, step_y, how = smoothing(how, width, height)
    left, top, right, bottom = around(into, region(outer, out.shape[2], out.shape[1]))
    left = max(np.floor(left - 3 * step_x), frame[0])
    top = max(np.floor(top - 3 * step_y), frame[1])
    columns = sources.spaced(left, min(right + 3 * step_x, frame[2]), step_x)
    lines = sources.spaced(top, min(bottom + 3 * step_y, frame[3]), step_y)
    count = 1  # A lone plane is copied once, unless the bands' fills differ.
    for band in range(len(out)):
        count = len(out) if shape[1] > 1 or terms[band, FILL] != terms[0, FILL] else count
    memory = np.empty((count * len(lines) + 4) * len(columns) + 4, np.float32)
    copy = memory[: -4 * len(columns) - 4].reshape(count, len(lines), len(columns))
    plain, final = terms.copy(), terms.copy()
    for band in range(len(out)):
        plain[band, MEAN], plain[band, STD], final[band, TOP] = 0, 1, 1
    filter_axes((data, shape, frame, seen), columns, lines, how, plain, copy)
    into = product((1 / step_x, 0.0, -left / step_x, 0.0, 1 / step_y, -top / step_y), into)
    sample_points(copy, outer, into, sampler, final, out)
