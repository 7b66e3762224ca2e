"""What the first samples of a source in shards decide for all of it."""

import contextlib
from dataclasses import dataclass

from loader_client.protocol.fields import Schema
from loader_server.codecs.settings import Settings
from loader_server.fields.mirror import Mirror
from loader_server.sources.shards import agreement, reading, tables
from loader_server.sources.shards.samples import Header, SourceShard
from loader_server.sources.shards.tables import Asked, Pattern
from loader_server.sources.source import Source
from loader_server.storage.objects import Block, Blocks
from loader_server.store import index, survey
from loader_server.store.options import Options
from loader_server.store.tasks import Work


@dataclass(frozen=True)
class Opening:
    """`settings` are for a small source. `forecast` is for each byte of a shard.

    `watched` has the versions of the files outside the shard that those samples name.
    """

    pattern: Pattern
    settings: Settings
    forecast: survey.Forecast
    mirror: Mirror
    roles: dict[str, str]
    guessed: dict[str, str]
    warnings: list[str]
    remarks: list[str]
    watched: dict[str, int]


def first_samples(asked: Asked, shard: SourceShard) -> tuple[Pattern, Source, float, list[Block]]:
    """With the share of the shard that they are, and the blocks that were read for them."""
    header = Header()
    fetched: list[Block] = []
    with Blocks(shard.path, shard.seen) as blocks:
        blocks.fetched = fetched
        with contextlib.closing(reading.batches(asked, blocks, header)) as own:
            batch = next(own, None)
    if batch is None:
        raise agreement.no_samples(shard, [])
    return *tables.first(asked, shard, header, batch), header.share, fetched


def open_first(asked: Asked, shard: SourceShard, options: Options) -> tuple[Opening, list[Block]]:
    pattern, source, share, fetched = first_samples(asked, shard)
    table, schema = source.table, Schema(pattern.schema)
    work = Work(table, schema, source.reader)
    settings = survey.while_small(schema, options, table.assumed.decoding)
    forecast = survey.forecast(schema, work, options, settings)
    pairs = options.landmark_scheme or (asked.like.mirror if asked.like else None)
    opening = Opening(
        *(pattern, settings, forecast.times(1 / (share * shard.seen.size))),
        *(index.mirror_of(table, schema, pairs), table.roles, table.assumed.guessed),
        *(table.warnings, table.remarks, source.watch.stamps),
    )
    return opening, fetched
