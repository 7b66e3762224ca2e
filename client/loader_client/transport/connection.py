"""The links to a source's servers: wait on them, notice their loss, and connect again."""

import io
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zmq

from loader_client.protocol import paths, shortages
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.notices import Notices
from loader_client.protocol.untyped import Message, has_more
from loader_client.transport.link import Link, Lost, Unreachable
from loader_client.transport.roster import PATIENCE, Roster
from loader_client.transport.servers import Servers

_TICK, _PING_SECONDS, _GRACE = 0.1, 0.4, 1.0
# ZeroMQ aborts the process if it cannot start its threads, or make their descriptors.
_THREADS, _FILES = 3, 16
_READ = int(zmq.POLLIN)
CLOSED = "This ZmqDataset is closed. Make a new one."


class Connection:
    """Owns a ZeroMQ context, the links, and a lock on the version of the store that they serve.

    Silence is counted in ticks of the trainer's calls, so a trainer that pauses blames no server
    for it. Another thread may set `is_closing` to end a wait.
    """

    def __init__(
        self,
        servers: Servers,
        spec: Message,
        timeout: float,
        key_folder: Path | None,
        allocate: Callable[[int], np.ndarray] | None,
        notices: Notices,
        greeting: Message | None = None,
    ) -> None:
        self._servers, self.spec, self._timeout = servers, spec, timeout
        self._key_folder, self._allocate, self._notices = key_folder, allocate, notices
        self.greeting = greeting
        self.links: list[Link] = []
        self.roster = Roster(notices)
        self.is_closing, self._has_begun = False, greeting is not None
        self.reconnects = self._unreachable = 0
        shortages.require(files=_FILES, threads=_THREADS)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._poller = zmq.Poller()
        self._store: tuple[io.FileIO, Path] | None = None
        self._probe: tuple[str, object] | None = None
        self._quiet, self._ticked = 0.0, time.monotonic() - _TICK

    def open(self, spec: Message) -> Message:
        """Wait for a stream on one server, and briefly for the others. Returns its greeting."""
        self.reset()
        self.spec, self._probe = spec, None
        self._tick(0)
        while not any(link.greeting for link in self.links):
            self.wait(_TICK)
        greeting = next(link.greeting for link in self.links if link.greeting)
        deadline = time.monotonic() + _GRACE
        while not all(link.greeting for link in self.links) and time.monotonic() < deadline:
            self.wait(_TICK)
        self._has_begun = True
        return greeting

    def reset(self) -> None:
        """Drop every link, in whatever state an exception has left it."""
        self._poller = zmq.Poller()
        for link in self.links:
            link.close()
        self.links.clear()
        self.roster.try_all_again()
        self._quiet, self._ticked = 0.0, time.monotonic() - _TICK

    def wait(self, seconds: float) -> None:
        """Take in what has arrived, or arrives within `seconds`."""
        if self.is_closing:
            raise LoaderError(CLOSED)
        events = dict(self._poller.poll(int(seconds * 1000)))
        for link in list(self.links) if events else ():
            try:
                self._attend(link, events)
            except Unreachable as path:
                self._cannot_reach(link, str(path))
            except Lost:
                self._lose(link)
            except LoaderError as error:
                self._refuse(link, error)
        now = time.monotonic()
        if now - self._ticked >= _TICK:
            elapsed, self._ticked = min(now - self._ticked, 2 * _TICK), now
            self._tick(elapsed)
            self._quiet = self._quiet + elapsed if seconds else 0.0
            if self._quiet > self._timeout:
                silence = (
                    f"No sign of life for {self._timeout:g} s from the server at "
                    f"{printable(self._servers.name)}. {printable(self._servers.advice)}"
                )
                raise LoaderError("\n".join([silence, *self.roster.refusals()]))
        self._notices.give()

    def read_governed(self) -> None:
        """Take in what local servers have sent, without a wait, a warning or a new link."""
        for link in self.links:
            if link.is_governed and has_more(link.dealer.socket):
                link.read()

    def _attend(self, link: Link, events: dict[object, int]) -> None:
        if link.dealer.socket in events:
            was_open = link.greeting is not None
            link.read()
            if link.greeting is not None and not was_open:
                self._welcome(link, link.greeting)
            if link.record.refusal is None:
                self._quiet = 0.0
        elif link.lifeline is not None and link.lifeline.fileno() in events:
            raise Lost
        refusal = link.dealer.refusal() if link.dealer.monitor in events else None
        # From a server that once let us in, a hang-up is more likely a restart or a cut line.
        if refusal and (not link.record.was_admitted or link.dealer.is_turned_away):
            raise LoaderError(refusal)

    def _welcome(self, link: Link, greeting: Message) -> None:
        if link.lifeline is not None:
            self._poller.register(link.lifeline.fileno(), _READ)
        self.greeting = self.greeting or greeting
        if greeting["fingerprint"] != self.greeting["fingerprint"]:
            raise LoaderError(
                f"The server at {printable(link.address)} has other data, plugins or mirror pairs "
                f"than this dataset began with: fingerprint "
                f"{printable(greeting['fingerprint'], 40)}"
                f", not {printable(self.greeting['fingerprint'], 40)}. Serve the same store with "
                "the same flags, or make a new dataset."
            )
        self.roster.admit(link.address)
        self._unreachable = 0
        if link.store_lock is not None:
            self._release_store()
            folder = Path(os.fsdecode(greeting["store"]))
            self._store, link.store_lock = (link.store_lock, folder), None
        if greeting.get("probe"):
            self._probe = self._probe or (link.address, greeting["probe"])
            if greeting["probe"] != self._probe[1]:
                self._notices.add(
                    f"Some servers render a probe differently from {printable(self._probe[0])}. "
                    "They have another CPU or library version, so a pixel may depend on the "
                    "server by a grey level."
                )

    def _tick(self, elapsed: float) -> None:
        wanted = self._servers.addresses()
        for link in list(self.links):
            if link.address not in wanted and link.quiet >= _PING_SECONDS:
                self._note_loss(link)
                self._remove(link)
                continue
            link.quiet += elapsed
            if link.quiet > link.record.patience and link.lifeline is None:
                # A large batch on a slow line looks like this too, so each try waits longer.
                most = 2 * PATIENCE if link.greeting is None else max(self._timeout, PATIENCE)
                link.record.patience = min(2 * link.record.patience, most)
                self._lose(link)
            elif link.quiet - link.pinged > _PING_SECONDS:
                link.pinged = link.quiet
                link.dealer.send({"type": "ping"})
        self._connect_missing()

    def _connect_missing(self) -> None:
        for address in self._servers.addresses():
            if all(link.address != address for link in self.links) and self.roster.is_due(address):
                self._add(address)

    def _add(self, address: str) -> None:
        spec = self.spec | {"shared": self.spec["shared"] and address.startswith("ipc://")}
        if spec["shared"]:
            spec |= {"windows": True, "cores": sorted(os.sched_getaffinity(0))}
        dealer = Dealer(self._context, address, self._key_folder)
        try:
            self.links.append(
                Link(dealer, spec, self._allocate, self.roster[address], self._notices)
            )
        except BaseException:
            dealer.close()
            raise
        for each in filter(None, (dealer.socket, dealer.monitor)):
            self._poller.register(each, _READ)

    def _note_loss(self, link: Link) -> None:
        if link.greeting is not None and not link.may_be_forgotten:
            self.roster.lose(link.address)
        elif link.greeting is None and any(each.greeting for each in self.links):
            self.roster.miss(link.address)

    def _lose(self, link: Link) -> None:
        self._note_loss(link)
        self._remove(link)
        self.reconnects += link.greeting is not None
        self._servers.revive()
        self._connect_missing()

    def _cannot_reach(self, link: Link, path: str) -> None:
        self._unreachable += 1
        if self._unreachable < 3:  # The server may just have been ending.
            self._lose(link)
            return
        reason = (
            f"The server at {printable(link.address)} answers, but its socket {printable(path)} "
            "cannot be reached. Between containers, share that folder too, or use tcp://. If it "
            "was deleted, start the server again."
        )
        self._refuse(link, LoaderError(reason))

    def _refuse(self, link: Link, error: LoaderError) -> None:
        """Go on without this server, unless the dataset is only being made, or none is left."""
        self._remove(link)
        self.roster.refuse(link.address, str(error))
        is_any_left = any(self.roster[each].refusal is None for each in self._servers.addresses())
        if not self._has_begun or not is_any_left:
            raise error
        if any(each.greeting for each in self.links):
            self.roster.tell_refusals()

    def _remove(self, link: Link) -> None:
        self.links.remove(link)
        for each in (
            link.dealer.socket,
            link.dealer.monitor,
            link.lifeline and link.lifeline.fileno(),
        ):
            if each in self._poller:
                self._poller.unregister(each)
        link.close()

    def query(self, request: Message) -> Message:
        """Ask any server, again if it is lost meanwhile."""
        link, number = None, 0
        while link is None or number not in link.answers:
            if link not in self.links:
                link = min(
                    (each for each in self.links if each.greeting),
                    key=lambda each: each.quiet,
                    default=None,
                )
                number = link.query(request) if link else 0
            self.wait(_TICK)
        answer = link.answers.pop(number)
        if answer["type"] == "error":
            raise LoaderError(printable_lines(answer.get("error")))
        return answer

    def _release_store(self, sweeps: bool = True) -> None:
        if self._store is not None:
            (lock, folder), self._store = self._store, None
            lock.close()
            if sweeps:
                paths.sweep(folder)

    def disown(self) -> None:
        """In a forked child: hold nothing that would keep the parent's stream or store alive."""
        for link in self.links:
            link.disown()
        self._servers.disown()
        self._release_store(sweeps=False)

    def close(self) -> None:
        if not self._context.closed:
            self.reset()
            self._servers.close()
            self._release_store()
            self._context.destroy(linger=0)
