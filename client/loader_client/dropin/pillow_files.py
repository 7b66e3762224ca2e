"""A file that Pillow has opened. Its pixels come from the cache, or are decoded once and kept."""

import contextlib
import functools
import io
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np
import PIL
import simplejpeg
from PIL import Image, ImageFile, ImagePalette, PngImagePlugin, TiffImagePlugin, features

from loader_client.dropin import drawing
from loader_client.dropin.drawing import RgbPixels, Window
from loader_client.dropin.fetch import THREAD, Fetch
from loader_client.dropin.readers import Origin
from loader_server.kernels.records import SLACK, UNIT_HEIGHT, UNIT_WIDTH

PATHS = str, bytes, os.PathLike
# The forms in which a file's pixels are kept: in the block code, shrunk if the image is large; in
# that code at a large image's full size; as RGB rows; and in the file's own mode.
_BLOCKS, _LARGE_BLOCKS, _RGB, _OWN = _FORMS = b"b", b"l", b"r", b"o"
_LONGEST_SIDE = 768
# Only a class that this process has used is trusted, since a plugin may be missing here.
_CLASSES: dict[str, Any] = {}
_JPEG = "PIL.JpegImagePlugin.JpegImageFile"
# The classes of Pillow's that a header's `info` may hold, by their codes in the cache.
_RATIONAL, _TEXT = _INFO_CLASSES = TiffImagePlugin.IFDRational, PngImagePlugin.iTXt
_has_libjpeg_turbo = functools.cache(lambda: features.check_feature("libjpeg_turbo"))


@functools.cache
def _reader(loads_truncated: bool) -> bytes:
    """Return the start of the cache's keys. A strict reader must not get a truncated image."""
    return f"Pillow {PIL.__version__} {features.version('jpg')} {loads_truncated} ".encode()


class Header(NamedTuple):
    """What Pillow knows of a file before it decodes it. The cache keeps it with the pixels."""

    class_name: str
    attributes: str  # The names of all the image's attributes, with a space around each.
    mode: str
    size: tuple[int, int]
    palette: tuple[str, str | None, bytes] | None
    info: dict[Any, Any]
    late_info: dict[Any, Any]  # What decoding adds to `info`, such as a PNG's last chunks.

    @classmethod
    def of(cls, image: Image.Image) -> "Header":
        kind, names, colours = type(image), f" {' '.join(vars(image))} ", image.palette
        palette = (colours.mode, colours.rawmode, bytes(colours.palette)) if colours else None
        class_name = f"{kind.__module__}.{kind.__qualname__}"
        return cls(class_name, names, image.mode, image.size, palette, image.info.copy(), {})

    def new_palette(self) -> ImagePalette.ImagePalette | None:
        if self.palette is None:
            return None
        palette = ImagePalette.ImagePalette(self.palette[0], self.palette[2])
        palette.rawmode, palette.dirty = self.palette[1], 1
        return palette


def _extension_of(value: Any) -> Any:
    if type(value) is _RATIONAL:
        return msgpack.ExtType(0, _pack((value.numerator, value.denominator)))
    if type(value) is _TEXT:
        return msgpack.ExtType(1, _pack((str(value), value.lang, value.tkey)))
    if type(value) in (tuple, Header):
        return list(value)
    raise TypeError


def _value_of(code: int, data: bytes) -> Any:
    return _INFO_CLASSES[code](*_unpack(data))


_pack = functools.partial(msgpack.packb, default=_extension_of, strict_types=True)
_unpack = functools.partial(msgpack.unpackb, ext_hook=_value_of, use_list=False, strict_map_key=0)


