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
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import zmq

from loader_client.order.permutations import Step
from loader_client.protocol import limits, messages, shortages
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.fields import Schema
from loader_client.protocol.messages import Column, Error, Malformed, Open, Opened, Rendered, Reply
from loader_client.protocol.notices import Notices
from loader_client.transport.received import Layout, ReceivedBatch, check_texts, read_layout
from loader_client.transport.roster import Record
from loader_client.transport.slots import Slots

if TYPE_CHECKING:
    from loader_client.delivery.cuda import Upload

# Makes a buffer of so many bytes in pinned memory.
Allocate = Callable[[int], np.ndarray]

_NUMBERS = itertools.count(1)


class Lost(Exception):
    """The server has gone, or has forgotten this stream."""


class Unreachable(Lost):
    """The server answered, and its lifeline, whose path this holds, cannot be reached."""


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
    upload: "Upload | None" = None


class Link:
    """Owns its dealer, its lifeline and its slots. A link that is lost is replaced, never mended.

    If `is_governed`, the server sizes the window. `grant` is its word that we have yet to confirm.
    """

    def __init__(
        self,
        dealer: Dealer,
        request: Open,
        allocate: Allocate | None,
        record: Record,
        notices: Notices,
    ) -> None:
        self.dealer, self.address = dealer, dealer.address
        self._request, self._allocate = request, allocate
        self.record, self._notices = record, notices
        self.is_governed = self._was_idle = False
        self.grant: int | None = None
        self._asked_at = time.monotonic()
        self.greeting: Opened | None = None
        self.lifeline: socket.socket | None = None
        self.store: io.FileIO | None = None
        self.slots = Slots(0, 0, None)
        self.asks: dict[int, tuple[PendingBatch, int, float]] = {}
        self.answers: dict[int, Column | Error] = {}
        self.quiet = self.pinged = 0.0
        self.window, self.workers, self.delivered = 0, 1, 0
        self.seconds, self.delay = 0.0, math.inf
        self._schema = Schema()
        # Most batches are laid out like the one before, so the checks run once.
        self._last_layout: tuple[tuple[bytes, int, int] | None, Layout] = (None, [])
        dealer.send(request)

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
            messages.Render(
                id=number,
                slot=slot,
                seed=pending.seed,
                epoch=step.epoch,
                positions=step.positions.tobytes(),
                indices=step.indices.tobytes(),
                waited=waited,
                partners=msgspec.UNSET if step.partners is None else step.partners.tobytes(),
            )
        )

    def ask_column(self, name: str, indices: bytes) -> int:
        """The reply will stand in `answers` under the number returned."""
        number = next(_NUMBERS)
        self.dealer.send(messages.AskColumn(name=name, id=number, indices=indices))
        return number

    def read(self) -> None:
        """Take in the messages that have arrived. The socket must have one."""
        source = self.dealer.socket
        for _ in range(4 * limits.SLOTS):
            head = source.recv(copy=False)
            self.quiet = self.pinged = 0.0
            try:
                self._take(self._decode(head.bytes), head.more)
            except Malformed as error:
                raise LoaderError(
                    f"{printable(self.address)} broke the protocol. {error}"
                ) from None
            while head.more and source.getsockopt(zmq.RCVMORE):
                source.recv(copy=False)
            if not messages.has_more(source):
                return

    def _decode(self, data: bytes) -> Reply | None:
        """None stands for a type of reply that is newer than this client."""
        try:
            return messages.read_reply(data)
        except Malformed:
            envelope = messages.read_envelope(data)
            if envelope.type not in messages.REPLY_TYPES:
                return None
            if envelope.type == "opened":
                self._check_version(envelope.version)
            raise

    def _check_version(self, version: object) -> None:
        if version != messages.VERSION:
            mismatch = messages.other_release(messages.VERSION, version)
            raise LoaderError(f"{printable(self.address)}: {mismatch}") from None

    def _take(self, reply: Reply | None, has_frame: bool) -> None:
        if isinstance(reply, (Rendered, Error)) and reply.id in self.asks:
            self.record.ended = 0
            self._delivered(reply.id, reply, has_frame)
        elif isinstance(reply, Column | Error) and reply.id is not None:
            self.record.ended = 0
            self.answers = {reply.id: reply}
        elif isinstance(reply, Error):
            raise LoaderError(printable_lines(reply.error))
        elif isinstance(reply, Column):
            raise Malformed("its column answers no request")
        elif isinstance(reply, messages.Unknown):
            raise Lost
        elif isinstance(reply, Opened) and self.greeting is None:
            self._opened(reply)
        elif isinstance(reply, messages.ResizeWindow) and self.is_governed:
            self._resize(reply.window)
            self.grant = reply.grant

    def _resize(self, window: int) -> None:
        slots = self.slots
        self.window = max(min(window, slots.count - 1 if slots.memory else slots.count), 1)
        if self.is_governed:
            slots.limit = min(self.window + limits.HELD_SLOTS, slots.count)

    def confirm_window(self) -> None:
        if self.grant is not None and not self.slots.is_past_limit:
            self.dealer.send(messages.ConfirmWindow(grant=self.grant))
            self.grant = None

    def _opened(self, greeting: Opened) -> None:
        self._check_version(greeting.version)
        count, size, memory = greeting.slots, greeting.slot_bytes, None
        if self.address.startswith("ipc://"):
            with self._connect_lifeline(greeting) as ring:
                if greeting.shared and self._request.shared:
                    memory = mmap.mmap(ring.fileno(), count * size)
            if memory is None:
                self._notices.add(
                    f"The server at {printable(self.address)} shares no memory with us, so batches "
                    "come through its socket, at about a third of the speed. Shared memory needs "
                    "Linux, and a sandbox that allows memfd_create."
                )
        if greeting.shared and memory is None:
            raise Malformed("it offers memory that we did not ask for")
        self.slots = Slots(count, size, memory)
        self.is_governed = memory is not None and greeting.windows
        self._resize(greeting.window)
        self._schema = Schema(greeting.schema)
        self.workers, self.greeting = greeting.workers, greeting

    def _connect_lifeline(self, greeting: Opened) -> io.FileIO:
        """Take the store's descriptor, and return the ring's."""
        if not greeting.lifeline or not greeting.token:
            raise Malformed("it names no lifeline")
        self.lifeline = socket.socket(socket.AF_UNIX)
        self.lifeline.settimeout(10)
        try:
            self.lifeline.connect(greeting.lifeline)
            self.lifeline.sendall(greeting.token)
            self.store, ring = map(io.FileIO, socket.recv_fds(self.lifeline, 1, 2)[1])
        except (FileNotFoundError, PermissionError):
            raise Unreachable(os.fsdecode(greeting.lifeline)) from None
        except (OSError, ValueError):
            shortages.require(files=2)  # Descriptors that don't fit are dropped on the way.
            raise Lost from None
        os.set_inheritable(self.store.fileno(), False)
        return ring

    def _delivered(self, number: int, reply: Rendered | Error, has_frame: bool) -> None:
        pending, slot, asked_at = self.asks.pop(number)
        pending.links.remove(self)
        received, self._was_idle = None, False
        if not pending.is_settled:
            if isinstance(reply, Rendered):
                samples = len(pending.step.indices)
                received = pending.received = self._receive(reply, has_frame, samples, slot)
                self._learn(reply, time.monotonic() - asked_at)
            else:
                pending.error = printable_lines(reply.error)
        pending.is_settled = True
        if received is None or received.slots is None:
            self.slots.give_back(slot)

    def _receive(self, reply: Rendered, has_frame: bool, samples: int, slot: int) -> ReceivedBatch:
        assert self.greeting is not None
        level_terms, slots, size = self.greeting.affines, self.slots, reply.size
        described = reply.arrays, size, samples
        if described != self._last_layout[0]:
            self._last_layout = described, read_layout(*described, self._schema, len(level_terms))
        check_texts(reply.texts, samples, self._schema)
        contents = self._last_layout[1], reply.texts, level_terms, reply.changes
        if has_frame:
            data, is_pinned = self._read_frame(size)
            return ReceivedBatch(data, *contents, is_pinned=is_pinned)
        if not size:
            return ReceivedBatch(np.empty(0, np.uint8), *contents)
        if slots.memory is None or size > slots.size:
            raise Malformed("its bytes are neither in its slot nor in a frame")
        if not self.asks and not slots.has_any:
            # The last slot stays in use for requests, whatever the others hold.
            data = np.frombuffer(slots.memory, np.uint8, size, slot * slots.size)
            return ReceivedBatch(data.copy(), *contents)
        spare = slots.limit - self.window
        return ReceivedBatch(slots.view(slot, size), *contents, slots, slot, spare)

    def _read_frame(self, size: int) -> tuple[np.ndarray, bool]:
        """The frame's bytes, and whether they are pinned."""
        source = self.dealer.socket
        if self.slots.memory is not None:
            self._notices.add(
                "A batch was larger than its slot of shared memory, and came through the socket, "
                "which is slower. End the ops with one that gives every image the same size."
            )
        if self._allocate is not None and self.slots.memory is None and size:
            data, is_pinned = self._allocate(size), True
            length = source.recv_into(data.data)
        else:
            data, is_pinned = np.frombuffer(source.recv(copy=False).buffer, np.uint8), False
            length = len(data)
        if length != size:
            raise Malformed("its frame is not of the size that it states")
        return data, is_pinned

    def _learn(self, reply: Rendered, elapsed: float) -> None:
        """Keep enough requests in flight to cover the network's delay too."""
        assert self.greeting is not None
        self.record.delivered()
        for notice in reply.notices:
            self._notices.add(printable(notice))
        if reply.slow_step:
            self._notices.add(
                f"The Python step {printable(reply.slow_step)} takes most of the workers' time. If "
                "the trainer waits for data, see ds.steps() for why it is not native, and write "
                "the crop or resize before it.",
                topic="slow step",
            )
        seconds = min(max(reply.seconds, 1e-5), elapsed)
        if not seconds > 0:
            return
        self.delivered += 1
        self.seconds += (seconds - self.seconds) / min(self.delivered, 4)
        self.delay = min(self.delay, elapsed - seconds)
        if self.slots.memory is None and self._request.prefetch is None:
            # The least delay is that of an idle line, and a busy one takes longer.
            travelling = math.ceil(2 * self.delay * self.workers / self.seconds)
            self.window = min(self.greeting.window + travelling, self.slots.count)

    def disown(self) -> None:
        """Close our plain descriptors. A forked child does only this."""
        for each in (self.lifeline, self.store):
            if each is not None:
                each.close()
        self.lifeline = self.store = None

    def close(self) -> None:
        """Safe to repeat, wherever an earlier call was interrupted."""
        is_remote = self.greeting is not None and self.lifeline is None
        if not self.dealer.socket.closed:
            self.dealer.send(messages.Close())
        self.dealer.close(linger=100 if is_remote else 0)
        self.disown()
        for pending, *_ in self.asks.values():
            pending.links.discard(self)
        self.asks.clear()
        self.window = 0
