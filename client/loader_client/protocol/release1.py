"""The batch keys of release 1, whose servers send no schema and whose clients take no other key."""

import msgspec

from loader_client.protocol.fields import ANY_LENGTH, IMAGE, Field, Schema
from loader_client.protocol.messages import Opened

_PLANE = (ANY_LENGTH, ANY_LENGTH)
_PLANES = (ANY_LENGTH, *_PLANE)

# In these shapes, 0 stands for a length that the data decides.
FIELDS = Schema(
    [
        Field("image", IMAGE, shape=_PLANES, scale=1, drawn="picture"),
        Field("target_image", IMAGE, shape=_PLANES, scale=1, drawn="beside"),
        Field("landmarks", "points", shape=(0, 2), drawn="dots"),
        Field("labelled", "numbers", "bool", (0,)),
        Field("visible", "numbers", "bool", (0,)),
        Field("label", "class", "int64", drawn="class"),
        Field("attributes", "numbers", shape=(0,), drawn="flags"),
        Field("values", "numbers", shape=(0,)),
        Field("box", "boxes", shape=(4,), drawn="outline"),
        Field("mask", "mask", "int64", _PLANE, scale=1, drawn="tint"),
        Field("heatmaps", "numbers", shape=_PLANES),
        Field("index", "numbers", "int64", drawn="number"),
        Field("is_padding", "numbers", "bool"),
        Field("affine", "numbers", shape=(2, 3)),
    ]
)


def _names(greeting: Opened) -> dict[str, list[str]]:
    info = greeting.info
    return {"label": info.classes, "attributes": info.attribute_names, "values": info.value_names}


def schema_of(greeting: Opened) -> Schema:
    """A field for each key that the stream's batches can have: from release 1, all of `FIELDS`."""
    if greeting.schema is not None:
        return Schema(greeting.schema)
    names = _names(greeting)
    return Schema(
        msgspec.structs.replace(field, names=tuple(names.get(field.name, ()))) for field in FIELDS
    )


def revealed_keys(greeting: Opened) -> set[str]:
    """The keys that the greeting shows the data to have. Only a batch shows release 1's others."""
    if greeting.schema is not None:
        return {field.name for field in greeting.schema}
    keys = {"image", "index", "is_padding", "affine"}
    if greeting.info.num_landmarks:
        keys |= {"landmarks", "labelled", "visible"}
    return keys | {key for key, names in _names(greeting).items() if names}
