"""Read WebDataset's tars: neighbouring members whose names agree up to a dot are one sample."""

import array
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import Fault, as_utf8
from loader_server.sources.reading.arrow import UNREAD
from loader_server.sources.reading.records import MOST_KEYS, table_of
from loader_server.sources.reading.rows import Hint, Rows, file_column, rows_of
from loader_server.storage import archives, tars
from loader_server.storage.objects import Blocks
from loader_server.storage.watch import IMAGE_SUFFIXES

# This column has the name of a sample's folder, or else that of its shard.
FOLDER = "__folder__"
_KINDS = {
    **dict.fromkeys((suffix[1:] for suffix in IMAGE_SUFFIXES), "file"),
    **dict.fromkeys(("cls", "cls2", "class", "index", "inx", "id"), "number"),
    **dict.fromkeys(("txt", "text", "transcript"), "text"),
    "json": "json",
}
# Of two images without names, the one with such an ending is the photo.
_PHOTOS = ("jpg", "jpeg", "webp", "avif")
_LOOKED_AT, _MOST_MEMBERS = 64, 4 * limits.FIELDS
_NUMBER = re.compile(rb"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?,?|nan", re.IGNORECASE)
_FIRST_DOT = (
    "A sample's name ends at its first dot, so rename members that have others, or give one tar "
    "alone with --format images or folder."
)


class _Member(NamedTuple):
    """`ending` is all that follows the first dot. `kind` is empty if we cannot read it."""

    name: str
    key: str
    ending: str
    column: str
    kind: str
    content: bytes | Fault


@dataclass(slots=True)
class _Sample:
    """`cells` has each value by its column and its kind."""

    folder: str
    cells: dict[tuple[str, str], Any] = field(default_factory=dict)
    fault: Fault | None = None


def shard_name(path: str) -> str:
    return as_utf8(path.rpartition("/")[2].partition(".")[0])


def is_shard(blocks: Blocks) -> bool:
    """Return whether a lone tar has classes, or whether most of its images have companions."""
    groups = list(itertools.islice(_groups(blocks, reads_files=False), _LOOKED_AT))
    members = [member for group in groups for member in group]
    if any(member.ending == "cls" for member in members):
        return True
    texts = [x.content.split() for x in members if x.ending == "txt" and type(x.content) is bytes]
    # Rows of numbers are points or YOLO's boxes, and `cat.1.jpg` is no companion of `cat.0.jpg`.
    numbers = [words for words in texts if len(words) > 1 and all(map(_NUMBER.fullmatch, words))]
    kinds = [[x.kind for x in group if x.kind and not x.column[:1].isdigit()] for group in groups]
    accompanied = sum("file" in found and len(found) > 1 for found in kinds)
    return 2 * accompanied > len(groups) and 2 * len(numbers) <= sum(map(bool, texts))


def read(blocks: Blocks, most_rows: int, most_bytes: int) -> Iterator[tuple[Rows, float]]:
    batch: list[_Sample] = []
    done, size, shard = 0, 0, shard_name(blocks.path)
    for group in _neighbours(blocks.path, _groups(blocks)):
        batch.append(_sample(group, shard))
        size += sum(len(member.content) for member in group)
        if len(batch) == most_rows or size >= most_bytes:
            rows, done, batch, size = _rows(blocks.path, batch, done), done + len(batch), [], 0
            yield rows, blocks.tell() / blocks.seen.size
    if batch:
        yield _rows(blocks.path, batch, done), 1.0


@functools.lru_cache(1024)
def _meaning(ending: str) -> tuple[str, str]:
    """Return a member's column, which is empty for an image without a name, and its kind."""
    name, _, last = as_utf8(ending).rpartition(".")
    last = last.lower()
    kind = "file" if last == "npy" and "depth" in name.lower() else _KINDS.get(last, "")
    if kind == "file":
        return name, kind
    return (name or ("label" if last == "cls" else last)) if kind else as_utf8(ending), kind


def _members(blocks: Blocks, reads_files: bool) -> Iterator[_Member]:
    for path, read_content in archives.files_in_order(blocks):
        name = tars.inner_name(blocks.path, path)
        folder, slash, base = (name or path).rpartition("/")
        stem, _, ending = base.partition(".")
        column, kind = _meaning(ending)
        content: bytes | Fault = b""
        if name is None:
            content = tars.leads_out(path)
        # WebDataset leaves out its notes, and names that it cannot split.
        elif not (name and stem and ending) or name.startswith("__") and name.endswith("__"):
            continue
        elif kind and (reads_files or kind != "file"):
            content = _content(name, kind, read_content)
        yield _Member(name or path, folder + slash + stem, ending, column, kind, content)


def _content(name: str, kind: str, read_content: Callable[[int], bytes | None]) -> bytes | Fault:
    most, limit = (tars.LARGEST_FILE, "2 GiB") if kind == "file" else (limits.TEXT_BYTES, "1 MiB")
    try:
        content = read_content(most)
    except OSError as error:
        return "unreadable file", f"{name} cannot be read: {error.strerror}. Pack the file itself."
    if content is None:
        return "too large", f"{name} is past the limit of {limit}. Shrink it."
    return content


