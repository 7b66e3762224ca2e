"""Which source pixels a filter weighs along one axis, and by how much.

Each loop runs over all the centres for one tap, which lets the compiler use vectors.
"""

import math

import numpy as np
from numba import types

from loader_server.kernels.compiler import allocating, helper

# In place of a reach: take the one pixel that the centre lies in.
NEAREST = -1.0
# A filter's support, and then its weights at even steps from distance 0 to there.
PROFILE = types.float64[::1]


@helper
def _add_tap(
    sums: np.ndarray,
    distances: np.ndarray,
    rooms: np.ndarray,
    tap: int,
    slope: float,
    profile: np.ndarray,
) -> None:
    """`rooms` says how many taps of each centre lie on the source."""
    last = len(profile) - 2
    if last == 1:  # One straight line needs no look-up.
        start, rise = profile[1], profile[2] - profile[1]
        for at in range(len(sums)):
            weight = start + rise * min(abs(distances[at] + tap) * slope, 1.0)
            sums[at] += weight if tap < rooms[at] else 0.0
        return
    for at in range(len(sums)):
        along = min(abs(distances[at] + tap) * slope, last)
        step = min(int(along), last - 1)
        weight = profile[step + 1] + (profile[step + 2] - profile[step + 1]) * (along - step)
        sums[at] += weight if tap < rooms[at] else 0.0


@allocating
def taps(
    centres: np.ndarray, size: int, reach: float, profile: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each centre: its first source pixel (-1 for fill), and weights that add up to -128."""
    nearest, reach = reach == NEAREST, max(reach, 1.0) * profile[0]
    count, slope, length = 2 * math.ceil(reach - 1e-6), (len(profile) - 2) / reach, len(centres)
    firsts, weights = np.empty(length, np.int32), np.empty((length, count), np.int8)
    given, scratch = np.zeros(length, np.int32), np.zeros((4, length))
    distances, rooms, units, running = scratch[0], scratch[1], scratch[2], scratch[3]
    for at in range(length):
        is_fill = math.isnan(centres[at])
        centre = min(max(0.5 if is_fill else centres[at], 1e-3), size - 1e-3)
        centre = np.floor(centre) + 0.5 if nearest else centre
        first = np.floor(max(centre - reach + 0.5, 0.0))
        firsts[at] = np.int32(-1.0 if is_fill else first)
        distances[at], rooms[at] = first + 0.5 - centre, 0.0 if is_fill else size - first
    for tap in range(count):
        _add_tap(units, distances, rooms, tap, slope, profile)
    for at in range(length):
        units[at] = 128 / units[at] if rooms[at] else 0.0
    # Rounding the running sum keeps the total exact and the centre in place.
    for tap in range(count):
        _add_tap(running, distances, rooms, tap, slope, profile)
        for at in range(length):
            rounded = np.int32(running[at] * units[at] + 0.5)
            weights[at, tap], given[at] = given[at] - rounded, rounded
    return firsts, weights
