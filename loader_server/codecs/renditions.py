"""From a decoded file to the renditions that a store keeps of it."""

import math
import re
from dataclasses import dataclass, field

import cv2
import numpy as np

from loader_server.codecs import arrays, bands, images, original, planes, table
from loader_server.codecs.codec import Placement, Rendition
from loader_server.codecs.errors import BadImage
from loader_server.codecs.images import ImageHeader
from loader_server.codecs.settings import Crop, Decoding, Settings, Size

# This finds a sector of zeros in a JPEG's coded data, other than padding before the end marker. A
# flat picture may be coded so, which is why it counts only in a file that libjpeg warns of.
_HOLE = re.compile(
    rb"\xff\xda(?:[^\xff\0]++|\xff[\0\xd0-\xd7]|\0{1,510}+(?!\0))*+\0{511,}+(?!\xff\xd9)"
)


@dataclass(frozen=True)
class _Picture:
    """A file's pixels, perhaps decoded at a smaller scale."""

    file: bytes
    pixels: np.ndarray
    scale: float = 1.0
    shift_x: float = 0.0
    shift_y: float = 0.0
    is_plain_jpeg: bool = False
    facts: dict[str, int] = field(default_factory=dict)


def _decode(file: bytes, header: ImageHeader, shrink: float) -> _Picture:
    if header.plain_jpeg:
        ended = images.with_end_marker(file)
        reduction = 8 if math.isinf(shrink) else images.reduction_for(shrink)
        try:
            decoded = images.decode_jpeg(
                ended, header.size, header.orientation, reduction, strict=True
            )
            return _Picture(ended, *decoded, is_plain_jpeg=True)
        except ValueError as error:
            # libjpeg also warns of harmless faults, and its text is all that tells them apart.
            if "premature" in str(error).lower():
                raise BadImage("unreadable image", "is cut short. Replace it.") from None
            if _HOLE.search(file):
                raise BadImage("unreadable image", "has a hole of zeros. Replace it.") from None
    pixels, facts = images.decode_noting(file)
    return _Picture(file, images.upright(pixels, header.orientation), facts=facts)


def _of_array(file: bytes, header: ImageHeader, decoding: Decoding) -> _Picture:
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
        return _Picture(file, bands.as_rgb(values, decoding.bits), facts=facts | {"unbounded": 0})
    if (levels := bands.as_levels(values)) is not None:
        return _Picture(file, levels, facts=facts)
    return _Picture(file, values, facts=facts | {"deep": 1, "wide": int(top > 255)})


def range_facts(values: np.ndarray) -> dict[str, int]:
    is_unscaled = values.dtype not in (np.uint8, np.uint16)
    is_unbounded = is_unscaled and not (values.min() >= 0 and values.max() <= 1)
    return {"unscaled": int(is_unscaled), "unbounded": int(is_unbounded)}


def of_picture(
    file: bytes, header: ImageHeader, scale: int, crops: list[Crop], settings: Settings
) -> tuple[list[Rendition], dict[str, int]]:
    """The whole picture and then each crop, and what decoding noted.

    The picture is `scale` times as large as the sample's image. Deep pixels get no crops.
    """
    size = header.width // scale, header.height // scale
    width, height = settings.whole_size(size)
    encoding = settings.whole_encoding(size, header.lossy, bool(crops))
    shrinks = [crop.shrink for crop in crops]
    if encoding != "original":
        shrinks.append(max(size) / max(width, height))
    if not header.depth:
        picture = _decode(file, header, min(shrinks, default=math.inf))
    elif (picture := _of_array(file, header, settings.decoding)).facts.get("deep"):
        top = bands.top_of(picture.pixels.dtype, settings.decoding.bits)
        return [of_bands(picture.pixels, top, size, settings)], picture.facts
    if encoding == "original" and not header.depth:
        codec = original.JPEG_FILE if picture.is_plain_jpeg else original.IMAGE_FILE
        data = codec.encode(picture.pixels, picture.file, settings.quality)
        whole = Rendition(
            data,
            codec.number,
            *header.size,
            Placement(float(scale), float(scale)),
            header.orientation,
        )
    else:
        encoding = "raw" if encoding == "original" else encoding
        everything = Crop((0, 0, *header.size), (width * scale, height * scale), 1)
        whole = _of_crop(picture, everything, scale, encoding, settings.quality)
    encoding = settings.crop_encoding(header.lossy)
    cropped = [_of_crop(picture, crop, scale, encoding, settings.quality) for crop in crops]
    return [whole, *cropped], picture.facts


def _of_crop(picture: _Picture, crop: Crop, scale: int, encoding: str, quality: int) -> Rendition:
    box, shifts = crop.box, (picture.shift_x, picture.shift_y)
    left, top = (math.floor(box[axis] * picture.scale + shifts[axis]) for axis in (0, 1))
    right, bottom = (math.ceil(box[2 + axis] * picture.scale + shifts[axis]) for axis in (0, 1))
    pixels = window = picture.pixels[top:bottom, left:right]
    if window.shape[1::-1] != crop.size:
        pixels = cv2.resize(window, crop.size, interpolation=cv2.INTER_AREA)
    across, down = crop.size[0] / window.shape[1], crop.size[1] / window.shape[0]
    placement = Placement(
        picture.scale * across * scale,
        picture.scale * down * scale,
        (picture.shift_x - left) * across,
        (picture.shift_y - top) * down,
    )
    codec = table.BY_ENCODING[encoding](pixels)
    data = codec.encode(np.ascontiguousarray(pixels), picture.file, quality)
    return Rendition(data, codec.number, *crop.size, placement)


def of_bands(values: np.ndarray, top: float, size: Size, settings: Settings) -> Rendition:
    """H x W x C values of an image of this size, which only `--max-side` changes."""
    scale = values.shape[1] // size[0]
    kept = [side * scale for side in settings.whole_size(size)]
    if kept != [*values.shape[1::-1]]:
        floats = np.ascontiguousarray(values.transpose(2, 0, 1), np.float32)
        values = np.dstack([cv2.resize(x, kept, interpolation=cv2.INTER_AREA) for x in floats])
    placement = Placement(kept[0] / size[0], kept[1] / size[1])
    return Rendition(bands.packed(values, top), bands.BANDS.number, kept[0], kept[1], placement)


def of_plane(values: np.ndarray, size: Size, settings: Settings) -> Rendition:
    """Exact values of 1 or 4 bytes, which shrink with their image by the nearest pixel."""
    width, height = (side * (values.shape[1] // size[0]) for side in settings.whole_size(size))
    if (height, width) != values.shape:
        rows, columns = (
            ((np.arange(new) + 0.5) * (old / new)).astype(np.intp)
            for new, old in zip((height, width), values.shape, strict=True)
        )
        values = values[rows][:, columns]
    codec = planes.codec_for(values, is_packed=settings.encoding != "raw")
    data = codec.encode(np.ascontiguousarray(values), b"", settings.quality)
    placement = Placement(width / size[0], height / size[1])
    return Rendition(data, codec.number, width, height, placement)
