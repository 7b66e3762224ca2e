"""The fields of a sample's further files: their kind, their scale, and how a mask is read."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import msgspec

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE, Field, Schema
from loader_server.codecs import images
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Decoding
from loader_server.fields.depth import is_npy
from loader_server.fields.kind import PixelKind
from loader_server.fields.mask import look_of, unlike_binary
from loader_server.fields.table import MASK_VALUES, ROLES, having, kind_of
from loader_server.sources.column_names import words
from loader_server.sources.reading.rows import SECOND

_MASK, _TARGET, _DEPTH, _UNCLEAR = "mask", "target_image", "depth", ""
_CONTROL_WORDS = {"conditioning", "condition", "cond", "control"}


@dataclass(frozen=True)
class Example:
    """One file of a sample, with its image. `where` is the sample's "list:line"."""

    where: str
    name: str
    image: bytes
    file: bytes

    def refusal(self, text: object) -> LoaderError:
        return LoaderError(f"{self.where}: {printable(self.name)} {text}")


def pixel_fields(
    examples: Mapping[str, Sequence[Example]],
    called: str,
    mask_values: str,
    like: Schema,
    assumed: Mapping[str, str],
) -> dict[str, Field]:
    """Return each role's field, or raise the first doubt that no name in `assumed` settles."""
    liked = {field.name: field for field, _ in having(like, PixelKind) if field.name != IMAGE}
    flagged, fields = MASK_VALUES.get(mask_values), {}
    for role, files in examples.items():
        key = flagged if flagged and examples.keys() - {IMAGE} == {role} else role
        if key == SECOND:
            free = [name for name in (flagged, *liked) if name and name not in examples]
            key = free[0] if free else _key_of(files, set(words(called)), assumed)
            if key in examples:
                raise LoaderError(f"Two columns give the {key}. Pass --column NAME=skip for one.")
        kind, reading, scale = cast(PixelKind, ROLES[key].kind), "", 1
        if key == _MASK:
            reading = kind.mask_value(liked[key]) if key in liked else "auto"
            reading = mask_values if key == flagged else reading
        elif key == _TARGET:
            scale = liked[key].scale if key in liked else _scale(files)
        fields[role] = kind.field(key, ROLES[key].drawn, reading, scale)
        _check(fields[role], files, mask_values, assumed)
    return fields


def _key_of(files: Sequence[Example], name: set[str], assumed: Mapping[str, str]) -> str:
    if assumed.get("alpha") == "mask":
        return _MASK
    keys: dict[Example, str] = {}
    for example in files:
        with contextlib.suppress(BadImage):
            if (key := _plain_key(example, name)) is not None:
                keys[example] = key
    [(usual, count)] = Counter(keys.values()).most_common(1) or [(_MASK, 0)]
    if usual and count >= 0.75 * len(keys):
        return usual
    raise min(keys, key=keys.__getitem__).refusal(
        "could be a mask or a picture. Pass --mask-values index for class numbers, binary for "
        "black and white, image for a picture or a mask in colours, or depth for measurements."
    )


def _plain_key(example: Example, name: set[str]) -> str | None:
    """Return what one file plainly is, or `_UNCLEAR`. A file of one value gives None."""
    is_called_depth = "depth" in name and "mask" not in name
    if is_npy(example.file):
        return _DEPTH if is_called_depth else _UNCLEAR
    header = images.read_header(example.file)
    if example.file.startswith(b"Pf") or is_called_depth and header.is_grey:
        return _DEPTH
    if name & _CONTROL_WORDS:
        return _TARGET
    values = images.decode_values(example.file)
    if values.min() == values.max():
        return None
    look = look_of(values, header)
    if look == "picture" and header.is_wide_grey:
        return _TARGET if images.read_header(example.image).is_wide_grey else _UNCLEAR
    return {"classes": _MASK, "picture": _TARGET}.get(look, _UNCLEAR)


def _scale(files: Sequence[Example]) -> int:
    """Return how many times as large as its image a target usually is."""
    scales = []
    for example in files:
        with contextlib.suppress(BadImage):
            small, large = (max(images.read_header(x).size) for x in (example.image, example.file))
            scales.append(max(round(large / small), 1))
    return max(sorted(scales), key=scales.count, default=1)


def _check(field: Field, files: Sequence[Example], flag: str, assumed: Mapping[str, str]) -> None:
    decoding = msgspec.convert(assumed, Decoding, strict=False)
    kind, facts, errors = cast(PixelKind, kind_of(field)), {}, []
    for example in files:
        with contextlib.suppress(BadImage):
            image = images.read_header(example.image, decoding)
            try:
                facts[example] = kind.inspect(field, example.file, image, decoding)
            except BadImage as error:
                errors.append(example.refusal(error))
    if errors and not facts:
        raise errors[0]
    noted = list(facts.values())
    of_like = [unlike_binary(noted)] if field.reading == "binary" and flag != "binary" else []
    for samples, text, name in kind.doubts(field, {}, noted) + of_like:
        if samples.any() and name not in assumed:
            raise list(facts)[samples.argmax()].refusal(f"{text}.")
