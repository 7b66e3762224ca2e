"""Find the shards that a `--list` names: a file, a folder, a glob, a range, or a `Dataset`.

Each opening of a finished store calls `version_of`, so only `find` may load a reader.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET, WEB, scheme_of
from loader_server.sources.reading.table import SHARD_FORMATS
from loader_server.sources.shards import names
from loader_server.storage import objects, snapshot, tars, tree
from loader_server.storage.remote import Look

# This stands before a `--list` in a store's record of its sources.
WATCHED = b"shards "
_RANGE, _GLOB = re.compile(r"\{[^{}/]*(\.\.|,)[^{}]*\}"), re.compile(r"[*?\[]")
_MOST_SHARDS, _THREADS = 100_000, 16


class _Flags(Protocol):
    @property
    def lists(self) -> Sequence[str]: ...

    @property
    def format(self) -> str | None: ...


@dataclass(frozen=True)
class SourceShard:
    """A shard as it was when it was found. `split` is an index of `SPLITS`, or -1."""

    path: str
    seen: Look
    split: int = -1


@dataclass(frozen=True)
class Shards:
    """The shards of a source, in their order.

    Attributes:
        watched: Each `--list` of shards, with a version that changes with any of them.
        joined: The `--list`s behind those, which are joined to the samples.
    """

    format: str
    each: list[SourceShard]
    watched: dict[bytes, int]
    joined: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(shard.seen.size for shard in self.each)


def is_pattern(word: str) -> bool:
    """Return whether this is a glob or a range, and not a file that has such a name."""
    is_glob = "*" in word if scheme_of(word) in WEB else _GLOB.search(word)
    return bool(_RANGE.search(word) or is_glob) and not (
        os.path.exists(word) or tree.container_of(word.rpartition("/")[0])
    )


def version_of(reference: bytes) -> int:
    """Return the version of a reference that starts with `WATCHED`, from one look at each shard."""
    paths, stand_ins = _expand(os.fsdecode(reference.removeprefix(WATCHED)))
    return _version(_look_at_all(paths), stand_ins)


def find(spec: _Flags, in_folders: bool = False) -> Shards | None:
    """Return None if the source is not in shards. `in_folders` is for a folder without images."""
    first = spec.lists[0]
    if scheme_of(first) == DATASET:
        from loader_server.sources.reading import dataset

        shards = [SourceShard(*part) for part in dataset.parts_of(first)]
        return _checked(spec, Shards(DATASET, shards, {}, tuple(spec.lists[1:])))
    if not (_holds_shards(first) if in_folders else _names_shards(spec)):
        return None
    seen: dict[str, Look] = {}
    watched, joined, doubts = {}, [], []
    for word in spec.lists:
        if seen and _is_joined(word, next(iter(seen))):
            joined.append(word)
            continue
        paths, stand_ins = _expand(word)
        seen |= (looks := _look_at_all(paths))
        watched[WATCHED + os.fsencode(word)] = _version(looks, stand_ins)
        doubts += names.stand_in_doubts(stand_ins)
        if not _RANGE.search(word):
            doubts += names.series_doubts(paths, is_folder=not is_pattern(word), word=word)
    format_name = _common_format(list(seen), spec.format)
    splits = names.splits_of(list(seen), doubts)
    if doubts and not spec.format:
        raise LoaderError(
            f"{doubts[0]} To read the shards as they are, pass --format {format_name}."
        )
    shards = list(map(SourceShard, seen, seen.values(), splits))
    return _checked(spec, Shards(format_name, shards, watched, tuple(joined)))


def _names_shards(spec: _Flags) -> bool:
    first = spec.lists[0]
    if any(map(is_pattern, spec.lists)) or names.format_of(first) == "parquet":
        return True
    if spec.format == "parquet" and tree.is_folder(first):
        return any(os.path.basename(path) != "metadata.parquet" for path in _expand(first)[0])
    if spec.format or not names.format_of(first):
        return spec.format in SHARD_FORMATS
    if (seen := objects.look(first)) is None or seen.is_folder:
        return False
    if "webdataset" in map(names.format_of, spec.lists[1:]):
        return True
    from loader_server.sources.reading import webdataset

    with contextlib.closing(objects.Blocks(first, seen)) as blocks:
        return webdataset.is_shard(blocks)


def _holds_shards(folder: str) -> bool:
    return not tree.container_of(folder) and bool(_expand(folder)[0])


def _is_joined(word: str, first_shard: str) -> bool:
    first_format = names.format_of(first_shard)
    if not first_format or names.format_of(word) in (first_format, "webdataset"):
        return False
    return not (is_pattern(word) or tree.is_folder(word))


def _expand(word: str) -> tuple[list[str], list[str]]:
    """Return the paths that a `--list` names, and the files that stand in for further ones."""
    if not is_pattern(word):
        if names.format_of(word) or not tree.is_folder(word):
            return [word], []
        paths, stand_ins = _matches(word, ["**", "*"])
        return list(filter(names.format_of, paths)), stand_ins
    import bracex

    try:
        patterns = bracex.expand(word, keep_escapes=True, limit=_MOST_SHARDS)
    except bracex.ExpansionLimitException:
        raise LoaderError(
            f"{printable(word)} names more than {_MOST_SHARDS} shards, the limit. Name fewer."
        ) from None
    found = [_glob(pattern) for pattern in dict.fromkeys(patterns)]
    return [x for paths, _ in found for x in paths], [x for _, others in found for x in others]


def _glob(pattern: str) -> tuple[list[str], list[str]]:
    if not (_GLOB.search(pattern) and is_pattern(pattern)):
        return [pattern], []
    if scheme_of(pattern) in WEB:
        raise LoaderError(
            f"{printable(pattern)}: a web server cannot be listed. Name the shards with a range, "
            "as in train-{000..127}.tar."
        )
    parts = pattern.split("/")
    start = next(index for index, part in enumerate(parts) if _GLOB.search(part))
    paths, stand_ins = _matches("/".join(parts[:start]), parts[start:])
    if not paths:
        raise LoaderError(f"{printable(pattern)} matches no file. Check its folder and its name.")
    return paths, stand_ins


def _matches(folder: str, parts: list[str]) -> tuple[list[str], list[str]]:
    def matches(path: str) -> bool:
        *folders, name = path[len(folder) + 1 :].split("/")
        is_private = any(inner[0] == "_" and inner not in parts for inner in folders)
        is_skipped = name[0] == "." or is_private and names.format_of(name) == "parquet"
        return not is_skipped and fnmatch.fnmatchcase(name, parts[-1])

    files = set(_walk(folder, parts))
    paths = sorted(filter(matches, files))
    # img2dataset repeats each tar's labels in a Parquet file beside it.
    twins = {f"{path[:-4]}.parquet" for path in paths if path.endswith(".tar")}
    shards = [path for path in paths if names.format_of(path) and path not in twins]
    stand_ins = [file for file, shard in names.stand_ins(files) if matches(shard)]
    if stand_ins and not shards:
        raise LoaderError(names.stand_in_doubts(stand_ins)[0])
    return shards or paths, stand_ins


def _walk(folder: str, parts: list[str], above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield all files in the folders that `parts` match, but for their last.

    Unlike a library's glob, this fails on a folder that it cannot list.
    """
    part, *rest = parts
    if (real := tree.identity(folder or "/")) in above:  # A link leads back up.
        return
    tars.check_depth(folder, len(above))
    if part == "**" and rest:
        yield from _walk(folder, rest, above)
    try:
        entries = tree.entries(folder or "/")
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise LoaderError(f"{printable(folder)} cannot be listed: {error.strerror}.") from None
    for name, is_folder in entries.items():
        if not is_folder and not rest:
            yield f"{folder}/{name}"
        # Spark's unfinished tries repeat the rows of its finished ones.
        if not is_folder or name[0] == "." or name == "_temporary":
            continue
        if part == "**":
            yield from _walk(f"{folder}/{name}", parts, above | {real})
        elif rest and fnmatch.fnmatchcase(name, part):
            yield from _walk(f"{folder}/{name}", rest)


