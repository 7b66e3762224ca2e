"""The values of a sample from Python, as arrays and texts. A ValueError says what is wrong."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.fields import DTYPES, SPLITS
from loader_server.sources.table import as_utf8

_FLOATS = ("landmarks", "labelled", "attributes", "values", "box")


@runtime_checkable
class _Tensor(Protocol):
    """A torch tensor, without importing torch."""

    @property
    def dtype(self) -> object: ...
    def detach(self) -> "_Tensor": ...
    def cpu(self) -> "_Tensor": ...
    def float(self) -> "_Tensor": ...


def as_array(value: object) -> np.ndarray:
    if hasattr(value, "detach") and isinstance(value, _Tensor):
        tensor = value.detach().cpu()
        value = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
    return np.asarray(value)


def floats_of(sample: Mapping[str, object]) -> dict[str, np.ndarray]:
    """The sample's batch keys that hold floats, flat."""
    labels = {}
    for key in _FLOATS:
        if key in sample:
            try:
                with np.errstate(over="ignore"):
                    labels[key] = as_array(sample[key]).astype(np.float32)
            except (ValueError, TypeError, OverflowError):
                raise ValueError(f"{key} must be an array of numbers") from None
    if "landmarks" in labels:
        shape = labels["landmarks"].shape
        if not shape or not shape[0] or shape[1:] != (2,) and (shape[1:] or shape[0] % 2):
            raise ValueError(f"landmarks must be K x 2, not {shape}")
        known = labels.setdefault("labelled", np.ones(labels["landmarks"].size // 2, np.float32))
        if known.size * 2 != labels["landmarks"].size:
            raise ValueError("labelled must have a flag for each landmark")
        labels["landmarks"] = np.where(np.repeat(known, 2), labels["landmarks"].ravel(), 0)
    elif "labelled" in labels:
        raise ValueError("labelled needs landmarks")
    if "box" in labels and labels["box"].size != 4:
        raise ValueError("box must be x1, y1, x2, y2")
    return {key: array.ravel() for key, array in labels.items()}


def label_of(value: object) -> str | int:
    label = as_array(value)
    if label.size == 1 and label.dtype.kind == "U":
        return as_utf8(label.item())
    if label.size != 1 or label.dtype.kind not in "biuf" or label.item() % 1:
        raise ValueError("label must be one whole number or name. Other numbers go in 'values'")
    return _int64(int(label.item()), "label")


def split_of(value: object) -> int:
    if not isinstance(value, str) or value not in SPLITS:
        raise ValueError("split must be train, val or test")
    return SPLITS.index(value)


def _int64(value: int, name: str) -> int:
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is a whole number that int64 cannot hold. Give it as a str")
    return value


def own_value(name: str, value: object) -> str | np.ndarray:
    """The value of a field under a name of its own. An array is a copy."""
    if isinstance(value, str):
        text = as_utf8(str(value))
        if (size := len(text.encode())) > limits.TEXT_BYTES:
            raise ValueError(
                f"{name!r} is a text of {size} bytes, past the limit of {limits.TEXT_BYTES}. "
                "Shorten it"
            )
        return text
    if isinstance(value, int) and not isinstance(value, bool):
        return np.array(_int64(value, repr(name)), np.int64)
    array = _numeric(value)
    if array is None:
        raise ValueError(
            f"{name!r} is a {type(value).__name__} that is no text, number or array of numbers. "
            "Give a str, a number or such an array, or leave the key out of every sample"
        )
    if not array.size:
        raise ValueError(f"{name!r} is an empty array. Pad it to one shape")
    if not array.ndim and array.dtype.kind in "iu":
        return np.array(_int64(array.item(), repr(name)), np.int64)
    return array.astype(array.dtype.name)


def _numeric(value: object) -> np.ndarray | None:
    if not (isinstance(value, bool | float | list | tuple) or hasattr(value, "__array__")):
        return None
    try:
        array = as_array(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.name in DTYPES else None


def described(value: str | np.ndarray) -> str:
    """Its type and shape, which must be the same in every sample."""
    if isinstance(value, str):
        return "text"
    return f"{value.dtype} of shape {value.shape}" if value.ndim else f"one {value.dtype}"
