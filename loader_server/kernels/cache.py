"""Compiled kernels on the disk, in a folder that cannot go stale."""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numba
from llvmlite import binding
from numba.core import caching, codegen, cpu, runtime

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.paths import cache_home, make_private
from loader_server import locks
from loader_server.kernels import cache_prefix


def _target() -> str:
    """Return a hash of what machine code depends on beside its source: the CPU and the versions.

    numba leaves those out of its file names, and takes no lock. Nodes with different CPUs and
    one home folder would overwrite each other's code.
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
    with contextlib.suppress(OSError, LoaderError):
        if not os.environ.get("NUMBA_CACHE_DIR"):
            make_private(folder)
        folder.mkdir(parents=True, exist_ok=True)
    return str(folder)


FOLDER = _cache_folder()
# Why a kernel that this process compiled could not be kept, if one could not.
TROUBLES: list[str] = []
# Seconds to wait for a process that compiles the same kernel. It may have been suspended.
_PATIENCE = 20


class _Locator(caching._CacheLocator):
    """Tells numba where the cache is. The folder's name has the source's hash, so no stamp does."""

    def __init__(self, file: str) -> None:
        self._py_file = file

    def ensure_cache_path(self) -> None:
        """Accept a read-only folder too, such as one in a container's image."""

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


class Cache(caching.FunctionCache):
    _impl_class = _Results

    def load_overload(self, signature: object, context: cpu.CPUContext) -> object:
        """Load finished code with only numba's runtime. Its own method imports the compiler."""
        runtime.rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except MemoryError:
            raise
        except Exception:  # Its files are damaged or unreadable, so it is compiled anew.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, result: object) -> None:
        try:
            super().save_overload(signature, result)
        except MemoryError:
            raise
        except Exception as error:
            reason = getattr(error, "strerror", None) or "a damaged file there cannot be replaced"
            TROUBLES[:] = [
                f"Compiled kernels cannot be kept in {printable(FOLDER)} ({reason}), so every "
                "start compiles them. Set NUMBA_CACHE_DIR to a folder that you can write to."
            ]


@contextlib.contextmanager
def turn(name: str, wait: bool) -> Iterator[bool]:
    """Lock a kernel, and yield True. Without `wait`, yield False if another process has it."""
    with contextlib.ExitStack() as stack:
        is_free, until = True, time.monotonic() + _PATIENCE * wait
        with contextlib.suppress(OSError):  # Where nothing can be kept, all compile.
            file = stack.enter_context(Path(FOLDER, f"{name}.lock").open("ab"))
            while not (is_free := locks.try_lock(file.fileno())) and time.monotonic() < until:
                time.sleep(0.002)
        yield is_free or wait
