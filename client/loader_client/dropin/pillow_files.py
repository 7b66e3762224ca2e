"""A file that Pillow has opened. Its pixels come from the cache, or are decoded once and kept."""

import contextlib
import functools
import io
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL
import simplejpeg
from PIL import Image, ImageFile, features

from loader_client.dropin import drawing, headers
from loader_client.dropin.fetch import THREAD, Fetch
from loader_client.dropin.origins import Origin
from loader_client.dropin.windows import Pixels, Window
from loader_server.kernels.records import SLACK
from loader_server.kernels.units import UNIT_HEIGHT, UNIT_WIDTH

# The forms in which a file's pixels are kept: in the block code, shrunk if the image is large; in
# that code at a large image's full size; as RGB rows; and in the file's own mode.
_BLOCKS, _LARGE_BLOCKS, _RGB, _OWN = _FORMS = b"b", b"l", b"r", b"o"
_LONGEST_SIDE = 768
# Only a class that this process has used is trusted, since a plugin may be missing here.
_CLASSES: dict[str, Any] = {}
_JPEG = "PIL.JpegImagePlugin.JpegImageFile"
PATHS = str, bytes, os.PathLike


@functools.cache
def _reader(loads_truncated: bool) -> bytes:
    """What decodes only under `LOAD_TRUNCATED_IMAGES` must never reach a reader without it."""
    return f"Pillow {PIL.__version__} {features.version('jpg')} {loads_truncated} ".encode()


_has_libjpeg_turbo = functools.cache(lambda: features.check_feature("libjpeg_turbo"))


class ChangedByDecoding(Exception):
    """The image's mode or size is not what its header said."""


