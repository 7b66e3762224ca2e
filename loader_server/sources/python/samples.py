"""The source that `build_store` makes of an iterable or a torch `Dataset`."""

import difflib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Protocol, runtime_checkable

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_KEYS, BOXES, IMAGE
from loader_server.fields.table import MASK_VALUES, RESERVED, ROLES
from loader_server.sources import field_limits, image_ids, pixel_fields, positions
from loader_server.sources.assumptions import Assumptions, parse_assumptions
from loader_server.sources.boxes import gather, label_files, numbering
from loader_server.sources.classes import number_classes, read_class_names
from loader_server.sources.collector import Collector
from loader_server.sources.conforming import check_boxes
from loader_server.sources.python import conversions, spool, targets
from loader_server.sources.source import Source
from loader_server.sources.table import FILE_KEYS, Table, as_utf8
from loader_server.sources.watch import Watch

_KEYS = (*ROLES, *BOX_KEYS, "labelled", "split", "path")
# What other libraries call our keys.
_SYNONYMS = {
    **dict.fromkeys(("bbox", "bounding_box", "rect"), "box"),
    **dict.fromkeys(("bboxes", "bounding_boxes"), BOXES),
    **dict.fromkeys(("keypoints", "keypoint", "points", "kpts", "joints"), "landmarks"),
    **dict.fromkeys(("segmentation", "seg"), "mask"),
    **dict.fromkeys(("class", "category"), "label"),
}