def _groups(blocks: Blocks, reads_files: bool = True) -> Iterator[list[_Member]]:
    for _, members in itertools.groupby(_members(blocks, reads_files), lambda member: member.key):
        yield list(itertools.islice(members, _MOST_MEMBERS + 1))


def _neighbours(path: str, groups: Iterable[list[_Member]]) -> Iterator[list[_Member]]:
    """Pass the groups on, and refuse a key that comes again with only other endings."""
    hashes, shape = array.array("q"), frozenset[str]()
    shapes: dict[int, frozenset[str]] = {}
    for group in groups:
        key, endings = hash(group[0].key), frozenset(member.ending for member in group)
        if endings != shape:  # A run of samples that are alike takes only 8 bytes for each.
            shapes.update(dict.fromkeys(hashes, shape))
            hashes, shape = array.array("q"), endings
        if endings.isdisjoint(shapes.get(key, endings)):
            raise LoaderError(
                f"{printable(path)}: {printable(group[0].name)} is no neighbour of the other "
                f"members of its sample. Pack the tar with `tar --sort=name`. {_FIRST_DOT}"
            )
        hashes.append(key)
        yield group


def _sample(group: list[_Member], shard: str) -> _Sample:
    """A sample with a fault has no cells, so that it adds no column."""
    folder = as_utf8(group[0].key.rpartition("/")[0].rpartition("/")[2]) or shard
    cells, endings = {}, set()
    if len(group) > _MOST_MEMBERS:
        message = f"{group[0].name} has more than {_MOST_MEMBERS} members. {_FIRST_DOT}"
        return _Sample(folder, fault=("too large", message))
    for member in sorted(group, key=lambda member: member.ending.lower() not in _PHOTOS):
        name, _, ending, column, kind, content = member
        column = column or (ending.lower() if ("image", kind) in cells else "image")
        if not isinstance(content, bytes):
            return _Sample(folder, fault=content)
        if ending in endings or (column, kind) in cells:
            message = f"{name} is in its sample twice. Give each sample a key of its own."
            return _Sample(folder, fault=("member twice", message))
        endings.add(ending)
        try:
            cells[column, kind] = _value(name, kind, content)
        except (ValueError, RecursionError):
            wanted = "whole JSON" if kind == "json" else "text in UTF-8"
            return _Sample(folder, fault=("bad field", f"{name} is not {wanted}. Correct it."))
    return _Sample(folder, cells)


def _value(name: str, kind: str, content: bytes) -> Any:
    if kind in ("file", ""):
        return (name, content) if kind else b""
    if kind == "json":
        return json.loads(content)
    if "\0" in (text := content.decode("utf-8-sig")):
        raise ValueError("Zeros are what a hole in the file leaves.")
    return text if kind == "text" else text.strip()


def _rows(path: str, samples: list[_Sample], done: int) -> Rows:
    keys = dict.fromkeys(key for sample in samples for key in sample.cells)
    if len(keys) > MOST_KEYS:
        message = f"{len(keys)} columns are past the limit of {MOST_KEYS}. {_FIRST_DOT}"
        raise LoaderError(f"{printable(path)}: {message}")
    columns, hints = {}, {FOLDER: Hint(role="skip")}
    for column, kind in sorted(keys, key=lambda key: key != ("image", "file")):
        values = [sample.cells.get((column, kind)) for sample in samples]
        name = f"{column}.{kind}" if column in columns else column
        if kind == "file":
            columns[name] = _files(values)
        elif kind != "json":
            columns[name] = pa.array(values, pa.string() if kind else UNREAD)
        if kind == "number":
            hints[name] = Hint(role="label" if name == "label" else "", is_written=True)
    table, json_hints = table_of([_record(x, columns) for x in samples], printable(path))
    columns |= dict(zip(table.column_names, table.columns, strict=True))
    columns[FOLDER] = pa.array([sample.folder for sample in samples], pa.string())
    faults = {row: sample.fault for row, sample in enumerate(samples) if sample.fault}
    lines = range(done + 1, done + len(samples) + 1)
    return rows_of(path, "webdataset", columns, lines, json_hints | hints, faults)


def _files(values: list[tuple[str, bytes] | None]) -> pa.Array:
    return file_column(*zip(*(value or (None, None) for value in values), strict=True))


def _record(sample: _Sample, taken: dict[str, pa.Array]) -> dict[str, Any]:
    """Return the keys of a sample's JSON. One whose name is taken is called `json.key`."""
    record: dict[str, Any] = {}
    for (column, kind), value in sample.cells.items():
        if kind == "json":
            for key, inner in (value if isinstance(value, dict) else {column: value}).items():
                is_taken = key in record or key in taken and not isinstance(inner, dict)
                record[f"{column}.{key}" if is_taken else key] = inner
    return record
