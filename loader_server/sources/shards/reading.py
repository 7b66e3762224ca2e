"""The table of shard readers, and a shard's samples in batches that take little memory."""

import re
from collections.abc import Generator, Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET
from loader_server.messages import Failure
from loader_server.sources.shards import datasets, parquet, webdataset
from loader_server.sources.shards.samples import FOLDER, Header, Holds, Sample, ShardReader
from loader_server.sources.shards.tables import Asked
from loader_server.sources.splits import split_in
from loader_server.sources.table import as_utf8
from loader_server.storage import objects, tars
from loader_server.storage.objects import Blocks

READERS: dict[str, ShardReader] = {
    "webdataset": webdataset.read,
    "parquet": parquet.read,
    DATASET: datasets.read,
}
_MOST_SAMPLES, _MOST_BYTES = 1024, 32 << 20
_LONGEST_POINTER = 1024
_SYNSET = re.compile(r"n\d{8}")


def _samples(asked: Asked, blocks: Blocks, header: Header) -> Iterator[Sample]:
    named = [flag.name for flag in asked.spec.overrides(None).columns]
    is_wanted = FOLDER in named or bool(asked.like and FOLDER in asked.like.roles)
    stem = as_utf8(blocks.path.rpartition("/")[2].partition(".")[0])
    # ImageNet has a tar for each class. Other shards' names say nothing of their samples.
    judged = set() if _SYNSET.fullmatch(stem) else {stem}
    for sample in READERS[asked.format](blocks, header, asked.spec.root):
        folder = sample.folder or stem
        if len(header.folders) < 2 and folder not in judged:
            judged.add(folder)
            if split_in(folder) is None:
                header.folders.add(folder)
        if is_wanted:
            header.columns[FOLDER], sample.cells[FOLDER] = Holds.TEXT, folder
        yield sample


def batches(asked: Asked, blocks: Blocks, header: Header) -> Generator[list[Sample], None, None]:
    """A shard that has changed by the end is an error."""
    batch: list[Sample] = []
    name, size = asked.format, 0
    try:
        with tars.naming_damage(blocks.path):
            for sample in _samples(asked, blocks, header):
                batch.append(sample)
                size += sample.size
                if len(batch) == _MOST_SAMPLES or size >= _MOST_BYTES:
                    yield batch
                    batch, size = [], 0
    except Failure:
        raise
    except LoaderError:
        _check_unchanged(name, blocks)
        if name != DATASET:
            _check_fetched(blocks)
        raise
    _check_unchanged(name, blocks)
    if batch:
        yield batch


def _check_fetched(blocks: Blocks) -> None:
    if blocks.seen.size < _LONGEST_POINTER:
        blocks.seek(0)
        if blocks.read(_LONGEST_POINTER).startswith(b"version https://git-lfs"):
            where = printable(blocks.path)
            raise LoaderError(f"{where} is only Git LFS's pointer to it. Run `git lfs pull`.")


def _check_unchanged(name: str, blocks: Blocks) -> None:
    if name != DATASET and not blocks.is_carried:
        objects.check_unchanged(blocks.path, blocks.seen)
