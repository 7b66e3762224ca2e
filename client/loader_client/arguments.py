"""Checks of `ZmqDataset`'s arguments, and what they become."""

import operator
from typing import Any

import numpy as np
import torch

from loader_client.protocol import untyped
from loader_client.protocol.errors import LoaderError, printable


def whole(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        raise LoaderError(
            f"{name} must be a whole number within the limits of {low} and {high}, "
            f"not {printable(repr(value), 60)}."
        )
    return operator.index(value)


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if not isinstance(dtype, torch.dtype) or name not in untyped.PIXEL_TYPES:
        raise LoaderError(
            f"dtype must be torch.{', torch.'.join(untyped.PIXEL_TYPES)}, not {dtype}."
        )
    return name


def device_of(device: Any) -> torch.device:
    try:
        chosen = torch.device("cpu" if device is None else device)
        if chosen.type != "cuda":
            return torch.empty(0, device=chosen).device
        # Unlike is_available(), this leaves CUDA untouched, so that a trainer can still fork.
        if (count := torch.cuda.device_count()) <= (chosen.index or 0):
            raise RuntimeError(f"torch finds {f'only {count}' if count else 'no'} GPU")
        return chosen
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise LoaderError(
            f"device={device!r} cannot be used: {printable(error)}. Leave it out for the CPU."
        ) from None


def field_names(fields: Any) -> list[str] | None:
    if fields is None:
        return None
    if (
        not isinstance(fields, list | tuple)
        or not fields
        or not all(isinstance(f, str) for f in fields)
    ):
        raise LoaderError('fields must be a list of batch keys, such as ("image", "label").')
    return list(fields)


def _array(name: str, values: Any, kinds: str) -> np.ndarray:
    try:
        array = np.array(values.cpu().numpy() if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or array.size and array.dtype.kind not in kinds:
        raise LoaderError(
            f"{name} must be a flat list of {'' if 'f' in kinds else 'whole '}numbers."
        )
    return array


def sample_numbers(name: str, values: Any, count: int) -> np.ndarray:
    numbers = _array(name, values, "iu").astype(np.int64, copy=False)
    if len(outside := numbers[(numbers < 0) | (numbers >= count)]):
        raise LoaderError(
            f"{name} holds {outside[0]}, and the samples are numbered from 0 to {count - 1}, "
            "with the skipped ones left out."
        )
    return numbers


def cumulative_weights(weights: Any, count: int) -> np.ndarray:
    values = _array("weights", weights, "iufb").astype(np.float64, copy=False)
    if len(values) != count:
        raise LoaderError(f"weights has {len(values)} entries, and {count} samples are in use.")
    if not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise LoaderError("weights must be finite, not negative, and not all zero.")
    return np.cumsum(values, out=values)
