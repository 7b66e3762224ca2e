"""A later shard that disagrees with the first is an error, which names the flag that ends it."""

from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Field, Schema
from loader_server.fields.kind import LabelKind
from loader_server.fields.table import having
from loader_server.sources import classes
from loader_server.sources.column_names import listed
from loader_server.sources.like import Reading
from loader_server.sources.roles.decide import Column
from loader_server.sources.roles.evidence import NUMBERS, OPTIONAL_TEXT
from loader_server.sources.roles.overrides import ColumnFlag, column_flag
from loader_server.sources.shards.samples import Header, SourceShard
from loader_server.sources.spec import ListSpec
from loader_server.sources.table import Problem, Table, schema_of
from loader_server.storage import tars

_MAY_LACK = ("skip", "text", OPTIONAL_TEXT)


def _differs(path: str, how: str, advice: str) -> LoaderError:
    return LoaderError(f"{printable(path)} differs from the first samples: {how}. {advice}.")


def _or_one_split(shard: SourceShard, advice: str) -> str:
    """A test split often lacks the labels, and to skip those would lose them in all splits."""
    if shard.split < 0:
        return advice
    alone = "If a split lacks labels, give only the others' shards, as in 'train-*' or 'train/*'"
    return f"{alone}. If not: {advice}"


def no_samples(shard: SourceShard, problems: Sequence[Problem]) -> LoaderError:
    reasons = "".join(f"\n{problem}" for problem in problems[:3])
    order = "A sample's members must be neighbours, as `tar --sort=name` packs them. "
    advice = order * shard.path.lower().endswith(tars.ENDINGS) + "Correct it, or leave it out"
    return LoaderError(
        f"{printable(shard.path)} starts with no sample that can be read. "
        f"{_or_one_split(shard, advice)}.{reasons}"
    )


def unnamed(field: Field) -> Field:
    return replace(field, names=())


def names_another(flag: ColumnFlag, names: Sequence[str], like: Reading | None) -> bool:
    """Whether it speaks of a text or a column to skip, which these samples and `--like` lack."""
    is_name = not flag.name[0].isdigit() and not set(flag.name) & set("*?[")
    is_known = flag.columns(names) or like and flag.columns(list(like.column_roles))
    return is_name and flag.role in _MAY_LACK and not is_known


def check_header(
    shard: SourceShard, header: Header, names: list[str], columns: list[Column], spec: ListSpec
) -> None:
    others = [name for name in header.columns if name not in names]
    # A glob reaches them too, but a number is that of a column of the first samples.
    flags = [flag for flag in spec.overrides(None).columns if not flag.name[0].isdigit()]
    skipped = {others[at] for flag in flags if flag.role == "skip" for at in flag.columns(others)}
    if new := [name for name in others if name not in skipped]:
        words = " ".join(column_flag(name, "skip") for name in new[:8])
        advice = f"Pass {words}, or the role text in place of skip"
        raise _differs(shard.path, f"it also has {listed(new)}", _or_one_split(shard, advice))


def check_complete(shard: SourceShard, seen: Collection[str], columns: list[Column]) -> None:
    """Once a shard that has any samples is read to its end."""
    for column in columns:
        if column.name not in seen and column.role not in _MAY_LACK:
            flag = f", or pass {column_flag(column.name, 'skip')}" * (column.role != "image")
            advice = _or_one_split(shard, f"Leave it out{flag}")
            raise _differs(shard.path, f"it has no {printable(column.name)}", advice)


def check_class_names(
    shard: SourceShard, header: Header, columns: list[Column], names: list[str]
) -> None:
    for column in columns:
        if column.role == "label" and header.class_names.get(column.name, names) != names:
            flag = column_flag(column.name, "integer" if column.name != "label" else "values")
            advice = f"Leave it out, or pass {flag} for the bare numbers"
            raise _differs(shard.path, "its classes have other names", advice)


def check_numbers(table: Table) -> None:
    if table.classes and not classes.are_numbers(table.classes):
        how = f"its classes are names, such as '{printable(table.classes[0], 60)}', and no numbers"
        raise _differs(table.file, how, "Pass --classes with a file of the names, in their order")


def fit(table: Table, schema: Schema, columns: list[Column]) -> None:
    """Give the table the schema's fields. Only tags may be fewer here."""
    _check_values(table, schema, columns)
    if tags := [column.name for column in columns if column.role == "tags"]:
        _fit_tags(table, schema, tags[0])
    own_schema = schema_of(table)
    if extra := [name for name in own_schema.names if name not in schema.names]:
        how = f"its {printable(extra[0])} holds whole numbers that float32 would round"
        raise _differs(table.file, how, f"Pass {column_flag(extra[0], 'integer')}")
    for field, _ in having(schema, LabelKind):
        if (found := own_schema.get(field.name)) is None or found.shape != field.shape:
            name = next((x.name for x in columns if x.role == field.name), field.name)
            how = f"its {field.name} has another count of numbers"
            raise _differs(table.file, how, f"Leave it out, or pass {column_flag(name, 'skip')}")


def _check_values(table: Table, schema: Schema, columns: list[Column]) -> None:
    wanted = field.names if (field := schema.get("values")) else ()
    if turned := [x for x in table.names.get("values", ()) if x not in wanted]:
        own = next((x for x in columns if x.role == NUMBERS and x.name == turned[0]), None)
        how = f"its {printable(turned[0])} holds other numbers"
        flag = column_flag(
            own.name if own else turned[0].rpartition("_")[0], "values" if own else "skip"
        )
        raise _differs(table.file, how, f"Pass {flag}")


def _fit_tags(table: Table, schema: Schema, column: str) -> None:
    wanted = list(field.names) if (field := schema.get("attributes")) else []
    own = table.names.get("attributes", [])
    if new := [name for name in own if name not in wanted]:
        raise _differs(
            table.file,
            f"it has the new tags {listed(new)}",
            f"Pass {column_flag(column, 'text')}, or --like with a list that has all the tags",
        )
    if wanted:
        flags = np.zeros((len(table), len(wanted)), np.float32)
        flags[:, list(map(wanted.index, own))] = table.columns.get("attributes", 0)
        table.columns["attributes"], table.names["attributes"] = flags, wanted
