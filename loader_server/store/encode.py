"""Turn one image file, with its subjects and its mask, into blobs. Build workers run this."""

import math
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cv2
import numpy as np
import xxhash

from loader_client.protocol import shortages
from loader_server.codecs import images, tiled
from loader_server.codecs.images import BadImage, Header
from loader_server.sources.text import open_file
from loader_server.store import layout
from loader_server.store.settings import Settings, Task

_LARGEST_FILE = 2 << 30


class Blob(NamedTuple):
    """The fields of `layout.BLOB`, with `offset` counted within the chunk."""

    offset: int
    size: int
    checksum: int
    kind: int
    orientation: int
    width: int
    height: int
    scale_x: float
    scale_y: float
    shift_x: float
    shift_y: float


@dataclass
class Chunk:
    """The blobs of several tasks, end to end."""

    parts: list[Any] = field(default_factory=list)
    size: int = 0

    def add(self, data: Any, kind: int, shape: tuple[int, ...], place: Any, tag: int = 1) -> Blob:
        view = memoryview(data).cast("B")
        checksum = xxhash.xxh3_64_intdigest(view)
        blob = Blob(self.size, len(view), checksum, kind, tag, shape[1], shape[0], *place)
        padding = bytes(-len(view) % 16)
        self.parts += [view, padding]
        self.size += len(view) + len(padding)
        return blob


def read_file(location: Any) -> bytes:
    """From a path, `[file, offset, size, digest]`, the bytes, or why they could not be read."""
    if isinstance(location, bytes):
        return location
    if isinstance(location, dict):
        raise BadImage(location["cause"], location["error"])
    parts: Any = (location, 0, None) if isinstance(location, str) else location
    path, offset, size = parts[:3]
    try:
        with open_file(path) as file:
            size = os.fstat(file.fileno()).st_size if size is None else size
            if size > _LARGEST_FILE:
                raise BadImage("too large", "is past the limit of 2 GiB for a file. Shrink it.")
            file.seek(offset)
            return file.read(size)
    except (FileNotFoundError, ValueError):
        raise BadImage("missing file", "does not exist. Correct the path.") from None
    except OSError as error:
        unreadable = BadImage("unreadable file", f"cannot be read: {error.strerror}.")
        raise shortages.stated_by(error) or unreadable from None


def encode_tasks(tasks: Iterable[Task], settings: Settings) -> tuple[list[dict[str, Any]], bytes]:
    """A record for each task, and the chunk that their blobs lie in."""
    chunk, records = Chunk(), []
    for task in tasks:
        mark = len(chunk.parts), chunk.size
        record: dict[str, Any] = {}
        try:
            _encode(Task(*task), settings, chunk, record)
        except BadImage as error:
            del chunk.parts[mark[0] :]
            chunk.size = mark[1]
            record = {"cause": error.cause, "error": str(error), "second": "whole" in record}
        except cv2.error as error:
            if error.code != cv2.Error.StsNoMem:
                raise
            raise MemoryError from None
        records.append(record)
    return records, b"".join(chunk.parts)


@dataclass(frozen=True)
class _Decoded:
    data: bytes
    header: Header
    pixels: np.ndarray
    scale: float = 1.0
    shift_x: float = 0.0
    shift_y: float = 0.0
    is_plain_jpeg: bool = False


def _decode(data: bytes, header: Header, shrink: float) -> _Decoded:
    if header.plain_jpeg:
        ended, size = images.with_end_marker(data), (header.width, header.height)
        reduction = 8 if math.isinf(shrink) else images.reduction_for(shrink)
        try:
            decoded = images.decode_jpeg(ended, size, header.orientation, reduction, strict=True)
            return _Decoded(ended, header, *decoded, is_plain_jpeg=True)
        except ValueError as error:
            # libjpeg also warns of harmless faults, such as stray bytes between segments.
            if "premature" in str(error).lower():
                raise BadImage("unreadable image", "is cut short. Replace it.") from None
    return _Decoded(data, header, images.decode(data))


