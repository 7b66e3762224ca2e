"""A worker's side of the pool."""

import contextlib
import gc
import mmap
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from loader_server import processes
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
