"""The decorators that compile a function with numba, on its first use.

numba compiles a `helper` again within each caller. So a large function is a `kernel` or a `part`:
it is compiled once, only if a sample needs it, and is called through a pointer. The annotations
of its parameters give their compiled types.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable, Sequence, Sized
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from loader_server.kernels import cache
from loader_server.workers import progress

_Function = TypeVar("_Function", bound=Callable[..., object])
_SCALARS = {int: types.int64, float: types.float64}
# Division by zero gives inf, as in numpy, so that no loop carries a check for it.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def _numba_type(hint: Any) -> types.Type:
    if get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    if get_origin(hint) is tuple:
        return types.BaseTuple.from_types([_numba_type(member) for member in get_args(hint)])
    return _SCALARS.get(hint) or types.BaseTuple.from_types(_member_types(hint), hint)


def _member_types(annotated: object) -> tuple[types.Type, ...]:
    """Return the types of a function's parameters, or of a named tuple's members."""
    hints = get_type_hints(annotated, include_extras=True)
    return tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")


class _Unloaded(Exception):
    """Compiled code called a kernel, and loading that one raised the last of `_FAILURES`."""


class Kernel:
    """A function that is compiled, or loaded from the cache, when it is first needed.

    Compiled code can call it too, if it has one signature and returns nothing.
    """

    def __init__(self, function: Callable, signatures: Sequence = (), **options: bool) -> None:
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self._function, self._options = function, _OPTIONS | options
        self._signatures = signatures or [_member_types(function)]
        self._compiled: Any = None
        self._symbol, self.pointer = f"loader_server.{self.name}", ctypes.c_void_p()
        binding.add_symbol(self._symbol, ctypes.addressof(self.pointer))
        KERNELS[self.name] = self

    def __call__(self, *arguments: object) -> object:
        if self._compiled is None:
            self.load()
        try:
            return self._compiled(*arguments)
        except _Unloaded:
            raise _FAILURES.pop() from None

    def load(self, wait: bool = True) -> None:
        """Compile or load it. Without `wait`, do nothing if another process is compiling it."""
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

    @functools.cached_property
    def _numba_type_(self) -> types.Type:
        """Return what numba takes this object for in compiled code: a call through `pointer`.

        The call first loads the kernel if that is still null.
        """
        (arguments,) = self._signatures

        def call(context: BaseContext, builder: ir.IRBuilder, _: object, given: list) -> object:
            convention = context.call_conv
            kind = convention.get_function_type(types.void, arguments).as_pointer()
            cell = builder.module.globals.get(self._symbol)
            cell = cell or ir.GlobalVariable(builder.module, kind, self._symbol)
            with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(cell))):
                loader = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
                load = cgutils.get_or_insert_function(builder.module, loader, _LOADER)
                builder.call(load, [builder.bitcast(cell, cgutils.voidptr_t)])
                with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(cell))):
                    convention.return_user_exc(builder, _Unloaded)
            pointer = builder.load(cell)
            status, _ = convention.call_function(builder, pointer, types.void, arguments, given)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return context.get_dummy_value()

        caller = inlined(self.name, len(arguments), lambda _: types.void(*arguments), call)
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(caller)


KERNELS: dict[str, Kernel] = {}
_FAILURES: list[BaseException] = []
_LOADER = "loader_server.load_kernel"


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _load_kernel(cell: int) -> None:
    """Load the kernel whose `pointer` lies at this address. Compiled code calls this."""
    try:
        next(x for x in KERNELS.values() if ctypes.addressof(x.pointer) == cell).load()
    except BaseException as error:
        _FAILURES.append(error)


binding.add_symbol(_LOADER, ctypes.cast(_load_kernel, ctypes.c_void_p).value)


def kernel(function: _Function) -> _Function:
    """Declare a function that Python calls."""
    return cast(_Function, Kernel(function))


def kernel_for(signatures: Sequence[tuple]) -> Callable[[Callable], Callable]:
    """Declare a function that Python calls with any of these tuples of types."""
    return lambda function: Kernel(function, signatures)


def part(function: _Function) -> _Function:
    """Declare a function that only compiled code calls. It returns nothing."""
    return cast(_Function, Kernel(function, no_cpython_wrapper=True))


def inlined(name: str, count: int, signature_for: Callable, generate: Callable) -> Callable:
    """Return a function of so many parameters, whose code `generate` emits into each caller."""

    def resolve(typing_context: object, *given: types.Type) -> tuple[object, object]:
        return signature_for(given), generate

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(f"_{number}", kind) for number in range(count + 1)]
    vars(resolve)["__signature__"], resolve.__name__ = inspect.Signature(parameters), name
    return intrinsic(resolve)


def helper(function: _Function) -> _Function:
    """Declare a small function for compiled code. It must neither make nor return an array."""
    return numba.njit(_nrt=False, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def allocating(function: _Function) -> _Function:
    """Declare a `helper` that may make or return arrays."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


@allocating
def keep(array: Sized) -> int:
    """Keep an array alive up to here. numba frees it after its last use, which no address is."""
    return len(array)


@helper
def address_of(array: np.ndarray, alignment: int = 1) -> int:
    """Return the array's first address with this alignment.

    It is signed, because numba adds a signed and an unsigned number as floats.
    """
    return int((np.int64(array.ctypes.data) + alignment - 1) & -alignment)
