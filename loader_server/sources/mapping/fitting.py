"""Make samples fit the fields of `--like`, or those of a source's first samples."""

from collections.abc import Sequence

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE_ID, Field
from loader_server.fields.table import ROLES
from loader_server.sources.column_flags import ColumnFlag
from loader_server.sources.column_names import are_numbers, listed
from loader_server.sources.mapping.column_map import Flags
from loader_server.sources.mapping.columns import Bound, unclear
from loader_server.sources.mapping.roles import their_roles
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.samples import Samples
from loader_server.sources.spec import Reading

# Columns of these roles may also give a field that has another name.
_OTHER_KEYS = {"tags": "attributes", "box": BOXES}


def fit_like(samples: Samples, bound: list[Bound], flags: Flags, like: Reading) -> None:
    """Give the samples the other's fields, except where `--column` has the last word."""
    theirs, where = their_roles(like), printable(samples.files[0])
    names = list(dict.fromkeys([*theirs, *(field.name for field in like.schema)]))
    waivers = [flag for flag in flags.columns if flag.role == "skip"]
    flagged = {names[index] for flag in waivers for index in flag.matched(names)}
    flagged |= {use.name for _, use in bound if use.origin == "flag"}
    asked = [use.role for _, use in bound if use.origin == "flag"]
    asked += [theirs[name] for name in flagged & theirs.keys()]
    exempt = {*flagged, *asked, *(_OTHER_KEYS.get(role, role) for role in asked)}
    keys = [*samples.paths, *samples.columns, *samples.texts, *([BOXES] if samples.boxes else [])]
    lacking = [x for x in like.schema if x.name not in (*keys, *exempt, IMAGE_ID)]
    # The second file stands for the first of the other's files that is lacking.
    second = next((field for field in lacking if field.scale and SECOND in keys), None)
    if lacks := [x.name for x in lacking if x is not second and not x.is_optional]:
        raise _lacks(where, lacks, lacks)
    extras = [x for x in keys if not (like.field(x) or x in exempt or x == SECOND and second)]
    for field in like.schema:
        if field.name in ("landmarks", "attributes", "values") and field.name in samples.columns:
            extras += _reorder(samples, field, flagged, field.name in exempt, names)
    ruled = [(x, use) for x, use in bound if use.origin == "rule" and not x.hint.role]
    if columns := [column for column, use in ruled if not {use.name, use.role}.isdisjoint(extras)]:
        raise unclear(columns, "are not in the data of --like", "skip")
    check_shapes(samples, [x for x in like.schema if x.name == BOXES], "the data of --like")


def _lacks(where: str, what: Sequence[str], columns: Sequence[str]) -> LoaderError:
    waivers = " ".join(str(ColumnFlag(name, "skip")) for name in columns)
    return LoaderError(
        f"{where} lacks {listed(what)}, which the data of --like has. Add that, name its role with "
        f"--column, or read both alike with --per-image. To do without it, pass {waivers}."
    )


def _reorder(
    samples: Samples, field: Field, flagged: set[str], is_changed: bool, columns: list[str]
) -> list[str]:
    """Put a field's columns or points into the other's order, and return those that it lacks.

    `--column` names the `flagged` columns, and the field `is_changed` if one of them is in it.
    """
    key, where = field.name, printable(samples.files[0])
    names, count = samples.item_names.get(key, []), samples.columns[key].shape[1]
    if not names or not field.names or are_numbers(names) or are_numbers(field.names):
        if count == field.shape[0]:
            samples.item_names[key] = list(field.names)
        elif not is_changed:
            raise LoaderError(
                f"{where} has {count} {key}, and the data of --like has {field.shape[0]}. Give "
                f"data with the same {key}, or leave out --like."
            )
        return []
    # A store of format 1 parts a point's words only where its column had a separator.
    spelled = {name.casefold().replace("_", ""): name for name in field.names}
    ours = [x if x in field.names else spelled.get(x.casefold().replace("_", ""), x) for x in names]
    missing = [name for name in field.names if name not in ours and name not in flagged]
    if missing and key not in flagged and not (key == "landmarks" and is_changed):
        # A flag cannot name a point, a tag or an item of a list, but only their field.
        raise _lacks(where, missing, missing if set(missing) <= set(columns) else [key])
    extras = [name for name in ours if name not in field.names]
    ranks = {name: rank for rank, name in enumerate(field.names)}
    order = sorted(range(count), key=lambda index: ranks.get(ours[index], len(field.names)))
    samples.item_names[key] = [ours[index] for index in order]
    for name in {key, *ROLES[key].kind.other_keys} & samples.columns.keys():
        samples.columns[name] = samples.columns[name].take(order, axis=1)
    return [key] if extras and key == "landmarks" else extras


def check_shapes(samples: Samples, schema: Sequence[Field], whose: str) -> None:
    """Refuse labels of other shapes than these fields have."""
    shapes = {key: column.shape[1:] for key, column in samples.columns.items()}
    for field in schema:
        if field.name == BOXES and samples.boxes:
            shapes[BOXES] = (field.shape[0], samples.boxes.num_points)
        if shapes.get(field.name, field.shape) != field.shape and samples.is_usable.any():
            raise LoaderError(
                f"{printable(samples.files[0])} has another count of points or numbers in its "
                f"{printable(field.name)} than {whose}. Correct it, or leave it out."
            )
