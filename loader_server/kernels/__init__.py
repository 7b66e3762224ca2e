"""Compiled loops. numba builds them for this CPU on first use, and keeps them in a cache."""

import hashlib
import importlib
import pkgutil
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
    """Of all kernels, as `compiler.load` takes them."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return list(importlib.import_module(f"{__name__}.compiler").KERNELS)
