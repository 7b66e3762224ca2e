"""An object's mask, as polygons or as run lengths, from its file into a store and out again.

pycocotools fills the polygons on the image's own pixels, so a mask is the one that COCO's tools
give. Ops then move it as they move any mask.
"""

import array
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pycocotools.mask

from loader_client.protocol import limits
from loader_client.protocol.fields import BOX_MASKS
from loader_server import kernels
from loader_server.problems import BAD_MASK, Fault

_coco: Any = pycocotools.mask
# pycocotools rounds a corner to a fifth of a pixel, so a store keeps whole fifths.
_FIFTHS = 5
# It takes memory for each fifth along a polygon's edges.
_LONGEST_OUTLINE = 2_000_000
# A build fills only polygons that may well be empty: shorter ones, and those that start outside.
_SHORT_OUTLINE = 16


class Segmentation(msgspec.Struct, array_like=True, gc=False):
    """A mask as its file gives it.

    Attributes:
        polygons: Each has an x and a y for each corner, as float64, in the labels' coordinates.
        runs: COCO's compressed run lengths, for a grid whose width and height are `size`.
        fault: What is wrong with it, or with a polygon that was left out.
    """

    polygons: list[bytes] = []
    runs: bytes = b""
    size: tuple[int, int] = (0, 0)
    fault: str = ""

    @property
    def point_count(self) -> int:
        return sum(map(len, self.polygons)) // 16


class InstanceMask(msgspec.Struct, array_like=True, gc=False):
    """A mask as a store keeps it, on a grid that spans its image. `polygons` hold int32 fifths."""

    width: int
    height: int
    polygons: list[bytes]
    runs: bytes

    def text(self) -> bytes:
        """Return COCO's compressed run lengths."""
        if not self.runs:
            # pycocotools adds a half and rounds towards zero, which gives these numbers back.
            fifths = (np.frombuffer(polygon, "<i4") for polygon in self.polygons)
            corners = [(numbers - (numbers < 0)) / _FIFTHS for numbers in fifths]
            parts = _coco.frPyObjects(corners, self.height, self.width)
            self.runs = (_coco.merge(parts) if parts[1:] else parts[0])["counts"]
        return self.runs

    def run_lengths(self) -> np.ndarray:
        return kernels.instances.runs_of(np.frombuffer(self.text(), np.uint8))


def segmentation_of(given: object) -> Segmentation | None:
    """Read COCO's polygons or run lengths, or an H x W array. Return None if there is nothing."""
    try:
        if isinstance(given, np.ndarray):
            runs = _coco.encode(np.asfortranarray(given, np.uint8))["counts"]
            return Segmentation(runs=runs, size=(given.shape[1], given.shape[0]))
        if isinstance(given, Mapping):
            return _of_runs(given["counts"], *map(int, given["size"]))
        if not isinstance(given, list | tuple | None):
            raise TypeError
        parts = [part.tolist() if hasattr(part, "tolist") else part for part in given or ()]
        return _of_polygons(parts) if any(part != [] for part in parts) else None
    except (KeyError, TypeError, ValueError, OverflowError):
        return Segmentation(fault="is neither a list of polygons nor run lengths with their size")


def _of_runs(counts: Any, height: int, width: int) -> Segmentation:
    if is_text := isinstance(counts, str | bytes):
        text = counts.encode() if isinstance(counts, str) else counts
        counts = kernels.instances.runs_of(np.frombuffer(text, np.uint8))
    else:
        counts = array.array("q", [int(x) if isinstance(x, str) else x for x in counts])
    lengths, area = np.asarray(counts), width * height
    if min(width, height) < 1 or area > limits.IMAGE_PIXELS:
        return Segmentation(fault=f"has run lengths for {width} x {height} pixels")
    if ((lengths < 0) | (lengths > area)).any() or lengths.sum() != area:
        return Segmentation(fault=f"has run lengths that do not add up to {width} x {height}")
    if not is_text:
        plain = {"counts": lengths.tolist(), "size": [height, width]}
        text = _coco.frPyObjects(plain, height, width)["counts"]
    return Segmentation(runs=text, size=(width, height))


def _of_polygons(given: Sequence[Any]) -> Segmentation:
    found = Segmentation([])
    # Some exports write a lone polygon without the list around it.
    for polygon in given if isinstance(given[0], list | tuple) else [given]:
        numbers = np.fromiter(polygon, float, len(polygon))
        if len(numbers) < 6 or len(numbers) % 2:
            found.fault = f"has a polygon of {len(numbers)} numbers, where three points need 6"
            found.fault += " and each further one 2" if len(numbers) > 6 else ""
        else:
            found.polygons.append(numbers.tobytes())
    return found


def fault_of(sample: str, what: str) -> Fault:
    return BAD_MASK, f"{sample}: a segmentation, for {BOX_MASKS}, {what}. Correct it, or remove it."


def box_of(found: Segmentation) -> tuple[float, ...]:
    """Return the corners around a mask that has polygons or run lengths."""
    if found.polygons:
        corners = np.frombuffer(b"".join(found.polygons)).reshape(-1, 2)
        return *corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()
    left, top, width, height = _coco.toBbox({"counts": found.runs, "size": found.size[::-1]})
    return float(left), float(top), float(left + width), float(top + height)


def stored(found: Segmentation, size: Sequence[int], frame: Sequence[float]) -> InstanceMask | None:
    """Return the mask for an image of this size, whose labels span `frame`, or raise ValueError."""
    if found.runs:
        if list(found.size) not in (list(size), list(frame)):
            raise ValueError(
                f"is {found.size[0]} x {found.size[1]}, and its image is {size[0]} x {size[1]}"
            )
        return _unless_empty(InstanceMask(*found.size, [], found.runs))
    polygons, length, scales = [], 0.0, (size[0] / frame[0], size[1] / frame[1])
    is_plainly_seen = False
    for polygon in found.polygons:
        corners = np.frombuffer(polygon).reshape(-1, 2)
        corners = corners if scales == (1, 1) else corners * scales
        (x, y), outline = corners[0].tolist(), abs(corners[1:] - corners[:-1]).sum()
        is_plainly_seen |= outline > _SHORT_OUTLINE and 0 <= x < size[0] and 0 <= y < size[1]
        length += abs(x) + abs(y) + outline
        if not length <= _LONGEST_OUTLINE:
            raise ValueError(
                f"has corners that are not finite, or edges past the limit of {_LONGEST_OUTLINE:,} "
                "pixels"
            )
        polygons.append((corners * _FIFTHS + 0.5).astype("<i4").tobytes())
    mask = InstanceMask(size[0], size[1], polygons, b"") if polygons else None
    return mask if mask is None or is_plainly_seen else _unless_empty(mask)


def _unless_empty(mask: InstanceMask) -> InstanceMask:
    if not _coco.area({"counts": copy.copy(mask).text(), "size": [mask.height, mask.width]}):
        raise ValueError("covers no pixel of its image")
    return mask


encode = msgspec.msgpack.Encoder().encode
decode_segmentation = msgspec.msgpack.Decoder(Segmentation).decode
decode_masks = msgspec.msgpack.Decoder(list[InstanceMask | None]).decode
