"""Write a chain's callables where its workers can load them, and keep that file while in use.

They are to act there as they would in a forked copy of the trainer. So the user's own modules go by
value, with the globals that the trainer has set. Importing one of them afresh in a worker would
lose those, so what cannot go by value is refused.
"""

import _thread
import contextlib
import dis
import fcntl
import functools
import importlib
import importlib.util
import io
import marshal
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import msgspec

from loader_client.ops import Op
from loader_client.ops.contract import flatten, python_steps
from loader_client.ops.converted import HandOver, PythonStep, TakeBack
from loader_client.protocol import limits, paths, steps
from loader_client.protocol.errors import LoaderError, printable

_Modules = dict[str, types.ModuleType]
_REGISTRY = threading.Lock()
_MAIN = ("__main__", "__mp_main__")
# These are the same in the workers, also where they are installed from a checkout.
_SHARED = {"loader_client", "loader_server", *steps.LIBRARIES, *sys.stdlib_module_names, *_MAIN}
_CACHE = type(functools.cache(int))
_NEW_LOCKS = {type(make()): make for make in (_thread.allocate_lock, threading.RLock)}


def packed(chain: Sequence[Op]) -> bytes:
    """Return the content of the chain's file. It is empty for a chain without Python steps."""
    if not (found := python_steps(chain)):
        return b""
    ends = [op for op in flatten(chain) if isinstance(op, TakeBack)]
    of_ends = set(map(id, python_steps(ends)))
    spares = {i: _pickle_steps([step]) for i, step in enumerate(found) if id(step) in of_ends}
    functions = _pickle_steps([step for step in found if id(step) not in of_ends])
    used = {name for name in steps.LIBRARIES if name.encode() in functions}
    if any(isinstance(op, HandOver) and op.form != "pil" for op in flatten(chain)):
        used.add("torch")
    files = {name: getattr(sys.modules.get(name), "__file__", "") for name in sorted(used)}
    libraries = {name: os.fsencode(file) for name, file in files.items()}
    search_path = [os.fsencode(os.path.abspath(entry)) for entry in sys.path]
    folder = os.fsencode(os.getcwd())
    return msgspec.msgpack.encode(steps.Steps(functions, spares, libraries, search_path, folder))


def _pickle_steps(found: Sequence[PythonStep]) -> bytes:
    """Return the steps' callables as a pickled list, or refuse them by name."""
    names = ", ".join(dict.fromkeys(step.name for step in found))
    try:
        functions = _pickle([vars(step)["function"] for step in found])
    except _Unpicklable as error:
        for step in found if len(found) > 1 else ():
            _pickle_steps([step])
        raise LoaderError(
            f"The Python step {names} cannot be handed to the workers: {error}"
        ) from None
    if len(functions) > limits.STEPS_BYTES:
        raise LoaderError(
            f"The Python steps ({names}) hold {len(functions) >> 20} MiB, past the limit of "
            f"{limits.STEPS_BYTES >> 20} MiB. Let them load large data at their first call."
        )
    return functions


def hold(content: bytes) -> io.FileIO:
    """Write the file, and return it with a lock that ranks share. It stays while any holds it."""
    path = steps.file_of(steps.digest_of(content))
    try:
        while True:
            file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
            with contextlib.ExitStack() as stack:
                stack.callback(file.close)
                fcntl.flock(file, fcntl.LOCK_SH)
                if (found := os.fstat(file.fileno())).st_nlink:
                    rest = memoryview(content)[: 0 if found.st_size == len(content) else None]
                    while rest:
                        rest = rest[file.write(rest) :]
                    stack.pop_all()
                    return file
    except OSError as error:
        raise LoaderError(
            f"The Python steps cannot be written to {printable(path.parent)}: {error.strerror}. "
            "Make room there, or set XDG_RUNTIME_DIR."
        ) from None


def sweep() -> None:
    """Delete the files that no dataset holds."""
    with contextlib.suppress(OSError, LoaderError):
        for path in paths.runtime_folder().glob("*.steps"):
            with contextlib.suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file.fileno()).st_nlink:
                    path.unlink()


class _Unpicklable(Exception):
    """An object cannot go to the workers. The text names it, and says what to do."""


