"""Entries whose true bytes follow from their number, and processes that use the image cache."""

import functools
import hashlib
import multiprocessing

import numpy as np

from loader_server.image_cache.cache import ImageCache

MB = 1 << 20


def key(number):
    return hashlib.md5(b"%d" % number).digest()


@functools.lru_cache(512)
def truth(number, version=b"", size=60_000):
    generator = np.random.default_rng([number, *version])
    return generator.bytes(number % 150), np.frombuffer(generator.bytes(size), np.uint8)


def hit(cache, number, version=b"", size=60_000):
    """Return whether the cache has the entry, and fail if it gives other bytes."""
    entry = cache.get(key(number), version)
    if entry:
        facts, pixels = truth(number, version, size)
        assert entry.facts == facts and np.array_equal(entry.pixels(), pixels)
    return entry is not None


def epoch(cache, numbers, version=b"", size=60_000, fill=True):
    """Read as a loader does, in batches of 8, and return the numbers that were hits."""
    numbers, hits = list(numbers), set()
    for start in range(0, len(numbers), 8):
        with cache.reading():
            for number in numbers[start : start + 8]:
                if hit(cache, number, version, size):
                    hits.add(number)
                elif fill:
                    cache.put(key(number), version, *truth(number, version, size))
    return hits


def healthy_epoch(lease, numbers, **options):
    """As `epoch` in a new worker's cache, which must find no fault."""
    cache = ImageCache(lease.ticket)
    hits = epoch(cache, numbers, **options)
    assert not cache.failure, cache.failure
    return hits


def start(function, *arguments, method="fork", **options):
    context = multiprocessing.get_context(method)
    process = context.Process(target=function, args=arguments, kwargs=options, daemon=True)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def files(lease, pattern="*.shard"):
    return sorted(lease.ticket.file.parent.glob(pattern))
