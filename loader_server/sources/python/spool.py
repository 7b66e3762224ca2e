"""Pixels from Python go into one file, so that workers read them like any other image."""

import io
import os
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import xxhash

from loader_client.protocol import limits
from loader_server.fields import depth
from loader_server.fields.table import ROLES
from loader_server.sources.python.conversions import as_array
from loader_server.sources.readers import Spool
from loader_server.sources.roots import reference_to


def reader_of(file: IO[bytes]) -> Spool:
    """A file without a name is reached through this process's descriptor."""
    is_unnamed = isinstance(file.name, int)
    path = f"/proc/{os.getpid()}/fd/{file.fileno()}" if is_unnamed else os.path.abspath(file.name)
    return Spool(os.fsencode(path))


def add(file: IO[bytes], key: str, pixels: object) -> bytes:
    """The reference to a pixel field's value. Raises ValueError if it cannot be one."""
    if isinstance(pixels, str | os.PathLike):
        return reference_to(os.path.abspath(os.fsdecode(pixels)))
    data = (
        bytes(pixels)
        if isinstance(pixels, bytes | bytearray | memoryview)
        else _lossless(key, pixels)
    )
    offset = file.tell()
    file.write(data)
    return b"%d %d %d" % (offset, len(data), xxhash.xxh3_64_intdigest(data))


def _lossless(key: str, pixels: object) -> bytes:
    from PIL import Image, ImageOps

    is_pil = isinstance(pixels, Image.Image)
    given: Any = pixels if is_pil else _CONVERSIONS[ROLES[key].kind.name](pixels)
    if max(size := given.size if is_pil else given.shape[1::-1]) > limits.IMAGE_SIDE:
        # Pillow may fail to save it. A header alone has it skipped, as a file of that size is.
        return b"P4 %d %d " % size
    image = ImageOps.exif_transpose(given) if is_pil else Image.fromarray(given)
    out = io.BytesIO()
    if image.mode in ("1", "L", "P", "RGB", "RGBA", "LA"):
        image.save(out, "PNG", compress_level=1)
    else:
        image.save(out, "TIFF", compression="tiff_adobe_deflate")
    return out.getvalue()


def _mask_array(given: object) -> np.ndarray:
    array = as_array(given)
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.ndim != 2 or array.dtype.kind not in "biu" or not array.size:
        raise ValueError(f"a mask must be H x W whole numbers, not {array.shape} {array.dtype}")
    return array.astype(np.uint8 if array.min() >= 0 and array.max() < 256 else np.int32)


def _image_array(given: object) -> np.ndarray:
    array = as_array(given)
    is_tensor = not isinstance(given, np.ndarray)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or array.ndim != 2 and array.shape[2:] not in ((3,), (4,)):
        raise ValueError(f"an image must be H x W, H x W x C or C x H x W, not {array.shape}")
    if array.dtype == np.uint16:
        return np.rint(array / 257).astype(np.uint8)
    if array.dtype.kind in "fb" and array.min() >= 0 and array.max() <= 1:
        return np.rint(array * 255.0).astype(np.uint8)
    if array.dtype != np.uint8:
        raise ValueError("an image must be uint8, uint16, or floats from 0 to 1 (not normalised)")
    return array


# By kind: what makes an array that Pillow can save without loss.
_CONVERSIONS: dict[str, Callable[[object], np.ndarray]] = {
    "image": _image_array,
    "mask": _mask_array,
    "depth": lambda given: depth.plane_of(as_array(given)),
}
