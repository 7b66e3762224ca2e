"""Decoded pixels, as RGB rows."""

import numpy as np

from loader_server.codecs.codec import Blob, Buffer, Codec, Decoded, Window, placement_of


def _encode(pixels: np.ndarray, file: bytes, quality: int) -> np.ndarray:
    return pixels


def _decode(data: np.ndarray, blob: Blob, window: Window, buffer: Buffer) -> Decoded:
    return Decoded(data.reshape(blob.height, blob.width, 3), placement_of(blob))


RAW = Codec(0, _encode, _decode, is_plain=True)
