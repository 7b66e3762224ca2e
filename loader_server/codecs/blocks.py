"""A fixed-rate block code: it has no entropy stage, and any window's bytes lie at a known place.

Pixels are JPEG's YCbCr, with the chroma halved both ways. A block has two ends, a byte for its low
and one for its range, and each of its samples is a step between them: `low + step * range / most`.
The image is padded to units of 32 x 8 pixels, which follow each other row by row. A unit has, in
little-endian words:

    64 words   luma steps of 4 bits: a word for each column of the upper four rows, from the top
               in its low bits, and then the same for the lower four
     8 words   the ends of those blocks of 8 x 4, in the same order
     8 words   the ends of the chroma blocks of 4 x 4 samples: four of Cb, then four of Cr
    16 words   chroma steps of 2 bits: a word for each column, with Cb in its low byte

A grey image's units end after the luma's ends.
"""

import cv2
import numpy as np

from loader_server import kernels
from loader_server.codecs.bands import is_grey
from loader_server.codecs.codec import Codec
from loader_server.kernels.records import COLOUR_BYTES, GREY_BYTES, UNIT_HEIGHT, UNIT_WIDTH


def _codec(number: int, unit: int) -> Codec:
    def encode(pixels: np.ndarray, quality: int) -> np.ndarray:
        padding = 0, -pixels.shape[0] % UNIT_HEIGHT, 0, -pixels.shape[1] % UNIT_WIDTH
        padded = cv2.copyMakeBorder(pixels, *padding, cv2.BORDER_REPLICATE)
        down, across = padded.shape[0] // UNIT_HEIGHT, padded.shape[1] // UNIT_WIDTH
        out = np.empty(down * across * unit, np.uint8)
        kernels.blocks.encode(out.ctypes.data, padded.ctypes.data, across, down, unit)
        return out

    return Codec(number, None, encode, is_lossy=True, unit=unit)


COLOUR, GREY = _codec(8, COLOUR_BYTES), _codec(9, GREY_BYTES)


def codec_for(pixels: np.ndarray) -> Codec:
    return GREY if is_grey(pixels) else COLOUR
