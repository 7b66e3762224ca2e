"""Know other tools' files for what they are. An LMDB's values are that tool's, often pickles."""

import os

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.rows.text import read_bytes
from loader_server.storage import archives, tree

_MAGIC = 0xBEEFC0DE.to_bytes(4, "little")
_OTHER_ARCHIVES = (".tar.xz", ".tar.bz2", ".tar.zst", ".txz", ".tbz2", ".7z", ".rar")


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


def refuse_archive(path: str) -> None:
    if path.lower().endswith(_OTHER_ARCHIVES) and not tree.is_folder(path):
        raise LoaderError(
            f"{printable(path)} is packed in a way that we don't read. Unpack it, or pack it again "
            "as .zip, .tar or .tar.gz."
        )


def advice_on(folder: str) -> str:
    """For a folder without images, if its files tell what it is."""
    names = [name.lower() for name in tree.entries(folder)]
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names):
        return "Open it with datasets.load_from_disk, and give that Dataset as the source."
    if any(name.endswith(".zip") for name in names):
        return "Give the zip itself. One that lies in another archive must be unpacked from it."
    if tree.container_of(folder) and any(name.endswith(archives.ENDINGS) for name in names):
        return "The tars in it are not read from there. Unpack it, and give their folder."
    return ""


def refuse_lmdb(path: str) -> None:
    """For what is given as a list. A store of ours there is told its flag."""
    if is_lmdb(path if tree.is_file(path) else f"{path}/data.mdb"):
        folder = path if tree.is_folder(path) else os.path.dirname(path)
        if tree.exists(f"{folder}/loader-server.store"):
            raise LoaderError(f"{printable(folder)} is a store. Give it as --store, not as --list.")
        raise not_ours(path)
