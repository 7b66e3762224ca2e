"""One stream on one server: open it, ask for batches, and check what comes back."""

import io
import itertools
import math
import mmap
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import zmq

from loader_client.order.permutations import Step
from loader_client.protocol import limits, shortages, untyped
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.notices import Notices
from loader_client.protocol.untyped import Array, Message
from loader_client.transport.roster import Record
from loader_client.transport.slots import Slots

_NUMBERS = itertools.count(1)


class Lost(Exception):
    """The server has gone, or has forgotten this stream."""


class Unreachable(Lost):
    """The server answered, and its lifeline, whose path this holds, cannot be reached."""


@dataclass
class ReceivedBatch:
    """A batch as it arrived. `slots` is set if `data` views one, of which the trainer may keep
    `spare_slots` without narrowing the window. `is_pinned` says that `allocate` made `data`.
    """

    data: np.ndarray
    arrays: list[Array]
    affines: list[list[float]]
    slots: Slots | None = None
    slot: int = -1
    spare_slots: int = limits.HELD_SLOTS
    is_pinned: bool = False


@dataclass(eq=False)
class PendingBatch:
    """A step that is wanted. `links` have been asked for it; any one answer settles it."""

    step: Step
    seed: int
    links: set["Link"] = field(default_factory=set)
    asked_at: float = 0.0
    is_settled: bool = False
    received: ReceivedBatch | None = None
    error: str | None = None
    upload: Any = None


