"""A Hugging Face `Dataset` as a source. A build takes its rows from this process, as Arrow."""

import bisect
import contextlib
import functools
import json
import os
import secrets
import socketserver
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from loader_client.protocol import arrow_sizes, paths, urls
from loader_client.protocol.errors import LoaderError, printable

_ROWS_AT_ONCE, _BYTES_AT_ONCE, _LARGE_BUFFER = 64, 64 << 20, 1 << 16


def is_theirs(source: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "datasets" for kind in type(source).__mro__)


def _check(dataset: Any) -> None:
    if isinstance(dataset, dict):
        split = printable(next(iter(dataset), "train"), 40)
        raise LoaderError(f'source has several splits. Pass one of them, as in source["{split}"].')
    if not hasattr(dataset, "_fingerprint"):
        raise LoaderError(
            f"source is a {type(dataset).__name__}, whose rows have no numbers. Load it without "
            "streaming=True, or give its Parquet files or tars, as a glob or a URL."
        )
    if dataset.format["type"] == "custom":
        raise LoaderError(
            "This Dataset has a set_transform or with_transform, which would not run. Pass "
            "dataset.with_format(None) as the source, and what it does to an image as transform=."
        )


class _Handler(socketserver.StreamRequestHandler):
    """Answers an empty line with a summary, and the line "START STOP" with those rows."""

    server: "_Rows"

    def handle(self) -> None:
        import pyarrow

        rows, words = self.server.rows, self.rfile.readline(100).split()
        with contextlib.suppress(ConnectionError):
            if not words:
                stored, expanded = rows.data.table.get_total_buffer_size(), self.server.sizes.sum()
                summary = {"rows": len(rows), "split": str(rows.split), "stored": stored}
                self.wfile.write(json.dumps(summary | {"expanded": int(expanded)}).encode())
                return
            start, stop = map(int, words)
            schema = rows[:0].schema.with_metadata(rows.features.arrow_schema.metadata)
            longest = int(self.server.sizes[start:stop].max(initial=1))
            step = min(max(_BYTES_AT_ONCE // longest, 1), _ROWS_AT_ONCE)
            with pyarrow.ipc.new_stream(self.wfile, schema) as stream:
                for first in range(start, stop, step):
                    stream.write_table(rows[first : min(first + step, stop)].combine_chunks())


class _Rows(socketserver.ThreadingUnixStreamServer):
    daemon_threads, request_queue_size = True, 1024
    rows: Any

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The bytes of each row. Only a build asks for them."""
        table, indices = self.rows.data.table, self.rows._indices
        batches = table.select(self.rows.format["columns"]).to_batches()
        sizes = np.concatenate([np.zeros(0, np.int64), *map(arrow_sizes.of_rows, batches)])
        return sizes if indices is None else sizes[indices.column(0).to_numpy()]


class _Digest:
    """A file to write Arrow into, which hashes it.

    Arrow hands over its buffers in place. One that lies in a mapped file is not read, as that
    file's size and times stand for it. A file that was replaced after it was mapped has none.
    """

    closed = False

    def __init__(self, files: list[str]) -> None:
        self.hash = xxhash.xxh3_128()
        # Rows may repeat a buffer. It is kept, so that no other one gets its address.
        self._hashed: dict[tuple[int, int], tuple[bytes, object]] = {}
        self._maps: list[tuple[int, int, int, str]] = [(0, 0, 0, "")]
        real = {os.fsencode(os.path.realpath(file)) for file in files}
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, _, offset, _, inode, *path = line.rstrip(b"\n").split(None, 5)
                if real.intersection(path) and (found := os.stat(path[0])).st_ino == int(inode):
                    start, stop = (int(address, 16) for address in span.split(b"-"))
                    stamp = f"{path} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
                    self._maps.append((start, stop, int(offset, 16), stamp))

    def write(self, data: Any) -> None:
        address = getattr(data, "address", 0)
        start, stop, offset, stamp = self._maps[bisect.bisect(self._maps, (address + 1,)) - 1]
        if address < stop:
            data = f"{stamp} {offset + address - start} {len(data)}".encode()
        elif address and len(data) > _LARGE_BUFFER:
            if (key := (address, len(data))) not in self._hashed:
                self._hashed[key] = xxhash.xxh3_128_digest(data), data
            data = self._hashed[key][0]
        self.hash.update(data)


def _version(dataset: Any, has_root: bool) -> str:
    """Return a name that changes with the rows, and with the folder where their paths start.

    A Dataset's own fingerprint will not do: it stays when a generator or a `map` gives other rows.
    """
    import pyarrow

    digest = _Digest([file["filename"] for file in dataset.cache_files])
    for table in (dataset.data, dataset._indices):
        if table is not None:
            with pyarrow.ipc.new_stream(digest, table.schema) as stream:
                stream.write_table(table.table)
    folder = not has_root and _has_relative_paths(dataset.data.table) and os.getcwd()
    described = dataset.features.to_dict(), _shown(dataset), str(dataset.split), folder
    digest.write(ascii(described).encode())
    return digest.hash.hexdigest()


def _has_relative_paths(table: Any) -> bool:
    """Return whether an image without bytes is looked for in the working directory."""
    from pyarrow import compute, types

    while any(map(types.is_struct, table.schema.types)):
        table = table.flatten()
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, names in columns.items():
        contents = columns.get(f"{name[:-4]}bytes") if name.endswith(".path") else None
        if contents is not None and contents.null_count:
            named = names.filter(contents.is_null()).cast("large_string")
            if not compute.all(compute.starts_with(named, "/"), min_count=0).as_py():
                return True
    return False


@contextlib.contextmanager
def offered(dataset: Any, flags: list[str]) -> Iterator[str]:
    """Serve the dataset's rows, and yield their URL for a local server with these flags."""
    _check(dataset)
    address = paths.runtime_folder() / f"rows-{secrets.token_hex(8)}"
    name = _version(dataset, any(flag.partition("=")[0] == "--root" for flag in flags))
    with _Rows(str(address), _Handler) as server:
        server.rows = dataset.with_format("arrow", columns=_shown(dataset))
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield f"{urls.DATASET}://{name}?socket={urllib.parse.quote(os.fsencode(address))}"
        finally:
            server.shutdown()
            thread.join()
            address.unlink()


def _shown(dataset: Any) -> list[str] | None:
    """Return the columns that the dataset's format shows, or None for all."""
    return None if dataset.format["output_all_columns"] else dataset.format["columns"]
