"""Name an encoded image for the cache: by its file and that file's version, or by its bytes."""

import io
import os
import stat
import struct
import time
from typing import IO, Any, NamedTuple

import xxhash

from loader_client.dropin.fetch import Fetch

_VERSION = struct.Struct("<QQqqq")
# A file that changed within its clock's last tick could change again, and keep its version.
_FINE_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000


def _version_of(file: int | bytes) -> bytes:
    found = os.stat(file)
    if not stat.S_ISREG(found.st_mode):
        raise OSError("not a regular file")
    if isinstance(file, bytes) and not os.major(found.st_dev):
        # It is on no local disk, and a network's file system looks for changes only at an opening.
        with open(file, "rb", 0) as opened:
            return _version_of(opened.fileno())
    return _VERSION.pack(
        found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    )


class Origin(NamedTuple):
    """A file's absolute path and its version, or the hash of `data` and no version.

    A file has `data` once it has been read whole.
    """

    name: bytes
    version: bytes
    data: Any = None

    def lookup(self, fetch: Fetch, reader: bytes) -> Any:
        """Return the cache's entry for this reader, or None."""
        if fetch.cache is None:
            return None
        return fetch.cache.get(xxhash.xxh3_128_digest(reader + self.name), self.version)

    def store(self, fetch: Fetch, reader: bytes, facts: bytes, pixels: Any) -> None:
        """Keep what this reader has decoded, unless the file may have changed meanwhile."""
        if fetch.cache is not None and (not self.version or self._is_settled()):
            key = xxhash.xxh3_128_digest(reader + self.name)
            fetch.cache.put(key, self.version, facts, pixels)

    def _is_settled(self) -> bool:
        changed = _VERSION.unpack(self.version)[-1]
        tick = _FINE_TICK if changed % 10**9 else _COARSE_TICK
        try:
            return abs(time.time_ns() - changed) > tick and _version_of(self.name) == self.version
        except OSError:
            return False

    def reopen(self) -> IO[bytes]:
        """Return the same bytes as before, or raise."""
        if self.data is not None:
            return io.BytesIO(self.data)
        if _version_of(self.name) != self.version:
            raise OSError(f"{os.fsdecode(self.name)!r} was changed while its image was open")
        return open(self.name, "rb")


def of_file(path: Any, descriptor: int | None = None) -> Origin | None:
    """Return None if the file cannot be read, so that the real reader raises its own error."""
    try:
        name = os.fsencode(path)
        name = name if name.startswith(b"/") else os.getcwdb() + b"/" + name
        return Origin(name, _version_of(name if descriptor is None else descriptor))
    except (OSError, TypeError, ValueError):
        return None


def of_bytes(fetch: Fetch, data: Any) -> Origin | None:
    digest = xxhash.xxh3_128_digest(data)
    return None if digest in fetch.encoded else Origin(digest, b"", data)


def of_stream(fetch: Fetch, stream: Any) -> Origin | None:
    """A stream that cannot be read twice gives None."""
    try:
        raw = stream.raw if type(stream) is io.BufferedReader else stream
        if type(raw) is io.FileIO and not isinstance(raw.name, int):
            return of_file(raw.name, raw.fileno())
        stream.seek(0)
        return of_bytes(fetch, data) if type(data := stream.read()) is bytes else None
    except Exception:  # Pillow meets the same trouble, and raises as it does under torch.
        return None
