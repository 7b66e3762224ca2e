"""Pickle callables so that they act in a worker as they would in a forked copy of the trainer.

The user's own modules go by value, with the globals that the trainer has set. Importing one of them
afresh in a worker would lose those, so what cannot go by value is refused.
"""

import contextlib
import dis
import functools
import importlib
import importlib.util
import io
import marshal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from loader_client.protocol import steps
from loader_client.protocol.errors import LoaderError, printable

_REGISTRY = threading.Lock()
_MAIN = ("__main__", "__mp_main__")
# These are the same in the workers, also where they are installed from a checkout.
_NOT_OWN = {"loader_client", "loader_server", *steps.LIBRARIES, *sys.stdlib_module_names, *_MAIN}
_CACHE = type(functools.cache(int))
_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())


class Unpicklable(Exception):
    """Its text names the object, and says what to do."""


def _own_modules() -> dict[str, types.ModuleType]:
    """Return the loaded modules that are the user's own code: not Python's, and not installed."""
    found = {}
    for name, module in list(sys.modules.items()):
        own = vars(module) if type(module) is type(sys) else {}  # `getattr` wakes lazy modules.
        is_source = (file := str(own.get("__file__"))).endswith(".py") and "-packages/" not in file
        if is_source and own.get("__name__") == name and name.partition(".")[0] not in _NOT_OWN:
            found[name] = module
    return found


@functools.lru_cache(4096)
def _imports_of(code: types.CodeType, package: str | None) -> tuple[str, ...]:
    """Return the names of the modules that this code may import when it is called."""
    found: list[str] = []
    operands: list[Any] = [None, None]
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            level, members = operands[-2:]
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * (level or 0) + instruction.argval, package)
                parts = name.split(".")
                found += [".".join(parts[: end + 1]) for end in range(len(parts))]
                found += [f"{name}.{member}" for member in members or ()]
        elif isinstance(instruction.argval, types.CodeType):
            found += _imports_of(instruction.argval, package)
        if instruction.opname != "EXTENDED_ARG":
            operands.append(instruction.argval)
    return tuple(found)


def _fill(item: object, attributes: dict[str, object]) -> None:
    vars(item).update(attributes)


def _install(module: types.ModuleType, state: tuple[dict[str, object], dict[str, str]]) -> None:
    """Fill a module in the worker. A step that uses a global that was left out gets the reason."""
    attributes, left_out = state

    def missing(name: str) -> object:
        if name in left_out:
            raise LoaderError(
                f"{module.__name__}.{name} did not reach the workers: {left_out[name]}"
            )
        if callable(own := attributes.get("__getattr__")):
            return own(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module).update(attributes, __getattr__=missing)
    sys.modules.setdefault(module.__name__, module)


def _first(item: object, *_: object) -> object:
    return item


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _new_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


class _Made:
    """Is pickled as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class _Globals(_Made, dict[str, object]):
    """Stands in cloudpickle's table of functions' globals, which holds dicts."""


class _Pickler(cloudpickle.Pickler):
    """`left_out` has, for each module that goes whole, the reasons why some globals do not.

    If it is None, modules go without their globals, which is enough to try one global.
    """

    def __init__(
        self, own: dict[str, types.ModuleType], left_out: dict[str, dict[str, str]] | None
    ) -> None:
        super().__init__(file := io.BytesIO())
        self._file, self._own, self._left_out = file, own, left_out
        self._latest: object = None
        self.whole_modules: list[str] = []
        # A module and its functions share one dict of globals in the worker, as they do here.
        self._shells = {name: _Made(types.ModuleType, name) for name in own}
        for name, module in own.items():
            self.globals_ref[id(vars(module))] = _Globals(vars, self._shells[name])

    def dumps(self, item: object) -> bytes:
        try:
            self.dump(item)
        except Exception as error:
            names = (
                f"{module}.{name}"
                for module in (*self._own, _MAIN[0])
                for name, value in list(vars(sys.modules[module]).items())
                if value is self._latest and value is not None
            )
            name = next(names, f"a {type(self._latest).__name__} that it holds or refers to")
            raise Unpicklable(
                f"{printable(name)} cannot be pickled ({printable(repr(error))}). Let the step "
                "make that at its first call, as a function under @functools.cache does."
            ) from None
        return self._file.getvalue()

    def reducer_override(self, item: Any) -> object:
        self._latest, kind = item, type(item)
        if kind is types.CodeType:
            # cloudpickle would drop a function's file name, which its tracebacks need. Later
            # versions of the format give other bytes as reference counts change.
            return marshal.loads, (marshal.dumps(item, 2),)
        if kind is types.ModuleType:
            return self._reduce_module(item)
        if kind in (_LOCK, _REENTRANT_LOCK):
            return _new_lock, (kind is _REENTRANT_LOCK,)
        if isinstance(left := getattr(kind, "_kept_from_steps", None), frozenset):
            # A step may be a method of the dataset, or of what holds the dataset.
            attributes = {name: value for name, value in vars(item).items() if name not in left}
            return object.__new__, (kind,), attributes, None, None, _fill
        reduced = super().reducer_override(item)
        if kind is types.FunctionType and reduced is not NotImplemented:
            imported = _imports_of(item.__code__, item.__globals__.get("__package__"))
            modules = [self._own[name] for name in imported if name in self._own]
            make, arguments, state, *rest = reduced
            return make, arguments, _Made(_first, state, *modules), *rest
        if kind is _CACHE and self._is_own(item):
            return _new_cache, (item.__wrapped__, item.cache_parameters())
        if reduced is NotImplemented and kind not in self.dispatch_table and self._is_own(item):
            is_plain = not isinstance(item, type | types.FunctionType)
            if is_plain and isinstance(reduced := item.__reduce_ex__(self.proto), str):
                raise TypeError("it pickles as a name, which the workers would import afresh")
        return reduced

    def _is_own(self, item: object) -> bool:
        module = getattr(item, "__module__", None)
        return isinstance(module, str) and (module in self._own or module in _MAIN)

    def _reduce_module(self, module: types.ModuleType) -> object:
        if self._own.get(name := module.__name__) is not module:
            if str(vars(module).get("__file__")).endswith(".so"):  # It may lie in an own package.
                return importlib.import_module, (name,)
            return NotImplemented
        if self._left_out is None:
            return _first, (self._shells[name],)
        self.whole_modules.append(name)
        left_out = self._left_out.get(name, {})
        attributes = {
            key: value
            for key, value in vars(module).items()
            if key != "__builtins__" and key not in left_out
        }
        return _first, (self._shells[name],), (attributes, left_out), None, None, _install


def _unpicklable_globals(name: str, own: dict[str, types.ModuleType]) -> Iterator[tuple[str, str]]:
    for key, value in list(vars(own[name]).items()):
        try:
            _Pickler(own, None).dumps(None if key == "__builtins__" else value)
        except Unpicklable as error:
            yield key, str(error)


def pickled(item: object) -> bytes:
    """Raises Unpicklable.

    A step that refers to a module may use any of its globals. Those that cannot be pickled are left
    out, so that they are an error only if it does.
    """
    own = _own_modules()
    left_out: dict[str, dict[str, str]] = {}
    with _REGISTRY, contextlib.ExitStack() as stack:
        for name in own.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(own[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, own[name])
        while True:
            pickler = _Pickler(own, left_out)
            try:
                return pickler.dumps(item)
            except Unpicklable:
                if not (untried := set(pickler.whole_modules) - left_out.keys()):
                    raise
                left_out |= {name: dict(_unpicklable_globals(name, own)) for name in untried}
