"""The slots that batches lie in.

The dispatcher makes one ring of slots for each stream. The client owns its slots, and lends one
to the server with each request, until the reply. A ring is never given to a second stream.
"""

import mmap
import os
from dataclasses import dataclass

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError
from loader_server import machine
from loader_server.messages import megabytes
from loader_server.workers import memfd

FEWEST_SLOTS = 2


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
        return cls(memfd.anonymous_file(slots * slot_bytes), slots, slot_bytes)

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
