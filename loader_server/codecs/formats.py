"""Open the image formats that we read, and leave Pillow's settings and plugins as they are."""

import io
import re

from PIL import Image

from loader_server.messages import lacking_extra

# Pillow would hand EPS to Ghostscript, so it is told which formats to try.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
# Pillow looks for an orientation in the chunks that start so. Neither is compressed.
_PNG_ORIENTATIONS = (b"tEXtexif\0", b"iTXtXML:com.adobe.xmp\0\0")
# A JPEG 2000's codestream starts so, and tells its first band's bits 42 bytes later.
_CODESTREAM = b"\xff\x4f\xff\x51"
_COLOUR_PPM = re.compile(rb"P[36](?:(?:\s|#[^\n]*\n)++(?P<top>\d{1,9})){3}")
COLOUR_PFM = re.compile(rb"PF\s+\d+\s+\d+\s+(?P<sign>-?)\S+\s")


def open_image(data: bytes) -> Image.Image:
    """Return the image before it is decoded. Of a colour PFM, only the header may be used."""
    if data[4:8] == b"ftyp" and any(brand in data[8:40] for brand in _HEIC_BRANDS):
        return _open_heic(data)
    data = b"Pf" + data[2:] if COLOUR_PFM.match(data) else without_metadata(data)
    Image.init()
    # Our own limit applies in its place, and the caller may be the user's process.
    users_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        return Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    finally:
        Image.MAX_IMAGE_PIXELS = users_limit


def top_of(image: Image.Image, data: bytes) -> int:
    """Return the greatest value that a PNG, a PPM or a JPEG 2000 may hold, and else 255."""
    if image.format == "PNG":
        return (1 << data[24]) - 1
    if image.format == "JPEG2000":
        return (2 << (data[data.index(_CODESTREAM) + 42] & 127)) - 1
    found = _COLOUR_PPM.match(data)
    return int(found["top"]) if found else 255


def _open_heic(data: bytes) -> Image.Image:
    """libheif rotates the image itself, and the plugin then resets its EXIF orientation."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise lacking_extra("A HEIC image", "heic") from None
    return HeifImageFile(io.BytesIO(data))


def without_metadata(data: bytes) -> bytes:
    """Cut a PNG's texts and colour profile, which Pillow inflates, or refuses if they are large."""
    if not data.startswith(_PNG):
        return data
    kept, start, chunk = [], 0, len(_PNG)
    while chunk < len(data):
        end = chunk + 12 + int.from_bytes(data[chunk : chunk + 4])
        is_needed = end - chunk < 1 << 20 and data.startswith(_PNG_ORIENTATIONS, chunk + 4)
        if data.startswith(_PNG_METADATA, chunk + 4) and not is_needed:
            kept.append(data[start:chunk])
            start = end
        chunk = end
    return b"".join([*kept, data[start:]])
