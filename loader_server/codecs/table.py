"""The table of codecs, with those that are too short for a module of their own."""

import zlib
from collections.abc import Callable

import imagecodecs
import numpy as np

from loader_server.codecs import arrays, bands, blocks, images, jpeg
from loader_server.codecs.codec import Blob, Buffer, Codec, Decoded, SourceWindow


def _decode_file(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
    # The blob has the orientation that the build applied, which may overrule the file's tag.
    pixels = arrays.turned(images.decode_noting(data.tobytes())[0], blob.orientation)
    return Decoded(buffer.holding(pixels), blob.placement)


def _plane(number: int, dtype: type[np.integer], is_packed: bool) -> Codec:
    def encode(values: np.ndarray, quality: int) -> bytes | np.ndarray:
        return zlib.compress(values.data, 3) if is_packed else values

    def decode(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
        if is_packed:  # libdeflate reads zlib's streams in a quarter of the time.
            room = buffer.get(blob.width * blob.height * np.dtype(dtype).itemsize)
            imagecodecs.deflate_decode(data.tobytes(), out=room.data)
        values = (room if is_packed else data).view(dtype)
        return Decoded(values.reshape(blob.height, blob.width), blob.placement)

    return Codec(number, decode, encode)


RAW = Codec(0, None)
IMAGE_FILE = Codec(3, _decode_file)
# These keep one exact value for each pixel. `PLANES` finds one by its bytes, and its use of zlib.
PLANE_8, PLANE_32 = _plane(4, np.uint8, False), _plane(5, np.int32, False)
PACKED_8, PACKED_32 = _plane(6, np.uint8, True), _plane(7, np.int32, True)
PLANES = {(1, False): PLANE_8, (4, False): PLANE_32, (1, True): PACKED_8, (4, True): PACKED_32}
_OF_PICTURES = RAW, jpeg.TILED, jpeg.JPEG_FILE, IMAGE_FILE, blocks.COLOUR, blocks.GREY, bands.BANDS
CODECS = {codec.number: codec for codec in (*_OF_PICTURES, *PLANES.values())}
# The codec that each `--encoding` gives to decoded pixels. `original` keeps the file instead.
BY_ENCODING: dict[str, Callable[[np.ndarray], Codec]] = {
    "raw": lambda pixels: RAW,
    "blocks": blocks.codec_for,
    "jpeg": lambda pixels: jpeg.TILED if max(pixels.shape) <= jpeg.MAX_SIDE else RAW,
}


def are_bytes(codecs: np.ndarray) -> bool:
    """Return whether all of these codec numbers stand for planes of 8 bits."""
    return {PLANE_8.number, PACKED_8.number}.issuperset(codecs.tolist())
