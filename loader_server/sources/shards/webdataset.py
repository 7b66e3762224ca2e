"""WebDataset's tars: neighbouring members whose names agree up to the first dot are one sample."""

import contextlib
import functools
import gzip
import io
import itertools
import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from typing import IO, NamedTuple, cast

from loader_client.protocol import limits
from loader_server.sources.formats.records import cells_of
from loader_server.sources.readers import TOO_LARGE
from loader_server.sources.rows import notation
from loader_server.sources.shards.samples import Fault, Header, Holds, Sample, too_long
from loader_server.sources.table import as_utf8
from loader_server.sources.watch import IMAGE_SUFFIXES
from loader_server.storage import tars
from loader_server.storage.objects import Blocks

_TEXTS, _NUMBERS = ("txt", "text", "transcript"), ("cls", "cls2", "class", "index", "inx", "id")
# Of two images without names of their own, the photo is more likely the first of these.
_PHOTOS_FIRST = ("jpg", "jpeg", "webp", "avif")
_LOOKED_AT, _MOST_MEMBERS = 64, 4 * limits.FIELDS
FIRST_DOT = (
    "A sample's name ends at its first dot, so rename members that have others, or give one tar "
    "alone with --format images or folder."
)


class _Member(NamedTuple):
    """`ending` is all that follows the first dot."""

    name: str
    key: str
    ending: str
    content: bytes | Fault


@functools.lru_cache(1024)
def _meaning(ending: str) -> tuple[str, str]:
    """Its column, which is empty for an image without a name, and how it is read."""
    name, _, last = as_utf8(ending).rpartition(".")
    last = last.lower()
    if f".{last}" in IMAGE_SUFFIXES or last == "npy" and "depth" in ending.lower():
        return name, "file"
    if last in _NUMBERS:
        return name or ("label" if last == "cls" else last), "number"
    how = "text" if last in _TEXTS else "json" if last == "json" else ""
    return (name or last) if how else as_utf8(ending), how


def _content(member: tarfile.TarInfo, name: str, how: str, stream: IO[bytes]) -> bytes | Fault:
    if not tars.is_plain(member):
        return "unreadable file", f"{name} is a link or no plain file. Pack the file itself."
    if how == "file" and member.size > tars.LARGEST_FILE:
        return TOO_LARGE[0], f"{name} {TOO_LARGE[1]}"
    if how not in ("file", "") and member.size > limits.TEXT_BYTES:
        return too_long(name)
    if len(content := stream.read(member.size if how else 0)) < member.size and how:
        raise EOFError(f"it ends in {name}")
    return content


@contextlib.contextmanager
def _expanded(blocks: Blocks) -> Iterator[IO[bytes]]:
    stream = io.BufferedReader(blocks, 1 << 16)
    try:
        is_gzipped = stream.peek(2).startswith(tars.GZIP_MAGIC)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_gzipped else stream
    finally:
        if not blocks.closed:
            stream.detach()


def _members(blocks: Blocks, reads_files: bool) -> Iterator[_Member]:
    with _expanded(blocks) as stream, tars.naming_damage(blocks.path):
        for member in tars.members(blocks.path, blocks.seen.size, stream):
            if member.isdir() or (name := tars.inner_name(blocks.path, member.name)) == "":
                continue
            folder, slash, own = (name or member.name).rpartition("/")
            stem, _, ending = own.partition(".")
            if name is None:
                yield _Member(member.name, folder + slash + stem, "", tars.leads_out(member.name))
            # WebDataset leaves out its own notes, and names that it cannot split.
            elif stem and ending and not (name.startswith("__") and name.endswith("__")):
                how = _meaning(ending)[1]
                is_read = reads_files or how != "file"
                content = _content(member, name, how if is_read else "", stream)
                yield _Member(name, folder + slash + stem, ending, content)


def _groups(blocks: Blocks, reads_files: bool = True) -> Iterator[list[_Member]]:
    for _, members in itertools.groupby(_members(blocks, reads_files), lambda member: member.key):
        own = list(itertools.islice(members, _MOST_MEMBERS + 1))
        if len(own) > _MOST_MEMBERS:
            message = f"{own[0].name} has more than {_MOST_MEMBERS} members. {FIRST_DOT}"
            own[-1] = own[-1]._replace(content=("too large", message))
        yield own


