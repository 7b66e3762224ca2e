"""Tell a source's fields and its mirror pairs from its first samples and some of their files."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from loader_client.protocol import limits, urls
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOXES, IMAGE, IMAGE_ID, Field, Schema
from loader_server.codecs.arrays import is_npy
from loader_server.codecs.codec import BadImage
from loader_server.codecs.images import ImageHeader, decode_values, read_header
from loader_server.fields import mask, mirror, table
from loader_server.fields.classes import BY_NAME
from loader_server.fields.image import bands_of
from loader_server.fields.kind import LabelKind, PixelKind, Sort
from loader_server.fields.mirror import Mirror
from loader_server.problems import location
from loader_server.sources.files import Files
from loader_server.sources.mapping.classes import check_names
from loader_server.sources.mapping.column_map import OPTIONAL_TEXT, ColumnMap
from loader_server.sources.notation import CONTROL_WORDS, words
from loader_server.sources.reading.rows import SECOND, Hint
from loader_server.sources.samples import Samples, spread
from loader_server.sources.spec import decoding_of
from loader_server.storage import tree

_LOOKED_AT = 24


class _Example(NamedTuple):
    """One file of a sample, with its image's header. `sample` and `name` start with "list:line"."""

    sample: str
    name: str
    image: ImageHeader
    file: bytes


def pixel_fields(
    column_map: ColumnMap, samples: Samples, files: Files, mask_values: str
) -> dict[str, Field]:
    """Return the field of each role of files, or refuse what some samples show to be unclear."""
    like, assumed = column_map.flags.like, column_map.flags.assumed
    if assumed.get("alpha") == "mask" and len(samples.paths) == 1:
        raise LoaderError(
            f"{printable(samples.files[0])} gives no masks, so --assume alpha=mask reads none. "
            "Give a list that names each file twice, as 'a.png a.png', or pass --assume alpha=drop."
        )
    liked = {x.name: x for x, _ in table.having(Schema(like.schema if like else ()), PixelKind)}
    extras = {use.name: use.role for use in column_map.uses if use.role in table.EXTRA_ROLES}
    flagged = table.MASK_VALUES.get(mask_values, "mask" if assumed.get("alpha") == "mask" else "")
    fields, decoding, paths = {}, decoding_of(assumed), samples.paths
    read = functools.cache(files.read)
    for role, references in samples.references.items():
        rows = spread(np.flatnonzero(samples.is_usable & (references != b"")), _LOOKED_AT).tolist()
        examples, scales, counts = [], [], []
        for row in rows:
            with contextlib.suppress(BadImage):
                image = read_header(read(samples.references[IMAGE][row]), decoding)
                where = location(samples.files[row], int(samples.lines[row]))
                name = f"{where}: {printable(paths[role][row])}"
                examples.append(_Example(samples.where(row), name, image, read(references[row])))
        key = flagged if flagged and paths.keys() - {IMAGE, *extras} == {role} else role
        if key == SECOND:
            called = {x for use in column_map.uses if use.role == SECOND for x in words(use.name)}
            for row in rows[:1]:  # Its path may say what it is too, where its image's does not.
                called |= set(words(paths[SECOND][row])) - set(words(paths[IMAGE][row]))
            free = [name for name in (flagged, *liked) if name in table.ROLES and name not in paths]
            key = free[0] if free else _key_of(examples, called)
        if key != role and key in paths:
            raise LoaderError(f"Two columns give the {key}. Pass --column NAME=skip for one.")
        # The scale and the bands are those of `--like`, or else those of most of the files.
        pixel_role, theirs = table.PIXEL_ROLES[extras.get(key, key)], liked.get(key)
        kind = cast(PixelKind, pixel_role.kind)
        for example in examples:
            with contextlib.suppress(BadImage):
                header = read_header(example.file, decoding)
                scales.append(round(max(header.size) / max(example.image.size)))
                counts.append(kind.bands_in(header, decoding))
        field = pixel_role.pixel_field(key, scale=theirs.scale if theirs else _usual(scales, 1))
        if theirs and (theirs.kind == field.kind or theirs.is_picture and field.is_picture):
            counts = [bands_of(theirs)]
        field = kind.with_bands(field, _usual(counts, bands_of(field)))
        if field.kind == mask.Mask.name:
            field = replace(field, reading=mask.reading_of(mask_values, theirs))
        fields[role], kind, sorts, errors = field, cast(PixelKind, table.kind_of(field)), [], []
        for sample, name, image, file in examples:
            try:
                sorts.append(Sort(kind.inspect(field, file, image, decoding), sample))
            except BadImage as error:
                errors.append(f"{name} {error}")
        if errors and not sorts:
            raise LoaderError(errors[0])
        kind.refuse_doubts(field, sorts, assumed)
    return fields


def _usual(numbers: Sequence[int], default: int) -> int:
    return statistics.mode(sorted(filter(None, numbers)) or [default])


