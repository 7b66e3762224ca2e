"""Tell a source's fields and its mirror pairs from its first samples."""

import itertools
from collections.abc import Mapping

from msgspec.structs import replace

from loader_client.protocol import limits, urls
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOXES, IMAGE_ID, Field
from loader_server.fields import mirror
from loader_server.fields.classes import BY_NAME
from loader_server.fields.kind import LabelKind
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import NUMBERS, OBJECTS, RESERVED, ROLES, TEXT
from loader_server.sources.mapping.classes import check_names
from loader_server.sources.mapping.column_map import OPTIONAL_TEXT, ColumnMap
from loader_server.sources.reading import objects
from loader_server.sources.reading.rows import Rows
from loader_server.sources.samples import Samples
from loader_server.storage import tree


def schema_of(
    column_map: ColumnMap, samples: Samples, of_files: Mapping[str, Field], is_whole: bool
) -> tuple[Field, ...]:
    """Return the fields in the order of a batch's keys. `of_files` has the pixel fields by key."""
    where, like = printable(samples.files[0]), column_map.flags.like
    _refuse_secrets(where, column_map, samples)
    fields = []
    for key, role in ROLES.items():
        names = samples.item_names.get(key, ())
        if key in of_files:
            fields.append(of_files[key])
        elif isinstance(role.kind, LabelKind) and key in samples.columns:
            fields.append(role.kind.field(key, samples.columns[key], names, role.drawn))
        elif key == BOXES and samples.boxes:
            fields.append(OBJECTS.field(key, samples.boxes, names, role.drawn))
        if key in ("label", BOXES) and fields[-1].name == key:
            fields[-1] = _of_classes(fields[-1], column_map, samples, is_whole)
    fields += [field for key, field in of_files.items() if key not in ROLES]
    uses = itertools.chain(*column_map.lists)
    # Only batches with boxes have the id unasked, since `to_targets` finds it there.
    optional = {x.name for x in uses if x.role == OPTIONAL_TEXT or x.role == IMAGE_ID}
    optional = optional - {IMAGE_ID} if samples.boxes else optional
    others = [
        replace(NUMBERS.field(name, column, (), ""), is_optional=name in optional)
        for name, column in samples.columns.items()
        if name not in RESERVED
    ] + [TEXT.field(name, name in optional) for name in samples.texts]
    ranks = {field.name: rank for rank, field in enumerate(like.schema if like else ())}
    fields += sorted(others, key=lambda field: ranks.get(field.name, len(ranks)))
    if len(fields) > limits.FIELDS:
        raise LoaderError(
            f"{where}: {len(fields)} fields are past the limit of {limits.FIELDS}, from "
            f"{printable(fields[limits.FIELDS].name)} on. Give some the role values or skip."
        )
    return tuple(fields)


def _of_classes(field: Field, column_map: ColumnMap, samples: Samples, is_whole: bool) -> Field:
    """Rows keep a name's hash where they can, so that a new class changes no other row."""
    numbering = column_map.numbering_of(field.name)
    labels = samples.classes(field.name)
    are_distinct = len(set(field.names)) == len(field.names)
    is_named = numbering.by == "name" and is_whole and are_distinct and (labels >= 0).all()
    if numbering.by == "order":
        check_names(printable(samples.files[0]), field.names)
    theirs = numbering.giver == "--like" and column_map.flags.like
    other = theirs.field(field.name) if theirs else None
    reading = BY_NAME if is_named or numbering.by == "order" else ""
    return replace(field, reading=reading, span=other.span if other else (0, 0))


def _refuse_secrets(where: str, column_map: ColumnMap, samples: Samples) -> None:
    for name in itertools.chain(column_map.roles, *samples.item_names.values()):
        if urls.public(name) != name:
            raise LoaderError(
                f"{where}: {printable(name)} would name a class or a column, and so its login or "
                "query would be stored. If its column names files, pass --column with mask or "
                "target_image, and their host as --root. Or else remove that part."
            )


def mirror_of(samples: Samples, first: Rows, column_map: ColumnMap, flag: str | None) -> Mirror:
    """Return the pairs of `--landmark-scheme`, of `--like`, of the file, or of the points."""
    if "landmarks" in samples.columns:
        key, usable = "landmarks", samples.is_usable
        points, labelled = samples.columns[key][usable], samples.columns["labelled"][usable]
    elif samples.boxes and samples.boxes.num_points:
        key, records = BOX_LANDMARKS, samples.boxes.records
        points, labelled = records["points"], records["labelled"]
    else:
        return Mirror(None, None)
    flags, hints = column_map.flags, first.hints.values()
    names = samples.item_names.get(key) or next(
        (x.names for x in hints if x.role == objects.OBJECTS), ()
    )
    if flag is None and flags.like:
        return flags.like.mirror
    if flag is None and (stated := [hint.mirror for hint in hints if hint.mirror]):
        return Mirror("file", list(stated[0]))
    if flag is None and not names and flags.assumed.get("skeleton") == "all":
        return Mirror(None, None, "Its skeletons differ: --assume skeleton=NAME reads one of them.")
    return mirror.choose(flag, points, labelled, names, tree.read)
