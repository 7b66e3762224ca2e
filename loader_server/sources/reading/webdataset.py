"""Read WebDataset's tars: neighbouring members whose names agree up to a dot are one sample."""

import array
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import Fault, as_utf8
from loader_server.sources.notation import BOX, numbers_in
from loader_server.sources.reading.records import columns_from
from loader_server.sources.reading.rows import UNREAD, Hint, Rows, file_column, rows_of
from loader_server.storage import archives
from loader_server.storage.objects import Blocks
from loader_server.storage.watch import IMAGE_SUFFIXES

# This column has the name of a sample's folder, or else that of its shard.
_FOLDER = "__folder__"
_KINDS = {
    **dict.fromkeys((suffix[1:] for suffix in IMAGE_SUFFIXES), "file"),
    **dict.fromkeys(("cls", "cls2", "class", "index", "inx", "id"), "number"),
    **dict.fromkeys(("txt", "text", "transcript"), "text"),
    "npy": "file",
    "json": "json",
}
# Of a sample's files without a name, that of the lowest rank is the image. The default is 0.
_RANKS = {**dict.fromkeys(("jpg", "jpeg", "webp", "avif"), -1), "npy": 1}
_LOOKED_AT, _MOST_ENDINGS = 64, 4 * limits.FIELDS


class _TarMember(NamedTuple):
    """A file of a tar. `ending` follows the first dot. `kind` is empty if we cannot read it."""

    name: str
    key: str
    ending: str
    column: str
    kind: str
    content: bytes | Fault


# These are a sample's values, by their column and kind.
_Cells = dict[tuple[str, str], Any]


def is_shard(blocks: Blocks) -> bool:
    """Return whether a lone tar has classes, or whether most of its images have companions."""
    groups = list(itertools.islice(_groups(blocks, reads_files=False), _LOOKED_AT))
    has_classes = any(member.ending == "cls" for group in groups for member in group)
    kinds = [[member.kind for member in group if _is_usual(member)] for group in groups]
    return has_classes or 2 * sum("file" in x and len(x) > 1 for x in kinds) > len(groups)


def _is_usual(member: _TarMember) -> bool:
    """Return whether a shard would have this member: no `cat.1.jpg`, and no text of numbers."""
    if member.ending == "txt" and isinstance(member.content, bytes):
        text = member.content.decode(errors="replace").strip()
        return bool(text) and len(numbers_in(text)) < 2 and not BOX.search(member.content)
    return bool(member.kind) and not member.column[:1].isdigit()


def read(blocks: Blocks, most_rows: int, most_bytes: int) -> Iterator[tuple[Rows, float]]:
    """Yield batches, each with the share that is done."""
    batch, done, size = [], 0, 0
    for group in _checked_groups(blocks):
        batch.append(group)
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
    kind = _KINDS.get(last, "")
    unnamed = "" if kind == "file" else "label" if last == "cls" else last
    return (name or unnamed) if kind else as_utf8(ending), kind


def _members(blocks: Blocks, reads_files: bool) -> Iterator[_TarMember]:
    for path, read_content in archives.files_in_order(blocks):
        name = archives.inner_name(blocks.path, path)
        folder, slash, base = (name or path).rpartition("/")
        stem, _, ending = base.partition(".")
        column, kind = _meaning(ending)
        content: bytes | Fault = b""
        if name is None:
            content = archives.leads_out(path)
        # WebDataset leaves out its notes, and names that it cannot split.
        elif not (name and stem and ending) or name.startswith("__") and name.endswith("__"):
            continue
        elif kind and (reads_files or kind != "file"):
            content = read_content(archives.LARGEST_FILE if kind == "file" else limits.TEXT_BYTES)
        yield _TarMember(name or path, folder + slash + stem, ending, column, kind, content)


