"""Deep pictures between Python steps.

A step's arguments count in the numbers of the files, so it gets unsigned files in their own type.
Our ops and the batch have them as floats from 0 to 1.
"""

from typing import Any

import numpy as np
from PIL import Image

from loader_server.codecs.bands import top_of
from loader_server.pipeline.steps import pictures
from loader_server.pipeline.steps.pictures import Canvas, Picture, Rows


def as_numbers(fractions: np.ndarray, top: float) -> np.ndarray:
    return np.rint(fractions.clip(0, 1) * np.float32(top)).astype("u1" if top <= 255 else "u2")


def top_in(picture: Picture, bits: int) -> float:
    """Return the value that stands for 1 in a picture of unsigned numbers, and else 1."""
    if isinstance(picture, Canvas):
        return 1.0 if picture.level_terms else 255.0
    if isinstance(picture, Image.Image):
        return top_of(np.asarray(picture.crop((0, 0, 1, 1))).dtype, bits)
    pixels = picture.pixels if isinstance(picture, Rows) else picture
    name = str(getattr(pixels, "dtype", "")).removeprefix("torch.")
    return top_of(np.dtype(name), bits) if name in ("uint8", "uint16") else 1.0


def as_fractions(picture: Picture, bits: int) -> Picture:
    if isinstance(picture, list | tuple):
        return [as_fractions(each, bits) for each in picture]
    if (top := top_in(picture, bits)) == 1:
        return picture
    if pictures.is_tensor(picture):
        return picture.float().div_(top)
    if isinstance(picture, np.ndarray):
        return picture / np.float32(top)
    return Rows(pictures.as_rows(picture) / np.float32(top))


def was_clamped(before: Any, after: Any) -> bool:
    """Return whether a colour transform has cut values that lay far outside 0 to 1."""
    if not all(hasattr(each, "min") for each in (before, after)) or top_in(before, 16) != 1:
        return False
    return (before.min() < -1 or before.max() > 2) and 0 <= after.min() <= after.max() <= 1
