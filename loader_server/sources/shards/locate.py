"""Find the shards that a `--list` names: a file, a folder, a glob, a range, or a `Dataset`.

Each opening of a finished store calls `version_of`, so only `find` may load a reader.
"""

import os
from dataclasses import dataclass

import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server.sources.reading.table import SHARD_FORMATS
from loader_server.sources.shards import names
from loader_server.sources.shards.names import format_of
from loader_server.sources.spec import ListSpec
from loader_server.sources.splits import split_of
from loader_server.storage import objects, patterns, tree
from loader_server.storage.patterns import is_pattern
from loader_server.storage.remote import Look

# This stands before a `--list` in a store's record of its sources.
WATCHED = b"shards "


@dataclass(frozen=True)
class SourceShard:
    """A shard as it was when it was found. `split` is an index of `SPLITS`."""

    path: str
    seen: Look
    split: int | None = None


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


def version_of(reference: bytes) -> int:
    """Return the version of a reference that starts with `WATCHED`, from one look at each shard."""
    return _version(*_look(os.fsdecode(reference.removeprefix(WATCHED))))


def find(spec: ListSpec, in_folders: bool = False) -> Shards | None:
    """Return None if the source is not in shards. `in_folders` is for a folder without images."""
    first = spec.lists[0]
    if scheme_of(first) == DATASET:
        from loader_server.storage import arrow_socket

        parts, split = arrow_socket.parts_of(first)
        shards = [SourceShard(path, seen, split_of(split)) for path, seen in parts.items()]
        return Shards(DATASET, shards, {}, spec.lists[1:])
    if not (not tree.container_of(first) and any(_look(first)) if in_folders else _is_meant(spec)):
        return None
    seen: dict[str, Look] = {}
    watched, joined, doubts = {}, [], list[str]()
    for word in spec.lists:
        if seen and _is_joined(word, format_of(next(iter(seen)))):
            joined.append(word)
            continue
        looks, stand_ins = _look(word)
        seen |= looks
        watched[WATCHED + os.fsencode(word)] = _version(looks, stand_ins)
        doubts += names.doubts_of(word, list(looks), stand_ins)
    if not seen:
        raise LoaderError(f"{printable(first)} holds no shards. {''.join(doubts[:1])}".strip())
    format_name, splits = _common_format(list(seen), spec.format), names.splits_of(list(seen))
    doubts += names.split_doubts(splits)
    if doubts and not spec.format:
        raise LoaderError(f"{doubts[0]} To read them as they are, pass --format {format_name}.")
    shards = [SourceShard(path, seen[path], splits[path]) for path in seen]
    return Shards(format_name, shards, watched, tuple(joined))


def _is_meant(spec: ListSpec) -> bool:
    """Return whether the flags name shards. Only a lone tar's members can tell that for it."""
    first = spec.lists[0]
    if any(map(is_pattern, spec.lists)) or format_of(first) == "parquet":
        return True
    if spec.format == "parquet" and tree.is_folder(first):
        return not all(path.endswith("/metadata.parquet") for path in _look(first)[0])
    if spec.format or not format_of(first):
        return spec.format in SHARD_FORMATS
    if (seen := objects.look(first)) is None or seen.is_folder:
        return False
    from loader_server.sources.reading.webdataset import is_shard

    with objects.Blocks(first, seen) as blocks:
        return "webdataset" in map(format_of, spec.lists[1:]) or is_shard(blocks)


def _is_joined(word: str, format_name: str) -> bool:
    is_shard = not format_name or format_of(word) in (format_name, "webdataset")
    return not (is_shard or is_pattern(word) or tree.is_folder(word))


def _look(word: str) -> tuple[dict[str, Look], list[str]]:
    """Return the shards of a `--list`, and the files that stand in for missing ones."""
    if not is_pattern(word) and (format_of(word) or not tree.is_folder(word)):
        return patterns.look_at_all([word]), []
    paths, longer = patterns.expand(word)
    # img2dataset repeats each tar's labels in Parquet.
    twins = {f"{path[:-4]}.parquet" for path in paths if path.endswith(".tar")}
    shards = [path for path in paths if format_of(path) and path not in twins]
    kept = paths if is_pattern(word) and not any(map(format_of, paths)) else shards
    return patterns.look_at_all(kept), names.stand_ins(longer, paths)


def _version(looks: dict[str, Look], stand_ins: list[str]) -> int:
    versions = [(path, seen.version) for path, seen in looks.items()]
    return xxhash.xxh3_64_intdigest(ascii([*versions, *stand_ins]).encode())


def _common_format(paths: list[str], named: str | None) -> str:
    wanted = named or format_of(paths[0])
    for path in paths:
        if wanted not in SHARD_FORMATS or (format_of(path) or named) != wanted:
            raise LoaderError(
                f"{printable(path)} is no shard of the format {wanted or 'webdataset or parquet'}. "
                "Name tars, which may be gzipped, or Parquet files, as in '*.tar', and a list to "
                "join behind them. Pass --format only for shards with other endings."
            )
    return wanted
