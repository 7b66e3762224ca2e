"""What `check` finds, as JSON and as text."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import ANY_LENGTH, SPLITS, TEXT, Field, Schema, class_name
from loader_server.cli.explanation import Explanation
from loader_server.fields.classes import BLANK_CLASS, Classes
from loader_server.fields.kind import LabelKind, PixelKind
from loader_server.fields.objects import BoxList
from loader_server.fields.table import OBJECTS, having, kind_of, num_points, second_files
from loader_server.messages import megabytes
from loader_server.problems import Problem, lost_with
from loader_server.store.manifest import Description

_SHOWN_NAMES = 12


@dataclass(frozen=True)
class Labels:
    """What the label files tell. `classes` counts each one's samples, or its boxes."""

    format: str
    samples: int
    fields: dict[str, str]
    labels: list[str]
    classes: dict[str, int]
    num_landmarks: int
    attribute_names: list[str]
    value_names: list[str]
    splits: dict[str, int] | None
    skipped: int
    problems: list[Problem]
    warnings: list[str]
    remarks: list[str]
    boxes: dict[str, int] | None = None
    dropped_boxes: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class Pixels:
    """What only the images tell."""

    image_sizes: dict[str, list[int]]
    landmark_scheme: str | None
    mirror_hint: str
    mask_values: str | None
    encoding: str
    max_side: int
    keeps_originals: bool
    store_bytes: int
    fingerprint: str
    warnings: list[str]


