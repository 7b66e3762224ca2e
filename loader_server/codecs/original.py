"""The bytes of the source's own file."""

import numpy as np

from loader_server.codecs import images
from loader_server.codecs.codec import (
    Blob,
    Buffer,
    Codec,
    Decoded,
    Placement,
    SourceWindow,
    placement_of,
)


def _encode(pixels: np.ndarray, file: bytes, quality: int) -> bytes:
    return file


def _within(room: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    own = room[: pixels.size].reshape(pixels.shape)
    if not np.may_share_memory(own, pixels):
        own[:] = pixels
    return own


def _decode_jpeg(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
    room = buffer.get(blob.width * blob.height * 3)
    shrink = min(window.step_x, window.step_y) * blob.scale_x
    reduction = images.reduction_for(shrink) if window.may_approximate else 1
    pixels, scale, shift_x, shift_y = images.decode_jpeg(
        data, (blob.width, blob.height), blob.orientation, reduction, room
    )
    placement = Placement(scale * blob.scale_x, scale * blob.scale_y, shift_x, shift_y)
    return Decoded(_within(room, pixels), placement)


def _decode_any(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
    # The blob has the orientation that the build applied, which may overrule the file's tag.
    pixels = images.upright(images.decode_noting(data.tobytes())[0], blob.orientation)
    return Decoded(_within(buffer.get(pixels.size), pixels), placement_of(blob))


JPEG_FILE = Codec(2, _encode, _decode_jpeg)
IMAGE_FILE = Codec(3, _encode, _decode_any)
