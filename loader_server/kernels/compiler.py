"""numba's `njit`, on first use, with a disk cache that cannot go stale.

numba compiles a function again within each caller. So a large one is a `part`: it is compiled
once, only if a sample needs it, and is called through a pointer.
"""

import contextlib
import ctypes
import hashlib
import inspect
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import caching, cgutils, codegen, cpu, runtime
from numba.core.base import BaseContext
from numba.extending import intrinsic

from loader_client.protocol.paths import cache_home
from loader_server import locks
from loader_server.kernels import cache_prefix
from loader_server.workers import progress

_Function = TypeVar("_Function", bound=Callable[..., object])


def _target() -> str:
    """What machine code depends on, beside its source.

    numba names its cache files by neither, and takes no lock. Nodes with different CPUs and one
    home folder would overwrite each other's code.
    """
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    target = (
        binding.get_process_triple(),
        binding.get_host_cpu_name() if name is None else name,
        codegen.get_host_cpu_features() if features is None else features,
        numba.__version__,
        sys.implementation.cache_tag,
    )
    return hashlib.sha256(repr(target).encode()).hexdigest()[:12]


def _cache_folder() -> str:
    name = f"{cache_prefix()}-{_target()}"
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_home()) / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return str(folder)


def _is_writable(folder: str) -> bool:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


FOLDER = _cache_folder()
IS_KEPT = _is_writable(FOLDER)
# Division by zero gives inf, as in numpy, so that no loop carries a check for it.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Seconds to wait for a process that compiles the same kernel. It may have been suspended.
_PATIENCE = 20


class _Locator(caching._CacheLocator):
    """The folder's name stands for the source, so another install of it shares the code."""

    def __init__(self, file: str) -> None:
        self._py_file = file

    def ensure_cache_path(self) -> None:
        """A folder that is read-only, as in a container's image, is still read."""

    def get_cache_path(self) -> str:
        return FOLDER

    def get_source_stamp(self) -> int:
        return 0

    def get_disambiguator(self) -> str:
        return "0"

    @classmethod
    def from_function(cls, function: object, file: str) -> "_Locator":
        return cls(file)


class _Results(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):
    _impl_class = _Results

    def load_overload(self, signature: object, context: cpu.CPUContext) -> object:
        """Finished code needs only the runtime, where numba would import its whole compiler."""
        runtime.rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: object, result: object) -> None:
        with contextlib.suppress(OSError):  # Without it, the next process compiles again.
            super().save_overload(signature, result)


class _Unloaded(Exception):
    """Compiled code has come to this part, and it is not loaded."""


class Kernel:
    """A function that is compiled, or loaded from the cache, when it is first needed."""

    def __init__(
        self, function: Callable[..., object], signatures: object, **options: bool
    ) -> None:
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self._function, self._options = function, _OPTIONS | options
        self._signatures = signatures if isinstance(signatures, list) else [signatures]
        self._compiled: Any = None
        self.pointer = ctypes.c_void_p()
        KERNELS[self.name] = self

    def __call__(self, *arguments: object) -> object:
        """A kernel that calls parts starts again after each that it finds unloaded."""
        if self._compiled is None:
            self.load()
        while True:
            try:
                return self._compiled(*arguments)
            except _Unloaded as unloaded:
                KERNELS[unloaded.args[0]].load()

    def load(self, wait: bool = True) -> None:
        """Without `wait`, do nothing if another process is compiling it."""
        if self._compiled is not None:
            return
        with progress.preparing(), self._turn(wait) as is_ours:
            if is_ours:
                compiled = numba.njit(**self._options)(self._function)
                compiled._cache = _Cache(self._function)
                for signature in self._signatures:
                    compiled.compile(signature)
                compiled.disable_compile()
                result = next(iter(compiled.overloads.values()))
                name = result.fndesc.llvm_func_name
                self.pointer.value = result.library.get_pointer_to_function(name)
                self._compiled = compiled

    @contextlib.contextmanager
    def _turn(self, wait: bool) -> Iterator[bool]:
        with contextlib.ExitStack() as stack:
            is_free, until = True, time.monotonic() + _PATIENCE * wait
            with contextlib.suppress(OSError):  # Where nothing can be kept, all compile.
                file = stack.enter_context(Path(FOLDER, f"{self.name}.lock").open("ab"))
                while not (is_free := locks.try_lock(file.fileno())) and time.monotonic() < until:
                    time.sleep(0.002)
            yield is_free or wait


KERNELS: dict[str, Kernel] = {}


def kernel(signatures: object) -> Callable[[_Function], _Function]:
    """A function that Python calls."""

    def declare(function: _Function) -> _Function:
        return cast(_Function, Kernel(function, signatures))

    return declare


def part(*arguments: types.Type) -> Callable[[_Function], _Function]:
    """A function of these arguments, with no result, that kernels and other parts call."""

    def declare(function: _Function) -> _Function:
        own = Kernel(function, types.void(*arguments), no_cpython_wrapper=True)
        symbol = f"loader_server.{own.name}"
        binding.add_symbol(symbol, ctypes.addressof(own.pointer))

        def call(context: BaseContext, builder: ir.IRBuilder, _: object, given: list) -> object:
            convention = context.call_conv
            kind = convention.get_function_type(types.void, arguments).as_pointer()
            cell = builder.module.globals.get(symbol)
            pointer = builder.load(cell or ir.GlobalVariable(builder.module, kind, symbol))
            with cgutils.if_unlikely(builder, cgutils.is_null(builder, pointer)):
                convention.return_user_exc(builder, _Unloaded, (own.name,))
            status, _ = convention.call_function(builder, pointer, types.void, arguments, given)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return context.get_dummy_value()

        return cast(_Function, inlined(function, types.void(*arguments), call))

    return declare


def inlined(
    model: Callable[..., object], signature: object, generate: Callable[..., object], skip: int = 0
) -> Callable[..., int]:
    """Code that `generate` writes into its caller. It has the parameters of `model` from `skip`."""

    def resolve(typing_context: object, *given: types.Type) -> tuple[object, object]:
        return signature, generate

    names = ["typing_context", *list(inspect.signature(model).parameters)[skip:]]
    resolve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    resolve.__name__ = model.__name__
    return intrinsic(resolve)


def helper(function: _Function) -> _Function:
    """A small function that only kernels call. It may not allocate, and counts no references."""
    return numba.njit(_nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function)


def allocating(function: _Function) -> _Function:
    """A small function that only kernels call, and that may make or return arrays."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


@allocating
def keep(array: Sized) -> int:
    """numba frees an array after its last use by name; an address or a record is no such use."""
    return len(array)


@helper
def address_of(array: np.ndarray, alignment: int) -> int:
    """Of its first byte that is so aligned. It is signed, as numba would add others in floats."""
    return int((np.int64(array.ctypes.data) + alignment - 1) & -alignment)
