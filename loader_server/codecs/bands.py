"""Pixels of any depth and any number of bands, as a plane for each band, without loss.

A blob starts with the type of its values, the count of its bands, and the value that stands for 1.
"""

import struct

import cv2
import numpy as np

from loader_server.codecs.codec import BadImage, Blob, Buffer, Codec, Decoded, SourceWindow
from loader_server.kernels.records import BAND_TYPES

_HEADER = struct.Struct("<IId")


def top_of(dtype: np.dtype, bits: int = 16) -> float:
    """Return the value that is served as 1. Only 8 and 16 unsigned bits are scaled."""
    return {"uint8": 255.0, "uint16": 2.0**bits - 1}.get(dtype.name, 1.0)


def is_grey(pixels: np.ndarray) -> bool:
    """Return whether RGB pixels have no colour. A few of them usually tell."""
    if not np.array_equal(pixels[::64, ::64, :2], pixels[::64, ::64, 1:]):
        return False
    greens = cv2.cvtColor(cv2.extractChannel(pixels, 1), cv2.COLOR_GRAY2RGB)
    return not cv2.norm(pixels, greens, cv2.NORM_INF)


def as_levels(values: np.ndarray) -> np.ndarray | None:
    """Return H x W x C values as grey or RGB of 8 bits, if that loses nothing."""
    if values.shape[2] not in (1, 3) or values.dtype.kind == "i":
        return None
    if values.dtype.kind != "f":
        return as_rgb(values) if values.itemsize == 1 else None
    # Floats that were made from levels, as by `ToTensor`, are as near to them as their type allows.
    for part in (values[::16, ::16], values):
        with np.errstate(all="ignore"):
            errors = np.abs(part - np.rint(part.clip(0, 1) * 255) / 255)
        if not (errors <= np.abs(part) * 2.0**-22).all():
            return None
    return as_rgb(values)


def as_rgb(values: np.ndarray, bits: int = 16) -> np.ndarray:
    """Return the first three bands, or else the first, as RGB of 8 bits."""
    top, colours = top_of(values.dtype, bits), values[..., : 3 if values.shape[2] > 2 else 1]
    if not (colours.min() >= 0 and colours.max() <= top):
        raise BadImage(
            "unreadable image",
            f"has values outside 0 to {top:g}. Scale it, or leave out --assume pixels=rgb.",
        )
    if top == 65535 and colours.shape[2] == 3:  # Pillow takes the upper half of colours.
        return (colours >> 8).astype(np.uint8)
    return np.rint(colours * (255 / top)).astype(np.uint8).repeat(3 // colours.shape[2], axis=2)


def packed(values: np.ndarray, top: float) -> np.ndarray:
    """Return the blob of H x W x C values. A type that no kernel reads becomes float32."""
    dtype = values.dtype if values.dtype in BAND_TYPES else BAND_TYPES[-1]
    blob = np.empty(_HEADER.size + values.size * dtype.itemsize, np.uint8)
    _HEADER.pack_into(blob.data, 0, BAND_TYPES.index(dtype), values.shape[2], top)
    planes = blob[_HEADER.size :].view(dtype).reshape(-1, *values.shape[:2])
    with np.errstate(over="ignore"):
        planes[...] = values.transpose(2, 0, 1)
    return blob


def _decode(data: np.ndarray, blob: Blob, window: SourceWindow, buffer: Buffer) -> Decoded:
    kind, count, top = _HEADER.unpack_from(data.data)
    planes = data[_HEADER.size :].view(BAND_TYPES[kind]).reshape(count, blob.height, blob.width)
    return Decoded(planes, blob.placement, top)


BANDS = Codec(10, _decode)
