"""Which shards a `--list` names: a file, a folder, a glob, a range, or a `Dataset`."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server.sources.lists import SHARD_FORMATS, ListSpec
from loader_server.sources.shards import datasets, doubts, splits, webdataset
from loader_server.sources.shards.samples import SourceShard
from loader_server.sources.storage import objects, tars, tree

# Before a `--list` in a store's record of its sources.
WATCHED = b"shards "
_PARQUET = (".parquet", ".pq")
_RANGE, _GLOB = re.compile(r"\{[^{}/]*(\.\.|,)[^{}]*\}"), re.compile(r"[*?\[]")
# aria2 gives a download its name and its whole size at once, and keeps this file beside it.
_STILL_FILLING = ".aria2"
_MOST_SHARDS, _DEEPEST, _THREADS = 100_000, 8, 16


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


def is_pattern(word: str) -> bool:
    """A file may have such a name itself."""
    return bool(_RANGE.search(word) or _GLOB.search(word)) and not (
        os.path.exists(word) or tree.container_of(word.rpartition("/")[0])
    )


def _inside(folder: str) -> dict[str, bool]:
    try:
        return {name: x for name, x in tree.entries(folder or "/").items() if name[0] != "."}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise LoaderError(f"{printable(folder)} cannot be listed: {error.strerror}.") from None


def _matches(folder: str, parts: list[str], depth: int = 0) -> Iterator[str]:
    """Unlike a library's glob, it fails on a folder that it cannot list."""
    part, *rest = parts
    if part == "**" and rest:
        yield from _matches(folder, rest, depth)
    for name, is_folder in _inside(folder).items():
        if part == "**" and is_folder and depth < _DEEPEST:
            yield from _matches(f"{folder}/{name}", parts, depth + 1)
        elif fnmatch.fnmatchcase(name, part) and is_folder == bool(rest):
            yield from _matches(f"{folder}/{name}", rest) if rest else [f"{folder}/{name}"]


def _glob(pattern: str) -> list[str]:
    if pattern.startswith("http"):
        raise LoaderError(
            f"{printable(pattern)}: a web server cannot be listed. Name the shards with a range, "
            "as in train-{000..127}.tar."
        )
    parts = pattern.split("/")
    at = next(at for at, part in enumerate(parts) if _GLOB.search(part))
    return _under("/".join(parts[:at]), parts[at:])


def _under(folder: str, parts: list[str]) -> list[str]:
    paths = sorted(set(_matches(folder, parts)))
    shards = [path for path in paths if _format_of(path)]
    # img2dataset puts each tar's labels beside it once more.
    twins = {f"{path[:-4]}.parquet" for path in shards if path.endswith(".tar")}
    return [path for path in shards if path not in twins] or paths


def _paths(word: str) -> list[str]:
    if not is_pattern(word):
        is_folder = not _format_of(word) and tree.is_folder(word)
        return list(filter(_format_of, _under(word, ["**", "*"]))) if is_folder else [word]
    import bracex

    try:
        words = bracex.expand(word, keep_escapes=True, limit=_MOST_SHARDS)
    except bracex.ExpansionLimitException:
        raise LoaderError(
            f"{printable(word)} names more than {_MOST_SHARDS} shards, the limit. Name fewer."
        ) from None
    paths = []
    for each in dict.fromkeys(words):
        if not (found := _glob(each) if _GLOB.search(each) and is_pattern(each) else [each]):
            raise LoaderError(f"{printable(each)} matches no file. Check its folder and its name.")
        paths += found
    return paths


def _looked_at(path: str) -> SourceShard:
    if (seen := objects.look(path)) is None or seen.is_folder:
        cure = "Unpack it" if tree.container_of(path) else "Check the path, or correct the range"
        raise LoaderError(f"The shard {printable(path)} does not exist as a file. {cure}.")
    return SourceShard(path, seen)


def _shards_of(word: str) -> list[SourceShard]:
    paths = _paths(word)
    if not scheme_of(word):
        return list(map(_looked_at, paths))
    threads = ThreadPoolExecutor(_THREADS)
    try:
        return list(threads.map(_looked_at, paths))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _version(shards: list[SourceShard]) -> int:
    return xxhash.xxh3_64_intdigest(ascii([(x.path, x.seen.version) for x in shards]).encode())


def version_of(reference: bytes) -> int:
    """Of a reference that starts with `WATCHED`. It takes one look at each shard."""
    return _version(_shards_of(os.fsdecode(reference.removeprefix(WATCHED))))


def _format_of(path: str) -> str:
    name = path.lower()
    return "parquet" if name.endswith(_PARQUET) else "webdataset" * name.endswith(tars.ENDINGS)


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
    if in_folders and any(tree.container_of(word) or not _paths(word) for word in spec.lists):
        return None
    if not in_folders and not any(_names_shards(word, spec) for word in spec.lists):
        return None
    found = {word: _shards_of(word) for word in spec.lists}
    shards = list({shard.path: shard for own in found.values() for shard in own}.values())
    watched = {WATCHED + os.fsencode(word): _version(own) for word, own in found.items()}
    name = _common_format(spec, shards)
    shards, notes = splits.assign(shards, name)
    assigned = {shard.path: shard for shard in shards}
    for word in found if in_folders else filter(_is_glob, found):
        notes += doubts.of_names(word, [assigned[x.path] for x in found[word]], in_folders, name)
        notes += doubts.of_traces(word, _traces(word, found[word]), name)
    return _checked(spec, Shards(name, shards, watched, [] if spec.format else notes))


def _traces(word: str, shards: list[SourceShard]) -> list[str]:
    """Files such as `7.tar.part`, which stand for a shard that `word` would name."""
    wanted = word.rpartition("/")[2] if is_pattern(word) or _format_of(word) else "*"
    traces = []
    for folder in sorted({shard.path.rpartition("/")[0] for shard in shards}):
        for name in (inside := _inside(folder)):
            stem, ending = os.path.splitext(name)
            is_lacking = stem not in inside or ending == _STILL_FILLING
            if is_lacking and _format_of(stem) and not _format_of(name):
                traces += [f"{folder}/{name}"] if fnmatch.fnmatchcase(stem, wanted) else []
    return sorted(traces)


def _is_glob(word: str) -> bool:
    return is_pattern(word) and not _RANGE.search(word)


def _common_format(spec: ListSpec, shards: list[SourceShard]) -> str:
    told = spec.format if spec.format in SHARD_FORMATS else ""
    formats = {_format_of(shard.path) or told: shard.path for shard in shards}
    if "" in formats:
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
