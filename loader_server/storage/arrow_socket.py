"""Fetch the Arrow of a Hugging Face `Dataset`, which its process hands out on a private socket.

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

from loader_client.protocol.errors import LoaderError
from loader_server.messages import Failure
from loader_server.storage import archives, secrets
from loader_server.storage.objects import Blocks
from loader_server.storage.remote import Look

_LEAST_ROWS, _MOST_ROWS, _PARTS = 256, 1 << 14, 64
_CURE = "Drop its longest columns, or repeat its rows with a sampler in place of `select`."


def parts_of(url: str) -> tuple[dict[str, Look], str]:
    """Return a path and a look for each range of its rows, and the name of its split."""
    with _asking(url, "") as reply:
        summary = json.load(reply)
    if not (count := summary["rows"]):
        raise LoaderError("The Dataset holds no samples.")
    archives.check_expansion("The Dataset", summary["stored"], summary["expanded"], cure=_CURE)
    row_bytes = max(summary["expanded"] // count, 1)
    step = min(max(count // _PARTS, _LEAST_ROWS), _MOST_ROWS)
    version, parts = xxhash.xxh3_64_intdigest(url.encode()), {}
    for start in range(0, count, step):
        stop = min(start + step, count)
        parts[f"{url}/{start}-{stop}"] = Look(False, row_bytes * (stop - start), version)
    return parts, summary["split"]


@contextlib.contextmanager
def opened(blocks: Blocks) -> Iterator[tuple[Iterator[pa.RecordBatch], range]]:
    """Yield the batches of one range, and the numbers of its rows."""
    start, stop = map(int, blocks.path.rpartition("/")[2].split("-"))
    with _asking(blocks.path, f"{start} {stop}") as reply:
        yield pa.ipc.open_stream(reply), range(start, stop)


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
