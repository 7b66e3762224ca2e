"""Writes LMDB values that can be read by their offset in the file, with no transaction.

LMDB never moves a value that has pages of its own.
"""

import ctypes
import struct
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import lmdb

_PAGE_HEADER = 16


def put_value(
    transaction: "lmdb.Transaction",
    page_size: int,
    key: bytes,
    value: bytes | bytearray | memoryview,
) -> int:
    """Write the value and return its offset. The transaction must have `buffers=True`."""
    if len(value) < page_size:  # It would share a page with others, and be moved.
        value = bytes(value).ljust(page_size // 2 + 64, b"\0")
    transaction.put(key, value)
    address = np.frombuffer(transaction.get(key) or b"", np.uint8).ctypes.data
    # A page starts with its own number.
    (page,) = struct.unpack("=Q", ctypes.string_at(address - _PAGE_HEADER, 8))
    return int(page * page_size + _PAGE_HEADER)
