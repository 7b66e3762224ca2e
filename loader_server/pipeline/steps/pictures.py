"""An image between Python steps, and the ways from one of its forms to another."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from loader_client.ops.converted import Form
from loader_client.protocol.fields import PIXEL_TYPES
from loader_server.kernels import emit
from loader_server.kernels.records import SLACK

# A PIL image, a tensor, an array, a `Rows`, a `Canvas`, or whatever else a step has returned.
Picture: TypeAlias = Any
UNIT_TERMS = (1 / 255,) * 3 + (0.0,) * 3


@dataclass
class Rows:
    """An array that is known to be H x W x C, as Albumentations and `@op` functions have it."""

    pixels: np.ndarray


@dataclass
class Canvas:
    """RGBX levels. With `level_terms` it stands for floats, which `finish` then changes."""

    pixels: np.ndarray
    channels: int
    form: Form
    level_terms: tuple[float, ...] | None = None
    finish: Sequence[Callable[[np.ndarray], None]] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.pixels.shape[:2]

    def emit(self, out: np.ndarray, dtype: str, is_packed: bool) -> None:
        """Without `finish`."""
        height, width, _ = self.pixels.shape
        form = self.channels, PIXEL_TYPES.index(dtype), is_packed, self.level_terms or UNIT_TERMS
        target = np.array([(out.ctypes.data, width, height, *form)], emit.TARGET)
        emit.emit(target, 0, self.pixels.ctypes.data)

    def floats(self) -> np.ndarray:
        self.emit(out := np.empty(self.shape, np.float32), "float32", is_packed=False)
        for change in self.finish:
            change(out)
        return out


def is_tensor(value: object) -> bool:
    import torch

    return isinstance(value, torch.Tensor)


def as_numpy(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value)
    return (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)


def in_form(pixels: np.ndarray, form: Form) -> Picture:
    """A copy of these H x W x C pixels."""
    import torch

    if form == "pil" and pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        mode = "L" if pixels.shape[2] == 1 else "RGB"
        image = Image.new(
            mode, pixels.shape[1::-1], None
        )  # `Image.frombytes` would clear it first.
        image.frombytes(np.ascontiguousarray(pixels).data)
        return image
    tensor = torch.from_numpy(pixels.transpose(2, 0, 1).copy())
    if form != "tv_image":
        return tensor
    from torchvision import tv_tensors

    return tv_tensors.Image(tensor)


def as_users(picture: Picture) -> Picture:
    """In the form that torchvision's transforms and plain callables expect."""
    if isinstance(picture, list):
        return [as_users(each) for each in picture]
    if isinstance(picture, Canvas):
        return in_form(as_rows(picture), picture.form if not picture.level_terms else "tensor")
    return in_form(picture.pixels, "pil") if isinstance(picture, Rows) else picture


def as_rows(picture: Picture) -> np.ndarray:
    """H x W x C. Raises ValueError for what is not one image."""
    if isinstance(picture, Rows):
        return picture.pixels
    if isinstance(picture, Canvas):
        if picture.level_terms:
            return picture.floats().transpose(1, 2, 0)
        return picture.pixels[..., : picture.channels]
    if isinstance(picture, Image.Image):
        return np.atleast_3d(np.array(picture))
    if isinstance(picture, np.ndarray) and picture.ndim in (2, 3):
        is_planar = picture.ndim == 3 and len(picture) in (1, 3) and picture.shape[2] > 4
        return picture.transpose(1, 2, 0) if is_planar else np.atleast_3d(picture)
    if is_tensor(picture) and picture.ndim == 3:
        return as_numpy(picture).transpose(1, 2, 0)
    raise ValueError(f"{described(picture)} is not one image")


def described(value: Any) -> str:
    name = type(value).__name__
    name = f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return f"{name} of {list(value.shape)} {value.dtype}" if is_array else name


def least_bytes(value: Any, itemsize: int, keeps_type: bool) -> int:
    """Return the size of a step's result with items of this size, or of their own if it is kept."""
    if isinstance(value, list | tuple):
        return sum(least_bytes(each, itemsize, keeps_type) for each in value)
    if isinstance(value, Image.Image):
        return value.width * value.height * len(value.getbands()) * itemsize
    value = value.pixels if isinstance(value, Rows) else value
    own = getattr(value, "itemsize", itemsize) if keeps_type else itemsize
    return int(math.prod(getattr(value, "shape", (0,))) * own)


def is_8_bit_rgb(picture: Picture) -> bool:
    if isinstance(picture, Image.Image):
        return picture.mode == "RGB"
    if isinstance(picture, Canvas):
        return picture.channels == 3 and not picture.level_terms
    pixels = picture.pixels if isinstance(picture, Rows) else picture
    if not is_tensor(pixels) and not isinstance(pixels, np.ndarray):
        return False
    channels = pixels.shape[0 if is_tensor(pixels) else -1] if pixels.ndim == 3 else 0
    return channels == 3 and str(pixels.dtype).endswith("uint8")


def is_float_rgb(picture: Picture) -> bool:
    is_rgb = is_tensor(picture) and picture.ndim == 3 and len(picture) == 3
    return is_rgb and str(picture.dtype) == "torch.float32"


def _room(height: int, width: int) -> np.ndarray:
    return np.empty(height * width * 4 + SLACK, np.uint8)[:-SLACK].reshape(height, width, 4)


def as_canvas(picture: Picture) -> Canvas:
    """Floats from 0 to 1 become levels, and stand for floats again. Raises ValueError."""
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
    for channel in range(3):
        room[..., channel] = pixels[..., channel % pixels.shape[2]]
    return Canvas(room, pixels.shape[2], "tensor" if is_tensor(picture) else "pil", level_terms)


def has_size(picture: Picture, size: tuple[int, int]) -> bool:
    """Whether it is, or holds only, images of this width and height."""
    if isinstance(picture, list | tuple):
        return all(has_size(each, size) for each in picture)
    if isinstance(picture, Image.Image):
        return picture.size == size
    shape = tuple(getattr(picture, "shape", ()))
    return size[::-1] == shape[-2:] or isinstance(picture, np.ndarray) and size[::-1] == shape[:2]


def size_of(picture: Picture) -> tuple[int, int]:
    if isinstance(picture, Image.Image):
        return picture.size
    height, width = picture.shape[-2:] if is_tensor(picture) else as_rows(picture).shape[:2]
    return width, height
