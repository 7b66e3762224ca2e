"""Keep in the image cache what would otherwise be decoded from an original file in each epoch.

For a chain without random numbers, an entry holds the 8-bit pixels of a sample's first pass, which
is the only one that reads the store. For a chain that reaches past the crop around a sample's
landmarks, it holds the decoded file. A key is a hash of all that the pixels depend on, such as the
file's checksum and the code that decodes. So no entry can go stale, and stores, servers and chains
share those that they have in common.
"""

import contextlib
from collections.abc import Callable

import cv2
import msgspec
import numpy as np
import PIL
import simplejpeg
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import RELEASE
from loader_server import kernels
from loader_server.codecs import jpeg, table
from loader_server.codecs.codec import Decoded, Placement
from loader_server.image_cache.cache import ImageCache
from loader_server.image_cache.lease import CacheLease

_ORIGINALS = jpeg.JPEG_FILE.number, table.IMAGE_FILE.number
# A result that is more than so many times its file's pixels is not worth its room.
_MOST_GROWTH = 4
_DECODERS = cv2.__version__, PIL.__version__, simplejpeg.__version__
_CODE = " ".join([RELEASE, kernels.cache_prefix(), *_DECODERS]).encode()


def _key(recipe: bytes) -> bytes:
    return xxhash.xxh3_128_digest(_CODE + recipe)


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
        """Return which blobs' results of these sizes belong in the cache, and open it for them."""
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
        entry = self._cache and self._cache.get(_key(recipe), b"")
        if entry:
            cv2.cvtColor(entry.pixels().reshape(*canvas.shape[:2], 3), cv2.COLOR_RGB2RGBA, canvas)
        return bool(entry)

    def decoded(self, recipe: bytes, decode: Callable[[], Decoded]) -> Decoded:
        """Return what `decode` gives, which `recipe` defines. Call it only after `keeps`."""
        assert self._cache is not None
        with self._cache.reading():
            if entry := self._cache.get(key := _key(recipe), b""):
                shape, placement = msgspec.msgpack.decode(entry.facts)
                return Decoded(entry.pixels().reshape(shape), Placement(*placement))
            pixels, placement, _ = decoded = decode()
            self._cache.put(key, b"", msgspec.msgpack.encode((pixels.shape, placement)), pixels)
            return decoded

    def save(self, recipe: bytes, canvas: np.ndarray) -> None:
        if self._cache:
            self._cache.put(_key(recipe), b"", b"", cv2.cvtColor(canvas, cv2.COLOR_RGBA2RGB))
