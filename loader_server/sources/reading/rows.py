"""What every reader is given, and what it gives back."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from xml.etree.ElementTree import Element

import msgspec
import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE, SPLITS
from loader_client.protocol.urls import DATASET
from loader_server.problems import Fault, Problem, as_utf8, encoded_path, location
from loader_server.sources.reading.table import SHARD_FORMATS
from loader_server.storage import texts, tree, walk
from loader_server.storage.watch import Watch, is_array, is_image

# A cell that holds a file has its bytes, or else only its path. A path need not be UTF-8.
FILE = pa.struct([("bytes", pa.large_binary()), ("path", pa.binary())])
# A column that we cannot read has this type.
UNREAD = pa.binary(0)
# Only a reader states these roles. The first is for an `ObjectColumn`, and the second for the
# width and the height for which labels were made.
OBJECTS, STATED_SIZE = "objects", "stated_size"
# This role is for a mask, a target or a depth map, until a flag or the files have said which.
SECOND = "second file"
UNUSUAL = "For unusual data, give your own Dataset to loader_client.DataLoader."
# JSON has no comments, but a file with one should be refused as JSON.
_JSON = re.compile(r"\s*+(?:(?://|#|```).*+\s++)*+(?:\{|\[\s*+[{\]])")
_XML = re.compile(r"\s*<(\?xml|!|dataset|annotations?[\s>])")


@dataclass
class Request:
    """A file or a folder to read. Each view of it is made when a reader first asks for it.

    Attributes:
        root: The folder where its paths start.
        format: The format that the user has named, which waives the files that it does not read.
        assumed: The values of `--assume`, for what a format leaves open.
        watch: A reader adds each further file and folder before it reads it.
    """

    path: str
    root: str
    format: str | None = None
    assumed: Mapping[str, str] = field(default_factory=dict)
    watch: Watch = field(default_factory=Watch)

    def for_path(self, path: str) -> "Request":
        return dataclasses.replace(self, path=path)

    @cached_property
    def syntax(self) -> str:
        if tree.is_folder(self.path):
            return "folder"
        if _JSON.match(self.opening):
            return "json"
        return "xml" if _XML.match(self.opening) else "text"

    @cached_property
    def opening(self) -> str:
        """The start of the file's text, which is enough to tell its format."""
        self.watch.add(self.path)
        return texts.read_opening(self.path, self.assumed)

    def text(self) -> str:
        # A huge line is refused before all of the file is held.
        texts.check_lengths(self.opening, self.path)
        return texts.read_text(self.path, self.assumed)

    def lines_in(self, file: str) -> list[tuple[int, str]]:
        """Watch a file, and return its lines of data with their numbers."""
        self.watch.add(file)
        return texts.data_lines(texts.read_text(file, self.assumed))

    @cached_property
    def json(self) -> Any:
        """The file's one value, or None if it is JSON Lines."""
        first = re.match(r"\s*+(\{.*+)\s++\S", self.opening)
        is_jsonl = first and isinstance(parse_line(first[1]), dict)
        return None if is_jsonl else texts.read_json(self.path, self.assumed)

    @cached_property
    def xml(self) -> Element:
        return texts.read_xml(self.path, self.assumed)

    @cached_property
    def listing(self) -> dict[str, list[str]]:
        return walk.listing(self.path, self.watch)

    @cached_property
    def files(self) -> list[str]:
        """The paths of all files in the folder, from there."""
        return [folder + name for folder, names in self.listing.items() for name in names]

    @cached_property
    def images(self) -> list[str]:
        """The images among `files`. Arrays count only alone, as beside images they are labels."""
        return list(filter(is_image, self.files)) or list(filter(is_array, self.files))


