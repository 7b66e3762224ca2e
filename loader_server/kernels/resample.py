"""Draw images through their stages, which hold at most one resampling.

Without rotation the two axes are filtered apart, with a filter of `pipeline.filters`. With it,
each pixel is a sample at its point, from a filtered copy where the image shrinks much.
"""

import math
from typing import NamedTuple

import numpy as np

from loader_server.kernels import arrays, bilinear, blocks, colour, emit, precise, rotated, sources
from loader_server.kernels.arrays import BatchStages, Ints, Source, Sources, Stages, Targets
from loader_server.kernels.compiler import address_of, allocating, helper, keep, kernel, part
from loader_server.kernels.emit import Destination
from loader_server.kernels.frames import Matrix
from loader_server.kernels.records import (
    QUICK_REACH,
    SLACK,
    SOURCE,
    TARGET,
    UNIT_HEIGHT,
    UNIT_WIDTH,
)
from loader_server.kernels.sources import WholeBox
from loader_server.kernels.stages import is_upright, steps, trace_axis, used_stages
from loader_server.kernels.taps import NEAREST, Pieces, bits_for, taps

# More bytes would leave the cache before they are used.
_MOST_AHEAD = 1 << 20
# These are runs of the arguments of `draw` and of `colour.adjust`.
_Batch = tuple[Sources, BatchStages, Targets]
_Sampling = tuple[Pieces, int, float]
_Changes = tuple[arrays.IntRows, arrays.Rows]


class Filtering(NamedTuple):
    """A `pipeline.filters.Sampling` for one sample, with the filter's reach along each axis."""

    pieces: Pieces
    sampler: int
    filter_from: float
    reach_x: float
    reach_y: float


@allocating
def filtering_of(stages: np.ndarray, placement: Matrix, sampling: _Sampling) -> Filtering:
    """Return the filtering for a source into which this matrix leads from the original."""
    (step_x, step_y), (pieces, sampler, filter_from) = steps(stages), sampling
    reach_x, reach_y = step_x * placement[0], step_y * placement[4]
    if filter_from == math.inf:
        reach_x = reach_y = NEAREST if sampler == rotated.NEAREST else 1.0
    return Filtering(pieces, sampler, filter_from, reach_x, reach_y)


@allocating
def smoothing(how: Filtering, width: int, height: int) -> tuple[float, float, Filtering]:
    """Return the steps between the pixels of a copy that can be rotated, and its filtering."""
    step_x = reach_x = max(min(how.reach_x, width), 1.0)
    step_y = reach_y = max(min(how.reach_y, height), 1.0)
    if how.pieces.shape[1] == 1:
        # With the samples' own triangle, this is as wide as one triangle of the whole shrink.
        step_x, step_y = max(reach_x / 2, 1.0), max(reach_y / 2, 1.0)
        reach_x = math.sqrt(max(reach_x * reach_x - step_x * step_x, 1.0))
        reach_y = math.sqrt(max(reach_y * reach_y - step_y * step_y, 1.0))
    return step_x, step_y, Filtering(how.pieces, how.sampler, how.filter_from, reach_x, reach_y)


@part
def filter_axes(
    source: Source, columns: arrays.Floats, lines: arrays.Floats, how: Filtering, out: Destination
) -> None:
    """Draw an output whose columns and lines lie at these places of the source. NaN means fill."""
    reach_x, reach_y = min(how.reach_x, source["width"]), min(how.reach_y, source["height"])
    is_quick = how.pieces.shape[1] == 1 and max(reach_x, reach_y) <= QUICK_REACH
    bits_x = bilinear.BITS if is_quick else bits_for(reach_x)
    bits_y = bilinear.BITS if is_quick else bits_for(reach_y)
    across = taps(columns, source["width"], reach_x, how.pieces, bits_x, 1)
    down = taps(lines, source["height"], reach_y, how.pieces, bits_y, 1 if is_quick else 2)
    if is_quick:
        bilinear.draw(source, across, down, out)
    else:
        precise.draw(source, across, down, (bits_x, bits_y), out)


@part
def draw_upright(source: Source, stages: Stages, how: Filtering, out: Destination) -> None:
    width, height = out.target["width"], out.target["height"]
    columns = trace_axis(stages, 0, source["scale_x"], source["shift_x"], width)
    lines = trace_axis(stages, 1, source["scale_y"], source["shift_y"], height)
    first, stop = 0, width
    while first < stop - 1 and math.isnan(columns[first]):
        first += 1
    while first < stop - 1 and math.isnan(columns[stop - 1]):
        stop -= 1
    if not out.canvas or 4 * (stop - first) > 3 * width:
        filter_axes(source, columns, lines, how, out)
        return
    # A column of fill costs as much as any other, so only those between them are drawn.
    length, narrow = 4 * (stop - first), np.zeros(1, TARGET)
    narrow[0]["width"], narrow[0]["height"] = stop - first, height
    pixels = np.empty(length * height + SLACK, np.uint8)
    drawn = Destination(narrow[0], address_of(pixels), out.fill, out.ahead)
    filter_axes(source, columns[first:stop], lines, how, drawn)
    for y in range(height):
        emit.fill_row(out.canvas + 4 * y * width, width, out.fill)
        emit.copy_bytes(out.canvas + 4 * (y * width + first), drawn.canvas + y * length, length)
    keep(pixels), keep(narrow)