@dataclass
class Report:
    """It is filled in as far as the check gets. `damaged` is None unless a store was verified."""

    schema: Schema = Schema()
    labels: Labels | None = None
    pixels: Pixels | None = None
    explanation: Explanation | None = None
    damaged: list[str] | None = None
    errors: list[str] = field(default_factory=list)
    has_blanks: bool = False

    def add_labels(
        self,
        source_format: str,
        count: int,
        schema: Schema,
        classes: Mapping[str, np.ndarray],
        splits: np.ndarray | None,
        problems: list[Problem],
        warnings: list[str],
        remarks: list[str],
    ) -> None:
        """`classes` has the column of each field of that kind."""
        names = {each.name: list(each.names) for each in schema}
        counts: dict[str, int] = {}
        for each in schema.of_kind(Classes.name):
            counts |= _counted(each, classes[each.name])
        parts = (
            None
            if splits is None
            else np.bincount(splits + 1, minlength=len(SPLITS) + 1)[1:].tolist()
        )
        self.schema = schema
        self.labels = Labels(
            format=source_format,
            samples=count,
            fields={each.name: kind_of(each).outputs(each)[0].kind for each in schema},
            labels=[each.name for each, _ in having(schema, LabelKind)],
            classes=counts,
            num_landmarks=num_points(schema),
            attribute_names=names.get("attributes", []),
            value_names=names.get("values", []),
            splits=None if parts is None else dict(zip(SPLITS, parts, strict=True)),
            skipped=len(problems),
            problems=problems,
            warnings=warnings,
            remarks=remarks,
        )

    def add_boxes(self, boxes: BoxList, dropped: list[Problem]) -> None:
        """After `add_labels`."""
        assert self.labels is not None
        (own,), records = self.schema.of_kind(OBJECTS.name), boxes.records
        counts = {
            "in all": len(records),
            "crowds": int(records["crowd"].sum()),
            "most in an image": own.shape[0],
            "images with none": int((boxes.counts == 0).sum()),
        }
        self.labels = dataclasses.replace(
            self.labels,
            labels=[*self.labels.labels, own.name],
            classes=_counted(own, records["label"]),
            boxes=counts,
            dropped_boxes=dropped,
        )

    def add_pixels(self, described: Description, sizes: np.ndarray, store_bytes: int) -> None:
        ranked = np.argsort(sizes.prod(axis=1, dtype=np.int64))
        picks = {"smallest": ranked[0], "median": ranked[len(ranked) // 2], "largest": ranked[-1]}
        self.schema = Schema(described.schema)
        own = second_files(self.schema, described.roles)
        others = [kind.mask_value(each) for each, kind in having(own, PixelKind)]
        mirror = described.mirror
        self.pixels = Pixels(
            image_sizes={name: sizes[at].tolist() for name, at in picks.items()},
            landmark_scheme=mirror.scheme,
            mirror_hint="" if mirror.scheme else mirror.note,
            mask_values=", ".join(others) or None,
            encoding=described.settings.encoding,
            max_side=described.settings.max_side,
            keeps_originals=described.settings.keeps_originals,
            store_bytes=store_bytes,
            fingerprint=described.fingerprint,
            warnings=described.notes,
        )

    def as_json(self) -> dict[str, object]:
        whole: dict[str, object] = {"errors": self.errors}
        for part in (self.labels, self.pixels, self.explanation):
            whole |= dataclasses.asdict(part) if part else {}
        return whole if self.damaged is None else whole | {"damaged": self.damaged}

    def as_text(self, labels: Labels) -> str:
        rows = [
            ("Format", labels.format),
            ("Samples", f"{labels.samples}, and {labels.skipped} skipped"),
            *(("Field", _describe(each)) for each in self.schema),
            ("Boxes", ", ".join(f"{name} {n}" for name, n in (labels.boxes or {}).items())),
            ("Classes", some([f"{name} ({count})" for name, count in labels.classes.items()])),
            ("Attributes", some(labels.attribute_names)),
            ("Values", some(labels.value_names)),
            ("Splits", ", ".join(f"{name} {n}" for name, n in (labels.splits or {}).items())),
            ("Landmarks", str(labels.num_landmarks or "")),
        ]
        if pixels := self.pixels:
            unknown = "unknown, so flips need --landmark-scheme" if labels.num_landmarks else ""
            sizes = (f"{name} {size[0]} x {size[1]}" for name, size in pixels.image_sizes.items())
            shrunk = f", at most {pixels.max_side} px" if pixels.max_side else ""
            kept = ", with exact originals" if pixels.keeps_originals else shrunk
            rows += [
                ("Mirror", pixels.landmark_scheme or unknown),
                ("Mirror hint", pixels.mirror_hint),
                ("Mask values", pixels.mask_values or ""),
                ("Image areas", ", ".join(sizes)),
                ("Store", f"{megabytes(pixels.store_bytes)}, {pixels.encoding}{kept}"),
            ]
        rows += self.explanation.rows(is_usable=not self.errors) if self.explanation else ()
        rows += [("Checksums", "all right")] * (self.damaged == [] and not self.errors)
        lines = [f"{name:13}{value}" for name, value in rows if value]
        lines += [f"Note: {remark}" for remark in labels.remarks]
        lines += [f"Warning: {note}" for note in (pixels or labels).warnings]
        lines += [f"{problem} Skipped." for problem in labels.problems]
        lines += [
            f"{problem} The {lost_with(problem)} is dropped." for problem in labels.dropped_boxes
        ]
        return "\n".join(lines + [f"Error: {error}" for error in self.errors])


def _counted(own: Field, labels: np.ndarray) -> dict[str, int]:
    return {
        class_name(own.names, label): count
        for label, count in sorted(Counter(labels[labels != BLANK_CLASS].tolist()).items())
    }


def _describe(each: Field) -> str:
    words = [each.kind]
    if each.kind == OBJECTS.name:
        words = ["boxes", "each with its class and crowd flag"]
        words += ["and masks for ops.InstanceMasks()"] * each.has_masks
    elif each.kind != TEXT and ANY_LENGTH not in each.shape:
        words.append(f"{each.dtype}{list(each.shape) or ''}")
    words += [f"{each.scale} times the image's size"] * (each.scale > 1)
    words += ["in a batch if fields= names it"] * each.is_optional
    return f"{printable(each.name, 60)}: {', '.join(words)}"


def some(names: Sequence[str]) -> str:
    shown = ", ".join(printable(name, 40) for name in names[:_SHOWN_NAMES])
    return f"{len(names)}: {shown}{', ...' * (len(names) > _SHOWN_NAMES)}" if names else ""
