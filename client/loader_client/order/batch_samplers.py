"""A user's batch sampler, as steps.

Ranks' batches differ in length, so a step's `start` and `stop` count batches over all ranks.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from loader_client.order.permutations import Order, Step, is_distributed
from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable

# Of a sampler without a length, so many batches are read at once to size the slots.
_PEEKED = 16


def leader_of(batches: Any) -> Any:
    """The object that has its epoch and its generator. For a `BatchSampler`, that is inside."""
    if not isinstance(batches, Iterable) or isinstance(batches, Iterator):
        raise LoaderError(
            "batch_sampler must give its lists of sample numbers anew for each epoch, as a list or "
            f"a BatchSampler does. It is {printable(repr(batches), 60)}."
        )
    is_own = hasattr(batches, "set_epoch") or hasattr(batches, "generator")
    inner = getattr(batches, "sampler", None)
    return batches if is_own or inner is None else inner


def _numbers(batch: Any, order: Order) -> np.ndarray:
    batch = batch.tolist() if hasattr(batch, "tolist") else batch
    numbers = order.read(batch) if isinstance(batch, Iterable) else np.empty(0)
    if not 0 < len(numbers) <= limits.BATCH_SAMPLES:
        raise LoaderError(
            f"The batch_sampler gave {printable(repr(batch), 60)}, and a batch is a list of 1 to "
            f"{limits.BATCH_SAMPLES} sample numbers. Pass a sampler of single ones as sampler=."
        )
    return order.in_store(numbers)


def read(
    batches: Iterable[Sequence[int]], order: Order, epoch: int, start: int
) -> tuple[np.ndarray, Iterator[Step], int]:
    """As `Order.sampled`, and the length of the longest batch that was read."""
    world_size, pads = order.world_size, is_distributed(getattr(batches, "sampler", None))
    coming = (_numbers(batch, order) for batch in batches)
    skipped = np.concatenate(
        [np.empty(0, np.int64), *itertools.islice(coming, start // world_size)]
    )
    known = list(itertools.islice(coming, None if isinstance(batches, Sized) else _PEEKED))

    def steps(at: int, taken: int) -> Iterator[Step]:
        for batch, following in itertools.pairwise(itertools.chain(known, coming, [None])):
            assert batch is not None
            positions = np.arange(taken, taken + len(batch)) * world_size + order.rank
            is_padding = (positions >= order.count) & pads
            yield Step(epoch, at, at + world_size, positions, batch, is_padding, following is None)
            at, taken = at + world_size, taken + len(batch)

    return skipped, steps(start, len(skipped)), max(map(len, known), default=0)
