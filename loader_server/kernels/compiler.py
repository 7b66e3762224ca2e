"""numba's `njit`, on first use.

numba compiles a function again within each caller. So a large one is a `part`: it is compiled
once, only if a sample needs it, and is called through a pointer.
"""

import ctypes
import inspect
from collections.abc import Callable, Sized
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

from loader_server.kernels import cache
from loader_server.workers import progress

_Function = TypeVar("_Function", bound=Callable[..., object])


# Division by zero gives inf, as in numpy, so that no loop carries a check for it.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


class _Unloaded(Exception):
    """Compiled code has come to a part, and loading that has raised one of `_FAILURES`."""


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
        if self._compiled is None:
            self.load()
        try:
            return self._compiled(*arguments)
        except _Unloaded:
            raise _FAILURES.pop() from None

    def load(self, wait: bool = True) -> None:
        """Without `wait`, do nothing if another process is compiling it."""
        if self._compiled is not None:
            return
        with progress.preparing(), cache.turn(self.name, wait) as is_ours:
            if is_ours:
                compiled = numba.njit(**self._options)(self._function)
                compiled._cache = cache.Cache(self._function)
                for signature in self._signatures:
                    compiled.compile(signature)
                compiled.disable_compile()
                result = next(iter(compiled.overloads.values()))
                name = result.fndesc.llvm_func_name
                self.pointer.value = result.library.get_pointer_to_function(name)
                self._compiled = compiled


KERNELS: dict[str, Kernel] = {}
_FAILURES: list[BaseException] = []
_LOAD_PART = "loader_server.load_part"


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _load_part(cell: int) -> None:
    """Compiled code calls this with the address of a `pointer` that is still null."""
    try:
        next(each for each in KERNELS.values() if ctypes.addressof(each.pointer) == cell).load()
    except BaseException as error:
        _FAILURES.append(error)


binding.add_symbol(_LOAD_PART, ctypes.cast(_load_part, ctypes.c_void_p).value)


def _pointer_to(
    context: BaseContext, builder: ir.IRBuilder, symbol: str, kind: ir.Type
) -> ir.Value:
    """Code that gives a part's address, and loads the part first if it must."""
    cell = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, kind, symbol)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(cell))):
        taking_cell = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        load = cgutils.get_or_insert_function(builder.module, taking_cell, _LOAD_PART)
        builder.call(load, [builder.bitcast(cell, cgutils.voidptr_t)])
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(cell))):
            context.call_conv.return_user_exc(builder, _Unloaded)
    return builder.load(cell)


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
            pointer = _pointer_to(context, builder, symbol, kind)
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