class OpenedFile:
    """`source` is the path or stream that the user gave to `Image.open`, which is `real_open`."""

    def __init__(
        self, fetch: Fetch, origin: Origin, source: Any, real_open: Callable[..., Any]
    ) -> None:
        self.fetch, self._origin, self._real_open = fetch, origin, real_open
        self.stream = None if isinstance(source, PATHS) else source
        self._loads_truncated = bool(ImageFile.LOAD_TRUNCATED_IMAGES)
        self._reader = _reader(self._loads_truncated)
        self._image: Any = None
        self._own_stream: Any = None
        self._is_decoded = False
        self._entries: dict[bytes, Any] = {}
        self._made: dict[bytes, Pixels] = {}
        self._stored: list[bytes] = []
        self._exact: Pixels | None = None
        entry = next(filter(None, map(self._entry, _FORMS[0 if fetch.uses_blocks else 2 :])), None)
        self._is_known = entry is not None
        if entry:
            self.header = headers.unpacked(entry.facts)
        if entry and self.header.class_name in _CLASSES:
            Image._decompression_bomb_check(self.header.size)
        else:
            self._image = real_open(source)
            self.header = self.header if entry else headers.Header.of(self._image)
            _CLASSES[self.header.class_name] = type(self._image)
        self.real_class = _CLASSES[self.header.class_name]

    def _entry(self, form: bytes) -> Any:
        if form not in self._entries and THREAD.fetch is self.fetch:
            self._entries[form] = self._origin.lookup(self.fetch, self._reader + form)
        return self._entries.get(form)

    def _store(self, form: bytes, pixels: np.ndarray) -> None:
        is_ours = THREAD.fetch is self.fetch and self.fetch.cache is not None
        if is_ours and form not in self._stored and (facts := headers.packed(self.header)):
            self._stored.append(form)
            self._origin.store(self.fetch, self._reader + form, facts, pixels)

    @property
    def _is_stream_closed(self) -> bool:
        return getattr(self.stream, "closed", False)

    @property
    def is_as_opened(self) -> bool:
        """Whether Pillow would load the file now as it would have at its opening."""
        is_same_reader = self._loads_truncated == bool(ImageFile.LOAD_TRUNCATED_IMAGES)
        return is_same_reader and not self._is_stream_closed

    def take_real(self, is_loaded: bool) -> Any:
        """Return the real image in the state that the user's would have. It may lack its pixels."""
        is_jpeg = self.header.class_name == _JPEG
        image = self._decoded() if is_loaded and not is_jpeg else self._opened()
        self._image, self._is_decoded = None, False
        if is_loaded and is_jpeg:  # Decoding changes nothing else in a JPEG's state.
            image.tile = []
            image.__exit__(None, None, None)
        if self._is_stream_closed and self._own_stream is not None:
            self._own_stream.close()
        return image

    def release(self) -> None:
        """Close the file, if this object has opened it and has no pixels of it."""
        if self._image is not None and not self._is_decoded:
            self._image.__exit__(None, None, None)
            self._image = None

    def _opened(self) -> Any:
        if self._image is None:
            self._own_stream = self._origin.reopen()
            # Pillow leaves the user's stream open, so its twin must need no closing.
            is_twin = self.stream is not None and not self._is_stream_closed
            if is_twin:
                with self._own_stream as file:
                    self._own_stream = io.BytesIO(file.read())
            self._image = self._real_open(self._own_stream)
            self._image._exclusive_fp = not is_twin
        return self._image

    def _decoded(self) -> Any:
        image = self._opened()
        if not self._is_decoded:
            try:
                image.load()
                if (image.mode, image.size) != (self.header.mode, self.header.size):
                    raise ChangedByDecoding
            except BaseException:
                self.release()
                raise
            early = self.header.info
            late = {key: value for key, value in image.info.items() if early.get(key) != value}
            self.header, self._is_decoded = self.header._replace(late_info=late), True
        return image

    def check(self) -> None:
        """Raise unless the file is known to decode."""
        if not self._is_known:
            self._decoded()
        self.release()

    def own_image(self) -> Image.Image:
        """Return new pixels in the file's own mode, without their palette."""
        if entry := self._entry(_OWN):
            return Image.frombytes(self.header.mode, self.header.size, entry.pixels())
        image = self._decoded()
        self._store(_OWN, np.frombuffer(image.tobytes(), np.uint8))
        return image.copy()

    def rgb(self) -> Pixels:
        """Return the pixels to draw from. If blocks may serve, their use has yet to choose them."""
        if not (self.fetch.uses_blocks and self.real_class.format in ("JPEG", "MPO")):
            return self.exact_rgb()
        if not self._is_known:
            self._plain_rows()
        self.release()
        return Pixels(0, *self.header.size, 0, None)

    def with_blocks(self, window: Window) -> Window:
        """Give a window its pixels in the block code. A shrunk copy is never enlarged."""
        (width, height), (left, top, across, down) = self.header.size, window.box
        scale = min(_LONGEST_SIDE / max(width, height), 1)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        x, y = size[0] / width, size[1] / height
        if scale < 1 and (across * x < window.scaled[0] or down * y < window.scaled[1]):
            return window._replace(pixels=self._blocks(_LARGE_BLOCKS, width, height))
        box = left * x, top * y, across * x, down * y
        return Window(self._blocks(_BLOCKS, *size), box, *window[2:])

    def _blocks(self, form: bytes, width: int, height: int) -> Pixels:
        if form in self._made:
            return self._made[form]
        if entry := self._entry(form):
            units = -(-width // UNIT_WIDTH) * -(-height // UNIT_HEIGHT)
            return Pixels(entry.address, width, height, entry.size // units, entry)
        rows = self._plain_rows()
        if (width, height) != self.header.size:
            rows = drawing.drawn(Window.whole(rows).resized((width, height), "bicubic"))
        blocks = self._made[form] = drawing.blocks_of(rows)
        self._store(form, blocks.owner[:-SLACK])
        return blocks

    def exact_rgb(self) -> Pixels:
        pixels = self._plain_rows()
        if pixels.is_private:
            self._store(_RGB, pixels.rows())
        return pixels

    def _plain_rows(self) -> Pixels:
        if entry := self._entry(_RGB):
            self._exact = Pixels(entry.address, *self.header.size, 0, entry)
        elif self._exact is None:
            self._exact = self._decode_jpeg() or Pixels.copy_of(np.asarray(self._as_rgb()))
        self._is_known = True
        self.release()
        return self._exact

    def _as_rgb(self) -> Image.Image:
        image = self._decoded()
        return image if image.mode == "RGB" else image.convert("RGB")

    def _decode_jpeg(self) -> Pixels | None:
        """Decode a flawless JPEG with simplejpeg, which has the same library and is quicker."""
        is_plain = self.header.class_name == _JPEG and self.header.mode in ("RGB", "L")
        if is_plain and _has_libjpeg_turbo() and not self._is_decoded:
            pixels, stream = Pixels.empty(*self.header.size), self._opened().fp
            with contextlib.suppress(ValueError):
                stream.seek(0)
                self._origin = self._origin._replace(data=stream.read())
                rows = simplejpeg.decode_jpeg(self._origin.data, buffer=pixels.owner, strict=True)
                return pixels if rows.shape[1::-1] == self.header.size else None
        return None
