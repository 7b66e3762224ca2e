"""What a build asks of the worker that builds one source shard, and what that answers."""

import dataclasses
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from loader_client.protocol.fields import Gap
from loader_server import plain_json
from loader_server.codecs.settings import Settings
from loader_server.sources.shards.samples import SourceShard
from loader_server.sources.shards.tables import Asked, Pattern
from loader_server.sources.table import Problem
from loader_server.storage.objects import Block
from loader_server.store.manifest import READING, Shard, with_originals
from loader_server.store.tally import Tally


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(plain_json.dumps((READING, parts)).encode())


@dataclass(frozen=True)
class Plan:
    """All that a part depends on, beside its source shard. Its `asked` names no list."""

    asked: Asked
    pattern: Pattern
    settings: Settings


@dataclass(frozen=True)
class Order:
    """
    Attributes:
        key: Names the part. It changes with the plan and with the shard's version.
        number: The shard's place in the source.
        source_bytes: Of all shards.
        keeps_pixels: Otherwise the part is only good for a report.
        known: Blocks of the shard that were read already.
        is_carried: They are all of it, and the file is on another machine.
        deadly: By their numbers, how samples have ended earlier workers.
    """

    key: str
    plan: Plan
    shard: SourceShard
    number: int
    source_bytes: int
    strict: bool
    keeps_pixels: bool
    secrets: list[str] = field(repr=False)
    known: list[Block] = field(default_factory=list, repr=False)
    is_carried: bool = False
    deadly: dict[int, str] = field(default_factory=dict)

    def without_blocks(self) -> "Order":
        return dataclasses.replace(self, known=[])


@dataclass
class Part:
    """A built shard.

    Attributes:
        sources: These list the files outside the shard that it was made from, with their versions.
        columns: All that it had.
        folders: As in its `Header`.
        classes: The names that its rows keep, if they keep any.
        span: The lowest class, and one past the highest.
        numbered: The names that it has for classes which are numbers.
        unlabelled: How many samples outside the test split have the class -1.
        gap: Its first skipped row, counted from its own first sample.
    """

    index: list[Shard] = field(default_factory=list)
    pixels: list[Shard] = field(default_factory=list)
    sources: list[Shard] = field(default_factory=list)
    pixel_bytes: int = 0
    tally: Tally = field(default_factory=Tally)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    has_splits: bool = False
    classes: list[str] = field(default_factory=list)
    span: tuple[int, int] | None = None
    numbered: dict[str, str] = field(default_factory=dict)
    unlabelled: int = 0
    gap: Gap | None = None

    @property
    def shards(self) -> list[Shard]:
        return with_originals(self.index + self.pixels + self.sources)

    def note_gap(self, gap: Gap | None) -> None:
        """Keep the first gap. Its number counts from the samples that are added next."""
        if gap and not self.gap:
            self.gap = Gap(self.tally.count + gap.number, gap.row)


# Builds each order's part into a stage's folder, with its note, and then gives the order's number.
# It calls its last argument with the bytes that it has read, whenever it likes.
Builder = Callable[[Iterable[Order], Path, Callable[[int], None]], Generator[int, None, None]]
