"""What a failed build leaves is gone on from, and never stands in the way of another build."""

import contextlib
import shutil
import subprocess

import pytest

from loader_client import LoaderError
from loader_server.store import build, cache, encode, staging, versions
from tests.support import data, packed
from tests.support.disks import mounted

_COUNT = 60


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """The cache is on it, and it holds two thirds of the raw store."""
    with mounted(tmp_path / "disk") as folder:
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        monkeypatch.setattr(build, "_USUAL_TASKS", 2)
        monkeypatch.setattr(build, "_LEAST_TASKS", 2)
        yield folder


def source_of(folder, way):
    photos = [packed.encoded(data.picture(at, 256, 256)) for at in range(_COUNT)]
    if way == "list":
        for at, photo in enumerate(photos):
            (folder / f"{at}.jpg").write_bytes(photo)
        return data.listing(folder, [f"{at}.jpg 0" for at in range(_COUNT)])
    for start in range(0, _COUNT, 3):
        own = [{"__key__": str(at), "jpg": photos[at]} for at in range(start, start + 3)]
        packed.shard(folder / f"{start:02}.tar", own)
    return folder / "*.tar"


def fill(small_disk, source, folder):
    """Run out of room as after a wrong estimate, and let another program take the last bytes."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(LoaderError, match="Make room"):
        patch.setattr(cache, "require_room", lambda *_: None)
        data.build(source, folder, encoding="raw")
    with contextlib.suppress(OSError), (small_disk / "other").open("ab", 0) as other:
        while True:
            other.write(bytes(4096))


@pytest.mark.parametrize("way", ["list", "shards"])
@pytest.mark.parametrize("store", [None, "store"])
def test_after_a_full_disk_the_advised_build_fits(tmp_path, small_disk, way, store):
    source, folder = source_of(tmp_path, way), store and small_disk / store
    fill(small_disk, source, folder)
    with pytest.raises(LoaderError, match="needs about .* --encoding blocks would need"):
        data.build(source, folder, encoding="raw")
    with data.build(source, folder, encoding="blocks") as built:
        assert len(built) == _COUNT and not list(small_disk.rglob("building/*"))


@pytest.mark.parametrize("way", ["list", "shards"])
def test_a_build_goes_on_after_a_refusal_and_a_second_failure(tmp_path, small_disk, way):
    source, folder = source_of(tmp_path, way), small_disk / "store"
    fill(small_disk, source, folder)
    with pytest.raises(LoaderError, match="needs about"):
        data.build(source, folder, encoding="raw", max_side=250)
    subprocess.run(["mount", "-o", "remount,size=20m", small_disk], check=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encode.PixelShards, "add", interrupt)
        data.build(source, folder, encoding="raw")
    images = []
    with data.build(source, folder, encoded=images, encoding="raw") as built:
        assert 0 < len(images) < 0.7 * _COUNT
        built.verify_files()


def test_another_unfinished_build_stays_while_there_is_room(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: (1 << 40, 0, 1 << 39))
    with data.build(data.photos(tmp_path / "a", 2)) as other:
        stage = staging.BuildStage(other.folder)
    stage.write({"pixels": b"half"})
    stage.close()
    data.build(data.photos(tmp_path / "b", 3)).close()
    assert versions.abandoned(other.folder)


def test_after_a_full_disk_a_shorter_list_fits(tmp_path, small_disk):
    fill(small_disk, source_of(tmp_path, "list"), small_disk / "store")
    file = data.listing(tmp_path, [f"{at}.jpg 0" for at in range(0, _COUNT, 3)])
    with data.build(file, small_disk / "store", encoding="raw") as built:
        assert len(built) == _COUNT // 3
