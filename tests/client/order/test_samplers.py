"""A user's sampler keeps its epoch, and resumes exactly or says that it cannot."""

import copy
import itertools
import json
import random

import pytest
import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from loader_client import LoaderError, ZmqDataset
from tests.support.data import PHOTO_OPS
from tests.support.servers import digest, digests, numbers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Rolling:
    """It keeps its epoch under a name of its own."""

    turn = 0

    def set_epoch(self, epoch):
        self.turn = epoch

    def __iter__(self):
        return ((at + self.turn) % 40 for at in range(40))


class Shuffling(list):
    def __iter__(self):
        return iter(random.sample(range(40), 40))


def order_of(sampler, epoch):
    twin = copy.copy(sampler)
    twin.set_epoch(epoch)
    return list(twin)


@pytest.mark.parametrize("make", [lambda: DistributedSampler(range(40), 1, 0), Rolling])
def test_the_epoch_that_was_set_last_holds_whoever_set_it(address, make):
    sampler = make()
    with ZmqDataset(address, PHOTO_OPS, sampler=sampler) as ds:
        for set_epoch, epoch in [
            (sampler.set_epoch, 0),
            (sampler.set_epoch, 0),
            (sampler.set_epoch, 7),
            (sampler.set_epoch, 7),
            (lambda _: None, 8),
            (ds.set_epoch, 2),
            (lambda epoch: (ds.set_epoch(9), sampler.set_epoch(epoch=epoch)), 2),
            (lambda epoch: (sampler.set_epoch(9), ds.set_epoch(epoch)), 5),
        ]:
            set_epoch(epoch)
            assert ds.state_dict()["epoch"] == epoch
            assert numbers(ds) == order_of(sampler, epoch)


def test_an_epoch_from_before_the_dataset_or_from_an_assignment_holds(address):
    sampler = DistributedSampler(range(40), 1, 0)
    sampler.set_epoch(7)
    before = dict(vars(sampler))
    with ZmqDataset(address, PHOTO_OPS, sampler=sampler) as ds:
        assert numbers(ds) == order_of(sampler, 7) and vars(sampler) == before
        sampler.epoch = 3
        assert numbers(ds) == order_of(sampler, 3)
        with copy.deepcopy(ds) as copied:
            assert numbers(copied) == order_of(sampler, 4)


def test_two_datasets_can_share_a_sampler(address):
    sampler = DistributedSampler(range(40), 1, 0)
    with (
        ZmqDataset(address, PHOTO_OPS, sampler=sampler) as one,
        ZmqDataset(address, PHOTO_OPS, sampler=sampler) as other,
    ):
        for epoch in range(3):
            assert numbers(one) == numbers(other) == order_of(sampler, epoch)


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda generator: RandomSampler(range(40), generator=generator),
        lambda generator: SubsetRandomSampler(range(40), generator),
        lambda generator: WeightedRandomSampler(range(40), 40, generator=generator),
    ],
)
def test_torchs_random_samplers_resume_exactly(address, make, has_generator):
    def dataset():
        sampler = make(torch.Generator().manual_seed(1) if has_generator else None)
        return ZmqDataset(address, PHOTO_OPS, batch_size=12, sampler=sampler)

    saved, run = [], []
    with dataset() as ds:
        for batch in itertools.chain(ds, ds, ds):
            run.append(digest(batch))
            torch.rand(1)
            saved.append((json.loads(json.dumps(ds.state_dict())), torch.get_rng_state()))
    for done, (state, generator) in enumerate(saved[:-1], 1):
        with dataset() as ds:
            torch.set_rng_state(generator)
            ds.load_state_dict(state)
            assert ds.state_dict() == state
            rest = []
            for batch in itertools.chain(*[ds] * (3 - state["epoch"])):
                rest.append(digest(batch))
                torch.rand(1)
        assert rest == run[done:]


@pytest.mark.parametrize("why", ["python's random", "another rank", "release 1"])
def test_a_resume_that_cannot_be_exact_says_so(address, why):
    sampler = Shuffling(range(40)) if why == "python's random" else RandomSampler(range(40))
    options = {"batch_size": 8, "sampler": sampler, "world_size": 2}
    with ZmqDataset(address, PHOTO_OPS, rank=0, **options) as ds:
        next(iter(ds))
        state = ds.state_dict()
    if why == "release 1":
        del state["draw"]
    with ZmqDataset(address, PHOTO_OPS, rank=int(why == "another rank"), **options) as ds:
        ds.load_state_dict(state)
        with pytest.warns(UserWarning, match="Epoch 0 cannot be resumed exactly"):
            assert len(list(ds)) == 4


def test_one_ranks_state_restores_a_distributed_sampler_on_another(address):
    def dataset(rank):
        sampler = DistributedSampler(range(40), 2, rank)
        return ZmqDataset(
            address, PHOTO_OPS, batch_size=8, sampler=sampler, rank=rank, world_size=2
        )

    with dataset(0) as first, dataset(1) as whole, dataset(1) as resumed:
        next(iter(first))
        resumed.load_state_dict(first.state_dict())
        assert digests(resumed) == digests(whole)[1:]


def test_a_damaged_draw_is_a_clear_error(address):
    with ZmqDataset(address, PHOTO_OPS, batch_size=8, sampler=RandomSampler(range(40))) as ds:
        next(iter(ds))
        state = ds.state_dict()
        for draw in (7, state["draw"] | {"torch": "AAAA"}, state["draw"] | {"torch": None}):
            with pytest.raises(LoaderError, match="damaged"):
                ds.load_state_dict(state | {"draw": draw})
                list(ds)


def test_a_sampler_may_ask_the_dataset(address):
    class OfOneClass:
        def __iter__(self):
            yield from (at for at in range(40) if ds.labels()[at] == 3)

    with ZmqDataset(address, PHOTO_OPS, batch_size=2, sampler=OfOneClass()) as ds:
        assert numbers(ds) == list(range(3, 40, 5))


def test_another_ranks_generator_gets_a_warning_between_epochs_too(address):
    def dataset(rank):
        sampler = RandomSampler(range(40), generator=torch.Generator().manual_seed(rank))
        return ZmqDataset(address, PHOTO_OPS, sampler=sampler, rank=rank, world_size=2)

    with dataset(0) as first, dataset(1) as resumed:
        list(first)
        resumed.load_state_dict(first.state_dict())
        with pytest.warns(UserWarning, match="Epoch 1 cannot be resumed exactly"):
            list(resumed)
