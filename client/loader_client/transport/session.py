"""A dataset's use of its servers, made safe for threads, forks, copies and Ctrl-C."""

import contextlib
import copy
import io
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import torch

from loader_client.delivery import drawing
from loader_client.delivery.assembly import Assembled, assemble
from loader_client.delivery.cuda import Uploader, device_in_use
from loader_client.delivery.host import Host
from loader_client.delivery.info import Info, info_of
from loader_client.ops import Op
from loader_client.ops.contract import to_plain
from loader_client.order.epochs import Course
from loader_client.order.permutations import Step
from loader_client.protocol import shortages, steps
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.messages import Malformed, Open, Opened
from loader_client.protocol.notices import Notices
from loader_client.recipes import report, shipping
from loader_client.transport import columns
from loader_client.transport.connection import CLOSED, Connection
from loader_client.transport.link import PendingBatch
from loader_client.transport.roster import Roster
from loader_client.transport.servers import Servers
from loader_client.transport.window import Fetcher

_AWAY_SECONDS = 0.1
_SESSIONS: "weakref.WeakSet[Session]" = weakref.WeakSet()
# Sessions whose trainer is away, and that owe their server slots which are pinned.
_OWING: set["Session"] = set()
# A forked child must neither use its parent's sockets and GPU memory, nor free them.
_INHERITED: list[object] = []

T = TypeVar("T")


@dataclass(frozen=True)
class Stream:
    """What the servers were asked for, the first answer, and what each view's numbers mean."""

    request: Open
    greeting: Opened
    traits: list[drawing.Traits]


