"""How a list was read, for `check`: each column's role, the first sample, and flags to keep it."""

import itertools
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_LABELS, BOXES, SPLITS, Schema, class_name
from loader_server.fields.classes import BLANK_CLASS
from loader_server.fields.kind import PixelKind
from loader_server.fields.mask import Mask
from loader_server.fields.mirror import SCHEMES
from loader_server.fields.table import having, second_files
from loader_server.sources.mapping.column_map import CLASS_NAME, ColumnMap
from loader_server.sources.notation import are_numbers
from loader_server.sources.opening import Source
from loader_server.sources.reading.table import FORMATS
from loader_server.sources.samples import Samples
from loader_server.sources.spec import COLUMN_ROLES, ColumnFlag, assume_flag, column_flags
from loader_server.storage import secrets
from loader_server.store.manifest import Description

_SHOWN_IN_A_RUN = 4


@dataclass(frozen=True)
class Reason:
    """Why a column has its role, as `--column` spells that. `number` counts from 1."""

    file: str
    number: int
    name: str
    role: str
    why: str


@dataclass(frozen=True)
class Explanation:
    """With `flags` added to the command, nothing about this data is guessed."""

    columns: list[Reason]
    first_sample: dict[str, object]
    flags: list[str]

    def rows(self, is_usable: bool) -> Iterator[tuple[str, str]]:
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
        if is_usable:
            yield "To keep it", printable(shlex.join(self.flags), 1 << 20)


def _span(run: list[Reason]) -> str:
    ends = run[:1] + run[1:][-1:]
    return " to ".join(f"{each.number} {printable(each.name, 40)}".strip() for each in ends)


def explain(source: Source, usable: Samples, built: Description | None = None) -> Explanation:
    """`usable` starts with the sample to show, and `built` adds what only the images tell."""
    column_map = source.column_map
    reasons = [
        Reason(file, use.number, "" if use.name.isdigit() else use.name, use.flag_role, use.why)
        for file, uses in zip(source.lists, column_map.lists, strict=True)
        for use in uses
        if use.origin != "format" or use.alias or use.name.isdigit()
    ]
    flags = list(_reading_flags(column_map))
    flags += ["--per-image"] if column_map.flags.per_image else []
    flags += itertools.starmap(assume_flag, column_map.flags.assumed.items())
    if built:
        own = second_files(built.schema, built.roles)
        seconds = list(having(own, PixelKind))
        # Among several second files the columns tell the kinds, and only a mask has a choice.
        # The flag would speak for extra masks too, which may be read in another way.
        chosen = [pair for pair in seconds if len(seconds) == 1 or isinstance(pair[1], Mask)]
        if len(Schema(built.schema).of_kind(Mask.name)) <= len(own.of_kind(Mask.name)):
            flags += [f"--mask-values {kind.mask_value(field)}" for field, kind in chosen]
        if built.mirror.scheme in SCHEMES:
            flags.append(f"--landmark-scheme {built.mirror.scheme}")
    return Explanation(reasons, _first_sample(usable), shlex.split(" ".join(flags)))


def _reading_flags(column_map: ColumnMap) -> Iterator[str]:
    """Yield the flags for the format, and for the roles that a rule or a flag has given."""
    first, *joined = column_map.lists
    is_by_number = are_numbers([use.name for use in first]) and column_map.format == "csv"
    if column_map.format in FORMATS and not is_by_number:
        yield f"--format {column_map.format}"
    uses = [use for columns in column_map.lists for use in columns if use.origin != "format"]
    # A flag speaks to all lists, and a number means another column in each.
    uses = [
        x
        for x in uses
        if not x.name.isdigit() or not joined and (is_by_number or x.origin == "flag")
    ]
    for role in COLUMN_ROLES:
        kept = [use for use in uses if use.role in (role, CLASS_NAME if role == "label" else role)]
        kept = [x for x in kept if all(y.role == x.role for y in uses if y.name == x.name)]
        if joined:
            yield from dict.fromkeys(str(ColumnFlag(use.name, role)) for use in kept)
        elif kept:
            yield column_flags([(use.number, use.name) for use in kept], role)


def _first_sample(samples: Samples) -> dict[str, object]:
    if not len(samples):
        return {}
    sample: dict[str, object] = {key: secrets.name_of(x[0]) for key, x in samples.paths.items()}
    for key, column in samples.columns.items():
        first = np.asarray(column[0])
        if first.dtype.kind == "f":
            # The shortest digits that give this float32. JSON has no NaN.
            first = np.where(np.isnan(first), np.array(None), first.astype(str).astype(float))
        sample[key] = (
            None if first.dtype == np.int64 and np.all(first == BLANK_CLASS) else first.tolist()
        )
        if key == "label" and 0 <= first < len(names := samples.item_names.get(key, ())):
            sample["label's name"] = names[int(first)]
    sample |= {key: x[0] and secrets.text_of(x[0]) for key, x in samples.texts.items()}
    if samples.boxes is not None:
        own, names = (
            samples.boxes.records[: samples.boxes.counts[0]],
            samples.item_names.get(BOXES, []),
        )
        sample[BOXES], sample[BOX_LABELS] = (
            own["box"].astype(str).astype(float).tolist(),
            own["label"].tolist(),
        )
        if names:
            sample["box_labels' names"] = [class_name(names, at) for at in own["label"]]
    if samples.splits is not None and samples.splits[0] >= 0:
        sample["split"] = SPLITS[samples.splits[0]]
    return sample
