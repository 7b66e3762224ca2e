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


def savable(key: str, pixels: object) -> str | bytes | Image.Image:
    """Return a path, a file's bytes or a loaded image, for what a sample has under this key."""
    if isinstance(pixels, str | os.PathLike):
        return os.fsdecode(pixels)
    if isinstance(pixels, bytes | bytearray | memoryview):
        return bytes(pixels)
    is_pil = isinstance(pixels, Image.Image)
    given: Any = pixels if is_pil else KEYS[key](pixels)
    if max(size := given.size if is_pil else given.shape[1::-1]) > limits.IMAGE_SIDE:
        # Pillow may fail to save it. A header alone has it skipped, as a file of that size is.
        return b"P4 %d %d " % size
    if is_pil and given.mode in ("HSV", "I;16N", "La", "RGBa"):
        raise ValueError(f"no file can hold the mode {given.mode}. Convert it to RGB")
    return ImageOps.exif_transpose(given) if is_pil else Image.fromarray(given)


def add(file: IO[bytes], pixels: str | bytes | Image.Image) -> bytes:
    """Return the path of these pixels, or write them and return their place in the file."""
    if isinstance(pixels, str):
        return encoded_path(os.path.abspath(pixels))
    if isinstance(pixels, Image.Image):
        out = io.BytesIO()
        if pixels.mode in ("1", "L", "P", "RGB", "RGBA", "LA"):
            pixels.save(out, "PNG", compress_level=1)
        else:
            pixels.save(out, "TIFF", compression="tiff_adobe_deflate")
        pixels = out.getvalue()
    offset = file.tell()
    file.write(pixels)
    return b"spool:%d %d %d" % (offset, len(pixels), xxhash.xxh3_64_intdigest(pixels))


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
