"""The fields of a sample's files: their kind, their scale, and how a mask is read."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import IMAGE, Field, Schema
from loader_server.codecs.arrays import is_npy
from loader_server.codecs.errors import BadImage
from loader_server.codecs.images import ImageHeader, decode_values, read_header
from loader_server.codecs.settings import Decoding
from loader_server.fields import mask
from loader_server.fields.image import bands_of
from loader_server.fields.kind import PixelKind, Sort
from loader_server.fields.table import MASK_VALUES, PIXEL_ROLES, ROLES, Role, having, kind_of
from loader_server.sources.assumptions import decoding_of
from loader_server.sources.column_names import CONTROL_WORDS, words
from loader_server.sources.reading.rows import SECOND

_MASK, _TARGET, _DEPTH, _UNCLEAR = "mask", "target_image", "depth", ""


@dataclass(frozen=True)
class Example:
    """One file of a sample, with its image's header. `sample` and `name` start with "list:line"."""

    sample: str
    name: str
    image: ImageHeader
    file: bytes


def pixel_fields(
    examples: Mapping[str, Sequence[Example]],
    called: str,
    mask_values: str,
    like: Schema,
    assumed: Mapping[str, str],
    extras: Mapping[str, str],
) -> dict[str, Field]:
    """Return each role's field, or refuse what these examples show to be unclear.

    `extras` has the roles of the files that come under names of their own.
    """
    liked = {field.name: field for field, _ in having(like, PixelKind)}
    flagged = MASK_VALUES.get(mask_values, _MASK if assumed.get("alpha") == "mask" else "")
    fields, decoding, seconds = {}, decoding_of(assumed), examples.keys() - {IMAGE, *extras}
    for role, files in examples.items():
        key = flagged if flagged and seconds == {role} else role
        if key == SECOND:
            free = [name for name in (flagged, *liked) if name in ROLES and name not in examples]
            key = free[0] if free else _key_of(files, set(words(called)))
        if key != role and key in examples:
            raise LoaderError(f"Two columns give the {key}. Pass --column NAME=skip for one.")
        field = _field_of(PIXEL_ROLES[extras.get(key, key)], key, files, liked.get(key), decoding)
        if field.kind == mask.Mask.name:
            field = replace(field, reading=mask.reading_of(mask_values, liked.get(key)))
        fields[role], kind = field, cast(PixelKind, kind_of(field))
        sorts, errors = [], []
        for example in files:
            try:
                facts = kind.inspect(field, example.file, example.image, decoding)
                sorts.append(Sort(facts, example.sample))
            except BadImage as error:
                errors.append(f"{example.name} {error}")
        if errors and not sorts:
            raise LoaderError(errors[0])
        kind.refuse_doubts(field, sorts, assumed)
    return fields


def _key_of(files: Sequence[Example], name: set[str]) -> str:
    keys: dict[str, str] = {}
    for example in files:
        with contextlib.suppress(BadImage):
            if (key := _plain_key(example, name)) is not None:
                keys[example.name] = key
    usual = statistics.mode(keys.values() or [_MASK])
    if usual and list(keys.values()).count(usual) >= 0.75 * len(keys):
        return usual
    raise LoaderError(
        f"{min(keys, key=keys.__getitem__)} could be a mask or a picture. Pass --mask-values index "
        "for class numbers, binary for black and white, image for a picture or a mask in colours, "
        "or depth for measurements."
    )


def _plain_key(example: Example, name: set[str]) -> str | None:
    """Return what one file plainly is, or `_UNCLEAR`. A file of one value gives None."""
    is_called_depth = "depth" in name and "mask" not in name
    if is_npy(example.file):
        return _DEPTH if is_called_depth else _UNCLEAR
    header = read_header(example.file)
    if (
        example.file.startswith(b"Pf")
        or is_called_depth
        and header.bands == 1
        and header.mode != "1"
    ):
        return _DEPTH
    if name & CONTROL_WORDS:
        return _TARGET
    values = decode_values(example.file)
    if values.min() == values.max():
        return None
    look = mask.look_of(values, header)
    if look == "picture" and (example.image.is_wide_grey or not header.is_wide_grey):
        return _TARGET
    return _MASK if look == "classes" else _UNCLEAR


def _field_of(
    role: Role, key: str, files: Sequence[Example], liked: Field | None, decoding: Decoding
) -> Field:
    """Return the field with the scale and the bands of `--like`, or else of most of its files."""
    kind, scales, counts = cast(PixelKind, role.kind), [], []
    for example in files:
        with contextlib.suppress(BadImage):
            header = read_header(example.file, decoding)
            scales.append(round(max(header.size) / max(example.image.size)))
            counts.append(kind.bands_in(header, decoding))
    field = role.pixel_field(key, scale=liked.scale if liked else _usual(scales, 1))
    is_alike = liked and (liked.kind == field.kind or liked.is_picture and field.is_picture)
    usual = bands_of(liked) if liked and is_alike else _usual(counts, bands_of(field))
    return kind.with_bands(field, usual)


def _usual(numbers: Sequence[int], default: int) -> int:
    return statistics.mode(sorted(filter(None, numbers)) or [default])
