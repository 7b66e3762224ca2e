"""A user's sampler or batch sampler: its epoch, its random numbers, and its samples as steps."""

import base64
import contextlib
import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, count, islice, pairwise, takewhile
from typing import Any

import numpy as np
import torch

from loader_client.order import trainers
from loader_client.order.cursor import Cursor, State
from loader_client.order.permutations import Order, Step, check_gap
from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.integers import whole_number
from loader_client.protocol.notices import Notices

# A state's names for torch's default generator, and for one that the sampler has itself.
_DEFAULT, _OWN = "torch", "generator"
# Of a batch sampler without a length, so many batches are read at once to size the slots.
_PEEKED = 16
# Under a sampler without a length, a mosaic's partners come from so many recent samples.
_RECENT = 1 << 14
_CURE = "Use shuffle=True or weights=, or a sampler whose order follows from set_epoch."
_WATCHED: "weakref.WeakSet[UsersSampler]" = weakref.WeakSet()
_thread = threading.local()


def _reporting(set_epoch: Callable[..., object]) -> Callable[..., object]:
    """Wrap a class's `set_epoch`, so that the user's calls also reach the sampler's datasets."""

    @functools.wraps(set_epoch)
    def wrapper(sampler: object, *args: object, **kwargs: object) -> object:
        result = set_epoch(sampler, *args, **kwargs)
        for watched in list(_WATCHED):
            if watched.leader is sampler and not getattr(_thread, "is_our_call", False):
                watched.adopt(args[0] if args else kwargs.get("epoch"))
        return result

    vars(wrapper)["reports_to_loader"] = True
    return wrapper


