"""Names encoded images for the cache, and serves OpenCV's and torchvision's readers from it."""

import enum
import io
import os
import stat
import struct
import sys
import time
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import msgpack
import numpy as np
import torch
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
        if fetch.cache is not None and (not self.version or self._is_stable()):
            key = xxhash.xxh3_128_digest(reader + self.name)
            fetch.cache.put(key, self.version, facts, pixels)

    def _is_stable(self) -> bool:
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
    """Name a file, or return None if it cannot be read, so that the real reader raises."""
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
    """Name a stream by its file or its bytes, or return None if it cannot be read twice."""
    try:
        raw = stream.raw if type(stream) is io.BufferedReader else stream
        if type(raw) is io.FileIO and not isinstance(raw.name, int):
            return of_file(raw.name, raw.fileno())
        stream.seek(0)
        return of_bytes(fetch, data) if type(data := stream.read()) is bytes else None
    except Exception:  # Pillow meets the same trouble, and raises as it does under torch.
        return None


def _origin_of(fetch: Fetch, source: Any) -> Origin | None:
    if isinstance(source, str | os.PathLike):
        return of_file(source)
    if type(source) is torch.Tensor and source.is_cpu and source.dtype == torch.uint8:
        source = source.numpy()
    is_bytes = isinstance(source, np.ndarray) and source.dtype == np.uint8
    return of_bytes(fetch, source) if is_bytes and source.flags.c_contiguous else None


def read(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Give what a reader gives, if it gets a file or its bytes and then only plain flags."""
    source, *flags = (*args, *kwargs.values()) or (None,)
    are_plain = all(isinstance(flag, int | str | enum.Enum) for flag in flags)
    if not (are_plain and (origin := _origin_of(fetch, source))):
        return real(*args, **kwargs)
    # The type and rank of the source tell a call that works from one that the reader refuses.
    call = real.__name__, type(source).__name__, getattr(source, "ndim", 0), *kwargs, flags
    library = "cv2" if real.__name__ in ("imread", "imdecode") else "torchvision"
    reader = f"{library} {sys.modules[library].__version__} {call}".encode()
    if entry := origin.lookup(fetch, reader):
        dtype, shape, strides = msgpack.unpackb(entry.facts)
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = entry.pixels()
        fetch.count_image()
        return torch.from_numpy(array).as_strided_(*strides) if strides else array
    image = fetch.unhooked(real, *args, **kwargs)  # `read_image` calls `decode_image`.
    if image is not None:
        array, strides = image, None
        if isinstance(image, torch.Tensor):
            # The values are kept in their order in memory, which is channels-last for most formats.
            order = sorted(range(image.ndim), key=image.stride, reverse=True)
            array, strides = image.permute(order).numpy(), (tuple(image.shape), image.stride())
        if array.flags.c_contiguous:
            facts = msgpack.packb((array.dtype.str, array.shape, strides))
            origin.store(fetch, reader, facts, array.reshape(-1).view(np.uint8))
        fetch.count_image()
    return image


def encode(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run in place of `cv2.imencode` and `Image.save`, and note the bytes that they make."""
    result = real(*args, **kwargs)
    for made in (*args, *kwargs.values()) if result is None else result:
        if isinstance(made, io.BytesIO | np.ndarray):
            data: Any = made.getvalue() if isinstance(made, io.BytesIO) else made
            fetch.encoded.add(xxhash.xxh3_128_digest(data))
    return result
