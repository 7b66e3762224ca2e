"""Draw a plane through the image's stages, by the nearest pixel, so that no value is blended."""

from typing import Annotated

import numpy as np
from numba import types

from loader_server.kernels.arrays import Stages
from loader_server.kernels.code import ArrayValue, Code, routine
from loader_server.kernels.compiler import address_of, allocating, helper, kernel_for, part
from loader_server.kernels.emit import drain
from loader_server.kernels.sources import spanning
from loader_server.kernels.stages import is_upright, trace, used_stages
from loader_server.kernels.vector import I8, I16, I32, I64, Value, Variable, joined, total

# How a plane lies along one axis of a grid that spans the image: the grid's pixels for each of the
# image's, the first and the last of them that the plane has, and their distance in its memory.
_Axis = tuple[float, int, int, int]
# The stages, their `snaps` for `stages.trace`, the two axes, and the output's first column and row.
Route = tuple[Stages, int, _Axis, _Axis, int, int]
# The first row has offsets in a plane. The second is 0 where a point lies outside the image.
_Places = Annotated[np.ndarray, types.uint32[:, ::1]]
_LANES = 16
# What is traced: the columns alone, the rows alone, or the points of one row.
_COLUMNS, _ROWS, _POINTS = range(3)


@routine
def _locate(code: Code, out: ArrayValue, stages: ArrayValue, axes: list, request: list) -> None:
    snaps, traced, *corner = request
    for kind, axis in (_COLUMNS, 0), (_ROWS, 1), (_POINTS, 0):
        with code.when(traced.equals(kind)), code.loop(out.columns, _LANES) as step:
            start = {axis: code.centres(corner[axis] + step, _LANES)}
            if kind == _POINTS:
                start[1] = code.centres(corner[1], 1).lane(0).spread(_LANES)
            points, offsets = trace(code, stages, start, snaps), []
            for number, point in points.items():
                scale, first, last, stride = axes[4 * number :][:4]
                pixel = (point * scale).at_least(0.0).to(I32).within(first.to(I32), last.to(I32))
                offsets.append((pixel - first.to(I32)) * stride.to(I32))
            both = total(points.values())
            code.store(out.address + step * 4, total(offsets))
            code.store(out.address + (out.columns + step) * 4, both.equals(both).to(I32))


@part
def locate(out: _Places, route: Route, traced: int, y: int) -> None:
    stages, snaps, across, down, left, top = route
    _locate(out, stages, across + down, (snaps, traced, left, top + y))


@routine
def _pick_bytes(code: Code, out: list, source: list, places: Value) -> Value:
    """Copy the bytes at these places while a window holds each group, and return their number."""
    (row, count, size, streams), (pixels, length, ahead) = out, source
    done = Variable(count.like(0))
    if not code.is_wide:
        return done.get()
    with code.loop(count - _LANES + 1, _LANES) as x:
        wanted = code.load(places + x * 4, I32, _LANES)
        start = wanted.lane(0).at_most(wanted.lane(_LANES - 1)).to(I64)
        code.prefetch(pixels + start + ahead)
        is_near = (((wanted - start.to(I32)) >> 7) > 0).view(I16).lane(0).equals(0)
        with code.when(is_near & (start + 128 <= length) & done.get().equals(x)):
            within = joined([(wanted - start.to(I32)).to(I8)] * 4)
            picked = code.look_up(within, code.load(pixels + start, I8, 128)).split(4)[0]
            for kind, stream in (I8, 0), (I64, 0), (I64, 1):
                with code.when(size.equals(kind.width // 8) & streams.equals(stream)):
                    for half, values in enumerate(picked.to(kind).split(2)):
                        code.store(row + (x + 8 * half) * size, values, bool(stream))
            done.add(_LANES)
    return done.get()


@allocating
def room_for(out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the memory that `draw_nearest` needs for an output's columns and rows."""
    height, width = (len(out) + _LANES - 1) & -_LANES, (out.shape[1] + _LANES - 1) & -_LANES
    return np.empty((2, width), np.uint32), np.empty((2, height), np.uint32)


@helper
def draw_nearest(
    plane: np.ndarray, route: Route, room: tuple, out: np.ndarray, fill: int, threshold: int
) -> None:
    """Draw from a flat plane. `threshold` is as for `draw_plane`."""
    (height, width), (columns, rows), upright = out.shape, room, is_upright(route[0])
    if upright:
        locate(columns, route, _COLUMNS, 0)
        locate(rows, route, _ROWS, 0)
    places, inside = columns[0], columns[1]
    has_fill = not (upright and inside[:width].all())
    # Rows of int64 bypass the cache, unless a fill must read them again.
    size, is_quick = out.itemsize, upright and plane.itemsize == 1
    streams = int(size == 8 and not has_fill and (address_of(out) | width * 8) & 63 == 0)
    for y in range(height):
        top = np.int64(rows[0, y]) if upright else 0
        row, source = out[y], plane[top:]
        if not upright:
            locate(columns, route, _POINTS, y)
        elif not rows[1, y]:
            row[:] = fill
            continue
        if threshold:
            for x in range(width):
                row[x] = source[places[x]] >= threshold
        else:
            given = address_of(source), len(source), rows[0, min(y + 8, height - 1)] - top
            to = address_of(row), width, size, streams
            done = _pick_bytes(to, given, places) if is_quick else 0
            for x in range(done, width):
                row[np.uint64(x)] = source[places[np.uint64(x)]]
        for x in range(width if has_fill else 0):
            row[x] = row[x] if inside[x] else fill


_STORED = [types.Array(kind, 2, "C", readonly=True) for kind in (types.uint8, types.int32)]
_TYPES = [(stored, out) for stored in _STORED for out in (types.uint8, types.int64)]
# These copy the bits of any values of four bytes.
_TYPES.append((_STORED[1], types.int32))


@kernel_for([(x, types.float64[:, ::1], y[:, ::1], types.int64, types.int64) for x, y in _TYPES])
def draw_plane(
    plane: np.ndarray, stages: np.ndarray, out: np.ndarray, fill: int, threshold: int
) -> None:
    """Draw a mask or a depth. A `threshold` above 0 gives class 1 from it upwards, and else 0."""
    stages, (height, width) = used_stages(stages), plane.shape
    scale_x, _, _, _, scale_y, _ = spanning(stages, width, height)
    route = stages, 0, (scale_x, 0, width - 1, 1), (scale_y, 0, height - 1, width), 0, 0
    draw_nearest(plane.ravel(), route, room_for(out), out, fill, threshold)
    drain()
