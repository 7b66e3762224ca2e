"""The table of kinds, and the batch keys whose meaning is fixed."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Field, Schema
from loader_server.fields.boxes import Boxes
from loader_server.fields.classes import Classes
from loader_server.fields.depth import Depth
from loader_server.fields.image import Image
from loader_server.fields.kind import Kind, PixelKind
from loader_server.fields.mask import Mask
from loader_server.fields.numbers import Numbers
from loader_server.fields.objects import Objects
from loader_server.fields.points import Points
from loader_server.fields.text import Text

_K = TypeVar("_K", bound=Kind)


class Role(NamedTuple):
    """`drawn` is a style of `protocol.drawing`. Data that `classifies` is stored smaller."""

    kind: Kind
    drawn: str = ""
    classifies: bool = False


OBJECTS = Objects()
# In the order of a batch's keys. The first is the sample's image, which every schema has.
ROLES = {
    "image": Role(Image(), "picture"),
    "target_image": Role(Image(), "beside"),
    "landmarks": Role(Points(), "dots"),
    "label": Role(Classes(), "class", classifies=True),
    "attributes": Role(Numbers(), "flags", classifies=True),
    "values": Role(Numbers()),
    "box": Role(Boxes(), "outline"),
    "boxes": Role(OBJECTS, "outlines"),
    "mask": Role(Mask(), "tint"),
    "depth": Role(Depth(), "beside"),
}
# The kinds of a field under a name of its own.
NUMBERS, TEXT = Numbers(), Text()
KINDS = {kind.name: kind for kind in (*(role.kind for role in ROLES.values()), NUMBERS, TEXT)}

# What every batch has beside its fields.
INDEX = Field("index", NUMBERS.name, "int64", drawn="number")
AFFINE = Field("affine", NUMBERS.name, "float32", (2, 3))
IS_PADDING = Field("is_padding", NUMBERS.name, "bool")
IMAGE_SIZE = Field("image_size", NUMBERS.name, "int64", (2,))
# No field may take these names. The last ones are those of ops.
RESERVED = frozenset(
    [*ROLES, *(key for kind in KINDS.values() for key in kind.other_keys)]
    + [field.name for field in (INDEX, AFFINE, IS_PADDING)]
    + ["heatmaps", IMAGE_SIZE.name]
)
# For each word of `--mask-values`, the field that it makes of a pair's second file.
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
    """The fields whose kind is a subclass of `base`, each with its kind."""
    for field in schema:
        if isinstance(kind := kind_of(field), base):
            yield field, kind


def num_points(schema: Schema) -> int:
    """Of each sample, or of each of its boxes. No data has both."""
    counts = [field.shape[0] for field in schema.of_kind(Points.name)]
    return sum(counts + [field.shape[1] for field in schema.of_kind(Objects.name)])
