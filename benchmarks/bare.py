"""The render loop with no service around it: no sockets, no dispatcher, no client."""

import itertools
import mmap
import multiprocessing
import time
from pathlib import Path

import numpy as np

from benchmarks.inputs import BATCH, OPS

_loop = None


def _start(store: Path, work: str, workers: int) -> None:
    from loader_server.pipeline.pixels import BlobReader
    from loader_server.pipeline.render import Renderer
    from loader_server.pipeline.spec import Spec
    from loader_server.store.folder import open_store

    opened = open_store(store)
    pixels = BlobReader(opened)
    renderer = Renderer(pixels, opened.description.mirror, Spec(OPS[work], BATCH))
    # The service writes to its window of slots, and to the two that the trainer holds.
    ring = [
        np.frombuffer(mmap.mmap(-1, renderer.slot_bytes()), np.uint8)
        for _ in range(-(-(2 * workers + 3) // workers))
    ]
    rng, progress = np.random.default_rng(), np.zeros(1, np.int64)

    def batches():
        slots = itertools.cycle(ring)
        for epoch in itertools.count():
            order = rng.permutation(len(opened))
            for start in range(0, len(order) - BATCH + 1, BATCH):
                positions = np.arange(start, start + BATCH)
                batch = renderer.prepare(0, epoch, positions, order[positions])
                yield renderer.render(batch, next(slots), progress)

    global _loop
    _loop = batches()
    list(itertools.islice(_loop, len(opened) // BATCH))


def _run(seconds: float) -> float:
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        next(_loop)
        count += BATCH
    return count / elapsed


class Bare:
    def __init__(self, store: Path, work: str, workers: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pools = [context.Pool(1, _start, (store, work, workers)) for _ in range(workers)]
        self.measure(0.1)

    def measure(self, seconds: float) -> dict:
        running = [pool.apply_async(_run, (seconds,)) for pool in self._pools]
        return {"images_per_second": sum(each.get() for each in running)}

    def close(self) -> None:
        for pool in self._pools:
            pool.terminate()
