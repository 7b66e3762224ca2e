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
from typing import TypeVar

import numpy as np
import torch
from msgspec.structs import replace

from loader_client.delivery import drawing
from loader_client.delivery.batch import Assembled, assemble
from loader_client.delivery.cuda import Uploader, device_in_use
from loader_client.delivery.host import Host
from loader_client.delivery.info import Info, info_of
from loader_client.ops import Op
from loader_client.ops.contract import to_plain
from loader_client.order.epochs import Course
from loader_client.order.permutations import Step
from loader_client.protocol import limits, shortages, steps
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.messages import Malformed, Open, Opened, has_more
from loader_client.protocol.notices import Notices
from loader_client.recipes import depths, report, shipping
from loader_client.transport.connection import CLOSED, Connection, Fetcher
from loader_client.transport.servers import Servers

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
    """A dataset's connection and delivery, which one thread at a time uses under `lock`.

    After any exception the links are made anew, since Ctrl-C can strike between any two lines. A
    copy or a forked child makes a connection of its own. `greeting` and `info` are those of the
    last `open`, which must come before any other use.
    """

    greeting: Opened
    info: Info

    def __init__(self, servers: Servers, request: Open, device: torch.device) -> None:
        self._servers, self._request, self.notices = servers, request, Notices()
        self._device, self._first_index = device, device_in_use(device)
        self._fingerprint: str | None = None
        self._stream: Stream | None = None
        self._batches = self._samples = 0
        self._steps, self._is_closed = b"", False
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
        """Allocate through the present delivery, which changes with the images' type."""
        assert isinstance(self._delivery, Uploader)
        return self._delivery.allocate(size)

    def __getstate__(self) -> dict[str, object]:
        unshared = ("lock", "fetcher", "_janitor", "_delivery", "_steps_file")
        state = {name: value for name, value in vars(self).items() if name not in unshared}
        return state | {"_servers": copy.copy(self._servers)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def _run(self, action: Callable[..., T], *arguments: object) -> T:
        with self.lock:
            try:
                return action(self._connected(), *arguments)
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
            settings = self._servers, self._request, self.notices
            allocate = self._allocate_pinned if self._device.type == "cuda" else None
            self.fetcher = Fetcher(Connection(*settings, allocate, self._fingerprint))
        if self._is_broken:
            self.fetcher.drop()
            self.fetcher.connection.reset()
            self._is_broken = False
        return self.fetcher

    def _hold_steps(self, packed: bytes) -> None:
        before, self._steps = self._steps_file, packed
        self._steps_file = shipping.hold(packed) if packed else None
        if before is not None:
            before.close()
        if before is not None or packed:
            shipping.sweep()

    def open(self, chain: tuple[Op, ...], batch_size: int) -> Stream:
        """Open streams for these ops and their callables as they are now, unless those are open."""
        return self._run(self._open, chain, batch_size, shipping.packed(chain))

    def _open(self, fetcher: Fetcher, chain: tuple[Op, ...], size: int, packed: bytes) -> Stream:
        self._hold_steps(packed)
        digest = steps.digest_of(packed) if packed else ""
        request = replace(self._request, ops=to_plain(chain), batch_size=size, steps=digest)
        if request.keeps_type:
            request.dtype = "uint8" if report.ends_in_levels(chain) else "float32"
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
        depths.check(chain, self.greeting.schema, request.fields)
        return self._stream

    def as_written(self, chain: tuple[Op, ...]) -> list[int]:
        """Return the views whose native end runs in Python, if the greeting was for these ops."""
        return self.greeting.as_written if self._request.ops == to_plain(chain) else []

    def column(self, name: str) -> np.ndarray | None:
        """Return a whole number for each sample of the store, or None if it has no such column."""
        if (values := self._run(lambda fetcher: fetcher.connection.column(name))) is None:
            return None
        if not isinstance(values, bytes) or len(values) != 8 * self.greeting.count:
            raise Malformed(f"the server's {name} column is of the wrong size")
        return np.frombuffer(values, "<i8")

    def paths(self, indices: np.ndarray) -> list[str]:
        def ask(fetcher: Fetcher, some: np.ndarray) -> list[str]:
            values = fetcher.connection.column("paths", some.tobytes())
            if not isinstance(values, list) or len(values) != len(some):
                raise Malformed("the server's paths are not those asked for")
            return list(map(os.fsdecode, values))

        most = limits.PATHS_AT_ONCE
        pieces = (indices[start : start + most] for start in range(0, len(indices), most))
        return [path for piece in pieces for path in self._run(ask, piece)]

    def take(self, course: Course, stream: Stream) -> tuple[Step, Assembled] | None:
        """Return the course's next step and its batch, if it has one."""
        for other in _OWING - {self} if _OWING else ():
            other._tend(may_unpin=True)
        return self._run(self._take, course, stream)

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
        assert pending.received is not None
        tensors = self._delivery.finish(pending.received, pending.upload)
        is_padding = self._delivery.flags(pending.step.is_padding)
        batch = assemble(pending.received, tensors, is_padding, stream.request, stream.traits)
        # The slot must be free for the next request, unless the batch views it.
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

    def _watch(self) -> None:
        """Give slots back when asked, while the trainer is elsewhere, as in validation."""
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
                    for link in (links := self.fetcher.connection.links):
                        if link.is_governed and has_more(link.dealer.socket):
                            link.read()
                    self.fetcher.fit_windows(may_unpin)
                    owes = any(link.slots.is_past_limit and link.slots.pinned for link in links)
                    if owes and not may_unpin:
                        _OWING.add(self)
                    self._is_broken = False
        finally:
            self.lock.release()

    def stats(self) -> dict[str, float]:
        """Return the totals. They are flat, since trainers log each entry as a number."""
        fetcher = self.fetcher
        records = dict(fetcher.connection.records) if fetcher else {}
        stats = {
            "samples": self._samples,
            "batches": self._batches,
            "wait_seconds": fetcher.waited if fetcher else 0.0,
            "copied_batches": self._delivery.copies,
            "reconnects": fetcher.connection.reconnects if fetcher else 0,
            "lost_servers": sum(record.lost for record in records.values()),
            "refused_servers": sum(record.refused for record in records.values()),
        }
        for address, record in records.items() if len(records) > 1 else ():
            stats[f"{address} up"] = int(record.is_up)
            for name in ("batches", "lost", "refused"):
                stats[f"{address} {name}"] = getattr(record, name)
        return stats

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
