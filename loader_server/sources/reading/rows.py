"""What every reader is given, and what it gives back."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET
from loader_server.problems import Fault, Problem, encoded_path, location
from loader_server.sources.reading.table import SHARD_FORMATS
from loader_server.storage.texts import data_lines, read_text
from loader_server.storage.watch import Watch

# A cell that holds a file has its bytes, or else only its path. A path need not be UTF-8.
FILE = pa.struct([("bytes", pa.large_binary()), ("path", pa.binary())])
# A column that we cannot read has this type.
UNREAD = pa.binary(0)
# Only a reader can state this role: the width and the height for which labels were made.
STATED_SIZE = "stated_size"
# This role is for a mask, a target or a depth map, until a flag or the files have told which.
SECOND = "second file"


@dataclass(frozen=True)
class Request:
    """A file or a folder to read.

    Attributes:
        root: The folder where its paths start: `--root`, or else its own.
        format: The format that the user has named. Naming one also waives the files that it
            does not read.
        assumed: The values of `--assume`, for what a format leaves open.
        watch: A reader adds each file and folder before it reads it.
    """

    path: str
    root: str
    format: str | None = None
    assumed: Mapping[str, str] = field(default_factory=dict)
    watch: Watch = field(default_factory=Watch)

    def lines_in(self, file: str) -> list[tuple[int, str]]:
        """Watch a further file of the source, and return its lines of data with their numbers."""
        self.watch.add(file)
        return data_lines(read_text(file, self.assumed))


class Hint(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a format states about a column, beyond its name and its type.

    Attributes:
        role: A role of `--column`, one of those above, or `objects`. A flag overrules it.
        is_written: Its strings are cells as someone typed them, so they may spell numbers or lists.
        decimal: The decimal mark of such cells, `point` or `comma`, if the file's dialect tells it.
        classes: The name of each class by its number. The column holds the numbers or the names.
        names: The names of its points, or of the items of its lists.
        mirror: For each point, the point that takes its place in a mirror.
        unit: `pixels` or `fractions`, for coordinates.
        is_served: If it is text, it is in each batch, and does not wait for `fields=`.
        is_exploded: Each of its objects is a sample, unless the user asks for one an image.
        sample_classes: The classes of such samples, if they are not numbered as `classes` are.
    """

    role: str = ""
    is_written: bool = False
    decimal: str = ""
    classes: dict[int, str] = {}
    names: tuple[str, ...] = ()
    mirror: tuple[int, ...] = ()
    unit: str = ""
    is_exploded: bool = False
    is_served: bool = False
    sample_classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rows:
    """A list's rows, or a batch of a shard's, in their order.

    A bad row stays, with an entry in `faults`, so that the rows behind it keep their numbers.

    Attributes:
        format: The word of `--format` that reads it so.
        table: Its columns have different names. Without a header, those are "1", "2" and so on.
        files: Each row's file, as an array of objects.
        lines: Each row's line or number there, from 1, or 0.
        lacking: The rows in which even a null text or point is a blank, as where a joined list
            does not have the row. Each has a sentence on the cause.
        roots: Other folders where its format keeps the images. The first that has them counts.
        problems: Bad files that are no row, such as a label file without an image.
        dropped: Objects that could not be read, whose images stay.
        remarks: What is sure, and still worth a line in a report.
        named_splits: The index in `SPLITS` that the path of each of the source's files tells.
    """

    format: str
    table: pa.Table
    files: np.ndarray
    lines: np.ndarray
    hints: Mapping[str, Hint] = field(default_factory=dict)
    faults: Mapping[int, Fault] = field(default_factory=dict)
    roots: Sequence[str] = ()
    problems: Sequence[Problem] = ()
    dropped: Sequence[Problem] = ()
    remarks: Sequence[str] = ()
    named_splits: Mapping[str, int] = field(default_factory=dict)
    lacking: Mapping[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def is_shard(self) -> bool:
        """Return whether its format is read in batches, so that later rows may differ."""
        return self.format in (*SHARD_FORMATS, DATASET)

    def where(self, row: int = 0) -> str:
        return location(self.files[row], int(self.lines[row])) if len(self) else "The source"

    def hint(self, name: str) -> Hint:
        return self.hints.get(name) or Hint()

    def taking(self, indices: pa.Array, faults: Mapping[int, Fault]) -> "Rows":
        """Return these rows, with other faults. A null index gives a row of nulls."""
        rows = indices.fill_null(0).to_numpy()
        places = {"files": self.files[rows], "lines": self.lines[rows]}
        return dataclasses.replace(self, table=self.table.take(indices), faults=faults, **places)

    def with_column(self, name: str, column: pa.Array, hint: Hint) -> "Rows":
        table = self.table.append_column(name, column)
        return dataclasses.replace(self, table=table, hints={**self.hints, name: hint})


def rows_of(
    file: str,
    format_name: str,
    columns: Mapping[str, pa.Array] | pa.Table,
    lines: Sequence[int] | np.ndarray | None = None,
    hints: Mapping[str, Hint] | None = None,
    faults: Mapping[int, Fault] | None = None,
) -> Rows:
    """Return rows that all come from one file or folder."""
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    numbers = np.zeros(len(table), np.int64) if lines is None else np.asarray(lines, np.int64)
    files = np.broadcast_to(np.array(file, object), numbers.shape)
    return Rows(format_name, table, files, numbers, hints or {}, faults or {})


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Put rows end to end. A column that some of them lack is null there."""
    first, starts = parts[0], np.cumsum([0, *map(len, parts)]).tolist()
    try:
        table = pa.concat_tables([part.table for part in parts], promote_options="permissive")
    except pa.ArrowException as error:
        raise LoaderError(
            f"The files of one source, such as {printable(first.files[0])}, must have columns of "
            f"the same types ({printable(error)}). Write them alike, or give one file alone."
        ) from None
    return Rows(
        first.format,
        table,
        np.concatenate([part.files for part in parts]),
        np.concatenate([part.lines for part in parts]),
        {name: hint for part in reversed(parts) for name, hint in part.hints.items()},
        {
            start + row: fault
            for start, part in zip(starts, parts, strict=False)
            for row, fault in part.faults.items()
        },
        first.roots,
        [problem for part in parts for problem in part.problems],
        [problem for part in parts for problem in part.dropped],
        list(dict.fromkeys(remark for part in parts for remark in part.remarks)),
        {file: split for part in parts for file, split in part.named_splits.items()},
    )


def file_column(
    paths: Iterable[str | None], contents: Sequence[bytes | None] | None = None
) -> pa.Array:
    """Return a column of the type `FILE`."""
    names = pa.array([None if path is None else encoded_path(path) for path in paths], pa.binary())
    kind = FILE.field("bytes").type
    held = pa.nulls(len(names), kind) if contents is None else pa.array(contents, kind)
    return pa.StructArray.from_arrays([held, names], fields=list(FILE))