def _encode(task: Task, settings: Settings, chunk: Chunk, record: dict[str, Any]) -> None:
    data = read_file(task.image)
    header = images.read_header(data)
    size = header.width, header.height
    windows = [settings.subject_window(bounds, size) for bounds in task.subjects]
    shrinks = [window.shrink for window in windows if window]
    whole = settings.whole_encoding(header, bool(shrinks))
    if whole != "original":
        shrinks.append(max(size) / max(settings.whole_size(size)))
    image = _decode(data, header, min(shrinks, default=math.inf))

    record.update(size=size, orientation=header.orientation)
    record["whole"] = _add_whole(image, whole, settings, chunk)
    record["crops"] = [
        window and _add_window(image, *window[:2], settings.crop_encoding(header), settings, chunk)
        for window in windows
    ]
    if task.second is None:
        return
    data = read_file(task.second)
    second = images.read_header(data)
    if settings.second == "mask":
        _add_mask(data, second, header, record["whole"], settings, chunk, record)
        return
    _same_size((second.width, second.height), size)
    encoding = settings.whole_encoding(second, False)
    target = _decode(data, second, max(size) / max(settings.whole_size(size)))
    record["target"] = _add_whole(target, encoding, settings, chunk)


def _add_whole(image: _Decoded, encoding: str, settings: Settings, chunk: Chunk) -> Blob:
    width, height = size = image.header.width, image.header.height
    if encoding != "original":
        return _add_window(
            image, (0, 0, *size), settings.whole_size(size), encoding, settings, chunk
        )
    kind = layout.JPEG_FILE if image.is_plain_jpeg else layout.IMAGE_FILE
    return chunk.add(image.data, kind, (height, width), (1, 1, 0, 0), image.header.orientation)


def _add_window(
    image: _Decoded,
    box: tuple[int, int, int, int],
    size: tuple[int, int],
    encoding: str,
    settings: Settings,
    chunk: Chunk,
) -> Blob:
    shifts = (image.shift_x, image.shift_y)
    left, top = (math.floor(box[axis] * image.scale + shifts[axis]) for axis in (0, 1))
    right, bottom = (math.ceil(box[2 + axis] * image.scale + shifts[axis]) for axis in (0, 1))
    window = image.pixels[top:bottom, left:right]
    pixels = np.ascontiguousarray(_shrunk(window, size))
    across, down = pixels.shape[1] / window.shape[1], pixels.shape[0] / window.shape[0]
    place = (
        *(image.scale * across, image.scale * down),
        *((image.shift_x - left) * across, (image.shift_y - top) * down),
    )
    if encoding == "jpeg" and max(size) <= tiled.MAX_SIDE:
        return chunk.add(tiled.encode(pixels, settings.quality), layout.TILED, pixels.shape, place)
    return chunk.add(pixels, layout.RAW, pixels.shape, place)


def _shrunk(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[1::-1] == size:
        return pixels
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _same_size(own: tuple[int, ...], image: tuple[int, ...]) -> None:
    if own != image:
        raise BadImage(
            "size differs from the image's",
            f"is {own[0]} x {own[1]}, and its image is {image[0]} x {image[1]}. Make them equal.",
        )


def _add_mask(
    data: bytes,
    own: Header,
    image: Header,
    whole: Blob,
    settings: Settings,
    chunk: Chunk,
    record: dict[str, Any],
) -> None:
    mask = images.decode_mask(data, 1 if settings.mask_values == "index" else 255)
    if mask.ndim == 3 and settings.mask_values == "binary":
        mask = mask.max(axis=2)
    elif mask.ndim == 3:
        raise BadImage(
            "bad mask",
            "holds colours, not class indices. Save it with a palette or in grey, or pass "
            "--mask-values image.",
        )
    size = image.width, image.height
    if own.orientation == 1 and image.orientation > 4 and mask.shape[::-1] != size:
        # Only the image's stored frame has the mask's size, so that is what was labelled.
        mask, record["mask_turned"] = images.upright(mask, image.orientation), True
    _same_size(mask.shape[::-1], size)
    record["mask_top"] = int(mask.max())
    record["mask_binary"] = not ((mask != 0) & (mask != 255)).any()
    if (whole.width, whole.height) != size:
        rows, columns = (
            ((np.arange(new) + 0.5) * (old / new)).astype(np.intp)
            for new, old in ((whole.height, image.height), (whole.width, image.width))
        )
        mask = np.ascontiguousarray(mask[rows][:, columns])
    place = (mask.shape[1] / image.width, mask.shape[0] / image.height, 0, 0)
    wide = mask.dtype != np.uint8
    if settings.encoding == "raw":
        record["mask"] = chunk.add(
            mask, layout.MASK_32 if wide else layout.MASK_8, mask.shape, place
        )
    else:
        kind = layout.PACKED_MASK_32 if wide else layout.PACKED_MASK_8
        record["mask"] = chunk.add(zlib.compress(mask.data, 3), kind, mask.shape, place)
