"""A copy of a worker, for code whose effects on its process must reach no other job."""

import os
import signal
import socket
from collections.abc import Callable
from typing import NoReturn

from loader_server import machine, processes
from loader_server.workers.channel import Channel


class Fork:
    """A child that runs `serve` on its end of `channel`, and ends with its worker.

    It shares the worker's progress words, so the pool sees it hang as it would the worker.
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
