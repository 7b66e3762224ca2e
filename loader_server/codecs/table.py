"""The table of codecs."""

from collections.abc import Callable

import numpy as np

from loader_server.codecs import bands, blocks, original, planes, raw, tiled
from loader_server.codecs.codec import Codec

CODECS = {
    codec.number: codec
    for codec in (
        raw.RAW,
        tiled.TILED,
        original.JPEG_FILE,
        original.IMAGE_FILE,
        planes.PLANE_8,
        planes.PLANE_32,
        planes.PACKED_8,
        planes.PACKED_32,
        blocks.COLOUR,
        blocks.GREY,
        bands.BANDS,
    )
}
# The codec that each `--encoding` gives to decoded pixels. `original` keeps the file instead.
BY_ENCODING: dict[str, Callable[[np.ndarray], Codec]] = {
    "raw": lambda pixels: raw.RAW,
    "blocks": blocks.codec_for,
    "jpeg": tiled.codec_for,
}
