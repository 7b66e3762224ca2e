"""The type of a sample: its fields. A store keeps a schema, and a stream's greeting sends one."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

PixelType = Literal["float32", "float16", "bfloat16", "uint8"]
PIXEL_TYPES: tuple[PixelType, ...] = ("float32", "float16", "bfloat16", "uint8")
SPLITS = ("train", "val", "test")
ALL_SPLITS = "all"
# The word of `--assume` by which sample numbers count without the skipped samples.
RENUMBER = "skipped=renumber"
# With a field's name behind it, this is the column that is 1 where that field has a blank.
BLANK_IN = "blank_"
# The key of the id that an annotation file gives an image.
IMAGE_ID = "image_id"
# The kinds that a client treats apart. An image of 8 bits becomes floats there, one of `BANDS`
# comes as floats, and text is no array.
IMAGE, BANDS, TEXT = "image", "bands", "text"
# These are the readings of deep pictures. All but the last run from 0 to 1. The first three have
# only unsigned files.
NARROW, WIDE, MIXED, FRACTIONS, UNBOUNDED = "8 bits", "16 bits", "mixed", "fractions", "unbounded"
AS_RGB = "--assume pixels=rgb"
# In a shape, a length that the ops decide.
ANY_LENGTH = -1
# In a shape, the most boxes that a sample of the batch has.
ANY_COUNT = -2
# The keys of a sample's boxes. Only some have points, and only an op adds their masks.
BOXES, BOX_LABELS, BOX_CROWD = "boxes", "box_labels", "box_crowd"
BOX_LANDMARKS, BOX_VISIBLE, BOX_MASKS = "box_landmarks", "box_visible", "box_masks"
BOX_KEYS = (BOXES, BOX_LABELS, BOX_CROWD, BOX_LANDMARKS, BOX_VISIBLE, BOX_MASKS)
# The further samples of a mosaic.
PARTNERS = 3

# numpy has no bfloat16, so its bits travel as int16.
DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in ("bool", "float16", "float32", "float64")},
    **{f"{u}int{bits}": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    "bfloat16": np.dtype("int16"),
}
# In place of a dtype: flags of which eight share a byte along the last axis, from its top bit.
BITS = "bits"


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One value of every sample.

    Attributes:
        name: Its batch key.
        kind: The name of its kind in the server's table.
        dtype: A key of `DTYPES`. An image's is that of the stream.
        shape: Its shape for one sample.
        scale: Its pixels for each of the image's, along a side. 0 if it is not made of pixels.
        names: The names of its classes, columns or points.
        drawn: How `show` draws it: a key of `drawing.STYLES`, or nothing.
        is_optional: It is in a batch only if `fields=` names it.
        reading: How its kind reads the source's values, where there is a choice.
        span: The lowest value and the one past the highest, where its kind keeps them.
        is_final: It is an image as Python steps left it: of any shape and type, and not to be
            converted. Such a stream's batches may have keys that its schema lacks.
        is_target: It is a picture that gets the geometry and the conversions, but no augmentation
            of its colours.
        has_masks: Its objects have instance masks.
        is_signed: It is a deep picture, and some of its files hold signed or 32-bit integers.
    """

    name: str
    kind: str
    dtype: str = "float32"
    shape: tuple[int, ...] = ()
    scale: int = 0
    names: tuple[str, ...] = ()
    drawn: str = ""
    is_optional: bool = False
    reading: str = ""
    span: tuple[int, int] = (0, 0)
    is_final: bool = False
    is_target: bool = False
    has_masks: bool = False
    is_signed: bool = False

    @property
    def is_picture(self) -> bool:
        return self.kind in (IMAGE, BANDS)

    @property
    def is_large(self) -> bool:
        """Whether it is as large as an image, and so worth leaving in its slot."""
        return self.scale > 0 or ANY_LENGTH in self.shape


class Gap(msgspec.Struct, frozen=True):
    """The first skipped row of a source.

    Attributes:
        number: The first sample number that is no longer the number of its row.
        row: The row's file and line or name, for a message.
    """

    number: int
    row: str


def class_name(names: Sequence[str], label: int) -> str:
    """Return the class's name, or its number if it has none."""
    return names[label] if 0 <= label < len(names) else str(label)


class Schema(tuple[Field, ...]):
    """Fields in the order of their batch keys."""

    @property
    def names(self) -> list[str]:
        return [field.name for field in self]

    @property
    def is_open_ended(self) -> bool:
        return any(field.is_final for field in self)

    @property
    def pictures(self) -> list[Field]:
        return [field for field in self if field.is_picture]

    @property
    def inputs(self) -> list[Field]:
        """The pictures that are augmented. The first is the sample's image."""
        return [field for field in self if field.is_picture and not field.is_target]

    def get(self, name: str) -> Field | None:
        return next((field for field in self if field.name == name), None)

    def of_kind(self, kind: str) -> list[Field]:
        return [field for field in self if field.kind == kind]
