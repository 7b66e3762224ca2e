"""A worker's side of the pool, and the forks that it makes of itself."""

import contextlib
import gc
import mmap
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

import numpy as np

from loader_server import machine, processes
from loader_server.workers import progress
from loader_server.workers.channel import Channel, decode

_Job = TypeVar("_Job")


def join_pool() -> tuple[Channel, np.ndarray, list[int]]:
    """Return the channel to the pool, the words of `progress`, and the pool's other descriptors."""
    parent, connection, words, *descriptors = map(int, sys.argv[1:])
    processes.die_with(parent)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Outside the terminal's foreground group, a write to it could stop the process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    progress.share(shared := memoryview(mmap.mmap(words, 0)))
    # The original stays open until the exit status is set. A parent that saw the socket end
    # before that would kill us, and take its own signal for the kernel's.
    channel = Channel(socket.socket(fileno=os.dup(connection)))
    return channel, np.frombuffer(shared, np.int64), descriptors


def serve_jobs(job_type: type[_Job], handler: Callable[[_Job, np.ndarray], object]) -> None:
    """Answer the jobs of a `Runner`. The handler sets `progress[0]` before each sample."""
    channel, words, _ = join_pool()
    channel.send(None)
    with contextlib.suppress(ConnectionError):
        while True:
            for frame in channel.receive():
                reply = handler(decode(frame, job_type), words)
                words[progress.SAMPLE] = -1
                channel.send(reply)


class Fork:
    """A copy of a worker, for code whose effects on its process must reach no other job.

    It runs `serve` on its end of `channel`. It shares the worker's progress words, so the pool
    sees it hang as it would the worker.
    """

    def __init__(self, serve: Callable[[Channel], object]) -> None:
        def run() -> None:
            ours.close()
            serve(Channel(theirs))

        ours, theirs = socket.socketpair()
        self.channel, self._cores = Channel(ours), machine.own_cores()
        with theirs:
            self._process = processes.fork(run)

    def follow_cores(self) -> None:
        """Give the fork the cores that the worker has now."""
        if (cores := machine.own_cores()) != self._cores:
            self._cores = cores
            machine.bind([self._process.pid], cores)

    def end(self) -> int:
        """Kill the fork, and return its exit status."""
        os.kill(self._process.pid, signal.SIGKILL)
        self.channel.close()
        return self._process.wait()

    def share_its_end(self) -> NoReturn:
        """End the worker in the way that its fork has died, so that the pool can tell why."""
        if (status := self.end()) < 0:
            if -status != signal.SIGKILL:
                signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        os._exit(status)
