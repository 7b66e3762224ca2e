"""Image files become RGB bytes or their exact values. Their content decides how."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from loader_client.protocol import limits, shortages
from loader_client.protocol.errors import LoaderError
from loader_server.codecs import arrays, bands, formats
from loader_server.codecs.arrays import ArrayFile
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Decoding

AS_TAGGED = Decoding()
_END_OF_IMAGE = b"\xff\xd9"
_AS_RGB = ("P", "PA", "CMYK", "YCbCr", "LAB", "RGBX")
# The most that decoding takes.
_DECODER_BYTES, _BYTES_A_PIXEL = 64 << 20, 16


@dataclass(frozen=True)
class ImageHeader:
    """What a file says of itself.

    `width` and `height` are as the image is shown. `plain_jpeg` is one that simplejpeg reads, and
    `mode` is Pillow's, or empty for an `ArrayFile`. `depth` is the bytes of a value, or 0 for an
    ordinary picture of 8 bits. `bands` counts the `alphas` too.
    """

    width: int
    height: int
    orientation: int
    lossy: bool
    plain_jpeg: bool
    mode: str
    depth: int
    bands: int
    alphas: tuple[int, ...]
    pages: int = 1

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def stored_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else self.size

    @property
    def colours(self) -> int:
        return self.bands - len(self.alphas)

    @property
    def is_wide_grey(self) -> bool:
        """Whether it has one channel of more than 8 bits."""
        return self.bands == 1 < self.depth


@contextlib.contextmanager
def _decoding(data: bytes, pixels: int = 0) -> Iterator[None]:
    """Turn whatever fails as a file is read into a BadImage."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BadImage, LoaderError):
        raise
    except Exception as error:  # The decoders raise errors of many types.
        raise _unreadable(error, data, pixels) from None


@contextlib.contextmanager
def _in_pillow(data: bytes) -> Iterator[Image.Image]:
    with _decoding(data):
        image = formats.open_image(data)
    with image, _decoding(data, image.width * image.height):
        _check_size(image.height, image.width)
        yield image


@contextlib.contextmanager
def _opened(data: bytes, decoding: Decoding = AS_TAGGED) -> Iterator[Image.Image | ArrayFile]:
    array = None
    if arrays.may_hold_one(data):
        with _decoding(data):
            array = arrays.open_array(data, decoding)
    if array is None:
        with _in_pillow(data) as image:
            yield image
        return
    _check_size(array.shape[0], array.shape[1], array.shape[2], array.pages)
    if array.dtype.kind not in "biuf":
        raise BadImage("unreadable image", f"holds {array.dtype}. Save real numbers.")
    with _decoding(data, math.prod(array.shape) * array.pages):
        yield array


def _check_size(height: int, width: int, band_count: int = 3, pages: int = 1) -> None:
    # Decoders and padding cost memory for each row and column, so a side has a limit too.
    if width * height > limits.IMAGE_PIXELS or max(width, height) > limits.IMAGE_SIDE:
        raise BadImage(
            "too large",
            f"has {width} x {height} pixels, past the limit of 200 megapixels, or of "
            f"{limits.IMAGE_SIDE:,} on a side. Shrink it.",
        )
    if band_count > limits.BANDS:
        raise BadImage(
            "too large", f"has {band_count} bands, past the limit of {limits.BANDS}. Save fewer."
        )
    if (count := width * height * band_count * pages) > limits.IMAGE_VALUES:
        raise BadImage(
            "too large",
            f"has {count:,} values, past the limit of {limits.IMAGE_VALUES:,}. Cut it into tiles.",
        )


def _unreadable(error: Exception, data: bytes, pixels: int) -> Exception:
    """Decoders report a failed allocation as they do damage, so see if the image would fit."""
    if shortage := shortages.stated_by(error):
        return shortage
    # WebP's decoder allocates the whole image before it tells its size.
    if not pixels and data[8:12] == b"WEBP":
        pixels = min(len(data) * 1000, limits.IMAGE_PIXELS)
    if not shortages.has_memory(_DECODER_BYTES + _BYTES_A_PIXEL * pixels):
        return shortages.Shortage(shortages.Resource.MEMORY)
    if isinstance(error, Image.UnidentifiedImageError):
        reason = "is no image that can be read" if data else "is empty"
        if data.startswith(b"\xff\xd8"):
            reason = "is a JPEG that cannot be read: damaged, or of 12 bits"
    else:
        reason = f"is cut short or damaged ({error})"
    return BadImage("unreadable image", f"{reason}. Replace it.")


