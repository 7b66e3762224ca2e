"""Image files become upright RGB bytes, and mask files their exact values. Content decides."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import simplejpeg
from PIL import Image, TiffImagePlugin

from loader_client.protocol import limits, shortages
from loader_client.protocol.errors import LoaderError
from loader_server.codecs import formats
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Decoding

AS_TAGGED = Decoding()
_ORIENTATION = 0x0112
_END_OF_IMAGE = b"\xff\xd9"
# The most that decoding takes.
_DECODER_BYTES, _BYTES_A_PIXEL = 64 << 20, 16


@dataclass(frozen=True)
class Header:
    """What a file says of itself.

    `width` and `height` are as the image is shown. `plain_jpeg` is one that simplejpeg reads, and
    `mode` is Pillow's. `has_16_bits` speaks of each channel.
    """

    width: int
    height: int
    orientation: int
    lossy: bool
    plain_jpeg: bool
    mode: str
    has_16_bits: bool

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def stored_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else self.size

    @property
    def is_grey(self) -> bool:
        return self.mode == "L" or self.is_wide_grey

    @property
    def is_wide_grey(self) -> bool:
        """Whether it has one channel of more than 8 bits."""
        return self.mode.startswith(("I", "F"))


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Open a file. Whatever then fails as it is decoded raises BadImage."""
    pixels = 0
    try:
        with warnings.catch_warnings(action="ignore"), formats.open_image(data) as image:
            pixels = image.width * image.height
            # Decoders and padding cost memory for each row and column, so a side has a limit too.
            if pixels > limits.IMAGE_PIXELS or max(image.size) > limits.IMAGE_SIDE:
                raise BadImage(
                    "too large",
                    f"has {image.width} x {image.height} pixels, past the limit of 200 "
                    f"megapixels, or of {limits.IMAGE_SIDE:,} on a side. Shrink it.",
                )
            yield image
    except (BadImage, LoaderError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise _unreadable(error, data, pixels) from None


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
        elif data[:2] in (b"II", b"MM"):
            reason = "is a TIFF that cannot be read: damaged, or of numbers such as float64"
            return BadImage("unreadable image", f"{reason}. Save it as float32 or uint16.")
    else:
        reason = f"is cut short or damaged ({error})"
    return BadImage("unreadable image", f"{reason}. Replace it.")


def _orientation(image: Image.Image, decoding: Decoding) -> int:
    # Pillow turns a TIFF as it loads it, and would decode a whole PNG to look for the tag.
    if image.format == "TIFF" or "exif" not in image.info or decoding.exif == "ignore":
        return 1
    try:
        tag = image.getexif().get(_ORIENTATION)
    except Exception:  # Damaged metadata leaves the pixels good.
        return 1
    return tag if type(tag) is int and 1 <= tag <= 8 else 1


def _has_16_bits(image: Image.Image, data: bytes) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode.startswith("RGB"):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return image.mode.startswith("I") or image.format == "PNG" and data[24] == 16


def read_header(data: bytes, decoding: Decoding = AS_TAGGED) -> Header:
    with _opened(data) as image:
        orientation, (width, height) = _orientation(image, decoding), image.size
        is_jpeg = image.format in ("JPEG", "MPO")
        lossy_webp = image.format == "WEBP" and b"VP8L" not in data[:64]
        lossy = is_jpeg or lossy_webp or image.format in ("AVIF", "HEIF")
        mode, has_16_bits = image.mode, _has_16_bits(image, data)
    if orientation > 4:
        width, height = height, width
    is_plain = is_jpeg and mode in ("RGB", "L")
    return Header(width, height, orientation, lossy, is_plain, mode, has_16_bits)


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


def decode_noting(data: bytes, bits: int = 16) -> tuple[np.ndarray, dict[str, int]]:
    """Return RGB pixels as they are stored, and the facts of what RGB leaves out.

    Those are the bits that are `used` of 16, a further `band`, and a picture that is `only_alpha`.
    """
    with _opened(data) as image:
        if image.format == "PNG" and image.mode == "RGB" and data[24] == 8:
            plain = np.frombuffer(formats.without_metadata(data), np.uint8)
            quick = cv2.imdecode(plain, cv2.IMREAD_UNCHANGED)
            if quick is not None and quick.ndim == 3:
                return cv2.cvtColor(quick, cv2.COLOR_BGR2RGB), {}
        rgb, facts = _as_rgb(image, data, bits)
        if image.has_transparency_data and _is_uniform(rgb) and not _is_uniform(_alpha(image)):
            facts["only_alpha"] = 1
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            bands = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
            if bands > len(image.getbands()) or image.is_animated:
                facts["band"] = 1
        return rgb, facts


def _is_uniform(pixels: np.ndarray) -> bool:
    return all((part == pixels[0, 0]).all() for part in (pixels[::16, ::16], pixels))


def _alpha(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("RGBA").getchannel("A"))


def _stored(image: Image.Image, data: bytes) -> np.ndarray:
    """Pillow gets the sign of some TIFFs wrong, and the byte order of others. OpenCV does not."""
    if header := formats.COLOUR_PFM.match(data):
        dtype = "<f4" if header["sign"] else ">f4"
        flat = np.frombuffer(data, dtype, image.width * image.height * 3, header.end())
        return flat.reshape(image.height, image.width, 3)[::-1]
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        is_signed = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT) == (2,)
        if image.mode == "L" and is_signed:
            return np.asarray(image).view(np.int8)
        if image.mode in ("I", "F"):
            values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            if values is None or values.shape != (image.height, image.width):
                raise ValueError("its values cannot be decoded")
            return values
    return np.asarray(image)


