"""A measurement for each pixel, which is served unscaled as float32."""

import io
import math

import numpy as np
from numpy.lib import format as npy

from loader_client.protocol.fields import Field
from loader_server import kernels
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Decoding
from loader_server.fields.kind import Facts, PlaneKind


class Depth(PlaneKind):
    """The codecs and the kernel handle its values as their bits, so each one arrives exactly."""

    name = "depth"
    mask_values = ("depth",)
    bytes_a_pixel, dtype, channels = 4, "float32", (1,)

    def read(self, field: Field, file: bytes, decoding: Decoding) -> tuple[np.ndarray, int, Facts]:
        array, tag = (_of_npy(file), 1) if is_npy(file) else _of_image(file, decoding)
        try:
            values = plane_of(array)
        except ValueError as error:
            raise BadImage("bad depth", f"cannot be used: {error}. Save one channel.") from None
        if decoding.holes == "zero":
            values = np.nan_to_num(values, posinf=0, neginf=0)
        return values.view(np.int32), tag, {}

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        kernels.planes.draw_plane(plane, stages, out[0].view(np.int32), 0, 0)


def is_npy(file: bytes) -> bool:
    return file.startswith(npy.MAGIC_PREFIX)


def plane_of(array: np.ndarray) -> np.ndarray:
    """Return the array as H x W float32. Raise ValueError if it is no depth map."""
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.ndim != 2 or array.dtype.kind not in "iuf" or not array.size:
        raise ValueError(f"a depth map must be H x W numbers, not {array.shape} {array.dtype}")
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


def _of_npy(file: bytes) -> np.ndarray:
    """Unlike `np.load`, this allocates nothing on the header's word."""
    stream = io.BytesIO(file)
    try:
        is_old = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
        flat = np.frombuffer(file, dtype, math.prod(shape), stream.tell())
        return flat.reshape(shape, order="F" if is_fortran else "C")
    except Exception:  # The header is Python's syntax, whose parser raises errors of many types.
        raise BadImage(
            "bad depth", "is cut short, or holds no plain array. Save an array of numbers."
        ) from None


def _of_image(file: bytes, decoding: Decoding) -> tuple[np.ndarray, int]:
    from loader_server.codecs import images

    header = images.read_header(file, decoding)
    # Pillow keeps only 8 bits of a file with several channels, even if they are equal.
    if not header.is_grey:
        raise BadImage(
            "bad depth",
            "has colours or several channels, not one measurement for each pixel. Save one "
            "channel as a 16-bit PNG, a TIFF, a PFM or a .npy, or pass --mask-values image.",
        )
    return images.decode_values(file), header.orientation
