"""Compiled loops. numba builds each for this CPU on its first use, and keeps it in a cache."""

import hashlib
import importlib
import itertools
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType


def cache_prefix() -> str:
    """How the cache's folders for these kernels are named. Finding it out loads no compiler."""
    # numba notices a change only in a function's own file, and kernels inline each other.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"kernels-{hashlib.sha256(sources).hexdigest()[:16]}"


def __getattr__(name: str) -> ModuleType:
    """`kernels.frames` loads on first use, so a process that renders nothing loads no numba."""
    if not Path(__file__).with_name(f"{name}.py").exists():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def names() -> list[str]:
    """Of all kernels: each is its module's name and its own."""
    for module in pkgutil.iter_modules(__path__):
        __getattr__(module.name)
    return list(__getattr__("compiler").KERNELS)


def load(wanted: Sequence[str], goes_on: Callable[[], bool] = lambda: True) -> None:
    """Compile or load these now. Processes that ask at the same time share the work."""
    for name in wanted:
        __getattr__(name.partition(".")[0])
    for wait in (False, True):
        for name in itertools.takewhile(lambda _: goes_on(), wanted):
            __getattr__("compiler").KERNELS[name].load(wait)
