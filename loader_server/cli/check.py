"""`loader-server check`: say how a list is read and what is wrong with it, or verify a store."""

import dataclasses
import itertools
import json
import shlex
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import (
    ANY_LENGTH,
    BOX_LABELS,
    BOXES,
    SPLITS,
    TEXT,
    Field,
    Schema,
    class_name,
)
from loader_server.cli.build import store_of
from loader_server.fields.classes import BLANK_CLASS, Classes
from loader_server.fields.kind import LabelKind, PixelKind
from loader_server.fields.mask import Mask
from loader_server.fields.mirror import SCHEMES
from loader_server.fields.objects import BoxList
from loader_server.fields.table import OBJECTS, having, kind_of, num_points, second_files
from loader_server.messages import megabytes
from loader_server.problems import lost_with
from loader_server.service.options import DataOptions
from loader_server.sources import opening
from loader_server.sources.mapping.column_map import CLASS_NAME, ColumnMap
from loader_server.sources.notation import are_numbers
from loader_server.sources.opening import Source
from loader_server.sources.reading.table import FORMATS
from loader_server.sources.samples import Samples
from loader_server.sources.spec import COLUMN_ROLES, ColumnFlag, ListSpec, assume_flag, column_flags
from loader_server.storage import secrets, snapshot
from loader_server.storage.watch import Watch
from loader_server.store import ensure, frames, progress
from loader_server.store.build import MostlyBad, build
from loader_server.store.manifest import Description
from loader_server.store.pool import local_builder
from loader_server.store.reader import Store

_SHOWN_NAMES = 12
_SHOWN_IN_A_RUN = 4


@dataclasses.dataclass
class _Findings:
    """What the check has found so far: `facts` for `--json`, and `rows` for the text."""

    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    rows: list[tuple[str, object]] = dataclasses.field(default_factory=list)
    explanation: "Explanation | None" = None
    has_blanks: bool = False


def run(flags: Namespace) -> int:
    found, data, errors = _Findings(), flags.data, []
    try:
        if data.source:
            _check_list(data.source, data, found)
        if data.store:
            with store_of(DataOptions(store=data.store), verifies=True) as store:
                _check_store(store, found)
    except LoaderError as error:
        if not found.facts and not flags.json or shortages.stated_by(error):
            raise
        errors.append(str(error))
    facts = {"errors": errors} | found.facts
    if flags.json:
        facts |= dataclasses.asdict(found.explanation) if found.explanation else {}
        print(json.dumps(facts, indent=2, default=dataclasses.asdict))
    else:
        _print_text(found, errors)
    fails_strictly = data.strict and (facts.get("dropped_boxes") or found.has_blanks)
    return 2 if errors or data.source and (facts["skipped"] or fails_strictly) else 0


def _print_text(found: _Findings, errors: list[str]) -> None:
    facts, rows = found.facts, found.rows
    rows += found.explanation.rows(is_usable=not errors) if found.explanation else []
    if "damaged" in facts and not errors:
        rows.append(("Checksums", "all right"))
    lines = [f"{name:13}{value}" for name, value in rows if value]
    lines += [f"Note: {remark}" for remark in facts["remarks"]]
    lines += [f"Warning: {note}" for note in facts["warnings"]]
    lines += [f"{problem} Skipped." for problem in facts["problems"]]
    lines += [f"{box} The {lost_with(box)} is dropped." for box in facts["dropped_boxes"]]
    print(*lines, *(f"Error: {error}" for error in errors), sep="\n")


@snapshot.taken()
def _check_list(spec: ListSpec, data: DataOptions, found: _Findings) -> None:
    """Read and encode everything as a build does, but write only the labels, and only briefly."""
    ensure.require_lists(spec)
    watch, options, source = Watch(), data.options, None
    try:
        source = opening.read_labels(spec, watch, ensure.read_like(spec, options, watch))
        source = opening.with_files(source, spec)
        source = opening.with_fields(source, options.mask_values, options.landmark_scheme)
        with tempfile.TemporaryDirectory() as folder, local_builder(data.worker_count) as builder:
            store, size = build(source, options, Path(folder), builder, keeps_pixels=False)
            with store:
                _add_store(found, store, size + store.size())
                usable = source.samples.select(np.flatnonzero(source.samples.is_usable)[:1])
                sizes = store.rows(np.zeros(1, int)).records["size"]
                frames.place(usable, sizes, source.column_map.flags.assumed)
                found.explanation = explain(source, usable, store.description)
    except LoaderError as error:
        if source is None:
            raise
        # The labels may be readable, where the images are not.
        if not source.column_map.schema:
            source.samples.references.clear()
            source = opening.with_fields(source, options.mask_values, None)
        samples, schema = source.samples, Schema(source.column_map.schema)
        usable = samples.select(np.flatnonzero(samples.is_usable))
        found.facts = {
            "format": source.column_map.format,
            "samples": len(usable),
            "problems": error.problems if isinstance(error, MostlyBad) else samples.skipped(),
            "dropped_boxes": samples.dropped if usable.boxes else [],
            "warnings": [],
            "remarks": list(source.remarks),
        }
        _add_labels(found, schema, usable.columns, usable.splits, usable.boxes)
        found.explanation = explain(source, usable)
        raise


