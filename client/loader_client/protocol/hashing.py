"""Counter-based random numbers: each is a hash of its key and its place, so there is no state.

Saved `state_dict`s rely on these exact values.
"""

import numpy as np

_MASK = (1 << 64) - 1
GOLDEN = 0x9E3779B97F4A7C15
MIX_1, MIX_2 = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def key(*parts: int) -> int:
    """Return one 64-bit key for a tuple such as (purpose, seed, epoch)."""
    state = 0
    for part in parts:
        state = ((state ^ part) + GOLDEN) & _MASK
        state = ((state ^ state >> 30) * MIX_1) & _MASK
        state = ((state ^ state >> 27) * MIX_2) & _MASK
        state ^= state >> 31
    return state


def hashed(base: int, counters: np.ndarray) -> np.ndarray:
    """Return SplitMix64's output at each counter, as uint64."""
    state = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN) + np.uint64(base)
    state = (state ^ state >> np.uint64(30)) * np.uint64(MIX_1)
    state = (state ^ state >> np.uint64(27)) * np.uint64(MIX_2)
    return state ^ state >> np.uint64(31)
