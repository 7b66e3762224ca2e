"""A user's sampler: the epoch that its user gives it, and the random numbers that it draws."""

import base64
import contextlib
import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from loader_client.order import trainers
from loader_client.order.cursor import Cursor
from loader_client.order.permutations import Order, Step
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.notices import Notices

_WATCHED: "weakref.WeakSet[UsersSampler]" = weakref.WeakSet()
_ours = threading.local()
_CURE = "Use shuffle=True or weights=, or a sampler whose order follows from set_epoch."


def _as_epoch(value: Any) -> int | None:
    is_whole = isinstance(value, int | np.integer)
    return int(value) if is_whole and 0 <= value <= 2**62 else None


def _report(sampler: object, epoch: Any) -> None:
    if not getattr(_ours, "is_calling", False):
        for each in list(_WATCHED):
            if each.sampler is sampler:
                each.adopt(epoch)


def _reporting(set_epoch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_epoch)
    def wrapper(sampler: object, *args: Any, **kwargs: Any) -> Any:
        result = set_epoch(sampler, *args, **kwargs)
        _report(sampler, args[0] if args else kwargs.get("epoch"))
        return result

    vars(wrapper)["reports_to_loader"] = True
    return wrapper


class UsersSampler:
    """Keeps the sampler's epoch and the dataset's the same, whichever of them the user sets.

    A call that repeats the epoch leaves no trace on the sampler, so `set_epoch` is wrapped. That
    is done on its class: a wrapper on the object would end up in its copies and checkpoints.
    """

    def __init__(self, sampler: Any, cursor: Cursor, seen: int | None = 0) -> None:
        self.sampler, self._cursor, self._seen = sampler, cursor, seen
        method = getattr(type(sampler), "set_epoch", None)
        is_plain = getattr(getattr(sampler, "set_epoch", None), "__self__", None) is sampler
        if method is not None and is_plain and not hasattr(method, "reports_to_loader"):
            with contextlib.suppress(TypeError):  # A class that is written in C.
                type(sampler).set_epoch = _reporting(method)
        _WATCHED.add(self)
        self.look()

    def __reduce__(self) -> Any:
        return UsersSampler, (self.sampler, self._cursor, self._seen)

    def _own_epoch(self) -> int | None:
        if not hasattr(self.sampler, "set_epoch"):
            return None
        return _as_epoch(getattr(self.sampler, "epoch", getattr(self.sampler, "_epoch", None)))

    def adopt(self, epoch: Any) -> None:
        self._seen = self._own_epoch()
        if (number := _as_epoch(epoch)) is not None:
            self._cursor.set_epoch(number)

    def look(self) -> None:
        """Adopt an epoch that was set before we had the sampler, or without `set_epoch`."""
        if (own := self._own_epoch()) != self._seen:
            self.adopt(own)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            try:
                _ours.is_calling = True
                self.sampler.set_epoch(epoch)
            finally:
                _ours.is_calling = False
            self._seen = self._own_epoch()

    def _generators(self) -> dict[str, torch.Generator]:
        own = getattr(self.sampler, "generator", None)
        generators = {"torch": torch.default_generator}
        return generators | ({"generator": own} if isinstance(own, torch.Generator) else {})

    def next_draw(self, rank: int) -> dict[str, Any] | None:
        """What a state keeps between epochs. torch's own generator is the trainer's to save."""
        own = self._generators().get("generator")
        return None if own is None else {"rank": rank, "generator": _state_of(own)}

    def read(
        self, order: Order, epoch: int, start: int, saved: dict[str, Any], notices: Notices
    ) -> tuple[Iterator[Step], dict[str, Any]]:
        """The epoch's steps from `start`, and their draw. `saved` is a loaded state's draw.

        A draw holds the states of the generators that reading advanced, and in `crc` a checksum
        of the samples so far, which tells whether a sampler has repeated itself.
        """
        self.set_epoch(epoch)
        generators, is_own = self._generators(), saved.get("rank") == order.rank
        with torch.random.fork_rng([], enabled=is_own and "torch" in saved):
            for name in generators.keys() & saved.keys() if is_own else ():
                _restore(generators[name], saved[name])
            before = {name: _state_of(each) for name, each in generators.items()}
            skipped, steps = order.sampled(self.sampler, epoch, start)
            used = {name: was for name, was in before.items() if was != _state_of(generators[name])}
        self._seen, crc = self._own_epoch(), zlib.crc32(skipped.tobytes())
        is_anothers = not is_own and "generator" in saved.keys() & used.keys()
        if is_anothers or start and (saved.get("crc") != crc if is_own else used):
            notices.add(
                f"Epoch {epoch} cannot be resumed exactly: the sampler gives another order than "
                f"when the state was saved, so some samples repeat and others are missed. {_CURE} "
                "With torch's random samplers, outside Lightning, let each rank keep its own state."
            )
        # Lightning saves no generator of torch's, and loads our state only in mid-epoch.
        is_unsaved = "torch" in used or used and not self._cursor.loads
        if is_unsaved and trainers.is_lightning_resuming():
            notices.add(
                "This run cannot be resumed exactly: Lightning has not restored the generator that "
                f"the sampler draws from, so the orders of earlier epochs may come again. {_CURE}"
            )
        return steps, used | {"rank": order.rank, "crc": crc}


def _state_of(generator: torch.Generator) -> str:
    return base64.b64encode(generator.get_state().numpy().tobytes()).decode()


def _restore(generator: torch.Generator, state: Any) -> None:
    try:
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    except (TypeError, ValueError, RuntimeError):
        raise LoaderError(
            'The loaded state is damaged: its "draw" holds no state of a generator. Delete that '
            "key to go on without it."
        ) from None
