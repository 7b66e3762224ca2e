"""Join some tiles of a tiled JPEG (see `codecs.jpeg`) into a small JPEG of their own."""

import numpy as np

from loader_server.kernels.arrays import Bytes, StoredBytes
from loader_server.kernels.compiler import address_of, kernel
from loader_server.kernels.emit import copy_bytes

PREFIX_WORDS = 5


@kernel
def join_tiles(
    blob: StoredBytes, out: Bytes, left: int, top: int, right: int, bottom: int
) -> tuple[int, int, int]:
    """Write a JPEG that holds this window. Return its length, and its corner in the image."""
    words = blob[: len(blob) & -4].view(np.uint32)
    tile_width, tile_height, across, down, size_at = words[:PREFIX_WORDS]
    starts = words[PREFIX_WORDS:]
    jpeg = address_of(blob) + 4 * (PREFIX_WORDS + across * down + 1)
    first_x, stop_x = left // tile_width, min(-(-right // tile_width), across)
    first_y, stop_y = top // tile_height, min(-(-bottom // tile_height), down)

    length = np.int64(starts[0])
    copy_bytes(out, jpeg, length)
    height, width = (stop_y - first_y) * tile_height, (stop_x - first_x) * tile_width
    out[size_at], out[size_at + 1] = height >> 8, height & 255
    out[size_at + 2], out[size_at + 3] = width >> 8, width & 255
    marker = 0
    for y in range(first_y, stop_y):
        start, stop = np.int64(starts[y * across + first_x]), np.int64(starts[y * across + stop_x])
        copy_bytes(address_of(out) + length, jpeg + start, stop - start)
        # Each tile ends in a restart marker, and a decoder wants those numbered in a row.
        for x in range(first_x, stop_x):
            out[length + np.int64(starts[y * across + x + 1]) - start - 1] = 0xD0 + marker % 8
            marker += 1
        length += stop - start
    out[length - 1] = 0xD9
    return int(length), first_x * tile_width, first_y * tile_height
