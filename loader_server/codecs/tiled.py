"""Tiled JPEG: a baseline JPEG whose restart intervals are tiles that decode on their own.

A blob holds 32-bit words, then the JPEG. The words are the tile's width and height, the tiles
across and down, where the JPEG states its size, and the offset in the JPEG of each tile and of
its end. The image is padded to whole tiles.
"""

import cv2
import numpy as np
import simplejpeg

from loader_server import kernels
from loader_server.codecs import images, raw
from loader_server.codecs.codec import Blob, Buffer, Codec, Decoded, Placement, SourceWindow

_MAX_SIDE = 65_000
_TILE_WIDTH = 32
_JOINED = Buffer()


def _encode(pixels: np.ndarray, file: bytes, quality: int) -> bytes:
    grey = images.is_grey(pixels)
    unit = 8 if grey else 16
    height, width = pixels.shape[:2]
    plain = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY if grey else cv2.COLOR_RGB2BGR)
    padded = cv2.copyMakeBorder(
        plain, 0, -height % unit, 0, -width % _TILE_WIDTH, cv2.BORDER_REPLICATE
    )
    settings = {
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_RST_INTERVAL: _TILE_WIDTH // unit,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420,
    }
    jpeg = cv2.imencode(".jpg", padded, [item for pair in settings.items() for item in pair])[1]
    jpeg = jpeg.reshape(-1)

    at, size_at, marker = 2, 0, 0
    while marker != 0xDA:
        marker = int(jpeg[at + 1])
        if marker == 0xC0:
            size_at = at + 5
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4].tobytes(), "big")
    # In the coded data, FF is followed by 00 unless it starts a marker.
    escapes = np.flatnonzero(jpeg[at:-1] == 0xFF) + at
    ends = escapes[jpeg[escapes + 1] != 0] + 2
    across, down = padded.shape[1] // _TILE_WIDTH, padded.shape[0] // unit
    if len(ends) != across * down:
        raise RuntimeError("this build of OpenCV writes no JPEG restart markers")
    words = np.concatenate([[_TILE_WIDTH, unit, across, down, size_at, at], ends])
    return words.astype("<u4").tobytes() + jpeg.tobytes()


def _decode(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
    width, height, scale_x, scale_y, shift_x, shift_y = blob[-6:]
    margin_x = window.support * (1.5 * window.step_x * scale_x + 1)
    margin_y = window.support * (1.5 * window.step_y * scale_y + 1)
    joined = _JOINED.get(len(data))
    length, left, top = kernels.tiles.join_tiles(
        data,
        joined,
        min(max(int(window.left * scale_x + shift_x - margin_x), 0), width - 1),
        min(max(int(window.top * scale_y + shift_y - margin_y), 0), height - 1),
        max(int(window.right * scale_x + shift_x + margin_x) + 1, 1),
        max(int(window.bottom * scale_y + shift_y + margin_y) + 1, 1),
    )
    room = buffer.get(int((width + 64) * (height + 16) * 3))
    pixels = simplejpeg.decode_jpeg(joined[:length], fastupsample=True, buffer=room)
    # The last tiles are filled with copies of the edge, which no filter may weigh.
    pixels = pixels[: height - top, : width - left]
    return Decoded(pixels, Placement(scale_x, scale_y, shift_x - left, shift_y - top))


TILED = Codec(1, _encode, _decode, is_lossy=True)


def codec_for(pixels: np.ndarray) -> Codec:
    return TILED if max(pixels.shape) <= _MAX_SIDE else raw.RAW
