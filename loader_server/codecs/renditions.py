"""Make the renditions that a store keeps of a file."""

import math
import re

import cv2
import numpy as np

from loader_server.codecs import arrays, bands, images, jpeg, table
from loader_server.codecs.codec import BadImage, Decoded, Placement, Rendition
from loader_server.codecs.images import ImageHeader
from loader_server.codecs.settings import Crop, Decoding, Settings, Size

# This finds a sector of zeros in a JPEG's coded data, other than padding before the end marker. A
# flat picture may be coded so, which is why it counts only in a file that libjpeg warns of.
_HOLE = re.compile(
    rb"\xff\xda(?:[^\xff\0]++|\xff[\0\xd0-\xd7]|\0{1,510}+(?!\0))*+\0{511,}+(?!\xff\xd9)"
)


def _decode_jpeg(file: bytes, header: ImageHeader, shrink: float) -> Decoded | None:
    """Return None if libjpeg warns of a harmless fault. Pillow then reads the file."""
    try:
        return jpeg.decode(file, header.size, header.orientation, jpeg.reduction_for(shrink), None)
    except ValueError as error:
        if "premature" in str(error).lower():  # Only the text tells libjpeg's warnings apart.
            raise BadImage("unreadable image", "is cut short. Replace it.") from None
    if _HOLE.search(file):
        raise BadImage("unreadable image", "has a hole of zeros. Replace it.")
    return None


def _of_array(file: bytes, header: ImageHeader, decoding: Decoding) -> tuple[Decoded, images.Facts]:
    """Return the bands that are not alpha. They are `deep` unless 8-bit RGB holds them."""
    stored = arrays.turned(images.decode_bands(file, decoding), header.orientation)
    values = np.delete(stored, header.alphas, axis=2) if header.alphas else stored
    top = bands.top_of(values.dtype, decoding.bits)
    if values.dtype == np.uint16 and values.max() > top:
        raise BadImage("unreadable image", f"has values outside 0 to {top:g}. Raise --assume bits.")
    facts = range_facts(values) | {"pages": int(header.pages > 1)}
    alphas = stored[..., header.alphas]
    if decoding.alpha != "drop" and alphas.size and not images.is_uniform(alphas):
        # Programs that write TIFFs mark any fourth band as alpha, unless they are told not to.
        facts["only_alpha"] = int(images.is_uniform(values))
        facts["odd_alpha"] = range_facts(alphas)["unbounded"]
        facts["busy_alpha"] = int(not header.mode and len(np.unique(alphas[::4, ::4])) > 2)
    if decoding.pixels == "rgb":
        return Decoded(bands.as_rgb(values, decoding.bits)), facts | {"unbounded": 0}
    if (levels := bands.as_levels(values)) is not None:
        return Decoded(levels), facts
    facts |= {"deep": 1, "wide": int(top > 255)}
    facts["signed"] = int(top == 1 and stored.dtype.kind in "iu")
    return Decoded(values, top=top), facts


def range_facts(values: np.ndarray) -> images.Facts:
    """Return whether the values are served as they are, and if so, whether any leaves 0 to 1."""
    is_unscaled = values.dtype not in (np.uint8, np.uint16)
    is_unbounded = is_unscaled and not (values.min() >= 0 and values.max() <= 1)
    return {"unscaled": int(is_unscaled), "unbounded": int(is_unbounded)}


def of_picture(
    file: bytes, header: ImageHeader, scale: int, crops: list[Crop], settings: Settings
) -> tuple[list[Rendition], images.Facts]:
    """Return the whole picture and then each crop, with the facts that decoding found.

    The picture is `scale` times as large as the sample's image. Deep pixels get no crops.
    """
    size = header.width // scale, header.height // scale
    width, height = settings.whole_size(size)
    encoding = settings.whole_encoding(size, header.lossy, bool(crops))
    whole_shrink = math.inf if encoding == "original" else max(size) / max(width, height)
    shrink, codec = min([whole_shrink, *(crop.shrink for crop in crops)]), table.IMAGE_FILE
    ended = file + b"\xff\xd9" if header.plain_jpeg and not file.endswith(b"\xff\xd9") else file
    if header.depth:
        picture, facts = _of_array(file, header, settings.decoding)
        if facts.get("deep"):
            return [of_bands(picture.pixels, picture.top, size, settings)], facts
        encoding = "raw" if encoding == "original" else encoding
    elif header.plain_jpeg and (decoded := _decode_jpeg(ended, header, shrink)):
        picture, facts, codec, file = decoded, {}, jpeg.JPEG_FILE, ended
    else:
        pixels, facts = images.decode_noting(file)
        picture = Decoded(arrays.turned(pixels, header.orientation))
    if encoding == "original":
        placement = Placement(float(scale), float(scale))
        whole = Rendition(file, codec.number, *header.size, placement, header.orientation)
    else:
        everything = Crop((0, 0, *header.size), (width * scale, height * scale), 1)
        whole = _of_crop(picture, everything, scale, encoding, settings.quality)
    encoding = settings.crop_encoding(header.lossy)
    return [whole, *(_of_crop(picture, x, scale, encoding, settings.quality) for x in crops)], facts


def _of_crop(picture: Decoded, crop: Crop, scale: int, encoding: str, quality: int) -> Rendition:
    reduced, _, *shifts = picture.placement
    left, top = (math.floor(crop.box[axis] * reduced + shifts[axis]) for axis in (0, 1))
    right, bottom = (math.ceil(crop.box[2 + axis] * reduced + shifts[axis]) for axis in (0, 1))
    pixels = picture.pixels[top:bottom, left:right]
    across, down = crop.size[0] / pixels.shape[1], crop.size[1] / pixels.shape[0]
    if pixels.shape[1::-1] != crop.size:
        pixels = cv2.resize(pixels, crop.size, interpolation=cv2.INTER_AREA)
    scales = reduced * across * scale, reduced * down * scale
    placement = Placement(*scales, (shifts[0] - left) * across, (shifts[1] - top) * down)
    codec = table.BY_ENCODING[encoding](pixels := np.ascontiguousarray(pixels))
    return Rendition(codec.encode(pixels, quality), codec.number, *crop.size, placement)


def of_bands(values: np.ndarray, top: float, size: Size, settings: Settings) -> Rendition:
    """Encode the H x W x C values of an image of this size. Only `--max-side` changes them."""
    width, height = (side * (values.shape[1] // size[0]) for side in settings.whole_size(size))
    if (height, width) != values.shape[:2]:
        floats, kept = np.ascontiguousarray(values.transpose(2, 0, 1), np.float32), (width, height)
        values = np.dstack([cv2.resize(x, kept, interpolation=cv2.INTER_AREA) for x in floats])
    placement = Placement(width / size[0], height / size[1])
    return Rendition(bands.packed(values, top), bands.BANDS.number, width, height, placement)


def of_plane(values: np.ndarray, size: Size, settings: Settings) -> Rendition:
    """Encode exact values of 1 or 4 bytes, which shrink with their image by the nearest pixel."""
    width, height = (side * (values.shape[1] // size[0]) for side in settings.whole_size(size))
    for axis, (new, old) in enumerate(zip((height, width), values.shape, strict=True)):
        if new != old:
            values = values.take(((np.arange(new) + 0.5) * (old / new)).astype(np.intp), axis)
    codec = table.PLANES[values.itemsize, settings.encoding != "raw"]
    data = codec.encode(np.ascontiguousarray(values), settings.quality)
    placement = Placement(width / size[0], height / size[1])
    return Rendition(data, codec.number, width, height, placement)
