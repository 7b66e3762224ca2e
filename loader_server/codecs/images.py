"""Decode image files to RGB bytes, or to their exact values. Their content decides how.

Pillow's settings and plugins are left as they are, since the caller may be the user's process.
"""

import contextlib
import io
import math
import re
import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from loader_client.protocol import limits, shortages
from loader_client.protocol.errors import LoaderError
from loader_server.codecs import arrays, bands, jpeg
from loader_server.codecs.arrays import ArrayFile
from loader_server.codecs.codec import BadImage
from loader_server.codecs.settings import Decoding
from loader_server.messages import lacking_extra

Facts = dict[str, int]
AS_TAGGED = Decoding()
# Pillow would hand EPS to Ghostscript, so it is told which formats to try.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_HEIC = re.compile(rb"(?s).{4}ftyp.{0,28}(hei[cxms]|hev[cx])")
_PNG, _PNG_METADATA = b"\x89PNG\r\n\x1a\n", (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
# Pillow looks for an orientation in the chunks that start so. Neither is compressed.
_PNG_ORIENTATIONS = (b"tEXtexif\0", b"iTXtXML:com.adobe.xmp\0\0")
_COLOUR_PPM = re.compile(rb"P[36](?:(?:\s|#[^\n]*\n)++(?P<top>\d{1,9})){3}")
_COLOUR_PFM = re.compile(rb"PF\s+\d+\s+\d+\s+(?P<sign>-?)\S+\s")
_AS_RGB = ("P", "PA", "CMYK", "YCbCr", "LAB", "RGBX")
# Decoding takes at most this much memory.
_DECODER_BYTES, _BYTES_A_PIXEL = 64 << 20, 16


@dataclass(frozen=True)
class ImageHeader:
    """What a file says of itself. Its width and height are as the image is shown.

    Attributes:
        bands: This count includes the `alphas`.
        depth: The bytes of a value, or 0 for an ordinary picture of 8 bits.
        mode: Pillow's mode, or nothing for an `ArrayFile`.
        plain_jpeg: Whether simplejpeg reads it.
    """

    width: int
    height: int
    bands: int
    alphas: tuple[int, ...] = ()
    depth: int = 0
    mode: str = ""
    orientation: int = 1
    lossy: bool = False
    plain_jpeg: bool = False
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
        return self.bands == 1 < self.depth


@contextlib.contextmanager
def _decoding(data: bytes, pixels: int = 0) -> Iterator[None]:
    """Turn whatever fails as a file is read into a BadImage, unless memory is short."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BadImage, LoaderError):
        raise
    except Exception as error:  # The decoders raise errors of many types.
        if shortage := shortages.stated_by(error):
            raise shortage from None
        # WebP's decoder allocates the whole image before it tells its size.
        if not pixels and data[8:12] == b"WEBP":
            pixels = min(len(data) * 1000, limits.IMAGE_PIXELS)
        # Decoders report a failed allocation as they do damage.
        if not shortages.has_memory(_DECODER_BYTES + _BYTES_A_PIXEL * pixels):
            raise shortages.Shortage(shortages.Resource.MEMORY) from None
        reason = "is no image that can be read" if data else "is empty"
        if not isinstance(error, Image.UnidentifiedImageError):
            reason = f"is cut short or damaged ({error})"
        elif data.startswith(b"\xff\xd8"):
            reason = "is a JPEG that cannot be read: damaged, or of 12 bits"
        raise BadImage("unreadable image", f"{reason}. Replace it.") from None


def _open_image(data: bytes) -> Image.Image:
    """Return the image before it is decoded. Of a colour PFM, only the header may be used."""
    if _HEIC.match(data):  # libheif rotates it, and the plugin then resets its orientation.
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise lacking_extra("A HEIC image", "heic") from None
        return HeifImageFile(io.BytesIO(data))
    data = b"Pf" + data[2:] if _COLOUR_PFM.match(data) else _without_metadata(data)
    Image.init()
    users_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # We have our own.
    try:
        return Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    finally:
        Image.MAX_IMAGE_PIXELS = users_limit


def _without_metadata(data: bytes) -> bytes:
    """Cut a PNG's texts and colour profile, which Pillow inflates, or refuses if they are large."""
    kept, start, chunk = [], 0, len(_PNG)
    while data.startswith(_PNG) and chunk < len(data):
        end = chunk + 12 + int.from_bytes(data[chunk : chunk + 4])
        is_needed = end - chunk < 1 << 20 and data.startswith(_PNG_ORIENTATIONS, chunk + 4)
        if data.startswith(_PNG_METADATA, chunk + 4) and not is_needed:
            kept.append(data[start:chunk])
            start = end
        chunk = end
    return b"".join([*kept, data[start:]])


@contextlib.contextmanager
def _in_pillow(data: bytes) -> Iterator[Image.Image]:
    with _decoding(data):
        image = _open_image(data)
    with image, _decoding(data, image.width * image.height):
        _check_size(image.height, image.width)
        yield image


@contextlib.contextmanager
def _opened(data: bytes, decoding: Decoding = AS_TAGGED) -> Iterator[Image.Image | ArrayFile]:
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
        limit = f"200 megapixels, or of {limits.IMAGE_SIDE:,} on a side. Shrink it"
        raise BadImage("too large", f"has {width} x {height} pixels, past the limit of {limit}.")
    if band_count > limits.BANDS:
        limit = f"{limits.BANDS}. Save fewer"
        raise BadImage("too large", f"has {band_count} bands, past the limit of {limit}.")
    if (count := width * height * band_count * pages) > limits.IMAGE_VALUES:
        limit = f"{limits.IMAGE_VALUES:,}. Cut it into tiles"
        raise BadImage("too large", f"has {count:,} values, past the limit of {limit}.")


def _top_of(image: Image.Image, data: bytes) -> int:
    """Return the greatest value that a PNG, a PPM or a JPEG 2000 may hold, and else 255."""
    if image.format == "PNG":
        return (1 << data[24]) - 1
    if image.format == "JPEG2000":  # Its first band's bits are 42 bytes into the codestream.
        return (2 << (data[data.index(b"\xff\x4f\xff\x51") + 42] & 127)) - 1
    return int(found["top"]) if (found := _COLOUR_PPM.match(data)) else 255


def _bands(image: Image.Image, data: bytes) -> int:
    """Return how many bands `_stored` gives, where palettes and CMYK count as RGB."""
    if image.format == "PNG" and data[24:26] == b"\x10\x04":  # Pillow opens it as RGBA.
        return 2
    return 3 if _COLOUR_PFM.match(data) or image.mode in _AS_RGB else len(image.getbands())


def read_header(data: bytes, decoding: Decoding = AS_TAGGED) -> ImageHeader:
    # The usual JPEG has no EXIF data. Pillow would take a tenth of its decoding to open it.
    places = jpeg.segments(data) if data.startswith(b"\xff\xd8\xff") else {}
    frame = data[places.get(jpeg.BASELINE, slice(0))]
    if jpeg.SCAN in places and jpeg.EXIF not in places and len(frame) in (9, 15):
        bits, height, width, count = struct.unpack_from(">BHHB", frame)
        if bits == 8 and height and width and (mode := {1: "L", 3: "RGB"}.get(count)):
            _check_size(height, width)
            return ImageHeader(width, height, count, mode=mode, lossy=True, plain_jpeg=True)
    with _opened(data, decoding) as image:
        if isinstance(image, ArrayFile):
            (height, width, count), dtype, alphas, pages, _ = image
            return ImageHeader(width, height, count, alphas, dtype.itemsize, pages=pages)
        mode, count, tag = image.mode, _bands(image, data), None
        # Pillow turns a TIFF as it loads it, and would decode a whole PNG to look for the tag.
        if image.format != "TIFF" and "exif" in image.info and decoding.exif != "ignore":
            with contextlib.suppress(Exception):  # Damaged metadata leaves the pixels good.
                tag = image.getexif().get(arrays.ORIENTATION)
        depth = 4 if mode == "F" else 2 if mode[0] == "I" or _top_of(image, data) > 255 else 0
    orientation = tag if type(tag) is int and 1 <= tag <= 8 else 1
    width, height = image.size[::-1] if orientation > 4 else image.size
    is_jpeg, alphas = image.format in ("JPEG", "MPO"), (count - 1,) if count in (2, 4) else ()
    is_lossy_webp = image.format == "WEBP" and b"VP8L" not in data[:64]
    lossy = is_jpeg or is_lossy_webp or image.format in ("AVIF", "HEIF")
    is_plain = is_jpeg and mode in ("RGB", "L")
    return ImageHeader(width, height, count, alphas, depth, mode, orientation, lossy, is_plain)


def decode_noting(data: bytes) -> tuple[np.ndarray, Facts]:
    """Return 8-bit RGB pixels as they are stored, and the facts of what those leave out.

    The facts are further `pages`, and a picture that is `only_alpha`.
    """
    with _in_pillow(data) as image:
        if image.mode.startswith(("I", "F")):  # A store of format 2 may have kept such a file.
            values = decode_bands(data, AS_TAGGED)
            return bands.as_rgb(values if image.mode == "F" else values.astype("u2")), {}
        if image.format == "PNG" and image.mode == "RGB" and data[24] == 8:
            quick = _by_opencv(data)
            if quick.ndim == 3:
                return cv2.cvtColor(quick, cv2.COLOR_BGR2RGB), {}
        rgb, facts = np.asarray(image if image.mode == "RGB" else image.convert("RGB")), {}
        if image.has_transparency_data and is_uniform(rgb):
            facts["only_alpha"] = int(not is_uniform(np.asarray(image.convert("RGBA"))))
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            facts["pages"] = int(arrays.has_further_pages(data))
        return rgb, facts


def _by_opencv(data: bytes) -> np.ndarray:
    """Return the stored values with blue first, or an array without axes if the file is bad."""
    plain = np.frombuffer(_without_metadata(data), np.uint8)
    return np.asarray(cv2.imdecode(plain, cv2.IMREAD_UNCHANGED))


def is_uniform(pixels: np.ndarray) -> bool:
    return all((part == pixels[0, 0]).all() for part in (pixels[::16, ::16], pixels))


def _stored(image: Image.Image | ArrayFile, data: bytes) -> np.ndarray:
    """Return the values as H x W x C, in this machine's byte order. A palette is not applied."""
    if isinstance(image, ArrayFile):
        values = image.load()
    elif header := _COLOUR_PFM.match(data):
        dtype = "<f4" if header["sign"] else ">f4"
        flat = np.frombuffer(data, dtype, image.width * image.height * 3, header.end())
        values = flat.reshape(image.height, image.width, 3)[::-1]
    elif len(image.getbands()) == 1 or (top := _top_of(image, data)) <= 255:
        values = np.atleast_3d(np.asarray(image, np.uint16 if image.mode == "I" else None))
    # Pillow keeps only 8 bits of colours. Fewer than 16 are scaled up, as it does with grey.
    elif image.format == "JPEG2000":
        from imagecodecs import jpeg2k_decode

        values = np.asarray(jpeg2k_decode(data)) * (65536 // (top + 1))
    else:
        if image.format == "PNG":
            image.load()  # Pillow tells of damage.
        order = [0, 3] if _bands(image, data) == 2 else [2, 1, 0, 3][: len(image.mode)]
        values = _by_opencv(data)[..., order]
        values = values if top == 65535 else np.rint(values * (65535 / top)).astype(np.uint16)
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