def _as_rgb(image: Image.Image, data: bytes, bits: int) -> tuple[np.ndarray, dict[str, int]]:
    is_wide = _has_16_bits(image, data)
    if image.mode.startswith("I") or image.mode == "F":
        levels = np.atleast_3d(_stored(image, data))
    else:
        rgb = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        if not is_wide or bits == 16 and rgb.max() >= 64:
            return rgb, {"used": 16} if is_wide else {}
        # Pillow keeps only the upper 8 bits of colours.
        levels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)[..., 2::-1]
        if bits == 16:
            return rgb, {"used": int(levels.max()).bit_length()}
    top = 2.0**bits - 1 if is_wide else 1.0
    if not (levels.min() >= 0 and levels.max() <= top):
        cure = "Scale it" if bits == 16 or not is_wide else "Raise --assume bits"
        raise BadImage("unreadable image", f"has values outside 0 to {top:g}. {cure}.")
    rgb = np.rint(levels * (255 / top)).astype(np.uint8).repeat(3 // levels.shape[2], axis=2)
    return rgb, {"used": int(levels.max()).bit_length()} if is_wide else {}


def decode_alpha(data: bytes) -> np.ndarray:
    with _opened(data) as image:
        return _alpha(image)


def palette_of(data: bytes) -> np.ndarray:
    """Return each index's colour as 0xRRGGBB."""
    with _opened(data) as image:
        palette = image.getpalette() or []
    return np.array(palette + [0] * 768)[:768].reshape(256, 3) @ (1 << 16, 1 << 8, 1)


def decode_values(data: bytes, white: int = 255) -> np.ndarray:
    """Return a palette's indices, or else the stored values, with channels if those differ.

    No EXIF rotation is applied. `white` is the value of a 1-bit file's set pixels.
    """
    with _opened(data) as image:
        values = _stored(image, data)
        values = np.where(values, white, 0).astype(np.uint8) if image.mode == "1" else values
        packed_grey = image.format == "PNG" and image.mode == "L" and data[24] in (2, 4)
    if packed_grey:
        values = values // (255 // (2 ** data[24] - 1))
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        values = colours[..., 0] if (colours == colours[..., :1]).all() else colours
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def decode_mask(data: bytes, white: int = 255) -> np.ndarray:
    """Return what `decode_values` does, in uint8 or int32."""
    values = decode_values(data, white)
    fits = values.itemsize < 4 or values.min() >= -(2**31) and values.max() < 2**31
    if not fits or values.dtype.kind == "f" and (values % 1).any():
        raise BadImage("bad mask", "has values that are no whole numbers. Save class indices.")
    return values if values.dtype == np.uint8 else values.astype(np.int32)


def is_grey(pixels: np.ndarray) -> bool:
    """Whether RGB pixels have no colour. A few of them usually tell."""
    return all(
        np.array_equal(part[..., :2], part[..., 1:]) for part in (pixels[::16, ::16], pixels)
    )