def _orientation(image: Image.Image, decoding: Decoding) -> int:
    # Pillow turns a TIFF as it loads it, and would decode a whole PNG to look for the tag.
    if image.format == "TIFF" or "exif" not in image.info or decoding.exif == "ignore":
        return 1
    try:
        tag = image.getexif().get(arrays.ORIENTATION)
    except Exception:  # Damaged metadata leaves the pixels good.
        return 1
    return tag if type(tag) is int and 1 <= tag <= 8 else 1


def _depth(image: Image.Image, data: bytes) -> int:
    if image.mode == "F":
        return 4
    return 2 if image.mode.startswith("I") or formats.top_of(image, data) > 255 else 0


def _bands(image: Image.Image, data: bytes) -> int:
    """Return how many bands `_stored` gives, where palettes and CMYK count as RGB."""
    if image.format == "PNG" and data[24:26] == b"\x10\x04":  # Pillow opens it as RGBA.
        return 2
    if formats.COLOUR_PFM.match(data) or image.mode in _AS_RGB:
        return 3
    return len(image.getbands())


def read_header(data: bytes, decoding: Decoding = AS_TAGGED) -> ImageHeader:
    with _opened(data, decoding) as image:
        if isinstance(image, ArrayFile):
            (height, width, count), dtype, alphas, pages, _ = image
            return ImageHeader(
                width, height, 1, False, False, "", dtype.itemsize, count, alphas, pages
            )
        orientation, (width, height) = _orientation(image, decoding), image.size
        is_jpeg = image.format in ("JPEG", "MPO")
        lossy_webp = image.format == "WEBP" and b"VP8L" not in data[:64]
        lossy = is_jpeg or lossy_webp or image.format in ("AVIF", "HEIF")
        mode, depth, count = image.mode, _depth(image, data), _bands(image, data)
    if orientation > 4:
        width, height = height, width
    is_plain, alphas = is_jpeg and mode in ("RGB", "L"), (count - 1,) if count in (2, 4) else ()
    return ImageHeader(width, height, orientation, lossy, is_plain, mode, depth, count, alphas)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return pixels
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if flip is None else cv2.flip(pixels, flip)


def reduction_for(shrink: float) -> int:
    """By how much a JPEG may be decoded smaller, when it is then shrunk by this much in all.

    A good part of the shrink is left to the real filter: DCT scaling alone is too coarse.
    """
    return next((factor for factor in (8, 4, 2) if shrink >= factor * 1.5), 1)