def _key_of(examples: Sequence[_Example], called: set[str]) -> str:
    """Return the batch key that nearly all of these second files plainly have."""
    keys, is_called_depth = {}, "depth" in called and "mask" not in called
    for _, name, image, file in examples:
        with contextlib.suppress(BadImage):
            if is_npy(file):
                keys[name] = "depth" if is_called_depth else ""
                continue
            is_grey = (header := read_header(file)).bands == 1 and header.mode != "1"
            if file.startswith(b"Pf") or is_called_depth and is_grey:
                keys[name] = "depth"
            elif called & CONTROL_WORDS:
                keys[name] = "target_image"
            elif (values := decode_values(file)).min() != values.max():
                look = mask.look_of(values, header)
                is_picture = look == "picture" and (image.is_wide_grey or not header.is_wide_grey)
                keys[name] = "target_image" if is_picture else "mask" if look == "classes" else ""
    usual = statistics.mode(keys.values() or ["mask"])
    if usual and list(keys.values()).count(usual) >= 0.75 * len(keys):
        return usual
    raise LoaderError(
        f"{min(keys, key=keys.__getitem__)} could be a mask or a picture. Pass --mask-values index "
        "for class numbers, binary for black and white, image for a picture or a mask in colours, "
        "or depth for measurements."
    )


def schema_of(
    column_map: ColumnMap, samples: Samples, of_files: Mapping[str, Field], is_whole: bool
) -> tuple[Field, ...]:
    """Return the fields in the order of a batch's keys. `of_files` has the pixel fields by key."""
    where, like, fields = printable(samples.files[0]), column_map.flags.like, []
    for name in itertools.chain(column_map.roles, *samples.item_names.values()):
        if urls.public(name) != name:
            raise LoaderError(
                f"{where}: {printable(name)} would name a class or a column, and so its login or "
                "query would be stored. If its column names files, pass --column with mask or "
                "target_image, and their host as --root. Or else remove that part."
            )
    for key, role in table.ROLES.items():
        names, numbering = samples.item_names.get(key, ()), column_map.numbering_of(key)
        if key in of_files:
            fields.append(of_files[key])
        elif isinstance(role.kind, LabelKind) and key in samples.columns:
            fields.append(role.kind.field(key, samples.columns[key], names, role.drawn))
        elif key == BOXES and samples.boxes:
            fields.append(table.OBJECTS.field(key, samples.boxes, names, role.drawn))
        if key in ("label", BOXES) and fields[-1].name == key:
            # Rows keep a name's hash where they can, so that a new class changes no other row.
            is_named = numbering.by == "name" and is_whole and len(set(names)) == len(names)
            is_hashed = numbering.by == "order" or is_named and (samples.classes(key) >= 0).all()
            check_names(where, names if numbering.by == "order" else ())
            theirs = like.field(key) if like and numbering.giver == "--like" else None
            span = theirs.span if theirs else (0, 0)
            fields[-1] = replace(fields[-1], reading=BY_NAME if is_hashed else "", span=span)
    fields += [field for key, field in of_files.items() if key not in table.ROLES]
    # Only batches with boxes have the id unasked, since `to_targets` finds it there.
    optional = {use.name for use in column_map.uses if use.role in (OPTIONAL_TEXT, IMAGE_ID)}
    optional -= {IMAGE_ID} if samples.boxes else set()
    others = [
        replace(table.NUMBERS.field(name, column, (), ""), is_optional=name in optional)
        for name, column in samples.columns.items()
        if name not in table.RESERVED
    ] + [table.TEXT.field(name, name in optional) for name in samples.texts]
    ranks = {field.name: rank for rank, field in enumerate(like.schema if like else ())}
    fields += sorted(others, key=lambda field: ranks.get(field.name, len(ranks)))
    if len(fields) > limits.FIELDS:
        raise LoaderError(
            f"{where}: {len(fields)} fields are past the limit of {limits.FIELDS}, from "
            f"{printable(fields[limits.FIELDS].name)} on. Give some the role values or skip."
        )
    return tuple(fields)


def mirror_of(column_map: ColumnMap, samples: Samples, hint: Hint, scheme: str | None) -> Mirror:
    """Return the pairs of `--landmark-scheme`, of `--like`, of the format, or of the points."""
    if "landmarks" in samples.columns:
        key, usable = "landmarks", samples.is_usable
        points, labelled = samples.columns[key][usable], samples.columns["labelled"][usable]
    elif samples.boxes and samples.boxes.num_points:
        key, records = BOX_LANDMARKS, samples.boxes.records
        points, labelled = records["points"], records["labelled"]
    else:
        return Mirror(None, None)
    flags, names = column_map.flags, samples.item_names.get(key) or hint.names
    if scheme is None and (flags.like or hint.mirror):
        return flags.like.mirror if flags.like else Mirror("file", list(hint.mirror))
    if scheme is None and not names and flags.assumed.get("skeleton") == "all":
        return Mirror(None, None, "Its skeletons differ: --assume skeleton=NAME reads one of them.")
    return mirror.choose(scheme, points, labelled, names, tree.read)