def read(blocks: Blocks, header: Header, root: str | None) -> Iterator[Sample]:
    for number, members in enumerate(_groups(blocks), 1):
        sample = Sample(number, members[0].name)
        sample.folder = as_utf8(members[0].key.rpartition("/")[0].rpartition("/")[2])
        # JSON comes last, so that its keys give way to the members' columns.
        for member in sorted(members, key=lambda each: _rank(each.ending)):
            if isinstance(member.content, bytes):
                _add(sample, member, member.content, header)
            else:
                sample.fault = member.content
        header.share = blocks.tell() / blocks.seen.size
        yield sample


def _rank(ending: str) -> tuple[bool, bool]:
    return ending.lower().endswith("json"), ending.lower() not in _PHOTOS_FIRST


def _add(sample: Sample, member: _Member, content: bytes, header: Header) -> None:
    column, how = _meaning(member.ending)
    column = column or ("image" if "image" not in sample.cells else member.ending.lower())
    if column in sample.cells and how != "json":
        message = f"{member.name} is a second {column} of its sample. Give it another name."
        message += f" {FIRST_DOT}" * ("." in member.ending)
        sample.fault = "member twice", message
    elif how == "file":
        header.columns.setdefault(column, Holds.FILES)
        sample.cells[column], sample.files[column] = member.name, content
    elif not how:
        header.columns.setdefault(column, Holds.UNREADABLE)
    else:
        try:
            _add_cells(sample, column, how, content, header)
        except (ValueError, RecursionError):
            kind = "whole JSON" if how == "json" else "text in UTF-8"
            sample.fault = "bad field", f"{member.name} is not {kind}. Correct it."


def _add_cells(sample: Sample, column: str, how: str, content: bytes, header: Header) -> None:
    if how == "json":
        value = json.loads(content)
        for name, cell, is_text in cells_of(value if isinstance(value, dict) else {column: value}):
            is_taken = name in sample.cells or header.columns.get(name) in (
                Holds.FILES,
                Holds.CLASS,
            )
            name = f"{column}.{name}" if is_taken else name
            if cell or name not in header.columns:
                header.columns[name] = Holds.TEXT if is_text else Holds.OTHER
            sample.put(name, cell)
        return
    if "\0" in (text := content.decode("utf-8-sig")):
        raise ValueError("Zeros are what a hole in the file leaves.")
    holds = Holds.TEXT if how == "text" else Holds.CLASS if column == "label" else Holds.OTHER
    header.columns.setdefault(column, holds)
    sample.put(column, text if how == "text" else text.strip())


def _of_usual_shape(groups: list[list[_Member]]) -> list[list[_Member]]:
    """Those that have the same kinds of members as most."""
    shapes = [frozenset(_meaning(each.ending) for each in members) for members in groups]
    counts = Counter(shapes)
    return [
        own for own, shape in zip(groups, shapes, strict=True) if 2 * counts[shape] > len(groups)
    ]


def seems_one(blocks: Blocks) -> bool:
    """Whether a lone tar is a shard, and no packed folder. Images alone read well as a folder."""
    some = list(itertools.islice(_groups(blocks, reads_files=False), _LOOKED_AT))
    if any(member.ending == "cls" for members in some for member in members):
        return True
    alike = _of_usual_shape(some)
    texts = [x.content for members in alike for x in members if x.ending == "txt"]
    # Points and YOLO's boxes lie in such files too.
    if texts and all(_are_numbers(each) for each in texts) and any(texts):
        return False
    return bool(alike) and _has_companion(alike[0])


def _has_companion(members: list[_Member]) -> bool:
    meanings = [_meaning(each.ending) for each in members]
    # `cat.0.jpg` and `cat.1.jpg` are two photos, and no pair.
    hows = [how for name, how in meanings if how != "file" or not name[:1].isdigit()]
    return "file" in hows and sum(map(bool, hows)) > 1


def _are_numbers(content: bytes | Fault) -> bool:
    words = content.decode(errors="replace").split() if isinstance(content, bytes) else []
    return len(words) != 1 and all(notation.is_number(word.strip(",")) for word in words)
