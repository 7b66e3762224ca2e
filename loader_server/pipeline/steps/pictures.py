"""An image between Python steps, and the ways from one of its forms to another.

A step's arguments count in the numbers of the files, so it gets deep unsigned files in their own
type. Our ops and the batch have those as floats from 0 to 1.
"""

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import cv2
import numpy as np
from PIL import Image, ImageMode

from loader_client.ops.converted import Form
from loader_client.protocol.fields import PIXEL_TYPES
from loader_server.codecs.bands import top_of
from loader_server.kernels import emit
from loader_server.kernels.records import SLACK

# A PIL image, a tensor, an array, a `ChannelsLast`, a `Canvas`, or whatever a step has returned.
Picture: TypeAlias = Any
UNIT_TERMS = (1 / 255,) * 3 + (0.0,) * 3


@dataclass
class ChannelsLast:
    """An array that is known to be H x W x C, as Albumentations and `@op` functions have it."""

    pixels: np.ndarray


@dataclass
class Canvas:
    """RGBX levels, as the kernels take them. With `level_terms` it stands for floats."""

    pixels: np.ndarray
    channels: int
    form: Form
    level_terms: tuple[float, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.pixels.shape[:2]

    def emit(self, out: np.ndarray, dtype: str, is_packed: bool) -> None:
        height, width, _ = self.pixels.shape
        form = self.channels, PIXEL_TYPES.index(dtype), is_packed, self.level_terms or UNIT_TERMS
        target = np.array([(out.ctypes.data, width, height, *form)], emit.TARGET)
        emit.emit(target, 0, self.pixels.ctypes.data)

    def floats(self) -> np.ndarray:
        self.emit(out := np.empty(self.shape, np.float32), "float32", is_packed=False)
        return out


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


def as_numpy(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value)
    return (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)


def in_form(pixels: np.ndarray, form: Form) -> Picture:
    """Return a copy of these H x W x C pixels."""
    if form == "pil" and pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        # `Image.frombytes` would clear the image first.
        image = Image.new("L" if pixels.shape[2] == 1 else "RGB", pixels.shape[1::-1], None)
        image.frombytes(np.ascontiguousarray(pixels).data)
        return image
    tensor = as_tensor(pixels.transpose(2, 0, 1).copy())
    if form != "tv_image":
        return tensor
    from torchvision import tv_tensors

    return tv_tensors.Image(tensor)


def as_users(picture: Picture) -> Picture:
    """Return it in the form that torchvision's transforms and plain callables expect."""
    if isinstance(picture, list):
        return [as_users(part) for part in picture]
    if isinstance(picture, Canvas):
        return in_form(as_rows(picture), "tensor" if picture.level_terms else picture.form)
    return in_form(picture.pixels, "pil") if isinstance(picture, ChannelsLast) else picture


def as_rows(picture: Picture) -> np.ndarray:
    """Return it as H x W x C, or raise ValueError if it is not one image."""
    if isinstance(picture, ChannelsLast):
        return picture.pixels
    if isinstance(picture, Canvas):
        if picture.level_terms:
            return picture.floats().transpose(1, 2, 0)
        rgbx = picture.pixels
        return rgbx[..., :1] if picture.channels == 1 else cv2.cvtColor(rgbx, cv2.COLOR_RGBA2RGB)
    if isinstance(picture, Image.Image):
        return np.atleast_3d(np.array(picture))
    if isinstance(picture, np.ndarray) and picture.ndim in (2, 3):
        is_planar = picture.ndim == 3 and len(picture) in (1, 3) and picture.shape[2] > 4
        return picture.transpose(1, 2, 0) if is_planar else np.atleast_3d(picture)
    if is_tensor(picture) and picture.ndim == 3:
        return as_numpy(picture).transpose(1, 2, 0)
    raise ValueError(f"{described(picture)} is not one image")


def as_canvas(picture: Picture) -> Canvas:
    """Return it as levels, or raise ValueError. Floats from 0 to 1 stand for floats again."""
    if isinstance(picture, Canvas) and not picture.level_terms:
        return picture
    if isinstance(picture, Image.Image) and picture.mode == "RGB":
        room = _room(picture.height, picture.width)
        room.reshape(-1)[:] = np.frombuffer(picture.tobytes("raw", "RGBX"), np.uint8)
        return Canvas(room, 3, "pil")
    pixels, level_terms = as_rows(picture), None
    if pixels.dtype.kind == "f" and pixels.size and -1e-3 <= pixels.min() <= pixels.max() <= 1.001:
        pixels, level_terms = np.rint(pixels * 255).astype(np.uint8), UNIT_TERMS
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3) or not pixels.size:
        raise ValueError(f"{described(picture)} is no grey or RGB image of 8 bits, or from 0 to 1")
    room = _room(*pixels.shape[:2])
    if pixels.shape[2] == 3 and pixels.flags.c_contiguous:
        cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA, room)
    else:
        cv2.merge([pixels[..., channel % pixels.shape[2]] for channel in range(4)], room)
    return Canvas(room, pixels.shape[2], "tensor" if is_tensor(picture) else "pil", level_terms)


