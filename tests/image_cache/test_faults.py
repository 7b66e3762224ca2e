"""Kills, full disks and damaged files cost hits, and never give wrong bytes or an exception."""

import os
import random
import resource
import shutil
import signal
import time

import pytest

from loader_server.image_cache import folders, index, upkeep
from loader_server.image_cache.cache import ImageCache
from loader_server.image_cache.folders import Handle
from loader_server.image_cache.index import Index
from loader_server.image_cache.lease import CacheLease
from tests.support.disks import mounted
from tests.support.entries import MB, epoch, files, finish, healthy_epoch, key, start, truth


def assert_next_loader_is_served(numbers):
    epoch(ImageCache((lease := CacheLease(None)).ticket), numbers)
    assert len(healthy_epoch(lease, numbers)) == len(numbers)


def test_kills_at_random_moments_do_no_harm():
    def job(seed):
        chance = random.Random(seed)
        while True:
            lease, version = CacheLease(6 * MB), b"%d" % chance.randrange(2)
            healthy_epoch(lease, chance.sample(range(100, 2000), 40), version=version, size=9000)

    keeper = CacheLease(6 * MB)
    healthy_epoch(keeper, range(12))
    chance, jobs, hits = random.Random(0), [start(job, seed) for seed in range(2)], 0
    try:
        for seed in range(2, 26):
            time.sleep(chance.uniform(0, 0.03))
            victim = jobs.pop(0)
            victim.kill()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL
            jobs.append(start(job, seed))
            numbers = chance.sample(range(100, 2000), 40)
            hits += len(healthy_epoch(CacheLease(1), numbers, version=b"0", size=9000, fill=False))
            assert keeper.cache_bytes() <= 6 * MB
    finally:
        for victim in jobs:
            victim.kill()
            victim.join()
    assert hits > 5 and len(healthy_epoch(keeper, range(12))) == 12


@pytest.mark.parametrize("name", [folders.INDEX, folders.SHARD])
def test_a_kill_between_a_write_and_its_seal_loses_only_that_batch(name):
    def worker():
        def seal_or_die(handle):
            if handle.path.name.endswith(name):
                os.kill(os.getpid(), signal.SIGKILL)
            seal(handle)

        seal, Handle.seal = Handle.seal, seal_or_die
        healthy_epoch(lease, range(20, 28))

    healthy_epoch(lease := CacheLease(None), range(20))
    (process := start(worker)).join()
    assert process.exitcode == -signal.SIGKILL
    assert healthy_epoch(lease, range(40)) >= set(range(20))
    assert len(healthy_epoch(lease, range(40))) == 40


def test_a_stopped_job_that_holds_the_lock_is_not_waited_for(monkeypatch):
    def stop():
        with Index.of(folders.current()).locked():
            os.kill(os.getpid(), signal.SIGSTOP)

    monkeypatch.setattr(index, "_PATIENCE", 0.05)
    healthy_epoch(lease := CacheLease(None), range(20))
    os.waitpid((process := start(stop)).pid, os.WUNTRACED)
    try:
        assert not epoch(cache := ImageCache(lease.ticket), range(20))
        assert "seems stopped" in cache.failure and upkeep.describe()[0].images is None
    finally:
        os.kill(process.pid, signal.SIGCONT)
    finish(process)
    assert len(healthy_epoch(lease, range(20))) == 20


