"""Checks of `ZmqDataset`'s arguments, and what they become."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from loader_client.ops import Op
from loader_client.ops.contract import check_limits, to_plain
from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import ALL_SPLITS, PIXEL_TYPES, SPLITS, PixelType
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
        lines = (
            f"ZmqDataset takes no {name}, so leave it out. {_INSTEAD[name]}." for name in given
        )
        raise LoaderError("\n".join(lines))


def whole(name: str, value: object, low: int, high: int) -> int:
    if (number := whole_number(value, low, high)) is None:
        raise LoaderError(
            f"{name} must be a whole number within the limits of {low} and {high}, "
            f"not {printable(repr(value), 60)}."
        )
    return number


def batch_size_of(value: object) -> int:
    return whole("batch_size", value, 1, limits.BATCH_SAMPLES)


def seed_of(value: object) -> int:
    return whole("seed", value, -(2**63), 2**64 - 1) % 2**64


def ranks_of(rank: object, world_size: object) -> tuple[int | None, int | None]:
    return (
        None if rank is None else whole("rank", rank, 0, 2**20),
        None if world_size is None else whole("world_size", world_size, 1, 2**20),
    )


def check_timeout(timeout: object) -> None:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise LoaderError(f"timeout must be a number of seconds above 0, not {timeout!r}.")


def check_split(split: object) -> None:
    if split not in (None, *SPLITS, ALL_SPLITS):
        raise LoaderError(f"split must be {', '.join(SPLITS)} or {ALL_SPLITS}, not {split!r}.")


def flags_of(server_args: Iterable[object] | None) -> list[str]:
    if isinstance(server_args, str):
        raise LoaderError('server_args is a list of strings, such as ["--workers", "4"].')
    return [str(flag) for flag in server_args or ()]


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
    source: Source,
    chain: tuple[Op, ...],
    *,
    batch_size: object,
    fields: object,
    device: torch.device,
    dtype: object,
    memory_format: object,
    prefetch: object,
    is_bucketed: bool,
) -> Open:
    """What the dataset asks each of its servers for."""
    if memory_format not in (torch.contiguous_format, torch.channels_last):
        raise LoaderError("memory_format must be torch.contiguous_format or torch.channels_last.")
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    return Open(
        ops=to_plain(chain),
        batch_size=batch_size_of(batch_size),
        dtype=_pixel_type(torch.float32 if dtype is None else dtype),
        channels_last=memory_format == torch.channels_last,
        shared=sys.platform == "linux",
        fields=_field_names(fields),
        prefetch=None if prefetch is None else whole("prefetch", prefetch, 1, 1000),
        probe=isinstance(source, list | tuple)
        or isinstance(source, str)
        and source.startswith("ray:"),
        name=f"{printable(program)} (pid {os.getpid()})",
        levels=device.type == "cuda",
        keeps_type=dtype is None,
        bucketed=is_bucketed,
        narrow=True,
    )


def _pixel_type(dtype: object) -> PixelType:
    for name in PIXEL_TYPES:
        if dtype is getattr(torch, name):
            return name
    raise LoaderError(f"dtype must be torch.{', torch.'.join(PIXEL_TYPES)}, not {dtype}.")


def _field_names(fields: object) -> list[str] | None:
    if fields is None:
        return None
    if (
        not isinstance(fields, list | tuple)
        or not fields
        or not all(isinstance(name, str) for name in fields)
    ):
        raise LoaderError('fields must be a list of batch keys, such as ("image", "label").')
    return list(fields)


def _array(name: str, values: object, kinds: str) -> np.ndarray:
    try:
        array = np.array(values.cpu().numpy() if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or array.size and array.dtype.kind not in kinds:
        raise LoaderError(
            f"{name} must be a flat list of {'' if 'f' in kinds else 'whole '}numbers."
        )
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
