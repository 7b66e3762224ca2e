"""Draw images through their stages: the one resampling that a sample gets.

Coordinates here lie on pixel edges: pixel i spans i to i + 1. A sample's stages lead from the
output back to the original image. Each is a matrix into an earlier frame (6 numbers), that
frame's width and height, and what lies outside it. The last frame is the image itself.

Without rotation the two axes are filtered apart, with a filter of `pipeline.filters`. With it,
each pixel is a bilinear sample, from a filtered copy where the image shrinks much.
"""

import math

import numpy as np
from numba import from_dtype, types

from loader_server.kernels import rows
from loader_server.kernels.compiler import allocating, helper, kernel
from loader_server.kernels.emit import TARGET, TARGETS, UINT8, drain, emit_row
from loader_server.kernels.taps import NEAREST, PROFILE, taps

WIDTH, HEIGHT, MODE = 6, 7, 8
PLAIN = math.inf

# Pixels in memory. A point x of the original image lies at `x * scale_x + shift_x` in them.
SOURCE = np.dtype(
    [
        *((name, "i8") for name in ("address", "width", "height")),
        *((name, "f8") for name in ("scale_x", "scale_y", "shift_x", "shift_y")),
    ],
    align=True,
)
SOURCES = from_dtype(SOURCE)[::1]
STAGES = types.float64[:, :, ::1]


@allocating
def own_stages(stages: np.ndarray) -> np.ndarray:
    """One sample's stages, without the rows that are there for others in its batch."""
    first = 0
    while stages[first, MODE] == rows.OPEN:
        first += 1
    return stages[first:]


@helper
def fenced(point: float, size: float, mode: float) -> float:
    """`rows.fence_points` for one coordinate."""
    if not (point < 0 or point > size):
        return point
    if mode == rows.CONSTANT:
        return math.nan
    if mode == rows.EDGE:
        return min(max(point, 0.5), size - 0.5)
    margin = 0.5 if mode == rows.REFLECT else 0.0
    span = max(size - 2 * margin, 1e-3)
    return span - abs((point - margin) % (2 * span) - span) + margin


@helper
def is_upright(stages: np.ndarray) -> bool:
    for stage in range(len(stages)):  # noqa: SIM110
        if stages[stage, 1] != 0 or stages[stage, 3] != 0:
            return False
    return True


@helper
def steps(stages: np.ndarray) -> tuple[float, float]:
    """How many of the original's pixels an output pixel spans, along the original's two axes."""
    a, b, d, e = 1.0, 0.0, 0.0, 1.0
    for stage in range(len(stages)):
        m = stages[stage]
        a, b, d, e = (
            m[0] * a + m[1] * d,
            m[0] * b + m[1] * e,
            m[3] * a + m[4] * d,
            m[3] * b + m[4] * e,
        )
    return math.sqrt(a * a + b * b), math.sqrt(d * d + e * e)


@helper
def _fenced_range(low: float, high: float, size: float, mode: float) -> tuple[float, float]:
    if mode >= rows.REFLECT:
        low, high = min(low, 2 * size - 1 - high), max(high, 1 - low)
    return min(max(low, 0.0), size - 0.5), max(min(high, size), 0.5)


@helper
def region(stages: np.ndarray, width: int, height: int) -> tuple[float, float, float, float]:
    """A box in the original image that holds every point that the output samples."""
    left, top, right, bottom = 0.0, 0.0, float(width), float(height)
    for stage in range(len(stages)):
        m = stages[stage]
        x, y, w, h = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
        x, y = m[0] * x + m[1] * y + m[2], m[3] * x + m[4] * y + m[5]
        w, h = abs(m[0]) * w + abs(m[1]) * h, abs(m[3]) * w + abs(m[4]) * h
        left, right = _fenced_range(x - w, x + w, m[WIDTH], m[MODE])
        top, bottom = _fenced_range(y - h, y + h, m[HEIGHT], m[MODE])
    return left, top, right, bottom


