"""Draw planes of any depth through an image's stages, in floats.

It weighs the same pixels as `resample` does. A plane's coordinates lie on its pixels' edges.
"""

import math

import numpy as np
from numba import types

from loader_server.kernels import cuts, rotated
from loader_server.kernels.compiler import allocating, helper, kernel, part
from loader_server.kernels.frames import around, cut, product
from loader_server.kernels.stages import (
    HEIGHT,
    OWN_STAGES,
    WIDTH,
    is_upright,
    own_stages,
    region,
    steps,
    trace_axis,
    trace_points,
)
from loader_server.kernels.taps import CENTRES, NEAREST, PIECES

_INT, _FLOAT = types.int64, types.float64
_BYTES, _PLANES = types.Array(types.uint8, 1, "C", readonly=True), types.float32[:, :, ::1]
_SHAPE, _BOX = types.UniTuple(_INT, 4), types.UniTuple(_INT, 4)
# The terms have a row for each band of the output, and these columns.
_TERMS = types.float32[:, ::1]
TOP, FILL, LOW, HIGH, MEAN, STD = range(6)
_ROUNDING = 1e-6


@helper
def _weight(distance: float, pieces: np.ndarray) -> float:
    piece, total = int(distance), 0.0
    for degree in range(len(pieces) if piece < pieces.shape[1] else 0):
        total = total * (distance - piece) + pieces[degree, piece]
    return total


