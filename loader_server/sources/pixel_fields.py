"""What only a look at the files tells: their kind, their scale, and how a mask is read."""

import contextlib
import dataclasses
import os
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE, Field, Schema
from loader_server.codecs.errors import BadImage
from loader_server.fields import depth, mask
from loader_server.fields.kind import PixelKind
from loader_server.fields.table import MASK_VALUES, ROLES, having
from loader_server.sources import positions
from loader_server.sources.column_names import words as words_of
from loader_server.sources.like import Reading
from loader_server.sources.readers import Reader
from loader_server.sources.table import SECOND, Table, location, schema_of, spread
from loader_server.sources.watch import Watch

if TYPE_CHECKING:
    from loader_server.codecs.images import Header

_LOOKED_AT = 24
_UNCLEAR, _WIDE = "unclear", "wide"


def settle(table: Table, reader: Reader, mask_values: str, like: Reading | None = None) -> Schema:
    """Give the table's second file its batch key, and return the table's schema."""
    if SECOND in table.files:
        _name_second(table, reader, mask_values, like)
    if table.assumed.get("alpha") == "mask" and "mask" not in table.files:
        table.notes.append(
            f"{printable(table.file)} gives no masks, so --assume alpha=mask reads none. Give a "
            "list that names each file twice, as 'a.png a.png', or pass --assume alpha=drop."
        )
    theirs = Schema(like.schema if like else ())
    readings, scales = {}, {}
    for key in table.files:
        if reading := _reading(table, key, reader, mask_values, theirs):
            readings[key] = reading
        if ROLES[key].kind.name == IMAGE:
            scales[key] = _scale(
                table, key, reader, field.scale if (field := theirs.get(key)) else None
            )
    return schema_of(table, readings, scales)


def _reading(table: Table, key: str, reader: Reader, mask_values: str, theirs: Schema) -> str:
    """For a field that can be read in several ways: that of the flag, or else that of `--like`."""
    words = [word for word in MASK_VALUES if MASK_VALUES[word] == key]
    if len(words) < 2:
        return ""
    if mask_values in words:
        return mask_values
    liked = (kind.mask_value(x) for x, kind in having(theirs, PixelKind) if x.name == key)
    if (reading := next(liked, "auto")) == "binary":
        _doubt_binary(table, key, reader)
    return reading


def _doubt_binary(table: Table, key: str, reader: Reader) -> None:
    """The masks of `--like` are black and white. These may hold classes."""
    for row in spread(len(table), _LOOKED_AT):
        with contextlib.suppress(BadImage):
            data = reader.read(table.references[key][row])
            facts = _mask_facts(data, table)
            if "classes" in facts and _looks_like(data, False) == "index":
                table.notes.append(
                    f"{location(table.file, int(table.lines[row]))}: "
                    f"{printable(table.files[key][row])} seems to hold classes, and is read as "
                    "black and white, like the masks of --like. Pass --mask-values binary if that "
                    "is right, or else --mask-values index."
                )
                return


def _mask_facts(data: bytes, table: Table) -> dict[str, int]:
    kind = mask.Mask()
    return kind.read(kind.field("mask", "", "auto"), data, table.assumed.decoding)[2]


def _name_second(table: Table, reader: Reader, mask_values: str, like: Reading | None) -> None:
    lacking = [key for key in like.file_keys if key not in table.files] if like else []
    if mask_values in MASK_VALUES and MASK_VALUES[mask_values] not in table.files:
        key = MASK_VALUES[mask_values]
    else:
        key = lacking[0] if lacking else MASK_VALUES[_guess(table, reader)]
    if key in table.files:
        table.notes.append(
            f"{printable(table.file)}: {printable(table.files[SECOND][0])} and the files below it "
            f"are not read, as --column gives the {key}. Give their column another role, or skip."
        )
        table.remove(SECOND)
        return
    table.files[key], table.references[key] = table.files.pop(SECOND), table.references.pop(SECOND)
    table.roles = {name: key if role == SECOND else role for name, role in table.roles.items()}
    table.reasons = [
        dataclasses.replace(each, role=key) if each.role == SECOND else each
        for each in table.reasons
    ]


def _is_called_depth(table: Table) -> bool:
    names = [name for name, role in table.roles.items() if role == SECOND]
    # Its path may say it too, where its image's does not.
    names += set(words_of(table.files[SECOND][0])) - set(words_of(table.paths[0]))
    return any("depth" in words_of(name) for name in names)


def _looks(table: Table, reader: Reader, is_called_depth: bool) -> dict[str, list[int]]:
    """Some rows, by what their second files look like."""
    seen: dict[str, list[int]] = {}
    for row in spread(len(table), _LOOKED_AT):
        with contextlib.suppress(BadImage):
            word = _looks_like(reader.read(table.references[SECOND][row]), is_called_depth)
            # Beside an image that has more than 8 bits itself, it is a picture of the same sort.
            if word == _WIDE:
                is_alike = _header(table, reader, table.references[IMAGE][row]).is_wide_grey
                word = "image" if is_alike else "depth"
            if word:
                seen.setdefault(word, []).append(row)
    return seen


