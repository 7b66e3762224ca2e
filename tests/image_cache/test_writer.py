"""The bound, and what makes room."""

import random
import time

import lmdb
import psutil
import pytest

from loader_server.image_cache import lease as leases
from loader_server.image_cache import upkeep
from loader_server.image_cache.cache import ImageCache
from loader_server.image_cache.lease import CacheLease
from tests.support import servers
from tests.support.entries import MB, epoch, files, finish, healthy_epoch, start


@pytest.mark.parametrize(
    ("size", "count", "bound"), [(200, 2000, 2 * MB), (60_000, 280, 4 * MB), (660_000, 52, 8 * MB)]
)
def test_several_writers_keep_the_bound_and_what_they_stored(size, count, bound):
    """The set is about four times the bound."""
    lease = CacheLease(bound)
    workers = [start(healthy_epoch, lease, range(n, count, 4), size=size) for n in range(4)]
    while any(worker.is_alive() for worker in workers):
        assert lease.cache_bytes() <= bound
        time.sleep(0.002)
    finish(*workers)
    stored = healthy_epoch(lease, range(count), size=size, fill=False)
    assert len(stored) > count // 7
    for order in (random.Random(0).sample(range(count), count), stored):
        assert healthy_epoch(lease, order, size=size) >= stored
    assert sum(file.stat().st_blocks * 512 for file in files(lease, "*")) <= bound


def test_a_full_cache_is_not_searched_for_room_at_each_miss(monkeypatch):
    healthy_epoch(lease := CacheLease(2 * MB), range(100))
    searches, claims = [], leases.claims
    monkeypatch.setattr(leases, "claims", lambda folder: searches.append(1) or claims(folder))
    healthy_epoch(lease, range(100, 400))
    assert 0 < len(searches) < 30


def test_a_running_loaders_entries_stay_and_give_way_once_it_has_ended():
    healthy_epoch(CacheLease(8 * MB), range(200))
    first, second = CacheLease(8 * MB), CacheLease(8 * MB)
    held = healthy_epoch(first, range(200), fill=False)
    healthy_epoch(second, range(200, 280))
    assert len(held) > 90 and healthy_epoch(first, range(200), fill=False) == held
    first.close()
    healthy_epoch(second, range(200, 280))
    assert len(healthy_epoch(second, range(200, 280))) == 80 and second.cache_bytes() <= 8 * MB


def test_entries_of_changed_files_make_room_before_unused_ones():
    healthy_epoch(CacheLease(8 * MB), range(30))
    lease = CacheLease(8 * MB)
    for version in (b"1", b"2", b"3", b"4", b"5"):
        healthy_epoch(lease, range(100, 140), version=version)
        assert len(healthy_epoch(lease, range(100, 140), version=version)) == 40
    assert len(healthy_epoch(lease, range(30), fill=False)) == 30


def test_a_full_cache_takes_the_new_versions_of_a_running_loaders_files():
    cache = ImageCache((lease := CacheLease(8 * MB)).ticket)
    epoch(cache, range(200))
    epoch(cache, range(200), b"new")
    assert len(healthy_epoch(lease, range(200), version=b"new")) > 80


def test_an_image_beyond_the_bound_evicts_nothing():
    healthy_epoch(CacheLease(4 * MB), range(30))
    lease = CacheLease(4 * MB)
    for _ in range(2):
        assert not healthy_epoch(lease, [99], size=5 * MB)
    assert len(healthy_epoch(lease, range(30))) == 30


@pytest.mark.parametrize(("size", "count", "bound"), [(60_000, 200, 4 * MB), (100, 1200, MB // 4)])
def test_a_small_bound_shrinks_the_cache_unless_another_loader_runs(size, count, bound):
    healthy_epoch(CacheLease(32 * MB), range(count), size=size)
    large, small = CacheLease(32 * MB), CacheLease(bound)
    healthy_epoch(small, [9998], fill=False)
    assert small.cache_bytes() > 2 * bound
    large.close()
    healthy_epoch(small, [9998], fill=False)
    assert small.cache_bytes() <= bound
    healthy_epoch(small, range(9000, 9010), size=size)
    assert len(healthy_epoch(small, range(9000, 9010), size=size)) == 10


def test_the_index_forgets_evicted_entries():
    for first in range(0, 3000, 200):
        healthy_epoch(lease := CacheLease(3 * MB), range(first, first + 200), size=100)
        assert lease.cache_bytes() <= 3 * MB
    images = upkeep.describe()[0].images
    assert images == len(healthy_epoch(lease, range(3000), size=100, fill=False)) >= 200
    with lmdb.open(str(*files(lease, "index.mdb")), subdir=False, lock=False) as database:
        assert database.stat()["entries"] < 2 * images


def test_a_reader_lets_go_of_a_shard_that_is_gone():
    def is_mapped():
        epoch(cache, [99], fill=False)
        return any(str(shard) in mapping.path for mapping in psutil.Process().memory_maps())

    healthy_epoch(lease := CacheLease(None), range(5))
    epoch(cache := ImageCache(lease.ticket), range(5))
    (shard,) = files(lease)
    assert is_mapped()
    shard.unlink()
    servers.until(lambda: not is_mapped(), "the mapping to go", 10)
