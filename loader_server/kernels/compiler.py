"""numba's `njit`, with a disk cache that cannot go stale."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import numba
from llvmlite import binding
from numba.core import caching, codegen, cpu, runtime

from loader_client.protocol.paths import cache_home
from loader_server.kernels import cache_prefix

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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return ""
    return str(folder)


_FOLDER = _cache_folder()
# Division by zero gives inf, as in numpy, so that no loop carries a check for it.
_OPTIONS = {"error_model": "numpy"}


class _QuickCache(caching.FunctionCache):
    """numba imports its whole compiler, and scipy, before it looks into its cache.

    That is a third of a worker's start. Finished code needs only the runtime.
    """

    def load_overload(self, signature: object, context: cpu.CPUContext) -> object:
        runtime.rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def kernel(signatures: object) -> Callable[[_Function], _Function]:
    """An entry point. It compiles on import, so that no batch waits for the compiler."""

    def compile_now(function: _Function) -> _Function:
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _FOLDER
        try:
            compiled = numba.njit(cache=bool(_FOLDER), **_OPTIONS)(function)
            if _FOLDER:
                compiled._cache = _QuickCache(function)
        finally:
            numba.config.CACHE_DIR = users_folder
        for signature in signatures if isinstance(signatures, list) else [signatures]:
            compiled.compile(signature)
        compiled.disable_compile()
        return cast(_Function, compiled)

    return compile_now


def helper(function: _Function) -> _Function:
    """A function that only kernels call. It may not allocate, and so counts no references."""
    return numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(
        function
    )


def allocating(function: _Function) -> _Function:
    """A function that only kernels call, and that may make or return arrays."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
