import functools
import os
import re
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest

from loader_client import LoaderError
from loader_server.storage import watch
from loader_server.store import encode, ensure, versions
from loader_server.store import folder as folders
from tests.support import data, servers


def test_bad_samples_are_skipped_and_reported_with_their_lines(tmp_path):
    file = data.faces(tmp_path, 12)
    (tmp_path / "images/1.jpg").unlink()
    (tmp_path / "images/3.jpg").write_text("<html>")
    (tmp_path / "images/5.txt").write_text("1 2\n3 4\n")
    (tmp_path / "images/7.txt").write_text("1 inf\n" * 5)
    (tmp_path / "images/9.txt").write_text("1 two\n")
    store = data.build(file)
    assert [(problem.line, problem.cause) for problem in store.problems()] == [
        (2, "missing file"),
        (4, "unreadable image"),
        (6, "wrong number of points"),
        (8, "number not finite"),
        (10, "bad label file"),
    ]
    assert re.search("train.txt:6: images/5.jpg: .* 2 points, .* have 5", str(store.problems()[2]))
    assert [*map(store.name_of, [0, 1, 6])] == ["images/0.jpg", "images/2.jpg", "images/11.jpg"]
    assert np.allclose(store.column("landmarks")[6], np.loadtxt(tmp_path / "images/11.txt"))
    with pytest.raises(LoaderError, match="train.txt:6: .* --strict"):
        data.build(file, strict=True)
    for at in (0, 2):
        (tmp_path / f"images/{at}.jpg").unlink()
    with pytest.raises(LoaderError, match="7 of 12 samples would be skipped"):
        data.build(file)


def test_a_file_that_appears_makes_the_store_stale(tmp_path):
    for at in range(3):
        data.save(tmp_path / f"set/cat/{at}.png", data.picture(at, 9, 9))
    assert len(data.build(tmp_path / "set")) == 3
    data.save(tmp_path / "set/dog/deep/0.png", data.picture(0, 9, 9))
    assert len(data.build(tmp_path / "set")) == 4
    file = data.faces(tmp_path, 4)
    (tmp_path / "images/0.txt").rename(tmp_path / "kept")
    assert data.build(file).blanks_in("landmarks").sum() == 1
    (tmp_path / "kept").rename(tmp_path / "images/0.TXT")
    assert data.build(file).blanks_in("landmarks").sum() == 0


def test_ranks_that_ask_together_share_a_scan(tmp_path, monkeypatch):
    file = data.photos(tmp_path, 3)
    store = data.build(file)
    scanned, stamp = [], watch.stamp
    monkeypatch.setattr(watch, "stamp", lambda path: scanned.append(path) or stamp(path))
    asked_at = time.time()
    assert all(ensure.is_fresh(store, asked_at) for _ in range(8)) and len(scanned) == 4
    os.utime(file)
    assert not ensure.is_fresh(store, time.time())


def test_the_same_content_gives_the_same_shards_with_any_workers(tmp_path):
    file = large_photos(tmp_path / "a", 70)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    servers.run(
        "build", "--list", tmp_path / "b/train.txt", "--store", tmp_path / "s", "--workers=2"
    )
    pooled = folders.open_store(tmp_path / "s")
    plain = data.build(file, tmp_path / "plain")
    assert plain.fingerprint == pooled.fingerprint
    assert (plain.listing.index, plain.listing.pixels) == (
        pooled.listing.index,
        pooled.listing.pixels,
    )


def large_photos(folder, count=200):
    whole = data.save(folder / "0.jpg", data.picture(0, 500, 400)).read_bytes()
    for at in range(count):
        (folder / f"{at}.jpg").write_bytes(whole + b"%d" % at)
    return data.listing(folder, [f"{at}.jpg 0" for at in range(count)])


def finished(folder):
    return len(list(encode.offered(folder)))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_build_leaves_the_previous_store_whole_and_is_continued(tmp_path, fault):
    file, folder = large_photos(tmp_path), tmp_path / "store"
    previous = data.build(data.listing(tmp_path, ["0.jpg 7"], "old.txt"), folder).fingerprint
    flags = ["build", "--list", str(file), "--store", str(folder), "--workers", "1"]
    with subprocess.Popen([*servers.COMMAND, *flags], stderr=subprocess.PIPE) as process:
        servers.until(lambda: finished(folder) >= 2, "the build")
        process.send_signal(fault)
        assert b"Traceback" not in process.stderr.read()
    with folders.open_store(folder) as store:
        store.verify_files()
        assert store.fingerprint == previous
    done = []
    store = data.build(file, folder, encoded=done)
    assert store.fingerprint == data.build(file).fingerprint
    assert 0 < len(done) < 180 and not versions.stages(folder)
    store.verify_files()


def test_a_build_that_cannot_write_names_the_limit_and_leaves_the_previous_store(tmp_path):
    file, folder = large_photos(tmp_path, 40), tmp_path / "store"
    previous = data.build(data.listing(tmp_path, ["0.jpg 7"], "old.txt"), folder).fingerprint
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (5 << 20,) * 2)
    result = servers.run(
        "build", "--list", file, "--store", folder, "--workers=1", preexec_fn=limit
    )
    assert result.returncode == 1 and "goes on from here" in result.stderr
    assert "Traceback" not in result.stderr and "`ulimit -f`" in result.stderr
    assert "Raise it" in result.stderr and "Make room" not in result.stderr
    assert folders.open_store(folder).fingerprint == previous


def test_a_killed_build_worker_loses_no_sample(tmp_path):
    file, folder = large_photos(tmp_path), tmp_path / "store"
    command = [*servers.COMMAND, "build", "--list", file, "--store", folder, "--workers=1"]
    with subprocess.Popen(command) as process:
        servers.until(lambda: finished(folder), "the build")
        psutil.Process(process.pid).children()[0].kill()
    assert process.returncode == 0 and len(folders.open_store(folder)) == 200


CRASHING = """
import os, sys
from loader_server.sources.files import Files
read, in_worker = Files.read, lambda: "pool" in sys.argv[0]
Files.read = lambda *x: os.kill(os.getpid(), 11) if in_worker() and b"/3.jpg" in x[1] else read(*x)
"""


def test_a_file_that_crashes_the_decoder_is_skipped_and_the_others_keep_their_pixels(tmp_path):
    file, folder = data.photos(tmp_path, 20), tmp_path / "store"
    (tmp_path / "sitecustomize.py").write_text(CRASHING)
    own = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    result = servers.run("build", "--list", file, "--store", folder, "--workers=1", env=own)
    assert "train.txt:4: images/3.jpg stops the decoder (SIGSEGV)" in result.stderr
    (tmp_path / "images/3.jpg").unlink()
    assert folders.open_store(folder).fingerprint == data.build(file).fingerprint


@pytest.mark.parametrize("name", ["notes.txt", "data.mdb", "manifest.json"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, name):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / name).write_text("precious")
    with pytest.raises(LoaderError, match="did not make"):
        data.build(data.photos(tmp_path, 2), tmp_path / "theirs")
    assert [each.read_text() for each in (tmp_path / "theirs").iterdir()] == ["precious"]
