"""Stand-ins for tensors of images. They record arithmetic, and are drawn when they are touched.

A stand-in has no storage. `__torch_function__` turns it into a real tensor, in place, before any
call that is not recorded. The few calls that skip that hook end in `__torch_dispatch__`.
"""

import contextlib
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from loader_client.dropin import drawing
from loader_client.dropin.drawing import Table, Window
from loader_client.dropin.fetch import CPU, Fetch, Sighting, disguised, new_tensor, set_class

_ARITHMETIC = "add", "sub", "mul", "div", "true_divide", "truediv", "neg", "clamp", "clip"
_CONVERSIONS = "to", "type", "float", "double", "half", "bfloat16", "cpu", "contiguous", "clone"
_SPELLINGS = "{}", "{}_", "__{}__", "__r{}__", "__i{}__"
_POINTWISE = {
    getattr(owner, name, None)
    for name in (*(form.format(op) for op in _ARITHMETIC for form in _SPELLINGS), *_CONVERSIONS)
    for owner in (torch, torch.Tensor)
}
_PROPERTIES = "shape", "dtype", "ndim", "device", "layout", "is_cuda", "is_nested", "requires_grad"
_QUESTIONS = "size", "dim", "ndimension", "numel", "stride", "is_floating_point", "is_contiguous"
_METADATA = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES} | {
    *(getattr(torch.Tensor, name) for name in (*_QUESTIONS, "__len__")),
    *(torch.is_floating_point, torch.numel),
}


@functools.lru_cache
def _strides(shape: tuple[int, ...], is_packed: bool) -> tuple[int, ...]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return (*strides[:-3], 1, 3 * shape[-1], 3) if is_packed else tuple(strides)


@dataclasses.dataclass(eq=False)
class Picture:
    """The contents of a stand-in and its aliases: a window and a table for each image in it."""

    fetch: Fetch
    shape: tuple[int, ...]
    windows: list[Window]
    tables: list[Table]
    sightings: list[Sighting]
    real: torch.Tensor | None = None
    # `torch.compile` would compile again for every stand-in, so after the first it gets none.
    meets_compiler = False

    def __post_init__(self) -> None:
        self._aliases: list[weakref.ref[Any]] = []
        self.fetch.stand_ins.append(weakref.ref(self))

    def stand_in(self, kind: type = torch.Tensor) -> Any:
        table = self.tables[0]
        strides = _strides(self.shape, table.is_packed)
        tensor = torch.Tensor._make_wrapper_subclass(
            _class_for(kind), self.shape, strides, dtype=table.dtype, device=CPU
        )
        tensor._picture = self
        self._aliases.append(weakref.ref(tensor))
        return tensor

    def draw(self) -> torch.Tensor:
        if self.real is None:
            allocate = self.fetch.allocate if len(self.shape) > 3 else new_tensor
            real = allocate(self.shape, self.tables[0].dtype)
            real.as_strided_(self.shape, _strides(self.shape, self.tables[0].is_packed))
            drawing.draw_into(real.view(-1, *self.shape[-3:]), self.windows, self.tables)
            self.real, self.windows = real, []
        return self.real

    def note_early(self, function: object) -> None:
        call = f"torch's {getattr(function, '__name__', function)}"
        for sighting in self.sightings:
            sighting.note_early(call)

    def _realize(self) -> None:
        for reference in self._aliases:
            tensor: Any = reference()
            if hasattr(tensor, "_picture"):
                torch._C._swap_tensor_impl(tensor, self.draw().detach())
                del tensor._picture
                set_class(tensor, tensor._real_class)


