"""Keep what a chain without random numbers draws from an original file, in the image cache.

An entry holds the 8-bit pixels of a sample's first pass, which is the only one that reads the
store. Its key is a hash of all that those depend on: the file's checksum, the pass as it is planned
for that sample, and the code that decodes and draws. So no entry can go stale, and stores, servers
and chains share those that they have in common.
"""

import contextlib

import cv2
import numpy as np
import PIL
import simplejpeg
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import RELEASE
from loader_server import kernels
from loader_server.codecs import jpeg, table
from loader_server.image_cache.cache import ImageCache
from loader_server.image_cache.lease import CacheLease

_ORIGINALS = jpeg.JPEG_FILE.number, table.IMAGE_FILE.number
# A result that is more than so many times its file's pixels is not worth its room.
_MOST_GROWTH = 4
_DECODERS = cv2.__version__, PIL.__version__, simplejpeg.__version__
_CODE = " ".join([RELEASE, kernels.cache_prefix(), *_DECODERS]).encode()


class ResultCache:
    """One stream's use of the cache in one worker. Its entries are not evicted while it exists."""

    def __init__(self, cache_bytes: int | None) -> None:
        self._cache_bytes, self._failure = cache_bytes, ""
        self._cache: ImageCache | None = None

    @property
    def failure(self) -> str:
        """The warning that says why the cache does not work, or an empty string."""
        return self._cache.failure if self._cache else self._failure

    def keeps(self, blobs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return which blobs' results, of these widths and heights, belong in the cache."""
        is_small = sizes[0] * sizes[1] / _MOST_GROWTH <= blobs["width"] * blobs["height"]
        is_kept = (blobs["codec"][:, None] == _ORIGINALS).any(axis=1) & is_small
        if is_kept.any() and self._cache_bytes != 0 and not (self._cache or self._failure):
            try:
                self._lease = CacheLease(self._cache_bytes)
                self._cache = ImageCache(self._lease.ticket)
            except (OSError, LoaderError) as error:
                self._failure = (
                    f"The image cache cannot be used ({printable(error)}), so images are decoded "
                    "each time. Set the server's XDG_CACHE_HOME to a folder that it can write to."
                )
        return is_kept & (self._cache is not None)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for one batch's calls of `load` and `save`, which follow `keeps`."""
        return self._cache.reading() if self._cache else contextlib.nullcontext()

    def load(self, recipe: bytes, canvas: np.ndarray) -> bool:
        """Fill an RGBX canvas with the result that `recipe` defines, if the cache has that."""
        entry = self._cache and self._cache.get(xxhash.xxh3_128_digest(_CODE + recipe), b"")
        if entry:
            cv2.cvtColor(entry.pixels().reshape(*canvas.shape[:2], 3), cv2.COLOR_RGB2RGBA, canvas)
        return bool(entry)

    def save(self, recipe: bytes, canvas: np.ndarray) -> None:
        if self._cache:
            pixels = cv2.cvtColor(canvas, cv2.COLOR_RGBA2RGB)
            self._cache.put(xxhash.xxh3_128_digest(_CODE + recipe), b"", b"", pixels)
