"""What a kind of field says. Each kind is a subclass in a module of its own.

These modules load in every process, so they import OpenCV and the kernels only where they use them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from loader_client.protocol.fields import ANY_LENGTH, DTYPES, Field
from loader_server.codecs.codec import Rendition
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Settings, Size

if TYPE_CHECKING:
    from loader_server.codecs.images import Header

# Arrays by name, with a row for each sample.
Arrays = dict[str, np.ndarray]
# What a kind notes of one file as it encodes it, in order to judge the whole set.
Facts = dict[str, int]
SIZES = "image_size"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if name != "bfloat16"}


class Geometry(NamedTuple):
    """How one view moves its samples. `mirror[k]` is the point that a mirror puts in place k."""

    matrices: np.ndarray
    fences: np.ndarray
    sizes: np.ndarray
    mirror: np.ndarray


class Doubt(NamedTuple):
    """A warning that follows a sample's name, and a flag for each sample that it holds for.

    Attributes:
        assumed: The NAME=VALUE of `--assume` that says how it is read. That flag ends the doubt.
        other: The value to advise beside it, if not all the others.
    """

    samples: np.ndarray
    text: str
    assumed: str = ""
    other: str = ""


class Kind:
    """What all kinds say.

    Attributes:
        name: As `Field.kind` and `info.fields` have it.
        other_keys: The batch keys that it adds beside the field's own.
        is_moved: Ops change it, so each view has its own.
    """

    name: str
    other_keys: tuple[str, ...] = ()
    is_moved = False

    def outputs(self, field: Field) -> tuple[Field, ...]:
        """The field's keys in a batch."""
        return (field,)

    def settled(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> Field:
        """The field, with what only the whole set can tell."""
        return field

    def doubts(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> list[Doubt]:
        """A pixel kind goes by `facts`, and a label by `columns`, with the images' `SIZES`."""
        return []


class LabelKind(Kind):
    """Numbers of one shape, which a store keeps in columns."""

    def field(self, name: str, column: np.ndarray, names: Sequence[str], drawn: str) -> Field:
        dtype = _DTYPE_NAMES[column.dtype]
        return Field(name, self.name, dtype, column.shape[1:], names=tuple(names), drawn=drawn)

    def columns(self, field: Field) -> tuple[Field, ...]:
        """What is stored."""
        return (field,)

    def encode(self, field: Field, columns: Arrays) -> Arrays:
        return {each.name: columns[each.name] for each in self.columns(field)}

    def decoder(self, field: Field) -> Callable[[np.ndarray], np.ndarray] | None:
        """What undoes `encode` for the field's own column, if that changed it."""
        return None

    def write(self, field: Field, columns: Arrays, geometry: Geometry, out: Arrays) -> None:
        """Fill the field's arrays of a batch."""
        out[field.name][:] = columns[field.name]

    def subjects(self, field: Field, columns: Arrays) -> np.ndarray | None:
        """For each sample, the box to preload a crop around. An inverted one stands for none."""
        return None

    def share_inside(self, field: Field, columns: Arrays, sizes: np.ndarray) -> np.ndarray | None:
        """For each sample, how much of it lies on an image of this size."""
        return None


class PixelKind(Kind):
    """A file for each sample, which a store keeps as a blob.

    Attributes:
        mask_values: The words of `--mask-values` that give a second file this kind.
        bytes_a_pixel: As it is stored without compression.
    """

    is_moved = True
    mask_values: tuple[str, ...] = ()
    bytes_a_pixel: int
    dtype: str
    channels: tuple[int, ...]

    def field(self, name: str, drawn: str, reading: str = "", scale: int = 1) -> Field:
        shape = (*self.channels, ANY_LENGTH, ANY_LENGTH)
        return Field(name, self.name, self.dtype, shape, scale, drawn=drawn, reading=reading)

    def mask_value(self, field: Field) -> str:
        """The word of `--mask-values` that reads other files as this field's were read."""
        return self.mask_values[0]

    def sort_of(self, facts: Facts) -> object:
        """Equal for files that `settled` and `doubts` don't tell apart."""
        return facts

    def encode(
        self, field: Field, file: bytes, image: "Header", settings: Settings
    ) -> tuple[Rendition, Facts]:
        """Raises BadImage for a file that does not fit the field, or the sample's `image`."""
        raise NotImplementedError

    def doubts(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> list[Doubt]:
        rotated = (
            f"has an EXIF rotation, and its {field.name} fits it without that, so both are rotated"
        )
        unclear = (
            f"and its {field.name} have different EXIF rotations, and their sizes don't tell "
            "whether they fit as shown or as stored. Each is rotated by its own tag"
        )
        return [
            Doubt(flags_of(facts, "rotated"), rotated, "exif=apply"),
            Doubt(flags_of(facts, "tags_differ"), unclear, "exif=apply"),
        ]


class PlaneKind(PixelKind):
    """One value for each pixel, which no filter may blend. Images are the other pixel kind."""

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        """Fill one sample's array from its decoded plane."""
        raise NotImplementedError


def check_size(field: Field, own: Size, image: Size) -> None:
    wanted = image[0] * field.scale, image[1] * field.scale
    if own == wanted:
        return
    rule = "of the image's size" if field.scale == 1 else f"{field.scale} times the image's size"
    raise BadImage(
        "size differs from the image's",
        f"is {own[0]} x {own[1]}, and its image is {image[0]} x {image[1]}. Every {field.name} "
        f"of this set must be {rule}: make it {wanted[0]} x {wanted[1]}.",
    )


def fitted(
    field: Field, plane: np.ndarray, orientation: int, image: "Header"
) -> tuple[np.ndarray, Facts]:
    """The plane as it lies on the upright image. `orientation` is that of the plane's own file."""
    from loader_server.codecs import images

    # If only the image's stored frame has the plane's size, that is what was labelled.
    rotates = orientation == 1 and image.orientation > 4 and plane.shape[::-1] != image.size
    if rotates:
        plane = images.upright(plane, image.orientation)
    check_size(field, (plane.shape[1], plane.shape[0]), image.size)
    return plane, {"rotated": 1} if rotates else compared_tags(orientation, image)


def compared_tags(orientation: int, image: "Header") -> Facts:
    """Only a quarter rotation of an oblong shows in the sizes."""
    is_shown = (orientation > 4) != (image.orientation > 4) and image.width != image.height
    return {"tags_differ": 1} if orientation != image.orientation and not is_shown else {}


def flags_of(facts: Sequence[Mapping[str, int]], name: str) -> np.ndarray:
    return np.array([bool(each.get(name)) for each in facts], bool)