@part
def draw_smoothed(source: Source, stages: Stages, how: Filtering, out: Destination) -> None:
    """Rotate a copy of the window, which is filtered so that samples of it do not alias."""
    step_x, step_y, smooth = smoothing(how, source["width"], source["height"])
    margin_x, margin_y = (2 * step_x, 2 * step_y) if how.sampler == rotated.BICUBIC else (1.0, 1.0)
    x, y, right, bottom = sources.window(source, stages, out.target, margin_x, margin_y)
    columns, lines = sources.spaced(x, right, step_x), sources.spaced(y, bottom, step_y)
    pixels = np.empty(len(columns) * len(lines) * 3 + SLACK, np.uint8)
    targets, copies = np.empty(1, TARGET), np.empty(1, SOURCE)
    target, copy = targets[0], copies[0]
    target["address"] = copy["address"] = address_of(pixels)
    target["width"] = copy["width"] = len(columns)
    target["height"] = copy["height"] = len(lines)
    target["channels"], target["dtype"], target["packed"] = 3, emit.UINT8, 1
    copy["stride"] = 3 * len(columns)
    copy["scale_x"], copy["shift_x"] = source["scale_x"] / step_x, (source["shift_x"] - x) / step_x
    copy["scale_y"], copy["shift_y"] = source["scale_y"] / step_y, (source["shift_y"] - y) / step_y
    filter_axes(source, columns, lines, smooth, Destination(target, 0, 0, (0, 0, 0, 0)))
    rotated.draw(copy, stages, how.sampler, out)
    keep(pixels), keep(targets), keep(copies)


@helper
def _draw(source: np.void, stages: np.ndarray, how: Filtering, out: Destination) -> None:
    if is_upright(stages):
        draw_upright(source, stages, how, out)
    elif max(how.reach_x, how.reach_y) > how.filter_from:
        draw_smoothed(source, stages, how, out)
    else:
        rotated.draw(source, stages, how.sampler, out)


@helper
def _support(how: Filtering) -> int:
    """Return how many times further than a bilinear filter this one reads."""
    return how.pieces.shape[1] + (how.sampler == rotated.BICUBIC)


@part
def draw_cut(source: Source, stages: Stages, how: Filtering, out: Destination) -> None:
    """Draw from a frame that was cropped or padded before it is resampled."""
    across = 2 * math.ceil(_support(how) * max(how.reach_x, 1.0))
    down = 2 * math.ceil(_support(how) * max(how.reach_y, 1.0))
    frame = np.empty(1, SOURCE)
    shortened, memory = sources.framed(source, stages, across, down, out.fill, frame[0])
    _draw(frame[0], shortened, how, out)
    keep(frame), keep(memory), keep(shortened)


@helper
def _ahead_of(source: np.void, box: WholeBox, rows: int) -> tuple[int, int, int, int]:
    """Return the `Destination.ahead` that prefetches this box while so many rows are drawn."""
    left, top, right, bottom = box
    size = 3
    if source["unit"]:
        left, right, size = left // UNIT_WIDTH, right // UNIT_WIDTH + 1, source["unit"]
        top, bottom = top // UNIT_HEIGHT, bottom // UNIT_HEIGHT + 1
    length, count = (right - left) * size, bottom - top
    rate = (count << 16) // rows + 1 if length * count < _MOST_AHEAD else 0
    start = source["address"] + top * source["stride"] + left * size
    return start, source["stride"], length + 63, rate


@kernel
def draw(
    images: Sources,
    stages: BatchStages,
    targets: Targets,
    start: int,
    stop: int,
    canvas: int,
    fill: int,
    pieces: Pieces,
    sampler: int,
    filter_from: float,
    progress: Ints,
) -> None:
    """Draw samples `start` to `stop` straight into their targets, or one onto an RGBX `canvas`.

    `pieces`, `sampler` and `filter_from` are those of `pipeline.filters.Sampling`. `progress[0]`
    gets the number of the current sample, so that a crash can be traced to it.
    """
    decoded = np.empty(1, SOURCE)
    for sample in range(start, stop):
        progress[0] = sample
        source, target, used = images[sample], targets[sample], used_stages(stages[sample])
        ahead = (0, 0, 0, 0)
        if sample + 1 < len(images) and images[sample + 1]["address"]:
            coming, its_stages = images[sample + 1], used_stages(stages[sample + 1])
            box = sources.window(coming, its_stages, targets[sample + 1], 2.0, 2.0)
            ahead = _ahead_of(coming, box, target["height"])
        how = filtering_of(used, sources.placement_of(source), (pieces, sampler, filter_from))
        if source["unit"]:
            box = sources.read_window(source, used, target, _support(how))
            blocks.decode(source, box, decoded[0])
            source = decoded[0]
        if sources.resampled_stage(used) >= 0:
            draw_cut(source, used, how, Destination(target, canvas, fill, ahead))
        else:
            _draw(source, used, how, Destination(target, canvas, fill, ahead))
    emit.drain()
    keep(decoded)


@kernel
def draw_adjusted(
    batch: _Batch, start: int, stop: int, fill: int, how: _Sampling, progress: Ints, edits: _Changes
) -> None:
    """`draw` each sample onto a canvas, `colour.adjust` it there, and write it to its target."""
    targets = batch[2]
    for sample in range(start, stop):
        height, width = targets[sample]["height"], targets[sample]["width"]
        memory = np.empty(4 * height * width + 64 + SLACK, np.uint8)
        canvas = memory[address_of(memory, 64) - address_of(memory) :][: 4 * height * width]
        draw(*batch, sample, sample + 1, address_of(canvas), fill, *how, progress)
        colour.adjust(canvas.reshape(height, width, 4), *edits, sample)
        emit.emit(targets, sample, address_of(canvas))
        keep(memory)
