"""Draw images through their stages, which hold at most one resampling.

Without rotation the two axes are filtered apart, with a filter of `pipeline.filters`. With it,
each pixel is a sample at its point, from a filtered copy where the image shrinks much.
"""

import math

import numpy as np
from numba import types

from loader_server.kernels import bilinear, blocks, cuts, precise, rotated
from loader_server.kernels.columns import fill_row
from loader_server.kernels.compiler import address_of, helper, keep, kernel, part
from loader_server.kernels.emit import TARGET, TARGET_TYPE, UINT8, copy_bytes, drain
from loader_server.kernels.records import QUICK_REACH, SLACK, SOURCE
from loader_server.kernels.sources import AHEAD, SOURCE_TYPE, Ahead, read_window, window
from loader_server.kernels.stages import (
    OWN_STAGES,
    STAGES,
    is_upright,
    own_stages,
    steps,
    trace_axis,
)
from loader_server.kernels.taps import CENTRES, NEAREST, PIECES, bits_for, taps
from loader_server.kernels.units import UNIT_HEIGHT, UNIT_WIDTH

_INT, _FLOAT = types.int64, types.float64
# More bytes would leave the cache before they are used.
_MOST_AHEAD = 1 << 20


@part(SOURCE_TYPE, CENTRES, CENTRES, _FLOAT, _FLOAT, PIECES, TARGET_TYPE, _INT, _INT, AHEAD)
def filter_axes(
    source: np.void,
    columns: np.ndarray,
    lines: np.ndarray,
    reach_x: float,
    reach_y: float,
    pieces: np.ndarray,
    target: np.void,
    canvas: int,
    fill: int,
    ahead: Ahead,
) -> None:
    """`columns` and `lines` are where the output's lie in the source. NaN means fill."""
    reach_x, reach_y = min(reach_x, source["width"]), min(reach_y, source["height"])
    is_quick = pieces.shape[1] == 1 and max(reach_x, reach_y) <= QUICK_REACH
    bits_x = bilinear.BITS if is_quick else bits_for(reach_x)
    bits_y = bilinear.BITS if is_quick else bits_for(reach_y)
    across = taps(columns, source["width"], reach_x, pieces, bits_x, 1)
    down = taps(lines, source["height"], reach_y, pieces, bits_y, 2 - is_quick)
    if is_quick:
        bilinear.draw(source, across, down, target, canvas, fill, ahead)
    else:
        precise.draw(source, across, down, bits_x, bits_y, target, canvas, fill, ahead)


@part(SOURCE_TYPE, OWN_STAGES, _FLOAT, _FLOAT, PIECES, TARGET_TYPE, _INT, _INT, AHEAD)
def draw_upright(
    source: np.void,
    stages: np.ndarray,
    reach_x: float,
    reach_y: float,
    pieces: np.ndarray,
    target: np.void,
    canvas: int,
    fill: int,
    ahead: Ahead,
) -> None:
    columns, lines = np.empty(target["width"]), np.empty(target["height"])
    trace_axis(stages, 0, source["scale_x"], source["shift_x"], columns)
    trace_axis(stages, 1, source["scale_y"], source["shift_y"], lines)
    first, stop, width = 0, len(columns), len(columns)
    while first < stop - 1 and math.isnan(columns[first]):
        first += 1
    while first < stop - 1 and math.isnan(columns[stop - 1]):
        stop -= 1
    if not canvas or 4 * (stop - first) > 3 * width:
        filter_axes(source, columns, lines, reach_x, reach_y, pieces, target, canvas, fill, ahead)
        return
    # A column of fill costs as much as any other, so only those between them are drawn.
    length, narrow = 4 * (stop - first), np.zeros(1, TARGET)
    narrow[0]["width"], narrow[0]["height"] = stop - first, len(lines)
    pixels = np.empty(length * len(lines) + SLACK, np.uint8)
    drawn, columns = address_of(pixels, 1), columns[first:stop]
    filter_axes(source, columns, lines, reach_x, reach_y, pieces, narrow[0], drawn, fill, ahead)
    for y in range(len(lines)):
        fill_row(canvas + 4 * y * width, width, fill)
        copy_bytes(canvas + 4 * (y * width + first), drawn + y * length, length)
    keep(pixels), keep(narrow)


