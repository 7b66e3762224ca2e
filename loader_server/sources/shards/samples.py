"""A shard, and what its reader makes of it: samples of named cells and files."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from loader_client.protocol import limits
from loader_server.sources.watch import Watch
from loader_server.storage.objects import Blocks
from loader_server.storage.remote import Look

# A cause to count by, and a message that follows a name.
Fault = tuple[str, str]
# A column that shards have once a flag names it: a member's folder, or else its shard's name.
FOLDER = "__folder__"
PARQUET_ENDINGS = (".parquet", ".pq")


@dataclass(frozen=True)
class SourceShard:
    """`split` is an index of `SPLITS`, or -1."""

    path: str
    seen: Look
    split: int = -1


class Holds(enum.Enum):
    """What a column's type says. `OTHER` leaves its role to the guesses that any list gets."""

    FILES, TEXT, CLASS, CLASSES, OTHER, UNREADABLE = range(6)


@dataclass
class Header:
    """It grows as the shard is read.

    Attributes:
        class_names: By column, where the shard has them.
        share: How much of the shard has been read.
        folders: The first few names, of members' folders or of the shard, that could be classes.
        watch: The files outside the shard that its samples name, missing ones too.
    """

    columns: dict[str, Holds] = field(default_factory=dict)
    class_names: dict[str, list[str]] = field(default_factory=dict)
    share: float = 0.0
    folders: set[str] = field(default_factory=set)
    watch: Watch = field(default_factory=Watch)


@dataclass(slots=True)
class Sample:
    """`number` counts from 1. The cell of a file is its name. A `fault` names its member itself."""

    number: int
    name: str
    cells: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes | Fault] = field(default_factory=dict)
    fault: Fault | None = None
    folder: str = ""

    def put(self, column: str, cell: str) -> None:
        if len(cell) * 4 > limits.TEXT_BYTES and len(cell.encode()) > limits.TEXT_BYTES:
            self.fault = too_long(f"{self.name}: its {column}")
        else:
            self.cells[column] = cell

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values())) + sum(map(len, self.cells.values()))


def too_long(what: str) -> Fault:
    return "too large", f"{what} is past the limit of 1 MiB for a text. Shorten it."


# The last argument is where relative paths start, if `--root` says so.
ShardReader = Callable[[Blocks, Header, str | None], Iterator[Sample]]
