"""Read a Hugging Face `Dataset`, whose process hands out its rows as Arrow on a private socket.

Its URL is `dataset://VERSION?socket=PATH`. As a query, the socket is no part of the recipe.
"""

import contextlib
import io
import json
import socket
import urllib.parse
from collections.abc import Iterator

import pyarrow as pa
import xxhash

from loader_client.protocol.urls import DATASET
from loader_server.messages import Failure
from loader_server.sources.reading import arrow
from loader_server.sources.reading.rows import Rows
from loader_server.sources.splits import split_of
from loader_server.storage import secrets, tars
from loader_server.storage.objects import Blocks
from loader_server.storage.remote import Look

_LEAST_ROWS, _MOST_ROWS, _PARTS = 256, 1 << 14, 64
_CURE = "Drop its longest columns, or repeat its rows with a sampler in place of `select`."


def parts_of(url: str) -> Iterator[tuple[str, Look, int]]:
    """Cut the rows into ranges, and yield the path, the look and the split of each."""
    with _asking(url, "") as reply:
        summary = json.load(reply)
    count, split = summary["rows"], split_of(summary["split"])
    tars.check_expansion("The Dataset", summary["stored"], summary["expanded"], cure=_CURE)
    row_bytes = max(summary["expanded"] // max(count, 1), 1)
    step = min(max(count // _PARTS, _LEAST_ROWS), _MOST_ROWS)
    for start in range(0, count, step):
        stop = min(start + step, count)
        seen = Look(False, row_bytes * (stop - start), xxhash.xxh3_64_intdigest(url.encode()))
        yield f"{url}/{start}-{stop}", seen, -1 if split is None else split


def read(blocks: Blocks, most_rows: int, most_bytes: int) -> Iterator[tuple[Rows, float]]:
    start, stop = map(int, blocks.path.rpartition("/")[2].split("-"))
    with _asking(blocks.path, f"{start} {stop}") as reply:
        tables = arrow.batches_of(pa.ipc.open_stream(reply), most_rows, most_bytes)
        yield from arrow.rows_in(tables, blocks.path, DATASET, range(start, stop), "row")


@contextlib.contextmanager
def _asking(url: str, request: str) -> Iterator[io.BufferedReader]:
    (address,) = urllib.parse.parse_qs(secrets.whole(url).query).get("socket", [""])
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            connection.sendall(f"{request}\n".encode())
            with connection.makefile("rb") as reply:
                yield reply
    except (OSError, EOFError, ValueError):
        raise Failure(
            "The Dataset stopped giving its rows. Its error is above, if it had one. Pass the "
            "Dataset itself to ZmqDataset."
        ) from None
