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
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import zmq

from loader_client.order.permutations import Step
from loader_client.protocol import limits, messages, paths, shortages
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.fields import Schema
from loader_client.protocol.messages import Column, Error, Malformed, Open, Opened, Rendered, Reply
from loader_client.protocol.notices import Notices
from loader_client.transport.received import Layout, ReceivedBatch, check_texts, read_layout
from loader_client.transport.slots import Slots

if TYPE_CHECKING:
    from loader_client.delivery.cuda import Upload

# It makes a buffer of so many bytes in pinned memory.
Allocate = Callable[[int], np.ndarray]

PING_SECONDS, _PATIENCE = 0.4, 2.0
_NUMBERS = itertools.count(1)


class Lost(Exception):
    """The server has gone or forgotten us. An argument names a lifeline that is out of reach."""


@dataclass
class ServerRecord:
    """What has become of one server, over all its links.

    `patience` is the silence that counts as a loss, and `refusal` is why the server is not used.
    `ended` counts the streams that it has ended since it last answered a request.
    """

    batches: int = 0
    lost: int = 0
    ended: int = 0
    refused: int = 0
    is_up: bool = False
    was_admitted: bool = False
    patience: float = _PATIENCE
    refusal: str | None = None
    retry_at: float = 0.0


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


def _is_private(address: str) -> bool:
    return address.startswith(f"ipc://{paths.runtime_folder()}/")


