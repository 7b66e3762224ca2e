"""Shared memory without a name, so that none is ever left behind.

The dispatcher makes one ring of slots for each stream. The client owns its slots, and lends one
to the server with each request, until the reply. A ring is never given to a second stream.
"""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import tempfile
from dataclasses import dataclass

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError
from loader_server import machine
from loader_server.messages import megabytes

FEWEST_SLOTS = 2
# Linux's numbers. conda's Python has neither them nor os.memfd_create, though the kernel does.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4


def _memfd() -> int:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError(errno.ENOSYS, "the C library has no memfd_create")
    if (descriptor := create(b"loader-server", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


@functools.cache
def can_share() -> bool:
    """False on other systems than Linux, and in sandboxes that forbid the call."""
    try:
        os.close(_memfd())
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EINVAL):
            return False
        raise
    return True


def anonymous_file(size: int) -> int:
    """A descriptor of `size` zero bytes, which take memory only once they are written."""
    if not can_share():
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    descriptor = _memfd()
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, size)
    # A client that could shrink it could kill the workers with SIGBUS.
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    return descriptor


def budget() -> int:
    """What all slots together may take."""
    return machine.usable_memory() // 2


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
                f"half of the machine's memory, or of the job's, for all slots together "
                f"({megabytes(budget())}). Use smaller batches, or close other datasets."
            )
        return cls(anonymous_file(slots * slot_bytes), slots, slot_bytes)

    @property
    def size(self) -> int:
        return self.slots * self.slot_bytes

    def map(self) -> None:
        self._view = memoryview(mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ))

    def frame(self, slot: int, size: int) -> memoryview:
        """A mapped slot's bytes, for ZeroMQ to send. The frame keeps the mapping alive."""
        assert self._view is not None
        return self._view[slot * self.slot_bytes : slot * self.slot_bytes + size]

    def close(self) -> None:
        os.close(self.descriptor)
        self._view = None
