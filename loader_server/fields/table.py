"""The table of kinds, and the batch keys whose meaning is fixed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import ANY_LENGTH, IMAGE, Field, Schema
from loader_server.fields.classes import Classes
from loader_server.fields.image import Bands, Image, Raster
from loader_server.fields.kind import Kind, Numbers, PixelKind, Text
from loader_server.fields.mask import Depth, Mask
from loader_server.fields.objects import Boxes, Objects
from loader_server.fields.points import Points

_K = TypeVar("_K", bound=Kind)


class Role(NamedTuple):
    """`drawn` is a style of `delivery.drawing`. Data that `classifies` is stored smaller."""

    kind: Kind
    drawn: str = ""
    classifies: bool = False
    is_target: bool = False

    def pixel_field(self, name: str, reading: str = "", scale: int = 1) -> Field:
        assert isinstance(self.kind, PixelKind)
        form = self.kind.name, self.kind.dtype, (*self.kind.channels, ANY_LENGTH, ANY_LENGTH), scale
        return Field(name, *form, reading=reading, drawn=self.drawn, is_target=self.is_target)


OBJECTS = Objects()
# These are in the order of a batch's keys. Every schema has the first.
ROLES = {
    "image": Role(Image(), "picture"),
    "target_image": Role(Image(), "beside", is_target=True),
    "landmarks": Role(Points(), "dots"),
    "label": Role(Classes(), "class", classifies=True),
    "attributes": Role(Numbers(), "flags", classifies=True),
    "values": Role(Numbers()),
    "box": Role(Boxes(), "outline"),
    "boxes": Role(OBJECTS, "outlines"),
    "mask": Role(Mask(), "tint"),
    "depth": Role(Depth(), "beside"),
}
# A sample may have any number of these, each under a name of its own.
EXTRA_ROLES = {
    "extra_image": Role(Image(), "beside"),
    "extra_mask": Role(Mask(), "tinted"),
    "raster": Role(Raster(), "beside"),
}
PIXEL_ROLES = {key: x for key, x in (ROLES | EXTRA_ROLES).items() if isinstance(x.kind, PixelKind)}
# These are the other kinds of a field under a name of its own.
NUMBERS, TEXT = Numbers(), Text()
_OF_ROLES = (role.kind for role in (ROLES | EXTRA_ROLES).values())
KINDS = {kind.name: kind for kind in (*_OF_ROLES, Bands(), NUMBERS, TEXT)}

# A batch has these keys beside its fields.
INDEX = Field("index", NUMBERS.name, "int64", drawn="number")
AFFINE = Field("affine", NUMBERS.name, "float32", (2, 3))
IS_PADDING = Field("is_padding", NUMBERS.name, "bool")
IMAGE_SIZE = Field("image_size", NUMBERS.name, "int64", (2,))
HEATMAPS, HEATMAP_WEIGHTS = "heatmaps", "heatmap_weights"
# No field may take these names. The last ones are those of ops.
RESERVED = frozenset(
    [*ROLES, *(key for kind in KINDS.values() for key in kind.other_keys)]
    + [field.name for field in (INDEX, AFFINE, IS_PADDING)]
    + [HEATMAPS, HEATMAP_WEIGHTS, IMAGE_SIZE.name]
)
# A field of an extra role may take a name that only says what a second file usually is.
BARRED_TO_EXTRAS = RESERVED - PIXEL_ROLES.keys() | {IMAGE}
# Each word of `--mask-values` makes this field of a pair's second file.
MASK_VALUES = {
    word: key
    for key, role in list(ROLES.items())[1:]
    if isinstance(role.kind, PixelKind)
    for word in role.kind.mask_values
}


def kind_of(field: Field) -> Kind:
    if field.kind not in KINDS:
        raise LoaderError(
            f"The field {printable(field.name)} is of the kind {printable(field.kind)}, which this "
            "loader-server does not know. Upgrade loader-server."
        )
    return KINDS[field.kind]


def having(schema: Schema, base: type[_K]) -> Iterator[tuple[Field, _K]]:
    """Yield the fields whose kind is a subclass of `base`, each with its kind."""
    for field in schema:
        if isinstance(kind := kind_of(field), base):
            yield field, kind


def second_files(schema: Sequence[Field], roles: Mapping[str, str]) -> Schema:
    """Return the pixel fields beside the image that `roles` gives no extra role."""
    return Schema(x for x in schema[1:] if x.scale and roles.get(x.name) not in EXTRA_ROLES)


def num_points(schema: Schema) -> int:
    """Return how many points each sample or each box has. No data has both."""
    counts = [field.shape[0] for field in schema.of_kind(Points.name)]
    return sum(counts + [field.shape[1] for field in schema.of_kind(Objects.name)])