def cut(file):
    os.truncate(file, file.stat().st_size // 3)


def empty(file):
    os.truncate(file, 0)


def overwrite(file):
    file.write_bytes(random.Random(0).randbytes(file.stat().st_size + 100))


def speckle(file):
    with file.open("r+b") as opened:
        for offset in range(8192 + 18, file.stat().st_size, 4096):
            os.pwrite(opened.fileno(), b"\xff\x7f" * 4, offset)


def speckle_with_an_old_time(file):
    speckle(file)
    os.utime(file, (1, 1))


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("pattern", ["*.shard", "index.mdb", "*"])
@pytest.mark.parametrize(
    "harm", [cut, empty, overwrite, speckle, speckle_with_an_old_time, os.unlink]
)
def test_a_damaged_file_is_a_miss_and_is_healed(harm, pattern, is_running):
    def scenario():  # In a child, so that a SIGBUS fails only this test.
        cache = ImageCache((lease := CacheLease(None)).ticket)
        epoch(cache, range(30))
        assert len(epoch(cache, range(30))) == 30
        for file in files(lease, pattern):
            harm(file)
        if not is_running:
            cache = ImageCache((lease := CacheLease(None)).ticket)
        epoch(cache, range(30, 40))  # A write must not hide the damage.
        assert len(epoch(cache, range(30))) < 30
        # Nothing tells a deleted shard or index from one that `clean` took.
        assert harm is os.unlink or "was damaged" in cache.failure
        assert_next_loader_is_served(range(40))

    finish(start(scenario))


def test_a_flipped_bit_that_left_no_trace_is_found_by_the_next_loader():
    healthy_epoch(lease := CacheLease(None), range(10))
    (shard,) = files(lease)
    data, before = bytearray(shard.read_bytes()), shard.stat()
    data[data.index(truth(4)[1].tobytes()) + 30_000] ^= 1
    shard.write_bytes(data)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    cache = ImageCache((lease := CacheLease(None)).ticket)
    assert epoch(cache, range(10)) == set(range(10)) - {4} and "was damaged" in cache.failure
    assert len(healthy_epoch(lease, range(10))) == 10


def test_an_index_that_lmdb_refuses_is_started_afresh():
    healthy_epoch(lease := CacheLease(None), range(10))
    (file,) = files(lease, folders.INDEX)
    before = file.stat()
    overwrite(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not epoch(cache := ImageCache(lease.ticket), range(10))
    assert "was damaged" in cache.failure
    assert_next_loader_is_served(range(10))


def test_a_folder_that_is_deleted_in_a_batch_is_reported_and_made_again():
    cache = ImageCache((lease := CacheLease(None)).ticket)
    with cache.reading():
        cache.put(key(0), b"", *truth(0))
        shutil.rmtree(folders.current())
        cache.put(key(1), b"", *truth(1))
    assert not epoch(cache, range(10)) and "was deleted" in cache.failure
    assert lease.cache_bytes() == 0
    assert_next_loader_is_served(range(10))


@pytest.mark.parametrize("limit", [0, 5000, 20_000, 500_000])
def test_writes_that_fail_are_reported_and_leave_the_cache_usable(limit):
    def worker():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        cache = ImageCache(lease.ticket)
        epoch(cache, range(30))
        assert "make room" in cache.failure
        assert bool(epoch(cache, range(30))) == (limit > 100_000)

    lease = CacheLease(None)
    finish(start(worker))
    assert_next_loader_is_served(range(30))


@pytest.fixture
def disk(tmp_path, monkeypatch):
    with mounted(tmp_path / "disk") as folder:
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder


def fill_up(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(9 * MB))


@pytest.mark.parametrize(("cache_bytes", "share"), [(None, 0.5), (100 * MB, 0.9)])
def test_the_cache_leaves_room_on_its_disk(disk, cache_bytes, share):
    healthy_epoch(lease := CacheLease(cache_bytes), range(200))
    assert 0.75 * share < lease.cache_bytes() / (8 * MB) <= share


def test_a_disk_that_fills_up_still_serves_what_is_stored(disk):
    healthy_epoch(lease := CacheLease(None), range(20))
    fill_up(disk)
    cache = ImageCache(lease.ticket)
    for _ in range(2):
        assert epoch(cache, range(60)) >= set(range(20))
    assert "No space left" in cache.failure
    assert epoch(ImageCache((second := CacheLease(None)).ticket), range(60)) >= set(range(20))
    second.close()
    (disk / "filler").unlink()
    assert_next_loader_is_served(range(40))


def test_a_disk_that_is_full_from_the_start_is_reported(disk):
    fill_up(disk)
    cache = ImageCache((lease := CacheLease(None)).ticket)
    assert not epoch(cache, [*range(10)] * 2) and "XDG_CACHE_HOME" in cache.failure
    (disk / "filler").unlink()
    assert_next_loader_is_served(range(10))
    lease.close()