class DeferredTensor:
    """What a stand-in adds to the class of tensor that it stands in for."""

    _real_class: Any
    _picture: Picture

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch._guards.CompileContext.try_get() is not None:
            Picture.meets_compiler = True
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _POINTWISE and (result := record_call(func, args, kwargs)) is not None:
            return result
        is_stack = func is torch.stack and args and kwargs.keys() <= {"dim"}
        is_first_axis = is_stack and not any([*args[1:], *kwargs.values()])
        if is_first_axis and (result := _stacked(args[0])) is not None:
            return result
        given, has_changed = [*args, *kwargs.values()], False
        while given:
            if isinstance(value := given.pop(), list | tuple):
                given += value
            elif isinstance(value, DeferredTensor):
                value.make_real(func)
                has_changed = True
        with contextlib.nullcontext() if has_changed else torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def real_of(tensor: DeferredTensor) -> torch.Tensor:
            tensor._picture.note_early(func)
            return tensor._picture.draw()

        args, kwargs = _pytree.tree_map_only(DeferredTensor, real_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def make_real(self, function: object) -> None:
        self._picture.note_early(function)
        self._picture._realize()

    def as_subclass(self, cls: Any) -> Any:
        cls = getattr(cls, "_real_class", cls)
        image_class: Any = getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
        if (picture := picture_of(self)) and (cls is torch.Tensor or cls is image_class):
            return picture.stand_in(cls)
        self.make_real("as_subclass")
        return self.as_subclass(cls)

    def requires_grad_(self: Any, mode: bool = True) -> Any:
        return torch.Tensor.requires_grad_(self, mode) if mode else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.make_real("__reduce_ex__")
        return self.__reduce_ex__(protocol)


_class_for = functools.cache(functools.partial(disguised, DeferredTensor))
_PLAIN = _class_for(torch.Tensor)


def picture_of(value: object) -> Picture | None:
    """Return the picture of a stand-in that is yet to be drawn."""
    picture = value._picture if isinstance(value, DeferredTensor) else None
    return picture if picture is not None and picture.real is None else None


def record(tensor: Any, operation: Callable[[Any], object], *settings: object) -> Any:
    """Record an operation that treats each value alone, or return None if that cannot be done.

    `settings` are all that the operation depends on: a function or class, then plain values.
    """
    if not (picture := picture_of(tensor)):
        return None
    kind = tensor._real_class
    try:
        key = kind, torch.get_default_dtype(), settings[0], *map(drawing.key_of, settings[1:])
    except TypeError:
        return None
    following = []
    for table in picture.tables:
        if (step := table.after(key, operation, kind)) is None:
            return None
        following.append(step.table)
    assert step is not None
    if step.is_in_place:
        picture.tables = following
    else:
        picture = Picture(
            picture.fetch, picture.shape, picture.windows, following, picture.sightings
        )
    return tensor if step.is_input else picture.stand_in(step.kind)


def record_call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a call on a plain stand-in. A global setting decides what a subclass's gives."""
    if not args or type(args[0]) is not _PLAIN:
        return None
    settings = function, *args[1:], *kwargs, *kwargs.values()
    return record(args[0], lambda ramp: function(ramp, *args[1:], **kwargs), *settings)


def _stacks_plainly(tensors: Sequence[Any]) -> bool:
    """Return whether `torch.stack` would give a plain, contiguous tensor of the first's type."""
    kind, *others = {getattr(kind, "_real_class", kind) for kind in set(map(type, tensors))}
    if others or not (kind is torch.Tensor or kind.__module__.startswith("torchvision.tv_tensors")):
        return False
    probe = None if kind is torch.Tensor else new_tensor((1,), torch.uint8).as_subclass(kind)
    if probe is not None and type(torch.stack([probe])) is not torch.Tensor:
        return False
    with torch._C.DisableTorchFunctionSubclass():  # Stand-ins answer these without their hook.
        first = tensors[0]
        if first.layout != torch.strided or first.is_nested or first.is_quantized:
            return False
        is_alike = all(t.dtype == first.dtype and t.is_cpu and not t.requires_grad for t in tensors)
        # From rank 4, torch may keep channels-last.
        return is_alike and (first.ndim < 4 or all(tensor.is_contiguous() for tensor in tensors))


def _stacked(tensors: Sequence[Any]) -> torch.Tensor | None:
    """Stack tensors of one shape and type, of which some are stand-ins, or return None."""
    pictures = list(map(picture_of, tensors))
    if not ((pending := list(filter(None, pictures))) and _stacks_plainly(tensors)):
        return None
    shape, fetch = pending[0].shape, pending[0].fetch
    if any((picture or t).shape != shape for t, picture in zip(tensors, pictures, strict=True)):
        return None
    if len(pending) < len(tensors):
        out = fetch.allocate((len(tensors), *shape), pending[0].tables[0].dtype)
        for place, tensor, picture in zip(out, tensors, pictures, strict=True):
            if picture:
                drawing.draw_into(place.view(-1, *shape[-3:]), picture.windows, picture.tables)
            else:
                place.copy_(tensor)
        return out
    windows = [window for picture in pending for window in picture.windows]
    following = [table.stacked for picture in pending for table in picture.tables]
    sightings = [sighting for picture in pending for sighting in picture.sightings]
    return Picture(fetch, (len(tensors), *shape), windows, following, sightings).stand_in()


def collate(fetch: Fetch, real: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
    """Run in place of torch's function that collates tensors into fresh shared memory."""
    if not fetch.images and torch.utils.data.get_worker_info() is None:
        return real(batch, **kwargs)
    if any(isinstance(tensor, DeferredTensor) for tensor in batch):
        if (result := _stacked(batch)) is not None:
            return result
        for tensor in batch:
            if isinstance(tensor, DeferredTensor):
                tensor.make_real("stack")
    if _stacks_plainly(batch):
        return torch.stack(batch, out=fetch.allocate((len(batch), *batch[0].shape), batch[0].dtype))
    return real(batch, **kwargs)


def taking_real_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of torch's functions that takes a tensor, or gives it a class, without asking it."""

    def real_of(value: Any) -> Any:
        if isinstance(value, DeferredTensor):
            value.make_real(function)
        return getattr(value, "_real_class", value) if isinstance(value, type) else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(real_of, args), **{key: real_of(kwargs[key]) for key in kwargs})

    return call


def with_real_tensors(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return taking_real_tensors(real)(*args, **kwargs)
