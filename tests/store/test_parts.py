"""A build reads only the shards that no earlier build has finished."""

import itertools
import json
import os
import queue
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from loader_client import LoaderError
from loader_server.messages import megabytes
from loader_server.storage import objects, remote
from loader_server.store import folder as folders
from loader_server.store import index, progress, reader, shards, versions
from loader_server.workers import progress as worker_progress
from tests.support import data, packed, servers


def rebuilt(source, folder=None):
    """The shards that were built, and the fingerprint."""
    with data.build(source, folder, built=(built := [])) as store:
        store.verify_files()
        assert sorted(store.files()) == sorted((store.folder / "shards").iterdir())
        return built, store.fingerprint


@pytest.mark.parametrize("store", [None, "store"])
def test_an_added_shard_builds_only_itself(tmp_path, store):
    folder, source = store and tmp_path / store, packed.shards(tmp_path, 3, 4)
    assert len(rebuilt(source, folder)[0]) == 3 and rebuilt(source, folder)[0] == []
    for name in ("part-003.tar", "part-.tar", "part-001.tar"):
        packed.shard(tmp_path / name, packed.samples(2, 50))
        assert rebuilt(source, folder) == ([name], rebuilt(source, tmp_path / f"for {name}")[1])
    (tmp_path / "part-003.tar").unlink()
    assert rebuilt(source, folder) == ([], rebuilt(source, tmp_path / "fewer")[1])
    assert rebuilt(tmp_path / "part-{000..001}.tar", folder)[0] == []


def test_no_write_of_a_worker_counts_as_a_hang(tmp_path, monkeypatch):
    marks, put_value = [], shards.put_value

    def noting(*given):
        marks.append(worker_progress._words[worker_progress.PREPARING])
        return put_value(*given)

    monkeypatch.setattr(shards, "put_value", noting)
    data.build(packed.shards(tmp_path, 1, 4)).close()
    assert set(marks) == {1}


def test_each_byte_is_read_once_and_in_order(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (3, 1100, 12, 12, 3), np.uint8)
    for at, images in enumerate(noise):
        packed.shard(
            tmp_path / f"{at}.tar", [{"__key__": f"{k}", "ppm": x} for k, x in enumerate(images)]
        )
    reads, read = {}, objects.Blocks._read_here

    def noting(blocks, start, stop):
        reads.setdefault(blocks.path, []).append((start, stop))
        return read(blocks, start, stop)

    monkeypatch.setattr(objects.Blocks, "_read_here", noting)
    monkeypatch.setattr(index, "_MOST_ROWS", 1000)
    with data.build(tmp_path / "*.tar") as store:
        assert np.array_equal(data.levels(store, []), noise.reshape(-1, 12, 12, 3))
        assert len(store.listing.index) == 6
    for path, spans in reads.items():
        starts, stops = zip(*spans, strict=True)
        assert [*starts, os.path.getsize(path)] == [0, *stops] and len(spans) > 2
    reads.clear()
    data.build(tmp_path / "*.tar").close()
    assert not reads


def test_a_url_s_next_block_is_fetched_while_the_reader_does_other_work(monkeypatch):
    import fsspec

    content, url = np.random.default_rng(0).bytes(8 << 20), "memory://overlap/0.tar"
    fsspec.filesystem("memory").pipe(url, content)
    starts, read = queue.SimpleQueue(), remote.read_range

    def noting(path, seen, start, stop):
        starts.put(start)
        return read(path, seen, start, stop)

    seen = objects.look(url)
    monkeypatch.setattr(remote, "read_range", noting)
    with objects.Blocks(url, seen) as blocks:
        taken = blocks.read(len(content)) + blocks.read(len(content))
        assert [starts.get(timeout=60) for _ in range(3)][-1] == len(taken) < len(content)
        assert taken + blocks.readall() == content


