"""The LMDB environment that a build fills. Each chunk is a transaction, so a kill loses little."""

import ctypes
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import xxhash

from loader_server.store import layout
from loader_server.store.pool import pack, unpack

_PAGE_HEADER = 16
# The map counts against `ulimit -v`, so it grows with the file.
_SPARE_MAP = 8 << 20
_ROLES = ("whole", "mask", "target")

Record = dict[str, Any]


def blobs_of(record: Record) -> list[Any]:
    return [blob for blob in (*map(record.get, _ROLES), *record.get("crops", ())) if blob]


def moved(record: Record, distance: int) -> Record:
    """The record with its blobs that much further on."""

    def move(blob: Any) -> Any:
        return blob and [blob[0] + distance, *blob[1:]]

    changed = {role: move(record[role]) for role in _ROLES if role in record}
    return record | changed | {"crops": [move(blob) for blob in record.get("crops", ())]}


class Writer:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._environment = lmdb.open(
            str(file),
            subdir=False,
            map_size=_SPARE_MAP + (file.stat().st_size if file.exists() else 0),
            lock=False,
            sync=False,
            metasync=False,
            meminit=False,
            readahead=False,
            mode=0o666,
            lib_version=0,
        )
        self._page: int = self._environment.stat()["psize"]
        if file.stat().st_size < self._used_bytes():
            self._environment.close()
            raise lmdb.CorruptedError("the file is cut short")
        self._chunks: int = self._environment.stat()["entries"]

    def close(self) -> None:
        self._environment.close()

    def _used_bytes(self) -> int:
        return int(self._environment.info()["last_pgno"] + 1) * self._page

    def _put(self, key: bytes, value: Any, records: Any = None) -> int:
        """Store a value on pages of its own, and return where it lies in the file."""
        if len(value) < self._page:
            value = bytes(value).ljust(self._page // 2 + 64, b"\0")
        packed_size = len(pack(records))
        needed = self._used_bytes() + len(value) + packed_size + _SPARE_MAP // 2
        if needed > self._environment.info()["map_size"]:
            self._environment.set_mapsize(needed + needed // 16 + _SPARE_MAP)
        with self._environment.begin(write=True, buffers=True) as transaction:
            transaction.put(key, value)
            # A page starts with its own number.
            address = np.frombuffer(transaction.get(key) or b"", np.uint8).ctypes.data
            (page,) = struct.unpack("=Q", ctypes.string_at(address - _PAGE_HEADER, 8))
            offset = page * self._page + _PAGE_HEADER
            if records is not None:
                transaction.put(b"records/" + key, pack([offset, records]))
        return int(offset)

    def add_chunk(self, records: list[tuple[bytes, Record]], chunk: Any) -> list[Record]:
        """Store the blobs of some tasks, and return their records with offsets in the file."""
        self._chunks += 1
        offset = self._put(b"chunk/%012d" % self._chunks, chunk, records)
        return [moved(record, offset) for _, record in records]

    def journal(self) -> Iterator[tuple[bytes, Record]]:
        """What an earlier, unfinished build left in this file, by task key."""
        with self._environment.begin() as transaction:
            cursor = transaction.cursor()
            if cursor.set_range(b"records/"):
                for value in cursor.iternext(keys=False):
                    offset, records = unpack(value)
                    yield from ((key, moved(record, offset)) for key, record in records)

    def finish(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Write the index and the header, and last the trailer that marks the file as whole."""
        entries = {}
        for name, array in arrays.items():
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            offset = self._put(b"index/" + name.encode(), data.data)
            entries[name] = (
                offset,
                array.dtype.str,
                array.shape,
                xxhash.xxh3_64_intdigest(data.data),
            )
        header = header | {"format": layout.FORMAT, "arrays": entries, "file_size": 0}
        # The header states the file's size, which storing the header can only move this far.
        room = len(json.dumps(header)) + 64 * self._page
        header["file_size"] = self._used_bytes() + room - room % self._page
        text = json.dumps(header).encode()
        offset = self._put(b"header", text)
        if self._used_bytes() > header["file_size"]:
            raise RuntimeError("LMDB used more pages than the header left room for")
        self.close()
        checksum = xxhash.xxh3_64_intdigest(text)
        with self.file.open("r+b") as file:
            file.truncate(header["file_size"])
            file.seek(header["file_size"])
            file.write(
                layout.TRAILER.pack(layout.MAGIC, layout.FORMAT, offset, len(text), checksum)
            )
            file.flush()
            os.fsync(file.fileno())
