"""What a build asks of the worker that makes one part, and what that answers."""

from collections.abc import Callable, Generator, Iterable
from pathlib import Path

import msgspec
import xxhash

from loader_client.protocol.fields import Field, Gap
from loader_server import plain_json
from loader_server.codecs.settings import Settings
from loader_server.problems import Problem
from loader_server.sources.files import Files
from loader_server.sources.shards.locate import SourceShard
from loader_server.storage.objects import Block
from loader_server.store.manifest import READING, Shard, with_originals
from loader_server.store.tally import Tally
from loader_server.store.tasks import Failed, Task


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(plain_json.dumps((READING, parts)).encode())


class BuildPlan(msgspec.Struct, frozen=True):
    """What all parts of a build have in common.

    Attributes:
        store_bytes: The size that the store is expected to have.
        keeps_pixels: Otherwise the store is only good for a report.
    """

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
Builder = Callable[
    [Iterable[PartOrder], Path, Callable[[int], None]], Generator[PartOrder, None, None]
]
