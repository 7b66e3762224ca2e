"""The table of shard readers, and a shard's samples in batches that take little memory."""

from collections.abc import Generator

from loader_client.protocol.urls import DATASET
from loader_server.sources.shards import arrow, datasets, webdataset
from loader_server.sources.shards.samples import Header, Sample, ShardReader
from loader_server.sources.storage import objects, tars
from loader_server.sources.storage.objects import Blocks

READERS: dict[str, ShardReader] = {
    "webdataset": webdataset.read,
    "parquet": arrow.read_parquet,
    DATASET: datasets.read,
}
_MOST_SAMPLES, _MOST_BYTES = 1024, 32 << 20


def batches(
    name: str, blocks: Blocks, header: Header, root: str | None
) -> Generator[list[Sample], None, None]:
    """`name` is the format's. A shard that has changed by the end is an error."""
    batch: list[Sample] = []
    size = 0
    try:
        with tars.naming_damage(blocks.path):
            for sample in READERS[name](blocks, header, root):
                batch.append(sample)
                size += sample.size
                if len(batch) == _MOST_SAMPLES or size >= _MOST_BYTES:
                    yield batch
                    batch, size = [], 0
    except tars.Damaged:
        _check_unchanged(name, blocks)
        raise
    _check_unchanged(name, blocks)
    if batch:
        yield batch


def _check_unchanged(name: str, blocks: Blocks) -> None:
    if name != DATASET and not blocks.is_carried:
        objects.check_unchanged(blocks.path, blocks.seen)
