"""Refuse another tool's LMDB, whose values only that tool can read."""

import os

from loader_client.protocol.errors import LoaderError, printable
from loader_server.storage import tree

_MAGIC = 0xBEEFC0DE.to_bytes(4, "little")


def foreign_lmdb(path: str) -> LoaderError:
    return LoaderError(
        f"{printable(path)} is a cut copy of a store, or an LMDB that only another tool can read. "
        "It is left as it is. Copy it again, or give that tool's reader to build_store once:"
        "\n  from loader_server import build_store"
        '\n  build_store(YourLmdbDataset(...), "data.store")  # (image, label) pairs or dicts'
        '\n  ZmqDataset("data.store", ...)'
    )


def refuse_lmdb(path: str) -> None:
    """Raise if this file or folder, which was given as a list, is an LMDB."""
    file = path if tree.is_file(path) else f"{path}/data.mdb"
    try:
        if not tree.is_file(file) or tree.read(file, 20)[16:] != _MAGIC:
            return
    except OSError:  # Its reader will say why it cannot be read.
        return
    folder = os.path.dirname(file)
    if tree.exists(f"{folder}/loader-server.store"):
        raise LoaderError(f"{printable(folder)} is a store. Give it as --store, not as --list.")
    raise foreign_lmdb(path)