def _check_store(store: Store, found: _Findings) -> None:
    if not found.facts:
        _add_store(found, store, store.size())
    damaged = found.facts["damaged"] = []
    with progress.progress_bar("Verifying", len(store)) as advance:
        for rows in store.pieces():
            for sample, blobs in zip(rows.indices, rows.records["blobs"].tolist(), strict=True):
                if not all(store.is_intact(*blob[:3]) for blob in blobs if blob[1]):
                    damaged.append(store.name_of(sample))
            advance(len(rows.indices))
    if damaged:
        raise store.damaged(f"samples' pixels fail their checksums ({_some(damaged)})")
    store.verify_files()


def _add_store(found: _Findings, store: Store, size: int) -> None:
    """Start the findings from a store of `size` bytes, which tells of the images too."""
    described, schema, has_boxes = store.description, store.schema, store.layout.boxes
    mirror, settings = described.mirror, described.settings
    found.has_blanks = bool(described.blanks)
    blanks = [
        f"{note} Batches with {key} leave such samples out: {store.blanks_in(key).sum()} in all."
        for key, note in described.blanks.items()
    ]
    sizes = np.concatenate([rows.records["size"].copy() for rows in store.pieces()])
    ranked = sizes[np.argsort(sizes.prod(axis=1, dtype=np.int64))]
    picks = {"smallest": ranked[0], "median": ranked[len(ranked) // 2], "largest": ranked[-1]}
    seconds = having(second_files(schema, described.roles), PixelKind)
    facts = found.facts = {
        "format": described.source_format,
        "samples": len(store),
        "problems": store.problems(),
        "dropped_boxes": store.dropped_boxes() if has_boxes else [],
        "warnings": described.notes,
        "remarks": [*described.remarks, *blanks],
        "image_sizes": {name: pick.tolist() for name, pick in picks.items()},
        "landmark_scheme": mirror.scheme,
        "mirror_hint": "" if mirror.scheme else mirror.note,
        "mask_values": ", ".join(kind.mask_value(field) for field, kind in seconds) or None,
        "encoding": settings.encoding,
        "max_side": settings.max_side,
        "keeps_originals": settings.keeps_originals,
        "store_bytes": size,
        "fingerprint": described.fingerprint,
    }
    classes = {field.name: store.column(field.name) for field in schema.of_kind(Classes.name)}
    _add_labels(found, schema, classes, store.splits(), store.all_boxes() if has_boxes else None)
    unknown = "unknown, so flips need --landmark-scheme" if num_points(schema) else ""
    shrunk = f", at most {settings.max_side} px" if settings.max_side else ""
    kept = ", with exact originals" if settings.keeps_originals else shrunk
    found.rows += [
        ("Mirror", mirror.scheme or unknown),
        ("Mirror hint", facts["mirror_hint"]),
        ("Mask values", facts["mask_values"]),
        ("Image areas", _listed({name: f"{pick[0]} x {pick[1]}" for name, pick in picks.items()})),
        ("Store", f"{megabytes(size)}, {settings.encoding}{kept}"),
    ]


def _add_labels(
    found: _Findings,
    schema: Schema,
    columns: Mapping[str, np.ndarray],
    splits: np.ndarray | None,
    boxes: BoxList | None,
) -> None:
    """Add what the labels tell, and start the rows. `columns` has each field of classes."""
    facts, names = found.facts, {field.name: list(field.names) for field in schema}
    facts |= {
        "skipped": len(facts["problems"]),
        "fields": {field.name: kind_of(field).outputs(field)[0].kind for field in schema},
        "labels": [field.name for field, _ in having(schema, LabelKind)],
        "classes": {},
        "num_landmarks": num_points(schema),
        "attribute_names": names.get("attributes", []),
        "value_names": names.get("values", []),
        "splits": None,
        "boxes": None,
    }
    for field in schema.of_kind(Classes.name):
        facts["classes"] |= _class_counts(field, columns[field.name])
    if splits is not None:
        facts["splits"] = {name: int((splits == code).sum()) for code, name in enumerate(SPLITS)}
    if boxes:
        (field,) = schema.of_kind(OBJECTS.name)
        facts["labels"].append(field.name)
        facts["classes"] = _class_counts(field, boxes.records["label"])
        facts["boxes"] = {
            "in all": len(boxes.records),
            "crowds": int(boxes.records["crowd"].sum()),
            "most in an image": field.shape[0],
            "images with none": int((boxes.counts == 0).sum()),
        }
    found.rows = [
        ("Format", facts["format"]),
        ("Samples", f"{facts['samples']}, and {facts['skipped']} skipped"),
        *(("Field", _describe(field)) for field in schema),
        ("Boxes", _listed(facts["boxes"] or {})),
        ("Classes", _some([f"{name} ({count})" for name, count in facts["classes"].items()])),
        ("Attributes", _some(facts["attribute_names"])),
        ("Values", _some(facts["value_names"])),
        ("Splits", _listed(facts["splits"] or {})),
        ("Landmarks", facts["num_landmarks"]),
    ]


def _class_counts(field: Field, labels: np.ndarray) -> dict[str, int]:
    counts = Counter(labels[labels != BLANK_CLASS].tolist())
    return {class_name(field.names, label): counts[label] for label in sorted(counts)}


def _describe(field: Field) -> str:
    words = [field.kind]
    if field.kind == OBJECTS.name:
        words = ["boxes, each with its class and crowd flag"]
        words += ["and masks for ops.InstanceMasks()"] if field.has_masks else []
    elif field.kind != TEXT and ANY_LENGTH not in field.shape:
        words.append(f"{field.dtype}{list(field.shape) or ''}")
    if field.scale > 1:
        words.append(f"{field.scale} times the image's size")
    if field.is_optional:
        words.append("in a batch if fields= names it")
    return f"{printable(field.name, 60)}: {', '.join(words)}"


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _some(names: list[str]) -> str:
    shown = ", ".join(printable(name, 40) for name in names[:_SHOWN_NAMES])
    return f"{len(names)}: {shown}{', ...' if names[_SHOWN_NAMES:] else ''}" if names else ""


@dataclasses.dataclass(frozen=True)
class _Reason:
    """Why a column has its role, as `--column` spells that. `number` counts from 1."""

    file: str
    number: int
    name: str
    role: str
    why: str


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How a list was read. With `flags` added to the command, it is always read so."""

    columns: list[_Reason]
    first_sample: dict[str, object]
    flags: list[str]

    def rows(self, is_usable: bool) -> Iterator[tuple[str, str]]:
        has_several = len({reason.file for reason in self.columns}) > 1
        runs = itertools.groupby(self.columns, attrgetter("file", "role", "why"))
        for (file, role, why), run in runs:
            names = [f"{reason.number} {printable(reason.name, 40)}".strip() for reason in run]
            place = f" of {printable(file)}" if has_several else ""
            for name in names if len(names) <= _SHOWN_IN_A_RUN else [f"{names[0]} to {names[-1]}"]:
                yield "Column", f"{name}{place}: {role}, as {printable(why)}"
        for key, value in self.first_sample.items():
            shown = json.dumps(value, ensure_ascii=False)
            yield "First sample", f"{printable(key, 60)} = {printable(shown, 100)}"
        if is_usable:
            yield "To keep it", printable(shlex.join(self.flags), 1 << 20)


def explain(source: Source, usable: Samples, built: Description | None = None) -> Explanation:
    """Explain a source by the first sample of `usable`. `built` adds what only the images tell."""
    column_map = source.column_map
    reasons = [
        _Reason(file, use.number, "" if use.name.isdigit() else use.name, use.flag_role, use.why)
        for file, uses in zip(source.lists, column_map.lists, strict=True)
        for use in uses
        if use.origin != "format" or use.alias or use.name.isdigit()
    ]
    flags = list(_reading_flags(column_map))
    flags += ["--per-image"] if column_map.flags.per_image else []
    flags += itertools.starmap(assume_flag, column_map.flags.assumed.items())
    if built:
        files = second_files(built.schema, built.roles)
        seconds = list(having(files, PixelKind))
        # Among several second files the columns tell the kinds, and only a mask has a choice.
        # The flag would speak for extra masks too, which may be read in another way.
        chosen = [pair for pair in seconds if len(seconds) == 1 or isinstance(pair[1], Mask)]
        if len(Schema(built.schema).of_kind(Mask.name)) <= len(files.of_kind(Mask.name)):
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
    if joined or not is_by_number:
        uses = [x for x in uses if not x.name.isdigit() or not joined and x.origin == "flag"]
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
        is_blank = first.dtype == np.int64 and np.all(first == BLANK_CLASS)
        sample[key] = None if is_blank else first.tolist()
        if key == "label" and 0 <= first < len(names := samples.item_names.get(key, ())):
            sample["label's name"] = names[int(first)]
    sample |= {key: x[0] and secrets.text_of(x[0]) for key, x in samples.texts.items()}
    if samples.boxes is not None:
        boxes = samples.boxes.records[: samples.boxes.counts[0]]
        sample[BOXES] = boxes["box"].astype(str).astype(float).tolist()
        sample[BOX_LABELS] = boxes["label"].tolist()
        if names := samples.item_names.get(BOXES, []):
            sample["box_labels' names"] = [class_name(names, label) for label in boxes["label"]]
    if samples.splits is not None and samples.splits[0] >= 0:
        sample["split"] = SPLITS[samples.splits[0]]
    return sample