def _look_at(path: str) -> Look:
    if (seen := objects.look(path)) is None or seen.is_folder:
        cure = "Unpack it" if tree.container_of(path) else "Check the path, or correct the range"
        raise LoaderError(f"The shard {printable(path)} does not exist as a file. {cure}.")
    return seen


def _look_at_all(paths: list[str]) -> dict[str, Look]:
    with snapshot.Threads(_THREADS) as threads:
        mapped = threads.map if any(map(scheme_of, paths)) else map
        return dict(zip(paths, mapped(_look_at, paths), strict=True))


def _version(looks: dict[str, Look], stand_ins: list[str]) -> int:
    versions = [(path, seen.version) for path, seen in looks.items()]
    return xxhash.xxh3_64_intdigest(ascii([*versions, *stand_ins]).encode())


def _common_format(paths: list[str], named: str | None) -> str:
    formats = {names.format_of(path) or named: path for path in paths}
    if others := [path for name, path in formats.items() if name not in SHARD_FORMATS]:
        raise LoaderError(
            f"{printable(others[0])} is no tar or Parquet file. Give the shards first, and a list "
            "to join behind them. Unpack any compression but a tar's gzip. For shards with other "
            "endings, pass --format webdataset or parquet."
        )
    if len(formats) > 1:
        raise LoaderError(
            f"{' and '.join(map(printable, formats.values()))} are shards of two formats. Name "
            "those of one, as in '*.tar'."
        )
    return next(iter(formats), None) or ""


def _checked(spec: _Flags, shards: Shards) -> Shards:
    where = printable(spec.lists[0])
    if not shards.each:
        raise LoaderError(f"{where} holds no samples.")
    if spec.format not in (None, shards.format):
        raise LoaderError(
            f"{where} is read as {shards.format}, which takes no --format {spec.format}. Leave it "
            "out."
        )
    return shards
