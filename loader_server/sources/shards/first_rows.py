"""Read a source in shards: its first rows for the `ColumnMap`, and then each shard's samples."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, SPLITS
from loader_client.protocol.urls import DATASET
from loader_server import plain_json
from loader_server.sources import finding
from loader_server.sources.files import Files
from loader_server.sources.mapping.applying import Mapper
from loader_server.sources.mapping.column_map import ColumnMap
from loader_server.sources.mapping.columns import columns_of, flags_for
from loader_server.sources.reading import source
from loader_server.sources.reading.rows import Hint, Request, Rows, concatenate
from loader_server.sources.reading.webdataset import FOLDER
from loader_server.sources.samples import Samples
from loader_server.sources.shards import stream
from loader_server.sources.shards.locate import Shards, SourceShard
from loader_server.sources.splits import split_in
from loader_server.storage.objects import Block, Blocks
from loader_server.storage.watch import Watch

# ImageNet has a tar for each class. Other shards' names say nothing of their samples.
_SYNSET = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class Start:
    """The first samples are this `share` of the first shard, and `fetched` was read for them."""

    shards: Shards
    root: str | None
    share: float
    fetched: list[Block]

    @property
    def first(self) -> SourceShard:
        return self.shards.each[0]

    def folder_of(self, shard: SourceShard) -> str:
        """Return the folder where the paths in a shard's cells start."""
        is_file = self.shards.format != DATASET
        return self.root or (os.path.dirname(shard.path) if is_file else os.getcwd())


def read(shards: Shards, root: str | None, watch: Watch) -> tuple[Rows, Start | None]:
    """Return the first rows. Shards that hold no files are a list, so those give all their rows."""
    watch.stamps |= {os.fsdecode(word): version for word, version in shards.watched.items()}
    with Blocks(shards.each[0].path, shards.each[0].seen) as blocks:
        blocks.fetched = fetched = list[Block]()
        with contextlib.closing(stream.batches(shards.format, blocks)) as batches:
            rows, share = next(batches, (None, 0.0))
    if rows is None:
        raise LoaderError(f"{printable(shards.each[0].path)} holds no samples. Leave it out.")
    start = Start(shards, root, share, fetched)
    if shards.format == "webdataset" or any(x.kind == "file" for x in columns_of(rows, {})):
        return rows, start
    parts = []
    for shard in shards.each:
        with Blocks(shard.path, shard.seen, fetched if shard is start.first else ()) as blocks:
            parts += [_with_split(x, shard) for x, _ in stream.batches(shards.format, blocks)]
    return dataclasses.replace(concatenate(parts), roots=[start.folder_of(start.first)]), None


def _with_split(rows: Rows, shard: SourceShard) -> Rows:
    if shard.split < 0 or "split" in rows.table.column_names:
        return rows
    return rows.with_column("split", pa.repeat(SPLITS[shard.split], len(rows)), Hint(role="split"))


def check_folders(rows: Rows, column_map: ColumnMap) -> None:
    """Refuse samples without labels whose folders, or whose shard's name, may be their classes."""
    roles = set(column_map.roles.values())
    if column_map.flags.format or not roles.isdisjoint(("label", "text", BOXES)):
        return
    (column,) = (column for column in columns_of(rows, {}) if column.name == FOLDER)
    names = [name for name in column.distinct if split_in(name) is None]
    if rows.format == "webdataset" and (names[1:] or any(map(_SYNSET.fullmatch, names))):
        raise LoaderError(
            f"{rows.where()} has no classes, but its samples come from {printable(names[0])}. Pass "
            f"{flags_for([column], 'label')} if such names are the classes, or else --format "
            "webdataset."
        )


@functools.lru_cache(1)
def _mapper(column_map_json: str, joined: tuple[str, ...]) -> Mapper:
    """A worker reads the joined lists once for all of its shards."""
    column_map = plain_json.loads(column_map_json, ColumnMap)
    assumed = column_map.flags.assumed
    lists = [source.read(Request(path, os.path.dirname(path), None, assumed)) for path in joined]
    return Mapper(column_map, [columns_of(rows, assumed) for rows in lists])


def samples_in(
    blocks: Blocks,
    shard: SourceShard,
    column_map_json: str,
    joined: tuple[str, ...],
    folder: str,
    watch: Watch,
) -> Iterator[tuple[Samples, Files, float]]:
    """Yield a shard's samples in batches, each with its files and the share that has been read."""
    mapper = _mapper(column_map_json, joined)
    column_map = mapper.column_map
    with contextlib.closing(stream.batches(column_map.format, blocks)) as batches:
        for rows, share in batches:
            columns = columns_of(rows, column_map.flags.assumed)
            samples = mapper.samples_of(mapper.bind(columns, must_have_all=rows.lines[0] == 1))
            if samples.splits is None and shard.split >= 0:
                samples = dataclasses.replace(samples, splits=np.full(len(samples), shard.split))
            yield samples, finding.find_held(samples, folder, watch), share
