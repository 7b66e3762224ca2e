"""Write pixels from Python into one file, so that workers read them like any other image."""

import io
import os
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import xxhash
from PIL import Image, ImageOps

from loader_client.protocol import limits
from loader_server.fields import depth
from loader_server.problems import encoded_path


def as_array(value: Any) -> np.ndarray:
    """Return an array for any value, and for a tensor without importing torch."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    return np.asarray(value)


def add(file: IO[bytes], key: str, pixels: object) -> bytes:
    """Return the path of these pixels, or write them and return their place in the file."""
    if isinstance(pixels, str | os.PathLike):
        return encoded_path(os.path.abspath(os.fsdecode(pixels)))
    try:
        is_encoded = isinstance(pixels, bytes | bytearray | memoryview)
        data = bytes(pixels) if is_encoded else _lossless(key, pixels)  # type: ignore[call-overload]
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"{key!r}: {error}") from None
    offset = file.tell()
    file.write(data)
    return b"spool:%d %d %d" % (offset, len(data), xxhash.xxh3_64_intdigest(data))


def _lossless(key: str, pixels: object) -> bytes:
    is_pil = isinstance(pixels, Image.Image)
    given: Any = pixels if is_pil else KEYS[key](pixels)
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


# Each key that holds pixels has a function that makes an array which Pillow saves without loss.
KEYS: dict[str, Callable[[object], np.ndarray]] = {
    "image": _image_array,
    "target_image": _image_array,
    "mask": _mask_array,
    "depth": lambda given: depth.plane_of(as_array(given)),
}
