"""A Hugging Face `Dataset` as a source. A build takes its rows from this process, as Arrow."""

import contextlib
import json
import os
import re
import secrets
import socketserver
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any

from loader_client.protocol import paths, urls
from loader_client.protocol.errors import LoaderError, printable

_ROWS_AT_ONCE = 64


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
    """A request is a line: empty for a summary, or else the first row and the one past the last."""

    server: "_Rows"

    def handle(self) -> None:
        import pyarrow

        rows, words = self.server.rows, self.rfile.readline(100).split()
        with contextlib.suppress(ConnectionError):
            if not words:
                row_bytes = rows.data.nbytes // max(rows.data.num_rows, 1)
                told = {"rows": len(rows), "row_bytes": row_bytes, "split": str(rows.split)}
                self.wfile.write(json.dumps(told).encode())
                return
            start, stop = map(int, words)
            schema = rows[:0].schema.with_metadata(rows.features.arrow_schema.metadata)
            with pyarrow.ipc.new_stream(self.wfile, schema) as stream:
                for at in range(start, stop, _ROWS_AT_ONCE):
                    stream.write_table(rows[at : min(at + _ROWS_AT_ONCE, stop)].combine_chunks())


class _Rows(socketserver.ThreadingUnixStreamServer):
    daemon_threads, request_queue_size = True, 1024
    rows: Any


@contextlib.contextmanager
def offered(dataset: Any) -> Iterator[str]:
    """The URL under which a server on this machine finds it meanwhile."""
    _check(dataset)
    address = paths.runtime_folder() / f"rows-{secrets.token_hex(8)}"
    name = re.sub(r"\W", "-", str(dataset._fingerprint))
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
    return None if dataset.format["output_all_columns"] else dataset.format["columns"]
