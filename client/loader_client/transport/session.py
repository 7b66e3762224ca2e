"""A dataset's use of its servers, made safe for threads, forks, copies and Ctrl-C."""

import contextlib
import copy
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from loader_client.delivery.batch import Batch
from loader_client.delivery.cuda import Uploader, device_in_use
from loader_client.delivery.host import Host
from loader_client.ops._base import Op, to_plain
from loader_client.order.epochs import Course
from loader_client.order.permutations import Step
from loader_client.protocol import drawing, shortages, untyped
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.notices import Notices
from loader_client.protocol.untyped import Message
from loader_client.transport.connection import CLOSED, Connection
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
class Recipe:
    """What a stream was opened for, and what its batches' numbers mean."""

    spec: Message
    traits: list[drawing.Traits]


class Session:
    """One thread at a time holds `lock`. After any exception, the links are made anew: Ctrl-C can
    strike between any two lines. A copy or a forked child makes a connection of its own.
    """

    def __init__(
        self,
        servers: Servers,
        spec: Message,
        timeout: float,
        keys: Path | None,
        device: torch.device,
    ) -> None:
        self._servers, self._spec, self._timeout, self._keys = servers, spec, timeout, keys
        self._device, self._first_index = device, device_in_use(device)
        self.greeting: Message | None = None
        self.notices = Notices()
        self._recipe: Recipe | None = None
        self._batches = self._samples = 0
        self._is_closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.lock = threading.RLock()
        self.fetcher: Fetcher | None = None
        self._janitor: threading.Thread | None = None
        self._is_broken, self._used_at = False, 0.0
        dtype, channels_last = getattr(torch, self._spec["dtype"]), self._spec["channels_last"]
        self._delivery: Host | Uploader = (
            Uploader(self._device, dtype, channels_last, self._first_index, self.notices)
            if self._device.type == "cuda"
            else Host(self._device, dtype, channels_last)
        )
        _SESSIONS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        own = ("lock", "fetcher", "_janitor", "_delivery")
        state = {name: value for name, value in vars(self).items() if name not in own}
        return state | {"_servers": copy.copy(self._servers)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def _run(self, action: Callable[..., T], *arguments: Any) -> T:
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
            settings = self._servers, self._spec, self._timeout, self._keys
            self.fetcher = Fetcher(
                Connection(*settings, self._delivery.allocate, self.notices, self.greeting)
            )
        if self._is_broken:
            self.fetcher.drop()
            self.fetcher.connection.reset()
            self._is_broken = False
        return self.fetcher

    def specify(self, chain: tuple[Op, ...], batch_size: int) -> Recipe:
        """Have streams for these ops and this batch size."""
        return self._run(self._specify, chain, batch_size)

    def _specify(self, fetcher: Fetcher, chain: tuple[Op, ...], batch_size: int) -> Recipe:
        spec = self._spec | {"ops": to_plain(chain), "batch_size": batch_size}
        if self._recipe is None or self._recipe.spec != spec:
            self._recipe = None
            fetcher.drop()
            greeting = fetcher.connection.open(spec)
            self.greeting, self._spec = fetcher.connection.greeting, spec
            self._recipe = Recipe(spec, drawing.traits_of(chain, greeting))
        return self._recipe

    def query(self, request: Message) -> Message:
        return self._run(lambda fetcher: fetcher.connection.query(request))

    def take(self, course: Course, recipe: Recipe) -> tuple[Step | None, Any]:
        """The course's next step and its batch, or None twice."""
        for other in _OWING - {self} if _OWING else ():
            other._tend(may_unpin=True)
        return self._run(self._take, course, recipe)

    def _take(self, fetcher: Fetcher, course: Course, recipe: Recipe) -> tuple[Step | None, Any]:
        if recipe is not self._recipe:
            raise LoaderError(
                "A later pass has changed the ops or the batch size, so this one cannot go on."
            )
        if not course.has_begun:
            self._delivery.bind()
        if not fetcher.expects(course.plan, course.epoch, course.position):
            fetcher.follow(course.plan, course.steps(), course.order.seed)
            if not fetcher.expects(course.plan, course.epoch, course.position):
                return None, None
        pending = fetcher.take()
        assert pending.received is not None
        arrays, tensors = (
            pending.received.arrays,
            self._delivery.finish(pending.received, pending.upload),
        )
        pending.received = pending.upload = None
        fetcher.ask()
        if (ahead := fetcher.ready()) and ahead.received:
            ahead.upload = self._delivery.start(ahead.received)
        if self._janitor is None and any(link.is_governed for link in fetcher.connection.links):
            self._janitor = threading.Thread(target=self._watch, name="loader-client", daemon=True)
            with contextlib.suppress(RuntimeError):  # Without it, we only hold more slots.
                self._janitor.start()
        batch = _assembled(recipe, arrays, tensors, self._delivery.flags(pending.step.is_padding))
        self._batches, self._samples = self._batches + 1, self._samples + len(pending.step.indices)
        return pending.step, batch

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


def _assembled(
    recipe: Recipe,
    arrays: list[untyped.Array],
    tensors: list[torch.Tensor],
    is_padding: torch.Tensor,
) -> Any:
    batch = Batch()
    batch.traits = recipe.traits
    for array, tensor in zip(arrays, tensors, strict=True):
        if recipe.spec["channels_last"] and array.key in untyped.PIXEL_KEYS:
            tensor = tensor.permute(0, 3, 1, 2)
        if array.view < 0:
            batch[array.key] = tensor
        else:
            batch.setdefault(array.key, []).append(tensor)
    batch["is_padding"] = is_padding
    if (fields := recipe.spec["fields"]) is None:
        return batch
    if not batch.keys() >= set(fields):
        raise untyped.Malformed("the server's batch lacks a field")
    return tuple(batch[key] for key in fields)


def _after_fork() -> None:
    _OWING.clear()
    for session in list(_SESSIONS):
        session._disown()


os.register_at_fork(after_in_child=_after_fork)
