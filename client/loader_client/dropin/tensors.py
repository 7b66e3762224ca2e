"""Stand-ins for tensors of images. They record arithmetic, and are drawn when they are touched.

A stand-in has no storage. `__torch_function__` turns it into a real tensor, in place, before any
call that is not recorded. The few calls that skip that hook end in `__torch_dispatch__`.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch.utils import _pytree

from loader_client.dropin import drawing, tables
from loader_client.dropin.disguise import disguised, set_class
from loader_client.dropin.fetch import THREAD, Fetch, Sighting
from loader_client.dropin.images import DeferredImage
from loader_client.dropin.tables import Table
from loader_client.dropin.windows import Pixels, Window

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
_CPU = torch.device("cpu")
_Base = torch.Tensor if TYPE_CHECKING else object


class Picture:
    """The contents of a stand-in and its aliases: a window and a table for each image in it."""

    def __init__(
        self,
        fetch: Fetch,
        shape: tuple[int, ...],
        windows: list[Window],
        tables: list[Table],
        sightings: list[Sighting],
    ) -> None:
        self.fetch, self.shape = fetch, shape
        self.windows, self.tables, self.sightings = windows, tables, sightings
        self.real: torch.Tensor | None = None
        self._aliases: list[weakref.ref[Any]] = []
        fetch.track(self)

    def _strides(self) -> list[int]:
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        if self.tables[0].is_packed:
            strides[-3:] = 1, 3 * self.shape[-1], 3
        return strides

    def stand_in(self, kind: Any) -> Any:
        table = self.tables[0]
        strides = self._strides() if table.is_packed else None
        tensor = torch.Tensor._make_wrapper_subclass(
            kind, self.shape, strides, dtype=table.dtype, device=_CPU
        )
        tensor._picture = self
        self._aliases.append(weakref.ref(tensor))
        return tensor

    def draw(self) -> torch.Tensor:
        if self.real is None:
            is_batch = len(self.shape) > 3 and THREAD.fetch is self.fetch
            allocate = self.fetch.allocate if is_batch else new_tensor
            real = allocate(self.shape, self.tables[0].dtype)
            real.as_strided_(self.shape, self._strides())
            drawing.draw_into(real.view(-1, *self.shape[-3:]), self.windows, self.tables)
            self.real, self.windows = real, []
        return self.real

    def note_early(self, function: object) -> None:
        call = f"Tensor.{getattr(function, '__name__', function)}"
        for sighting in self.sightings:
            sighting.note_early(call)

    def _settle(self) -> None:
        for reference in self._aliases:
            if isinstance(tensor := reference(), DeferredTensor):
                tensor._become(self.draw())


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_CPU)


class DeferredTensor(_Base):
    """`_picture` is None in a real tensor that a caller has given this class."""

    _real_class: Any
    _picture: Picture | None = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _POINTWISE and (result := recorded(func, args, kwargs)) is not None:
            return result
        is_stack = func is torch.stack and args and kwargs.keys() <= {"dim"}
        if is_stack and not any([*args[1:], *kwargs.values()]):
            result = stacked(args[0])
            if result is not None:
                return result
        # Lists and tuples of any class may hold tensors.
        given = [*args, *kwargs.values()]
        while given:
            if isinstance(value := given.pop(), list | tuple):
                given += value
            elif isinstance(value, DeferredTensor):
                value.make_real(func)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def real_of(tensor: DeferredTensor) -> torch.Tensor:
            if tensor._picture is None:
                return tensor._own_values()
            tensor._picture.note_early(func)
            return tensor._picture.draw()

        args, kwargs = _pytree.tree_map_only(DeferredTensor, real_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def make_real(self, function: object) -> None:
        if self._picture is None:
            self._become(self._own_values())
        else:
            self._picture.note_early(function)
            self._picture._settle()

    def _own_values(self) -> torch.Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
            return torch.Tensor.detach(self)

    def _become(self, real: torch.Tensor) -> None:
        torch._C._swap_tensor_impl(self, real.detach())
        vars(self).pop("_picture", None)
        set_class(self, self._real_class)

    def as_subclass(self, cls: Any) -> Any:
        cls = getattr(cls, "_real_class", cls)
        if (picture := picture_of(self)) and (cls is torch.Tensor or cls is _image_class()):
            return picture.stand_in(_class_for(cls))
        self.make_real("as_subclass")
        return self.as_subclass(cls)

    def requires_grad_(self, mode: bool = True) -> Any:
        return torch.Tensor.requires_grad_(self, mode) if mode else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.make_real("__reduce_ex__")
        return self.__reduce_ex__(protocol)


def _image_class() -> Any:
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


@functools.cache
def _class_for(real: type) -> Any:
    return disguised(DeferredTensor, real)


_PLAIN = _class_for(torch.Tensor)


def picture_of(value: object) -> Picture | None:
    """Return the picture of a stand-in that is yet to be drawn."""
    picture = value._picture if isinstance(value, DeferredTensor) else None
    return picture if picture is not None and picture.real is None else None


def recorded(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Record a function that treats each value of its first argument alone, or return None."""
    if not (args and type(args[0]) is _PLAIN and (picture := picture_of(args[0]))):
        return None
    try:
        key = function, *kwargs, *map(tables.key_of, (*args[1:], *kwargs.values()))
    except tables.Unrecordable:
        return None
    following, shape = {}, picture.tables[0].ramp.shape
    for table in set(picture.tables):
        step = table.after(key, lambda ramp: function(ramp, *args[1:], **kwargs))
        if step is None or step[0].ramp.shape != shape:
            return None
        following[table], is_in_place = step
    new_tables = [following[table] for table in picture.tables]
    if is_in_place:
        picture.tables = new_tables
        return args[0]
    result = Picture(picture.fetch, picture.shape, picture.windows, new_tables, picture.sightings)
    return result.stand_in(_PLAIN)


