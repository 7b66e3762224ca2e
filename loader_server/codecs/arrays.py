"""Read files that hold arrays of any type, with any number of bands: `.npy`, and most TIFFs."""

import contextlib
import io
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from loader_client.protocol import limits
from loader_server.codecs.codec import BadImage
from loader_server.codecs.settings import Decoding

_TIFFS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ORIENTATION = 0x0112
# These are TIFF's numbers for grey and RGB, and for the two kinds of alpha.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_ALPHAS = (1, 2)
# An end of an array that is this short holds the bands, if the other two sides are longer.
_FEW_BANDS = 16


class ArrayFile(NamedTuple):
    """What a file says of its array.

    Attributes:
        shape: Its height, its width and its bands, as it is shown.
        alphas: Which of the bands are alpha.
        pages: How many images the file has. Only the first is read.
        load: It returns the values in that shape.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    alphas: tuple[int, ...]
    pages: int
    load: Callable[[], np.ndarray]


def is_npy(data: bytes) -> bool:
    return data.startswith(npy.MAGIC_PREFIX)


def open_array(data: bytes, decoding: Decoding) -> ArrayFile | None:
    """Return None for any other format and for an ordinary TIFF of 8 bits, which Pillow reads."""
    if is_npy(data):
        return _open_npy(data, decoding)
    return _open_tiff(data, decoding) if data.startswith(_TIFFS) else None


def band_axis(shape: tuple[int, ...], assumed: str) -> int:
    """Return whether the bands are the first or the last of three axes, or raise ValueError."""
    first, middle, last = shape
    if assumed:
        return 0 if assumed == "first" else 2
    if last <= 4 or first <= 4:
        return 2 if last <= 4 else 0
    if (first == middle) != (middle == last):
        return 2 if first == middle else 0
    if first > limits.BANDS or last <= _FEW_BANDS and last < min(first, middle):
        return 2
    if last > limits.BANDS or first <= _FEW_BANDS and first < min(middle, last):
        return 0
    raise ValueError(
        f"could have its bands first or last in its shape of {first} x {middle} x {last}. "
        "Pass --assume bands=first, or --assume bands=last"
    )


def _axes_of(shape: tuple[int, ...], decoding: Decoding) -> str:
    """Name the axes of a bare array as tifffile would. Leading ones are those of further pages."""
    try:
        is_band_first = len(shape) > 2 and not band_axis(shape[-3:], decoding.bands)
    except ValueError as error:
        raise BadImage("unclear bands", f"{error}.") from None
    return "YX" if len(shape) < 3 else ("SYX" if is_band_first else "YXS").rjust(len(shape), "I")


def _as_rows(values: np.ndarray, axes: str) -> np.ndarray:
    """Return the first page as H x W x C."""
    bands = "S" if "S" in axes else "C"
    kept = [axis for axis in axes if axis in f"YX{bands}"]
    page = values[tuple(slice(None) if axis in kept else 0 for axis in axes)]
    return np.atleast_3d(page.transpose([kept.index(x) for x in f"YX{bands}" if x in kept]))


def _alphas(bands: int, decoding: Decoding) -> tuple[int, ...]:
    return (bands - 1,) if decoding.alpha == "drop" and bands in (2, 4) else ()


def _open_npy(data: bytes, decoding: Decoding) -> ArrayFile:
    """Unlike `np.load`, this allocates nothing for a size that only the header states."""
    stream = io.BytesIO(data)
    try:
        is_old = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
        flat = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
        values = flat.reshape(shape, order="F" if is_fortran else "C")
    except Exception:  # The header is Python's syntax, whose parser raises errors of many types.
        message = "is cut short, or holds no plain array. Save an array of numbers."
        raise BadImage("unreadable image", message) from None
    if values.ndim < 2 or not values.size or math.prod(shape[:-3]) > 1:
        message = f"has the shape {shape}. Save H x W, H x W x C or C x H x W."
        raise BadImage("unreadable image", message)
    rows = _as_rows(values, _axes_of(shape, decoding))
    return ArrayFile(rows.shape, dtype, _alphas(rows.shape[2], decoding), 1, lambda: rows)


def _open_tiff(data: bytes, decoding: Decoding) -> ArrayFile | None:
    file, further, errors = _parse_tiff(data)
    series, page = file.series[0], file.series[0].keyframe
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return None
    # tifffile saves a bare array as pages, and notes its shape. Axes without a name are Q.
    is_bare = "Q" in series.axes and "S" not in series.axes
    axes = _axes_of(series.shape, decoding) if is_bare else series.axes
    orientation = int(page.tags.valueof(ORIENTATION, 1))

    def shown(values: np.ndarray) -> np.ndarray:
        return turned(_as_rows(values.reshape(series.shape), axes), orientation)

    shape = shown(np.broadcast_to(0, series.shape)).shape
    colours = page.samplesperpixel - len(page.extrasamples)
    is_dropped = decoding.alpha == "drop" and page.photometric == _RGB
    extras = enumerate(page.extrasamples, colours)
    alphas = tuple(band for band, kind in extras if kind in _ALPHAS or is_dropped)
    is_ordinary = shape[2] == page.samplesperpixel == colours + len(alphas) <= colours + 1
    is_ordinary &= not (file.is_bigtiff and file.byteorder == ">")  # Pillow opens no such file.
    if is_ordinary and series.dtype in (np.uint8, bool) and page.planarconfig == 1:
        return None
    if errors:
        raise ValueError(errors[0])

    def load() -> np.ndarray:
        with _complaints():
            return shown(series.asarray(maxworkers=1))

    pages = math.prod(series.shape) // math.prod(shape) + further
    return ArrayFile(shape, series.dtype, alphas or _alphas(shape[2], decoding), pages, load)


def _parse_tiff(data: bytes) -> tuple[Any, int, list[str]]:
    """Return the file, its further series that are no overviews or masks, and its errors."""
    import tifffile

    with _complaints() as errors:
        file = tifffile.TiffFile(io.BytesIO(data))
        pages = [series.keyframe for series in file.series[1:]]
    return file, sum(not (page.is_reduced or page.is_mask) for page in pages), errors


def has_further_pages(data: bytes) -> bool:
    file, further, _ = _parse_tiff(data)
    return len(file.series[0].pages) + further > 1


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    """Collect the errors that tifffile only logs. It reads a cut stack as a shorter one."""
    errors: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        yield errors
    finally:
        logger.removeFilter(note)


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of H x W values, with or without bands, under this EXIF orientation."""
    values = values.swapaxes(0, 1) if orientation > 4 else values
    down, across = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return values[:: -1 if down else 1, :: -1 if across else 1]
