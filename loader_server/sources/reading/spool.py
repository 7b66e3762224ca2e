"""Write pixels from Python into one file, so that workers read them like any other image."""

import io
import os
from collections.abc import Callable
from typing import IO, Any

import cv2
import numpy as np
import xxhash
from PIL import Image, ImageOps

from loader_client.protocol import limits
from loader_server.codecs import arrays, bands
from loader_server.fields.table import PIXEL_ROLES
from loader_server.problems import encoded_path


def as_array(value: Any) -> np.ndarray:
    """Return an array for any value, and for a tensor without importing torch."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    return np.asarray(value)


def savable(role: str, pixels: object, assumed_bands: str) -> str | bytes | Image.Image:
    """Return a path, a file's bytes or a loaded image, for what a sample has in this role."""
    if isinstance(pixels, str | os.PathLike):
        return os.fsdecode(pixels)
    if isinstance(pixels, bytes | bytearray | memoryview):
        return bytes(pixels)
    is_pil, kind = isinstance(pixels, Image.Image), PIXEL_ROLES[role].kind
    given: Any = pixels if is_pil else ARRAYS[kind.name](pixels, assumed_bands)
    if max(size := given.size if is_pil else given.shape[1::-1]) > limits.IMAGE_SIDE:
        # Pillow may fail to save it. A header alone has it skipped, as a file of that size is.
        return b"P4 %d %d " % size
    if not min(size):
        raise ValueError("it has no pixels")
    if is_pil and given.mode in ("HSV", "I;16N", "La", "RGBa"):
        raise ValueError(f"no file can hold the mode {given.mode}. Convert it to RGB")
    if is_pil:
        return ImageOps.exif_transpose(given)
    if given.dtype == np.uint8 and given.shape[2] in (1, 3):
        return Image.fromarray(given[..., 0] if given.shape[2] == 1 else given)
    import tifffile

    # Unlike a .npy, a TIFF says which axis has the bands.
    values = given if given.shape[2] > 1 else given[..., 0]
    layout, out = "contig" if given.shape[2] > 1 else None, io.BytesIO()
    tifffile.imwrite(out, values, photometric="minisblack", planarconfig=layout, metadata=None)
    return out.getvalue()


def add(file: IO[bytes], pixels: str | bytes | Image.Image) -> bytes:
    """Return the path of these pixels, or write them and return their place in the file."""
    if isinstance(pixels, str):
        return encoded_path(os.path.abspath(pixels))
    if isinstance(pixels, Image.Image):
        out = io.BytesIO()
        if pixels.mode == "RGB" and "transparency" not in pixels.info:
            # OpenCV's default PNG is several times as quick as Pillow's quickest.
            bgr = cv2.cvtColor(np.asarray(pixels), cv2.COLOR_RGB2BGR)
            out.write(cv2.imencode(".png", bgr)[1].tobytes())
        elif pixels.mode in ("1", "L", "P", "RGB", "RGBA", "LA"):
            pixels.save(out, "PNG", compress_level=1)
        else:
            pixels.save(out, "TIFF", compression="tiff_adobe_deflate")
        pixels = out.getvalue()
    offset = file.tell()
    file.write(pixels)
    return b"spool:%d %d %d" % (offset, len(pixels), xxhash.xxh3_64_intdigest(pixels))


def _plane(given: object, what: str, kinds: str) -> np.ndarray:
    array = as_array(given)
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.ndim != 2 or array.dtype.kind not in kinds or not array.size:
        raise ValueError(f"{what}, not {array.shape} {array.dtype}")
    return array[..., None]


def _mask_array(given: object, _assumed: str) -> np.ndarray:
    array = _plane(given, "a mask must be H x W whole numbers", "biu")
    return array.astype(np.uint8) if array.min() >= 0 and array.max() < 256 else array


def _bands(given: object, assumed: str) -> np.ndarray:
    """Return H x W x C. A tensor has its bands first, unless only its last axis is that short."""
    array = as_array(given)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(
            f"pixels must be H x W, H x W x C or C x H x W numbers, not {array.shape} {array.dtype}"
        )
    if array.ndim == 3:
        is_planar = hasattr(given, "detach") and not array.shape[2] <= 4 < array.shape[0]
        if arrays.band_axis(array.shape, "first" if is_planar else assumed) == 0:
            array = array.transpose(1, 2, 0)
    return np.atleast_3d(array * np.uint8(255) if array.dtype == bool else array)


def _picture(given: object, assumed: str) -> np.ndarray:
    """Return H x W x C, as 8 bits if its floats hold whole levels, since that takes less room."""
    array = _bands(given, assumed)
    levels = bands.as_levels(array) if array.dtype.kind == "f" else None
    # An image of only 0 and 1 stays float, as the set's other images may hold any floats.
    return levels if levels is not None and (levels % 255).any() else array


# For each kind of pixels, this makes an H x W x C array of a value and of `--assume bands`.
ARRAYS: dict[str, Callable[[object, str], np.ndarray]] = {
    "image": _picture,
    "raster": _bands,
    "mask": _mask_array,
    "depth": lambda given, _: _plane(given, "a depth map must be H x W numbers", "iuf"),
}
