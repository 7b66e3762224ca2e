"""The cache is closed to other users, and a store elsewhere is as open as the umask says."""

import os
import subprocess
import sys

import pytest
from torchvision.datasets import ImageFolder

from loader_client import LoaderError, image_folders
from loader_client.protocol import paths
from tests.support import data


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return path.stat().st_mode & 0o777


def kernels_folder():
    own = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    code = "from loader_server.kernels.cache import FOLDER; print(FOLDER)"
    return subprocess.check_output([sys.executable, "-c", code], env=own, text=True)


@pytest.mark.parametrize("writer", ["store", "list", "kernels"])
def test_whatever_writes_to_the_cache_closes_it(tmp_path, writer):
    file = data.photos(tmp_path / "set", 2)
    paths.cache_home().mkdir(0o755, parents=True)
    if writer == "store":
        data.build(file).close()
    elif writer == "list":
        image_folders.list_of(ImageFolder(tmp_path / "set"))
    else:
        kernels_folder()
    assert {mode_of(each) for each in (paths.cache_home(), *paths.cache_home().iterdir())} == {
        0o700
    }


def test_closing_the_cache_leaves_a_store_that_shares_its_files_open(tmp_path):
    file = data.photos(tmp_path, 2)
    with data.build(file) as cached:
        os.link(cached.files()[0], tmp_path / "linked")
    paths.cache_home().chmod(0o755)
    data.build(file).close()
    assert mode_of(paths.cache_home()) == 0o700 and mode_of(tmp_path / "linked") == 0o644
    with data.build(file, tmp_path / "shared") as shared:
        assert {mode_of(each) for each in shared.folder.rglob("*")} == {0o644, 0o755}
        assert mode_of(shared.folder) == 0o755


@pytest.mark.skipif(os.geteuid(), reason="only root can give a folder away")
def test_another_users_cache_gets_no_data_and_still_gives_kernels(tmp_path):
    paths.cache_home().mkdir(0o755, parents=True)
    os.chown(paths.cache_home(), 12345, 12345)
    with pytest.raises(LoaderError, match="folder of your own .* XDG_CACHE_HOME"):
        data.build(file := data.photos(tmp_path, 2))
    assert kernels_folder().startswith(str(paths.cache_home()))
    assert mode_of(paths.cache_home()) == 0o755 and not any(paths.cache_home().iterdir())
    data.build(file, tmp_path / "store").close()
