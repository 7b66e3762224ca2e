"""The stores of released formats, which never change."""

import gzip
import shutil
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "released"
FORMAT_1 = sorted(FOLDER.glob("format1-*.mdb.gz"))
FORMAT_2 = sorted(FOLDER.glob("format2-*.zip"))
FORMAT_3 = sorted(FOLDER.glob("format3-*.zip"))


def unpack(file, folder):
    folder.mkdir(exist_ok=True)
    if file.suffix == ".zip":
        shutil.unpack_archive(file, folder)
    else:
        (folder / "data.mdb").write_bytes(gzip.decompress(file.read_bytes()))
    return folder