class UsersSampler:
    """Reads a sampler, and keeps its epoch and the dataset's the same, whichever the user sets.

    `leader` is the object that has the epoch and the generator: `source` itself, or the sampler
    inside a `BatchSampler`. `set_epoch` is wrapped, as a call that repeats the epoch could not be
    noticed otherwise. The wrapper is on the class, since one on the object would get pickled.
    """

    def __init__(self, source: Any, is_batched: bool, cursor: Cursor, seen: int | None = 0) -> None:
        if is_batched and (not isinstance(source, Iterable) or isinstance(source, Iterator)):
            raise LoaderError(
                "batch_sampler must give its lists of sample numbers anew for each epoch, as a "
                f"list or a BatchSampler does. It is {printable(repr(source), 60)}."
            )
        self.source, self._is_batched, self._cursor, self._seen = source, is_batched, cursor, seen
        inner = getattr(source, "sampler", None) if is_batched else None
        leads = inner is None or hasattr(source, "set_epoch") or hasattr(source, "generator")
        self.leader: Any = source if leads else inner
        kind: Any = type(self.leader)
        method = getattr(self.leader, "set_epoch", None)
        is_bound = getattr(method, "__self__", None) is self.leader
        if is_bound and not hasattr(method, "reports_to_loader"):
            with contextlib.suppress(TypeError, AttributeError):  # Its class may be written in C.
                kind.set_epoch = _reporting(kind.set_epoch)
        _WATCHED.add(self)
        self.follow()

    def __reduce__(self) -> tuple[Any, ...]:
        return UsersSampler, (self.source, self._is_batched, self._cursor, self._seen)

    def _epoch(self) -> int | None:
        epoch = getattr(self.leader, "epoch", getattr(self.leader, "_epoch", None))
        return whole_number(epoch, 0, 2**62) if hasattr(self.leader, "set_epoch") else None

    def adopt(self, epoch: object) -> None:
        self._seen = self._epoch()
        if (number := whole_number(epoch, 0, 2**62)) is not None:
            self._cursor.set_epoch(number)

    def follow(self) -> None:
        """Adopt an epoch that was set before we had the sampler, or without `set_epoch`."""
        if (epoch := self._epoch()) != self._seen:
            self.adopt(epoch)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.leader, "set_epoch"):
            try:
                _thread.is_our_call = True
                self.leader.set_epoch(epoch)
            finally:
                _thread.is_our_call = False
            self._seen = self._epoch()

    def _generators(self) -> dict[str, torch.Generator]:
        found = {_DEFAULT: torch.default_generator, _OWN: getattr(self.leader, "generator", None)}
        return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}

    def draw_between_epochs(self, rank: int) -> State:
        """Return the state of the sampler's own generator. torch's is the trainer's to save."""
        generator = self._generators().get(_OWN)
        return {_OWN: _encode(generator), "rank": rank} if generator else {}

    def read(
        self, order: Order, epoch: int, start: int, saved: State, notices: Notices
    ) -> tuple[Iterator[Step], State, int]:
        """Return the steps from `start`, the state that repeats them, and the longest batch's size.

        A state, such as the loaded one in `saved`, has each generator as it was before the sampler
        advanced it, the sampler's `rank`, and the `crc` of the epoch's samples so far.
        """
        self.set_epoch(epoch)
        generators, is_this_ranks = self._generators(), saved.get("rank") == order.rank
        restored = generators.keys() & saved.keys() if is_this_ranks else set()
        with torch.random.fork_rng([], enabled=_DEFAULT in restored):
            for name in restored:
                _restore(generators[name], saved[name])
            before = {name: _encode(generator) for name, generator in generators.items()}
            skipped, known, later = self._batches(order, start // order.world_size)
            used = {name: old for name, old in before.items() if old != _encode(generators[name])}
        self._seen, crc = self._epoch(), zlib.crc32(skipped.tobytes())
        is_another_ranks = not is_this_ranks and _OWN in saved and _OWN in used
        if is_another_ranks or start and (saved.get("crc") != crc if is_this_ranks else used):
            notices.add(
                f"Epoch {epoch} cannot be resumed exactly: the sampler gives another order than "
                f"when the state was saved, so some samples repeat and others are missed. {_CURE} "
                "With torch's random samplers, outside Lightning, let each rank keep its own state."
            )
        # Lightning saves no generator of torch's, and loads our state only in mid-epoch.
        is_unsaved = _DEFAULT in used or used and not self._cursor.loads
        if is_unsaved and trainers.is_lightning_resuming():
            notices.add(
                "This run cannot be resumed exactly: Lightning has not restored the generator that "
                f"the sampler draws from, so the orders of earlier epochs may come again. {_CURE}"
            )
        steps = self._steps(order, epoch, start, skipped, known, later)
        return steps, {**used, "rank": order.rank, "crc": crc}, max(map(len, known), default=0)

    def _batches(
        self, order: Order, skips: int
    ) -> tuple[np.ndarray, list[np.ndarray], Iterator[np.ndarray]]:
        """Return the samples of the first `skips` items, the batches read now, and later ones.

        A sampler that has a length is read whole, so that its random numbers are drawn now.
        """
        items = iter(self.source)
        later: Iterator[np.ndarray]
        if self._is_batched:
            later, ahead = (_batch_of(item, order) for item in items), _PEEKED
            skipped = np.concatenate([np.empty(0, np.int64), *islice(later, skips)])
        else:
            skipped = _numbers(islice(items, skips), order)
            chunks = (_numbers(islice(items, order.batch_size), order) for _ in count())
            least, ahead = order.batch_size if order.drop_last else 1, 0
            later = takewhile(lambda batch: len(batch) >= least, chunks)
        known = list(islice(later, None if isinstance(self.source, Sized) else ahead))
        return skipped, known, later

    def _steps(
        self,
        order: Order,
        epoch: int,
        start: int,
        skipped: np.ndarray,
        known: list[np.ndarray],
        later: Iterator[np.ndarray],
    ) -> Iterator[Step]:
        """Yield the batches as steps. A mosaic's partners are samples that the sampler yields."""
        has_end, taken = isinstance(self.source, Sized), len(skipped)
        pool = np.concatenate([skipped, *known]) if has_end and order.has_partners else skipped
        inner = getattr(self.source, "sampler", None) if self._is_batched else self.source
        for batch, following in pairwise(chain(known, later, [None])):
            assert batch is not None
            positions = np.arange(taken, taken + len(batch)) * order.world_size + order.rank
            is_padding, partners = (positions >= order.count) & is_distributed(inner), None
            if order.has_partners and has_end:
                partners = pool[(order.partner_draws(epoch, positions) * len(pool)).astype(int)]
            elif order.has_partners:
                # Each sample looks back from its own place, so the batch size changes nothing.
                pool = np.concatenate([pool[-_RECENT:], batch])
                places = np.arange(len(pool) - len(batch), len(pool))[:, None]
                back = order.partner_draws(epoch, positions) * np.minimum(places + 1, _RECENT)
                partners = pool[places - back.astype(int)]
            is_last = following is None
            stop = start + order.world_size * (1 if self._is_batched else len(batch))
            yield Step(epoch, start, stop, positions, batch, is_padding, is_last, partners)
            start, taken = stop, taken + len(batch)


def is_distributed(sampler: object) -> bool:
    return any(kind.__name__ == "DistributedSampler" for kind in type(sampler).__mro__)


def _numbers(items: Iterable[Any], order: Order) -> np.ndarray:
    """Check a sampler's numbers, and return them as the store's."""
    numbers = []
    for item in items:
        if not hasattr(item, "__index__"):
            raise LoaderError(
                f"The sampler gave a {type(item).__name__}, not a sample number. "
                "Pass a BatchSampler as batch_sampler=."
            )
        check_gap(order.gap, "The sampler gave", item)
        if not 0 <= item < order.count:
            raise LoaderError(
                f"The sampler gave {item}, and there are {order.count} samples. "
                "Make it over range(ds.num_samples), which leaves out skipped samples."
            )
        numbers.append(int(item))
    return order.in_store(np.array(numbers, np.int64))


def _batch_of(item: Any, order: Order) -> np.ndarray:
    item = item.tolist() if hasattr(item, "tolist") else item
    numbers = _numbers(item if isinstance(item, Iterable) else (), order)
    if not 0 < len(numbers) <= limits.BATCH_SAMPLES:
        raise LoaderError(
            f"The batch_sampler gave {printable(repr(item), 60)}, and a batch is a list of 1 to "
            f"{limits.BATCH_SAMPLES} sample numbers. Pass a sampler of single ones as sampler=."
        )
    return numbers


def _encode(generator: torch.Generator) -> str:
    return base64.b64encode(generator.get_state().numpy().tobytes()).decode()


def _restore(generator: torch.Generator, encoded: str) -> None:
    try:
        raw = bytearray(base64.b64decode(encoded))
        generator.set_state(torch.frombuffer(raw, dtype=torch.uint8))
    except (TypeError, ValueError, RuntimeError):
        raise LoaderError(
            'The loaded state is damaged: its "draw" holds no state of a generator. Delete that '
            "key to go on without it."
        ) from None
