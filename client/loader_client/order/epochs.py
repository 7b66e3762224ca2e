"""Which samples the next pass reads, from the settings, the ranks and the cursor."""

import copy
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

from loader_client.order import trainers
from loader_client.order.cursor import Cursor, Mark, State
from loader_client.order.permutations import Order, Step
from loader_client.order.samplers import UsersSampler, is_distributed
from loader_client.protocol.notices import Notices

# Ranks are compared at a pass's end, and at these steps, since a pass may be long or never end.
_COMPARED_AT = (2, 4, 32)


class Epochs:
    """A dataset's order over all its passes.

    `data` names the store, and `ranks` are the rank and the world size that the user gave, if any.
    """

    def __init__(
        self,
        order: Order,
        data: str,
        ranks: tuple[int | None, int | None],
        sampler: Iterable[int] | None,
        batches: Iterable[Sequence[int]] | None = None,
    ) -> None:
        self.settings, self.data, self._ranks = order, data, ranks
        self.cursor, self.is_batched = Cursor(order.seed), batches is not None
        given = batches if self.is_batched else sampler
        self.sampler = None if given is None else UsersSampler(given, self.is_batched, self.cursor)
        self._has_ranks = False

    def __copy__(self) -> "Epochs":
        """Return a copy that has its own cursor, and shares the user's sampler."""
        shared = self.settings, self.sampler and self.sampler.source
        return copy.deepcopy(self, {id(value): value for value in shared})

    def change(self, **settings: Any) -> None:
        self.settings = dataclasses.replace(self.settings, **settings)

    def order(self) -> Order:
        """Return the settings with the present seed and ranks, as one object until those change."""
        order = self.settings
        rank, world_size = order.rank, order.world_size
        # Trainers start their process group late, and may end it before their last look at us.
        if trainers.has_group() or not self._has_ranks:
            rank, world_size = trainers.ranks(*self._ranks)
            self._has_ranks = True
        if (order.rank, order.world_size, order.seed) != (rank, world_size, self.cursor.seed):
            self.change(rank=rank, world_size=world_size, seed=self.cursor.seed)
        return self.settings

    def length(self) -> int:
        """Return the batches in this rank's whole epoch."""
        order = self.order()
        if self.sampler is None:
            return order.length(order.count)
        if not isinstance(source := self.sampler.source, Sized):
            raise TypeError("This ZmqDataset has no length, because its sampler has none.")
        return len(source) if self.is_batched else order.length(len(source) * order.world_size)

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)
        if self.sampler:
            self.sampler.set_epoch(epoch)

    def description(self) -> State:
        """Return what must stay the same for an epoch to be resumed in its middle."""
        kind = "shuffled" if self.settings.shuffle else "listed"
        if self.sampler:
            name = "batch sampler" if self.is_batched else "sampler"
            kind = f"a {name} with world_size {self.order().world_size}"
        elif self.settings.cumulative_weights is not None:
            kind = "weighted"
        return {"num_samples": self.settings.count, "order": kind}

    def state(self) -> dict[str, object]:
        draw = self.sampler.draw_between_epochs(self.order().rank) if self.sampler else {}
        return self.cursor.state(self.description(), draw)

    def load(self, state: object) -> None:
        if self.sampler:
            self.sampler.follow()
        self.cursor.load(state, self.description())


class Course:
    """One pass's way through one epoch, from the cursor's position.

    `longest` is the size of a sampler's longest batch, as far as its batches are known.
    """

    def __init__(self, epochs: Epochs, notices: Notices) -> None:
        if sampler := epochs.sampler:
            sampler.follow()
        self.order, self._description = epochs.order(), epochs.description()
        mark, self.loads = epochs.cursor.mark, epochs.cursor.loads
        self.epoch, self.position = mark.coming
        self._notices, self._taken, self.longest, self.is_over = notices, 0, 0, False
        self._draw = mark.draw if mark.saved == mark.coming else {}
        if self.position and mark.order != self._description:
            notices.add(
                "The samples in use have changed since the state was loaded, so epoch "
                f"{self.epoch} starts anew. To go on in its middle, keep them until it ends."
            )
            self.position, self._draw = 0, {}
        self._sampled: Iterator[Step] | None = None
        # Ranks that split one permutation need one seed. Weighted samples are independent.
        is_split = self.order.shuffle and self.order.cumulative_weights is None
        seed: object = self.order.seed if is_split else None
        if sampler:
            self._sampled, self._draw, self.longest = sampler.read(
                self.order, self.epoch, self.position, self._draw, notices
            )
            if is_distributed(sampler.leader) and getattr(sampler.leader, "shuffle", False):
                seed = getattr(sampler.leader, "seed", None)
        self._peers = None
        if self.order.world_size > 1 and isinstance(seed, int):
            self._peers = trainers.Peers(f"{epochs.data}/{self.order.count}", seed, self.order)
            self._peers.announce(self.epoch, mark.saved if mark.saved != mark.coming else None)

    @property
    def has_begun(self) -> bool:
        return self._taken > 0

    @property
    def plan(self) -> object:
        """Passes with the same plan can use the batches that were fetched for each other."""
        return self.order if self._sampled is None else self

    def steps(self) -> Iterator[Step]:
        """Return the steps from `position` on. A sampler is read once, however often this runs."""
        if self._sampled is None:
            return self.order.endless(self.epoch, self.position)
        self._sampled, ahead = itertools.tee(self._sampled)
        return ahead

    def compare_ranks(self, step: Step) -> None:
        if self._peers and (step.last or self._taken + 1 in _COMPARED_AT):
            self._peers.compare(self.epoch, step.stop, self._notices)

    def advance(self, step: Step | None, mark: Mark) -> Mark:
        """Return the mark after this step. None stands for a loaded epoch that has nothing left."""
        coming = mark.coming if self.has_begun else (self.epoch + 1, 0)
        self._taken, self.is_over = self._taken + 1, step is None or step.last
        if step is None or step.last:
            return Mark(coming, coming)
        self.position, draw = step.stop, {}
        if self._sampled is not None:
            next(self._sampled)
            crc = zlib.crc32(step.indices.tobytes(), self._draw["crc"])
            draw = self._draw = {**self._draw, "crc": crc}
        return Mark((step.epoch, step.stop), coming, self._description, draw)


class SamplerView:
    """`ds.sampler`: this rank's numbers among the samples in use, for the next pass's epoch.

    With `sampler=`, all but `set_epoch` is that sampler's.
    """

    def __init__(self, set_epoch: Callable[[int], None], epochs: Epochs) -> None:
        self.set_epoch, self._epochs = set_epoch, epochs

    def __len__(self) -> int:
        if self._epochs.sampler:
            return len(self._epochs.sampler.leader)
        order = self._epochs.order()
        return -(-order.count // order.world_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[int]:
        if self._epochs.sampler:
            return iter(self._epochs.sampler.leader)
        order = dataclasses.replace(self._epochs.order(), part=None, drop_last=False)
        steps = order.steps(self._epochs.cursor.mark.coming[0], 0)
        return (number for step in steps for number in step.indices.tolist())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._epochs.sampler is None:
            raise AttributeError(f"ZmqDataset's sampler has no {name!r}.")
        return getattr(self._epochs.sampler.leader, name)
