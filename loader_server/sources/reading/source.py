"""Give a file or a folder to the reader of its format."""

import importlib

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading import arrow
from loader_server.sources.reading.document import Document
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.rows import Request, Rows
from loader_server.sources.reading.table import READERS
from loader_server.storage import tree
from loader_server.storage.foreign_stores import refuse_lmdb


def read(request: Request) -> Rows:
    refuse_lmdb(request.path)
    if request.path.endswith(".parquet") and not tree.is_folder(request.path):
        return arrow.read_whole(request.path, request.watch)
    source = Folder(request) if tree.is_folder(request.path) else Document(request)
    readers = [
        importlib.import_module(f"{__package__}.{reader.module}")
        for reader in READERS
        if reader.takes == source.syntax and request.format in (None, *reader.formats)
    ]
    if not readers:
        raise LoaderError(
            f"{printable(request.path)} cannot be read as --format {request.format}. Leave it out."
        )
    claiming = (reader for reader in readers[:-1] if reader.claims(request, source))
    rows: Rows = next(claiming, readers[-1]).read(request, source)
    if not len(rows):
        raise LoaderError(
            f"{printable(request.path)} lists no samples. Check the path and --format."
        )
    return rows