class Link:
    """Owns its dealer, its lifeline and its slots. A link that is lost is replaced, never mended.

    If `is_governed`, the server sizes the window. `grant` is its word that we have yet to confirm.
    """

    def __init__(
        self,
        dealer: Dealer,
        spec: Message,
        allocate: Callable[[int], np.ndarray] | None,
        record: Record,
        notices: Notices,
    ) -> None:
        self.dealer, self.address, self._spec, self._allocate = (
            dealer,
            dealer.address,
            spec,
            allocate,
        )
        self.record, self._notices = record, notices
        self.is_governed = self._was_idle = False
        self.grant: int | None = None
        self._asked_at = time.monotonic()
        self.greeting: Message | None = None
        self.lifeline: socket.socket | None = None
        self.store_lock: io.FileIO | None = None
        self.slots = Slots(0, 0, None)
        self.asks: dict[int, tuple[PendingBatch, int, float]] = {}
        self.answers: dict[int, Message] = {}
        self.quiet = self.pinged = 0.0
        self.window, self.workers, self.delivered = 0, 1, 0
        self.seconds, self.delay = 0.0, math.inf
        self._layout: tuple[Any, list[Array]] = (None, [])
        dealer.send(spec | {"type": "open"})

    @property
    def has_room(self) -> bool:
        return len(self.asks) < self.window and self.slots.has_room

    @property
    def may_be_forgotten(self) -> bool:
        """Whether we have asked for nothing for so long that a remote server drops the stream."""
        is_idle = time.monotonic() - self._asked_at > 0.9 * limits.FORGET_SECONDS
        return self.lifeline is None and (is_idle or self._was_idle)

    def wait_for_one_more(self) -> float:
        return (self.delay if self.delivered else 0) + (self.seconds + 1e-6) * (
            len(self.asks) / self.workers + 1
        )

    def ask(self, pending: PendingBatch, waited: float) -> None:
        step, number, slot = pending.step, next(_NUMBERS), self.slots.take()
        self._was_idle = self.may_be_forgotten
        pending.asked_at = self._asked_at = time.monotonic()
        self.asks[number] = pending, slot, pending.asked_at
        pending.links.add(self)
        self.dealer.send(
            {
                "type": "render",
                "id": number,
                "slot": slot,
                "seed": pending.seed,
                "epoch": step.epoch,
                "positions": step.positions.tobytes(),
                "indices": step.indices.tobytes(),
                "waited": waited,
            }
        )

    def query(self, request: Message) -> int:
        """The reply will stand in `answers` under the number returned."""
        number = next(_NUMBERS)
        self.dealer.send(request | {"id": number})
        return number

    def read(self) -> None:
        """Take in the messages that have arrived. The socket must have one."""
        source = self.dealer.socket
        for _ in range(4 * limits.SLOTS):
            head = source.recv(copy=False)
            self.quiet = self.pinged = 0.0
            try:
                self._take(untyped.unpack(head.bytes), head.more)
            except untyped.Malformed as error:
                raise LoaderError(
                    f"{printable(self.address)} broke the protocol. {error}"
                ) from None
            while head.more and source.getsockopt(zmq.RCVMORE):
                source.recv(copy=False)
            if not untyped.has_more(source):
                return

    def _take(self, message: Message, has_frame: bool) -> None:
        kind, number = message["type"], message.get("id")
        if kind == "unknown":
            raise Lost
        if kind == "opened" and self.greeting is None:
            self._opened(message)
        elif kind == "error" and number is None:
            raise LoaderError(printable_lines(message.get("error")))
        elif kind in ("batch", "error") and untyped.field(message, "id", int) in self.asks:
            self._delivered(message, has_frame)
        elif kind in ("column", "error"):
            self.answers = {untyped.field(message, "id", int): message}
        elif kind == "window" and self.is_governed:
            self._resize(untyped.bounded(message, "window", 1, limits.SLOTS))
            self.grant = untyped.field(message, "grant", int)

    def _resize(self, window: int) -> None:
        slots = self.slots
        self.window = max(min(window, slots.count - 1 if slots.memory else slots.count), 1)
        if self.is_governed:
            slots.limit = min(self.window + limits.HELD_SLOTS, slots.count)

    def confirm_window(self) -> None:
        if self.grant is not None and not self.slots.is_past_limit:
            self.dealer.send({"type": "window", "grant": self.grant})
            self.grant = None

    def _opened(self, message: Message) -> None:
        if message.get("version") != untyped.VERSION:
            raise LoaderError(
                f"{printable(self.address)} speaks protocol version "
                f"{printable(message.get('version'), 20)}, and this client version "
                f"{untyped.VERSION}. Upgrade the older one."
            )
        untyped.check_greeting(message)
        count, size, memory = message["slots"], message["slot_bytes"], None
        if self.address.startswith("ipc://"):
            with self._connect_lifeline(message) as ring:
                if message["shared"] and self._spec["shared"]:
                    memory = mmap.mmap(ring.fileno(), count * size)
            if memory is None:
                self._notices.add(
                    f"The server at {printable(self.address)} shares no memory with us, so batches "
                    "come through its socket, at about a third of the speed. Shared memory needs "
                    "Linux, a sandbox that allows memfd_create and, under conda's Python, a server "
                    "of release 2 or later."
                )
        if message["shared"] and memory is None:
            raise untyped.Malformed("it offers memory that we did not ask for")
        self.slots = Slots(count, size, memory)
        self.is_governed = memory is not None and message.get("windows") is True
        self._resize(message["window"])
        self.workers, self.greeting = message["workers"], message

    def _connect_lifeline(self, message: Message) -> io.FileIO:
        self.lifeline = socket.socket(socket.AF_UNIX)
        self.lifeline.settimeout(10)
        try:
            self.lifeline.connect(untyped.field(message, "lifeline", bytes))
            self.lifeline.sendall(untyped.field(message, "token", bytes))
            self.store_lock, ring = map(io.FileIO, socket.recv_fds(self.lifeline, 1, 2)[1])
        except (FileNotFoundError, PermissionError):
            raise Unreachable(os.fsdecode(message["lifeline"])) from None
        except (OSError, ValueError):
            shortages.require(files=2)  # Descriptors that don't fit are dropped on the way.
            raise Lost from None
        os.set_inheritable(self.store_lock.fileno(), False)
        return ring

    def _delivered(self, message: Message, has_frame: bool) -> None:
        pending, slot, asked_at = self.asks.pop(message["id"])
        pending.links.remove(self)
        received, self._was_idle = None, False
        if message["type"] == "batch" and not pending.is_settled:
            received = pending.received = self._received(message, has_frame, pending, slot)
            self._learn(message, time.monotonic() - asked_at)
        elif not pending.is_settled:
            pending.error = printable_lines(message.get("error"))
        pending.is_settled = True
        if received is None or received.slots is None:
            self.slots.give_back(slot)

    def _received(
        self, message: Message, has_frame: bool, pending: PendingBatch, slot: int
    ) -> ReceivedBatch:
        assert self.greeting is not None
        affines, source = self.greeting["affines"], self.dealer.socket
        size = untyped.bounded(message, "size", 0, limits.BATCH_BYTES)
        layout = untyped.field(message, "arrays", bytes), size, len(pending.step.indices)
        if layout != self._layout[0]:
            self._layout = layout, untyped.read_arrays(*layout, len(affines))
        arrays = self._layout[1]
        is_pinned = has_frame and self._allocate is not None and self.slots.memory is None
        if has_frame and self.slots.memory is not None:
            self._notices.add(
                "A batch was larger than its slot of shared memory, and came through the socket, "
                "which is slower. End the ops with one that gives every image the same size."
            )
        if is_pinned:
            assert self._allocate is not None
            data = self._allocate(size)
            length = source.recv_into(data.data) if size else len(source.recv())
        elif has_frame:
            data = np.frombuffer(source.recv(copy=False).buffer, np.uint8)
            length = len(data)
        elif self.slots.memory is not None and size <= self.slots.size:
            if not self.asks and not self.slots.has_any:
                # The last slot stays in use for requests, whatever the others hold.
                data = np.frombuffer(self.slots.memory, np.uint8, size, slot * self.slots.size)
                return ReceivedBatch(data.copy(), arrays, affines)
            spare = self.slots.limit - self.window
            return ReceivedBatch(
                self.slots.view(slot, size), arrays, affines, self.slots, slot, spare
            )
        else:
            length = -1
        if length != size:
            raise untyped.Malformed("its frame is not of the size that it states")
        return ReceivedBatch(data, arrays, affines, is_pinned=is_pinned)

    def _learn(self, message: Message, elapsed: float) -> None:
        """Keep enough requests in flight to cover the network's delay too."""
        assert self.greeting is not None
        self.record.delivered()
        for notice in untyped.field(message, "notices", list):
            self._notices.add(printable(notice))
        seconds = min(max(untyped.field(message, "seconds", float), 1e-5), elapsed)
        if not seconds > 0:
            return
        self.delivered += 1
        self.seconds += (seconds - self.seconds) / min(self.delivered, 4)
        self.delay = min(self.delay, elapsed - seconds)
        if self.slots.memory is None and self._spec["prefetch"] is None:
            # The least delay is that of an idle line, and a busy one takes longer.
            travelling = math.ceil(2 * self.delay * self.workers / self.seconds)
            self.window = min(self.greeting["window"] + travelling, self.slots.count)

    def disown(self) -> None:
        """Close our plain descriptors. A forked child does only this."""
        for each in (self.lifeline, self.store_lock):
            if each is not None:
                each.close()
        self.lifeline = self.store_lock = None

    def close(self) -> None:
        """Safe to repeat, wherever an earlier call was interrupted."""
        is_remote = self.greeting is not None and self.lifeline is None
        if not self.dealer.socket.closed:
            self.dealer.send({"type": "close"})
        self.dealer.close(linger=100 if is_remote else 0)
        self.disown()
        for pending, *_ in self.asks.values():
            pending.links.discard(self)
        self.asks.clear()
        self.window = 0
