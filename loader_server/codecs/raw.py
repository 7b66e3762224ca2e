"""Decoded pixels, as RGB rows."""

import numpy as np

from loader_server.codecs.codec import Codec


def _encode(pixels: np.ndarray, file: bytes, quality: int) -> np.ndarray:
    return pixels


RAW = Codec(0, _encode, None)
