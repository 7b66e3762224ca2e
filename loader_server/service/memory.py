"""Shared memory without a name, so that none is ever left behind.

The dispatcher makes one ring of slots for each stream. The client owns its slots, and lends one
to the server with each request, until the reply. A ring is never given to a second stream.
"""

import contextlib
import fcntl
import mmap
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from loader_client import limits
from loader_client.errors import LoaderError

HAS_MEMFD = hasattr(os, "memfd_create")
FEWEST_SLOTS = 2


def anonymous_file(size: int) -> int:
    """A descriptor of `size` zero bytes, which take memory only once they are written."""
    if not HAS_MEMFD:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    descriptor = os.memfd_create("loader-server", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, size)
    # A client that could shrink it could kill the workers with SIGBUS.
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return descriptor


def budget() -> int:
    """Half of the machine's memory, or of the container's."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int((Path("/sys/fs/cgroup") / limit).read_text()))
    return total // 2


@dataclass
class Ring:
    descriptor: int
    slots: int
    slot_bytes: int
    _view: memoryview | None = None

    @classmethod
    def make(cls, wanted: int, batch_bytes: int, room: int) -> "Ring":
        """A stream gets at most half of the room that is left, so later ones find some too."""
        slot_bytes = max(-(-batch_bytes // mmap.PAGESIZE), 1) * mmap.PAGESIZE
        slots = max(min(wanted, limits.SLOTS, room // 2 // slot_bytes), FEWEST_SLOTS)
        if slots * slot_bytes > room:
            raise LoaderError(
                f"Batches of {batch_bytes / 2**20:.0f} MiB would take the server past its limit: "
                "half of the machine's memory for all slots together. Use smaller batches, or "
                "close other datasets."
            )
        return cls(anonymous_file(slots * slot_bytes), slots, slot_bytes)

    @property
    def size(self) -> int:
        return self.slots * self.slot_bytes

    def frame(self, slot: int, size: int) -> memoryview:
        """A slot's bytes, for ZeroMQ to send. The frame keeps the mapping alive."""
        if self._view is None:
            self._view = memoryview(mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ))
        return self._view[slot * self.slot_bytes : slot * self.slot_bytes + size]

    def close(self) -> None:
        os.close(self.descriptor)
        self._view = None
