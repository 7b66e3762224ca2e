"""A user's sampler: the epoch that its user gives it, and the random numbers that it uses."""

import contextlib
import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from loader_client.order import sampler_state, trainers
from loader_client.order.cursor import Cursor
from loader_client.order.permutations import Order, Sampler, Step
from loader_client.order.sampler_state import DEFAULT_GENERATOR, OWN_GENERATOR, SamplerState
from loader_client.protocol.integers import whole_number
from loader_client.protocol.notices import Notices

_WATCHED: "weakref.WeakSet[UsersSampler]" = weakref.WeakSet()
_ours = threading.local()
_REPORTS = "reports_to_loader"
_CURE = "Use shuffle=True or weights=, or a sampler whose order follows from set_epoch."


def _as_epoch(value: object) -> int | None:
    return whole_number(value, 0, 2**62)


def _report(sampler: object, epoch: object) -> None:
    if not getattr(_ours, "is_calling", False):
        for each in list(_WATCHED):
            if each.sampler is sampler:
                each.adopt(epoch)


def _reporting(set_epoch: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(set_epoch)
    def wrapper(sampler: object, *args: object, **kwargs: object) -> object:
        result = set_epoch(sampler, *args, **kwargs)
        _report(sampler, args[0] if args else kwargs.get("epoch"))
        return result

    vars(wrapper)[_REPORTS] = True
    return wrapper


class UsersSampler:
    """Keeps the sampler's epoch and the dataset's the same, whichever of them the user sets.

    A call that repeats the epoch leaves no trace on the sampler, so `set_epoch` is wrapped. That
    is done on its class: a wrapper on the object would end up in its copies and checkpoints.
    """

    def __init__(self, sampler: Sampler, cursor: Cursor, seen: int | None = 0) -> None:
        self.sampler, self._cursor, self._seen = sampler, cursor, seen
        kind = type(sampler)
        is_plain = getattr(getattr(sampler, "set_epoch", None), "__self__", None) is sampler
        if is_plain and hasattr(kind, "set_epoch") and not hasattr(kind.set_epoch, _REPORTS):
            with contextlib.suppress(TypeError):  # A class that is written in C.
                kind.set_epoch = _reporting(kind.set_epoch)
        _WATCHED.add(self)
        self.look()

    def __reduce__(self) -> tuple[type["UsersSampler"], tuple[Sampler, Cursor, int | None]]:
        return UsersSampler, (self.sampler, self._cursor, self._seen)

    def _own_epoch(self) -> int | None:
        if not hasattr(self.sampler, "set_epoch"):
            return None
        return _as_epoch(getattr(self.sampler, "epoch", getattr(self.sampler, "_epoch", None)))

    def adopt(self, epoch: object) -> None:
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
        generators = {DEFAULT_GENERATOR: torch.default_generator}
        return generators | ({OWN_GENERATOR: own} if isinstance(own, torch.Generator) else {})

    def state_between_epochs(self, rank: int) -> SamplerState | None:
        """It leaves out torch's default generator, which is the trainer's to save."""
        own = self._generators().get(OWN_GENERATOR)
        if own is None:
            return None
        return SamplerState(rank, {OWN_GENERATOR: sampler_state.encode(own)})

    def read(
        self,
        order: Order,
        epoch: int,
        start: int,
        saved: SamplerState | None,
        notices: Notices,
        draw: Callable[[], tuple[np.ndarray, Iterator[Step]]],
    ) -> tuple[Iterator[Step], SamplerState]:
        """The epoch's steps from `start`, and the state that repeats them. `saved` was loaded.

        `draw` iterates the sampler, as `Order.sampled` does.
        """
        self.set_epoch(epoch)
        saved, generators = saved or SamplerState(), self._generators()
        is_own = saved.rank == order.rank
        restored = saved.generators if is_own else {}
        with torch.random.fork_rng([], enabled=DEFAULT_GENERATOR in restored):
            for name in generators.keys() & restored.keys():
                sampler_state.restore(generators[name], restored[name])
            before = {name: sampler_state.encode(each) for name, each in generators.items()}
            skipped, steps = draw()
            after = {name: sampler_state.encode(each) for name, each in generators.items()}
        used = {name: state for name, state in before.items() if state != after[name]}
        self._seen, crc = self._own_epoch(), zlib.crc32(skipped.tobytes())
        is_anothers = not is_own and OWN_GENERATOR in saved.generators and OWN_GENERATOR in used
        if is_anothers or start and (saved.crc != crc if is_own else used):
            notices.add(
                f"Epoch {epoch} cannot be resumed exactly: the sampler gives another order than "
                f"when the state was saved, so some samples repeat and others are missed. {_CURE} "
                "With torch's random samplers, outside Lightning, let each rank keep its own state."
            )
        # Lightning saves no generator of torch's, and loads our state only in mid-epoch.
        is_unsaved = DEFAULT_GENERATOR in used or used and not self._cursor.loads
        if is_unsaved and trainers.is_lightning_resuming():
            notices.add(
                "This run cannot be resumed exactly: Lightning has not restored the generator that "
                f"the sampler draws from, so the orders of earlier epochs may come again. {_CURE}"
            )
        return steps, SamplerState(order.rank, used, crc)
