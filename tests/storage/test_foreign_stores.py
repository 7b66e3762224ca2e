"""Another tool's LMDB is refused, and left as it is."""

import lmdb
import pytest

from loader_client import LoaderError, ZmqDataset
from loader_server import build_store
from tests.support import data
from tests.support.servers import call


@pytest.mark.parametrize("flag", ["--list", "--store", "--like", "build into"])
def test_another_tools_lmdb_is_left_alone_and_shown_the_way(tmp_path, flag):
    with (
        lmdb.open(str(folder := tmp_path / "theirs")) as theirs,
        theirs.begin(write=True) as writing,
    ):
        writing.put(b"image-1", b"pixels")
    before, file = {path: path.read_bytes() for path in folder.iterdir()}, data.photos(tmp_path, 2)
    words = {
        "--like": ["check", "--list", file, "--like"],
        "build into": ["build", "--list", file, "--store"],
    }
    result = call(*words.get(flag, ["check", flag]), folder)
    said = result.stdout + result.stderr
    assert result.returncode == 2 and "delete" not in said.lower()
    assert ("did not make" if flag == "build into" else "build_store") in said
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_way_from_another_tools_lmdb_works(tmp_path):
    picture = data.save(tmp_path / "a.png", data.picture(0, 20, 20)).read_bytes()
    with lmdb.open(str(folder := tmp_path / "theirs")) as theirs:
        with theirs.begin(write=True) as writing:
            writing.put(b"7", picture)
        with pytest.raises(LoaderError, match="another tool(.|\n)*build_store"):
            ZmqDataset(folder)
        with theirs.begin() as reading:
            samples = ((value, int(key)) for key, value in reading.cursor())
            store = build_store(samples, tmp_path / "data.store", workers=1)
    assert data.render(store, [])["label"].tolist() == [7]