def decode_jpeg(
    data: bytes | np.ndarray,
    size: tuple[int, int],
    orientation: int,
    reduction: int,
    buffer: np.ndarray | None = None,
    strict: bool = False,
) -> tuple[np.ndarray, float, float, float]:
    """Upright pixels at 1/reduction, with their scale, and their shift in x and y."""
    stored = size[::-1] if orientation > 4 else size
    if min(stored) < 64:
        reduction = 1
    least = [-(-side // reduction) for side in stored]
    pixels = simplejpeg.decode_jpeg(
        data, min_width=least[0], min_height=least[1], buffer=buffer, strict=strict
    )
    pixels = upright(pixels, orientation)
    # The last row and column are rounded up, and a flip brings them to the front.
    shift_x = pixels.shape[1] - size[0] / reduction if orientation in (2, 3, 6, 7) else 0.0
    shift_y = pixels.shape[0] - size[1] / reduction if orientation in (3, 4, 7, 8) else 0.0
    return pixels, 1 / reduction, shift_x, shift_y


def with_end_marker(data: bytes) -> bytes:
    return data if data.endswith(_END_OF_IMAGE) else data + _END_OF_IMAGE


def decode(data: bytes) -> np.ndarray:
    """Return a file of any format, upright and at full size. One that is cut is a BadImage."""
    return upright(decode_noting(data)[0], read_header(data).orientation)


def decode_noting(data: bytes) -> tuple[np.ndarray, dict[str, int]]:
    """Return 8-bit RGB pixels as they are stored, and the facts of what those leave out.

    The facts are further `pages`, and a picture that is `only_alpha`.
    """
    with _in_pillow(data) as image:
        if image.mode.startswith(("I", "F")):  # A store of format 2 may have kept such a file.
            values = decode_bands(data, AS_TAGGED)
            return bands.as_rgb(values if image.mode == "F" else values.astype("u2")), {}
        if image.format == "PNG" and image.mode == "RGB" and data[24] == 8:
            plain = np.frombuffer(formats.without_metadata(data), np.uint8)
            quick = cv2.imdecode(plain, cv2.IMREAD_UNCHANGED)
            if quick is not None and quick.ndim == 3:
                return cv2.cvtColor(quick, cv2.COLOR_BGR2RGB), {}
        rgb, facts = np.asarray(image if image.mode == "RGB" else image.convert("RGB")), {}
        if image.has_transparency_data and is_uniform(rgb):
            facts["only_alpha"] = int(not is_uniform(np.asarray(image.convert("RGBA"))))
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            facts["pages"] = int(arrays.has_further_pages(data))
        return rgb, facts


def is_uniform(pixels: np.ndarray) -> bool:
    return all((part == pixels[0, 0]).all() for part in (pixels[::16, ::16], pixels))


def _deep_colours(image: Image.Image, data: bytes) -> np.ndarray:
    """Pillow keeps only 8 bits of colours. Fewer than 16 are scaled up, as it does with grey."""
    top = formats.top_of(image, data)
    if image.format == "JPEG2000":
        from imagecodecs import jpeg2k_decode

        return np.asarray(jpeg2k_decode(data)) * (65536 // (top + 1))
    if image.format == "PNG":
        image.load()  # Pillow tells of damage.
    plain = np.frombuffer(formats.without_metadata(data), np.uint8)
    order = [0, 3] if _bands(image, data) == 2 else [2, 1, 0, 3][: len(image.mode)]
    values = np.asarray(cv2.imdecode(plain, cv2.IMREAD_UNCHANGED))[..., order]
    return values if top == 65535 else np.rint(values * (65535 / top)).astype(np.uint16)


def _stored(image: Image.Image | ArrayFile, data: bytes) -> np.ndarray:
    """Return the values as H x W x C, in this machine's byte order. A palette is not applied."""
    if isinstance(image, ArrayFile):
        values = image.load()
    elif header := formats.COLOUR_PFM.match(data):
        dtype = "<f4" if header["sign"] else ">f4"
        flat = np.frombuffer(data, dtype, image.width * image.height * 3, header.end())
        values = flat.reshape(image.height, image.width, 3)[::-1]
    elif len(image.getbands()) > 1 and _depth(image, data):
        values = _deep_colours(image, data)
    else:
        values = np.atleast_3d(np.asarray(image, np.uint16 if image.mode == "I" else None))
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def decode_bands(data: bytes, decoding: Decoding) -> np.ndarray:
    """Return all bands as H x W x C, in their own type. No EXIF rotation is applied."""
    with _opened(data, decoding) as image:
        if isinstance(image, Image.Image) and image.mode in (*_AS_RGB, "1"):
            return np.atleast_3d(np.asarray(image.convert("L" if image.mode == "1" else "RGB")))
        return _stored(image, data)


def palette_of(data: bytes) -> np.ndarray:
    """Return each index's colour as 0xRRGGBB."""
    with _in_pillow(data) as image:
        palette = image.getpalette() or []
    return np.array(palette + [0] * 768)[:768].reshape(256, 3) @ (1 << 16, 1 << 8, 1)


def decode_values(data: bytes, white: int = 255) -> np.ndarray:
    """Return a palette's indices, or else the stored values, with channels if those differ.

    No EXIF rotation is applied. `white` is the value of a 1-bit file's set pixels.
    """
    with _opened(data) as image:
        values = _stored(image, data)
        if isinstance(image, ArrayFile):
            values = np.delete(values, image.alphas, axis=2)
        else:
            values = values[..., : 3 if values.shape[2] > 2 else 1]
            if image.format == "PNG" and image.mode == "L" and data[24] in (2, 4):
                values = values // (255 // (2 ** data[24] - 1))
    if values.dtype == bool:
        values = np.where(values, white, 0).astype(np.uint8)
    is_plane = values.shape[2] == 1 or (values == values[..., :1]).all()
    return np.ascontiguousarray(values[..., 0] if is_plane else values)


def decode_mask(data: bytes, white: int = 255) -> np.ndarray:
    """Return what `decode_values` does, in uint8 or int32."""
    values = decode_values(data, white)
    fits = values.itemsize < 4 or values.min() >= -(2**31) and values.max() < 2**31
    if not fits or values.dtype.kind == "f" and (values % 1).any():
        raise BadImage("bad mask", "has values that are no whole numbers. Save class indices.")
    is_narrow = values.dtype == np.uint8 or values.min() >= 0 and values.max() < 256
    return values.astype(np.uint8 if is_narrow else np.int32, copy=False)


def is_grey(pixels: np.ndarray) -> bool:
    """Whether RGB pixels have no colour. A few of them usually tell."""
    return all(
        np.array_equal(part[..., :2], part[..., 1:]) for part in (pixels[::16, ::16], pixels)
    )
