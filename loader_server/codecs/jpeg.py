"""The two codecs that keep a JPEG: the source's own file, and our tiled one.

A tiled JPEG is a baseline JPEG whose restart intervals are tiles that decode on their own. Its blob
holds 32-bit words, and then the JPEG. The words are the tile's width and height, the tiles across
and down, where the JPEG states its size, and the offset in the JPEG of each tile and of its end.
The image is padded to whole tiles.
"""

import re

import cv2
import numpy as np
import simplejpeg

from loader_server import kernels
from loader_server.codecs.arrays import turned
from loader_server.codecs.bands import is_grey
from loader_server.codecs.codec import Blob, Buffer, Codec, Decoded, Placement, SourceWindow
from loader_server.codecs.settings import Size

BASELINE, SCAN, EXIF = b"\xc0", b"\xda", b"\xe1"
MAX_SIDE = 65_000
_SEGMENT = re.compile(rb"(?s)\xff+([\xc0-\xcf\xda-\xfe])(..)")
_TILE_WIDTH, _SMALLEST_REDUCED = 32, 64
_COPY = Buffer()


def segments(data: bytes | memoryview) -> dict[bytes, slice]:
    """Return where each marker's first segment has its content, up to the coded data."""
    places: dict[bytes, slice] = {}
    offset = 2
    while found := _SEGMENT.match(data, offset):
        offset = found.start(2) + int.from_bytes(found[2])
        places.setdefault(found[1], slice(found.end(), offset))
    return places


def reduction_for(shrink: float) -> int:
    """Return by how much a JPEG may be decoded smaller, if it is shrunk by this much in all."""
    # A good part of the shrink is left to the real filter, as DCT scaling alone is too coarse.
    return next((factor for factor in (8, 4, 2) if shrink >= factor * 1.5), 1)


def decode(
    data: bytes | np.ndarray, size: Size, orientation: int, reduction: int, room: np.ndarray | None
) -> Decoded:
    """Return upright pixels at 1/reduction. Without `room`, any warning raises ValueError."""
    reduction = reduction if min(size) >= _SMALLEST_REDUCED else 1
    width, height = (-(-side // reduction) for side in (size[::-1] if orientation > 4 else size))
    pixels = simplejpeg.decode_jpeg(
        data, min_width=width, min_height=height, buffer=room, strict=room is None
    )
    # Whole pixels are copied several times faster than their bytes.
    pixels = np.ascontiguousarray(turned(pixels.view("V3"), orientation)).view(np.uint8)
    # The last row and column are rounded up, and a flip brings them to the front.
    shift_x = pixels.shape[1] - size[0] / reduction if orientation in (2, 3, 6, 7) else 0.0
    shift_y = pixels.shape[0] - size[1] / reduction if orientation in (3, 4, 7, 8) else 0.0
    return Decoded(pixels, Placement(1 / reduction, 1 / reduction, shift_x, shift_y))


def reduction_in(window: SourceWindow, blob: Blob) -> int:
    """Return by how much a stored file is decoded smaller for this window."""
    shrink = min(window.step_x, window.step_y) * blob.scale_x
    return reduction_for(shrink) if window.may_approximate else 1


def _decode_file(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
    reduction, height = reduction_in(window, blob), blob.height
    # Decoding always starts at the top, but stops early in a copy that states a lower height. A few
    # more rows than the window's are decoded, since chroma is interpolated with the row below.
    reach = (window.bottom + 1.5 * window.support * window.step_y) * blob.scale_y
    rows = max(int(reach + (window.support + 2) * reduction + 16) & -16, _SMALLEST_REDUCED)
    if rows < height and blob.orientation == 1 and (frame := segments(data.data).get(BASELINE)):
        data, height = _COPY.holding(data), rows
        data[frame][1:3] = divmod(rows, 256)
    room = buffer.get(blob.width * height * 3)
    pixels, (scale, _, *shifts), _ = decode(
        data, (blob.width, height), blob.orientation, reduction, room
    )
    placement = Placement(scale * blob.scale_x, scale * blob.scale_y, *shifts)
    return Decoded(buffer.holding(pixels), placement)


def _encode_tiles(pixels: np.ndarray, quality: int) -> bytes:
    unit, colours = (8, cv2.COLOR_RGB2GRAY) if is_grey(pixels) else (16, cv2.COLOR_RGB2BGR)
    padding = 0, -pixels.shape[0] % unit, 0, -pixels.shape[1] % _TILE_WIDTH
    padded = cv2.copyMakeBorder(cv2.cvtColor(pixels, colours), *padding, cv2.BORDER_REPLICATE)
    settings = [cv2.IMWRITE_JPEG_QUALITY, quality]
    settings += [cv2.IMWRITE_JPEG_RST_INTERVAL, _TILE_WIDTH // unit]
    settings += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420]
    jpeg = cv2.imencode(".jpg", padded, settings)[1].reshape(-1)
    places = segments(jpeg.data)
    first = places[SCAN].stop
    # In the coded data, FF is followed by 00 unless it starts a marker.
    escapes = np.flatnonzero(jpeg[first:-1] == 0xFF) + first
    ends = escapes[jpeg[escapes + 1] != 0] + 2
    across, down = padded.shape[1] // _TILE_WIDTH, padded.shape[0] // unit
    if len(ends) != across * down:
        raise RuntimeError("this build of OpenCV writes no JPEG restart markers")
    words = np.append([_TILE_WIDTH, unit, across, down, places[BASELINE].start + 1, first], ends)
    return words.astype("<u4").tobytes() + jpeg.tobytes()


def _decode_tiles(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
    width, height, scale_x, scale_y, shift_x, shift_y = blob[-6:]
    margin_x = window.support * (1.5 * window.step_x * scale_x + 1)
    margin_y = window.support * (1.5 * window.step_y * scale_y + 1)
    joined = _COPY.get(len(data))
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


TILED = Codec(1, _decode_tiles, _encode_tiles, is_lossy=True)
JPEG_FILE = Codec(2, _decode_file)
