"""Ctrl-C, threads and forks, at any moment."""

import contextlib
import linecache
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DistributedSampler

import loader_client
from loader_client import LoaderError, ZmqDataset, ops
from tests.support.data import PHOTO_OPS
from tests.support.servers import digest, digests, until

SMALL = {"batch_size": 4, "shuffle": True, "timeout": 10}


@contextlib.contextmanager
def ctrl_c_at_a_new_line(struck):
    """Raise KeyboardInterrupt at the first of the client's lines that is not in `struck`."""

    def trace(frame, event, _):
        where = frame.f_code.co_filename, frame.f_lineno
        if not where[0].startswith(loader_client.__path__[0]):
            return None
        if event == "line" and where not in struck:
            # Python looks for signals neither before it leaves a `with`, nor in a bare `return`.
            line = linecache.getline(*where).strip()
            if not line.startswith(("with ", "return batch")):
                struck.add(where)
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def goes_on_exactly(ds, wanted, interrupted):
    """Run an epoch within `interrupted`, and its rest from the state. False if nothing struck."""
    ds.load_state_dict(ds.state_dict() | {"epoch": 0, "consumed": 0})
    seen = []
    with contextlib.suppress(KeyboardInterrupt), interrupted:
        seen.extend(ds)
        return False
    state = ds.state_dict()
    assert state["epoch"] * 12 + state["consumed"] == 4 * len(seen)
    ds.load_state_dict(state)
    assert list(map(digest, seen)) + digests(ds, 1 - state["epoch"]) == wanted
    return True


def test_ctrl_c_at_any_line_loses_no_batch_and_counts_none_in_vain(address):
    struck, counts = set(), []
    for order in ({}, {"shuffle": False, "sampler": DistributedSampler(range(12), 1, 0)}):
        with ZmqDataset(address, PHOTO_OPS, indices=range(12), **SMALL | order) as ds:
            wanted = digests(ds)
            # The second round strikes while the links are being made anew after an earlier one.
            for is_broken in (False, True):
                ds._session._is_broken = is_broken
                while goes_on_exactly(ds, wanted, ctrl_c_at_a_new_line(struck)):
                    ds._session._is_broken = is_broken
                counts.append(len(struck))
    assert counts[0] > 150 and counts[1] > counts[0] + 60 and counts[2] > counts[1]


def test_real_signals_lose_no_batch(address):
    @contextlib.contextmanager
    def signal_after(seconds):
        timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGUSR1))
        timer.start()
        try:
            yield
        finally:
            timer.join()

    def interrupt(_, frame):
        while frame and frame.f_code.co_name != "__next__":
            frame = frame.f_back
        if frame:
            raise KeyboardInterrupt

    rng, before = random.Random(0), signal.signal(signal.SIGUSR1, interrupt)
    try:
        with ZmqDataset(address, PHOTO_OPS, indices=range(12), **SMALL) as ds:
            wanted = digests(ds)
            hits = [
                goes_on_exactly(ds, wanted, signal_after(rng.random() / 300)) for _ in range(40)
            ]
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert any(hits)


def test_threads_that_share_a_pass_get_each_batch_once(address):
    with ZmqDataset(address, PHOTO_OPS, **SMALL | {"batch_size": 1}) as ds:
        wanted = digests(ds)
        ds.set_epoch(0)
        with ThreadPoolExecutor(4) as pool:
            shares = list(pool.map(digests, [iter(ds)] * 4))
    assert sorted(sum(shares, [])) == sorted(wanted)


def test_threads_with_passes_of_their_own_get_whole_epochs(address):
    with ZmqDataset(address, PHOTO_OPS, **SMALL) as ds, ThreadPoolExecutor(4) as pool:
        wanted = [digests(ds) for _ in range(6)]
        ds.set_epoch(0)
        asking = pool.submit(lambda: [ds.paths([at])[0] for at in range(40)])
        assert sorted(pool.map(digests, [ds] * 6)) == sorted(wanted)
        assert asking.result() == [f"images/{at}.jpg" for at in range(40)]


def test_closing_ends_another_threads_wait(serve, photos):
    server = serve("--store", photos, "--workers", 1)
    with ThreadPoolExecutor(1) as pool, ZmqDataset(server.address, PHOTO_OPS, timeout=250) as ds:
        server.process.send_signal(signal.SIGSTOP)
        waiting = pool.submit(list, ds)
        until(lambda: ds._session.fetcher.connection.links[0].asks, "the thread to wait")
        ds.close()
        with pytest.raises(LoaderError, match="closed"):
            waiting.result(30)
    server.kill()


def test_a_forked_child_and_its_parent_each_keep_their_batch(address):
    with ZmqDataset(address, [ops.RandomCrop(50)], **SMALL) as ds:
        running = iter(ds)
        dropped, kept = next(running), next(running)
        wanted = digest(dropped), digest(kept)
        parent_went_on, go_on = os.pipe()
        if not (child := os.fork()):
            os.read(parent_went_on, 1)
            is_intact = (digest(dropped), digest(kept)) == wanted
            kept["image"].zero_()
            os._exit(not is_intact)
        del dropped
        digests(ds, 3)
        os.write(go_on, b".")
        assert os.waitpid(child, 0)[1] == 0 and digest(kept) == wanted[1]
    os.close(parent_went_on)
    os.close(go_on)
