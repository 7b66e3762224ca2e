"""How a list was read, for `check`: each column's role, the first sample, and flags to keep it."""

import itertools
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_LABELS, BOXES, IMAGE, SPLITS, Schema, class_name
from loader_server.fields.kind import PixelKind
from loader_server.fields.mirror import SCHEMES
from loader_server.fields.table import having
from loader_server.sources.assumptions import assume_flag
from loader_server.sources.column_names import are_numbers
from loader_server.sources.roles.overrides import COLUMN_ROLES, column_flags
from loader_server.sources.spec import ListSpec
from loader_server.sources.table import Reason, Table
from loader_server.storage import secrets
from loader_server.store.manifest import Description

_SHOWN_IN_A_RUN = 4


@dataclass(frozen=True)
class Explanation:
    """With `flags` added to the command, nothing about this data is guessed."""

    columns: list[Reason]
    first_sample: dict[str, object]
    flags: list[str]

    def rows(self) -> Iterator[tuple[str, str]]:
        has_several = len({reason.file for reason in self.columns}) > 1
        runs = itertools.groupby(self.columns, lambda each: (each.file, each.role, each.why))
        for (file, role, why), run in runs:
            own = list(run)
            parts = [own] if len(own) > _SHOWN_IN_A_RUN else [[each] for each in own]
            place = f" of {printable(file)}" * has_several
            for part in parts:
                yield "Column", f"{_span(part)}{place}: {role}, as {printable(why)}"
        for key, value in self.first_sample.items():
            shown = json.dumps(value, ensure_ascii=False)
            yield "First sample", f"{printable(key, 60)} = {printable(shown, 100)}"
        yield "To keep it", printable(shlex.join(self.flags), 1 << 20)


def _span(run: list[Reason]) -> str:
    ends = run[:1] + run[1:][-1:]
    return " to ".join(f"{each.number} {printable(each.name, 40)}".strip() for each in ends)


def explain(table: Table, spec: ListSpec, built: Description | None = None) -> Explanation:
    """`built` adds what only the images tell."""
    flags = list(_reading_flags(table, len(spec.lists) > 1))
    flags += ["--per-image"] if spec.per_image else []
    flags += itertools.starmap(assume_flag, table.assumed.all().items())
    if built:
        seconds = list(having(Schema(built.schema[1:]), PixelKind))
        # Among several second files the columns tell the kinds, and only a mask has a choice.
        chosen = [each for each in seconds if len(seconds) == 1 or each[0].reading]
        flags += [f"--mask-values {kind.mask_value(field)}" for field, kind in chosen]
        if built.mirror.scheme in SCHEMES:
            flags.append(f"--landmark-scheme {built.mirror.scheme}")
    return Explanation(table.reasons, _first_sample(table), shlex.split(" ".join(flags)))


def _reading_flags(table: Table, has_several: bool) -> Iterator[str]:
    if table.format == "class" and table.reasons[1].role == "split" and not has_several:
        yield column_flags([(1, "")], "split")
        return
    # Without a header, `csv` stands for the columns' roles.
    is_by_number = table.format == "csv" and are_numbers(table.header)
    if not is_by_number:
        yield f"--format {table.format}"
    roles: dict[str, set[str]] = {}
    for reason in table.reasons:
        roles.setdefault(reason.name.casefold(), set()).add(reason.role)
    for role in COLUMN_ROLES if table.roles or is_by_number else ():
        own = [reason for reason in table.reasons if reason.role == role]
        named = [each for each in own if each.name and len(roles[each.name.casefold()]) == 1]
        if has_several:
            # A flag speaks to all lists, and a number means another column in each.
            yield from dict.fromkeys(column_flags([(0, each.name)], role) for each in named)
        elif own:
            yield column_flags(
                [(each.number - 1, each.name * (each in named)) for each in own], role
            )


def _first_sample(table: Table) -> dict[str, object]:
    if not len(table):
        return {}
    sample: dict[str, object] = {IMAGE: secrets.name_of(table.paths[0])}
    sample |= {key: secrets.name_of(paths[0]) for key, paths in table.files.items()}
    for key, column in table.columns.items():
        first = np.asarray(column[0])
        if first.dtype.kind == "f":
            # The shortest digits that give this float32. JSON has no NaN.
            first = np.where(np.isnan(first), np.array(None), first.astype(str).astype(float))
        sample[key] = first.tolist()
        if key == "label" and 0 <= first < len(names := table.names.get(key, ())):
            sample["label's name"] = names[int(first)]
    sample |= {key: secrets.text_of(texts[0]) for key, texts in table.texts.items()}
    if table.boxes is not None:
        own, names = table.boxes.records[: table.boxes.counts[0]], table.names.get(BOXES, [])
        sample[BOXES], sample[BOX_LABELS] = (
            own["box"].astype(str).astype(float).tolist(),
            own["label"].tolist(),
        )
        if names:
            sample["box_labels' names"] = [class_name(names, at) for at in own["label"]]
    if table.splits is not None and table.splits[0] >= 0:
        sample["split"] = SPLITS[table.splits[0]]
    return sample
