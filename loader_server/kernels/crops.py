"""Choose between a sample's whole image and its quick renditions, and describe the chosen one."""

from typing import Annotated

import numpy as np
from numba import from_dtype, types

from loader_server.kernels.arrays import Ints, Sources
from loader_server.kernels.compiler import helper, kernel
from loader_server.kernels.records import STORED_BLOB, UNIT_HEIGHT, UNIT_WIDTH

_BLOB = from_dtype(STORED_BLOB)


@helper
def _covers(low: float, high: float, scale: float, shift: float, side: int) -> bool:
    return low * scale + shift > -0.01 and high * scale + shift < side + 0.01


@kernel
def choose(
    places: Ints,
    blobs: Annotated[np.ndarray, _BLOB[:, ::1]],
    first: int,
    windows: Annotated[np.ndarray, types.float64[:, :]],
    sizes: Annotated[np.ndarray, types.int32[:, :]],
    units: Ints,
    must_be_exact: int,
    tolerance: float,
) -> tuple[int, int]:
    """Set each sample's place to the first blob from `first` on that will do, or else to 0.

    A blob will do if it covers the window and is enlarged at most `tolerance` times more than the
    whole image would be. With `must_be_exact`, it must be raw and unshrunk. `units` is as for
    `describe`. Returns how often a blob did not cover its window, and how often it was too coarse.
    """
    past = coarse = 0
    for row in range(len(places)):
        left, top, right, bottom, step_x, step_y, support = windows[row]
        if must_be_exact:  # The filter must find all its pixels too.
            reach_x, reach_y = support * max(step_x, 1), support * max(step_y, 1)
            left, right = max(left - reach_x, 0), min(right + reach_x, sizes[row, 0])
            top, bottom = max(top - reach_y, 0), min(bottom + reach_y, sizes[row, 1])
        least_x = min(1 / step_x, blobs[row, 0]["scale_x"]) / tolerance
        least_y = min(1 / step_y, blobs[row, 0]["scale_y"]) / tolerance
        places[row] = 0
        for place in range(first, blobs.shape[1]):
            blob = blobs[row, place]
            scale_x, scale_y = blob["scale_x"], blob["scale_y"]
            is_exact = units[blob["codec"] & 255] == 0 and scale_x == scale_y == 1
            if not blob["size"] or must_be_exact and not is_exact:
                continue
            if not (
                _covers(left, right, scale_x, blob["shift_x"], blob["width"])
                and _covers(top, bottom, scale_y, blob["shift_y"], blob["height"])
            ):
                # The count leads to advice on ops, which a request for the plain image lacks.
                is_whole = right - left > sizes[row, 0] - 1.5 and bottom - top > sizes[row, 1] - 1.5
                past += not (is_whole and step_x == step_y == 1)
            elif scale_x < least_x or scale_y < least_y:
                coarse += 1
            else:
                places[row] = place
                break
    return past, coarse


@kernel
def describe(
    blobs: Annotated[np.ndarray, _BLOB[::1]], units: Ints, store: int, sources: Sources
) -> int:
    """Describe each blob as a source, but for its `room`. Return how many bytes the room needs.

    `units` has the size of each codec's unit. It is negative if the kernels cannot read that codec,
    and the source's address is then 0.
    """
    room = 0
    for row in range(len(blobs)):
        blob, source = blobs[row], sources[row]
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
