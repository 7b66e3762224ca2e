"""`transform`, `indices` and `batch_size` can be assigned, and `sampler` read."""

import copy
import itertools

import pytest
from torch.utils.data import DistributedSampler
from torchvision.transforms import v2

from loader_client import LoaderError, ZmqDataset, ops
from tests.support.data import PHOTO_OPS
from tests.support.servers import digest, digests, numbers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("transform", [ops.RandomCrop(11)]),
        ("indices", [9, 4, 30, 4, 17]),
        ("indices", range(20, 40)),
        ("indices", None),
        ("batch_size", 3),
        ("batch_size", 17),
    ],
)
def test_an_assignment_takes_effect_from_the_next_pass(address, name, value):
    first = {"transform": PHOTO_OPS, "indices": range(20), "batch_size": 6, "shuffle": True}
    with (
        ZmqDataset(address, **first) as before,
        ZmqDataset(address, **first | {name: value}) as after,
        ZmqDataset(address, **first) as ds,
    ):
        running = iter(ds)
        seen = [digest(next(running))]
        setattr(ds, name, value)
        assert ds.state_dict()["num_samples"] == 20
        assert (len(ds), ds.num_samples) == (len(after), after.num_samples)
        assert ds.labels().tolist() == after.labels().tolist()
        assert seen + list(map(digest, running)) == digests(before)
        after.set_epoch(1)
        assert digests(ds, 2) == digests(after, 2)


def test_they_read_back_as_given_and_a_change_in_place_counts_or_fails(address):
    transform = v2.Compose([v2.CenterCrop(9)])
    with ZmqDataset(address, transform, batch_size=5, indices=[3, 1], drop_last=False) as ds:
        assert (ds.batch_size, ds.indices.tolist(), ds.drop_last) == (5, [3, 1], False)
        assert ds.transform is transform
        ds.transform.transforms[0].size = (12, 12)
        assert next(iter(ds))["image"].shape[-1] == 12
        with pytest.raises(ValueError, match="read-only"):
            ds.indices[0] = 7


def test_a_compose_that_is_changed_behind_our_back_gets_advice_that_works(address):
    transform = v2.Compose([v2.CenterCrop(9)])
    with ZmqDataset(address, transform) as ds:
        transform.transforms[0].size = (12, 12)
        with pytest.warns(match="ds.transform = transform"):
            assert next(iter(ds))["image"].shape[-1] == 9
        ds.transform = transform
        assert next(iter(ds))["image"].shape[-1] == 12


def test_a_list_that_is_changed_for_another_dataset_changes_nothing(address):
    chain = [ops.CenterCrop(20), ops.Resize(8)]
    with ZmqDataset(address, chain) as ds:
        chain.pop()
        assert next(iter(ds))["image"].shape[-1] == 8


def test_a_bad_assignment_is_an_error_and_changes_nothing(address):
    with ZmqDataset(address, PHOTO_OPS, indices=[1, 2], weights=[0, 1]) as ds:
        for name, value, words in [
            ("batch_size", 0, "batch_size must be"),
            ("indices", [40, 1], "indices holds 40"),
            ("indices", [], "no samples"),
            ("indices", [1, 2, 3], "weights has 2"),
            ("transform", ["flip"], "flip"),
        ]:
            with pytest.raises(LoaderError, match=words):
                setattr(ds, name, value)
        with pytest.warns(UserWarning, match="Assigning shuffle changes no batch"):
            ds.shuffle = True
        with pytest.warns(UserWarning, match="Call set_epoch"):
            ds.epoch = 4
        assert numbers(ds) == [2, 2]


def test_other_indices_after_a_load_start_the_epoch_anew_and_say_so(address):
    with ZmqDataset(address, PHOTO_OPS, batch_size=8) as ds:
        list(itertools.islice(ds, 2))
        ds.load_state_dict(ds.state_dict())
        ds.indices = range(20)
        with pytest.warns(UserWarning, match="epoch 0 starts anew"):
            assert numbers(ds) == list(range(20))


def test_a_shallow_copy_is_assigned_to_alone(address):
    with ZmqDataset(address, PHOTO_OPS) as ds:
        with copy.copy(ds) as other:
            other.indices, other.transform = [5], [ops.CenterCrop(4)]
            assert next(iter(other))["image"].shape == (1, 3, 4, 4)
        assert ds.state_dict()["epoch"] == 0 and next(iter(ds))["image"].shape == (40, 3, 32, 32)


def test_a_subclass_keeps_its_own_attributes_and_its_set_epoch(address):
    class Growing(ZmqDataset):
        def __init__(self, batch_size):
            self.batch_size, self.sampler_name, self.shuffle = batch_size, "mine", "never"
            super().__init__(address, PHOTO_OPS, batch_size=batch_size)

        def set_epoch(self, epoch):
            super().set_epoch(epoch)
            self.transform = [ops.CenterCrop(epoch)]

    with Growing(2) as ds:
        ds.sampler.set_epoch(5)
        assert next(iter(ds))["image"].shape == (2, 3, 5, 5) and ds.shuffle == "never"


@pytest.mark.parametrize("own", [False, True])
def test_the_samplers_set_epoch_is_the_datasets(address, own):
    order = {"sampler": DistributedSampler(range(40), 3, 1)} if own else {"shuffle": True}
    with ZmqDataset(address, PHOTO_OPS, batch_size=4, rank=1, world_size=3, **order) as ds:
        ds.set_epoch(4)
        wanted = digests(ds)
        ds.sampler.set_epoch(4)
        listed, batches = list(ds.sampler), list(ds)
        assert list(map(digest, batches)) == wanted
        assert listed == numbers(batches) and len(ds.sampler) == 14
        assert getattr(ds.sampler, "num_replicas", None) == (3 if own else None)
