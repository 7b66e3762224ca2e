"""What a build asks of the worker that makes one part, and the sums that this answers with."""

from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOXES, Field, Gap, Schema
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import PixelKind, Sort
from loader_server.fields.table import having, kind_of
from loader_server.problems import Problem
from loader_server.sources.files import Files
from loader_server.sources.shards.locate import SourceShard
from loader_server.storage.objects import Block
from loader_server.store.encode import Failed, Task
from loader_server.store.frames import Exif
from loader_server.store.shards import Shard, with_originals

# A digest is a polynomial in the samples' hashes, so that those of pieces add up to the whole's.
PRIME, BASE = 2**127 - 1, 0x9E3779B97F4A7C15F39CC0605CEDC835 >> 1


class BuildPlan(msgspec.Struct, frozen=True):
    """What all parts of a build have in common. `store_bytes` is the size that is expected."""

    schema: tuple[Field, ...]
    settings: Settings
    assumed: dict[str, str]
    store_bytes: float
    strict: bool
    keeps_pixels: bool


class ShardOrder(msgspec.Struct, frozen=True):
    """A source shard, and how it is read.

    Attributes:
        column_map: It is JSON, so that a worker which only encodes need not load the mapping.
        joined_version: It changes with any file that the `joined` lists were read from.
        folder: The paths in its cells start here.
        known: These blocks of it were read already.
        is_carried: They are all of it, and the file is on another machine.
    """

    shard: SourceShard
    column_map: str
    joined: tuple[str, ...]
    joined_version: str
    folder: str
    known: list[Block] = []
    is_carried: bool = False


class PartOrder(msgspec.Struct, frozen=True):
    """The order for one part: the pixels of some `tasks`, or the pixels and rows of a `source`.

    Attributes:
        key: It names the part, and changes with all that the part depends on.
        size: A progress bar counts this many images, or bytes of the source, for it.
        deadly: How tasks have ended earlier workers, by their numbers in the part.
    """

    key: str
    number: int
    size: int
    plan: BuildPlan
    tasks: list[Task] = []
    files: Files = Files()
    source: ShardOrder | None = None
    secrets: list[str] = []
    deadly: dict[int, str] = {}

    def __repr__(self) -> str:
        return f"PartOrder({self.key})"  # Its secrets and its files stay out of any log.

    def name_of(self, task: int) -> str:
        if self.source:
            return f"{self.source.shard.path}:{task + 1}"
        return self.tasks[task].references[0].decode(errors="surrogateescape")


class Tally(msgspec.Struct):
    """The sums over some samples, from which a store is described.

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

    def add(self, later: "Tally") -> None:
        self.extents = [
            max(ours, (value, self.count + row))
            for ours, (value, row) in zip(self.extents, later.extents, strict=True)
        ]
        self.count += later.count
        shifted = int(self.digest) * pow(BASE, later.count, PRIME)
        self.digest = str((shifted + int(later.digest)) % PRIME)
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
        low = min(low, field.span[0]) if field.span[1] else low
        span = low, max(high, len(names), field.span[1])
        return replace(field, names=names, span=span, shape=shape)

    def maskless_note(self) -> str:
        count, first = self.maskless
        return first and (
            f"InstanceMasks leaves out the boxes that have no mask: {count} in all, and the first "
            f"is in {first}."
        )

    def warnings(self, schema: Schema, assumed: Mapping[str, str]) -> list[str]:
        """Return the warnings about the files, or raise if the whole set leaves a doubt."""
        # An image that shows how it was labelled speaks for the rest, unless another differs.
        is_clear = Exif.SHOWN.name in self.exif and Exif.STORED.name not in self.exif
        if Exif.UNCLEAR.name in self.exif and not is_clear:
            raise LoaderError(
                f"{self.exif[Exif.UNCLEAR.name]} has an EXIF rotation, and nothing tells whether "
                "it was labelled with that or without. Pass --assume exif=apply for images as a "
                "viewer shows them, or --assume exif=ignore for images as Pillow opens them."
            )
        notes = []
        for field, kind in having(schema, PixelKind):
            kind.refuse_doubts(field, sorts := list(self.sorts[field.name].values()), assumed)
            notes += kind.warnings(field, sorts)
        return notes


class Part(msgspec.Struct):
    """What was built for an order, or for several.

    Attributes:
        pixels: These shards hold the tasks that have not failed, in their order.
        sources: These shards list the files that a source shard only names.
        reused: So many tasks needed no encoding.
        gap: The first skipped row, counted from the part's first sample.
    """

    index: list[Shard] = []
    pixels: list[Shard] = []
    sources: list[Shard] = []
    pixel_bytes: int = 0
    tasks: int = 0
    reused: int = 0
    failures: dict[int, Failed] = {}
    tally: Tally = msgspec.field(default_factory=Tally)
    problems: list[Problem] = []
    dropped: list[Problem] = []
    gap: Gap | None = None

    @property
    def shards(self) -> list[Shard]:
        return with_originals(self.index + self.pixels + self.sources)

    def add(self, later: "Part") -> None:
        if later.gap and not self.gap:
            self.gap = Gap(self.tally.count + later.gap.number, later.gap.row)
        self.failures |= {self.tasks + task: failure for task, failure in later.failures.items()}
        self.tally.add(later.tally)
        for name in ("index", "pixels", "sources", "problems", "dropped"):
            getattr(self, name).extend(getattr(later, name))
        self.pixel_bytes += later.pixel_bytes
        self.tasks += later.tasks
        self.reused += later.reused


# A builder makes each order's part in a stage's folder, with its note, and then yields the order.
# It calls its last argument, whenever it likes, with how much of all orders' sizes is done.
_Report = Callable[[int], None]
Builder = Callable[[Iterable[PartOrder], Path, _Report], Generator[PartOrder, None, None]]
