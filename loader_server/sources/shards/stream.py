"""Read shards in batches: the first rows for the `ColumnMap`, and then each shard's samples."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_client.protocol.urls import DATASET
from loader_server import plain_json
from loader_server.sources import finding
from loader_server.sources.assumptions import PLACE
from loader_server.sources.files import Files
from loader_server.sources.mapping.applying import Mapper
from loader_server.sources.mapping.column_map import ColumnMap
from loader_server.sources.mapping.columns import Column, columns_of, having
from loader_server.sources.reading import arrow, source, webdataset
from loader_server.sources.reading.rows import Request, Rows, concatenate
from loader_server.sources.samples import Samples
from loader_server.sources.shards.locate import Shards, SourceShard
from loader_server.storage import tars
from loader_server.storage.objects import Block, Blocks
from loader_server.storage.watch import Watch

# A new format of shards is a module in `reading` and a line here.
_READERS = {"webdataset": webdataset.read, "parquet": arrow.read, DATASET: arrow.read}
# The first batch sets the fields. Later ones are smaller, as several copies of each are held.
_MOST_ROWS, _FIRST_BYTES, _LATER_BYTES = 1024, 32 << 20, 4 << 20


@dataclass(frozen=True)
class Start:
    """The first samples take `size` bytes of their shards, and `fetched` was read of `first`."""

    shards: Shards
    first: SourceShard
    root: str | None
    size: float
    fetched: list[Block]

    def folder_of(self, shard: SourceShard) -> str:
        """Return the folder where the paths in a shard's cells start."""
        is_file = self.shards.format != DATASET
        return self.root or (os.path.dirname(shard.path) if is_file else os.getcwd())


def batches(format_name: str, blocks: Blocks, most_bytes: int) -> Iterator[tuple[Rows, float]]:
    """Yield each batch with the share of the shard that has been read. A changed shard raises."""
    with contextlib.nullcontext() if format_name == DATASET else tars.checking(blocks):
        yield from _READERS[format_name](blocks, _MOST_ROWS, most_bytes)


def _batch_at(
    format_name: str, shard: SourceShard, row: int, fetched: list[Block] | None
) -> tuple[Rows, float]:
    """Return the batch that has this row, or else the last, and its bytes in the shard."""
    rows, before, share = None, 0.0, 0.0
    with Blocks(shard.path, shard.seen) as blocks:
        blocks.fetched = fetched
        for rows, done in batches(format_name, blocks, _FIRST_BYTES):
            before, share = done, done - before or share
            if rows.lines[-1] >= row:
                break
    if rows is None:
        raise LoaderError(f"{printable(shard.path)} holds no samples. Leave it out.")
    return rows, share * shard.seen.size


def first_rows(
    shards: Shards, root: str | None, assumed: Mapping[str, str], watch: Watch
) -> tuple[Rows, Start | None]:
    """Return the rows that set the fields. Shards without files are a list, and give all rows.

    They are the first of the train split, as test shards often have no labels, and those around
    each row of `--assume fields`.
    """
    watch.stamps |= {os.fsdecode(word): version for word, version in shards.watched.items()}
    first = next((shard for shard in shards.each if shard.split == 0), shards.each[0])
    found = [_batch_at(shards.format, first, 0, fetched := list[Block]())]
    for name, row in PLACE.findall(assumed.get("fields", "")):
        meant = [shard for shard in shards.each if f"/{shard.path}".endswith(f"/{name}")]
        found += [_batch_at(shards.format, shard, int(row), None) for shard in meant[:1]]
    rows = concatenate([rows for rows, _ in found]) if found[1:] else found[0][0]
    start = Start(shards, first, root, sum(size for _, size in found), fetched)
    named = _named_splits(shards.each)
    if shards.format == "webdataset" or any(x.kind == "file" for x in columns_of(rows, {})):
        return dataclasses.replace(rows, named_splits=named), start
    parts = []
    for shard in shards.each:
        with Blocks(shard.path, shard.seen, fetched if shard is first else ()) as blocks:
            parts += [rows for rows, _ in batches(shards.format, blocks, _LATER_BYTES)]
    whole = concatenate(parts)
    return dataclasses.replace(whole, roots=[start.folder_of(first)], named_splits=named), None


def _named_splits(shards: Iterable[SourceShard]) -> dict[str, int]:
    return {shard.path: shard.split for shard in shards if shard.split is not None}


@functools.lru_cache(1)
def mapper_of(column_map_json: str, joined: tuple[str, ...], _version: str) -> Mapper:
    """Return the mapper, for which a worker reads each version of the joined lists once."""
    column_map = plain_json.loads(column_map_json, ColumnMap)
    assumed = column_map.flags.assumed
    lists = [source.read(Request(path, os.path.dirname(path), None, assumed)) for path in joined]
    return Mapper(column_map, [columns_of(rows, assumed) for rows in lists])


def samples_in(
    blocks: Blocks, shard: SourceShard, mapper: Mapper, folder: str, watch: Watch
) -> Iterator[tuple[Samples, Files, float]]:
    """Yield a shard's samples in batches, each with its files and the share that has been read."""
    column_map, names = mapper.column_map, set[str]()
    for rows, share in batches(column_map.format, blocks, _LATER_BYTES):
        rows = dataclasses.replace(rows, named_splits=_named_splits([shard]))
        is_first = rows.lines[0] == 1 and len(rows.faults) < len(rows)
        bound = mapper.bind(columns_of(rows, column_map.flags.assumed), starts_shard=is_first)
        if column_map.flags.groups_boxes and having(bound, "box"):
            _check_unrepeated(having(bound, IMAGE)[0].column, names)
        samples = mapper.samples_of(bound)
        causes = [cause for cause, _ in samples.faults.values()]
        if is_first and causes.count("unknown class") == len(samples) > 1:
            raise LoaderError(
                f"{samples.skipped()[0]} So it is with all of its first samples. Name only "
                "the other shards, as in 'train-*', or pass --classes with a file of all names."
            )
        yield samples, finding.find_held(samples, folder, watch), share


def _check_unrepeated(images: Column, earlier: set[str]) -> None:
    """The rows of one image cannot be gathered, as they could lie in several batches."""
    for row, name in enumerate(images.paths()):
        if name and name in earlier:
            raise LoaderError(
                f"{images.rows.where(row)}: {printable(name)} has several rows. Write one row for "
                "each image, with a list of its boxes, or leave out --per-image."
            )
        earlier.add(name)