def _groups(blocks: Blocks, reads_files: bool = True) -> Iterator[list[_TarMember]]:
    for _, members in itertools.groupby(_members(blocks, reads_files), lambda member: member.key):
        group = list(itertools.islice(members, _MOST_ENDINGS + 1))
        endings = [member.ending for member in group]
        size = len(set(endings))
        # Only where whole samples follow each other is it clear which members belong together.
        if size == len(group) or endings != endings[:size] * (len(group) // size):
            yield group
            continue
        yield group[:size]
        for later in group[size::size]:
            yield [later._replace(content=_twice(later.name))]


def _twice(name: str) -> Fault:
    return "member twice", f"{name} is in its sample twice. Give each sample its own key."


def _checked_groups(blocks: Blocks) -> Iterator[list[_TarMember]]:
    """Yield the samples. Refuse one whose members lie apart, and too many kinds of member."""
    hashes, shape, known = array.array("q"), frozenset[str](), set[str]()
    shapes: dict[int, frozenset[str]] = {}
    for group in _groups(blocks):
        key, endings = hash(group[0].key), frozenset(member.ending for member in group)
        if endings != shape:  # A run of samples that are alike takes only 8 bytes for each.
            shapes.update(dict.fromkeys(hashes, shape))
            hashes, shape = array.array("q"), endings
            known |= endings
        if (is_apart := endings.isdisjoint(shapes.get(key, endings))) or len(known) > _MOST_ENDINGS:
            apart = "is no neighbour of its sample's other members. Pack with `tar --sort=name`"
            cause = apart if is_apart else f"is past the limit of {_MOST_ENDINGS} kinds of member"
            raise LoaderError(
                f"{printable(blocks.path)}: {printable(group[0].name)} {cause}. A sample's name "
                "ends at its first dot. If this is a packed folder, give it with --format folder."
            )
        hashes.append(key)
        yield group


def _cells(group: list[_TarMember]) -> _Cells | Fault:
    cells: _Cells = {}
    endings = [member.ending for member in group]
    ranked = sorted(group, key=lambda member: _RANKS.get(member.ending.lower(), 0))
    for name, _, ending, column, kind, content in ranked:
        column = column or (ending.lower() if ("image", kind) in cells else "image")
        if not isinstance(content, bytes):
            return content
        if (column, kind) in cells or endings.count(ending) > 1:
            return _twice(name)
        try:
            if kind in ("file", ""):
                cells[column, kind] = (name, content) if kind else b""
            elif kind == "json":
                cells[column, kind] = json.loads(content)
            elif "\0" in (text := content.decode("utf-8-sig")):
                raise ValueError("Zeros are what a hole in the file leaves.")
            else:
                cells[column, kind] = text if kind == "text" else text.strip()
        except (ValueError, RecursionError):
            wanted = "whole JSON" if kind == "json" else "text in UTF-8"
            return "bad field", f"{name} is not {wanted}. Correct it."
    if all(member.kind != "file" for member in group):
        return "no image", f"{name} has no image beside it. Add it, or pack with `tar --sort=name`."
    return cells


def _rows(path: str, groups: list[list[_TarMember]], done: int) -> Rows:
    """Return the rows of these samples. One with a fault has no cells, and so adds no column."""
    parsed = list(map(_cells, groups))
    samples = [cells if isinstance(cells, dict) else {} for cells in parsed]
    keys = dict.fromkeys(key for sample in samples for key in sample)
    columns, hints = {}, {_FOLDER: Hint(role="skip")}
    for column, kind in sorted(keys, key=lambda key: key != ("image", "file")):
        values = [sample.get((column, kind)) for sample in samples]
        name = f"{column}.{kind}" if column in columns else column
        if kind == "file":
            columns[name] = file_column(*zip(*(x or (None, None) for x in values), strict=True))
        elif kind != "json":
            columns[name] = pa.array(values, pa.string() if kind else UNREAD)
        if kind == "number":
            hints[name] = Hint(role="label" if name == "label" else "", is_written=True)
    of_json, json_hints = columns_from([_record(x, columns) for x in samples], printable(path))
    columns |= of_json
    folders = (group[0].key.rpartition("/")[0].rpartition("/")[2] for group in groups)
    shard = path.rpartition("/")[2].partition(".")[0]
    columns[_FOLDER] = pa.array([as_utf8(folder or shard) for folder in folders])
    rows = rows_of(path, "webdataset", columns, range(done + 1, done + len(samples) + 1))
    rows.faults = {row: fault for row, fault in enumerate(parsed) if isinstance(fault, tuple)}
    rows.hints = json_hints | hints
    return rows


def _record(sample: _Cells, taken: dict[str, pa.Array]) -> dict[str, Any]:
    """Return the keys of a sample's JSON. One whose name is taken is called `json.key`."""
    record: dict[str, Any] = {}
    for (column, kind), value in sample.items():
        if kind == "json":
            for key, inner in (value if isinstance(value, dict) else {column: value}).items():
                is_taken = key in record or key in taken and not isinstance(inner, dict)
                record[f"{column}.{key}" if is_taken else key] = inner
    return record
