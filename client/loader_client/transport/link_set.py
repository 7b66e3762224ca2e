"""The open links, and the ZeroMQ context and the poller that they live in."""

import os
from pathlib import Path

import msgspec
import zmq

from loader_client.protocol import paths, shortages
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.messages import Open
from loader_client.protocol.notices import Notices
from loader_client.transport.link import Allocate, Link
from loader_client.transport.roster import Record

# ZeroMQ aborts the process if it cannot start its threads, or make their descriptors.
_THREADS, _FILES = 3, 16
_READ = int(zmq.POLLIN)


def _is_private(address: str) -> bool:
    return address.startswith(f"ipc://{paths.runtime_folder()}/")


class LinkSet:
    """`links` is always the same list, so others may keep it and read it."""

    def __init__(
        self, key_folder: Path | None, allocate: Allocate | None, notices: Notices
    ) -> None:
        self._key_folder, self._allocate, self._notices = key_folder, allocate, notices
        self.links: list[Link] = []
        shortages.require(files=_FILES, threads=_THREADS)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._poller = zmq.Poller()

    def poll(self, seconds: float) -> dict[object, int]:
        """The sockets, monitors and lifelines' descriptors that have something to read."""
        return dict(self._poller.poll(int(seconds * 1000)))

    def add(self, address: str, request: Open, record: Record) -> None:
        """Connect, and ask for a stream. Only a server on this machine can share memory."""
        if request.shared and address.startswith("ipc://"):
            cores = sorted(os.sched_getaffinity(0))
            request = msgspec.structs.replace(request, windows=True, cores=cores)
        else:
            request = msgspec.structs.replace(request, shared=False)
        if request.steps and not _is_private(address):
            request = msgspec.structs.replace(request, steps="")  # The server then refuses them.
        dealer = Dealer(self._context, address, self._key_folder)
        try:
            self.links.append(Link(dealer, request, self._allocate, record, self._notices))
        except BaseException:
            dealer.close()
            raise
        for each in filter(None, (dealer.socket, dealer.monitor)):
            self._poller.register(each, _READ)

    def watch_lifeline(self, link: Link) -> None:
        if link.lifeline is not None:
            self._poller.register(link.lifeline.fileno(), _READ)

    def remove(self, link: Link) -> None:
        self.links.remove(link)
        lifeline = link.lifeline and link.lifeline.fileno()
        for each in (link.dealer.socket, link.dealer.monitor, lifeline):
            if each in self._poller:
                self._poller.unregister(each)
        link.close()

    def clear(self) -> None:
        """Drop every link, in whatever state an exception has left it."""
        self._poller = zmq.Poller()
        for link in self.links:
            link.close()
        self.links.clear()

    @property
    def is_closed(self) -> bool:
        return self._context.closed

    def close(self) -> None:
        self.clear()
        self._context.destroy(linger=0)
