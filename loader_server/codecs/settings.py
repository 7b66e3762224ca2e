"""The settings of a store, and the sizes and encodings that they give to one image."""

import math
from typing import NamedTuple

import msgspec

Size = tuple[int, int]
# The left, top, right and bottom of the box around a sample's landmarks.
Subject = tuple[float, float, float, float]
# A smaller copy is kept only if the largest one is this many times its size.
_COPY_RATIO = 1.25


class Crop(NamedTuple):
    """A box of the image, the size at which it is kept, and how much smaller that is."""

    box: tuple[int, int, int, int]
    size: Size
    shrink: float


class Decoding(msgspec.Struct, frozen=True):
    """The values of `--assume` that change how image files are read."""

    exif: str = "apply"
    alpha: str = ""
    bits: int = 16
    holes: str = "keep"
    bands: str = ""
    pixels: str = ""


class Settings(msgspec.Struct, frozen=True):
    """How a store keeps its pixels.

    Attributes:
        encoding: It is never auto. `automatic` says that the data chose it.
        keeps_originals: Each whole image is exact, and `encoding` is that of its quick copies.
        copy_sides: The long sides of those copies, smallest first. 0 stands for the full size.
    """

    encoding: str
    automatic: bool
    quality: int
    max_side: int
    subject_side: int
    subject_margin: float
    decoding: Decoding = Decoding()
    keeps_originals: bool = False
    copy_sides: tuple[int, ...] = ()

    def whole_size(self, size: Size) -> Size:
        return _within(size, self.max_side)

    def whole_encoding(self, size: Size, is_lossy: bool, has_crop: bool) -> str:
        if not self.automatic:
            return self.encoding
        if self.keeps_originals:
            # A raw copy at full size is exact, so it takes the place of the file.
            sides = self.copy_sides
            is_full = _within(size, sides[-1]) == size if sides else not has_crop
            return "raw" if self.encoding == "raw" and is_full else "original"
        encoding = self.crop_encoding(is_lossy)
        is_whole = self.whole_size(size) == size
        return "original" if is_whole and (has_crop or encoding != self.encoding) else encoding

    def crop_encoding(self, is_lossy: bool) -> str:
        may_lose = self.encoding in ("blocks", "jpeg") and (is_lossy or not self.automatic)
        return self.encoding if may_lose else "raw"

    def copies(self, size: Size, is_lossy: bool) -> list[Crop | None]:
        """Return the quick copy for each of `copy_sides`, or None where it would gain nothing."""
        sizes = [_within(size, side) for side in self.copy_sides]
        copies: list[Crop | None] = []
        for place, kept in enumerate(sizes, 1):
            is_distinct = place == len(sizes) or max(kept) * _COPY_RATIO < max(sizes[-1])
            is_exact = kept == size and self.crop_encoding(is_lossy) == "raw"
            copy = Crop((0, 0, *size), kept, max(size) / max(kept))
            copies.append(copy if is_distinct and not is_exact else None)
        return copies

    def subject_crop(self, subject: Subject, size: Size) -> Crop | None:
        """Return the square around a subject, cut to the image."""
        if not self.subject_side:
            return None
        left, top, right, bottom = (value + 0.5 for value in subject)
        reach = max(right - left, bottom - top) * self.subject_margin / 2
        x, y = (left + right) / 2, (top + bottom) / 2
        left, top = max(math.floor(x - reach), 0), max(math.floor(y - reach), 0)
        box = left, top, min(math.ceil(x + reach), size[0]), min(math.ceil(y + reach), size[1])
        width, height = box[2] - left, box[3] - top
        if reach < 1 or min(width, height) < 2:
            return None
        shrink = max(max(2 * reach, width, height) / self.subject_side, 1)
        return Crop(box, (max(round(width / shrink), 1), max(round(height / shrink), 1)), shrink)


def _within(size: Size, side: int) -> Size:
    scale = min(side / max(size), 1) if side else 1
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
