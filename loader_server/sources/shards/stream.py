"""Give a list or a shard to the reader of its format, and map a shard's samples in batches."""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET
from loader_server import plain_json
from loader_server.sources.files import Files, find_held
from loader_server.sources.mapping.applying import Mapper
from loader_server.sources.mapping.column_map import ColumnMap
from loader_server.sources.mapping.columns import columns_of, unclear
from loader_server.sources.reading import arrow, table, webdataset
from loader_server.sources.reading.rows import Request, Rows, concatenate
from loader_server.sources.samples import Samples
from loader_server.sources.shards.locate import Shards, SourceShard
from loader_server.storage import archives, tree
from loader_server.storage.objects import Block, Blocks
from loader_server.storage.walk import refuse_lmdb
from loader_server.storage.watch import Watch

# A new format of shards is a module in `reading` and a line here.
_READERS = {"webdataset": webdataset.read, "parquet": arrow.read, DATASET: arrow.read}
# The first batch sets the fields. Later ones are smaller, as several copies of each are held.
_MOST_ROWS, _FIRST_BYTES, _LATER_BYTES = 1024, 32 << 20, 4 << 20


@dataclass(frozen=True)
class Start:
    """The first samples take `size` bytes of the shard `first`, of which `fetched` was read."""

    shards: Shards
    first: SourceShard
    root: str | None
    size: float
    fetched: list[Block]

    def folder_of(self, shard: SourceShard) -> str:
        """Return the folder where the paths in a shard's cells start."""
        is_file = self.shards.format != DATASET
        return self.root or (os.path.dirname(shard.path) if is_file else os.getcwd())


def read_list(request: Request) -> Rows:
    """Return all the rows of a label file or a folder."""
    refuse_lmdb(request.path)
    if request.path.endswith(".parquet") and not tree.is_folder(request.path):
        return arrow.read_list(request)
    for syntax, reader, formats in table.READERS:
        if syntax == request.syntax and request.format in (None, *formats):
            rows: Rows | None = pkgutil.resolve_name(f"{table.__package__}.{reader}")(request)
            if rows is not None and not len(rows):
                raise LoaderError(f"{printable(request.path)} lists no samples. Check --format.")
            if rows:
                return rows
    path = printable(request.path)
    raise LoaderError(f"{path} cannot be read as --format {request.format}. Leave it out.")


def batches(format_name: str, blocks: Blocks, most_bytes: int) -> Iterator[tuple[Rows, float]]:
    """Yield each batch with the share of the shard that has been read. A changed shard raises."""
    with contextlib.nullcontext() if format_name == DATASET else archives.checking(blocks):
        yield from _READERS[format_name](blocks, _MOST_ROWS, most_bytes)


def first_rows(shards: Shards, root: str | None, watch: Watch) -> tuple[Rows, Start | None]:
    """Return the rows that set the fields. Shards without files are a list, and give all rows.

    They are the first of the train split, as test shards often have no labels.
    """
    watch.stamps |= {os.fsdecode(word): version for word, version in shards.watched.items()}
    first = next((shard for shard in shards.members if shard.split == 0), shards.members[0])
    with Blocks(first.path, first.seen) as blocks:
        blocks.fetched = fetched = list[Block]()
        rows, share = next(batches(shards.format, blocks, _FIRST_BYTES), (None, 0.0))
    if rows is None:
        raise LoaderError(f"{printable(first.path)} holds no samples. Leave it out.")
    start = Start(shards, first, root, share * first.seen.size, fetched)
    named = {shard.path: shard.split for shard in shards.members if shard.split is not None}
    if shards.format == "webdataset" or columns_of(rows).free("file"):
        rows.named_splits = named
        return rows, start
    parts = []
    for shard in shards.members:
        with Blocks(shard.path, shard.seen, fetched if shard is first else ()) as blocks:
            parts += [rows for rows, _ in batches(shards.format, blocks, _LATER_BYTES)]
    rows = concatenate(parts)
    rows.roots, rows.named_splits = [start.folder_of(first)], named
    return rows, None


@functools.lru_cache(1)
def mapper_of(column_map_json: str, joined: tuple[str, ...], _version: str) -> Mapper:
    """Return the mapper, for which a worker reads each version of the joined lists once."""
    column_map, lists = plain_json.loads(column_map_json, ColumnMap), []
    for path, uses in zip(joined, column_map.lists[1:], strict=True):
        rows = read_list(Request(path, os.path.dirname(path), None, column_map.flags.assumed))
        lists.append(columns_of(rows, column_map.flags))
        for column, use in zip(lists[-1], uses, strict=False):
            column.use = use
    return Mapper(column_map, lists)


def samples_in(
    blocks: Blocks, shard: SourceShard, mapper: Mapper, folder: str, watch: Watch
) -> Iterator[tuple[Samples, Files, float]]:
    """Yield a shard's samples in batches, each with its files and the share that has been read."""
    for rows, share in batches(mapper.column_map.format, blocks, _LATER_BYTES):
        rows.named_splits = {} if shard.split is None else {shard.path: shard.split}
        is_first = rows.lines[0] == 1 and len(rows.faults) < len(rows)
        columns = mapper.bind(columns_of(rows, mapper.column_map.flags), starts_shard=is_first)
        if columns.flags.groups_boxes and (box := columns.having("box")):
            # The rows of one image cannot be gathered, as they could lie in several batches.
            cause = "hold one box a row, and shards need a list of each image's boxes for that"
            raise unclear(box, cause, "--list without --per-image or --like")
        samples = mapper.samples_of(columns)
        causes = [cause for cause, _ in samples.faults.values()]
        if is_first and causes.count("unknown class") == len(samples) > 1:
            raise LoaderError(
                f"{samples.skipped()[0]} So it is with all of its first samples. Name only "
                "the other shards, as in 'train-*', or pass --classes with a file of all names."
            )
        yield samples, find_held(samples, folder, watch), share
