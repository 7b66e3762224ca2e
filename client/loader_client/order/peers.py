"""Whether neighbouring ranks split the same order, told through the process group's store.

Nothing here waits for another rank, which may never come to read this data.
"""

import contextlib
import json
import os
from dataclasses import dataclass, field

import torch

from loader_client.order import trainers
from loader_client.order.permutations import Order
from loader_client.protocol.notices import Notices

_REMEMBERED = 64
_shares_parents_store = False


@dataclass
class _Reading:
    """What this process did with one data set. Its seeds are in the order of their first use.

    Both dicts go from "seed epoch" to a position: the furthest that was seen here, and that at
    which a pass was left, where the next one then took the next epoch without `set_epoch`.
    """

    seeds: list[int] = field(default_factory=list)
    reached: dict[str, int] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)


_READINGS: dict[str, _Reading] = {}


def _remember(positions: dict[str, int], key: str, position: int) -> None:
    positions[key] = max(position, positions.get(key, 0))
    if len(positions) > _REMEMBERED:
        del positions[next(iter(positions))]


class Peers:
    """The ranks beside ours, for one pass over `data` that is shuffled with `seed`."""

    def __init__(self, data: str, seed: int, order: Order) -> None:
        self._seed, self._rank, self._data = seed, order.rank, data
        self._others = sorted({(order.rank + side) % order.world_size for side in (-1, 1)})
        self._stride = order.batch_size * order.world_size
        self._prefix = f"loader-server/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{data}"

    def announce(self, epoch: int, left: tuple[int, int] | None) -> None:
        """A pass begins. `left` is the epoch and position of the last, if it was broken off."""
        ours = _READINGS.setdefault(self._data, _Reading())
        if self._seed not in ours.seeds and len(ours.seeds) < _REMEMBERED:
            ours.seeds.append(self._seed)
        for positions in (ours.reached, ours.left):
            for key in [key for key in positions if int(key.split()[1]) >= epoch]:
                del positions[key]  # These epochs come again.
        if left is not None:
            _remember(ours.left, f"{self._seed} {left[0]}", left[1])
        with contextlib.suppress(RuntimeError, AttributeError):
            if (store := _store()) is not None:
                store.set(f"{self._prefix}/{self._rank}", json.dumps([ours.seeds, ours.left]))

    def compare(self, epoch: int, position: int, notices: Notices) -> None:
        """We have read this far. Ranks that train in step have announced their pass by now."""
        ours = _READINGS.setdefault(self._data, _Reading())
        _remember(ours.reached, f"{self._seed} {epoch}", position)
        # The store's host may have left, and a warning is no reason to end a job.
        with contextlib.suppress(RuntimeError, AttributeError):
            if (store := _store()) is None:
                return
            for other in self._others:
                if store.check([key := f"{self._prefix}/{other}"]):
                    seeds, left = json.loads(store.get(key))
                    doubt = self._of_seeds(ours, other, seeds) or self._of_epochs(ours, other, left)
                    if doubt:
                        return notices.add(doubt)

    def _of_seeds(self, ours: _Reading, other: int, seeds: list[int]) -> str | None:
        unshared = [seed for seed in seeds if seed not in ours.seeds]
        is_behind = self._seed not in ours.seeds or len(seeds) <= ours.seeds.index(self._seed)
        if self._seed in seeds or is_behind or not unshared:
            return None
        return (
            f"Rank {self._rank} shuffles with seed {self._seed} and rank {other} with seed "
            f"{unshared[-1]}, so each epoch repeats some samples and misses others. Use one seed "
            "on every rank: each still gets its own samples and augmentations."
        )

    def _of_epochs(self, ours: _Reading, other: int, left: dict[str, int]) -> str | None:
        # Ranks that break off the same pass may be a step apart.
        if all(ours.reached.get(key, 0) <= at + self._stride for key, at in left.items()):
            return None
        return (
            f"Rank {other} left a pass that rank {self._rank} went on with, as a look at one batch "
            "does. They now split different epochs, so some samples repeat and others are missed. "
            "Call ds.set_epoch(epoch) on every rank before each pass."
        )


def _store() -> "torch.distributed.Store | None":
    if _shares_parents_store or not trainers.has_group():
        return None
    return torch.distributed.distributed_c10d._get_default_store()


def _after_fork() -> None:
    global _shares_parents_store
    _shares_parents_store = trainers.has_group()


os.register_at_fork(after_in_child=_after_fork)
