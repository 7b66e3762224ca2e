"""The options once the data has filled them in, and what they mean for one image."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from loader_server.codecs.images import Header


class Task(NamedTuple):
    """One image and all its samples. A subject is the box around a sample's landmarks, or None."""

    image: Any
    second: Any
    subjects: list[Any]


class Window(NamedTuple):
    box: tuple[int, int, int, int]
    size: tuple[int, int]
    shrink: float


@dataclass(frozen=True)
class Settings:
    """`encoding` is never auto: `automatic` says that the data chose it."""

    encoding: str
    automatic: bool
    quality: int
    max_side: int
    subject_side: int
    subject_margin: float
    fractions: bool
    second: str | None
    mask_values: str

    def whole_size(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = min(self.max_side / max(size), 1) if self.max_side else 1
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def whole_encoding(self, header: "Header", has_crop: bool) -> str:
        size = header.width, header.height
        if not self.automatic:
            return self.encoding
        if self.whole_size(size) == size and (
            has_crop or self.crop_encoding(header) != self.encoding
        ):
            return "original"
        return self.crop_encoding(header)

    def crop_encoding(self, header: "Header") -> str:
        return "jpeg" if self.encoding == "jpeg" and (header.lossy or not self.automatic) else "raw"

    def subject_window(self, bounds: Any, size: tuple[int, int]) -> Window | None:
        """The square around a subject, cut to the image, and the size at which it is kept."""
        if bounds is None or not self.subject_side:
            return None
        if self.fractions:
            bounds = [value * size[at % 2] for at, value in enumerate(bounds)]
        left, top, right, bottom = (value + 0.5 for value in bounds)
        reach = max(right - left, bottom - top) * self.subject_margin / 2
        x, y = (left + right) / 2, (top + bottom) / 2
        box = (
            *(max(math.floor(centre - reach), 0) for centre in (x, y)),
            *(
                min(math.ceil(centre + reach), side)
                for centre, side in zip((x, y), size, strict=True)
            ),
        )
        width, height = box[2] - box[0], box[3] - box[1]
        if reach < 1 or min(width, height) < 2:
            return None
        shrink = max(max(2 * reach, width, height) / self.subject_side, 1)
        kept = max(round(width / shrink), 1), max(round(height / shrink), 1)
        return Window((box[0], box[1], box[2], box[3]), kept, shrink)
