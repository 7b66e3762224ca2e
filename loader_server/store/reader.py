"""Open one version of a store, mapped, without turning its index into Python objects.

LMDB never moves a large value, so the index holds offsets into the file, and reading needs no
transaction. That lets us name pages to the kernel before they are touched, and means that a
damaged page can give a wrong checksum but never a wild pointer.
"""

import fcntl
import json
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError, printable
from loader_server import locks
from loader_server.sources.table import Problem
from loader_server.store import layout


class Store:
    """Owns a descriptor of the file, and through it a shared lock that keeps the version."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        self.folder = path.parents[path.parent.name == paths.SUPERSEDED]
        try:
            flags = os.O_RDONLY | os.O_NONBLOCK
            self.descriptor = os.open(path, flags) if descriptor is None else descriptor
        except OSError as error:
            raise LoaderError(f"{printable(path)} cannot be read: {error.strerror}.") from None
        self._release = weakref.finalize(self, os.close, self.descriptor)
        try:
            self.header = self._read_header()
            locks.lock(self.descriptor, fcntl.LOCK_SH)
        except BaseException:
            self._release()
            raise
        # A mapping keeps a copy of its descriptor, lock included, until its last array is gone.
        self.map = mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ)
        self.bytes = np.frombuffer(self.map, np.uint8)
        self.arrays = {
            name: np.ndarray(shape, _dtype(name, dtype), self.bytes, offset)
            for name, (offset, dtype, shape, _) in self.header["arrays"].items()
        }
        self.samples, self.blobs = self.arrays["samples"], self.arrays["blobs"]
        self.fingerprint: str = self.header["fingerprint"]

    def __len__(self) -> int:
        return len(self.samples)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.descriptor >= 0:
            self._release()
            self.descriptor = -1
            del self.map, self.bytes, self.arrays, self.samples, self.blobs

    def damaged(self, what: str) -> LoaderError:
        return LoaderError(
            f"The store {printable(self.path)} is damaged: {what}. Copy it again, or delete it "
            "and build it again."
        )

    def _read_header(self) -> dict[str, Any]:
        end = os.fstat(self.descriptor).st_size - layout.TRAILER.size
        try:
            trailer = os.pread(self.descriptor, layout.TRAILER.size, max(end, 0))
        except OSError as error:
            raise self.damaged(f"it cannot be read ({error.strerror})") from None
        if end < 0 or not trailer.startswith(layout.MAGIC):
            raise self.damaged("it is cut short, or was not made by loader-server")
        _, version, offset, size, checksum = layout.TRAILER.unpack(trailer)
        if version > layout.FORMAT:
            raise NewerStore(
                f"The store {printable(self.path)} has format {version}, and this loader-server "
                f"reads up to {layout.FORMAT}. Upgrade loader-server."
            )
        data = os.pread(self.descriptor, size, offset) if offset + size <= end else b""
        if not data or xxhash.xxh3_64_intdigest(data) != checksum:
            raise self.damaged("its header fails its checksum")
        header: dict[str, Any] = json.loads(data)
        if header["file_size"] != end or header["format"] != version:
            raise self.damaged("its size or format is not the one that its header states")
        return header

    def verify_index(self) -> None:
        for name, (*_, checksum) in self.header["arrays"].items():
            if (
                xxhash.xxh3_64_intdigest(self.arrays[name].reshape(-1).view(np.uint8).data)
                != checksum
            ):
                raise self.damaged(f"its index of {name} fails its checksum")

    def blob_bytes(self, number: int) -> np.ndarray:
        offset, size = self.blobs[number].item()[:2]
        return self.bytes[offset : offset + size]

    def is_intact(self, number: int) -> bool:
        return xxhash.xxh3_64_intdigest(self.blob_bytes(number).data) == int(
            self.blobs[number]["checksum"]
        )

    def paths(self, indices: Iterable[int]) -> list[bytes]:
        ends, text = self.arrays["path_ends"], self.arrays["path_text"]
        return [text[ends[at - 1] if at else 0 : ends[at]].tobytes() for at in indices]

    def name_of(self, index: int) -> str:
        return printable(os.fsdecode(self.paths([index])[0]))

    def problems(self) -> list[Problem]:
        return [Problem(*fields) for fields in json.loads(self.arrays["problems"].tobytes())]

    def watched(self) -> Iterator[tuple[str, int]]:
        """The files that it was built from, with the stamps that they had."""
        paths = os.fsdecode(self.arrays["watch_paths"].tobytes()).split("\0")
        return zip(paths, self.arrays["watch_stamps"].tolist(), strict=False)


class NewerStore(LoaderError):
    """A store that a later release wrote. It is never built over."""


def _dtype(name: str, stated: str) -> np.dtype[Any]:
    return {"samples": layout.SAMPLE, "blobs": layout.BLOB}.get(name) or np.dtype(stated)
