"""Many files as one range of memory, with no descriptor kept for any."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from loader_client.protocol.errors import printable
from loader_server.messages import Failure

_MAP_FIXED = 0x10
# For libraries and slots.
_OTHER_MAPS = 3000
_map = ctypes.CDLL(None, use_errno=True).mmap
_map.restype = ctypes.c_ssize_t
_map.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)


def check_count(store: Path, files: int) -> None:
    with contextlib.suppress(OSError):
        if files + _OTHER_MAPS > (most := int(Path("/proc/sys/vm/max_map_count").read_text())):
            raise Failure(
                f"The store {printable(store)} has {files} shards, and a process may map {most} "
                f"files here. Raise that: sysctl vm.max_map_count={2 * files + _OTHER_MAPS}"
            )


class Mapping:
    """File k starts at `starts[k]` of `memory`. A page of zeros follows the last."""

    def __init__(self, sizes: Sequence[int]) -> None:
        pages = -(-np.array(sizes, np.int64) // mmap.PAGESIZE)
        self.starts = (np.cumsum(pages) - pages) * mmap.PAGESIZE
        size = (int(pages.sum()) + 1) * mmap.PAGESIZE
        # Closing this unmaps the files that were put into it too.
        self.map = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.memory = np.frombuffer(self.map, np.uint8)

    def put(self, number: int, descriptor: int, size: int) -> None:
        address = self.memory.ctypes.data + int(self.starts[number])
        if _map(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
