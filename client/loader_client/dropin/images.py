"""Stand-ins for Pillow's images, which record their geometry and have no pixels yet.

Pillow's own code reaches pixels only through the property `im`. So any call that is not recorded
here draws the image by reading that, and goes on as usual.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from loader_client.dropin import drawing, readers
from loader_client.dropin.drawing import RgbPixels, Window
from loader_client.dropin.fetch import Fetch, Sighting, disguised, set_class
from loader_client.dropin.pillow_files import PATHS, OpenedFile

_FILTERS = {None: "bicubic", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# Pillow's numbers for the mirrors and the half turn, and whether each flips across and down.
_MIRRORS = {0: (True, False), 1: (False, True), 3: (True, True)}
_NUMBERS = int, float, np.integer, np.floating
_BLANK = vars(Image.Image()) | {"_mode": "RGB", "_window": None, "_file": None, "_sighting": None}
_OUR_STATE = "_window", "_file", "_sighting", "_is_loaded", "_has_exited"


def _are(values: Any, count: int, kinds: Any) -> bool:
    """Return whether `values` is a tuple or a list of `count` instances of `kinds`."""
    is_sequence = isinstance(values, (tuple, list)) and len(values) == count
    return is_sequence and all(map(isinstance, values, (kinds,) * count))


class _PixelAccess:
    """What `load` returns. Most callers drop it, so the image is drawn only when it is used."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    @functools.cached_property
    def _real(self) -> Any:
        self._image.getim()
        return self._image.load()

    def __getitem__(self, point: object) -> object:
        return self._real[point]

    def __setitem__(self, point: object, colour: object) -> None:
        self._real[point] = colour

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)


