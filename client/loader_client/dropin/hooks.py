"""Put our functions in place of the libraries' while a batch is fetched.

A Python function gets other code, which reaches every name that it has. A function in C is
replaced in each module that has imported it. In any other thread, both just call the original.
"""

import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from loader_client.dropin import conversions, crops, images, readers, tensors
from loader_client.dropin.fetch import THREAD

# Each handler takes the fetch, the real function and that function's arguments.
Handlers = dict[tuple[str, str], Callable[..., Any]]
_FOR_ANY_BATCH: Handlers = {
    ("PIL.Image", "open"): images.open,
    ("PIL.Image", "Image.save"): readers.encode,
    ("cv2", "imread"): readers.read_with_opencv,
    ("cv2", "imdecode"): readers.read_with_opencv,
    ("cv2", "imencode"): readers.encode,
    ("torch.utils.data._utils.collate", "collate_tensor_fn"): tensors.collate,
    ("torchvision.io.image", "decode_image"): readers.read_with_torchvision,
    ("torchvision.io.image", "read_image"): readers.read_with_torchvision,
}
_FOR_IMAGES: Handlers = {
    ("torch.nn.parameter", "Parameter.__new__"): tensors.with_real_tensors,
    ("torch.utils.dlpack", "to_dlpack"): tensors.with_real_tensors,
    ("torchvision.transforms.functional", "to_tensor"): conversions.to_tensor,
    ("torchvision.transforms.functional", "pil_to_tensor"): conversions.to_tensor,
    ("torchvision.transforms.functional", "normalize"): conversions.pointwise,
    ("torchvision.transforms.transforms", "RandomResizedCrop.forward"): crops.resized_crop,
    ("torchvision.transforms.v2._transform", "Transform.forward"): conversions.forward,
    ("torchvision.transforms.v2.functional._misc", "normalize_image"): conversions.pointwise,
    ("torchvision.transforms.v2.functional._misc", "to_dtype_image"): conversions.pointwise,
}
# torch's tensors inherit these from C, so they are shadowed for a while.
_DATA: Any = torch.Tensor.data
_TENSOR_MEMBERS = {
    "as_subclass": tensors.taking_real_tensors(torch.Tensor.as_subclass),
    "_make_subclass": staticmethod(tensors.taking_real_tensors(torch.Tensor._make_subclass)),
    "data": property(_DATA.__get__, tensors.taking_real_tensors(_DATA.__set__)),
}


def _gated(handler: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() or (fetch := THREAD.fetch) is None:
            return real(*args, **kwargs)
        return handler(fetch, real, *args, **kwargs)

    return call


def _code_that_calls(ours: Callable[..., Any], theirs: Any) -> types.CodeType:
    """The code runs with the globals of the library's function, so ours gets a name there."""
    name = f"_loader_client_{theirs.__qualname__.replace('.', '_')}"
    theirs.__globals__[name] = ours
    # This calls one global, whose name is then replaced.
    code = (lambda *args, **kwargs: _gated(*args, **kwargs)).__code__
    return code.replace(co_names=(name,), co_name=theirs.__name__)


def _copy_of(function: Any) -> Callable[..., Any]:
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _globals_of(module: object) -> dict[str, Any]:
    """A lazy module would load if it were asked."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


class Place(NamedTuple):
    """A name that holds one of the libraries' C functions."""

    space: dict[str, Any]
    name: str
    real: object
    ours: object


def _replace(places: Iterable[Place], is_on: bool) -> None:
    for space, name, real, ours in places:
        if space.get(name) is (real if is_on else ours):
            space[name] = ours if is_on else real


class _Hooks:
    """A set of hooks, which stays in place for as long as any thread has acquired it."""

    def __init__(self, handlers: Handlers, members: dict[str, Any]) -> None:
        os.register_at_fork(after_in_child=self._after_fork)
        self._members = members
        self._lock, self._users = threading.RLock(), 0
        self._waiting = dict(handlers)
        # Each Python function, with its own code and ours.
        self._codes: list[tuple[Any, types.CodeType, types.CodeType]] = []
        # Each C function and ours by the former's id, and the places that hold one of them.
        self._builtins: dict[int, tuple[object, object]] = {}
        self._places: dict[tuple[int, str], Place] = {}
        self._searched: set[str] = set()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def search(self, again: bool = False) -> None:
        """Find the functions of libraries, and their names in modules, that are new since last."""
        with self._lock:
            if again:
                self._searched.discard("__main__")
            if len(self._searched) == len(sys.modules):
                return
            self._adopt_functions()
            modules = sys.modules.copy()
            for name in modules.keys() - self._searched:
                for place in self._places_in(_globals_of(modules[name])):
                    self._places[id(place.space), place.name] = place
            self._searched = set(modules)

    def _adopt_functions(self) -> None:
        for (module, path), handler in list(self._waiting.items()):
            owner, _, name = path.rpartition(".")
            space = _globals_of(sys.modules.get(module))
            function: Any = (vars(space[owner]) if owner in space else space).get(name)
            function = getattr(function, "__func__", function)
            # A function that someone else has put there may do more than the library's own.
            if isinstance(function, types.BuiltinFunctionType):
                self._builtins[id(function)] = function, _gated(handler, function)
            elif getattr(function, "__globals__", None) is space and not function.__closure__:
                ours = _code_that_calls(_gated(handler, _copy_of(function)), function)
                self._codes.append((function, function.__code__, ours))
            else:
                continue
            del self._waiting[module, path]

    def _places_in(self, space: dict[str, Any]) -> list[Place]:
        if self._builtins.keys().isdisjoint(map(id, space.values())):
            return []
        pairs = [(name, self._builtins.get(id(value))) for name, value in list(space.items())]
        return [Place(space, name, *pair) for name, pair in pairs if pair]

    def places_of(self, dataset: object) -> list[Place]:
        """Search a dataset and those that it wraps: their attributes, and their code's globals.

        In a spawned worker, the globals of the training script belong to no module.
        """
        self.search()
        spaces, waiting = {}, [dataset]
        while waiting:
            own = getattr(each := waiting.pop(), "__dict__", None)
            if type(own) is dict and id(own) not in spaces:
                spaces[id(own)], parts = own, own.get("datasets")
                waiting += own.get("dataset"), *(parts if isinstance(parts, list | tuple) else ())
                for member in (*own.values(), *vars(type(each)).values()):
                    if type(member) is types.FunctionType:
                        spaces[id(member.__globals__)] = member.__globals__
        return [place for space in spaces.values() for place in self._places_in(space)]

    def _install(self, is_on: bool) -> None:
        for function, own, ours in self._codes:
            if function.__code__ is (own if is_on else ours):
                function.__code__ = ours if is_on else own
        _replace(self._places.values(), is_on)
        for name, method in self._members.items():
            if is_on and name not in vars(torch.Tensor):
                setattr(torch.Tensor, name, method)
            elif not is_on and vars(torch.Tensor).get(name) is method:
                delattr(torch.Tensor, name)

    def acquire(self, further: Iterable[Place] = ()) -> None:
        with self._lock:
            self._users += 1
            self.search()
            self._install(True)
            _replace(further, True)

    def release(self, further: Iterable[Place] = ()) -> None:
        with self._lock:
            _replace(further, False)
            self._users = max(self._users - 1, 0)  # Ctrl-C may have cut `acquire` short.
            if not self._users:
                self._install(False)


READERS = _Hooks(_FOR_ANY_BATCH, {})
# These wait for a batch's first image, so that a dataset without any does not pay for them.
TENSORS = _Hooks(_FOR_IMAGES, _TENSOR_MEMBERS)
