"""The wire protocol: msgpack maps, and at most one frame of arrays. docs/wire.md describes it."""

import math
from typing import Any, NamedTuple

import msgpack
import numpy as np
import zmq

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError

VERSION = 1
PIXEL_TYPES = ("float32", "float16", "bfloat16", "uint8")
PIXEL_KEYS = ("image", "target_image")
BATCH_KEYS = (
    *PIXEL_KEYS,
    *("landmarks", "labelled", "visible", "label", "attributes", "values", "box", "mask"),
    *("heatmaps", "index", "is_padding", "affine"),
)
SPLITS = ("train", "val", "test")
# numpy has no bfloat16, so its bits travel as int16.
DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in ("float32", "float16", "uint8", "int32", "int64", "bool")},
    "bfloat16": np.dtype("int16"),
}

INFO_FIELDS: dict[str, type] = {
    **dict.fromkeys(("classes", "attribute_names", "value_names"), list),
    **dict.fromkeys(("num_landmarks", "skipped", "max_side"), int),
    **dict.fromkeys(("landmark_scheme", "encoding"), str),
}

_READ = int(zmq.POLLIN)

Message = dict[str, Any]


class Malformed(LoaderError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The message is malformed: {reason}.")


class Array(NamedTuple):
    """One array of a batch. `view` is -1 unless the key is a list with an entry for each view."""

    key: str
    view: int
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def within(self, buffer: Any) -> np.ndarray:
        return np.ndarray(self.shape, DTYPES[self.dtype], buffer, self.offset)


def pack(message: Message) -> bytes:
    return msgpack.packb(message, unicode_errors="backslashreplace")


def unpack(data: Any) -> Message:
    try:
        message = msgpack.unpackb(data, ext_hook=_refuse_extension, max_array_len=1 << 20)
    except (ValueError, TypeError, msgpack.UnpackException):
        message = None
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise Malformed("it must be a msgpack map with a type")
    return message


def _refuse_extension(code: int, data: bytes) -> None:
    raise ValueError("extension types are not part of the protocol")


def has_more(socket: Any) -> bool:
    return bool(zmq.zmq_poll([(socket, _READ)], 0))


def field(message: Message, name: str, kind: type) -> Any:
    value = message.get(name)
    if type(value) is not kind:
        raise Malformed(f"{name} must be of type {kind.__name__}")
    return value


def bounded(message: Message, name: str, low: int, high: int) -> int:
    value: int = field(message, name, int)
    if not low <= value <= high:
        raise Malformed(f"{name} is {value}, past the limit of {low} to {high}")
    return value


def check_greeting(message: Message) -> None:
    """Check an `opened` reply, so that its fields can be used as they are."""
    bounded(message, "count", 1, 2**40)
    bounded(message, "slots", 1, limits.SLOTS)
    bounded(message, "slot_bytes", 1, limits.BATCH_BYTES)
    for name in ("workers", "window"):
        bounded(message, name, 1, 2**20)
    for name, kind in (("fingerprint", str), ("shared", bool), ("altered", list), ("left", list)):
        field(message, name, kind)
    info = field(message, "info", dict)
    for name, wanted in INFO_FIELDS.items():
        if name != "landmark_scheme" or info.get(name) is not None:
            field(info, name, wanted)
    affines, mirror = field(message, "affines", list), message.setdefault("mirror", None)
    try:
        sound = np.array(affines, float).shape[1:] == (6,)
        sound &= mirror is None or sorted(mirror) == list(range(len(mirror)))
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise Malformed("its affines or its mirror make no sense")


def read_arrays(layout: bytes, size: int, samples: int, views: int) -> list[Array]:
    """The arrays that a reply describes, once they are known to lie within `size` bytes."""
    try:
        arrays = [Array(*entry) for entry in msgpack.unpackb(layout, use_list=False)]
        for array in arrays:
            numbers = (*array.shape, array.offset, array.view + 1)
            if not (
                array.key in BATCH_KEYS
                and all(type(number) is int and number >= 0 for number in numbers)
                and array.shape[0] == samples
                and len(array.shape) <= 4
                and (array.key not in PIXEL_KEYS or len(array.shape) == 4)
                and array.view < views
                and (array.key not in PIXEL_KEYS or array.dtype in PIXEL_TYPES)
                and array.offset % 64 == 0
                and array.end <= size
            ):
                raise ValueError(array.key)
    except (ValueError, TypeError, KeyError, IndexError, msgpack.UnpackException):
        raise Malformed("its arrays don't fit the batch") from None
    return arrays
