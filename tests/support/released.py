"""The stores of released formats, which never change."""

import gzip
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "released"
STORES = sorted(FOLDER.glob("*.mdb.gz"))


def unpack(file, folder):
    folder.mkdir(exist_ok=True)
    (folder / "data.mdb").write_bytes(gzip.decompress(file.read_bytes()))
    return folder