class Hint(msgspec.Struct, frozen=True):
    """What a format states about a column, beyond its name and its type.

    Attributes:
        role: A role of `--column`, or one of those above. A flag overrules it.
        is_written: Its strings are cells as someone typed them, so they may spell numbers or lists.
        decimal: The decimal mark of such cells, `point` or `comma`, if the file tells it.
        classes: The name of each class by its number. The column holds the numbers or the names.
        names: The names of its points, or of the items of its lists.
        mirror: For each point, the point that takes its place in a mirror.
        unit: The unit of its coordinates, such as `fractions`.
        is_exploded: Each of its objects is a sample, unless `--per-image` is given.
        is_served: If it is text, it is in each batch, and does not wait for `fields=`.
        sample_classes: The classes of objects as samples, if those are not numbered as `classes`.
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


@dataclass
class Rows:
    """A list's rows, or a batch of a shard's. A bad row stays, so the others keep their numbers.

    Attributes:
        format: The word of `--format` that reads them so.
        table: The cells. Without a header, the columns are called "1", "2" and so on.
        files: Each row's file, as an array of objects.
        lines: Each row's line or number there, from 1, or 0.
        roots: Other folders where the format keeps the images. The first that has them counts.
        problems: Bad files that are no row, such as a label file without an image.
        dropped: Objects that could not be read, whose images stay.
        remarks: Facts about the reading that are worth a line in a report.
        named_splits: The index in `SPLITS` that the path of each of the source's files tells.
    """

    format: str
    table: pa.Table
    files: np.ndarray
    lines: np.ndarray
    hints: dict[str, Hint] = field(default_factory=dict)
    faults: dict[int, Fault] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    dropped: list[Problem] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    named_splits: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def is_shard(self) -> bool:
        """Whether the format is read in batches, so that later rows may differ."""
        return self.format in (*SHARD_FORMATS, DATASET)

    def where(self, row: int = 0) -> str:
        return location(self.files[row], int(self.lines[row])) if self else "The source"

    def hint(self, name: str) -> Hint:
        return self.hints.get(name) or Hint()

    def take(self, indices: pa.Array, faults: dict[int, Fault]) -> "Rows":
        """Return these rows, with other faults. A null index gives a row of nulls."""
        rows = indices.fill_null(0).to_numpy()
        table, files, lines = self.table.take(indices), self.files[rows], self.lines[rows]
        return dataclasses.replace(self, table=table, files=files, lines=lines, faults=faults)

    def add(self, name: str, column: pa.Array, hint: Hint) -> None:
        self.table, self.hints[name] = self.table.append_column(name, column), hint

    def add_splits(self, splits: Sequence[int | None]) -> None:
        """Add a column for these indices of `SPLITS`, unless no row has one."""
        if (words := pa.array(SPLITS).take(pa.array(splits, pa.int8()))).drop_null():
            self.add("split", words, Hint("split"))

    def add_classes(self, labels: Iterable[str], classes: Iterable[str]) -> None:
        """Add each row's class or "". They are numbered as `ImageFolder` numbers them."""
        hint = Hint("label", classes=dict(enumerate(map(as_utf8, sorted(set(classes))))))
        self.add("label", pa.array(map(as_utf8, labels), pa.string()), hint)

    def drop(self, file: str, line: int, fault: str, cause: str = "bad annotation") -> None:
        """Count an object that cannot be read."""
        self.dropped.append(Problem(file, line, cause, f"{fault} Correct it, or remove it."))


def rows_of(file: str, format_name: str, columns: Any, lines: Any = None) -> Rows:
    """Return rows that all come from one file or folder. `columns` is a table or a dict."""
    table = pa.table(columns)
    numbers = np.zeros(len(table), np.int64) if lines is None else np.asarray(lines, np.int64)
    return Rows(format_name, table, np.broadcast_to(np.array(file, object), len(numbers)), numbers)


def image_rows(file: str, format_name: str, paths: Iterable[str | None], lines: Any = None) -> Rows:
    rows = rows_of(file, format_name, {IMAGE: file_column(paths)}, lines)
    rows.hints[IMAGE] = Hint(IMAGE)
    return rows


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Put rows end to end. A column that some of them lack is null there."""
    try:
        table = pa.concat_tables([part.table for part in parts], promote_options="permissive")
    except pa.ArrowException as error:
        raise LoaderError(
            f"The files of one source, such as {printable(parts[0].files[0])}, must have columns "
            f"of the same types ({printable(error)}). Write them alike, or give one file alone."
        ) from None
    files, lines = (np.concatenate([getattr(x, key) for x in parts]) for key in ("files", "lines"))
    whole, start = Rows(parts[0].format, table, files, lines), 0
    for part in parts:
        whole.hints = part.hints | whole.hints
        whole.faults |= {start + row: fault for row, fault in part.faults.items()}
        whole.dropped += part.dropped
        whole.remarks += part.remarks
        whole.named_splits |= part.named_splits
        start += len(part)
    return whole


def file_column(paths: Iterable[str | None], contents: Sequence[bytes | None] = ()) -> pa.Array:
    """Return a column of the type `FILE`."""
    names = pa.array([None if path is None else encoded_path(path) for path in paths], pa.binary())
    kind = FILE.field("bytes").type
    held = pa.array(contents, kind) if contents else pa.nulls(len(names), kind)
    return pa.StructArray.from_arrays([held, names], fields=list(FILE))


def list_column(counts: np.ndarray, items: pa.Array, like: pa.Array | None = None) -> pa.Array:
    """Return the items as lists of these lengths, which are null where `like` is."""
    mask = None if like is None else pa.array(np.array(like.is_null()))
    return pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), items, mask=mask)


def parse_line(line: str) -> Any:
    """Return the value of a line of JSON Lines, or None if it is broken."""
    try:
        return json.loads(line.rstrip(", \t"))
    except (ValueError, RecursionError):
        return None
