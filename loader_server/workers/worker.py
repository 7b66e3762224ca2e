"""A worker's side of the pool."""

import contextlib
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from loader_server import processes
from loader_server.workers import progress
from loader_server.workers.channel import Channel, Reader
from loader_server.workers.pool import Started

_Job = TypeVar("_Job")


@dataclass(frozen=True)
class Parent:
    """What a worker shares with its pool.

    Attributes:
        progress: `progress[0]` follows the place in its job of the sample in hand. The pool reads
            it to notice a hang, and to name the sample that ended the worker.
        descriptors: Those of the pool's `Program`.
    """

    channel: Channel
    progress: np.ndarray
    descriptors: list[int]


def join_pool() -> Parent:
    connection, (words, *descriptors) = processes.join_parent()
    progress.share(shared := memoryview(mmap.mmap(words, 0)))
    return Parent(Channel(connection), np.frombuffer(shared, np.int64), descriptors)


def serve_jobs(job_type: type[_Job], handler: Callable[[_Job, np.ndarray], object]) -> None:
    """Answer the jobs of a `Runner`. The handler sets `progress[0]` before each sample."""
    parent, jobs = join_pool(), Reader(job_type)

    def answer(job: _Job) -> object:
        reply = handler(job, parent.progress)
        parent.progress[0] = -1
        return reply

    parent.channel.send(Started())
    with contextlib.suppress(ConnectionError):
        while True:
            for frame in parent.channel.receive():
                parent.channel.send(answer(jobs.read(frame)))
