"""What a kind of field says. Each kind is a subclass in a module of its own.

These modules load in every process, so they import OpenCV and the kernels only where they use them.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import DTYPES, Field
from loader_server.codecs.codec import Rendition
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Decoding, Settings

if TYPE_CHECKING:
    from loader_server.codecs.images import ImageHeader

# Arrays by name, with a row for each sample.
Arrays = dict[str, np.ndarray]
# What a kind notes of one file as it encodes it, in order to judge the whole set.
Facts = dict[str, int]
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if name != "bfloat16"}


class Geometry(NamedTuple):
    """How one view moves its samples. `mirror[k]` is the point that a mirror puts in place k."""

    matrices: np.ndarray
    fences: np.ndarray
    sizes: np.ndarray
    mirror: np.ndarray

    def take(self, rows: np.ndarray) -> "Geometry":
        sizes = self.sizes.take(rows, axis=1)
        return Geometry(self.matrices[rows], self.fences[rows], sizes, self.mirror)


class Sort(msgspec.Struct, array_like=True):
    """Files that have the same facts. `first` names the sample of the first, with its line."""

    facts: Facts
    first: str
    count: int = 1


class Doubt(NamedTuple):
    """A reason to refuse a build, if there are any such files.

    Attributes:
        text: It follows the first sample's name, and names the flag that ends the doubt.
        assumed: The NAME of that flag, if it is an `--assume`.
    """

    sorts: Sequence[Sort]
    text: str
    assumed: str = ""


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


class PixelKind(Kind):
    """A file for each sample, which a store keeps as a blob.

    Attributes:
        mask_values: The words of `--mask-values` that give a second file this kind.
    """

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
        """Raise BadImage for a file that does not fit the field, or the sample's `image`."""
        raise NotImplementedError

    def inspect(self, field: Field, file: bytes, image: "ImageHeader", decoding: Decoding) -> Facts:
        """Return those of `encode`'s facts that are quick to find."""
        raise NotImplementedError

    def settled(self, field: Field, sorts: Sequence[Sort]) -> Field:
        """Return the field with what only the whole set can tell."""
        return field

    def warnings(self, field: Field, sorts: Sequence[Sort]) -> list[str]:
        """Return what a trainer should hear of the whole set's speed."""
        return []

    def refuse_doubts(self, field: Field, sorts: Sequence[Sort], assumed: Container[str]) -> None:
        for doubt in self.doubts(field, sorts):
            if doubt.sorts and doubt.assumed not in assumed:
                raise LoaderError(f"{doubt.sorts[0].first} {doubt.text}.")

    def doubts(self, field: Field, sorts: Sequence[Sort]) -> Iterator[Doubt]:
        text = (
            f"and its {field.name} have different EXIF rotations, and their sizes don't tell "
            "whether they fit as shown or as stored. Pass --assume exif=apply for as shown, or "
            "--assume exif=ignore for as stored"
        )
        yield Doubt(with_any(sorts, "tags_differ"), text, "exif")


class PlaneKind(PixelKind):
    """One value for each pixel, which no filter may blend."""

    def read(self, field: Field, file: bytes, decoding: Decoding) -> tuple[np.ndarray, int, Facts]:
        """Return the plane as it is stored, its file's EXIF orientation, and its facts."""
        raise NotImplementedError

    def inspect(self, field: Field, file: bytes, image: "ImageHeader", decoding: Decoding) -> Facts:
        plane, tag, facts = self.read(field, file, decoding)
        return facts | orientation_on(image, field, plane.shape[::-1], tag)[1]

    def encode(
        self, field: Field, file: bytes, image: "ImageHeader", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import images, renditions

        plane, tag, facts = self.read(field, file, settings.decoding)
        orientation, tags = orientation_on(image, field, plane.shape[::-1], tag)
        plane = images.upright(plane, orientation)
        return renditions.of_plane(plane, image.size, settings), facts | tags

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        """Fill one sample's array from its decoded plane."""
        raise NotImplementedError


def orientation_on(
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


def check_bands(field: Field, found: int, wanted: int) -> None:
    if found != wanted:
        raise BadImage(
            "number of bands differs",
            f"has {found} {'band' if found == 1 else 'bands'}, and every {field.name} of this set "
            f"must have {wanted}. Save it with those.",
        )


def with_any(sorts: Sequence[Sort], *facts: str) -> list[Sort]:
    return [sort for sort in sorts if any(map(sort.facts.get, facts))]


def count_of(sorts: Sequence[Sort]) -> int:
    return sum(sort.count for sort in sorts)