@helper
def trace_axis(stages: np.ndarray, axis: int, scale: float, shift: float, out: np.ndarray) -> None:
    """Where each output column or row lies in the source, without rotation. NaN means fill."""
    for at in range(len(out)):
        out[at] = at + 0.5
    for stage in range(len(stages)):
        m = stages[stage]
        for at in range(len(out)):
            out[at] = fenced(m[4 * axis] * out[at] + m[3 * axis + 2], m[WIDTH + axis], m[MODE])
    for at in range(len(out)):
        out[at] = out[at] * scale + shift


@helper
def _fetch_ahead(ahead: tuple[int, int, int, int], y: int, height: int) -> None:
    """Ask for this row's share of the next sample's pixels, so that they are cached in time."""
    address, stride, length, count = ahead
    for row in range(y * count // height, (y + 1) * count // height):
        rows.prefetch(address + row * stride, length)


@allocating
def _draw_upright(
    source: np.void,
    columns: np.ndarray,
    lines: np.ndarray,
    reach: tuple[float, float],
    profile: np.ndarray,
    fill: int | np.int64,
    target: np.void,
    canvas: int | np.int64,
    ahead: tuple[int, int, int, int],
) -> None:
    width, height = len(columns), len(lines)
    lefts, across = taps(columns, source["width"], reach[0], profile)
    tops, down = taps(lines, source["height"], reach[1], profile)
    pairs_x, pairs_y = across.shape[1] // 2, down.shape[1] // 2
    first, last = source["width"] - 1, 0
    for x in range(width):
        if lefts[x] >= 0:
            first, last = min(first, lefts[x]), max(last, lefts[x] + 2 * pairs_x)
    length = 3 * max(min(last, source["width"]) - first, 0)

    padded = width + 8
    offsets, inside = np.zeros(padded, np.int32), np.zeros(padded, np.int32)
    weights = np.zeros(padded * pairs_x, np.uint64)
    has_fill = False
    for x in range(width):
        if lefts[x] < 0:
            has_fill = True
            continue
        offsets[x], inside[x] = 3 * (lefts[x] - first), -1
        for pair in range(pairs_x):
            both = (across[x, 2 * pair] & 255) | (across[x, 2 * pair + 1] & 255) << 8
            weights[rows.weight_place(x, pair, pairs_x)] = both * 0x0001000100010001

    blended = np.empty(length + 6 * pairs_x + rows.SLACK, np.uint8)
    row, spare = np.empty(padded, np.uint32), np.empty(256, np.uint8)
    starts = np.empty(2 * pairs_y, np.int64)
    _filter_rows(
        source, first, length, tops, down, starts, blended, offsets, weights, pairs_x,
        inside, has_fill, fill, width, height, row, spare, target, canvas, ahead,
    )  # fmt: skip


@helper
def _filter_rows(
    source: np.void,
    first: int,
    length: int,
    tops: np.ndarray,
    down: np.ndarray,
    starts: np.ndarray,
    blended: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    pairs_x: int,
    inside: np.ndarray,
    has_fill: bool,
    fill: int | np.int64,
    width: int,
    height: int,
    row: np.ndarray,
    spare: np.ndarray,
    target: np.void,
    canvas: int | np.int64,
    ahead: tuple[int, int, int, int],
) -> None:
    line, table, places = blended.ctypes.data, weights.ctypes.data, offsets.ctypes.data
    for y in range(height):
        out = canvas + y * width * 4 if canvas else np.int64(row.ctypes.data)
        _fetch_ahead(ahead, y, height)
        if tops[y] < 0:
            rows.fill_row(out, width, fill)
        else:
            for tap in range(len(starts)):
                at = min(tops[y] + tap, source["height"] - 1)
                starts[tap] = source["address"] + 3 * (at * source["width"] + first)
            # Constant counts let the compiler unroll the common cases.
            upper, vertical = starts.ctypes.data, down[y].ctypes.data
            if len(starts) == 2:
                rows.blend_rows(line, upper, vertical, 1, length)
            elif len(starts) == 4:
                rows.blend_rows(line, upper, vertical, 2, length)
            else:
                rows.blend_rows(line, upper, vertical, len(starts) // 2, length)
            if pairs_x == 1:
                rows.blend_columns(out, line, places, table, 1, width)
            elif pairs_x == 2:
                rows.blend_columns(out, line, places, table, 2, width)
            else:
                rows.blend_columns(out, line, places, table, pairs_x, width)
            if has_fill:
                rows.fill_outside(out, inside.ctypes.data, width, fill)
        if not canvas:
            emit_row(target, y, out, spare.ctypes.data)


@helper
def _draw_rotated(
    source: np.void,
    stages: np.ndarray,
    nearest: bool,
    fill: int,
    target: np.void,
    canvas: int,
    ahead: tuple[int, int, int, int],
    scratch: np.ndarray,
) -> None:
    width, height, last = target["width"], target["height"], len(stages) - 1
    xs, ys, inside = scratch[0].ctypes.data, scratch[1].ctypes.data, scratch[2].ctypes.data
    stride = source["width"] * 3
    below = source["address"] + (stride if source["height"] > 1 else 0)
    left, top = source["shift_x"], source["shift_y"]
    right = left + stages[last, WIDTH] * source["scale_x"]
    bottom = top + stages[last, HEIGHT] * source["scale_y"]
    for y in range(height):
        for stage in range(len(stages)):
            m = stages[stage]
            a, b, c, d, e, f = m[0], m[1], m[2], m[3], m[4], m[5]
            if stage == last:
                sx, sy = source["scale_x"], source["scale_y"]
                a, b, c, d, e, f = a * sx, b * sx, c * sx + left, d * sy, e * sy, f * sy + top
            if stage == 0:
                x0, y0 = a / 2 + b * (y + 0.5) + c, d / 2 + e * (y + 0.5) + f
                rows.start_points(xs, ys, width, x0, y0, a, d)
            else:
                rows.map_points(xs, ys, width, a, b, c, d, e, f)
            if stage < last:
                rows.fence_points(xs, width, m[WIDTH], int(m[MODE]))
                rows.fence_points(ys, width, m[HEIGHT], int(m[MODE]))
        rows.locate_points(
            xs, ys, inside, width, stride, source["width"], source["height"],
            left, top, right, bottom, int(nearest),
        )  # fmt: skip
        out = canvas + y * width * 4 if canvas else np.int64(scratch[3].ctypes.data)
        _fetch_ahead(ahead, y, height)
        rows.sample_points(out, xs, ys, inside, width, source["address"], below, fill)
        if not canvas:
            emit_row(target, y, out, scratch[4].ctypes.data)


@helper
def _window(
    source: np.void, stages: np.ndarray, target: np.void, margin: int
) -> tuple[int, int, int, int]:
    """The source's pixels under the output: left, top, width and height."""
    left, top, right, bottom = region(stages, target["width"], target["height"])
    x = int(min(max(left * source["scale_x"] + source["shift_x"] - margin, 0), source["width"] - 1))
    y = int(min(max(top * source["scale_y"] + source["shift_y"] - margin, 0), source["height"] - 1))
    x2 = min(math.ceil(right * source["scale_x"] + source["shift_x"]) + margin, source["width"])
    y2 = min(math.ceil(bottom * source["scale_y"] + source["shift_y"]) + margin, source["height"])
    return x, y, max(x2 - x, 1), max(y2 - y, 1)


@allocating
def _smoothed(
    source: np.void,
    stages: np.ndarray,
    target: np.void,
    shrink: tuple[float, float],
    profile: np.ndarray,
    out: np.void,
) -> np.ndarray:
    """Describe in `out` a copy of the window that bilinear samples can read without aliasing."""
    x, y, width, height = _window(source, stages, target, 1)
    step_x, step_y = max(shrink[0] / 2, 1.0), max(shrink[1] / 2, 1.0)
    columns = np.empty(math.ceil(width / step_x))
    lines = np.empty(math.ceil(height / step_y))
    for at in range(len(columns)):
        columns[at] = x + (at + 0.5) * step_x
    for at in range(len(lines)):
        lines[at] = y + (at + 0.5) * step_y
    # The two filters together are as wide as one triangle of the whole shrink.
    reach_x = math.sqrt(max(shrink[0] * shrink[0] - step_x * step_x, 1.0))
    reach_y = math.sqrt(max(shrink[1] * shrink[1] - step_y * step_y, 1.0))
    pixels = np.empty(len(columns) * len(lines) * 3 + rows.SLACK, np.uint8)
    copies = np.empty(1, TARGET)
    copy = copies[0]
    copy["address"] = out["address"] = pixels.ctypes.data
    copy["width"] = out["width"] = len(columns)
    copy["height"] = out["height"] = len(lines)
    copy["channels"], copy["dtype"], copy["packed"] = 3, UINT8, 1
    zero = np.int64(0)
    _draw_upright(
        source, columns, lines, (reach_x, reach_y), profile, zero, copy, zero, (0, 0, 0, 0)
    )
    _keep(copies)
    out["scale_x"], out["shift_x"] = source["scale_x"] / step_x, (source["shift_x"] - x) / step_x
    out["scale_y"], out["shift_y"] = source["scale_y"] / step_y, (source["shift_y"] - y) / step_y
    return pixels


@allocating
def _keep(array: np.ndarray) -> int:
    """numba frees an array after its last use by name; an address or a record is no such use."""
    return len(array)


@kernel(
    types.void(
        SOURCES, STAGES, TARGETS, *[types.int64] * 4, PROFILE, types.float64, types.int64[::1]
    )
)
def draw(
    sources: np.ndarray,
    stages: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    canvas: int,
    fill: int,
    profile: np.ndarray,
    filter_from: float,
    progress: np.ndarray,
) -> None:
    """Draw samples `start` to `stop` straight into their targets, or one onto an RGBX `canvas`.

    `filter_from` is the shrink above which a rotated image is filtered, or NEAREST, or PLAIN.
    `progress[0]` names the sample in hand, for whoever finds this process dead.
    """
    for sample in range(start, stop):
        progress[0] = sample
        source, target, own = sources[sample], targets[sample], own_stages(stages[sample])
        ahead = (0, 0, 0, 0)
        if sample + 1 < len(sources) and sources[sample + 1]["address"]:
            coming = sources[sample + 1]
            x, y, w, h = _window(coming, own_stages(stages[sample + 1]), targets[sample + 1], 0)
            if w * h < 1 << 17:
                stride = coming["width"] * 3
                ahead = (coming["address"] + y * stride + x * 3, stride, w * 3 + 63, h)
        step_x, step_y = steps(own)
        shrink = (step_x * source["scale_x"], step_y * source["scale_y"])
        if is_upright(own):
            columns, lines = np.empty(target["width"]), np.empty(target["height"])
            trace_axis(own, 0, source["scale_x"], source["shift_x"], columns)
            trace_axis(own, 1, source["scale_y"], source["shift_y"], lines)
            reach = (min(shrink[0], source["width"]), min(shrink[1], source["height"]))
            if filter_from == NEAREST:
                reach = (NEAREST, NEAREST)
            elif filter_from == PLAIN:
                reach = (1.0, 1.0)
            _draw_upright(source, columns, lines, reach, profile, fill, target, canvas, ahead)
            continue
        scratch = np.empty((5, target["width"] + 64), np.float32)
        nearest = filter_from == NEAREST
        if not nearest and max(shrink[0], shrink[1]) > filter_from:
            copies = np.empty(1, SOURCE)
            shrink = (min(shrink[0], source["width"]), min(shrink[1], source["height"]))
            pixels = _smoothed(source, own, target, shrink, profile, copies[0])
            _draw_rotated(copies[0], own, nearest, fill, target, canvas, ahead, scratch)
            _keep(pixels)
            _keep(copies)
        else:
            _draw_rotated(source, own, nearest, fill, target, canvas, ahead, scratch)
    drain()
