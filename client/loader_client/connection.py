"""The links to a source's servers: wait on them, notice their loss, and connect again."""

import contextlib
import os
import time
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zmq

from loader_client import places
from loader_client.errors import LoaderError, printable, printable_lines
from loader_client.link import Link, Lost, Unreachable
from loader_client.protocol import Message
from loader_client.servers import Servers
from loader_client.wire import Wire

_TICK, _PING_SECONDS, _PATIENCE, _GRACE = 0.1, 0.4, 2.0, 1.0
_READ = int(zmq.POLLIN)
_OPEN: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """Owns a ZeroMQ context, the links, and a lock on the version of the store that they serve.

    There is no thread: all happens within the trainer's calls. Silence is counted in ticks of
    those calls, so a trainer that pauses blames no server for it.
    """

    def __init__(
        self,
        servers: Servers,
        spec: Message,
        timeout: float,
        key_folder: Path | None,
        allocate: Callable[[int], np.ndarray] | None,
        greeting: Message | None = None,
    ) -> None:
        self._servers, self.spec, self._timeout = servers, spec, timeout
        self._key_folder, self._allocate = key_folder, allocate
        self.greeting = greeting
        self.pid = os.getpid()
        self.links: list[Link] = []
        self.reconnects = self._unreachable = 0
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._poller = zmq.Poller()
        self._patience: dict[str, float] = {}
        self._store: tuple[int, Path] | None = None
        self._said: set[str] = set()
        self._admitted_by: set[str] = set()
        self._probe: tuple[str, object] | None = None
        self._quiet, self._ticked = 0.0, time.monotonic()
        _OPEN.add(self)

    def open(self) -> Message:
        """Wait for one server, and briefly for the others, whose data must be the same."""
        self._tick(0)
        while not any(link.greeting for link in self.links):
            self.wait(_TICK)
        deadline = time.monotonic() + _GRACE
        while not all(link.greeting for link in self.links) and time.monotonic() < deadline:
            self.wait(_TICK)
        assert self.greeting is not None
        return self.greeting

    def respecify(self, spec: Message) -> None:
        """Other ops need other streams."""
        self.spec, self._probe = spec, None
        self.reset()
        self.open()

    def reset(self) -> None:
        for link in list(self.links):
            self._remove(link)
        self._quiet, self._ticked = 0.0, time.monotonic() - _TICK

    def wait(self, seconds: float) -> None:
        """Take in what has arrived, or arrives within `seconds`."""
        events = dict(self._poller.poll(int(seconds * 1000)))
        for link in list(self.links) if events else ():
            try:
                self._attend(link, events)
            except Unreachable as path:
                # Once, the server may just have been ending.
                self._unreachable += 1
                if self._unreachable < 3:
                    self._lose(link)
                    continue
                self._remove(link)
                raise LoaderError(
                    f"The server at {printable(link.address)} answers, but its socket "
                    f"{printable(path)} cannot be reached. Between containers, share that folder "
                    "too, or use tcp://. If it was deleted, start the server again."
                ) from None
            except Lost:
                self._lose(link)
            except LoaderError:
                self._remove(link)
                raise
        now = time.monotonic()
        if now - self._ticked >= _TICK:
            elapsed, self._ticked = min(now - self._ticked, 2 * _TICK), now
            self._tick(elapsed)
            self._quiet = self._quiet + elapsed if seconds else 0.0
            if self._quiet > self._timeout:
                self._quiet = 0.0
                raise LoaderError(
                    f"No sign of life for {self._timeout:g} s from the server at "
                    f"{printable(self._servers.name)}. {printable(self._servers.advice)}"
                )

    def _attend(self, link: Link, events: dict[object, int]) -> None:
        if link.wire.socket in events:
            was_open, delivered = link.greeting is not None, link.delivered
            link.read()
            self._quiet = 0.0
            if link.greeting is not None and not was_open:
                self._welcome(link, link.greeting)
            if link.delivered > delivered:
                self._patience.pop(link.address, None)
            while link.notices:
                self.say_once(printable(link.notices.pop()))
        elif link.lifeline is not None and link.lifeline.fileno() in events:
            raise Lost
        refusal = link.wire.refusal() if link.wire.monitor in events else None
        # From a server that once let us in, it is more likely a restart or a cut line.
        if refusal and link.address not in self._admitted_by:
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
        self._admitted_by.add(link.address)
        self._unreachable = 0
        if link.store_lock is not None:
            self._release_store()
            self._store = link.store_lock, Path(os.fsdecode(greeting["store"]))
            link.store_lock = None
        if greeting.get("probe"):
            self._probe = self._probe or (link.address, greeting["probe"])
            if greeting["probe"] != self._probe[1]:
                self.say_once(
                    f"Some servers render a probe differently from {printable(self._probe[0])}. "
                    "They have another CPU or library version, so a pixel may depend on the "
                    "server by a grey level."
                )

    def say_once(self, notice: str) -> None:
        if notice not in self._said and len(self._said) < 1000:
            self._said.add(notice)
            # No line of the trainer is to blame, so none is shown.
            warnings.warn_explicit(notice, UserWarning, "loader_client", 0)

    def _tick(self, elapsed: float) -> None:
        wanted = self._servers.addresses()
        for link in list(self.links):
            if link.address not in wanted and link.quiet >= _PING_SECONDS:
                self._remove(link)
                continue
            link.quiet += elapsed
            patience = self._patience.get(link.address, _PATIENCE)
            if link.quiet > patience and link.lifeline is None:
                # A large batch on a slow line looks like this too, so each try waits longer.
                self._patience[link.address] = min(2 * patience, max(self._timeout, _PATIENCE))
                if link.greeting is None:
                    self._patience[link.address] = min(2 * patience, 2 * _PATIENCE)
                self._lose(link)
            elif link.quiet - link.pinged > _PING_SECONDS:
                link.pinged = link.quiet
                link.wire.send({"type": "ping"})
        self._connect_missing()

    def _connect_missing(self) -> None:
        for address in self._servers.addresses():
            if all(link.address != address for link in self.links):
                self._add(address)

    def _add(self, address: str) -> None:
        wire = Wire(self._context, address, self._key_folder)
        spec = self.spec | {"shared": self.spec["shared"] and address.startswith("ipc://")}
        try:
            self.links.append(Link(wire, spec, self._allocate))
        except LoaderError:
            wire.close()
            raise
        for each in filter(None, (wire.socket, wire.monitor)):
            self._poller.register(each, _READ)

    def _lose(self, link: Link) -> None:
        self._remove(link)
        self.reconnects += link.greeting is not None
        self._servers.revive()
        self._connect_missing()

    def _remove(self, link: Link) -> None:
        self.links.remove(link)
        for each in (link.wire.socket, link.wire.monitor, link.lifeline and link.lifeline.fileno()):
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

    def _release_store(self) -> None:
        if self._store is not None:
            (descriptor, folder), self._store = self._store, None
            os.close(descriptor)
            if self.pid == os.getpid():
                places.sweep(folder)

    def disown(self) -> None:
        """In a forked child: hold nothing that would keep the parent's stream or store alive."""
        for link in self.links:
            link.disown()
        self._servers.disown()
        self._release_store()

    def close(self) -> None:
        _OPEN.discard(self)
        if self.pid == os.getpid() and not self._context.closed:
            self.reset()
            self._servers.close()
            self._release_store()
            self._context.term()


def _after_fork() -> None:
    for connection in list(_OPEN):
        with contextlib.suppress(OSError):
            connection.disown()


os.register_at_fork(after_in_child=_after_fork)
