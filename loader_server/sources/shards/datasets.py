"""A Hugging Face `Dataset`, whose rows its own process hands out as Arrow on a private socket.

Its URL is `dataset://VERSION?socket=PATH`. As a query, the socket is no part of the recipe.
"""

import contextlib
import io
import json
import os
import socket
import urllib.parse
from collections.abc import Iterator

import xxhash

from loader_server.messages import Failure
from loader_server.sources.shards import arrow
from loader_server.sources.shards.samples import Header, Sample, SourceShard
from loader_server.sources.splits import split_of
from loader_server.storage import secrets, tars
from loader_server.storage.objects import Blocks
from loader_server.storage.remote import Look

_LEAST_ROWS, _MOST_ROWS, _SHARDS = 256, 1 << 14, 64
_CURE = "Drop its longest columns, or repeat its rows with a sampler in place of `select`."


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


def shards_of(url: str) -> list[SourceShard]:
    with _asking(url, "") as reply:
        told = json.load(reply)
    count, split = told["rows"], split_of(told["split"])
    tars.check_expansion("The Dataset", told["stored"], told["expanded"], cure=_CURE)
    row_bytes = told["expanded"] // max(count, 1)
    step = min(max(count // _SHARDS, _LEAST_ROWS), _MOST_ROWS)
    version = xxhash.xxh3_64_intdigest(url.encode())
    return [
        SourceShard(
            f"{url}/{start}-{(stop := min(start + step, count))}",
            Look(False, max(row_bytes, 1) * (stop - start), version),
            -1 if split is None else split,
        )
        for start in range(0, count, step)
    ]


def read(blocks: Blocks, header: Header, root: str | None) -> Iterator[Sample]:
    start, stop = map(int, blocks.path.rpartition("/")[2].split("-"))
    with _asking(blocks.path, f"{start} {stop}") as reply:
        batches = arrow.load_arrow().ipc.open_stream(reply)
        rows, folder = range(start, stop), root or os.getcwd()
        yield from arrow.samples_of(batches.schema, batches, rows, header, "row", folder)
