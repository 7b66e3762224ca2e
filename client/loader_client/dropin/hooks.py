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
from typing import Any

import torch

from loader_client.dropin import images, readers, tensors, transforms
from loader_client.dropin.fetch import THREAD

# Each handler takes the fetch, the real function and that function's arguments.
Handlers = dict[tuple[str, str], Callable[..., Any]]
# A namespace, a name in it that holds one of the libraries' C functions, that function, and ours.
_Place = tuple[dict[str, Any], str, object, object]
_FOR_ANY_BATCH: Handlers = {
    ("PIL.Image", "open"): images.open,
    ("PIL.Image", "Image.save"): readers.encode,
    ("cv2", "imread"): readers.read,
    ("cv2", "imdecode"): readers.read,
    ("cv2", "imencode"): readers.encode,
    ("torch.utils.data._utils.collate", "collate_tensor_fn"): tensors.collate,
    ("torchvision.io.image", "decode_image"): readers.read,
    ("torchvision.io.image", "read_image"): readers.read,
}
_V1 = "torchvision.transforms.transforms"
_FOR_IMAGES: Handlers = {
    ("torch.nn.parameter", "Parameter.__new__"): tensors.with_real_tensors,
    ("torch.utils.dlpack", "to_dlpack"): tensors.with_real_tensors,
    ("torchvision.transforms.functional", "to_tensor"): transforms.to_tensor,
    ("torchvision.transforms.functional", "pil_to_tensor"): transforms.to_tensor,
    ("torchvision.transforms.functional", "normalize"): transforms.pointwise,
    (_V1, "RandomResizedCrop.forward"): transforms.random_geometry,
    (_V1, "RandomHorizontalFlip.forward"): transforms.random_geometry,
    ("torchvision.transforms.v2._transform", "_RandomApplyTransform.forward"): transforms.forward,
    ("torchvision.transforms.v2._transform", "Transform.forward"): transforms.forward,
    ("torchvision.transforms.v2.functional._misc", "normalize_image"): transforms.pointwise,
    ("torchvision.transforms.v2.functional._misc", "to_dtype_image"): transforms.pointwise,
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


def _code_that_calls(handler: Callable[..., Any], theirs: Any) -> types.CodeType:
    """Return code for a library's function, with which it calls the handler on a copy of itself."""
    copy = types.FunctionType(theirs.__code__, theirs.__globals__, None, theirs.__defaults__)
    copy.__kwdefaults__ = theirs.__kwdefaults__
    name = f"_loader_client_{theirs.__qualname__.replace('.', '_')}"
    theirs.__globals__[name] = _gated(handler, copy)  # The code runs with the library's globals.
    # This calls one global, whose name is then replaced.
    code = (lambda *args, **kwargs: _gated(*args, **kwargs)).__code__
    return code.replace(co_names=(name,), co_name=theirs.__name__)


def _globals_of(module: object) -> dict[str, Any]:
    """Return a module's globals without asking it, which would make a lazy module load."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _replace(places: Iterable[_Place], is_on: bool) -> None:
    for space, name, real, ours in places:
        if space.get(name) is (real if is_on else ours):
            space[name] = ours if is_on else real


class _Hooks:
    """A set of hooks, which stays in place for as long as any thread has acquired it."""

    def __init__(self, handlers: Handlers, members: dict[str, Any]) -> None:
        self._members, self._waiting = members, dict(handlers)
        self._lock, self._users = threading.RLock(), 0
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))
        # Each Python function, with its own code and ours.
        self._codes: list[tuple[Any, types.CodeType, types.CodeType]] = []
        # Each C function and ours by the former's id, and the places that hold one of them.
        self._builtins: dict[int, tuple[object, object]] = {}
        self._places: dict[tuple[int, str], _Place] = {}
        self._searched: set[str] = set()

    def search(self, again: bool = False) -> None:
        """Find our targets in the modules that are new. With `again`, the script counts as new."""
        with self._lock:
            if again:
                self._searched.discard("__main__")
            if len(self._searched) == len(sys.modules):
                return
            self._adopt_functions()
            modules = sys.modules.copy()
            for name in modules.keys() - self._searched:
                for place in self._places_in(_globals_of(modules[name])):
                    self._places[id(place[0]), place[1]] = place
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
                ours = _code_that_calls(handler, function)
                self._codes.append((function, function.__code__, ours))
            else:
                continue
            del self._waiting[module, path]

    def _places_in(self, space: dict[str, Any]) -> list[_Place]:
        if self._builtins.keys().isdisjoint(map(id, space.values())):
            return []
        pairs = [(name, self._builtins.get(id(value))) for name, value in list(space.items())]
        return [(space, name, *pair) for name, pair in pairs if pair]

    def places_of(self, dataset: object) -> list[_Place]:
        """Search a dataset and those that it wraps: their attributes, and their code's globals.

        In a spawned worker, the globals of the training script belong to no module.
        """
        self.search()
        spaces, waiting = {}, [dataset]
        while waiting:
            state = getattr(dataset := waiting.pop(), "__dict__", None)
            if type(state) is dict and id(state) not in spaces:
                spaces[id(state)], parts = state, state.get("datasets")
                waiting += state.get("dataset"), *(parts if isinstance(parts, list | tuple) else ())
                for member in (*state.values(), *vars(type(dataset)).values()):
                    if type(member) is types.FunctionType:
                        spaces[id(member.__globals__)] = member.__globals__
        return [place for space in spaces.values() for place in self._places_in(space)]

    def _install(self, is_on: bool) -> None:
        for function, real, ours in self._codes:
            if function.__code__ is (real if is_on else ours):
                function.__code__ = ours if is_on else real
        _replace(self._places.values(), is_on)
        for name, method in self._members.items():
            if is_on and name not in vars(torch.Tensor):
                setattr(torch.Tensor, name, method)
            elif not is_on and vars(torch.Tensor).get(name) is method:
                delattr(torch.Tensor, name)

    def acquire(self, further: Iterable[_Place] = ()) -> None:
        with self._lock:
            self._users += 1
            self.search()
            self._install(True)
            _replace(further, True)

    def release(self, further: Iterable[_Place] = ()) -> None:
        with self._lock:
            _replace(further, False)
            self._users = max(self._users - 1, 0)  # Ctrl-C may have cut `acquire` short.
            if not self._users:
                self._install(False)


READERS = _Hooks(_FOR_ANY_BATCH, {})
# These wait for a batch's first image, so that a dataset without any does not pay for them.
TENSORS = _Hooks(_FOR_IMAGES, _TENSOR_MEMBERS)
