"""Find the shards that a `--list` names: a file, a folder, a glob, a range, or a `Dataset`.

Each opening of a finished store calls `version_of`, so only `find` may load a reader.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server.sources.notation import split_in, split_of
from loader_server.sources.reading.table import SHARD_FORMATS
from loader_server.sources.spec import ListSpec
from loader_server.storage import archives, objects, tree, walk
from loader_server.storage.remote import Look
from loader_server.storage.walk import is_pattern

# This stands before a `--list` in a store's record of its sources.
WATCHED = b"shards "
_FORMATS = dict.fromkeys(archives.TAR_ENDINGS, "webdataset")
_FORMATS |= {".parquet": "parquet", ".pq": "parquet"}
# Such a file, as `7.tar.part` or `.7.tar.Xy12`, stands in the place of a shard.
_STAND_IN = re.compile(rf"(.*/)(?!\._)\.?([^/]+(?:{'|'.join(map(re.escape, _FORMATS))}))[._][^/]+")
# This leaves out `dev`, a usual name of working folders.
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?![a-z])")
# Hugging Face names its shards as in train-00003-of-00128.parquet.
_SERIES = re.compile(r"(.*)-\d+-of-(\d+)[^/]*")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})((?:\.[A-Za-z]+)+)")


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
    members: list[SourceShard]
    watched: dict[bytes, int]
    joined: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(shard.seen.size for shard in self.members)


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
    holds_shards = in_folders and not tree.container_of(first) and any(_look(first))
    if not (holds_shards if in_folders else _is_meant(spec)):
        return None
    seen, watched, joined, doubts = dict[str, Look](), {}, [], list[str]()
    for word in spec.lists:
        format_name = _format_of(next(iter(seen), ""))
        is_list = format_name and _format_of(word) not in (format_name, "webdataset")
        if is_list and not (is_pattern(word) or tree.is_folder(word)):
            joined.append(word)
            continue
        looks, stand_ins = _look(word)
        seen |= looks
        watched[WATCHED + os.fsencode(word)] = _version(looks, stand_ins)
        cure = "Finish its download, or unpack it"
        doubts += [f"{printable(file)} stands in a shard's place. {cure}." for file in stand_ins]
        # A range means just what it names.
        doubts += () if walk.RANGE.search(word) else _doubts_of(word, list(looks))
    if not seen:
        raise LoaderError(f"{printable(first)} holds no shards. {''.join(doubts[:1])}".strip())
    wanted, splits = spec.format or _format_of(next(iter(seen))), _splits_of(list(seen))
    for path in seen:
        if wanted not in SHARD_FORMATS or (_format_of(path) or spec.format) != wanted:
            raise LoaderError(
                f"{printable(path)} is no shard of the format {wanted or 'webdataset or parquet'}. "
                "Name tars, which may be gzipped, or Parquet files, as in '*.tar', and a list to "
                "join behind them. Pass --format only for shards with other endings."
            )
    if len(examples := {split is None: printable(path) for path, split in splits.items()}) > 1:
        cure = "Put each split's shards into a folder called train, val or test"
        doubts.append(f"{examples[False]} tells a split, but {examples[True]} tells none. {cure}.")
    if doubts and not spec.format:
        raise LoaderError(f"{doubts[0]} To read them as they are, pass --format {wanted}.")
    shards = [SourceShard(path, seen[path], splits[path]) for path in seen]
    return Shards(wanted, shards, watched, tuple(joined))


def _format_of(path: str) -> str:
    return next((name for ending, name in _FORMATS.items() if path.lower().endswith(ending)), "")


def _is_meant(spec: ListSpec) -> bool:
    """Return whether the flags name shards. A lone tar is one if its members look so."""
    first = spec.lists[0]
    if any(map(is_pattern, spec.lists)) or _format_of(first) == "parquet":
        return True
    if spec.format == "parquet" and tree.is_folder(first):
        return not all(path.endswith("/metadata.parquet") for path in _look(first)[0])
    if spec.format or not _format_of(first):
        return spec.format in SHARD_FORMATS
    if (seen := objects.look(first)) is None or seen.is_folder:
        return False
    from loader_server.sources.reading.webdataset import is_shard

    with objects.Blocks(first, seen) as blocks:
        return "webdataset" in map(_format_of, spec.lists[1:]) or is_shard(blocks)


def _look(word: str) -> tuple[dict[str, Look], list[str]]:
    """Return the shards of a `--list`, and the files that stand in for missing ones."""
    if not is_pattern(word) and (_format_of(word) or not tree.is_folder(word)):
        return walk.look_at_all([word]), []
    paths, longer = walk.expand(word)
    # img2dataset repeats each tar's labels in Parquet.
    twins = {f"{path[:-4]}.parquet" for path in paths if path.endswith(".tar")}
    shards = [path for path in paths if _format_of(path) and path not in twins]
    kept = paths if is_pattern(word) and not any(map(_format_of, paths)) else shards
    # aria2 gives a file its full size at once, and keeps this one beside it until it is whole.
    present = {*longer, *paths} - {x.removesuffix(".aria2") for x in longer if x.endswith(".aria2")}
    matches = (_STAND_IN.fullmatch(file) for file in longer if not _format_of(file))
    return walk.look_at_all(kept), [x[0] for x in matches if x and x[1] + x[2] not in present]


def _version(looks: dict[str, Look], stand_ins: list[str]) -> int:
    versions = [(path, seen.version) for path, seen in looks.items()]
    return xxhash.xxh3_64_intdigest(ascii([*versions, *stand_ins]).encode())


def _doubts_of(word: str, paths: Sequence[str]) -> Iterator[str]:
    """Yield each sign that the shards of a `--list` are incomplete or doubled, with its cure."""
    series = Counter((x[1], int(x[2])) for x in map(_SERIES.fullmatch, paths) if x)
    for (start, whole), count in series.items():
        if count < whole:
            yield f"Only {count} of the {whole} shards {printable(start)}-* exist. Fetch the rest."
    folders: dict[int | None, str] = {}
    for start, split in _splits_of([start for start, _ in series]).items():
        folder = printable(os.path.dirname(start))
        if folders.setdefault(split, folder) != folder and not is_pattern(word):
            yield f"{folders[split]} and {folder} may be versions of one set. Give one of them."
    runs: dict[tuple[str, str], dict[int, str]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, () if series else paths)):
        runs.setdefault((match[1], match[3]), {})[int(match[2])] = match[2]
    for (start, ending), numbers in runs.items():
        # Numbers that skip more than they name, as ImageNet's synsets do, are no series.
        if len(numbers) <= max(numbers) - min(numbers) < 2 * len(numbers) - 1:
            last = min(number for number in numbers if number + 1 not in numbers)
            missing = printable(f"{start}{last + 1:0{len(numbers[last])}}{ending}")
            yield f"The numbers of the shards skip {missing}. Fetch it."
    for path in sorted({f"{path}.gz" for path in paths}.intersection(paths)):
        yield f"{printable(path)} may repeat the tar beside it. Name one kind, as in '*.tar'."


def _splits_of(paths: Sequence[str]) -> dict[str, int | None]:
    """Return each shard's split, by its name or by its folder.

    The shards' names win only if every name in their folder has a split, since `test_tube.tar` may
    be a class. For folders, the first level at which they differ counts if it has only splits, as
    in `train/a` and `val/a`. Otherwise each folder's own name does.
    """
    parts = {folder: folder.split("/") for folder in map(os.path.dirname, paths)}
    depth = len(os.path.commonprefix(list(parts.values())))
    folders = {folder: split_in("".join(x[depth : depth + 1])) for folder, x in parts.items()}
    if None in folders.values():
        folders = {x: split_of(y[-1]) for x, y in parts.items() if _SPLIT.fullmatch(y[-1].lower())}
    named = {path: _SPLIT.findall(os.path.basename(path).lower()) or [""] for path in paths}
    overruled = {os.path.dirname(path) for path in paths if not named[path][-1]} & folders.keys()
    by_folder = {x: folders[os.path.dirname(x)] for x in paths if os.path.dirname(x) in overruled}
    return {path: split_of(words[-1]) for path, words in named.items()} | by_folder
