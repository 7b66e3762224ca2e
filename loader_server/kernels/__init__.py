"""Compiled loops. numba builds them for this CPU on first use, and keeps them in a cache."""

import hashlib
from pathlib import Path


def cache_prefix() -> str:
    """How the cache's folders for these kernels are named. Finding it out loads no compiler."""
    # numba notices a change only in a function's own file, and kernels inline each other.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"kernels-{hashlib.sha256(sources).hexdigest()[:16]}"