@runtime_checkable
class Indexed(Protocol):
    """A map-style torch `Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


@dataclass(frozen=True)
class _Sample:
    """What a sample holds beside its floats."""

    references: dict[str, bytes]
    label: str | int | None
    split: int | None
    own: dict[str, str | np.ndarray]
    objects: targets.Objects | None
    image_id: object

    @property
    def has(self) -> list[str]:
        label = [] if self.label is None else ["class" if isinstance(self.label, str) else "label"]
        others = {"split": self.split, BOXES: self.objects}
        return [*self.references, *label, *(key for key in others if others[key] is not None)]


def open_samples(
    samples: Iterable[object] | Indexed,
    spool_file: IO[bytes],
    mask_values: str = "auto",
    classes: str | os.PathLike[str] | Iterable[object] | None = None,
    attribute_names: Sequence[object] | None = None,
    value_names: Sequence[object] | None = None,
    assume: Sequence[str] = (),
) -> Source:
    """Read all the samples. Their pixels go to `spool_file`, which must outlive the source."""
    watch = Watch()
    assumed = Assumptions(parse_assumptions([assume] if isinstance(assume, str) else assume))
    known: list[str] | None
    if isinstance(classes, str | os.PathLike):
        known = read_class_names(os.path.abspath(classes), watch)
    else:
        known = None if classes is None else _names(classes)
    table = _collect(samples, spool_file, mask_values)
    if table.boxes is not None:
        numbering.number(table, functools.partial(number_classes, known=known))
        check_boxes(table, True, None)
    table = number_classes(table, known if table.boxes is None else None)
    table.has_given_classes = known is not None
    spool_file.flush()
    if not len(table):
        reason = "".join(map(str, table.problems[:1]))
        raise LoaderError(f"build_store got no usable samples. {reason}")
    for key, given in (("attributes", attribute_names), ("values", value_names)):
        if given is None:
            continue
        if len(given) != len(table.names.get(key, ())):
            raise LoaderError(f"{key[:-1]}_names must name each of the samples' {key}.")
        table.names[key] = _names(given)
    reader, table.assumed = spool.reader_of(spool_file), assumed
    if assumed.get("coordinates"):
        positions.settle_units(table)
        table = pixel_fields.in_pixels(table, reader, Watch()) if table.fractions else table
    return Source(table, pixel_fields.settle(table, reader, mask_values), watch, reader)


def _names(given: Iterable[object]) -> list[str]:
    return [as_utf8(str(name)) for name in given]


def _each(samples: object) -> Iterator[object]:
    if isinstance(samples, Iterable):
        return iter(samples)
    if isinstance(samples, Indexed):
        return (samples[at] for at in range(len(samples)))
    raise LoaderError("build_store needs an iterable or a torch Dataset of samples.")


def _collect(samples: object, spool_file: IO[bytes], mask_values: str) -> Table:
    found = Collector("samples", "python")
    read: list[_Sample] = []
    has_masks = False
    for number, given in enumerate(_each(samples)):
        try:
            values = _by_key(given, mask_values)
            field_limits.check_count(
                f"Sample {number}",
                [key for key in values if key in ROLES or key not in _KEYS],
                "Put numbers together in one array, or leave some keys out.",
            )
            target = given[1] if isinstance(given, tuple | list) else None
            floats, sample = conversions.floats_of(values), _sample(values, target, spool_file)
            _check_alike(sample.own, read[0].own if read else sample.own)
        except (ValueError, TypeError) as error:
            raise LoaderError(f"Sample {number}: {printable(error)}.") from None
        has_masks |= isinstance(target, Mapping) and "masks" in target
        if sample.objects:
            gather.check_count("build_store", f"sample {number}", len(sample.objects.corners))
        image = values[IMAGE]
        listed = os.fsdecode(image) if isinstance(image, str | os.PathLike) else f"sample {number}"
        found.add(number + 1, str(values.get("path", listed)), floats, has=sample.has)
        read.append(sample)
    table = found.finish()
    if len(table):
        kept = [read[line - 1] for line in table.lines.tolist()]
        _add_rest(table, kept)
        _add_own_fields(table, kept)
        _add_boxes(table, [sample.objects for sample in kept])
        image_ids.add_field(table)
    if has_masks:
        table.notes.append(
            "The targets' masks are left out, as instance masks are not supported. Take that key "
            "out of the targets to end this warning."
        )
    return table


def _add_boxes(table: Table, samples: list[targets.Objects | None]) -> None:
    found = gather.Gatherer(table.file, table.format)
    for line, path, objects in zip(table.lines.tolist(), table.paths, samples, strict=True):
        if objects:
            objects.add_to(found, found.add_image(line, path), line)
    if found.paths:
        label_files.attach(table, found.finish())


def _by_key(sample: object, mask_values: str) -> dict[str, object]:
    if isinstance(sample, tuple | list) and len(sample) == 2:
        image, label = sample
        return {IMAGE: image} | (
            targets.from_target(label) if targets.is_target(label) else {"label": label}
        )
    if not isinstance(sample, Mapping) or IMAGE not in sample:
        raise ValueError("it must be an (image, label) pair, or a dict with 'image'")
    values = {_checked_key(key): value for key, value in sample.items()}
    for theirs, ours in targets.THEIR_KEYS.items():
        if BOXES in values and theirs in values and ours not in values:
            values[ours] = values.pop(theirs)
    # As for a list, mask_values may say that the mask is a file of another kind.
    kind = MASK_VALUES.get(mask_values)
    if kind and "mask" in values and kind not in values:
        values[kind] = values.pop("mask")
    return values


def _checked_key(key: object) -> str:
    if not isinstance(key, str) or not key or as_utf8(key) != key:
        raise ValueError(f"the key {key!r} is no name. Make it a str of valid text")
    if key in RESERVED and key not in _KEYS:
        raise ValueError(f"{key!r} is a key that batches have for another use. Rename it")
    return str(key)


def _sample(values: Mapping[str, object], target: object, spool_file: IO[bytes]) -> _Sample:
    own = {key: conversions.own_value(key, values[key]) for key in values if key not in _KEYS}
    label = conversions.label_of(values["label"]) if "label" in values else None
    split = conversions.split_of(values["split"]) if "split" in values else None
    references = {}
    for key in (IMAGE, *FILE_KEYS):
        if key in values:
            try:
                references[key] = spool.add(spool_file, key, values[key])
            except (ValueError, TypeError) as error:
                raise ValueError(f"{key!r}: {error}") from None
    objects, image_id = targets.objects_of(values), targets.image_id_of(target)
    return _Sample(references, label, split, own, objects, image_id)


def _check_alike(
    own: Mapping[str, str | np.ndarray], first: Mapping[str, str | np.ndarray]
) -> None:
    if odd := own.keys() ^ first.keys():
        name = min(odd)
        here, there = ("has", "does not") if name in own else ("lacks", "has")
        raise ValueError(f"it {here} {name!r}, which sample 0 {there}. Give it to all, or to none")
    for name, value in own.items():
        here, there = conversions.described(value), conversions.described(first[name])
        if here != there:
            raise ValueError(
                f"{name!r} is {here}, and in sample 0 it is {there}. Convert or pad it, so that "
                "it has one type and one shape in all samples"
            )


def _add_rest(table: Table, samples: list[_Sample]) -> None:
    first, table.image_ids = samples[0], [sample.image_id for sample in samples]
    for key in first.references:
        table.references[key] = [sample.references[key] for sample in samples]
        if key != IMAGE:
            table.files[key] = [f"the {key} of {path}" for path in table.paths]
    if isinstance(first.label, str):
        table.classes = [str(sample.label) for sample in samples]
    elif first.label is not None:
        table.columns["label"] = np.array([sample.label for sample in samples], np.int64)
    if first.split is not None:
        table.splits = np.array([sample.split for sample in samples], np.int64)


def _add_own_fields(table: Table, samples: list[_Sample]) -> None:
    for name, value in samples[0].own.items():
        if isinstance(value, str):
            table.texts[name] = [str(sample.own[name]) for sample in samples]
        else:
            table.columns[name] = np.array([sample.own[name] for sample in samples])
        if meant := _near_miss(name, table, isinstance(value, str)):
            table.notes.append(
                f"'{printable(name)}' is kept as it is, and no op moves or uses it. If it is "
                f"meant as '{meant}', call it that."
            )


def _near_miss(name: str, table: Table, is_text: bool) -> str | None:
    close = difflib.get_close_matches(name.lower(), ROLES, 1, 0.8)
    meant = _SYNONYMS.get(name.lower()) or next(iter(close), None)
    # A name or a note beside the real key is no slip.
    has_it = meant in table.keys or meant == "label" and table.classes is not None
    return None if has_it and (is_text or meant == "label") else meant