class Link:
    """A dealer, a lifeline and slots. A link that is lost is replaced, never mended.

    Attributes:
        sources: What to poll for this link.
        asks: Each request in flight by its id, with its slot and when it was sent.
        answer: The reply to `ask_column`, once it has come.
        is_governed: The server sizes the window.
        grant: The number of the server's last resizing, until we have confirmed it.
        quiet: The seconds since the server's last message.
    """

    def __init__(
        self, dealer: Dealer, allocate: Allocate | None, record: ServerRecord, notices: Notices
    ) -> None:
        self.dealer, self.address, self.record = dealer, dealer.address, record
        self._allocate, self._notices = allocate, notices
        self.sources: list[Any] = list(filter(None, (dealer.socket, dealer.monitor)))
        self.greeting: Opened | None = None
        self.lifeline: socket.socket | None = None
        self.store: io.FileIO | None = None
        self.slots = Slots(0, 0, None)
        self.asks: dict[int, tuple[PendingBatch, int, float]] = {}
        self.answer: Column | Error | None = None
        self.is_governed = self._was_idle = False
        self.grant: int | None = None
        self.quiet = self._pinged = 0.0
        self.window, self.workers, self._delivered = 0, 1, 0
        # How long a worker takes for a batch, and the least delay of the line.
        self._seconds, self._delay, self._asked_at = 0.0, math.inf, time.monotonic()
        # Most batches are laid out like the one before, so the checks run once.
        self._last_layout: tuple[tuple[bytes, int, int] | None, Layout] = (None, [])

    def open(self, request: Open) -> None:
        """Ask for a stream. Only a server on this machine can share memory."""
        self._request = request = msgspec.structs.replace(request)
        request.shared = request.windows = request.shared and self.address.startswith("ipc://")
        request.cores = sorted(os.sched_getaffinity(0)) if request.shared else []
        if request.steps and not _is_private(self.address):
            request.steps = ""  # The server then refuses them.
        self.dealer.send(request)

    @property
    def has_room(self) -> bool:
        return len(self.asks) < self.window and self.slots.has_room

    @property
    def may_be_forgotten(self) -> bool:
        """Whether we have asked for nothing for so long that a remote server drops the stream."""
        is_idle = time.monotonic() - self._asked_at > 0.9 * limits.FORGET_SECONDS
        return self.lifeline is None and (is_idle or self._was_idle)

    def wait_for_one_more(self) -> float:
        """Return the seconds after which one more request would probably be answered."""
        rounds = len(self.asks) / self.workers + 1
        return (self._delay if self._delivered else 0) + (self._seconds + 1e-6) * rounds

    def is_lost_after(self, elapsed: float, timeout: float) -> bool:
        """Count more silence, and ping the server. A lifeline tells of a loss by itself."""
        self.quiet += elapsed
        if self.quiet > self.record.patience and self.lifeline is None:
            # A large batch on a slow line looks like this too, so each try waits longer.
            most = 2 * _PATIENCE if self.greeting is None else max(timeout, _PATIENCE)
            self.record.patience = min(2 * self.record.patience, most)
            return True
        if self.quiet - self._pinged > PING_SECONDS:
            self._pinged = self.quiet
            self.dealer.send(messages.Ping())
        return False

    def ask(self, pending: PendingBatch, waited: float) -> None:
        step, number, slot = pending.step, next(_NUMBERS), self.slots.take()
        self._was_idle = self.may_be_forgotten
        pending.asked_at = self._asked_at = time.monotonic()
        self.asks[number] = pending, slot, pending.asked_at
        pending.links.add(self)
        request = messages.Render(
            id=number,
            slot=slot,
            seed=pending.seed,
            epoch=step.epoch,
            positions=step.positions.tobytes(),
            indices=step.indices.tobytes(),
            waited=waited,
            partners=msgspec.UNSET if step.partners is None else step.partners.tobytes(),
        )
        self.dealer.send(request)

    def ask_column(self, name: str, indices: bytes) -> None:
        self.answer = None
        self.dealer.send(messages.AskColumn(name=name, id=next(_NUMBERS), indices=indices))

    def read(self) -> None:
        """Take in the messages that have arrived. The socket must have one."""
        source = self.dealer.socket
        for _ in range(4 * limits.SLOTS):
            head = source.recv(copy=False)
            self.quiet = self._pinged = 0.0
            try:
                self._take(self._decode(head.bytes), head.more)
            except Malformed as error:
                server = printable(self.address)
                raise LoaderError(f"{server} broke the protocol. {error}") from None
            while head.more and source.getsockopt(zmq.RCVMORE):
                source.recv(copy=False)
            if not messages.has_more(source):
                return

    def _decode(self, data: bytes) -> Reply | None:
        """Return the reply, or None if its type is newer than this client."""
        if self.greeting is None:  # Another release's greeting may not even fit our type.
            envelope = messages.read_envelope(data)
            if envelope.type == "opened" and envelope.version != messages.VERSION:
                mismatch = messages.other_release(messages.VERSION, envelope.version)
                raise LoaderError(f"{printable(self.address)}: {mismatch}")
        try:
            return messages.read_reply(data)
        except Malformed:
            if messages.read_envelope(data).type in messages.REPLY_TYPES:
                raise
            return None

    def _take(self, reply: Reply | None, has_frame: bool) -> None:
        match reply:
            case Rendered() | Error() if reply.id in self.asks:
                self._answered(reply.id, reply, has_frame)
            case Column() | Error() if reply.id is not None:
                self.record.ended, self.answer = 0, reply
            case Error():
                raise LoaderError(printable_lines(reply.error))
            case Column():
                raise Malformed("its column answers no request")
            case messages.Unknown():
                raise Lost
            case Opened() if self.greeting is None:
                self._opened(reply)
            case messages.ResizeWindow() if self.is_governed:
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
        if memory is None:
            if greeting.shared:
                raise Malformed("it offers memory that we did not ask for")
            # Once glibc has freed so large a block, it keeps the frames' memory for the next ones.
            np.empty(31 << 20, np.uint8)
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
            raise Lost(os.fsdecode(greeting.lifeline)) from None
        except (OSError, ValueError):
            shortages.require(files=2)  # Descriptors that don't fit are dropped on the way.
            raise Lost from None
        self.sources.append(self.lifeline.fileno())
        os.set_inheritable(self.store.fileno(), False)
        return ring

    def _answered(self, number: int, reply: Rendered | Error, has_frame: bool) -> None:
        pending, slot, asked_at = self.asks.pop(number)
        pending.links.remove(self)
        received, self._was_idle, self.record.ended = None, False, 0
        if not pending.is_settled and isinstance(reply, Rendered):
            samples = len(pending.step.indices)
            received = pending.received = self._receive(reply, has_frame, samples, slot)
            self._learn(reply, time.monotonic() - asked_at)
        elif not pending.is_settled and isinstance(reply, Error):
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
            allocate = self._allocate if slots.memory is None and size else None
            return ReceivedBatch(self._frame(size, allocate), *contents, is_pinned=bool(allocate))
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

    def _frame(self, size: int, allocate: Allocate | None) -> np.ndarray:
        source = self.dealer.socket
        if self.slots.memory is not None:
            self._notices.add(
                "A batch was larger than its slot of shared memory, and came through the socket, "
                "which is slower. End the ops with one that gives every image the same size."
            )
        data = allocate(size) if allocate else np.frombuffer(source.recv(copy=False).buffer, "u1")
        length = source.recv_into(data.data) if allocate else len(data)
        if length != size:
            raise Malformed("its frame is not of the size that it states")
        return data

    def _learn(self, reply: Rendered, elapsed: float) -> None:
        """Pass on a reply's notices, and widen the window to cover the line's delay."""
        assert self.greeting is not None
        self.record.batches, self.record.patience = self.record.batches + 1, _PATIENCE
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
        self._delivered += 1
        self._seconds += (seconds - self._seconds) / min(self._delivered, 4)
        self._delay = min(self._delay, elapsed - seconds)
        if self.slots.memory is None and self._request.prefetch is None:
            # The least delay is that of an idle line, and a busy one takes longer.
            travelling = math.ceil(2 * self._delay * self.workers / self._seconds)
            self.window = min(self.greeting.window + travelling, self.slots.count)

    def disown(self) -> None:
        """Close our plain descriptors. A forked child does only this."""
        for opened in (self.lifeline, self.store):
            if opened is not None:
                opened.close()
        self.lifeline = self.store = None

    def close(self) -> None:
        """Close the link. This is safe to repeat, wherever an earlier call was interrupted."""
        is_remote = self.greeting is not None and self.lifeline is None
        if not self.dealer.socket.closed:
            self.dealer.send(messages.Close())
        self.dealer.close(linger=100 if is_remote else 0)
        self.disown()
        for pending, *_ in self.asks.values():
            pending.links.discard(self)
        self.asks.clear()
        self.window = 0
