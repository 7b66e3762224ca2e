"""Turn grey levels into a batch's values through a table."""

import numpy as np
from numba import types

from loader_server.kernels.compiler import kernel

_LEVELS = types.Array(types.uint8, 3, "A", readonly=True)
_WORDS = types.uint8, types.uint16, types.uint32, types.uint64


@kernel([types.void(_LEVELS, word[:, ::1], word[:, :, :]) for word in _WORDS])
def look_up(levels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """`levels` is [H, W, 3], `table` is [3, 256] and `out` is [3, H, W]."""
    for y in range(levels.shape[0]):
        for x in range(levels.shape[1]):
            red, green, blue = levels[y, x, 0], levels[y, x, 1], levels[y, x, 2]
            out[0, y, x] = table[0, red]
            out[1, y, x] = table[1, green]
            out[2, y, x] = table[2, blue]
