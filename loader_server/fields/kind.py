"""What a kind of field must say, and the two kinds that no op changes.

These modules load in every process, so they import OpenCV and the kernels only where they use them.
"""

import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import DTYPES, TEXT, Field
from loader_server.codecs.codec import BadImage, Rendition
from loader_server.codecs.settings import Decoding, Settings

if TYPE_CHECKING:
    from loader_server.codecs.images import ImageHeader

# These are arrays by name, with a row for each sample.
Arrays = dict[str, np.ndarray]
# A kind notes these of each file that it encodes, in order to judge the whole set.
Facts = dict[str, int]
# This is neither UTF-8 nor a whole record, so it stands for a blank text or blank boxes.
BLANK_BYTES = b"\xff"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if name != "bfloat16"}


class Geometry(NamedTuple):
    """How one view moves its samples. `mirror[k]` is the point that a mirror puts in place k."""

    matrices: np.ndarray
    fences: np.ndarray
    sizes: np.ndarray
    mirror: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Geometry":
        sizes = np.ascontiguousarray(self.sizes[:, rows])
        return Geometry(self.matrices[rows], self.fences[rows], sizes, self.mirror)


class Sort(msgspec.Struct, array_like=True):
    """Files that have the same facts. `first` names the sample of the first, with its line."""

    facts: Facts
    first: str
    count: int = 1


# A doubt refuses a build if it has any files. Its text follows the first one's name, and gives the
# flag that ends it. If that flag is an `--assume`, the last string is its NAME.
Doubt = tuple[Sequence[Sort], str, str]


class Kind:
    """A kind of field. It adds `other_keys` to a batch, and `is_moved` if ops change it."""

    name: str
    other_keys: tuple[str, ...] = ()
    is_moved = False

    def outputs(self, field: Field) -> tuple[Field, ...]:
        """Return the field's keys in a batch."""
        return (field,)


class Text(Kind):
    """A string for each sample. A store keeps their UTF-8 end to end, and a batch has a list."""

    name = TEXT

    def field(self, name: str, is_optional: bool) -> Field:
        return Field(name, self.name, "uint8", drawn="words", is_optional=is_optional)


class LabelKind(Kind):
    """Numbers of one shape, which a store keeps in columns."""

    def field(self, name: str, column: np.ndarray, names: Sequence[str], drawn: str) -> Field:
        dtype = _DTYPE_NAMES[column.dtype]
        return Field(name, self.name, dtype, column.shape[1:], names=tuple(names), drawn=drawn)

    def columns(self, field: Field) -> tuple[Field, ...]:
        """Return the columns that a store keeps."""
        return (field,)

    def encode(self, field: Field, columns: Arrays) -> Arrays:
        return {column.name: columns[column.name] for column in self.columns(field)}

    def decoder(self, field: Field) -> Callable[[np.ndarray], np.ndarray] | None:
        """Return the function that undoes `encode` for the field's column, if it changes that."""
        return None

    def write(self, field: Field, columns: Arrays, geometry: Geometry, out: Arrays) -> None:
        """Fill the field's arrays of a batch."""
        out[field.name][:] = columns[field.name]

    def subjects(self, field: Field, columns: Arrays) -> np.ndarray | None:
        """Return each sample's box to preload a crop around. An inverted one stands for none."""
        return None


class Numbers(LabelKind):
    """Flags, measurements, ids, and arrays of one shape."""

    name = "numbers"


