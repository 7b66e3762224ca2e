"""Which shards a `--list` names: a file, a folder, a glob, a range, or a `Dataset`."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET, WEB, scheme_of
from loader_server.sources.shards import datasets, doubts, splits, traces, webdataset
from loader_server.sources.shards.samples import PARQUET_ENDINGS, SourceShard
from loader_server.sources.spec import SHARD_FORMATS, ListSpec
from loader_server.sources.table import Doubt
from loader_server.storage import objects, snapshot, tars, tree

# Before a `--list` in a store's record of its sources.
WATCHED = b"shards "
_RANGE, _GLOB = re.compile(r"\{[^{}/]*(\.\.|,)[^{}]*\}"), re.compile(r"[*?\[]")
# Spark leaves the files of unfinished tries here, which repeat rows of the finished ones.
_UNCOMMITTED = "_temporary"
_MOST_SHARDS, _THREADS = 100_000, 16


@dataclass(frozen=True)
class Shards:
    """`watched` has each `--list` with a version that changes with any of its shards."""

    format: str
    each: list[SourceShard]
    watched: dict[bytes, int]
    doubts: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(shard.seen.size for shard in self.each)


class _Named(NamedTuple):
    """What one `--list` names. `traces` are files that stand for further shards."""

    shards: list[SourceShard]
    traces: list[str]

    @property
    def version(self) -> int:
        seen = [(x.path, x.seen.version) for x in self.shards]
        return xxhash.xxh3_64_intdigest(ascii([*seen, *self.traces]).encode())


def is_pattern(word: str) -> bool:
    """A file may have such a name itself. A web server cannot be listed, so there it is a name."""
    is_glob = "*" in word if scheme_of(word) in WEB else _GLOB.search(word)
    return bool(_RANGE.search(word) or is_glob) and not (
        os.path.exists(word) or tree.container_of(word.rpartition("/")[0])
    )


def _inside(folder: str) -> dict[str, bool]:
    try:
        return tree.entries(folder or "/")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise LoaderError(f"{printable(folder)} cannot be listed: {error.strerror}.") from None


def _files(folder: str, parts: list[str], above: frozenset[str] = frozenset()) -> Iterator[str]:
    """All files, hidden ones too, in the folders that `parts` match but for the last.

    Unlike a library's glob, it fails on a folder that it cannot list.
    """
    part, *rest = parts
    if (real := tree.identity(folder or "/")) in above:  # A link leads back up.
        return
    tars.check_depth(folder, len(above))
    if part == "**" and rest:
        yield from _files(folder, rest, above)
    for name, is_folder in _inside(folder).items():
        if not is_folder and not rest:
            yield f"{folder}/{name}"
        if not is_folder or name[0] == "." or name == _UNCOMMITTED:
            continue
        if part == "**":
            yield from _files(f"{folder}/{name}", parts, above | {real})
        elif rest and fnmatch.fnmatchcase(name, part):
            yield from _files(f"{folder}/{name}", rest)


def _glob(pattern: str) -> tuple[list[str], list[str]]:
    if scheme_of(pattern) in WEB:
        raise LoaderError(
            f"{printable(pattern)}: a web server cannot be listed. Name the shards with a range, "
            "as in train-{000..127}.tar."
        )
    parts = pattern.split("/")
    at = next(at for at, part in enumerate(parts) if _GLOB.search(part))
    return _under("/".join(parts[:at]), parts[at:])


def _under(folder: str, parts: list[str]) -> tuple[list[str], list[str]]:
    """The matching files, and the traces of others that would match."""

    def matches(path: str) -> bool:
        name = os.path.basename(path)
        return name[0] != "." and fnmatch.fnmatchcase(name, parts[-1])

    files = set(_files(folder, parts))
    paths = sorted(filter(matches, files))
    shards = [path for path in paths if _format_of(path)]
    # img2dataset puts each tar's labels beside it once more.
    twins = {f"{path[:-4]}.parquet" for path in shards if path.endswith(".tar")}
    lacking = [trace for trace, shard in traces.among(files) if matches(shard)]
    return [path for path in shards if path not in twins] or paths, lacking


def _paths(word: str) -> tuple[list[str], list[str]]:
    """As `_under`."""
    if not is_pattern(word):
        if _format_of(word) or not tree.is_folder(word):
            return [word], []
        paths, lacking = _under(word, ["**", "*"])
        return list(filter(_format_of, paths)), lacking
    import bracex

    try:
        words = bracex.expand(word, keep_escapes=True, limit=_MOST_SHARDS)
    except bracex.ExpansionLimitException:
        raise LoaderError(
            f"{printable(word)} names more than {_MOST_SHARDS} shards, the limit. Name fewer."
        ) from None
    paths, lacking = [], []
    for each in dict.fromkeys(words):
        found, own = _glob(each) if _GLOB.search(each) and is_pattern(each) else ([each], [])
        if not found:
            traces.refuse(own)
            raise LoaderError(f"{printable(each)} matches no file. Check its folder and its name.")
        paths += found
        lacking += own
    return paths, lacking


def _looked_at(path: str) -> SourceShard:
    if (seen := objects.look(path)) is None or seen.is_folder:
        cure = "Unpack it" if tree.container_of(path) else "Check the path, or correct the range"
        raise LoaderError(f"The shard {printable(path)} does not exist as a file. {cure}.")
    return SourceShard(path, seen)


def _shards_of(word: str) -> _Named:
    paths, lacking = _paths(word)
    if not scheme_of(word):
        return _Named(list(map(_looked_at, paths)), lacking)
    with snapshot.Threads(_THREADS) as threads:
        return _Named(list(threads.map(_looked_at, paths)), lacking)


def version_of(reference: bytes) -> int:
    """Of a reference that starts with `WATCHED`. It takes one look at each shard."""
    return _shards_of(os.fsdecode(reference.removeprefix(WATCHED))).version


def _format_of(path: str) -> str:
    name = path.lower()
    if name.endswith(PARQUET_ENDINGS):
        return "parquet"
    return "webdataset" if name.endswith(tars.ENDINGS) else ""


def _names_shards(word: str, spec: ListSpec) -> bool:
    if is_pattern(word) or spec.format in SHARD_FORMATS or _format_of(word) == "parquet":
        return True
    if (
        not _format_of(word)
        or spec.format
        or (seen := objects.look(word)) is None
        or seen.is_folder
    ):
        return False
    if len(spec.lists) > 1:
        return all(map(_format_of, spec.lists))
    with contextlib.closing(objects.Blocks(word, seen)) as blocks:
        return webdataset.seems_one(blocks)


def find(spec: ListSpec, in_folders: bool = False) -> Shards | None:
    """None if it is no source in shards. `in_folders` looks into folders that hold no images."""
    if scheme_of(spec.lists[0]) == DATASET:
        return _checked(spec, Shards(DATASET, datasets.shards_of(spec.lists[0]), {}))
    if in_folders and not all(map(_holds_shards, spec.lists)):
        return None
    if not in_folders and not any(_names_shards(word, spec) for word in spec.lists):
        return None
    found = {word: _shards_of(word) for word in spec.lists}
    shards = list({shard.path: shard for own in found.values() for shard in own.shards}.values())
    watched = {WATCHED + os.fsencode(word): own.version for word, own in found.items()}
    name = _common_format(spec, shards)
    shards, doubted = splits.assign(shards)
    doubted += _doubts_of_words(found, shards, in_folders)
    notes = [] if spec.format else [each.warning(f"--format {name}") for each in doubted]
    return _checked(spec, Shards(name, shards, watched, notes))


def _doubts_of_words(
    found: Mapping[str, _Named], shards: list[SourceShard], in_folders: bool
) -> Iterator[Doubt]:
    assigned = {shard.path: shard for shard in shards}
    for word, own in found.items():
        if in_folders or _is_glob(word):
            yield from doubts.of_names(word, [assigned[x.path] for x in own.shards], in_folders)
        yield from traces.doubts_of(word, own.traces)


def _holds_shards(folder: str) -> bool:
    paths, lacking = ([], []) if tree.container_of(folder) else _paths(folder)
    if not paths:
        traces.refuse(lacking)
    return bool(paths)


def _is_glob(word: str) -> bool:
    return is_pattern(word) and not _RANGE.search(word)


def _common_format(spec: ListSpec, shards: list[SourceShard]) -> str:
    told = spec.format if spec.format in SHARD_FORMATS else ""
    formats = {_format_of(shard.path) or told: shard.path for shard in shards}
    if "" in formats:
        traces.refuse([trace for trace, _ in traces.among({formats[""]})])
        raise LoaderError(
            f"{printable(formats[''])} is no tar or Parquet file. Only those are read as shards, "
            "and no list is joined to them. Give another file alone, or for shards with other "
            "endings pass --format webdataset or parquet."
        )
    if len(formats) > 1:
        raise LoaderError(
            f"{' and '.join(map(printable, formats.values()))} are shards of two formats. Name "
            "those of one, as in '*.tar'."
        )
    return min(formats, default="")


def _checked(spec: ListSpec, shards: Shards) -> Shards:
    where = printable(spec.lists[0])
    if not shards.each:
        raise LoaderError(f"{where} holds no samples.")
    if spec.format not in (None, shards.format) or spec.per_image:
        flag = "--per-image" if spec.per_image else f"--format {spec.format}"
        raise LoaderError(
            f"{where} is read as {shards.format}, which takes no {flag}. Leave it out."
        )
    return shards
