"""The options once the data has filled them in, and what they mean for one image."""

import math
from typing import NamedTuple

import msgspec

Size = tuple[int, int]
# Left, top, right and bottom around a sample's landmarks.
Subject = tuple[float, float, float, float]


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


class Settings(msgspec.Struct, frozen=True):
    """`encoding` is never auto: `automatic` says that the data chose it."""

    encoding: str
    automatic: bool
    quality: int
    max_side: int
    subject_side: int
    subject_margin: float
    decoding: Decoding = Decoding()

    def whole_size(self, size: Size) -> Size:
        scale = min(self.max_side / max(size), 1) if self.max_side else 1
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def whole_encoding(self, size: Size, is_lossy: bool, has_crop: bool) -> str:
        if not self.automatic:
            return self.encoding
        encoding = self.crop_encoding(is_lossy)
        is_whole = self.whole_size(size) == size
        return "original" if is_whole and (has_crop or encoding != self.encoding) else encoding

    def crop_encoding(self, is_lossy: bool) -> str:
        may_lose = self.encoding in ("blocks", "jpeg") and (is_lossy or not self.automatic)
        return self.encoding if may_lose else "raw"

    def subject_crop(self, subject: Subject, size: Size) -> Crop | None:
        """The square around a subject, cut to the image."""
        if not self.subject_side:
            return None
        left, top, right, bottom = (value + 0.5 for value in subject)
        reach = max(right - left, bottom - top) * self.subject_margin / 2
        x, y = (left + right) / 2, (top + bottom) / 2
        box = (
            max(math.floor(x - reach), 0),
            max(math.floor(y - reach), 0),
            min(math.ceil(x + reach), size[0]),
            min(math.ceil(y + reach), size[1]),
        )
        width, height = box[2] - box[0], box[3] - box[1]
        if reach < 1 or min(width, height) < 2:
            return None
        shrink = max(max(2 * reach, width, height) / self.subject_side, 1)
        return Crop(box, (max(round(width / shrink), 1), max(round(height / shrink), 1)), shrink)