def test_a_build_from_shards_shows_its_progress_in_bytes(tmp_path, monkeypatch):
    source, said = packed.shards(tmp_path, 2, 60), []
    half = (tmp_path / "part-000.tar").stat().st_size
    monkeypatch.setattr(progress, "say", said.append)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count(0, 9).__next__))
    data.build(source).close()
    assert said[0] == f"Building: {megabytes(half)} of {megabytes(2 * half)}"


def test_a_killed_build_goes_on_from_its_finished_shards(tmp_path):
    rows, folder = packed.samples(1)[0], tmp_path / "store"
    for at in range(8):
        packed.shard(tmp_path / f"{at}.tar", [rows | {"__key__": f"{at}-{k}"} for k in range(150)])
    flags = ["build", "--list", tmp_path / "*.tar", "--store", folder, "--workers", "1"]
    with subprocess.Popen([*servers.COMMAND, *flags]) as process:
        servers.until(
            lambda: len(list(folder.glob("building/*/*.note"))) >= 3, "two parts", pause=0.005
        )
        process.kill()
    built, fingerprint = rebuilt(tmp_path / "*.tar", folder)
    assert 0 < len(built) <= 6 and "0.tar" not in built and not versions.stages(folder)
    assert fingerprint == rebuilt(tmp_path / "*.tar")[1]


def test_a_build_that_a_cut_shard_stopped_keeps_the_others(tmp_path):
    source = packed.shards(tmp_path, 3, 4)
    whole = (file := tmp_path / "part-002.tar").read_bytes()
    file.write_bytes(whole[:3000])
    ended = servers.run("build", "--list", source, "--workers=1")
    assert ended.returncode == 2 and "part-002.tar is cut short" in ended.stderr
    file.write_bytes(whole)
    assert rebuilt(source)[0] == ["part-002.tar"]


CRASHING = """
import os, sys
from loader_server.sources.files import Files
read, in_worker = Files.read, lambda: "pool" in sys.argv[0]
Files.read = lambda *x: os.kill(os.getpid(), 11) if in_worker() and x[1][-2:] == b" 2" else read(*x)
"""


def test_a_sample_that_crashes_the_decoder_is_skipped(tmp_path):
    packed.shard(tmp_path / "0.tar", packed.samples(5))
    packed.shard(tmp_path / "1.tar", packed.samples(2))
    (tmp_path / "sitecustomize.py").write_text(CRASHING)
    own = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    ended = servers.run(
        "build", "--list", tmp_path / "*.tar", "--store", tmp_path / "s", "--workers=1", env=own
    )
    assert "0.tar:3: 00002.jpg stops the decoder (SIGSEGV)" in ended.stderr
    with folders.open_store(tmp_path / "s") as store:
        assert store.column("label").tolist() == [0, 1, 3, 4, 0, 1]


def test_check_and_preview_take_shards_and_leave_no_store(tmp_path):
    source = packed.shards(tmp_path / "data", 2, 5)
    packed.archive(tmp_path / "data/part-002.tar", {"x.jpg": b"junk", "x.cls": b"1"})
    ended = servers.call("check", "--list", source, "--json")
    report = json.loads(ended.stdout)
    assert (ended.returncode, report["samples"], report["skipped"]) == (2, 10, 1)
    assert servers.call("preview", "--list", source, "--out", tmp_path / "a.png").returncode == 0
    assert not (tmp_path / "cache/loader-server/stores").exists()
    assert servers.call("build", "--list", source, *report["flags"]).returncode == 0
    assert "nothing to clean" in servers.call("clean").stdout
    assert rebuilt(source)[1] == report["fingerprint"]


def test_a_large_index_is_verified_again_once_its_files_change(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_ALWAYS_VERIFIED", 0)
    with data.build(packed.shards(tmp_path, 1, 4)) as store:
        store.verify_index()
        with monkeypatch.context() as patch:
            patch.delattr(reader.Store, "values")
            store.verify_index()
        file = store.folder / "shards" / store.listing.index[0].file_name
        with file.open("r+b") as opened:
            opened.seek(file.read_bytes().index(b"00001.jpg"))
            opened.write(b"9")
        with pytest.raises(LoaderError, match="fails its checksum"):
            store.verify_index()
