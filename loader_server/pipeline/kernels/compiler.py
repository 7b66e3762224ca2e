"""numba's `njit`, with a disk cache that cannot go stale."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from loader_client.places import cache_home


def _cache_folder() -> str:
    # numba notices a change only in a function's own file, and kernels inline each other.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    name = f"kernels-{hashlib.sha256(sources).hexdigest()[:16]}"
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


def kernel(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """An entry point. It compiles on import, so that no batch waits for the compiler."""

    def compile_now(function: Callable[..., Any]) -> Callable[..., Any]:
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _FOLDER
        try:
            return numba.njit(signature, cache=bool(_FOLDER), **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = users_folder

    return compile_now


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only kernels call. It may not allocate, and so counts no references."""
    return numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(
        function
    )
