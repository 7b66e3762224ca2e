"""Make samples fit the fields of `--like`, or those of a source's first samples."""

import dataclasses

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE_ID, Field
from loader_server.fields.objects import BoxList, record_type
from loader_server.fields.table import RESERVED, ROLES
from loader_server.sources.column_names import are_numbers, listed
from loader_server.sources.mapping.column_map import OPTIONAL_TEXT, ColumnMap
from loader_server.sources.mapping.roles import their_roles
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.samples import Samples
from loader_server.sources.spec import Reading


def _keys(samples: Samples) -> list[str]:
    labels = [key for key in samples.columns if key in ROLES or key not in RESERVED]
    return [*samples.paths, *labels, *samples.texts, *([BOXES] if samples.boxes else [])]


def fit_like(samples: Samples, column_map: ColumnMap, like: Reading) -> Samples:
    """Give the samples the other's fields, except where `--column` has the last word."""
    flags, theirs, where = column_map.flags, their_roles(like), printable(samples.files[0])
    uses = [use for columns in column_map.lists for use in columns]
    names = list(dict.fromkeys([*theirs, *(field.name for field in like.schema)]))
    flagged = {names[index] for flag in flags.columns for index in flag.matched(names)}
    flagged |= {use.name for use in uses if use.origin == "flag"}
    asked = flagged | {use.role for use in uses if use.origin == "flag"}
    asked |= {"attributes"} if "tags" in asked else set()
    asked |= {BOXES} if "box" in asked else set()
    waived = flagged | {theirs[name] for name in flagged & theirs.keys()}
    waived |= {"attributes"} if "tags" in waived else set()
    keys = _keys(samples)
    lacking = [x for x in like.schema if x.name not in keys and x.name not in (*waived, IMAGE_ID)]
    lacking = [field for field in lacking if not field.is_optional]
    # The second file stands for the first of the other's files that is lacking.
    second = next((x for x in lacking if x.scale and SECOND in keys), None)
    for field in (field for field in lacking if field is not second):
        if samples.boxes and field.name in ("box", "landmarks"):
            raise LoaderError(
                f"{where} has a list of boxes for each image, and the data of --like has a sample "
                "for each object. Read both with --per-image, or neither."
            )
        raise _lacks(where, field, [name for name in theirs if field.name in (name, theirs[name])])
    spare = {IMAGE_ID, *(use.name for use in uses if use.role == OPTIONAL_TEXT)}
    for key in keys:
        if not like.field(key) and key not in asked and not (key == SECOND and second):
            if key not in spare:
                _refuse_extra(where, key, column_map)
            samples = _without(samples, key)
    for field in like.schema:
        if field.name in ("landmarks", "attributes", "values") and field.name in samples.columns:
            _reorder(samples, field, column_map, flagged, field.name in asked)
        elif field.name == BOXES and samples.boxes:
            samples = with_point_count(samples, field.shape[1], "the data of --like")
    return samples


def _lacks(where: str, field: Field, columns: list[str]) -> LoaderError:
    cure = f"do without it: --column {printable((columns or [field.name])[0])}=skip"
    return LoaderError(
        f"{where} lacks {listed(columns or [field.name])}, which the data of --like has as "
        f"{printable(field.name)}. Add that, give a column its role with --column, or {cure}."
    )


def _refuse_extra(where: str, what: str, column_map: ColumnMap) -> None:
    if not column_map.flags.format:
        raise LoaderError(
            f"{where} has {printable(what)}, and the data of --like has none. To leave that out, "
            f"pass --format {column_map.format} or --column NAME=skip. To keep it, give its "
            "column a role with --column."
        )


def _without(samples: Samples, key: str) -> Samples:
    for name in (key, *(ROLES[key].kind.other_keys if key in ROLES else ())):
        for values in (samples.paths, samples.columns, samples.texts, samples.blanks):
            values.pop(name, None)
    return dataclasses.replace(samples, boxes=None) if key == BOXES else samples


def _reorder(
    samples: Samples, field: Field, column_map: ColumnMap, flagged: set[str], is_asked: bool
) -> None:
    """Put a field's columns or points into the other's order. Those of `--column` come last."""
    key, where = field.name, printable(samples.files[0])
    names, count = samples.item_names.get(key, []), samples.columns[key].shape[1]
    if not names or not field.names or are_numbers(names) or are_numbers(field.names):
        if count == field.shape[0]:
            samples.item_names[key] = list(field.names)
        elif not flagged:
            raise LoaderError(
                f"{where} has {count} {key}, and the data of --like has {field.shape[0]}. Give "
                f"data with the same {key}, or leave out --like."
            )
        return
    # A store of format 1 parts a point's words only where its column had a separator.
    spelled = {name.casefold().replace("_", ""): name for name in field.names}
    names = [
        x if x in field.names else spelled.get(x.casefold().replace("_", ""), x) for x in names
    ]
    missing = [name for name in field.names if name not in names and name not in flagged]
    if missing and not (key == "landmarks" and flagged):
        raise _lacks(where, field, missing)
    order = [names.index(name) for name in field.names if name in names]
    extras = [place for place in range(count) if place not in order]
    if extras and not is_asked:
        _refuse_extra(where, listed([names[place] for place in extras]), column_map)
    order += extras if is_asked else []
    samples.item_names[key] = [names[place] for place in order]
    for name in {key, *ROLES[key].kind.other_keys} & samples.columns.keys():
        samples.columns[name] = np.ascontiguousarray(samples.columns[name][:, order])


def with_point_count(samples: Samples, wanted: int, whose: str) -> Samples:
    """Give boxes without any points as many missing ones as the other boxes have."""
    if not samples.boxes or (count := samples.boxes.num_points) == wanted:
        return samples
    if count:
        raise LoaderError(
            f"{printable(samples.files[0])} has {count} points for each box, and {whose} has "
            f"{wanted}. Give data with the same points."
        )
    records = np.zeros(len(samples.boxes.records), record_type(wanted))
    for name in ("box", "label", "crowd"):
        records[name] = samples.boxes.records[name]
    return dataclasses.replace(samples, boxes=BoxList(records, samples.boxes.counts))


def fit_first(samples: Samples, schema: tuple[Field, ...]) -> Samples:
    """Refuse later samples whose labels have other shapes than the first ones."""
    for field in schema:
        column = samples.columns.get(field.name)
        if field.name == BOXES:
            samples = with_point_count(samples, field.shape[1], "the first shard")
        elif column is not None and column.shape[1:] != field.shape and samples.is_usable.any():
            raise LoaderError(
                f"{printable(samples.files[0])} differs from the first samples: its "
                f"{printable(field.name)} has another count of numbers. Leave it out, or pass "
                "--column NAME=skip."
            )
    return samples