def _guess(table: Table, reader: Reader) -> str:
    if table.assumed.get("alpha") == "mask":
        return "index"
    is_called_depth = _is_called_depth(table)
    seen = _looks(table, reader, is_called_depth)
    total = sum(map(len, seen.values()))
    if not total:
        return "index"
    for word, rows in seen.items():
        if word != _UNCLEAR and len(rows) >= 3 * (total - len(rows)):
            if word == "depth" and not is_called_depth:
                table.notes.append(
                    f"{printable(table.file)}: {printable(table.files[SECOND][rows[0]])} and the "
                    "files like it are read as depth. Pass --mask-values depth if that is right, "
                    "or else --mask-values index or image."
                )
            return word
    row = (seen.get(_UNCLEAR) or seen.get("image") or min(seen.values(), key=len))[0]
    raise LoaderError(
        f"{location(table.file, int(table.lines[row]))}: {printable(table.files[SECOND][row])} "
        "could be a mask or a picture. Pass --mask-values index for class numbers, binary for "
        "black and white, image for a picture or a mask in colours, or depth for measurements."
    )


def _looks_like(data: bytes, is_called_depth: bool) -> str | None:
    """A word of `--mask-values`, `_UNCLEAR` or `_WIDE`, if the file shows anything."""
    from loader_server.codecs import images

    if depth.is_npy(data) or is_called_depth and images.read_header(data).is_wide_grey:
        return "depth"
    header = images.read_header(data)
    values = images.decode_values(data)
    if not images.are_whole(values):
        return _WIDE
    if values.min() == values.max():
        return None
    is_flat = values.shape[1] == 1 or (values[:, 1:] == values[:, :-1]).mean() > 0.8
    sample = values[:: len(values) // 256 + 1, :: values.shape[1] // 256 + 1].astype(np.int64)
    if values.ndim == 3:
        has_few_colours = len(np.unique(sample @ (1, 256, 65536))) <= 64
        return _UNCLEAR if has_few_colours and is_flat and not header.lossy else "image"
    return _grey_looks_like(sample, header, bool(is_flat))


def _grey_looks_like(sample: np.ndarray, header: "Header", is_flat: bool) -> str:
    """`is_flat` says that most pixels equal their neighbours."""
    if header.lossy:
        return _UNCLEAR if ((sample < 16) | (sample > 239)).mean() > 0.9 else "image"
    levels, has_palette = len(np.unique(sample)), header.mode == "P"
    has_soft_edges = levels > 16 and np.isin(sample, (0, 255)).mean() > 0.9
    if has_soft_edges and not has_palette:
        return _UNCLEAR
    if levels <= 32 or is_flat and (has_palette or levels <= 100):
        return "index"
    if is_flat:
        return _UNCLEAR
    return _WIDE if header.is_wide_grey else "image"


def _header(table: Table, reader: Reader, reference: bytes) -> "Header":
    from loader_server.codecs import images

    return images.read_header(reader.read(reference), table.assumed.decoding)


def _scale(table: Table, key: str, reader: Reader, wanted: int | None) -> int:
    """That of `--like`, or the usual one. If no file fits any, the nearest is the best advice."""
    exact: Counter[int] = Counter()
    near: Counter[int] = Counter()
    for row in spread(len(table), _LOOKED_AT):
        with contextlib.suppress(BadImage):
            width, height = _header(table, reader, table.references[IMAGE][row]).size
            own = _header(table, reader, table.references[key][row]).size
            scale = max(round(own[0] / width), 1)
            (exact if own == (width * scale, height * scale) else near)[scale] += 1
    counts = exact or near
    usual = max(sorted(counts), key=counts.__getitem__, default=1)
    if wanted and exact and wanted not in exact:
        raise LoaderError(
            f"{printable(table.file)}: each {key} is {usual} times its image's size, and in the "
            f"data of --like it is {wanted} times. Resize them, or leave out --like."
        )
    return wanted or usual


def mask_reading(table: Table, field: Field, reader: Reader, watch: Watch) -> str:
    """What a build would make of `auto`."""
    facts = []
    for reference in table.references[field.name]:
        watch.add(os.fsdecode(reference))
        with contextlib.suppress(BadImage):
            facts.append(_mask_facts(reader.read(reference), table))
    return ROLES[field.name].kind.settled(field, {}, facts).reading


def in_pixels(table: Table, reader: Reader, watch: Watch) -> Table:
    """Turn fractions into pixels. A sample is skipped if its image does not tell its size."""
    sizes = np.zeros((len(table), 2), np.int64)
    for row, reference in enumerate(table.references[IMAGE]):
        # The labels now depend on the image, whether its sample stays or not.
        watch.add(os.fsdecode(reference))
        try:
            sizes[row] = _header(table, reader, reference).size
        except BadImage as error:
            table.problems.append(table.problem(row, error.cause, f"{table.paths[row]} {error}"))
    for key, values in positions.coordinates_of(table).items():
        if key in table.fractions and values.size:
            own = sizes if key in table.columns or not table.boxes else sizes[table.boxes.owners]
            values[...] = (values.reshape(len(own), -1, 2) * own[:, None]).reshape(values.shape)
    table.fractions = []
    return table.select(np.flatnonzero(sizes[:, 0]))