@part(SOURCE_TYPE, OWN_STAGES, _FLOAT, _FLOAT, PIECES, _INT, TARGET_TYPE, _INT, _INT, AHEAD)
def draw_smoothed(
    source: np.void,
    stages: np.ndarray,
    shrink_x: float,
    shrink_y: float,
    pieces: np.ndarray,
    sampler: int,
    target: np.void,
    canvas: int,
    fill: int,
    ahead: Ahead,
) -> None:
    """Rotate a copy of the window that samples can read without aliasing."""
    step_x, reach_x = cuts.smoothing(shrink_x, source["width"], pieces)
    step_y, reach_y = cuts.smoothing(shrink_y, source["height"], pieces)
    margin_x, margin_y = (2 * step_x, 2 * step_y) if sampler == rotated.BICUBIC else (1.0, 1.0)
    x, y, right, bottom = window(source, stages, target, margin_x, margin_y)
    columns = np.empty(math.ceil((right - x) / step_x))
    lines = np.empty(math.ceil((bottom - y) / step_y))
    for at in range(len(columns)):
        columns[at] = x + (at + 0.5) * step_x
    for at in range(len(lines)):
        lines[at] = y + (at + 0.5) * step_y
    pixels = np.empty(len(columns) * len(lines) * 3 + SLACK, np.uint8)
    targets, sources = np.empty(1, TARGET), np.empty(1, SOURCE)
    copy, out = targets[0], sources[0]
    copy["address"] = out["address"] = pixels.ctypes.data
    copy["width"] = out["width"] = len(columns)
    copy["height"] = out["height"] = len(lines)
    copy["channels"], copy["dtype"], copy["packed"], out["stride"] = 3, UINT8, 1, 3 * len(columns)
    out["scale_x"], out["shift_x"] = source["scale_x"] / step_x, (source["shift_x"] - x) / step_x
    out["scale_y"], out["shift_y"] = source["scale_y"] / step_y, (source["shift_y"] - y) / step_y
    filter_axes(source, columns, lines, reach_x, reach_y, pieces, copy, 0, 0, (0, 0, 0, 0))
    rotated.draw(out, stages, sampler, target, canvas, fill, ahead)
    keep(pixels), keep(targets), keep(sources)


@helper
def _draw(
    source: np.void,
    stages: np.ndarray,
    x: float,
    y: float,
    pieces: np.ndarray,
    sampler: int,
    filter_from: float,
    target: np.void,
    canvas: int,
    fill: int,
    ahead: Ahead,
) -> None:
    """`x` and `y` are the reach of the filter along the source's axes."""
    if is_upright(stages):
        draw_upright(source, stages, x, y, pieces, target, canvas, fill, ahead)
    elif max(x, y) > filter_from:
        draw_smoothed(source, stages, x, y, pieces, sampler, target, canvas, fill, ahead)
    else:
        rotated.draw(source, stages, sampler, target, canvas, fill, ahead)


@part(SOURCE_TYPE, OWN_STAGES, _FLOAT, _FLOAT, PIECES, _INT, _FLOAT, TARGET_TYPE, _INT, _INT, AHEAD)
def draw_cut(
    source: np.void,
    stages: np.ndarray,
    x: float,
    y: float,
    pieces: np.ndarray,
    sampler: int,
    filter_from: float,
    target: np.void,
    canvas: int,
    fill: int,
    ahead: Ahead,
) -> None:
    """Draw from a frame that was cropped or padded before it is resampled."""
    support, framed = pieces.shape[1] + (sampler == rotated.BICUBIC), np.empty(1, SOURCE)
    across, down = 2 * math.ceil(support * max(x, 1.0)), 2 * math.ceil(support * max(y, 1.0))
    own, memory = cuts.framed(source, stages, across, down, fill, framed[0])
    _draw(framed[0], own, x, y, pieces, sampler, filter_from, target, canvas, fill, ahead)
    keep(framed), keep(memory), keep(own)


@helper
def _ahead_of(source: np.void, box: tuple[int, int, int, int], rows: int) -> Ahead:
    left, top, right, bottom = box
    size = 3
    if source["unit"]:
        left, right, size = left // UNIT_WIDTH, right // UNIT_WIDTH + 1, source["unit"]
        top, bottom = top // UNIT_HEIGHT, bottom // UNIT_HEIGHT + 1
    length, count = (right - left) * size, bottom - top
    rate = (count << 16) // rows + 1 if length * count < _MOST_AHEAD else 0
    start = source["address"] + top * source["stride"] + left * size
    return start, source["stride"], length + 63, rate


@kernel(
    types.void(
        SOURCE_TYPE[::1], STAGES, TARGET_TYPE[::1], *[_INT] * 4, PIECES, _INT, _FLOAT, _INT[::1]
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
    pieces: np.ndarray,
    sampler: int,
    filter_from: float,
    progress: np.ndarray,
) -> None:
    """Draw samples `start` to `stop` straight into their targets, or one onto an RGBX `canvas`.

    `pieces`, `sampler` and `filter_from` are those of `pipeline.filters.Sampling`. `progress[0]`
    names the sample in hand, for whoever finds this process dead.
    """
    decoded = np.empty(1, SOURCE)
    support = pieces.shape[1] + (sampler == rotated.BICUBIC)
    for sample in range(start, stop):
        progress[0] = sample
        source, target, own = sources[sample], targets[sample], own_stages(stages[sample])
        ahead = (0, 0, 0, 0)
        if sample + 1 < len(sources) and sources[sample + 1]["address"]:
            coming = sources[sample + 1]
            box = window(coming, own_stages(stages[sample + 1]), targets[sample + 1], 2.0, 2.0)
            ahead = _ahead_of(coming, box, target["height"])
        step_x, step_y = steps(own)
        x, y = step_x * source["scale_x"], step_y * source["scale_y"]
        if filter_from == math.inf:
            x = y = NEAREST if sampler == rotated.NEAREST else 1.0
        if source["unit"]:
            left, top, right, bottom = read_window(source, own, target, support)
            blocks.decode(source, left, top, right, bottom, decoded[0])
            source = decoded[0]
        if cuts.place_of(own) >= 0:
            draw_cut(source, own, x, y, pieces, sampler, filter_from, target, canvas, fill, ahead)
        else:
            _draw(source, own, x, y, pieces, sampler, filter_from, target, canvas, fill, ahead)
    drain()
    keep(decoded)