def _user_modules() -> _Modules:
    """Return the loaded modules that are the user's own code: not Python's, and not installed."""
    found = {}
    for name, module in list(sys.modules.items()):
        held = vars(module) if type(module) is type(sys) else {}  # `getattr` wakes lazy modules.
        is_source = (file := str(held.get("__file__"))).endswith(".py") and "-packages/" not in file
        if is_source and held.get("__name__") == name and name.partition(".")[0] not in _SHARED:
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
        if callable(fallback := attributes.get("__getattr__")):
            return fallback(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module).update(attributes, __getattr__=missing)
    sys.modules.setdefault(module.__name__, module)


def _first(item: object, *_: object) -> object:
    return item


class _Made:
    """An object that is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class _Globals(_Made, dict[str, object]):
    """A `_Made` for cloudpickle's table of functions' globals, which holds only dicts."""


class _Pickler(cloudpickle.Pickler):
    """A pickler that sends the user's modules by value.

    `left_out` has, for each module that goes whole, the reasons why some globals do not. If it is
    None, modules go without their globals, which is enough to try one global.
    """

    def __init__(self, modules: _Modules, left_out: dict[str, dict[str, str]] | None) -> None:
        super().__init__(file := io.BytesIO())
        self._file, self._modules, self._left_out = file, modules, left_out
        self._latest: object = None
        self.whole_modules: list[str] = []
        # A module and its functions share one dict of globals in the worker, as they do here.
        self._shells = {name: _Made(types.ModuleType, name) for name in modules}
        for name, module in modules.items():
            self.globals_ref[id(vars(module))] = _Globals(vars, self._shells[name])

    def dumps(self, item: object) -> bytes:
        try:
            self.dump(item)
        except Exception as error:
            names = (
                f"{module}.{name}"
                for module in (*self._modules, _MAIN[0])
                for name, value in list(vars(sys.modules[module]).items())
                if value is self._latest and value is not None
            )
            name = next(names, f"a {type(self._latest).__name__} that it holds or refers to")
            raise _Unpicklable(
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
        if kind in _NEW_LOCKS:
            return _NEW_LOCKS[kind], ()
        if isinstance(left := getattr(kind, "_kept_from_steps", None), frozenset):
            # A step may be a method of the dataset, or of what holds the dataset.
            attributes = {name: value for name, value in vars(item).items() if name not in left}
            return object.__new__, (kind,), attributes, None, None, _fill
        reduced = super().reducer_override(item)
        if kind is types.FunctionType and reduced is not NotImplemented:
            imported = _imports_of(item.__code__, item.__globals__.get("__package__"))
            needed = [self._modules[name] for name in imported if name in self._modules]
            make, arguments, state, *rest = reduced
            return make, arguments, _Made(_first, state, *needed), *rest
        if kind is _CACHE and self._is_users(item):
            decorator = _Made(functools.lru_cache, *item.cache_parameters().values())
            return operator.call, (decorator, item.__wrapped__)
        if reduced is NotImplemented and kind not in self.dispatch_table and self._is_users(item):
            is_plain = not isinstance(item, type | types.FunctionType)
            if is_plain and isinstance(reduced := item.__reduce_ex__(self.proto), str):
                raise TypeError("it pickles as a name, which the workers would import afresh")
        return reduced

    def _is_users(self, item: object) -> bool:
        module = getattr(item, "__module__", None)
        return isinstance(module, str) and (module in self._modules or module in _MAIN)

    def _reduce_module(self, module: types.ModuleType) -> object:
        if self._modules.get(name := module.__name__) is not module:
            if str(vars(module).get("__file__")).endswith(".so"):  # It may lie in a user's package.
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


def _unpicklable_globals(name: str, modules: _Modules) -> Iterator[tuple[str, str]]:
    for key, value in list(vars(modules[name]).items()):
        try:
            _Pickler(modules, None).dumps(None if key == "__builtins__" else value)
        except _Unpicklable as error:
            yield key, str(error)


def _pickle(item: object) -> bytes:
    """Return the item's pickle, or raise _Unpicklable.

    A step that refers to a module may use any of its globals. Those that cannot be pickled are left
    out, so that they are an error only if it does.
    """
    modules = _user_modules()
    left_out: dict[str, dict[str, str]] = {}
    with _REGISTRY, contextlib.ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        while True:
            pickler = _Pickler(modules, left_out)
            try:
                return pickler.dumps(item)
            except _Unpicklable:
                if not (untried := set(pickler.whole_modules) - left_out.keys()):
                    raise
                left_out |= {name: dict(_unpicklable_globals(name, modules)) for name in untried}
