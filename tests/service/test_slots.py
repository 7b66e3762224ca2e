"""n local streams hold at most 2 x workers + 6 x n slots."""

import contextlib
import itertools
import random
import time

import pytest

from loader_client import LoaderError, ZmqDataset, ops
from loader_client.protocol.limits import HELD_SLOTS
from loader_server.service import memory
from loader_server.service.memory import Ring
from tests.support.servers import digest, digests, slots_held, until

WORKERS = 4
SLOW = """
import time, loader_server

@loader_server.op
def slow(sample, rng):
    time.sleep(0.004)
    return sample
"""
CHAIN = [ops.RandomResizedCrop(24), ops.Custom("slow")]


@pytest.fixture
def server(serve, photos, tmp_path):
    """Its workers sleep, so that a trainer outruns them on any machine."""
    (tmp_path / "slow_op.py").write_text(SLOW)
    server = serve("--store", photos, "--workers", WORKERS, "--plugin", tmp_path / "slow_op.py")
    server.workers()
    return server


def endless(ds):
    return itertools.chain.from_iterable(itertools.repeat(ds))


def hurries(running):
    return sum(1 for _ in itertools.islice(running, 40))


def test_streams_share_the_slots_and_their_batches_stay_the_same(server):
    with contextlib.ExitStack() as stack:

        def opened(**options):
            return stack.enter_context(ZmqDataset(server.address, CHAIN, batch_size=2, **options))

        first = opened()
        wanted = digests(first, 2)
        running = endless(first)
        until(lambda: hurries(running) and slots_held([first]) > 2 * WORKERS, "a window for all")
        most = slots_held([first])

        # The first stream now idles, as a training set does during validation.
        second = opened()
        running = endless(second)
        until(lambda: hurries(running) and slots_held([second]) > 2 * WORKERS, "the slots to move")
        until(lambda: hurries(running) and slots_held([first]) < most, "their pages to be freed")
        assert slots_held([first, second]) <= 2 * WORKERS + 6 * 2

        ranks = [first, second, *(opened() for _ in range(4))]
        for ds in ranks:
            ds.set_epoch(0)
        kept = []
        for at, batches in enumerate(itertools.islice(zip(*map(endless, ranks), strict=True), 40)):
            kept.append(batches[at % len(ranks)])
            assert {digest(batch) for batch in batches} == {wanted[at]}
            assert slots_held(ranks) <= 2 * WORKERS + 6 * len(ranks)
        assert list(map(digest, kept)) == wanted

        exempt = opened(prefetch=18)
        running = endless(exempt)
        until(
            lambda: hurries(running) and slots_held([exempt]) >= 18, "the window that was asked for"
        )


@pytest.mark.parametrize("seed", range(8))
def test_windows_keep_the_bound_whatever_clients_do(seed):
    rng, now = random.Random(seed), time.monotonic()
    workers, streams = rng.randint(1, 32), []
    for _ in range(300):
        action, window = rng.random(), rng.choice(streams) if streams else None
        if window is None or action < 0.05:
            streams.append(memory.RequestWindow.open(2 * workers + 1, 4096))
        elif action < 0.08:
            streams.remove(window)
        elif action < 0.5:
            window.note(rng.randint(0, window.size))
        elif action < 0.6:
            window.age(0, now + 1000 * rng.random())
        else:
            window.confirm(window.grant - (action < 0.7))
        list(memory.share(streams, workers, 1 << 40, now))
        assert all(
            min(memory.LEAST_WINDOW, each.most) <= each.size <= each.reserved for each in streams
        )
        assert sum(each.reserved + HELD_SLOTS for each in streams) <= 2 * workers + 6 * len(streams)

    for _ in range(10):  # Streams that keep their windows full leave no worker without work.
        for window in streams:
            window.confirm(window.grant)
            window.note(window.size)
        list(memory.share(streams, workers, 1 << 40, now))
    sizes = [window.size for window in streams]
    assert not sizes or sum(sizes) > 2 * workers


def test_a_window_grows_only_into_memory_that_is_left():
    window = memory.RequestWindow.open(33, 1 << 20)
    window.note(33)
    assert not list(memory.share([window], 16, 1 << 20, 0.0))
    assert [each.size for each in memory.share([window], 16, 10 << 20, 0.0)] == [8]


def test_slots_stay_within_their_share_of_memory():
    room, rings = 1000 << 20, []
    with pytest.raises(LoaderError, match="half of the machine's memory"):
        while True:
            rings.append(Ring(40, 10 << 20, room - sum(ring.size for ring in rings)))
    assert len(rings) > 4 and sum(ring.size for ring in rings) <= room
    for ring in rings:
        ring.file.close()