class OpenedFile:
    """The path or stream that the user gave to `Image.open`. `real_open` is Pillow's function."""

    _image: Any = None  # The real image, while it is open.
    _own_stream: Any = None
    _is_decoded = False

    def __init__(
        self, fetch: Fetch, origin: Origin, source: Any, real_open: Callable[..., Any]
    ) -> None:
        self.fetch, self._origin, self._real_open = fetch, origin, real_open
        self.stream = None if isinstance(source, PATHS) else source
        self._reader = _reader(bool(ImageFile.LOAD_TRUNCATED_IMAGES))
        # The forms that were looked up in the cache, those in hand, and those offered to the cache.
        self._entries: dict[bytes, Any] = {}
        self._pixels: dict[bytes, RgbPixels] = {}
        self._stored: list[bytes] = []
        for form in _FORMS if fetch.uses_blocks else (_RGB, _OWN):
            if entry := self._entry(form):
                self.header = Header._make(_unpack(entry.facts))
                break
        self._is_known_to_decode = entry is not None
        if entry and self.header.class_name in _CLASSES:
            Image._decompression_bomb_check(self.header.size)
        else:
            self._image = real_open(source)
            self.header = self.header if entry else Header.of(self._image)
            _CLASSES[self.header.class_name] = type(self._image)
        self.real_class = _CLASSES[self.header.class_name]

    def _entry(self, form: bytes) -> Any:
        if form not in self._entries and THREAD.fetch is self.fetch:
            self._entries[form] = self._origin.lookup(self.fetch, self._reader + form)
        return self._entries.get(form)

    def _store(self, form: bytes, pixels: np.ndarray) -> None:
        """Offer pixels to the cache, unless their header would not come back as it is."""
        if THREAD.fetch is self.fetch and self.fetch.cache and form not in self._stored:
            self._stored.append(form)
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                if _unpack(facts := _pack(self.header)) == self.header:
                    self._origin.store(self.fetch, self._reader + form, facts, pixels)

    def is_as_opened(self) -> bool:
        """Return whether Pillow would load the file now as it would have at its opening."""
        is_same_reader = self._reader == _reader(bool(ImageFile.LOAD_TRUNCATED_IMAGES))
        return is_same_reader and not getattr(self.stream, "closed", False)

    def take_real(self, is_loaded: bool) -> Any:
        """Return the real image in the state that the user's would have. It may lack its pixels."""
        is_jpeg = self.header.class_name == _JPEG
        image = self._decoded() if is_loaded and not is_jpeg else self._opened()
        self._image, self._is_decoded = None, False
        if is_loaded and is_jpeg:  # Decoding changes nothing else in a JPEG's state.
            image.tile = []
            image.__exit__(None, None, None)
        if getattr(self.stream, "closed", False) and self._own_stream is not None:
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
            if is_twin := self.stream is not None and not getattr(self.stream, "closed", False):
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
                    raise ValueError("the image's mode or size is not what its header says")
            except BaseException:
                self.release()
                raise
            early = self.header.info
            late = {key: value for key, value in image.info.items() if early.get(key) != value}
            self.header, self._is_decoded = self.header._replace(late_info=late), True
        return image

    def check(self) -> None:
        """Raise unless the file is known to decode."""
        if not self._is_known_to_decode:
            self._decoded()
        self.release()

    def own_image(self) -> Image.Image:
        """Return new pixels in the file's own mode, without their palette."""
        if entry := self._entry(_OWN):
            return Image.frombytes(self.header.mode, self.header.size, entry.pixels())
        image = self._decoded()
        self._store(_OWN, np.frombuffer(image.tobytes(), np.uint8))
        return image.copy()

    def rgb(self) -> RgbPixels:
        """Return the pixels to draw from, or a placeholder if a later resize may choose blocks."""
        if not (self.fetch.uses_blocks and self.real_class.format in ("JPEG", "MPO")):
            return self.exact_rgb()
        if not self._is_known_to_decode:
            self._plain_rows()
        self.release()
        return RgbPixels(0, *self.header.size, 0, None)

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

    def _blocks(self, form: bytes, width: int, height: int) -> RgbPixels:
        if entry := self._entry(form):
            units = -(-width // UNIT_WIDTH) * -(-height // UNIT_HEIGHT)
            return RgbPixels(entry.address, width, height, entry.size // units, entry)
        if form not in self._pixels:
            rows = self._plain_rows()
            if (width, height) != self.header.size:
                rows = drawing.drawn(Window.whole(rows).resized((width, height), "bicubic"))
            self._pixels[form] = drawing.blocks_of(rows)
            self._store(form, self._pixels[form].owner[:-SLACK])
        return self._pixels[form]

    def exact_rgb(self) -> RgbPixels:
        if (pixels := self._plain_rows()).is_private:
            self._store(_RGB, pixels.rows())
        return pixels

    def _plain_rows(self) -> RgbPixels:
        if entry := self._entry(_RGB):
            self._pixels[_RGB] = RgbPixels(entry.address, *self.header.size, 0, entry)
        elif _RGB not in self._pixels:
            self._pixels[_RGB] = self._decode_rgb()
        self._is_known_to_decode = True
        self.release()
        return self._pixels[_RGB]

    def _decode_rgb(self) -> RgbPixels:
        """Decode the file. For a flawless JPEG, simplejpeg has the same library and is quicker."""
        is_plain = self.header.class_name == _JPEG and self.header.mode in ("RGB", "L")
        if is_plain and _has_libjpeg_turbo() and not self._is_decoded:
            pixels, stream = RgbPixels.empty(*self.header.size), self._opened().fp
            with contextlib.suppress(ValueError):
                stream.seek(0)
                self._origin = self._origin._replace(data=stream.read())
                rows = simplejpeg.decode_jpeg(self._origin.data, buffer=pixels.owner, strict=True)
                if rows.shape[1::-1] == self.header.size:
                    return pixels
        image = self._decoded()
        return RgbPixels.copy_of(np.asarray(image if image.mode == "RGB" else image.convert("RGB")))
