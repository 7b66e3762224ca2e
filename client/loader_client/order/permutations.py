"""Which samples a rank asks for, and in which order. Nothing here talks to a server.

An epoch's order is a function of the position, so no epoch starts with a shuffle to wait for,
and resuming needs only a count. Saved `state_dict`s rely on these exact orders.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loader_client.protocol import hashing
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import PARTNERS, RENUMBER, Gap

_SHUFFLE, _WEIGHTS, _PARTNERS = 1, 2, 7
_SORTED_UP_TO = 1 << 14
_BLOCK = 1 << 13


@dataclass(frozen=True)
class Step:
    """One batch of one rank.

    `start` and `stop` count positions over all ranks, or batches under a batch sampler.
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
    """The settings that decide a rank's batches.

    `part` holds the store's numbers of the `count` samples in use, or is None for all of them.
    A sampler's numbers must stay below `gap`.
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

    def length(self, total: int) -> int:
        """Return the steps in an epoch that has `total` samples over all ranks."""
        return -(-self._end(total, 0) // (self.batch_size * self.world_size))

    def _end(self, total: int, start: int) -> int:
        left = max(total - start, 0)
        if self.drop_last:
            return start + left - left % (self.batch_size * self.world_size)
        return start + left + -left % self.world_size

    def steps(self, epoch: int, start: int) -> Iterator[Step]:
        """Yield the rest of an epoch from position `start`."""
        end, stride = self._end(self.count, start), self.batch_size * self.world_size
        block = stride * max(_BLOCK // self.batch_size, 1)
        for first in range(start, end, block):
            positions = np.arange(first + self.rank, min(first + block, end), self.world_size)
            indices = self.in_store(self._samples_at(epoch, positions % self.count))
            is_padding, partners = positions >= self.count, None
            if self.has_partners:
                partners = self.in_store(self._chosen_by(self.partner_draws(epoch, positions)))
            for number, begin in enumerate(range(first, min(first + block, end), stride)):
                rows = slice(number * self.batch_size, (number + 1) * self.batch_size)
                stop = min(begin + stride, end)
                columns = positions[rows], indices[rows], is_padding[rows]
                further = None if partners is None else partners[rows]
                yield Step(epoch, begin, stop, *columns, stop == end, further)

    def endless(self, epoch: int, start: int) -> Iterator[Step]:
        """Yield the rest of an epoch and all later ones, so that requests run ahead of its end."""
        yield from self.steps(epoch, start)
        if self.length(self.count):
            for later in itertools.count(epoch + 1):
                yield from self.steps(later, 0)

    def partner_draws(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return a random number from 0 up to 1 for each partner of each position."""
        places = positions[:, None] * PARTNERS + np.arange(PARTNERS)
        return _uniform(hashing.key(_PARTNERS, self.seed, epoch), places)

    def in_store(self, numbers: np.ndarray) -> np.ndarray:
        """Turn numbers among the samples in use into the store's numbers."""
        return numbers if self.part is None else self.part[numbers].astype(np.int64)

    def _chosen_by(self, draws: np.ndarray) -> np.ndarray:
        """Turn random numbers from 0 up to 1 into samples, by their weights if they have any."""
        if (weights := self.cumulative_weights) is None:
            return (draws * self.count).astype(np.int64)
        return np.searchsorted(weights, draws * weights[-1], side="right")

    def _samples_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if self.cumulative_weights is not None:
            return self._chosen_by(_uniform(hashing.key(_WEIGHTS, self.seed, epoch), positions))
        if self.shuffle:
            return permuted(positions, self.count, hashing.key(_SHUFFLE, self.seed, epoch))
        return positions


def check_gap(gap: Gap | None, subject: str, number: int) -> None:
    """Refuse a number at or past a skipped row, since the user may have counted that row."""
    if gap is not None and number >= gap.number:
        raise LoaderError(
            f"{subject} {number}, which may not be the row that you mean, because this one is "
            f"skipped and later samples move up:\n  {printable(gap.row, 800)}\nMend or remove "
            "it. If your numbers count without the skipped samples, as range(ds.num_samples) "
            f'does, pass --assume {RENUMBER}: server_args=["--assume", "{RENUMBER}"].'
        )


def _uniform(key: int, positions: np.ndarray) -> np.ndarray:
    return (hashing.hashed(key, positions) >> np.uint64(11)) * 2.0**-53


def permuted(positions: np.ndarray, count: int, key: int) -> np.ndarray:
    """Return the entries at `positions` of the key's permutation of `range(count)`."""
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