def gives_plain_stack(kinds: set[Any]) -> bool:
    """Whether `torch.stack` makes a plain tensor of tensors of these classes."""
    if kinds == {torch.Tensor}:
        return True
    reals = [getattr(kind, "_real_class", kind) for kind in kinds]
    if len(reals) > 1 or not reals[0].__module__.startswith("torchvision.tv_tensors"):
        return False
    return type(torch.stack([new_tensor((1,), torch.uint8).as_subclass(reals[0])])) is torch.Tensor


def stacked(tensors: Sequence[Any]) -> torch.Tensor | None:
    """Stack tensors of one shape and type, of which some are stand-ins, or return None."""
    if not gives_plain_stack(set(map(type, tensors))):
        return None
    pictures = [picture_of(tensor) for tensor in tensors]
    pending = [picture for picture in pictures if picture]
    others = [tensor for tensor, picture in zip(tensors, pictures, strict=True) if not picture]
    kinds = {(picture.shape, picture.tables[0].dtype) for picture in pending}
    kinds |= {(tuple(tensor.shape), tensor.dtype) for tensor in others}
    if len(kinds) > 1 or not pending or any(t.requires_grad or not t.is_cpu for t in others):
        return None
    (shape, dtype), fetch = kinds.pop(), pending[0].fetch
    if others:
        out = (fetch.allocate if THREAD.fetch is fetch else new_tensor)(
            (len(tensors), *shape), dtype
        )
        for place, tensor, picture in zip(out, tensors, pictures, strict=True):
            if picture:
                drawing.draw_into(place.view(-1, *shape[-3:]), picture.windows, picture.tables)
            else:
                place.copy_(tensor)
        return out
    windows = [window for picture in pending for window in picture.windows]
    steps = [table.after("stack", _stack_one) for picture in pending for table in picture.tables]
    sightings = [sighting for picture in pending for sighting in picture.sightings]
    new_tables = [step[0] for step in steps if step]
    return Picture(fetch, (len(tensors), *shape), windows, new_tables, sightings).stand_in(_PLAIN)


def _stack_one(ramp: torch.Tensor) -> torch.Tensor:
    return ramp.contiguous()[None]


def pointwise(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This runs in place of torchvision's functions that normalise or convert a tensor."""
    result = recorded(real, args, kwargs)
    return real(*args, **kwargs) if result is None else result


def to_tensor(fetch: Fetch, real: Callable[..., Any], pic: Any) -> Any:
    """This runs in place of torchvision's `to_tensor` and `pil_to_tensor`."""
    sightings = []
    if isinstance(pic, DeferredImage) and (window := pic.pending()):
        sightings = [pic._sighting]
        if window.pixels.is_private and window.size != window.pixels[1:3]:
            # A whole batch of freshly decoded photos could fill the memory.
            small = Pixels.copy_of(window.view()) if window.is_exact else drawing.drawn(window)
            window = Window.whole(small, "" if window.is_exact else "bilinear")
    elif fetch.images and _is_rgb(pic) and fetch.can_draw():
        window = Window.whole(Pixels.copy_of(np.asarray(pic)))
    else:
        return real(pic)
    is_array = type(pic) is np.ndarray
    step = tables.LEVELS.after(
        (real, is_array, torch.get_default_dtype()),
        lambda _: real(tables.RAMP if is_array else Image.fromarray(tables.RAMP)),
    )
    if step is None:
        return real(pic)
    shape = 3, window.part[3], window.part[2]
    return Picture(fetch, shape, [window], [step[0]], sightings).stand_in(_PLAIN)


def _is_rgb(pic: Any) -> bool:
    if type(pic) is np.ndarray:
        # torch refuses an array with a negative stride.
        is_levels = pic.dtype == np.uint8 and pic.shape[2:] == (3,)
        return is_levels and pic.size > 0 and min(pic.strides) > 0
    return isinstance(pic, Image.Image) and pic.mode == "RGB" and 0 not in pic.size


def collate(fetch: Fetch, real: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
    """This runs in place of torch's function that collates tensors into fresh shared memory."""
    if any(isinstance(tensor, DeferredTensor) for tensor in batch):
        if (result := stacked(batch)) is not None:
            return result
        for tensor in batch:
            if isinstance(tensor, DeferredTensor):
                tensor.make_real("stack")
    first = batch[0]
    if gives_plain_stack(set(map(type, batch))) and first.is_cpu and not first.is_nested:
        is_alike = all(t.dtype == first.dtype and not t.requires_grad for t in batch)
        if is_alike and first.layout == torch.strided and not first.is_quantized:
            return torch.stack(batch, out=fetch.allocate((len(batch), *first.shape), first.dtype))
    return real(batch, **kwargs)


def to_dlpack(
    fetch: Fetch, real: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any
) -> Any:
    """torch's function reads a tensor's memory without asking its class."""
    if isinstance(tensor, DeferredTensor):
        tensor.make_real(real)
    return real(tensor, *args, **kwargs)