class DeferredImage(Image.Image):
    """An image that is drawn when it is touched. `_im` is None until then.

    An RGB image is drawn from `_window`. Any other is the whole of its file, and records only its
    copies and its conversion to RGB.
    """

    _real_class: Any
    _window: Any
    _file: OpenedFile
    _sighting: Sighting
    _is_loaded = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._real_class

    @property
    def im(self) -> Any:
        if self._im is None:
            self._sighting.note_early("Image.im")
            self._draw()
        return Image.Image.im.fget(self)  # type: ignore[attr-defined]

    @im.setter
    def im(self, core: Any) -> None:
        self._im = core

    @property
    def palette(self) -> Any:
        if self._im is None and self._mode != "RGB" and self._file.header.palette:
            if self._is_loaded:
                self.getim()
            else:
                self._make_real("palette")
        return self.__dict__["palette"]

    @palette.setter
    def palette(self, palette: Any) -> None:
        self._make_real("palette").palette = palette

    def _load(self, as_rgb: bool = False) -> bool:
        """Fetch the pixels that are needed, and return whether this is still a stand-in."""
        if self._window is None and (as_rgb or self._mode == "RGB"):
            self._window = Window.whole(self._file.rgb())
        return True

    def _draw(self) -> None:
        """Give the image its pixels. It stays a stand-in, unless its file fails to decode."""
        if self._load() and self._mode == "RGB":
            self._im = self._drawn().im
        elif isinstance(self, DeferredImage):
            self._im = self._file.own_image().im
            self.__dict__["palette"] = self._file.header.new_palette()
        self.load()

    def _levels(self) -> np.ndarray:
        window = self._window
        if not window.pixels.address:
            window = window._replace(pixels=self._file.exact_rgb())
        return drawing.levels_of(window)

    def _drawn(self) -> Image.Image:
        return Image.frombytes("RGB", self._size, np.ascontiguousarray(self._levels()).data)

    def _realize(self) -> None:
        """Become the real image, in place."""
        if isinstance(self, DeferredImage):
            if self._im is None:
                self._draw()
            self._become_real()

    def _become_real(self) -> None:
        set_class(self, self._real_class)
        for name in _OUR_STATE:
            self.__dict__.pop(name, None)

    def _make_real(self, name: str) -> Any:
        self._sighting.note_early(f"Image.{name}")
        self._realize()
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._make_real("__reduce_ex__").__reduce_ex__(protocol)

    def pending(self) -> Window | None:
        """Return the window, if this is an RGB image that is yet to be drawn."""
        is_pending = self._im is None and self._mode == "RGB" and self._load()
        return self._window if is_pending else None

    def with_pixels(self, window: Window) -> Window:
        """Return the window with the block code in place of a placeholder, if it has one."""
        return window if window.pixels.address else self._file.with_blocks(window)

    def _derive(self, window: Window | None) -> Image.Image:
        image = object.__new__(_DERIVED)
        image.__dict__ = _BLANK.copy()
        image._size, image.info = window.part[2:] if window else self._size, self.info.copy()
        image._window, image._file, image._sighting = window, self._file, self._sighting
        self._file.fetch.stand_ins.append(weakref.ref(image))
        return image

    def _replay(self, name: str, *args: object) -> Image.Image:
        """Let Pillow itself do what a window cannot hold, and go on recording from its result."""
        result = getattr(self._drawn(), name)(*args)
        if 0 in result.size:
            result.info = self.info.copy()
            return result
        return self._derive(Window.whole(RgbPixels.copy_of(np.asarray(result))))

    def load(self) -> Any:
        return _PixelAccess(self) if self._im is None else Image.Image.load(self)

    def tobytes(self, *args: Any, **kwargs: Any) -> bytes:
        """Give numpy, which reads an image through this, the levels without a copy by Pillow."""
        if args or kwargs or not self.pending():
            return Image.Image.tobytes(self, *args, **kwargs)
        self._sighting.note_early("numpy or Image.tobytes")
        return self._levels().tobytes()

    def copy(self) -> Image.Image:
        if window := self.pending():
            return self._derive(window)
        if not (isinstance(self, DeferredImage) and self._im is None and self._load()):
            return Image.Image.copy(self)
        image: Any = self._derive(None)
        image._mode = self._mode
        return image

    __copy__ = copy

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        is_plain = self._mode == "RGB" or "transparency" not in self.info
        is_plain = is_plain and mode == "RGB" and not (args or kwargs)
        if is_plain and self._im is None and self._load(as_rgb=True):
            return self._derive(self._window)
        return Image.Image.convert(self, mode, *args, **kwargs)

    def crop(self, box: Any = None) -> Image.Image:
        if not (window := self.pending()):
            return Image.Image.crop(self, box)
        if _are(box, 4, _NUMBERS):
            left, top, right, bottom = map(round, box)
            if 0 <= left < right <= self._size[0] and 0 <= top < bottom <= self._size[1]:
                return self._derive(window.cropped(left, top, right, bottom))
        return self.copy() if box is None else self._replay("crop", box)

    def resize(
        self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
    ) -> Image.Image:
        if not (window := self.pending()):
            return Image.Image.resize(self, size, resample, box, reducing_gap)
        filter = _FILTERS.get(resample) if resample is None or isinstance(resample, int) else None
        is_plain = box is None and reducing_gap is None and _are(size, 2, (int, np.integer))
        if not (filter and is_plain and min(size) > 0):
            return self._replay("resize", size, resample, box, reducing_gap)
        return self._resized(window, size, filter)

    def _resized(self, window: Window, size: Any, filter: str) -> Image.Image:
        if (size := (int(size[0]), int(size[1]))) == window.size:
            return self._derive(window)
        if window.filter:
            window = Window.whole(drawing.drawn(window))
        return self._derive(self.with_pixels(window.resized(size, filter)))

    def transpose(self, method: Any) -> Image.Image:
        if not (window := self.pending()):
            return Image.Image.transpose(self, method)
        if isinstance(method, int) and method in _MIRRORS:
            return self._derive(window.mirrored(*_MIRRORS[method]))
        return self._replay("transpose", method)


