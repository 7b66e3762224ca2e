"""Build parts on this machine's workers. Run as a module, this is one of them."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

import cv2
import msgspec
import numpy as np
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.shortages import Shortage
from loader_server.messages import Failure
from loader_server.store.disk import explaining_failures
from loader_server.store.parts import notes
from loader_server.store.parts.making import make_part
from loader_server.store.parts.orders import Builder, PartOrder
from loader_server.workers.ordered import Runner
from loader_server.workers.pool import Crash
from loader_server.workers.worker import serve_jobs

# Workers keep a word for each part there, which says how much of it is done.
_METER = "read"


class _Job(msgspec.Struct):
    order: PartOrder
    stage: bytes


class _Reply(msgspec.Struct):
    error: str = ""
    is_failure: bool = False


@contextlib.contextmanager
def local_builder(workers: int) -> Iterator[Builder]:
    """Give a builder for one build, whose first worker starts while the source is being read."""
    with contextlib.closing(Runner(__name__, _Reply, workers, _name_of)) as runner:
        yield functools.partial(_build_all, runner)


def _build_all(
    runner: Runner[_Job, _Reply],
    orders: Iterable[PartOrder],
    folder: Path,
    report: Callable[[int], None],
) -> Generator[PartOrder, None, None]:
    """A sample that kills or hangs its worker twice is skipped, and its part is made again."""
    given, sent = itertools.tee(orders)
    jobs = (_Job(order, bytes(folder)) for order in sent)
    meter = folder / _METER
    meter.touch()

    def tick() -> None:
        report(int(np.fromfile(meter, np.int64).sum()))

    try:
        with contextlib.closing(runner.run(jobs, tick)) as replies:
            for reply, order in zip(replies, given, strict=True):
                if isinstance(reply, Crash):
                    deadly = order.deadly | {reply.sample: reply.how}
                    with local_builder(1) as builder:
                        yield from builder([replace(order, deadly=deadly)], folder, report)
                    meter.touch()
                elif reply.error:
                    raise (Failure if reply.is_failure else LoaderError)(reply.error)
                else:
                    yield order
    finally:
        meter.unlink(missing_ok=True)


def _name_of(job: _Job, number: int) -> str:
    return printable(job.order.name_of(number))


def _build(job: _Job, progress: np.ndarray) -> _Reply:
    order, folder = job.order, Path(os.fsdecode(job.stage))

    def report(count: int) -> None:
        with contextlib.suppress(OSError), open(folder / _METER, "r+b", 0) as meter:
            os.pwrite(meter.fileno(), np.int64(count).tobytes(), 8 * order.number)

    try:
        with explaining_failures(folder.parents[1]):
            notes.put(folder, order.key, make_part(order, folder, progress, report))
    except LoaderError as error:
        return _Reply(str(error), isinstance(error, Failure | Shortage))
    report(order.size)
    return _Reply()


if __name__ == "__main__":
    cv2.setNumThreads(0)
    serve_jobs(_Job, _build)
