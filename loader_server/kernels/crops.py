"""Choose between a sample's whole image and its subject crop, and describe the chosen one."""

import numpy as np
from numba import from_dtype, types

from loader_server.kernels.compiler import helper, kernel
from loader_server.kernels.records import SOURCE, STORED_BLOB
from loader_server.kernels.units import UNIT_HEIGHT, UNIT_WIDTH

# Output a little finer than the rendition is not worth decoding the whole image for.
_TOLERANCE = 1.05
_SIDES, _NUMBERS = types.int32[:, :], types.float64[:, :]


@helper
def _covers(low: float, high: float, scale: float, shift: float, side: int) -> bool:
    return low * scale + shift > -0.01 and high * scale + shift < side + 0.01


@kernel(
    types.UniTuple(types.int64, 3)(
        types.int64[::1],
        types.int64,
        _NUMBERS,
        _SIDES,
        types.int64[:, :],
        *[_SIDES] * 2,
        *[_NUMBERS] * 4,
    )
)
def choose(
    places: np.ndarray,
    crop: int,
    windows: np.ndarray,
    sizes: np.ndarray,
    lengths: np.ndarray,
    widths: np.ndarray,
    heights: np.ndarray,
    scales_x: np.ndarray,
    scales_y: np.ndarray,
    shifts_x: np.ndarray,
    shifts_y: np.ndarray,
) -> tuple[int, int, int]:
    """Set each sample's place to 0 or to `crop`, which are columns of the last seven arrays.

    Returns how many samples reach past their crop, want more pixels than it has, and want more
    than their shrunk whole image has. With `crop` 0, or a crop of length 0, there is none.
    """
    past = finer = blurry = 0
    for at in range(len(places)):
        left, top, right, bottom, step_x, step_y, _ = windows[at]
        detail_x, detail_y = max(1 / step_x, 1e-9) / _TOLERANCE, max(1 / step_y, 1e-9) / _TOLERANCE
        places[at] = 0
        if crop and lengths[at, crop]:
            scale_x, scale_y = scales_x[at, crop], scales_y[at, crop]
            if not (
                _covers(left, right, scale_x, shifts_x[at, crop], widths[at, crop])
                and _covers(top, bottom, scale_y, shifts_y[at, crop], heights[at, crop])
            ):
                # Whoever asks for the image as it is has no ops to hear about.
                is_whole = right - left > sizes[at, 0] - 1.5 and bottom - top > sizes[at, 1] - 1.5
                past += not (is_whole and step_x == step_y == 1)
            elif scale_x >= min(detail_x, scales_x[at, 0] / _TOLERANCE) and scale_y >= min(
                detail_y, scales_y[at, 0] / _TOLERANCE
            ):
                places[at] = crop
                continue
            else:
                finer += 1
        blurry += widths[at, 0] < sizes[at, 0] and scales_x[at, 0] < min(detail_x, 0.99)
    return past, finer, blurry


@kernel(
    types.int64(
        from_dtype(STORED_BLOB)[::1], types.int64[::1], types.int64, from_dtype(SOURCE)[::1]
    )
)
def describe(blobs: np.ndarray, units: np.ndarray, store: int, sources: np.ndarray) -> int:
    """Fill in all but the sources' room, and return how many bytes that needs.

    `units` has the unit of each codec. Where it is negative, the address is 0.
    """
    room = 0
    for at in range(len(blobs)):
        blob, source = blobs[at], sources[at]
        unit = source["unit"] = units[blob["codec"] & 255]
        source["address"] = store + blob["offset"] if unit >= 0 else 0
        width, height = source["width"], source["height"] = blob["width"], blob["height"]
        source["scale_x"], source["shift_x"] = blob["scale_x"], blob["shift_x"]
        source["scale_y"], source["shift_y"] = blob["scale_y"], blob["shift_y"]
        source["stride"] = 3 * width
        if unit > 0:
            source["stride"] = (width + UNIT_WIDTH - 1) // UNIT_WIDTH * unit
            room = max(room, 3 * (width + UNIT_WIDTH) * (height + UNIT_HEIGHT))
    return room
