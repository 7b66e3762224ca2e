"""A finished sample's values as a batch holds them: each one's shape and type, and its writing."""

import functools
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from loader_client.protocol.fields import DTYPES
from loader_server.pipeline.steps import pictures
from loader_server.pipeline.steps.calls import Misfit
from loader_server.pipeline.steps.pictures import Canvas, Picture, Rows

_TEXT = "text"


class Value(NamedTuple):
    """`data` is a `Canvas`, a tensor, an array or a string."""

    data: Any
    shape: tuple[int, ...]
    dtype: str

    @property
    def is_text(self) -> bool:
        return self.dtype == _TEXT

    def __str__(self) -> str:
        return "a string" if self.is_text else f"{list(self.shape)} {self.dtype}"


@functools.cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _type_of(data: Any) -> str:
    if (name := _name_of(data.dtype)) not in DTYPES:
        raise Misfit(f"{pictures.described(data)}, which no batch can hold")
    return name


def of_label(data: Any) -> Value:
    return (
        Value(data, (), _TEXT) if isinstance(data, str) else Value(data, data.shape, _type_of(data))
    )


def of_picture(picture: Picture, dtype: str, keeps_type: bool) -> Value:
    """A PIL image has no type to keep. Levels become floats from 0 to 1."""
    import torch

    if isinstance(picture, Image.Image):
        keeps_type = False
        if picture.mode in ("1", "P"):  # Their numbers are no levels.
            picture = picture.convert("L" if picture.mode == "1" else "RGB")
        picture = picture if picture.mode == "RGB" else Rows(pictures.as_rows(picture))
    if (
        not keeps_type
        and isinstance(picture, Image.Image | Rows)
        and pictures.is_8_bit_rgb(picture)
    ):
        picture = pictures.as_canvas(picture)
    if isinstance(picture, Canvas):
        if dtype == "uint8" and picture.level_terms:
            raise Misfit("floats, which dtype=torch.uint8 cannot hold")
        return Value(picture, picture.shape, dtype)
    picture = picture.pixels.transpose(2, 0, 1) if isinstance(picture, Rows) else picture
    if not isinstance(picture, np.ndarray | torch.Tensor):
        raise Misfit(
            f"{pictures.described(picture)} for the image. Let the last step return a PIL image, a "
            "tensor or an array, or one flat list of these. An @op function can add other keys"
        )
    own = _type_of(picture)
    if not keeps_type and own != dtype:
        if dtype == "uint8":
            raise Misfit(f"{own}, which dtype=torch.uint8 cannot hold")
        picture = pictures.as_numpy(picture)
        picture = picture / np.float32(255) if own == "uint8" else picture
    return Value(picture, tuple(picture.shape), own if keeps_type else dtype)


def write(value: Value, out: np.ndarray, is_packed: bool) -> None:
    """With `is_packed`, `out` has its channels last."""
    import torch

    data = value.data
    if isinstance(data, Canvas):
        if not data.finish:
            data.emit(out, value.dtype, is_packed)
            return
        data = data.floats()
    out = out.transpose(2, 0, 1) if is_packed else out
    if value.dtype != "bfloat16":
        out[...] = pictures.as_numpy(data)
    else:
        tensor = data.detach() if pictures.is_tensor(data) else torch.from_numpy(data.copy())
        torch.from_numpy(out).view(torch.bfloat16).copy_(tensor)
