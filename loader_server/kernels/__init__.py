"""Compiled loops. numba builds each for this CPU on its first use, and keeps it in a cache."""

import hashlib
import importlib
import itertools
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType


def cache_prefix() -> str:
    """Return how the names of these kernels' cache folders start, without loading a compiler."""
    # numba notices a change only in a function's own file, and kernels inline each other.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"kernels-{hashlib.sha256(sources).hexdigest()[:16]}"


def __getattr__(name: str) -> ModuleType:
    """Import a module on its first use, so that a process that draws nothing loads no numba."""
    if not Path(__file__).with_name(f"{name}.py").exists():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def names() -> list[str]:
    """Return the names of all kernels, each as `module.function`."""
    for module in pkgutil.iter_modules(__path__):
        __getattr__(module.name)
    return list(__getattr__("compiler").KERNELS)


def load(wanted: Sequence[str], goes_on: Callable[[], bool] = lambda: True) -> None:
    """Compile or load these kernels now. Processes that ask at the same time share the work."""
    for name in wanted:
        __getattr__(name.partition(".")[0])
    for wait in (False, True):
        for name in itertools.takewhile(lambda _: goes_on(), wanted):
            __getattr__("compiler").KERNELS[name].load(wait)