class Session:
    """One thread at a time holds `lock`. After any exception, the links are made anew: Ctrl-C can
    strike between any two lines. A copy or a forked child makes a connection of its own.

    `greeting` and `info` are those of the last `open`, which must come before any other use.
    """

    greeting: Opened
    info: Info

    def __init__(
        self,
        servers: Servers,
        request: Open,
        timeout: float,
        keys: Path | None,
        device: torch.device,
    ) -> None:
        self._servers, self._request, self._timeout, self._keys = servers, request, timeout, keys
        self._device, self._first_index = device, device_in_use(device)
        self._fingerprint: str | None = None
        self.notices = Notices()
        self._stream: Stream | None = None
        self._batches = self._samples = 0
        self._steps = b""
        self._is_closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.lock = threading.RLock()
        self.fetcher: Fetcher | None = None
        self._janitor: threading.Thread | None = None
        self._steps_file: io.FileIO | None = None
        self._is_broken, self._used_at = False, 0.0
        self._delivery = self._delivery_for(self._request)
        _SESSIONS.add(self)

    def _delivery_for(self, request: Open) -> Host | Uploader:
        dtype, channels_last = getattr(torch, request.dtype), request.channels_last
        if self._device.type == "cuda":
            return Uploader(self._device, dtype, channels_last, self._first_index, self.notices)
        return Host(self._device, dtype, channels_last)

    def _allocate_pinned(self, size: int) -> np.ndarray:
        """The connection outlives a delivery, which is replaced when the images' type changes."""
        assert isinstance(self._delivery, Uploader)
        return self._delivery.allocate(size)

    def __getstate__(self) -> dict[str, object]:
        own = ("lock", "fetcher", "_janitor", "_delivery", "_steps_file")
        state = {name: value for name, value in vars(self).items() if name not in own}
        return state | {"_servers": copy.copy(self._servers)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def _run(self, action: Callable[[Fetcher], T]) -> T:
        with self.lock:
            try:
                return action(self._connected())
            except BaseException as error:
                self._is_broken = True
                if isinstance(error, Exception) and not isinstance(error, LoaderError):
                    if self._is_closed:  # By a signal handler, under our feet.
                        raise LoaderError(CLOSED) from None
                    if shortage := shortages.stated_by(error):
                        raise shortage from None
                raise
            finally:
                self._used_at = time.monotonic()

    def _connected(self) -> Fetcher:
        if self._is_closed:
            raise LoaderError(CLOSED)
        if self.fetcher is None:
            self._hold_steps(self._steps)
            settings = self._servers, self._request, self._timeout, self._keys
            allocate = self._allocate_pinned if self._device.type == "cuda" else None
            self.fetcher = Fetcher(Connection(*settings, allocate, self.notices, self._fingerprint))
        if self._is_broken:
            self.fetcher.drop()
            self.fetcher.connection.reset()
            self._is_broken = False
        return self.fetcher

    def open(self, chain: tuple[Op, ...], batch_size: int) -> Stream:
        """Have streams for these ops and this batch size, and for their callables as they are."""
        packed = shipping.packed(chain)
        return self._run(lambda fetcher: self._open(fetcher, chain, batch_size, packed))

    def _hold_steps(self, packed: bytes) -> None:
        before, self._steps = self._steps_file, packed
        self._steps_file = shipping.hold(packed) if packed else None
        if before is not None:
            before.close()
        if before is not None or packed:
            shipping.sweep()

    def _open(
        self, fetcher: Fetcher, chain: tuple[Op, ...], batch_size: int, packed: bytes
    ) -> Stream:
        self._hold_steps(packed)
        digest = steps.digest_of(packed) if packed else ""
        request = msgspec.structs.replace(
            self._request, ops=to_plain(chain), batch_size=batch_size, steps=digest
        )
        if request.keeps_type:
            dtype = "uint8" if report.ends_in_levels(chain) else "float32"
            request = msgspec.structs.replace(request, dtype=dtype)
        if self._stream is None or self._stream.request != request:
            self._stream = None
            fetcher.drop()
            greeting = fetcher.connection.open(request)
            if request.dtype != self._request.dtype:
                self._delivery.close()
                copies, self._delivery = self._delivery.copies, self._delivery_for(request)
                self._delivery.copies = copies
            self._request, self._fingerprint = request, greeting.fingerprint
            self.greeting, self.info = greeting, info_of(greeting)
            self._stream = Stream(request, greeting, drawing.traits_of(chain, greeting))
        return self._stream

    def as_written(self, chain: tuple[Op, ...]) -> list[int]:
        """As in the greeting, if that was for these ops."""
        return self.greeting.as_written if self._request.ops == to_plain(chain) else []

    def column(self, name: str) -> np.ndarray | None:
        """A whole number for each sample of the store, or None if it has no such column."""
        count = self.greeting.count
        return self._run(lambda fetcher: columns.numbers(fetcher.connection, name, count))

    def sizes(self) -> np.ndarray:
        """The height and the width of each sample of the store."""
        if (packed := self.column("size")) is None:
            raise Malformed("the server's size column is missing")
        return packed.view("<i4").reshape(-1, 2)[:, ::-1].astype(np.int64)

    def paths(self, indices: np.ndarray) -> list[str]:
        return self._run(lambda fetcher: columns.paths(fetcher.connection, indices))

    def take(self, course: Course, stream: Stream) -> tuple[Step, Assembled] | None:
        """The course's next step and its batch, if it has one."""
        for other in _OWING - {self} if _OWING else ():
            other._tend(may_unpin=True)
        return self._run(lambda fetcher: self._take(fetcher, course, stream))

    def _take(
        self, fetcher: Fetcher, course: Course, stream: Stream
    ) -> tuple[Step, Assembled] | None:
        if stream is not self._stream:
            raise LoaderError(
                "A later pass has changed the ops or the batch size, so this one cannot go on."
            )
        if not course.has_begun:
            self._delivery.bind()
        if not fetcher.expects(course.plan, course.epoch, course.position):
            fetcher.follow(course.plan, course.steps(), course.order.seed)
            if not fetcher.expects(course.plan, course.epoch, course.position):
                return None
        pending = fetcher.take()
        # The slot must be free for the next request, unless the batch views it.
        batch = self._deliver(pending, stream)
        pending.received = pending.upload = None
        fetcher.ask()
        if (ahead := fetcher.ready()) and ahead.received:
            ahead.upload = self._delivery.start(ahead.received)
        if self._janitor is None and any(link.is_governed for link in fetcher.connection.links):
            self._janitor = threading.Thread(target=self._watch, name="loader-client", daemon=True)
            with contextlib.suppress(RuntimeError):  # Without it, we only hold more slots.
                self._janitor.start()
        self._batches, self._samples = self._batches + 1, self._samples + len(pending.step.indices)
        return pending.step, batch

    def _deliver(self, pending: PendingBatch, stream: Stream) -> Assembled:
        received = pending.received
        assert received is not None
        tensors = self._delivery.finish(received, pending.upload)
        is_padding = self._delivery.flags(pending.step.is_padding)
        return assemble(received, tensors, is_padding, stream.request, stream.traits)

    def _watch(self) -> None:
        """The server may want slots back while the trainer is elsewhere, as in validation."""
        while not self._is_closed:
            time.sleep(_AWAY_SECONDS)
            if time.monotonic() - self._used_at > _AWAY_SECONDS:
                # A CUDA call from this thread would spoil a graph that the trainer is capturing.
                self._tend(may_unpin=False)

    def _tend(self, may_unpin: bool) -> None:
        if not self.lock.acquire(blocking=False):
            return
        try:
            _OWING.discard(self)
            if self.fetcher is not None and not self._is_broken and not self._is_closed:
                self._is_broken = True
                # Whatever is wrong will show again on new links, in the trainer's own call.
                with contextlib.suppress(Exception):
                    self.fetcher.connection.read_governed()
                    self.fetcher.fit_windows(may_unpin)
                    slots = [link.slots for link in self.fetcher.connection.links]
                    if not may_unpin and any(each.is_past_limit and each.pinned for each in slots):
                        _OWING.add(self)
                    self._is_broken = False
        finally:
            self.lock.release()

    def stats(self) -> dict[str, float]:
        fetcher = self.fetcher
        return {
            "samples": self._samples,
            "batches": self._batches,
            "wait_seconds": fetcher.waited if fetcher else 0.0,
            "copied_batches": self._delivery.copies,
            "reconnects": fetcher.connection.reconnects if fetcher else 0,
        } | (fetcher.connection.roster if fetcher else Roster(self.notices)).stats()

    def close(self) -> None:
        self._is_closed = True
        if self.fetcher is not None:
            self.fetcher.connection.is_closing = True
        with self.lock, contextlib.ExitStack() as stack:
            _OWING.discard(self)
            stack.callback(self._hold_steps, b"")
            if self.fetcher is not None:
                stack.callback(self.fetcher.connection.close)
                stack.callback(self.fetcher.drop)
            self._delivery.close()

    def _disown(self) -> None:
        _INHERITED.append((self.fetcher, self._delivery))
        if self.fetcher is not None:
            with contextlib.suppress(OSError):
                self.fetcher.connection.disown()
        self._start_afresh()


def _after_fork() -> None:
    _OWING.clear()
    for session in list(_SESSIONS):
        session._disown()


os.register_at_fork(after_in_child=_after_fork)