def _room(height: int, width: int) -> np.ndarray:
    return np.empty(height * width * 4 + SLACK, np.uint8)[:-SLACK].reshape(height, width, 4)


def described(value: Any) -> str:
    name = type(value).__name__
    name = f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return f"{name} of {list(value.shape)} {value.dtype}" if is_array else name


def type_of(picture: Picture) -> str:
    """Return the name of the type of its values, or an empty string if it is no image."""
    if isinstance(picture, Canvas):
        return "float32" if picture.level_terms else "uint8"
    if isinstance(picture, Image.Image):
        return _name_of(np.dtype(ImageMode.getmode(picture.mode).typestr))
    pixels = picture.pixels if isinstance(picture, ChannelsLast) else picture
    return _name_of(getattr(pixels, "dtype", ""))


@functools.cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_rgb(picture: Picture, dtype: str) -> bool:
    """Return whether it is one RGB image of "uint8", or one such tensor of "float32"."""
    if is_tensor(picture) or (isinstance(picture, Canvas) and dtype == "uint8"):
        return picture.shape[:-2] == (3,) and type_of(picture) == dtype
    if isinstance(picture, Image.Image):
        return picture.mode == "RGB" and dtype == "uint8"
    pixels = picture.pixels if isinstance(picture, ChannelsLast) else picture
    return getattr(pixels, "shape", ())[2:] == (3,) and type_of(pixels) == dtype == "uint8"


def least_bytes(value: Any, itemsize: int, keeps_type: bool) -> int:
    """Return the size of a step's result with items of this size, or of their own if it is kept."""
    if isinstance(value, list | tuple):
        return sum(least_bytes(part, itemsize, keeps_type) for part in value)
    if isinstance(value, Image.Image):
        return value.width * value.height * len(value.getbands()) * itemsize
    value = value.pixels if isinstance(value, ChannelsLast) else value
    itemsize = getattr(value, "itemsize", itemsize) if keeps_type else itemsize
    return int(math.prod(getattr(value, "shape", (0,))) * itemsize)


def has_size(picture: Picture, size: tuple[int, int]) -> bool:
    """Return whether it is, or holds only, images of this width and height."""
    if isinstance(picture, list | tuple):
        return all(has_size(part, size) for part in picture)
    if isinstance(picture, Image.Image):
        return picture.size == size
    shape = tuple(getattr(picture, "shape", ()))
    return size[::-1] == shape[-2:] or (isinstance(picture, np.ndarray) and size[::-1] == shape[:2])


def size_of(picture: Picture) -> tuple[int, int]:
    if isinstance(picture, Image.Image):
        return picture.size
    height, width = picture.shape[-2:] if is_tensor(picture) else as_rows(picture).shape[:2]
    return width, height


def top_in(picture: Picture, bits: int) -> float:
    """Return the value that stands for 1 in a picture of unsigned numbers, and else 1."""
    name = type_of(picture)
    return top_of(np.dtype(name), bits) if name in ("uint8", "uint16") else 1.0


def as_numbers(fractions: np.ndarray, top: float) -> np.ndarray:
    return np.rint(fractions.clip(0, 1) * np.float32(top)).astype("u1" if top <= 255 else "u2")


def as_fractions(picture: Picture, bits: int) -> Picture:
    if isinstance(picture, list | tuple):
        return [as_fractions(part, bits) for part in picture]
    if (top := top_in(picture, bits)) == 1:
        return picture
    if is_tensor(picture):
        return picture.float().div_(top)
    if isinstance(picture, np.ndarray):
        return picture / np.float32(top)
    return ChannelsLast(as_rows(picture) / np.float32(top))
