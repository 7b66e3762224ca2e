"""Know another tool's LMDB for what it is. Its values are that tool's, often pickles."""

import os

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.rows.text import read_bytes
from loader_server.sources.storage import tree

_MAGIC = 0xBEEFC0DE.to_bytes(4, "little")


def is_lmdb(file: str) -> bool:
    return tree.is_file(file) and read_bytes(file, 20)[16:] == _MAGIC


def not_ours(path: str) -> LoaderError:
    return LoaderError(
        f"{printable(path)} is an LMDB that another tool wrote, and only that tool knows its keys "
        "and values. It is left as it is. Give its reader to build_store once, and use that store:"
        "\n  from loader_server import build_store"
        '\n  build_store(YourLmdbDataset(...), "data.store")  # (image, label) pairs or dicts'
        '\n  ZmqDataset("data.store", ...)'
    )


def refuse_lmdb(path: str) -> None:
    """For what is given as a list. A store of ours there is told its flag."""
    if is_lmdb(path) or is_lmdb(f"{path}/data.mdb"):
        folder = path if tree.is_folder(path) else os.path.dirname(path)
        if tree.exists(f"{folder}/loader-server.store"):
            raise LoaderError(f"{printable(folder)} is a store. Give it as --store, not as --list.")
        raise not_ours(path)
