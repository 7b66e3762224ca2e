"""Bring a batch's tensors to a device. Floats that were deferred travel as uint8.

A value whose class has a `to` method is moved by that method, since it may keep some tensors on
the host or note its device. Other mappings, lists, tuples and dataclasses are searched.
"""

import contextlib
import copy
import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loader_client.delivery.cuda import SideStream
from loader_client.dropin import drawing, tensors
from loader_client.dropin.parcels import HeldSlot

# The most copies that may still run, each of which keeps a slot from its worker.
_RUNNING_COPIES = 2
_Move = Callable[[torch.Tensor], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Levels:
    """Images as uint8, which become floats on the device."""

    levels: torch.Tensor  # It is contiguous. The channels are the last axis if `is_packed`.
    values: torch.Tensor  # The value of each level in each channel, as [3, 256].
    is_packed: bool

    def to(self, device: torch.device) -> torch.Tensor:
        return self.looked_up(lambda tensor: tensor.to(device))

    def looked_up(self, move: _Move) -> torch.Tensor:
        """Return the floats, in two passes on the device to which `move` brings a tensor."""
        levels, values = move(self.levels), move(self.values)
        starts = torch.arange(0, 768, 256, dtype=torch.int32, device=levels.device)
        indices = levels + (starts if self.is_packed else starts.view(3, 1, 1))
        floats = values.view(-1).index_select(0, indices.view(-1)).view(levels.shape)
        return floats.movedim(-1, -3) if self.is_packed else floats


def _moves_itself(value: object) -> bool:
    # The class is asked, since some dicts make up any attribute.
    return callable(getattr(type(value), "to", None))


def _map_leaves(
    batch: Any, function: Callable[[Any], Any], enters: Callable[[Any], bool] = lambda _: True
) -> Any:
    """Apply the function to each value within containers. Those that change are copied."""
    if _moves_itself(batch) or not enters(batch):
        return function(batch)
    old: dict[Any, Any]
    if isinstance(batch, Mapping):
        old = dict(batch.items())
    elif isinstance(batch, list | tuple):
        old = dict(enumerate(batch))
    elif dataclasses.is_dataclass(type(batch)):
        names = (field.name for field in dataclasses.fields(batch))
        old = {name: getattr(batch, name) for name in names if hasattr(batch, name)}
    else:
        return function(batch)
    new = {key: _map_leaves(value, function, enters) for key, value in old.items()}
    return batch if all(map(operator.is_, old.values(), new.values())) else _rebuilt(batch, new)


def _rebuilt(container: Any, contents: dict[Any, Any]) -> Any:
    kind: Any = type(container)
    if isinstance(container, tuple):
        return getattr(kind, "_make", kind)(contents.values())
    has_items = isinstance(container, MutableMapping | list)
    if isinstance(container, Mapping) and not has_items:
        return kind(contents)
    # A copy keeps further attributes, and `object.__setattr__` reaches into a frozen dataclass.
    rebuilt = copy.copy(container)
    store: Any = operator.setitem if has_items else object.__setattr__
    for key, value in contents.items():
        store(rebuilt, key, value)
    return rebuilt


def _can_hold_levels(container: Any) -> bool:
    """Return whether the container takes any value as it is, with no code of the user's."""
    kind: Any = type(container)
    if isinstance(container, Mapping | list):
        plain = dict.__setitem__, OrderedDict.__setitem__, list.__setitem__
        return getattr(kind, "__setitem__", None) in plain
    return kind is tuple or hasattr(kind, "_make") or dataclasses.is_dataclass(kind)


def _narrow(value: Any) -> Any:
    picture = tensors.picture_of(value)
    if not picture or value._real_class is not torch.Tensor or len(set(picture.tables)) > 1:
        return value
    table = picture.tables[0]
    if table.dtype.itemsize == 1:
        return value
    plain = [drawing.LEVELS if table.is_packed else drawing.PLANAR_LEVELS] * len(picture.windows)
    levels = tensors.Picture(picture.fetch, picture.shape, picture.windows, plain, []).draw()
    levels = levels.movedim(-3, -1) if table.is_packed else levels
    return Levels(levels, table.values, table.is_packed)


def narrowed(batch: Any) -> Any:
    """Replace each stand-in whose images share one table with its levels and that table."""
    return _map_leaves(batch, _narrow, _can_hold_levels)


def moved(batch: Any, device: torch.device) -> Any:
    """Return the batch on any device. The copies block."""

    def move(value: Any) -> Any:
        result = value.to(device) if _moves_itself(value) else None
        return value if result is None else result  # Some methods work in place.

    with torch.inference_mode(False):
        return _map_leaves(batch, move)


def _is_dense_on_host(value: object) -> bool:
    if not (isinstance(value, torch.Tensor) and value.is_cpu):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def _copy_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy. What is not pinned goes through torch's pinned memory, which torch guards."""
    # Pinning refuses an expanded tensor, and loses some subclasses. CUDA then stages the copy.
    with contextlib.suppress(RuntimeError):
        if type(pinned := tensor.pin_memory()) is type(tensor):
            tensor = pinned
    return tensor.to(device, non_blocking=True)


class _OnSideStream(TorchFunctionMode):
    """Sends the copies that an object's own `to` makes through the side stream.

    The rest of that method stays on the trainer's stream, where all that it allocates is safe.
    """

    def __init__(self, side: SideStream) -> None:
        super().__init__()
        self._side = side

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, device = kwargs or {}, self._side.device
        is_copy = func in (torch.Tensor.to, torch.Tensor.cuda) and _is_dense_on_host(args[0])
        if is_copy and any(value is device for value in (*args, *kwargs.values())):
            with self._side.copying(None) as upload:
                upload.tensors.append(_copy_to(device, args[0]))
            self._side.join(upload)
            args = *upload.tensors, *args[1:]
        return func(*args, **kwargs)


def uploaded(batch: Any, slot: HeldSlot | None, side: SideStream) -> Any:
    """Return the batch on a GPU, without waiting for its copies. They keep the slot."""
    has_others = False

    def start(value: Any) -> Any:
        nonlocal has_others
        if isinstance(value, Levels):
            upload.tensors.append(value.looked_up(lambda tensor: _copy_to(side.device, tensor)))
        elif _is_dense_on_host(value):
            upload.tensors.append(_copy_to(side.device, value))
        else:
            has_others = has_others or _moves_itself(value)
            return value
        return upload.tensors[-1]

    with side.copying(slot) as upload:
        if slot is not None:
            slot.pin()
        batch = _map_leaves(batch, start)
    side.join(upload)
    if has_others:
        with side.current(), side.keeping(slot), _OnSideStream(side):
            batch = moved(batch, side.device)
    side.end_batch(_RUNNING_COPIES)
    return batch
