"""Which samples the next pass reads, from the settings, the ranks and the cursor."""

import copy
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TypedDict, Unpack

import numpy as np

from loader_client.order import batch_samplers, partners, trainers
from loader_client.order.cursor import Cursor, Mark, OrderDescription
from loader_client.order.peers import Peers
from loader_client.order.permutations import Order, Sampler, Step, is_distributed
from loader_client.order.sampler_state import SamplerState
from loader_client.order.samplers import UsersSampler
from loader_client.protocol.fields import Gap
from loader_client.protocol.notices import Notices

# Ranks are compared at a pass's end, and at these steps, since a pass may be long or never end.
_COMPARED_AT = (2, 4, 32)


class _Settings(TypedDict, total=False):
    """The fields of an `Order` that can change between passes."""

    count: int
    part: np.ndarray | None
    seed: int
    batch_size: int
    rank: int
    world_size: int
    has_partners: bool
    gap: Gap | None


@dataclasses.dataclass(eq=False)
class Course:
    """One pass's way through one epoch. `sampled` has a sampler's steps from `position` on.

    `longest` is the most samples in one of a batch sampler's batches, as far as they are known.
    """

    order: Order
    described: OrderDescription
    epoch: int
    position: int
    loads: int
    sampled: Iterator[Step] | None = None
    sampler_state: SamplerState | None = None
    peers: Peers | None = None
    taken: int = 0
    longest: int = 0
    is_over: bool = False

    @property
    def has_begun(self) -> bool:
        return self.taken > 0

    @property
    def plan(self) -> object:
        """Passes with the same plan can use the batches that were fetched for each other."""
        return self.order if self.sampled is None else self

    def steps(self) -> Iterator[Step]:
        if self.sampled is None:
            return self.order.endless(self.epoch, self.position)
        # A sampler is read once, however often the fetcher starts over.
        self.sampled, ahead = itertools.tee(self.sampled)
        return ahead

    def compare_ranks(self, step: Step, notices: Notices) -> None:
        if self.peers is not None and (step.last or self.taken + 1 in _COMPARED_AT):
            self.peers.compare(self.epoch, step.stop, notices)

    def advance(self, step: Step | None, mark: Mark) -> Mark:
        """The mark after this step. None stands for a loaded epoch that has nothing left."""
        coming = mark.coming if self.has_begun else (self.epoch + 1, 0)
        self.taken, self.is_over = self.taken + 1, step is None or step.last
        if step is None or step.last:
            return Mark(coming, coming)
        self.position = step.stop
        if self.sampled is not None and self.sampler_state is not None:
            next(self.sampled)
            crc = zlib.crc32(step.indices.tobytes(), self.sampler_state.crc or 0)
            self.sampler_state = dataclasses.replace(self.sampler_state, crc=crc)
        return Mark((step.epoch, step.stop), coming, self.described, self.sampler_state)


class Epochs:
    """`data` names the store. `ranks` are the rank and world size given, each of them or None."""

    def __init__(
        self,
        order: Order,
        data: str,
        ranks: tuple[int | None, int | None],
        sampler: Sampler | None,
        batches: Iterable[Sequence[int]] | None = None,
    ) -> None:
        self.cursor = Cursor(order.seed)
        self.settings, self._data, self._ranks = order, data, ranks
        self._batches, self.is_batched = batches, batches is not None
        sampler = sampler if batches is None else batch_samplers.leader_of(batches)
        self.sampler = None if sampler is None else UsersSampler(sampler, self.cursor)
        self._has_ranks = False

    def __copy__(self) -> "Epochs":
        """A copy has its own cursor, and shares the user's sampler."""
        users = self.sampler and self.sampler.sampler
        return copy.deepcopy(
            self, {id(each): each for each in (self.settings, users, self._batches)}
        )

    def change(self, **settings: Unpack[_Settings]) -> None:
        self.settings = dataclasses.replace(self.settings, **settings)

    def order(self) -> Order:
        """The settings with the present seed and ranks. It is the same object until one changes.

        Trainers start their process group late, and may end it before their last look at us.
        """
        order = self.settings
        rank, world_size = order.rank, order.world_size
        if trainers.has_group() or not self._has_ranks:
            rank, world_size = trainers.ranks(*self._ranks)
            self._has_ranks = True
        if (order.rank, order.world_size, order.seed) != (rank, world_size, self.cursor.seed):
            self.change(rank=rank, world_size=world_size, seed=self.cursor.seed)
        return self.settings

    def length(self) -> int:
        if self.sampler is None:
            return self.order().length()
        users = self._batches if self.is_batched else self.sampler.sampler
        if not isinstance(users, Sized):
            raise TypeError("This ZmqDataset has no length, because its sampler has none.")
        return len(users) if self.is_batched else self.order().length(users)

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)
        if self.sampler is not None:
            self.sampler.set_epoch(epoch)

    def _described(self) -> OrderDescription:
        kind = "shuffled" if self.settings.shuffle else "listed"
        if self.settings.cumulative_weights is not None:
            kind = "weighted"
        if self.sampler is not None:
            kind = (
                f"a {'batch ' * self.is_batched}sampler with world_size {self.order().world_size}"
            )
        return OrderDescription(self.settings.count, kind)

    def state(self) -> dict[str, object]:
        sampler = self.sampler.state_between_epochs(self.order().rank) if self.sampler else None
        return self.cursor.state(self._described(), sampler)

    def load(self, state: object) -> None:
        if self.sampler is not None:
            self.sampler.look()
        self.cursor.load(state, self._described())

    def begin(self, notices: Notices) -> Course:
        if self.sampler is not None:
            self.sampler.look()
        order, described, mark = self.order(), self._described(), self.cursor.mark
        epoch, start = mark.coming
        saved = mark.sampler if mark.saved == mark.coming else None
        if start and mark.order != described:
            notices.add(
                f"The samples in use have changed since the state was loaded, so epoch {epoch} "
                "starts anew. To go on in its middle, keep them as they were until it ends."
            )
            start, saved = 0, None
        course = Course(order, described, epoch, start, self.cursor.loads)
        if self.sampler is not None:
            course.sampled, course.sampler_state = self.sampler.read(
                order, epoch, start, saved, notices, functools.partial(self._read, course)
            )
        if order.world_size > 1 and isinstance(seed := self._shared_seed(order), int):
            course.peers = Peers(f"{self._data}/{order.count}", seed, order)
            course.peers.announce(epoch, mark.saved if mark.saved != mark.coming else None)
        return course

    def _read(self, course: Course) -> tuple[np.ndarray, Iterator[Step]]:
        assert self.sampler is not None
        order, place = course.order, (course.epoch, course.position)
        if self._batches is None:
            skipped, steps = order.sampled(self.sampler.sampler, *place)
        else:
            skipped, steps, course.longest = batch_samplers.read(self._batches, order, *place)
        if order.has_partners:
            has_end = isinstance(self._batches if self.is_batched else self.sampler.sampler, Sized)
            steps = partners.added(steps, skipped, order, has_end)
        return skipped, steps

    def _shared_seed(self, order: Order) -> object:
        """Ranks that split one permutation need one seed. Weighted samples are independent."""
        users = self.sampler and self.sampler.sampler
        if is_distributed(users) and getattr(users, "shuffle", False):
            return getattr(users, "seed", None)
        return order.seed if order.shuffle and order.cumulative_weights is None else None
