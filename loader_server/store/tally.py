"""What a store's description needs of its samples, summed up piece by piece."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol.fields import BOXES, Field, Schema
from loader_server.codecs.table import CODECS
from loader_server.fields.kind import Facts, PixelKind, Sort
from loader_server.fields.table import having, kind_of
from loader_server.problems import as_utf8
from loader_server.sources.samples import Samples
from loader_server.store.frames import Exif, unclear_exif
from loader_server.store.layout import extents
from loader_server.store.tasks import Encoded

_PRIME, _BASE = 2**127 - 1, 0x9E3779B97F4A7C15F39CC0605CEDC835 >> 1


class RowPiece(NamedTuple):
    """Samples as a shard keeps them. `texts` has their strings for each place in a row.

    Until the piece is written, a blob's `shard` is 1 if it lies among the originals, and else 0.
    """

    rows: np.ndarray
    texts: list[list[bytes]]


class Tally(msgspec.Struct):
    """The sums over some samples.

    Attributes:
        digest: It depends on the samples' content alone, and not on where their blobs lie.
        extents: The largest area, width to height and height to width, each with its sample.
        sorts: For each pixel field, its files by their facts as text.
        spans: For each field of classes, the lowest class and the one past the highest.
        names: For such a field, the numbers and names that its schema lacks.
        maskless: How many boxes lack the mask that others have, and the sample of the first.
        exif: For each verdict on an EXIF rotation, the first sample that got it.
    """

    count: int = 0
    digest: str = "0"
    extents: list[tuple[float, int]] = msgspec.field(default_factory=lambda: [(0.0, 0)] * 3)
    is_shrunk: bool = False
    is_lossy: bool = False
    has_splits: bool = False
    most_boxes: int = 0
    maskless: tuple[int, str] = (0, "")
    sorts: dict[str, dict[str, Sort]] = {}
    spans: dict[str, tuple[int, int]] = {}
    names: dict[str, list[tuple[int, str]]] = {}
    blanks: dict[str, str] = {}
    exif: dict[str, str] = {}

    @staticmethod
    def of(
        piece: RowPiece, samples: Samples, schema: Schema, records: Sequence[Encoded]
    ) -> "Tally":
        rows, blobs = piece.rows, piece.rows["blobs"]
        lossy = [number for number, codec in CODECS.items() if codec.is_lossy]
        verdicts = {record.exif: row for row, record in reversed(list(enumerate(records)))}
        tally = Tally(
            count=len(rows),
            digest=_digest_of(piece),
            extents=extents(rows["size"]),
            is_shrunk=bool((blobs["width"][:, 0] < rows["size"][:, 0]).any()),
            is_lossy=bool(np.isin(blobs["codec"][:, 0], lossy).any()),
            has_splits=samples.splits is not None,
            most_boxes=int(samples.boxes.counts.max()) if samples.boxes else 0,
            sorts={
                field.name: _sorted(samples, (record.facts[place] for record in records))
                for place, (field, _) in enumerate(having(schema, PixelKind))
            },
            blanks=samples.blanks,
            exif={verdict.name: samples.where(row) for verdict, row in verdicts.items() if verdict},
        )
        if samples.boxes and samples.boxes.masks is not None:
            rows = samples.boxes.owners[[mask is None for mask in samples.boxes.masks]]
            tally.maskless = len(rows), as_utf8(samples.where(rows[0])) if len(rows) else ""
        for field in (field for field in schema if field.name in ("label", BOXES)):
            labels = samples.classes(field.name)
            labels = np.append(labels, 0) if field.name == BOXES else labels
            if labels.size:
                tally.spans[field.name] = int(labels.min()), int(labels.max()) + 1
            if (names := tuple(samples.item_names.get(field.name, ()))) != field.names:
                tally.names[field.name] = [
                    (0 if field.reading else n, x) for n, x in enumerate(names)
                ]
        return tally

    def add(self, later: "Tally") -> None:
        self.extents = [
            max(ours, (value, self.count + row))
            for ours, (value, row) in zip(self.extents, later.extents, strict=True)
        ]
        self.count += later.count
        shifted = int(self.digest) * pow(_BASE, later.count, _PRIME)
        self.digest = str((shifted + int(later.digest)) % _PRIME)
        self.is_shrunk |= later.is_shrunk
        self.is_lossy |= later.is_lossy
        self.has_splits |= later.has_splits
        self.most_boxes = max(self.most_boxes, later.most_boxes)
        self.maskless = self.maskless[0] + later.maskless[0], self.maskless[1] or later.maskless[1]
        self.blanks, self.exif = later.blanks | self.blanks, later.exif | self.exif
        for name, sorts in later.sorts.items():
            ours = self.sorts.setdefault(name, {})
            for key, sort in sorts.items():
                ours.setdefault(key, replace(sort, count=0)).count += sort.count
        for name, (low, high) in later.spans.items():
            earlier = self.spans.get(name, (low, high))
            self.spans[name] = min(earlier[0], low), max(earlier[1], high)
        for name, pairs in later.names.items():
            self.names[name] = sorted({*self.names.get(name, ()), *pairs})

    def finished(self, field: Field, where: str) -> Field:
        """Return the field with what only the whole set can tell."""
        if isinstance(kind := kind_of(field), PixelKind):
            return kind.settled(field, list(self.sorts[field.name].values()))
        if field.name not in self.spans:
            return field
        names, (low, high) = field.names, self.spans[field.name]
        if (later := self.names.get(field.name)) and field.reading:
            # Serving imports this module, and must load no parser.
            from loader_server.sources.mapping.classes import check_names

            names = tuple(sorted({*names, *(name for _, name in later)}))
            check_names(where, names)
        elif later:
            named = {n: name for n, name in (*later, *enumerate(names)) if name != str(n)}
            names = tuple(named.get(n, str(n)) for n in range(max(named, default=-1) + 1))
        shape = (self.most_boxes, *field.shape[1:]) if field.name == BOXES else field.shape
        span = (
            min(low, field.span[0]) if field.span[1] else low,
            max(high, len(names), field.span[1]),
        )
        return replace(field, names=names, span=span, shape=shape)

    def maskless_note(self) -> str:
        count, first = self.maskless
        return first and (
            f"InstanceMasks leaves out the boxes that have no mask: {count} in all, and the first "
            f"is in {first}."
        )

    def warnings(self, schema: Schema) -> list[str]:
        return [
            text
            for field, kind in having(schema, PixelKind)
            for text in kind.warnings(field, list(self.sorts[field.name].values()))
        ]

    def refuse_doubts(self, schema: Schema, assumed: Mapping[str, str]) -> None:
        """An image that shows how it was labelled speaks for the rest, unless another differs."""
        is_settled = Exif.SHOWN.name in self.exif and Exif.STORED.name not in self.exif
        if Exif.UNCLEAR.name in self.exif and not is_settled:
            raise unclear_exif(self.exif[Exif.UNCLEAR.name])
        for field, kind in having(schema, PixelKind):
            kind.refuse_doubts(field, list(self.sorts[field.name].values()), assumed)


def _digest_of(piece: RowPiece) -> str:
    """A polynomial in the samples' hashes, so that those of pieces add up to the whole's."""
    placeless = piece.rows.view(np.uint8).copy()
    placeless.view(piece.rows.dtype)["blobs"]["offset"] = 0
    samples = zip(placeless.view(f"V{piece.rows.itemsize}").tolist(), *piece.texts, strict=True)
    total = 0
    for own in map(xxhash.xxh3_128_intdigest, map(msgspec.msgpack.encode, samples)):
        total = (total * _BASE + own) % _PRIME
    return str(total)


def _sorted(samples: Samples, facts: Iterable[Facts]) -> dict[str, Sort]:
    sorts: dict[str, Sort] = {}
    for row, noted in enumerate(facts):
        if (key := str(noted)) not in sorts:
            sorts[key] = Sort(noted, samples.where(row), 0)
        sorts[key].count += 1
    return sorts
