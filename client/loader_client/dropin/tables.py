"""What arithmetic makes of each grey level.

An operation that treats each value alone is recorded by running it on a small image that has all
256 levels. The result is torch's own, bit for bit, and is found only once for the same arguments.
"""

import types
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

# Random arguments would otherwise let the memory of operations grow without end.
_MOST_REMEMBERED = 16
_PLAIN_TYPES = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format}


def key_of(value: Any) -> Any:
    """Return a value that is equal only for arguments that have the same effect."""
    kind = type(value)
    if kind in _PLAIN_TYPES or isinstance(value, np.number):
        return kind, repr(value)  # 0.0 equals -0.0.
    if kind is tuple or kind is list:
        is_flat = _PLAIN_TYPES.issuperset(map(type, value))
        return kind, *(value if is_flat else map(key_of, value))
    is_small_tensor = kind is torch.Tensor and value.numel() <= 3 and not value.requires_grad
    if is_small_tensor or kind is np.ndarray and value.size <= 3:
        return kind, value.dtype, value.shape, key_of(value.tolist())
    raise TypeError("it is neither a plain value nor one number for each channel")


class TableStep(NamedTuple):
    """What an operation gives."""

    table: "Table"
    kind: type  # The class of the result.
    is_in_place: bool  # The result has its input's memory.
    is_input: bool  # The result is the very object that the operation was given.


class Table:
    """The small image after some operations, with the real one's type, rank and memory order."""

    def __init__(self, ramp: torch.Tensor) -> None:
        self.ramp, self.dtype, self.is_packed = ramp, ramp.dtype, not ramp.is_contiguous()
        self._steps: dict[Hashable, TableStep | None] = {}

    def after(
        self, key: Hashable, operation: Callable[[Any], object], kind: type = torch.Tensor
    ) -> TableStep | None:
        """Return what the operation gives for a tensor of this class, or None if it cannot tell."""
        try:
            return self._steps[key]
        except KeyError:
            if len(self._steps) > _MOST_REMEMBERED:
                self._steps.clear()
            step = self._steps[key] = self._try(operation, self.ramp.clone().as_subclass(kind))
            return step

    def _try(self, operation: Callable[[Any], object], ramp: torch.Tensor) -> TableStep | None:
        try:
            result = operation(ramp)
        except Exception:  # The operation then runs on real pixels, and raises its own error.
            return None
        if not isinstance(result, torch.Tensor) or result.shape != ramp.shape:
            return None
        if not result.is_cpu or result.is_complex() or result.layout != torch.strided:
            return None
        is_in_place, table = result.data_ptr() == ramp.data_ptr(), result.as_subclass(torch.Tensor)
        return TableStep(Table(table), type(result), is_in_place, result is ramp)

    @cached_property
    def stacked(self) -> "Table":
        return Table(self.ramp.contiguous()[None])

    @cached_property
    def values(self) -> torch.Tensor:
        """The value of each level in each channel, as [3, 256]."""
        return self.ramp.reshape(3, 256).contiguous()

    @cached_property
    def words(self) -> np.ndarray:
        return words_of(self.values)

    @cached_property
    def terms(self) -> tuple[float, ...] | None:
        """Three factors and three offsets that give float32 values to a few bits, if any do."""
        if self.dtype != torch.float32:
            return None
        values = self.values.numpy().astype(np.float64)
        if not np.isfinite(values).all():
            return None
        factors, offsets = (values[:, 255:] - values[:, :1]) / 255, values[:, :1]
        error = np.abs(np.arange(256) * factors + offsets - values).max()
        is_line = error <= 1e-6 * np.abs(values).max()
        return (*factors.ravel(), *offsets.ravel()) if is_line else None

    @cached_property
    def keeps_levels(self) -> bool:
        return self.dtype == torch.uint8 and bool((self.words == np.arange(256)).all())


def words_of(tensor: torch.Tensor) -> np.ndarray:
    """View a tensor as unsigned integers.

    `Tensor.numpy` refuses some types, and would forbid the user to resize the tensor later.
    """
    size = tensor.element_size()
    interface = {"version": 3, "data": (tensor.data_ptr(), False), "typestr": f"<u{size}"}
    interface |= {"shape": tuple(tensor.shape), "strides": tuple(size * n for n in tensor.stride())}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


RAMP = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
LEVELS = Table(torch.from_numpy(RAMP).permute(2, 0, 1))
PLANAR_LEVELS = Table(LEVELS.ramp.contiguous())
