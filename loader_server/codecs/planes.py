"""One exact value for each pixel, of 8 or 32 bits: plain, or packed with zlib."""

import zlib

import numpy as np

from loader_server.codecs.codec import Blob, Buffer, Codec, Decoded, SourceWindow, placement_of


def _codec(number: int, dtype: type[np.integer], is_packed: bool) -> Codec:
    def encode(values: np.ndarray, file: bytes, quality: int) -> bytes | np.ndarray:
        return zlib.compress(values.data, 3) if is_packed else values

    def decode(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
        values = np.frombuffer(zlib.decompress(data.data) if is_packed else data.data, dtype)
        return Decoded(values.reshape(blob.height, blob.width), placement_of(blob))

    return Codec(number, encode, decode)


PLANE_8, PLANE_32 = _codec(4, np.uint8, False), _codec(5, np.int32, False)
PACKED_8, PACKED_32 = _codec(6, np.uint8, True), _codec(7, np.int32, True)


def are_bytes(codecs: np.ndarray) -> bool:
    """Return whether all of these codec numbers stand for planes of 8 bits."""
    return {PLANE_8.number, PACKED_8.number}.issuperset(codecs.tolist())


def codec_for(values: np.ndarray, is_packed: bool) -> Codec:
    if values.itemsize == 1:
        return PACKED_8 if is_packed else PLANE_8
    return PACKED_32 if is_packed else PLANE_32
