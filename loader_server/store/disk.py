"""Whether a store will fit its disk."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from loader_client.protocol.errors import printable
from loader_server.messages import Failure, megabytes, say

# Sizes are estimates, so a flag is advised only with this much to spare.
_MARGIN = 1.1


def require_room(folder: Path, size: float, by_encoding: Mapping[str, float] | None = None) -> None:
    """Say what will be written, or refuse it. `by_encoding` has what other encodings would take."""
    total, _, free = shutil.disk_usage(folder)
    if size <= free or not total:  # Some network file systems report no size.
        say(f"This needs about {megabytes(max(size, 1 << 20))} of disk.")
        return
    others = "".join(
        f" --encoding {name} would need about {megabytes(own)}."
        for name, own in (by_encoding or {}).items()
        if own * _MARGIN <= free
    )
    raise Failure(
        f"The store in {printable(folder)} needs about {megabytes(size)} more, and its disk has "
        f"{megabytes(free)} free. Make room, or choose a larger disk: with --store for a list, or "
        f"with XDG_CACHE_HOME for the cache.{others}"
    )
