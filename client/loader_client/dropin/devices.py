"""Bring a batch's tensors to a device. Floats that were deferred travel as uint8."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from loader_client.dropin import tables, tensors


@dataclasses.dataclass
class Levels:
    """Images as uint8, with the value of each level in each channel as [3, 256]."""

    levels: torch.Tensor
    values: torch.Tensor


def map_leaves(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Apply the function to each value within mappings, lists and tuples, and keep their types."""
    if isinstance(batch, Mapping):
        mapped = {key: map_leaves(value, function) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return type(batch)(mapped)  # type: ignore[call-arg]
        batch = copy.copy(batch)
        for key, value in mapped.items():
            batch[key] = value
        return batch
    if isinstance(batch, list | tuple) and not isinstance(batch, torch.Size):
        items = [map_leaves(item, function) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return function(batch)


def narrowed(batch: Any) -> Any:
    """Replace each stand-in whose images share one table with its levels and that table."""

    def narrow(value: Any) -> Any:
        picture = tensors.picture_of(value)
        if not picture or value._real_class is not torch.Tensor or len(set(picture.tables)) > 1:
            return value
        table = picture.tables[0]
        if table.dtype.itemsize == 1 or table.is_packed:
            return value
        plain = [tables.PLANAR_LEVELS] * len(picture.windows)
        levels = tensors.Picture(picture.fetch, picture.shape, picture.windows, plain, [])
        return Levels(levels.draw(), table.values)

    return map_leaves(batch, narrow)


def moved(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, Levels):
            levels, values = value.levels.to(device), value.values.to(device)
            starts = torch.arange(0, 768, 256, dtype=torch.int32, device=device).view(3, 1, 1)
            return values.view(-1).index_select(0, (levels + starts).view(-1)).view(levels.shape)
        return value.to(device) if hasattr(value, "to") else value

    return map_leaves(batch, move)
