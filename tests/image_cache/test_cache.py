"""What is put is what is got, in any process and thread."""

import ctypes
import gc
import pickle
import random
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import lmdb
import numpy as np
import psutil
import pytest

from loader_server.image_cache import cache as cache_module
from loader_server.image_cache import folders, upkeep
from loader_server.image_cache.cache import ImageCache
from loader_server.image_cache.index import Index
from loader_server.image_cache.lease import CacheLease
from loader_server.kernels.records import SLACK
from tests.support import servers
from tests.support.entries import MB, epoch, files, finish, healthy_epoch, hit, key, start, truth


@pytest.mark.parametrize("shape", [(0, 3), (100,), (4080,), (4096,), (375, 500, 3), (5 * MB,)])
def test_an_entry_is_read_in_place_and_outlives_the_cache(shape):
    lease = CacheLease(None)
    cache = ImageCache(lease.ticket)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with cache.reading():
        cache.put(key(0), b"v" * 48, b"facts", pixels)
        entry = cache.get(key(0), b"v" * 48)
    assert lease.cache_bytes() > pixels.nbytes
    lease.close()
    shutil.rmtree(folders.current())
    del cache
    gc.collect()
    assert entry.facts == b"facts" and np.array_equal(entry.pixels(), pixels.ravel())
    assert not entry.pixels().flags.writeable
    assert ctypes.string_at(entry.address, entry.size + SLACK)[:-SLACK] == pixels.tobytes()


def test_a_shard_is_a_plain_lmdb_database():
    healthy_epoch(lease := CacheLease(None), range(5))
    with (
        lmdb.open(str(*files(lease)), subdir=False, lock=False, readonly=True) as database,
        database.begin() as transaction,
    ):
        values = [value for _, value in transaction.cursor()]
    assert values == [truth(number)[1].tobytes() + truth(number)[0] for number in range(5)]


@pytest.mark.parametrize("seed", range(2))
def test_random_use_agrees_with_a_dict(seed):
    """Under the small bound a get may miss, and under the large one it may not."""
    chance, is_tight = random.Random(seed), seed % 2
    bound = 3 * MB if is_tight else 2000 * MB
    leases = [CacheLease(bound), CacheLease(bound)]
    caches = [ImageCache(lease.ticket) for lease in leases]
    model, hits = {}, 0
    for _ in range(200):
        which = chance.randrange(2)
        if is_new := chance.random() < 0.1:
            leases[which] = CacheLease(bound)
        if is_new or chance.random() < 0.2:
            caches[which] = ImageCache(leases[which].ticket)
        cache = caches[which]
        with cache.reading():
            for number in chance.sample(range(60), chance.randrange(12)):
                old_version, expected = model.get(number, (b"", None))
                version = chance.randbytes(48) if chance.random() < 0.2 else old_version
                entry = cache.get(key(number), version)
                if entry:
                    hits += 1
                    assert (
                        version == old_version and (entry.facts, bytes(entry.pixels())) == expected
                    )
                    continue
                assert is_tight or version != old_version or not expected
                if version != old_version or not expected:
                    sizes = chance.choice([0, 100, 9000]), chance.choice([100, 4070, 5000, 200_000])
                    model[number] = version, tuple(map(chance.randbytes, sizes))
                facts, pixels = model[number][1]
                cache.put(key(number), version, facts, np.frombuffer(pixels, np.uint8))
        assert not cache.failure and leases[0].cache_bytes() <= bound
    assert hits > 200
    assert is_tight or upkeep.describe()[0].images == len(model)


def test_a_new_interpreter_reads_with_a_pickled_ticket_and_no_heavy_library():
    healthy_epoch(lease := CacheLease(None), range(20))
    code = """
import pickle, sys
from tests.support.entries import ImageCache, epoch
hits = epoch(ImageCache(pickle.loads(bytes.fromhex(sys.argv[1]))), range(20))
print(len(hits), *{"numba", "cv2", "torch"} & sys.modules.keys())
"""
    with servers.python(code, pickle.dumps(lease.ticket).hex()) as process:
        assert process.stdout.read().split() == ["20"]


def test_workers_that_miss_the_same_files_agree_and_add_no_shards_in_later_epochs():
    lease = CacheLease(None)
    for first in range(0, 120, 40):
        finish(*(start(healthy_epoch, lease, range(first, first + 40)) for _ in range(3)))
    assert len(healthy_epoch(lease, range(120))) == upkeep.describe()[0].images == 120
    assert len(files(lease)) <= 3


def test_a_child_that_is_forked_in_a_batch_uses_its_parents_cache():
    cache = ImageCache((lease := CacheLease(None)).ticket)

    def child():
        epoch(cache, range(1, 20))
        lease.close()
        assert not cache.failure

    with cache.reading():
        cache.put(key(0), b"", *truth(0))
        process = start(child)
        epoch(cache, range(20, 40))
        finish(process)
    assert len(epoch(cache, range(40))) == 40 and not cache.failure


def test_threads_with_a_loader_each_share_the_cache_while_the_process_forks():
    def read(first):
        lease = CacheLease(None)
        for step in range(first, first + 300, 20):
            healthy_epoch(lease, range(step, step + 20), size=500)

    lease = CacheLease(None)
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, first) for first in (0, 300, 600)]
        finish(*(start(healthy_epoch, lease, range(n, 900, 9), size=500) for n in range(4)))
        for reader in readers:
            reader.result()
    assert len(healthy_epoch(lease, range(900), size=500)) == 900


def test_the_cache_opens_while_another_thread_is_still_letting_go_of_its_index():
    healthy_epoch(lease := CacheLease(None), range(5))
    index = Index.of(folders.current())
    index.check()
    # A thread that drops the last loader frees the index first, and then closes this file.
    file, gone = index._file, weakref.ref(index)
    del index
    gc.collect()
    assert gone() is None
    assert len(healthy_epoch(lease, range(5))) == 5
    file.close()
    assert len(healthy_epoch(lease, range(5))) == 5


def test_a_batch_in_progress_holds_nobody_up():
    cache = ImageCache((lease := CacheLease(None)).ticket)
    epoch(cache, [0])
    with cache.reading():
        assert hit(cache, 0)
        cache.put(key(1), b"", *truth(1))
        finish(start(healthy_epoch, lease, range(2, 30)))
        assert hit(cache, 29)


def test_each_loader_verifies_an_entry_once_unless_it_wrote_it(monkeypatch):
    healthy_epoch(first := CacheLease(None), range(30))
    sums, checksum = [], cache_module._checksum
    monkeypatch.setattr(cache_module, "_checksum", lambda *all: sums.append(1) or checksum(*all))
    assert len(healthy_epoch(first, range(30))) == 30 and not sums
    second = CacheLease(None)
    for _ in range(2):
        assert len(healthy_epoch(second, range(30))) == len(sums) == 30


def test_private_memory_does_not_grow_with_the_set():
    def fill(numbers):
        for number in numbers:
            cache.put(key(number), b"", b"", pixels)
            assert cache.get(key(number), b"")
        gc.collect()
        found = psutil.Process().memory_info()
        return sys.getallocatedblocks(), found.rss - found.shared

    cache, pixels = ImageCache((lease := CacheLease(None)).ticket), np.zeros(100, np.uint8)
    with cache.reading():  # An iterable dataset may make one batch of them all.
        objects, private = np.diff([fill(range(1000)), fill(range(1000, 5000))], axis=0)[0]
    assert objects < 1000 and private < 8 * MB < lease.cache_bytes()
