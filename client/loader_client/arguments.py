"""Checks of `ZmqDataset`'s arguments, and what they become."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from loader_client.ops import Op
from loader_client.ops.contract import check_limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import PIXEL_TYPES
from loader_client.protocol.integers import whole_number
from loader_client.protocol.messages import Open
from loader_client.recipes.convert import Transform, as_ops

Source: TypeAlias = str | os.PathLike[str] | Sequence[str] | torch.utils.data.Dataset[Any]
Indices: TypeAlias = Sequence[int] | np.ndarray | torch.Tensor
Weights: TypeAlias = Sequence[float] | np.ndarray | torch.Tensor
Device: TypeAlias = torch.device | str | int | None
# What to write here for each argument that only a `DataLoader` takes.
_INSTEAD = {
    "num_workers": 'There is a worker for each core, or as many as server_args=["--workers", "8"]',
    "pin_memory": 'device="cuda" pins the batches, and copies them without blocking',
    "pin_memory_device": 'device="cuda" pins the batches, and copies them without blocking',
    "collate_fn": (
        'fields=("image", "label") gives tuples, and MixUp or CutMix can be the last op. Do '
        "anything else to the batch in your loop"
    ),
    "persistent_workers": "Workers always persist",
    "prefetch_factor": "prefetch= is the number of batches to ask for ahead, from all workers",
    "worker_init_fn": "random, numpy and torch are seeded for each sample, from seed=",
    "generator": "seed= drives the order and the transforms",
    "multiprocessing_context": "The server starts its own workers",
    "in_order": "Batches always come in order",
}


def refuse_others(given: Mapping[str, object]) -> None:
    if unknown := [name for name in given if name not in _INSTEAD]:
        raise TypeError(f"ZmqDataset() got an unexpected keyword argument {unknown[0]!r}")
    if given:
        lines = (f"ZmqDataset takes no {key}, so leave it out. {_INSTEAD[key]}." for key in given)
        raise LoaderError("\n".join(lines))


def whole(name: str, value: object, low: int, high: int) -> int:
    if (number := whole_number(value, low, high)) is None:
        raise LoaderError(
            f"{name} must be a whole number within the limits of {low} and {high}, "
            f"not {printable(repr(value), 60)}."
        )
    return number


def chain_of(transform: Transform) -> tuple[Op, ...]:
    chain = as_ops(transform)
    check_limits(chain)
    return chain


def device_of(device: Device) -> torch.device:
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


def open_request(
    source: Source, fields: object, dtype: object, memory_format: object, prefetch: object
) -> Open:
    """Return what the dataset asks each of its servers for, as yet without ops or a batch size."""
    if memory_format not in (torch.contiguous_format, torch.channels_last):
        raise LoaderError("memory_format must be torch.contiguous_format or torch.channels_last.")
    wanted = torch.float32 if dtype is None else dtype
    if not (types := [name for name in PIXEL_TYPES if getattr(torch, name) is wanted]):
        raise LoaderError(f"dtype must be torch.{', torch.'.join(PIXEL_TYPES)}, not {dtype}.")
    keys = list(fields) if isinstance(fields, list | tuple) else []
    if fields is not None and not (keys and all(isinstance(key, str) for key in keys)):
        raise LoaderError('fields must be a list of batch keys, such as ("image", "label").')
    is_ray = isinstance(source, str) and source.startswith("ray:")
    return Open(
        ops=[],
        batch_size=1,
        dtype=types[0],
        channels_last=memory_format == torch.channels_last,
        shared=sys.platform == "linux",
        fields=keys or None,
        prefetch=None if prefetch is None else whole("prefetch", prefetch, 1, 1000),
        probe=is_ray or isinstance(source, list | tuple),
        name=f"{printable(os.path.basename(sys.argv[0]) if sys.argv else '')} (pid {os.getpid()})",
        keeps_type=dtype is None,
        narrow=True,
    )


def _array(name: str, values: object, kinds: str) -> np.ndarray:
    try:
        array = np.array(values.cpu().numpy() if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or array.size and array.dtype.kind not in kinds:
        whole = "" if "f" in kinds else "whole "
        raise LoaderError(f"{name} must be a flat list of {whole}numbers.")
    return array


def whole_numbers(name: str, values: Indices) -> np.ndarray:
    return _array(name, values, "iu").astype(np.int64, copy=False)


def sample_numbers(name: str, values: Indices, count: int) -> np.ndarray:
    numbers = whole_numbers(name, values)
    if len(outside := numbers[(numbers < 0) | (numbers >= count)]):
        raise LoaderError(
            f"{name} holds {outside[0]}, and the samples are numbered from 0 to {count - 1}, "
            "with the skipped ones left out."
        )
    return numbers


def cumulative_weights(weights: Weights, count: int) -> np.ndarray:
    values = _array("weights", weights, "iufb").astype(np.float64, copy=False)
    if len(values) != count:
        raise LoaderError(f"weights has {len(values)} entries, and {count} samples are in use.")
    if not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise LoaderError("weights must be finite, not negative, and not all zero.")
    return np.cumsum(values, out=values)
