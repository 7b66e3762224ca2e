"""Read a shard's samples in batches that take little memory."""

from collections.abc import Generator

import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET
from loader_server.messages import Failure
from loader_server.sources.reading import arrow, webdataset
from loader_server.sources.reading.rows import Hint, Rows
from loader_server.sources.reading.webdataset import FOLDER, shard_name
from loader_server.storage import objects, tars

# A new format of shards is a module in `reading` and a line here.
_READERS = {"webdataset": webdataset.read, "parquet": arrow.read, DATASET: arrow.read}
_MOST_ROWS, _MOST_BYTES = 1024, 32 << 20
_LFS_POINTER, _LONGEST_POINTER = b"version https://git-lfs", 1024


def batches(format_name: str, blocks: objects.Blocks) -> Generator[tuple[Rows, float], None, None]:
    """Yield each batch with the share of the shard that has been read. A changed shard raises."""
    is_file = format_name != DATASET
    try:
        with tars.naming_damage(blocks.path):
            for rows, share in _READERS[format_name](blocks, _MOST_ROWS, _MOST_BYTES):
                if FOLDER not in rows.table.column_names:
                    folders = pa.repeat(shard_name(blocks.path), len(rows))
                    rows = rows.with_column(FOLDER, folders, Hint(role="skip"))
                yield rows, share
    except LoaderError as error:
        if is_file and not isinstance(error, Failure):
            _check_unchanged(blocks)
            _check_fetched(blocks)
        raise
    if is_file:
        _check_unchanged(blocks)


def _check_unchanged(blocks: objects.Blocks) -> None:
    if not blocks.is_carried:
        objects.check_unchanged(blocks.path, blocks.seen)


def _check_fetched(blocks: objects.Blocks) -> None:
    blocks.seek(0)
    if blocks.seen.size < _LONGEST_POINTER and blocks.read(len(_LFS_POINTER)) == _LFS_POINTER:
        where = printable(blocks.path)
        raise LoaderError(f"{where} is only Git LFS's pointer to it. Run `git lfs pull`.")