@allocating
def _taps(
    centres: np.ndarray,
    frame: tuple[int, int],
    seen: tuple[int, int],
    reach: float,
    pieces: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each centre's first pixel, its count of pixels, their weights, and the image's share.

    The filter weighs the pixels of the `frame`. Those outside of `seen` are fill.
    """
    width, count = max(reach, 1.0), len(centres)
    support = width * pieces.shape[1]
    firsts, counts = np.full(count, seen[0]), np.zeros(count, np.int64)
    weights = np.zeros((count, min(int(2 * support) + 2, max(seen[1] - seen[0], 1))), np.float32)
    shares = np.zeros(count, np.float32)
    for at in range(count):
        if math.isnan(centres[at]):
            continue
        centre = min(max(centres[at], frame[0] + 1e-3), frame[1] - 1e-3)
        low = max(math.floor(centre - support + 0.5 + _ROUNDING), frame[0])
        high = min(math.ceil(centre + support - 0.5 - _ROUNDING), frame[1])
        is_centred = width < 1 + _ROUNDING and abs(centre % 1 - 0.5) < _ROUNDING
        if reach == NEAREST or is_centred:
            low, high, centre = math.floor(centre), math.floor(centre) + 1, np.floor(centre) + 0.5
        first, stop, total, own = max(low, seen[0]), min(high, seen[1]), 0.0, 0.0
        for pixel in range(low, high):
            total += _weight(abs(pixel + 0.5 - centre) / width, pieces)
        for pixel in range(first, stop):
            weight = _weight(abs(pixel + 0.5 - centre) / width, pieces)
            weights[at, pixel - first], own = weight / total, own + weight
        if first < stop:
            firsts[at], counts[at], shares[at] = first, stop - first, own / total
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


@helper
def _weigh_columns(
    out: np.ndarray, row: np.ndarray, places: np.ndarray, weights: np.ndarray
) -> None:
    """A pixel without a weight is left out, even if it is not finite."""
    zero = np.float32(0)
    for tap in range(len(places)):
        own_places, own_weights = places[tap], weights[tap]
        for x in range(len(out)):
            term = own_weights[x] * row[own_places[x]]
            out[x] = (out[x] if tap else zero) + (term if own_weights[x] != 0 else zero)


@helper
def _finish(
    out: np.ndarray, sums: np.ndarray, shares: np.ndarray, share: np.float32, terms: np.ndarray
) -> None:
    """Write one band's row, of which the image has `shares` times `share`, and fill the rest."""
    top, fill, low, high = terms[TOP], terms[FILL], terms[LOW], terms[HIGH]
    mean, factor = terms[MEAN], np.float32(1) / terms[STD]
    for x in range(len(out)):
        value = sums[x] / top + (np.float32(1) - shares[x] * share) * fill
        out[x] = ((low if value < low else high if value > high else value) - mean) * factor


@part(_BYTES, _SHAPE, CENTRES, CENTRES, _BOX, _BOX, _FLOAT, _FLOAT, PIECES, _TERMS, _PLANES)
def filter_axes(
    data: np.ndarray,
    shape: tuple[int, int, int, int],
    columns: np.ndarray,
    lines: np.ndarray,
    frame: tuple[int, int, int, int],
    seen: tuple[int, int, int, int],
    reach_x: float,
    reach_y: float,
    pieces: np.ndarray,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """`columns` and `lines` are where the output's lie in the planes. NaN means fill."""
    kind, bands, height, width = shape
    xs, across, weights_x, shares_x = _taps(columns, frame[::2], seen[::2], reach_x, pieces)
    ys, down, weights_y, shares_y = _taps(lines, frame[1::2], seen[1::2], reach_y, pieces)
    left, right, most = width, 0, 0
    for x in range(len(xs)):
        if across[x]:
            left, right = min(left, xs[x]), max(right, xs[x] + across[x])
            most = max(most, across[x])
    places, weights = np.zeros((most, len(xs)), np.uint32), weights_x.T[:most].copy()
    for x in range(len(xs)):
        for tap in range(across[x]):
            places[tap, x] = xs[x] + tap - left
    # After a crop or a mirror alone, the columns are neighbours and need no weighing.
    step = (1 if xs[0] == left else -1) if most == 1 and right - left == len(xs) else 0
    for x in range(len(xs)):
        if step and (weights[0, x] != 1 or xs[x] != xs[0] + step * x):
            step = 0
    row, sums = np.empty(max(right - left, 0), np.float32), np.zeros(len(xs), np.float32)
    halves, floats = data[: len(data) & -2], data[: len(data) & -4].view(np.float32)
    unsigned, signed = halves.view(np.uint16), halves.view(np.int16)
    for band in range(len(out)):
        for y in range(len(ys)):
            start = (min(band, bands - 1) * height + ys[y]) * width + left
            own = weights_y[y, : down[y]]
            if kind == 0:
                _weigh_rows(row, data, start, width, own)
            elif kind == 1:
                _weigh_rows(row, unsigned, start, width, own)
            elif kind == 2:
                _weigh_rows(row, signed, start, width, own)
            else:
                _weigh_rows(row, floats, start, width, own)
            if not down[y]:
                row[:] = 0
            if step < 0:
                for x in range(len(sums)):
                    sums[x] = row[np.uint64(len(sums) - 1 - x)]
            elif not step:
                _weigh_columns(sums, row, places, weights)
            _finish(out[band, y], row if step > 0 else sums, shares_x, shares_y[y], terms[band])


@helper
def _spread(point: float, size: int, sampler: int, places: np.ndarray, weights: np.ndarray) -> None:
    """Set the pixels around a point on one axis, and their weights. The cubic has a = -1."""
    if sampler == rotated.NEAREST:
        places[0], weights[0] = min(max(math.floor(point), 0), size - 1), 1
        return
    first = math.floor(point - 0.5 + _ROUNDING)
    t = point - 0.5 - first
    t = t if t > _ROUNDING else 0.0
    if sampler == rotated.BICUBIC:
        weights[0], weights[1] = t * (t * (2 - t) - 1), 1 + t * t * (t - 2)
        weights[2], weights[3], first = t * (1 + t * (1 - t)), t * t * (t - 1), first - 1
    else:
        weights[0], weights[1] = 1 - t, t
    for tap in range(len(places)):
        places[tap] = min(max(first + tap, 0), size - 1)


@part(_PLANES, OWN_STAGES, types.UniTuple(_FLOAT, 6), _INT, _TERMS, _PLANES)
def sample_points(
    planes: np.ndarray,
    stages: np.ndarray,
    into: tuple[float, float, float, float, float, float],
    sampler: int,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """Take one sample for each pixel. `into` leads from the last stage's frame into the planes."""
    count = 1 if sampler == rotated.NEAREST else 4 if sampler == rotated.BICUBIC else 2
    xs, ys = np.empty(count, np.int64), np.empty(count, np.int64)
    across, down, width = np.empty(count), np.empty(count), out.shape[2]
    places = np.zeros((count * count, width), np.uint32)
    weights, shares = np.zeros((count * count, width), np.float32), np.empty(width, np.float32)
    flat, sums = planes.reshape(len(planes), -1), np.empty(width, np.float32)
    us, vs = np.empty(width), np.empty(width)
    for y in range(out.shape[1]):
        for x in range(width):
            us[x], vs[x] = x + 0.5, y + 0.5
        for stage in range(len(stages)):
            trace_points(stages[stage], us, vs)
        for x in range(width):
            u, v = us[x], vs[x]
            shares[x] = not math.isnan(u + v)
            if not shares[x]:
                weights[:, x] = 0
            else:
                _spread(into[0] * u + into[2], planes.shape[2], sampler, xs, across)
                _spread(into[4] * v + into[5], planes.shape[1], sampler, ys, down)
                for line in range(count):
                    for tap in range(count):
                        places[line * count + tap, x] = ys[line] * planes.shape[2] + xs[tap]
                        weights[line * count + tap, x] = down[line] * across[tap]
        used = len(weights)
        while used > 1 and not weights[used - 1].any():  # A right angle needs one tap.
            used -= 1
        for band in range(len(out)):
            _weigh_columns(sums, flat[band], places[:used], weights[:used])
            _finish(out[band, y], sums, shares, np.float32(1), terms[band])


@kernel(types.void(_BYTES, _SHAPE, OWN_STAGES, PIECES, _INT, _FLOAT, _TERMS, _PLANES))
def draw(
    data: np.ndarray,
    shape: tuple[int, int, int, int],
    stages: np.ndarray,
    pieces: np.ndarray,
    sampler: int,
    filter_from: float,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with `(value / top - mean) / std`, where the quotient stays from low to high.

    A lone plane serves all bands. `shape` is the values' place in `BAND_TYPES`, and then the bands,
    the height and the width. `pieces`, `sampler` and `filter_from` are those of a `Sampling`.
    """
    stages, (height, width) = own_stages(stages), shape[2:]
    placement = width / stages[-1, WIDTH], 0.0, 0.0, 0.0, height / stages[-1, HEIGHT], 0.0
    step_x, step_y = steps(stages)
    x, y = step_x * placement[0], step_y * placement[4]
    if filter_from == math.inf:
        x = y = NEAREST if sampler == rotated.NEAREST else 1.0
    last = cuts.place_of(stages) % len(stages)
    outer, (into, frame, seen) = stages[: last + 1], cuts.extents(stages, last, placement)
    seen = max(seen[0], 0), max(seen[1], 0), min(seen[2], width), min(seen[3], height)
    if is_upright(stages):
        columns, lines = np.empty(out.shape[2]), np.empty(out.shape[1])
        trace_axis(outer, 0, into[0], into[2], columns)
        trace_axis(outer, 1, into[4], into[5], lines)
        filter_axes(data, shape, columns, lines, frame, seen, x, y, pieces, terms, out)
        return
    # The samples are taken from a copy in floats, which is smoothed where it shrinks much.
    is_smoothed = max(x, y) > filter_from
    step_x, reach_x = cuts.smoothing(x if is_smoothed else 1.0, width, pieces)
    step_y, reach_y = cuts.smoothing(y if is_smoothed else 1.0, height, pieces)
    left, top, right, bottom = around(into, region(outer, out.shape[2], out.shape[1]))
    left, top, right, bottom = cut(
        (
            np.floor(left - 3 * step_x),
            np.floor(top - 3 * step_y),
            right + 3 * step_x,
            bottom + 3 * step_y,
        ),
        (float(frame[0]), float(frame[1]), float(frame[2]), float(frame[3])),
    )
    columns = left + (np.arange(max(math.ceil((right - left) / step_x), 1)) + 0.5) * step_x
    lines = top + (np.arange(max(math.ceil((bottom - top) / step_y), 1)) + 0.5) * step_y
    copy, plain = np.empty((len(out), len(lines), len(columns)), np.float32), terms.copy()
    for band in range(len(out)):
        plain[band, MEAN], plain[band, STD] = 0, 1
    filter_axes(data, shape, columns, lines, frame, seen, reach_x, reach_y, pieces, plain, copy)
    into = product((1 / step_x, 0.0, -left / step_x, 0.0, 1 / step_y, -top / step_y), into)
    final = terms.copy()
    final[:, TOP] = 1
    sample_points(copy, outer, into, sampler, final, out)
