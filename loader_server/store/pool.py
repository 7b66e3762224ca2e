"""Encode a build's jobs on this machine's workers. Run as a module, this is one of them."""

import contextlib
import itertools
from collections.abc import Generator, Iterable

import cv2
import numpy as np
from msgspec.structs import replace

from loader_client.protocol.errors import printable
from loader_server.store.encode import encode_job
from loader_server.store.tasks import Encoded, Failed, Job, Outcome, crashed
from loader_server.workers.channel import WithPayload
from loader_server.workers.ordered import run_jobs
from loader_server.workers.pool import Crash
from loader_server.workers.worker import serve_jobs


class _Reply(WithPayload):
    records: list[Encoded | Failed]


def encode_locally(workers: int, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
    """A file that kills or hangs its worker twice is a bad sample."""
    given, sent = itertools.tee(jobs)
    with contextlib.closing(run_jobs(__name__, sent, _Reply, workers, _name_of)) as replies:
        for reply, job in zip(replies, given, strict=True):
            if isinstance(reply, Crash):
                others = [task for at, task in enumerate(job.tasks) if at != reply.sample]
                ((records, chunk),) = encode_locally(1, [replace(job, tasks=others)])
                records.insert(reply.sample, crashed(reply.how))
                yield Outcome(records, chunk)
            else:
                yield Outcome(reply.records, reply.payload)


def _name_of(job: Job, place: int) -> str:
    return printable(job.tasks[place].name)


def _encode(job: Job, progress: np.ndarray) -> _Reply:
    records, chunk = encode_job(job, progress)
    return _Reply(records, payload=memoryview(chunk))


if __name__ == "__main__":
    cv2.setNumThreads(0)
    serve_jobs(Job, _encode)