class PixelKind(Kind):
    """A file for each sample, kept as a blob. `mask_values` are its words for `--mask-values`."""

    is_moved = True
    mask_values: tuple[str, ...] = ()
    dtype: str
    channels: tuple[int, ...]

    def bands_in(self, header: "ImageHeader", decoding: Decoding) -> int:
        """Return how many bands this file would give, or 0 if the kind has no choice."""
        return 0

    def with_bands(self, field: Field, count: int) -> Field:
        """Return the field for files that have so many bands."""
        return field

    def raw_bytes(self, header: "ImageHeader") -> int:
        """Return what a pixel of this file takes if it is stored without compression."""
        return header.bands * min(max(header.depth, 1), 4)

    def mask_value(self, field: Field) -> str:
        """Return the word of `--mask-values` that reads other files as this field's were read."""
        return self.mask_values[0]

    def encode(
        self, field: Field, file: bytes, image: "ImageHeader", settings: Settings
    ) -> tuple[Rendition, Facts]:
        """Encode a file, or raise BadImage if it does not fit the field or its `image`."""
        raise NotImplementedError

    def inspect(self, field: Field, file: bytes, image: "ImageHeader", decoding: Decoding) -> Facts:
        """Return those of `encode`'s facts that are quick to find."""
        return header_on(image, field, file, decoding)[1]

    def settled(self, field: Field, sorts: Sequence[Sort]) -> Field:
        """Return the field with what only the whole set can tell."""
        return field

    def warnings(self, field: Field, sorts: Sequence[Sort]) -> list[str]:
        """Return what a trainer should hear of the whole set's speed."""
        return []

    def refuse_doubts(self, field: Field, sorts: Sequence[Sort], assumed: Container[str]) -> None:
        for doubted, text, flag in self.doubts(field, sorts):
            if doubted and flag not in assumed:
                raise LoaderError(f"{doubted[0].first} {text}.")

    def doubts(self, field: Field, sorts: Sequence[Sort]) -> Iterator[Doubt]:
        text = (
            f"and its {field.name} have different EXIF rotations, and their sizes don't tell "
            "whether they fit as shown or as stored. Pass --assume exif=apply for as shown, or "
            "--assume exif=ignore for as stored"
        )
        yield with_any(sorts, "tags_differ"), text, "exif"


class PlaneKind(PixelKind):
    """One value for each pixel, which no filter may blend."""

    def read(self, field: Field, file: bytes, decoding: Decoding) -> tuple[np.ndarray, int, Facts]:
        """Return the plane as it is stored, its file's EXIF orientation, and its facts."""
        raise NotImplementedError

    def inspect(self, field: Field, file: bytes, image: "ImageHeader", decoding: Decoding) -> Facts:
        plane, tag, facts = self.read(field, file, decoding)
        return facts | _orientation_on(image, field, plane.shape[::-1], tag)[1]

    def encode(
        self, field: Field, file: bytes, image: "ImageHeader", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import arrays, renditions

        plane, tag, facts = self.read(field, file, settings.decoding)
        orientation, tags = _orientation_on(image, field, plane.shape[::-1], tag)
        plane = arrays.turned(plane, orientation)
        return renditions.of_plane(plane, image.size, settings), facts | tags

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        """Fill one sample's array from its decoded plane."""
        raise NotImplementedError


def _orientation_on(
    image: "ImageHeader", field: Field, stored: tuple[int, ...], tag: int
) -> tuple[int, Facts]:
    """Return the orientation that lays a second file of this stored size on its upright image.

    That is its own tag if it was made for the image as shown, and else the image's.
    """
    wanted = image.width * field.scale, image.height * field.scale
    sizes = {turn: stored[::-1] if turn > 4 else stored for turn in (tag, image.orientation)}
    if fitting := [turn for turn, size in sizes.items() if size == wanted]:
        return fitting[0], {"tags_differ": 1} if len(fitting) > 1 else {}
    width, height = sizes[tag]
    rule = "of the image's size" if field.scale == 1 else f"{field.scale} times the image's size"
    cure = f"make it {wanted[0]} x {wanted[1]}"
    if field.is_picture and width < image.width and height < image.height:
        cure += ", or give the smaller file as the image"
    raise BadImage(
        "size differs from the image's",
        f"is {width} x {height}, and its image is {image.width} x {image.height}. Every "
        f"{field.name} of this set must be {rule}: {cure}.",
    )


def header_on(
    image: "ImageHeader", field: Field, file: bytes, decoding: Decoding
) -> tuple["ImageHeader", Facts]:
    """Return the header of a second file as it lies on its upright image, and the facts of that."""
    from loader_server.codecs import images

    header = images.read_header(file, decoding)
    orientation, facts = _orientation_on(image, field, header.stored_size, header.orientation)
    width, height = (side * field.scale for side in image.size)
    return dataclasses.replace(header, width=width, height=height, orientation=orientation), facts


def with_any(sorts: Sequence[Sort], *facts: str) -> list[Sort]:
    return [sort for sort in sorts if any(map(sort.facts.get, facts))]


def count_of(sorts: Sequence[Sort]) -> int:
    return sum(sort.count for sort in sorts)
