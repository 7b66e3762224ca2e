"""What a store's description needs of its samples, summed up piece by piece."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from loader_client.protocol.fields import Field, Schema
from loader_server.codecs.table import CODECS
from loader_server.fields.kind import Facts, PixelKind
from loader_server.fields.table import having, kind_of
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.table import Table
from loader_server.store import doubts
from loader_server.store.doubts import Raised
from loader_server.store.layout import extents
from loader_server.store.tasks import Encoded

# Of more files than this, their kind is shown a share of each sort.
_MOST_FACTS = 100_000
_PRIME, _BASE = 2**127 - 1, 0x9E3779B97F4A7C15F39CC0605CEDC835 >> 1


class Sort(msgspec.Struct, array_like=True):
    """Files that their kind does not tell apart: the facts and the sample of the first."""

    facts: Facts
    first: str
    count: int = 0


class Piece(NamedTuple):
    """Samples as a shard keeps them. `texts` has their strings for each place in a row.

    Until the piece is written, a blob's `shard` is 1 if it lies among the originals, and else 0.
    """

    rows: np.ndarray
    texts: list[list[bytes]]


class Tally(msgspec.Struct):
    """
    Attributes:
        digest: Of the samples' content alone: not of where their blobs lie, or their cuts.
        extents: The largest area, width to height and height to width, each with its sample.
        sorts: For each pixel field, by `sort_of` as text.
    """

    count: int = 0
    digest: str = "0"
    extents: list[tuple[float, int]] = msgspec.field(default_factory=lambda: [(0.0, 0)] * 3)
    is_shrunk: bool = False
    is_lossy: bool = False
    raised: dict[str, Raised] = {}
    sorts: dict[str, dict[str, Sort]] = {}

    @staticmethod
    def of(piece: Piece, table: Table, schema: Schema, records: Sequence[Encoded]) -> "Tally":
        rows, blobs = piece.rows, piece.rows["blobs"]
        lossy = [number for number, codec in CODECS.items() if codec.is_lossy]
        orientations = np.array([record.orientation for record in records])
        return Tally(
            count=len(rows),
            digest=_digest_of(piece),
            extents=extents(rows["size"]),
            is_shrunk=bool((blobs["width"][:, 0] < rows["size"][:, 0]).any()),
            is_lossy=bool(np.isin(blobs["codec"][:, 0], lossy).any()),
            raised=doubts.of_labels(table, schema, rows["size"], orientations),
            sorts={
                field.name: _sorted(kind, table, (record.facts[at] for record in records))
                for at, (field, kind) in enumerate(having(schema, PixelKind))
            },
        )

    def add(self, later: "Tally") -> None:
        self.extents = [
            max(own, (value, self.count + at))
            for own, (value, at) in zip(self.extents, later.extents, strict=True)
        ]
        self.count += later.count
        shifted = int(self.digest) * pow(_BASE, later.count, _PRIME)
        self.digest = str((shifted + int(later.digest)) % _PRIME)
        self.is_shrunk |= later.is_shrunk
        self.is_lossy |= later.is_lossy
        for text, raised in later.raised.items():
            blank = msgspec.structs.replace(raised, count=0)
            self.raised.setdefault(text, blank).count += raised.count
        for name, sorts in later.sorts.items():
            own = self.sorts.setdefault(name, {})
            for key, sort in sorts.items():
                own.setdefault(key, Sort(sort.facts, sort.first)).count += sort.count

    @property
    def altered(self) -> list[str]:
        return ["shrunk"] * self.is_shrunk + ["recompressed"] * self.is_lossy

    def _facts(self, field: Field) -> tuple[list[Facts], list[int]]:
        """Each sort's as often as it came, and where each starts."""
        facts: list[Facts] = []
        starts, share = [], min(_MOST_FACTS / self.count, 1)
        for sort in self.sorts[field.name].values():
            starts.append(len(facts))
            facts += [sort.facts] * math.ceil(sort.count * share)
        return facts, starts

    def settled(self, field: Field) -> Field:
        """A pixel field, with what only the whole set can tell. Others stay as they are."""
        if field.name not in self.sorts:
            return field
        return kind_of(field).settled(field, {}, self._facts(field)[0])

    def warnings(self, schema: Schema, assumed: Assumptions) -> list[str]:
        """`schema` is not `settled`."""
        raised = doubts.still_open(self.raised)
        for field, kind in having(schema, PixelKind):
            facts, starts = self._facts(field)
            for holds, text, settling in kind.doubts(field, {}, facts):
                sorts = zip(self.sorts[field.name].values(), holds[starts], strict=True)
                if own := [sort for sort, is_doubted in sorts if is_doubted]:
                    count = sum(sort.count for sort in own)
                    raised.append(Raised(own[0].first, count, text, settling, ""))
        return doubts.as_warnings(raised, assumed)


def _digest_of(piece: Piece) -> str:
    """A polynomial in the samples' hashes, so that those of pieces add up to the whole's."""
    placeless = piece.rows.view(np.uint8).copy()
    placeless.view(piece.rows.dtype)["blobs"]["offset"] = 0
    samples = zip(placeless.view(f"V{piece.rows.itemsize}").tolist(), *piece.texts, strict=True)
    total = 0
    for own in map(xxhash.xxh3_128_intdigest, map(msgspec.msgpack.encode, samples)):
        total = (total * _BASE + own) % _PRIME
    return str(total)


def _sorted(kind: PixelKind, table: Table, facts: Iterable[Facts]) -> dict[str, Sort]:
    sorts: dict[str, Sort] = {}
    for row, own in enumerate(facts):
        if (key := str(kind.sort_of(own)) if own else "") not in sorts:
            sorts[key] = Sort(own, doubts.sample_at(table, row))
        sorts[key].count += 1
    return sorts
