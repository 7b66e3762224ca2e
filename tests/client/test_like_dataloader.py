"""`ImageFolder`, `batch_sampler=`, and what else training loops bring from a `DataLoader`."""

import json

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from loader_client import LoaderError, ZmqDataset, ops
from tests.support import data, servers

CROP = ops.RandomResizedCrop(8)


@pytest.fixture
def folder(tmp_path):
    for at, name in enumerate(["10", "9", "b, c", "9", "10"]):
        data.save(tmp_path / f"images/{name}/{at}.png", data.picture(at, 20 + at, 30))
    return ImageFolder(tmp_path / "images", v2.CenterCrop(9))


def test_an_image_folder_gives_its_files_classes_and_transform(folder, recwarn):
    del folder.samples[1]
    with ZmqDataset(folder) as ds:
        (batch,) = ds
        assert ds.info.classes == ds.dataset.classes == ["10", "9", "b, c"]
        assert ds.paths(batch["index"]) == [path for path, _ in folder.samples]
        assert batch["label"].tolist() == ds.dataset.targets == [0, 1, 1, 2]
        assert batch["image"].shape == (4, 3, 9, 9) and ds.dataset.root == folder.root
        assert ds.sizes().tolist() == [[30, 20], [30, 21], [30, 23], [30, 22]]
    assert not recwarn


def test_samples_are_those_in_use(folder):
    with ZmqDataset(folder, indices=[4, 0, 2]) as ds:
        assert ds.dataset.samples == ds.dataset.imgs == [folder.samples[at] for at in (4, 0, 2)]


def test_a_dataset_that_would_be_misread_is_refused(folder):
    class Indexed(ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index), index

    others = TensorDataset(torch.zeros(3)), Subset(folder, [0]), Indexed(folder.root)
    for source in (*others, ImageFolder(folder.root, loader=lambda path: path)):
        with pytest.raises(LoaderError, match=r"(?s)import DataLoader.*build_store\(dataset"):
            ZmqDataset(source)
    with pytest.raises(LoaderError, match="target_transform"):
        ZmqDataset(ImageFolder(folder.root, target_transform=abs))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("num_workers", "--workers"),
        ("pin_memory", "device="),
        ("collate_fn", "fields="),
        ("persistent_workers", "always"),
    ],
)
def test_a_dataloaders_own_arguments_get_advice(address, name, words):
    with pytest.raises(LoaderError, match=f"takes no {name}.*{words}"):
        ZmqDataset(address, **{name: 1})
    with pytest.raises(TypeError, match="shufle"):
        ZmqDataset(address, shufle=True)


def test_batches_are_taken_as_given_and_sizes_are_of_the_samples_in_use(address):
    batches = [[3], torch.tensor([0, 1, 2, 2, 1]), (4, 0)]
    with ZmqDataset(address, CROP, batch_sampler=batches, indices=range(10, 15)) as ds:
        assert len(ds) == 3 and len(ds.dataset) == 5 and ds.batch_size is None
        assert ds.batch_sampler is batches
        assert [each["index"].tolist() for each in ds] == [[13], [10, 11, 12, 12, 11], [14, 10]]
        batches[0] = [0] * 99
        assert [len(each["image"]) for each in ds] == [99, 5, 2]
        assert ds.sizes().tolist() == [[60 + at % 4 * 13, 80 + at % 9 * 5] for at in range(10, 15)]


def test_a_batch_sampler_without_an_end_may_grow_past_its_slots(address):
    class Growing:
        def __iter__(self):
            return ([at % 40] * (1 + 99 * (at == 20)) for at in range(10**9))

    with ZmqDataset(address, CROP, batch_sampler=Growing()) as ds, pytest.warns(match="its slot"):
        lengths = [len(batch["image"]) for batch, _ in zip(ds, range(22), strict=False)]
    assert lengths == [1] * 20 + [100, 1]


@pytest.mark.parametrize("kind", ["distributed", "random"])
def test_a_batch_sampler_follows_the_epoch_and_resumes(address, kind):
    def make():
        inner = (
            DistributedSampler(range(40), 2, 1)
            if kind == "distributed"
            else RandomSampler(range(40))
        )
        return ZmqDataset(
            address, CROP, batch_sampler=BatchSampler(inner, 3, False), rank=1, world_size=2
        )

    with make() as ds, make() as resumed:
        first, batches = servers.numbers(ds), iter(ds)
        begun = [next(batches), next(batches)]
        state, rest = json.loads(json.dumps(ds.state_dict())), list(batches)
        assert servers.numbers(begun + rest) != first
        resumed.load_state_dict(state)
        assert servers.digests(resumed) == list(map(servers.digest, rest))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_sampler": [[0]], "shuffle": True}, "leave out batch_size, shuffle"),
        ({"batch_sampler": [0, 1]}, "gave 0, and a batch is a list"),
        ({"batch_sampler": [[]]}, "a list of 1 to"),
        ({"batch_sampler": [[40]]}, "gave 40, and there are 40"),
        ({"batch_sampler": iter([[0]])}, "anew for each epoch"),
    ],
)
def test_a_bad_batch_sampler_is_named(address, options, words):
    with pytest.raises(LoaderError, match=words), ZmqDataset(address, CROP, **options) as ds:
        list(ds)
