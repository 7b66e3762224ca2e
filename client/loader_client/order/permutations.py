"""Which samples a rank asks for, and in which order. Nothing here talks to a server.

An epoch's order is a function of the position, so no epoch starts with a shuffle to wait for,
and resuming needs only a count. Saved `state_dict`s rely on these exact orders.
"""

import itertools
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from loader_client.order import gaps
from loader_client.protocol import hashing
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import PARTNERS, Gap

_SHUFFLE, _WEIGHTS, _PARTNERS = 1, 2, 7
_SORTED_UP_TO = 1 << 14
_BLOCK = 1 << 13


class Sampler(Protocol):
    """Gives one rank's sample numbers for an epoch, as torch's samplers do.

    Its `__len__`, `set_epoch`, `epoch` and `generator` are used where it has them.
    """

    def __iter__(self) -> Iterator[int]: ...


@dataclass(frozen=True)
class Step:
    """One batch of one rank. `start` and `stop` count positions over all ranks.

    `partners` has a row of further samples for each of `indices`, if the ops make mosaics.
    """

    epoch: int
    start: int
    stop: int
    positions: np.ndarray
    indices: np.ndarray
    is_padding: np.ndarray
    last: bool
    partners: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Order:
    """`part` holds the store's numbers of the `count` samples in use; None means all.

    A sampler must stay before `gap`.
    """

    count: int
    part: np.ndarray | None
    shuffle: bool
    cumulative_weights: np.ndarray | None
    seed: int
    batch_size: int
    drop_last: bool
    rank: int
    world_size: int
    has_partners: bool = False
    gap: Gap | None = None

    def length(self, sampler: Sized | None = None) -> int:
        """Steps in a whole epoch."""
        total = self.count if sampler is None else len(sampler) * self.world_size
        return -(-self._end(total, 0) // (self.batch_size * self.world_size))

    def _end(self, total: int, start: int) -> int:
        left = max(total - start, 0)
        if self.drop_last:
            return start + left - left % (self.batch_size * self.world_size)
        return start + left + -left % self.world_size

    def steps(self, epoch: int, start: int) -> Iterator[Step]:
        """The rest of an epoch from position `start`."""
        end = self._end(self.count, start)
        stride = self.batch_size * self.world_size
        block = stride * max(_BLOCK // self.batch_size, 1)
        for first in range(start, end, block):
            positions = np.arange(first + self.rank, min(first + block, end), self.world_size)
            indices = self.in_store(self._samples_at(epoch, positions % self.count))
            is_padding = positions >= self.count
            partners = self._partners_at(epoch, positions) if self.has_partners else None
            for number, at in enumerate(range(first, min(first + block, end), stride)):
                own = slice(number * self.batch_size, (number + 1) * self.batch_size)
                stop = min(at + stride, end)
                rows = positions[own], indices[own], is_padding[own]
                yield Step(
                    epoch, at, stop, *rows, stop == end, None if partners is None else partners[own]
                )

    def partner_draws(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """For each position, a number from 0 up to 1 for each partner."""
        places = positions[:, None] * PARTNERS + np.arange(PARTNERS)
        return _uniform(hashing.key(_PARTNERS, self.seed, epoch), places)

    def _partners_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Any of the samples in use, each as often as an epoch has it."""
        draws = self.partner_draws(epoch, positions)
        if (weights := self.cumulative_weights) is not None:
            return self.in_store(_weighted(weights, draws))
        return self.in_store((draws * self.count).astype(np.int64))

    def endless(self, epoch: int, start: int) -> Iterator[Step]:
        """That, and then every later epoch, so that requests run ahead across an epoch's end."""
        yield from self.steps(epoch, start)
        if self.length():
            for later in itertools.count(epoch + 1):
                yield from self.steps(later, 0)

    def sampled(
        self, sampler: Sampler, epoch: int, start: int
    ) -> tuple[np.ndarray, Iterator[Step]]:
        """The samples before `start` and the steps after it, as a torch sampler gives them.

        The sampler is read now if it has an end.
        """
        taken, numbers, size = start // self.world_size, iter(sampler), self.batch_size
        skipped = self.in_store(self.read(itertools.islice(numbers, taken)))
        if isinstance(sampler, Sized):
            whole = self.read(numbers)
            batches: Iterator[np.ndarray] = (
                whole[i : i + size] for i in range(0, len(whole), size)
            )
        else:
            batches = (self.read(itertools.islice(numbers, size)) for _ in itertools.count())
        return skipped, self._sampler_steps(batches, epoch, taken, is_distributed(sampler))

    def _sampler_steps(
        self, batches: Iterator[np.ndarray], epoch: int, taken: int, pads: bool
    ) -> Iterator[Step]:
        least = self.batch_size if self.drop_last else 1
        kept = itertools.takewhile(lambda batch: len(batch) >= least, batches)
        for batch, following in itertools.pairwise(itertools.chain(kept, [None])):
            assert batch is not None
            positions = np.arange(taken, taken + len(batch)) * self.world_size + self.rank
            start, taken = taken * self.world_size, taken + len(batch)
            is_padding = (positions >= self.count) & pads
            stop, indices = taken * self.world_size, self.in_store(batch)
            yield Step(epoch, start, stop, positions, indices, is_padding, following is None)

    def read(self, numbers: Iterable[int]) -> np.ndarray:
        return np.fromiter(map(self._sample_number, numbers), np.int64)

    def _sample_number(self, item: int) -> int:
        if not hasattr(item, "__index__"):
            raise LoaderError(
                f"The sampler gave a {type(item).__name__}, not a sample number. "
                "Pass a BatchSampler as batch_sampler=."
            )
        gaps.check(self.gap, "The sampler gave", item)
        if not 0 <= item < self.count:
            raise LoaderError(
                f"The sampler gave {item}, and there are {self.count} samples. "
                "Make it over range(ds.num_samples), which leaves out skipped samples."
            )
        return int(item)

    def in_store(self, numbers: np.ndarray) -> np.ndarray:
        return numbers if self.part is None else self.part[numbers].astype(np.int64)

    def _samples_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if self.cumulative_weights is not None:
            draws = _uniform(hashing.key(_WEIGHTS, self.seed, epoch), positions)
            return _weighted(self.cumulative_weights, draws)
        if self.shuffle:
            return permuted(positions, self.count, hashing.key(_SHUFFLE, self.seed, epoch))
        return positions


def _uniform(key: int, positions: np.ndarray) -> np.ndarray:
    return (hashing.hashed(key, positions) >> np.uint64(11)) * 2.0**-53


def _weighted(cumulative: np.ndarray, draws: np.ndarray) -> np.ndarray:
    return np.searchsorted(cumulative, draws * cumulative[-1], side="right")


def is_distributed(sampler: object) -> bool:
    return any(kind.__name__ == "DistributedSampler" for kind in type(sampler).__mro__)


def permuted(positions: np.ndarray, count: int, key: int) -> np.ndarray:
    """The entries at `positions` of the key's permutation of `range(count)`."""
    if count <= _SORTED_UP_TO:
        return np.argsort(hashing.hashed(key, np.arange(count)))[positions]
    # A Feistel network permutes the next power of two; what lands past the end goes round again.
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], (count - 1).bit_length(), key)
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, bits: int, key: int) -> np.ndarray:
    low_bits = bits // 2
    for round_number in range(6):
        high_bits = bits - low_bits
        low, high = values & np.uint64((1 << low_bits) - 1), values >> np.uint64(low_bits)
        high ^= hashing.hashed(hashing.key(key, round_number), low) >> np.uint64(64 - high_bits)
        values, low_bits = low << np.uint64(high_bits) | high, high_bits
    return values
