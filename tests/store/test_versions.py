"""A job keeps its version, and a store stays whole, whatever `flock` does and whoever is killed."""

import errno
import fcntl
import itertools
import os
import subprocess
import sys

import pytest

from loader_client import LoaderError, ZmqDataset
from loader_server.sources.spec import ListSpec
from loader_server.store import folder as folders
from loader_server.store import versions
from loader_server.store.ensure import ensure_store
from loader_server.store.options import Options
from tests.support import data, servers
from tests.support.servers import digests

_FLOCK = fcntl.flock


def missing(descriptor, kind):
    raise OSError(errno.ENOSYS, "Function not implemented")


def as_on_nfs(descriptor, kind):
    can_write = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    if kind & fcntl.LOCK_EX and not can_write:
        raise OSError(errno.EBADF, "Bad file descriptor")
    _FLOCK(descriptor, kind)


FLOCKS = {"whole": _FLOCK, "local": lambda *_: None, "missing": missing, "NFS": as_on_nfs}


@pytest.fixture(params=FLOCKS)
def _any_flock(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", FLOCKS[request.param])


def relabel(file, label):
    return data.listing(file.parent, [f"images/{at}.jpg {label}" for at in range(4)], file.name)


def has_only_the_current_version(folder):
    with folders.open_store(folder) as store:
        store.verify_files()
        files = {folder / "manifest.json", folder / "loader-server.lock", *store.files()}
    return {file for file in folder.rglob("*") if file.is_file()} == files


@pytest.mark.usefixtures("_any_flock")
def test_a_superseded_version_stays_for_its_reader_and_then_goes(tmp_path):
    file = data.photos(tmp_path, 4)
    old = data.build(file)
    data.save(tmp_path / "images/0.jpg", data.picture(77, 30, 30))
    data.build(relabel(file, 9)).close()
    with folders.open_store(old.folder, old.fingerprint) as again:
        again.verify_files()
        assert again.column("label").tolist() == [0, 1, 2, 3]
    old.close()
    assert has_only_the_current_version(old.folder)
    with pytest.raises(LoaderError, match="no longer holds"):
        folders.open_store(old.folder, old.fingerprint)


def test_a_reader_on_another_machine_keeps_its_version_until_it_falls_silent(tmp_path):
    file = data.photos(tmp_path, 4)
    with data.build(file) as old:
        lease = old.folder / "readers" / versions.new_name("0123456789ab-7-7")
        lease.write_bytes(old.manifest)
    data.build(relabel(file, 9)).close()
    folders.open_store(old.folder, old.fingerprint).close()
    os.utime(lease, (0, 0))
    versions.sweep(old.folder)
    assert has_only_the_current_version(old.folder)


@pytest.mark.parametrize("flock", ["local", "missing"])
def test_a_build_that_overtakes_another_damages_neither(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", FLOCKS[flock])
    slow, folder = data.photos(tmp_path / "slow", 40), tmp_path / "store"
    quick = data.faces(tmp_path / "quick", 5)
    data.build(data.listing(slow.parent, ["images/0.jpg 0"], "first.txt"), folder).close()

    def overtaken(*given):
        for order in data.building_here([], [])(*given):
            yield order
            with data.build(quick, folder) as store:
                store.verify_files()

    with ensure_store(ListSpec((str(slow),)), Options(), folder, 1, builder=overtaken) as store:
        assert store.fingerprint == data.build(slow).fingerprint
    assert has_only_the_current_version(folder)


def test_a_sweep_gives_back_a_shard_that_was_leased_meanwhile(tmp_path, monkeypatch):
    file = data.photos(tmp_path, 4)
    old = data.build(file)
    data.build(relabel(file, 9)).close()
    needed, late = versions._needed, []

    def leased_just_after(folder):
        names = needed(folder)
        if not late:
            late.append(folders._leased(folder, old.manifest))
        return names

    with monkeypatch.context() as patch:
        patch.setattr(versions, "_needed", leased_just_after)
        old.close()
    late[0].verify_files()
    assert not versions.shard_files(old.folder, "leaving")


def test_all_of_a_version_is_on_the_disk_before_its_manifest_has_its_name(tmp_path, monkeypatch):
    folder, synced = tmp_path / "store", set()

    def note(descriptor):
        if not (folder / "manifest.json").exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    with data.build(data.photos(tmp_path, 4), folder) as store:
        needed = folder / "manifest.json", folder / "shards", *store.files()
    assert [path for path in needed if path.stat().st_ino not in synced] == []


# Dies at the Nth of its renames, links and deletions, for each N in turn.
KILLED_AT_EACH_STEP = """
import itertools, os, shutil, sys
from pathlib import Path
from tests.support import data
file, folder = map(Path, sys.argv[1:])
data.build(file).close()  # The children then import nothing.
for last in itertools.count():
    copy = Path(shutil.copytree(folder, f"{folder}-{last}"))
    if not (child := os.fork()):
        steps = itertools.count()
        def watch(event, given):
            if event == "os.remove" and given[1] == -1 and not os.path.exists(given[0]):
                return  # This changes nothing, so the next step finds the same files.
            if event in ("os.rename", "os.link", "os.remove") and next(steps) == last:
                os.kill(os.getpid(), 9)
        sys.addaudithook(watch)
        data.build(file, copy).close()
        os._exit(0)
    if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
        break
"""


def test_an_edit_that_is_killed_at_any_step_leaves_one_whole_version(tmp_path):
    file, folder = data.photos(tmp_path, 4), tmp_path / "store"
    with data.build(file, folder) as store:
        old = store.fingerprint
    data.save(tmp_path / "images/0.jpg", data.picture(77, 30, 30))
    new = data.build(relabel(file, 9)).fingerprint
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_STEP, file, folder], check=True)
    seen = []
    for copy in sorted(tmp_path.glob("store-*"), key=lambda each: int(each.name[6:])):
        with folders.open_store(copy) as store:
            store.verify_files()
            seen.append(store.fingerprint)
        with data.build(file, copy) as store:
            assert store.fingerprint == new
        assert has_only_the_current_version(copy), copy
    assert [key for key, _ in itertools.groupby(seen)] == [old, new] and len(seen) > 10


@pytest.mark.filterwarnings("ignore:The server at .* was lost")
def test_a_copy_over_a_store_that_is_served_leaves_it_the_old_data(serve, tmp_path, faces):
    folder = tmp_path / "store"
    data.build(data.photos(tmp_path, 20), folder).close()
    server = serve("--store", folder, "--workers=1")
    with ZmqDataset(server.address, data.PHOTO_OPS, batch_size=2) as ds:
        wanted = digests(ds, 2)
        subprocess.run(["cp", "-r", f"{faces}/.", folder], check=True)
        os.kill(server.workers()[0], 9)
        ds.set_epoch(0)
        assert digests(ds, 2) == wanted
    assert "landmarks" in folders.open_store(folder).schema.names


def test_builds_and_a_job_work_where_no_file_can_be_locked(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import fcntl\ndef flock(*_): raise OSError(38, 'not implemented')\nfcntl.flock = flock\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    file, folder = data.photos(tmp_path, 60), tmp_path / "store"
    command = [*servers.COMMAND, "build", "--list", file, "--store", folder, "--workers=1"]
    builds = [subprocess.Popen(command) for _ in range(2)]
    assert [each.wait() for each in builds] == [0, 0] and has_only_the_current_version(folder)
    with ZmqDataset(folder, data.PHOTO_OPS, server_args=["--workers=1"]) as ds:
        assert next(iter(ds))["label"].tolist() == [at % 5 for at in range(60)]