class DeferredFile(DeferredImage):
    """What `Image.open` returns. It really opens its file for all that is particular to a format.

    It loads when Pillow's would, so a damaged file raises its error at the same call.
    """

    _is_loaded = _has_exited = False

    def _load(self, as_rgb: bool = False) -> bool:
        """Make sure that the file decodes. If not, become the real image and return False."""
        file = self._file
        if not self._is_loaded and (self._has_exited or not file.is_as_opened()):
            self._realize()
            return False
        try:
            super()._load(as_rgb)
            if self._window is None:
                file.check()
        except Exception:  # The real image then raises the same from the user's own call.
            self._sighting.note_early("a file that does not decode as its header says")
            self._realize()
            return False
        if not self._is_loaded:
            self.info.update(file.header.late_info)
            self._is_loaded, self._readonly = True, 0
        return True

    def load(self) -> Any:
        if self._im is None and not self._load():
            return self.load()
        return super().load()

    def _realize(self) -> None:
        """Take over the state of the real image. Pixels that were loaded remain ours."""
        if not isinstance(self, DeferredFile):
            return
        if self._is_loaded and self._im is None:
            self._draw()
        has_exited = self._has_exited
        try:
            real = vars(self._file.take_real(self._is_loaded))
        except OSError:
            if not (self._is_loaded or has_exited):
                raise
            real = {"tile": [], "fp": None}  # The file is gone, and with it what its format adds.
        ours = {name: value for name, value in self.__dict__.items() if value is not None}
        self.__dict__.update(real | ours)
        self._become_real()
        if has_exited:
            self.__exit__(None, None, None)

    def __getattr__(self, name: str) -> Any:
        if f" {name} " in self._file.header.attributes:
            return getattr(self._make_real(name), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def getexif(self) -> Image.Exif:
        if " tag_v2 " in self._file.header.attributes:  # A TIFF reads its EXIF from the file.
            return self._make_real("getexif").getexif()
        return self._real_class.getexif(self)

    def __exit__(self, *error: object) -> None:
        self._has_exited = True
        self._file.release()

    def close(self) -> None:
        self.__exit__()
        if self._file.stream is not None and not self._is_loaded:
            self._file.stream.close()
        Image.Image.close(self)


def _reopening(name: str) -> property:
    return property(
        lambda self: getattr(self._make_real(name), name),
        lambda self, value: setattr(self._make_real(name), name, value),
    )


@functools.cache
def _class_for(real: type) -> Any:
    """Return a format's stand-in, which reopens its file for what the format adds, as `seek`."""
    added = {name for base in real.__mro__[:-2] for name in vars(base)}
    kept = {"format", "format_description", "_abc_impl", *vars(DeferredImage), *vars(DeferredFile)}
    names = [name for name in added - kept if not name.startswith("__")]
    return disguised(DeferredFile, real, **{name: _reopening(name) for name in names})


_DERIVED = disguised(DeferredImage, Image.Image)


def open(
    fetch: Fetch, real_open: Callable[..., Any], fp: Any, mode: str = "r", formats: Any = None
) -> Any:
    """Run in place of `PIL.Image.open`, under its name for the error of a wrong call."""
    is_path, origin = isinstance(fp, PATHS), None
    if mode == "r" and formats is None:
        origin = readers.of_file(fp) if is_path else readers.of_stream(fetch, fp)
    if origin is None or not fetch.can_draw():
        return real_open(fp, mode, formats)
    file = OpenedFile(fetch, origin, fp, real_open)
    image, header = object.__new__(_class_for(file.real_class)), file.header
    image.__dict__ = _BLANK.copy()
    image._mode, image._size, image.info = header.mode, header.size, header.info.copy()
    image._readonly, image.filename = 1, os.fspath(fp) if is_path else ""
    image._file, image._sighting = file, Sighting()
    fetch.count_image(image._sighting)
    fetch.stand_ins.append(weakref.ref(image))
    return image
