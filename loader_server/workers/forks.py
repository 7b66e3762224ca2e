"""A copy of a worker, for code whose effects on its process must reach no other job."""

import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from loader_client.protocol.shortages import Resource, Shortage
from loader_server import machine, processes
from loader_server.workers.channel import Channel


class Fork:
    """A child that runs `serve` on its end of `channel`, and ends with its worker.

    It shares the worker's progress words, so the pool sees it hang as it would the worker.
    """

    def __init__(self, serve: Callable[[Channel], object]) -> None:
        parent, self._cores = os.getpid(), machine.own_cores()
        ours, theirs = socket.socketpair()
        sys.stdout.flush()
        with theirs:
            try:
                self._pid = os.fork()
            except BlockingIOError:
                ours.close()
                raise Shortage(Resource.PROCESSES) from None
            if not self._pid:
                ours.close()
                _run(serve, Channel(theirs), parent)
        self.channel = Channel(ours)

    def follow_cores(self) -> None:
        """Give it the cores that the worker has now."""
        if (cores := machine.own_cores()) != self._cores:
            self._cores = cores
            machine.bind([self._pid], cores)

    def end(self) -> int:
        """Kill it, and return its exit status."""
        os.kill(self._pid, signal.SIGKILL)
        self.channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def share_its_end(self) -> NoReturn:
        """It has died. The worker ends in the same way, so that the pool can tell why."""
        if (status := self.end()) < 0:
            if -status != signal.SIGKILL:
                signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        os._exit(status)


def _run(serve: Callable[[Channel], object], channel: Channel, parent: int) -> NoReturn:
    """The exit handlers are the worker's, so the child leaves without them."""
    try:
        processes.die_with(parent)
        gc.freeze()  # A collection would copy every page that it shares with the worker.
        serve(channel)
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
