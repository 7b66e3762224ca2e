"""The loader takes torch's arguments, and treats datasets, samplers and workers as torch does."""

import contextlib
import copy
import inspect
import itertools
import os
import pickle
import random
import signal
import threading
import time
import warnings

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

from loader_client import DataLoader
from loader_client.protocol.errors import LoaderError
from tests.support import forked, image_files, oracle
from tests.support.oracle import Mapped, TorchLoader, check, counts

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
TRANSFORM = transforms.Compose(
    [
        transforms.RandomCrop(64),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]),
    ]
)


def sample_of(path):
    return TRANSFORM(Image.open(path).convert("RGB")), random.random(), np.random.rand()


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    kinds = ["colour.jpg", "colour.png", "grey.jpg"] * 2 + ["palette.png"]
    return image_files.written(tmp_path_factory.mktemp("images"), kinds, (90, 70))


@pytest.fixture
def dataset(paths):
    return Mapped(sample_of, paths)


def test_the_signature_is_torchs_and_three_keywords():
    ours, torchs = (
        [
            (each.name, each.kind, each.default)
            for each in inspect.signature(kind).parameters.values()
        ]
        for kind in (DataLoader, TorchLoader)
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [("device", keyword, None), ("cache", keyword, "exact"), ("cache_bytes", keyword, None)]
    assert ours == torchs + added
    assert issubclass(DataLoader, TorchLoader)


def test_each_argument_becomes_the_attribute_that_it_is_in_torch(dataset):
    given = dataset, 3, False, range(5), None, 2, list, False, True, 9, print, "fork"
    given += (torch.Generator(),)
    options = {"prefetch_factor": 5, "persistent_workers": True, "in_order": False}
    ours, torchs = DataLoader(*given, **options), TorchLoader(*given, **options)
    for name in inspect.signature(TorchLoader).parameters.keys() - {"batch_sampler", "shuffle"}:
        assert getattr(ours, name) == getattr(torchs, name), name
    assert (len(ours), list(ours.batch_sampler)) == (len(torchs), list(torchs.batch_sampler))
    with pytest.raises(ValueError, match="should not be set after"):
        ours.batch_size = 4


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"batch_size": 0},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
        {"num_workers": 1, "multiprocessing_context": "spoon"},
    ],
    ids=str,
)
def test_what_torch_refuses_is_refused_in_its_words(options):
    with pytest.raises(ValueError) as torchs:
        TorchLoader([1], **options)
    with pytest.raises(ValueError) as ours:
        DataLoader([1], **options)
    assert str(ours.value) == str(torchs.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("cache", "raw"), ("cache", True), ("cache_bytes", -1), ("cache_bytes", "1G")],
)
def test_a_bad_keyword_of_ours_is_named(name, value):
    with pytest.raises(LoaderError, match=f"{name}={value!r}"):
        DataLoader([1], **{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "batch_size": 3},
        {"shuffle": True, "batch_size": 3, "num_workers": 2},
        {"drop_last": True, "cache": None, "num_workers": 1},
        {"batch_size": None},
        {"batch_size": None, "num_workers": 1},
        {"sampler": data.WeightedRandomSampler(range(1, 8), 9)},
        {"batch_size": 1, "batch_sampler": [[6, 0, 0], [2], [3, 1]]},
    ],
    ids=["shuffle", "workers", "no cache", "no batches", "one by one", "sampler", "batch sampler"],
)
def test_the_batches_are_torchs(dataset, options):
    loader = check(dataset, collate_fn=None, **options)
    assert counts(loader).keys() == {"deferred"}


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2, "prefetch_factor": 1}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)
def test_epochs_follow_one_generator_even_after_one_that_was_left_early(dataset, options):
    def run(kind):
        oracle.seed_all(0)
        loader = kind(dataset, 2, True, generator=torch.Generator().manual_seed(5), **options)
        return list(oracle.leaves([list(loader), next(iter(loader)), list(loader), list(loader)]))

    oracle.assert_same(run(DataLoader), run(TorchLoader))


@pytest.mark.parametrize("workers", [0, 1])
def test_two_passes_over_one_loader_can_run_at_once(dataset, workers):
    def run(kind):
        loader = kind(dataset, 2, True, num_workers=workers)
        return oracle.epoch(pair for _ in range(2) for pair in zip(loader, loader, strict=True))

    oracle.assert_same(run(DataLoader), run(TorchLoader))


def test_batches_out_of_order_are_torchs_as_a_set(dataset):
    def run(kind):
        torch.manual_seed(0)
        batches = kind(dataset, 2, num_workers=1, in_order=False, timeout=60)
        return list(oracle.leaves(sorted(batches, key=lambda batch: batch[1][0])))

    oracle.assert_same(run(DataLoader), run(TorchLoader))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_gives_torchs_batches(dataset, workers):
    check(dataset, num_workers=workers, collate_fn=None, pin_memory=True)


class Stream(data.IterableDataset):
    """Its generator keeps an image from one batch to the next, as a shuffle buffer does."""

    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        worker = data.get_worker_info()
        own = self.paths[worker.id :: worker.num_workers] if worker else self.paths
        for earlier, later in itertools.pairwise(map(Image.open, own)):
            yield TRANSFORM(earlier.convert("RGB")), later.size


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)
def test_an_iterable_dataset_gives_torchs_batches(paths, batch_size, options):
    ours, torchs = (
        kind(Stream(paths), batch_size, **options) for kind in (DataLoader, TorchLoader)
    )
    for seed in range(2):
        oracle.assert_same(oracle.epoch(ours, seed), oracle.epoch(torchs, seed))
    assert counts(ours)["deferred"] > len(paths)


class Batched(Mapped):
    def __getitems__(self, indices):
        return [(*self[index], len(indices)) for index in reversed(indices)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_gets_whole_batches_is_asked_for_them(paths, workers):
    subset = data.Subset(Batched(sample_of, paths), [5, 1, 2])
    assert counts(check(subset, num_workers=workers, collate_fn=None)) == {"deferred": 6}


def test_an_image_folder_is_deferred(tmp_path):
    for name in "ab":
        (tmp_path / "set" / name).mkdir(parents=True)
        image_files.written(tmp_path / "set" / name, ["colour.jpg", "alpha.png"], (70, 70))
    loader = check(datasets.ImageFolder(tmp_path / "set", TRANSFORM), collate_fn=None)
    assert counts(loader) == {"deferred": 8}


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_without_images_are_torchs_and_count_as_plain(workers):
    def sample(index):
        tensors = (
            torch.rand(3, 90, 90),
            torch.zeros(0, 4),
            torch.rand(2, 3, 4, 5).mT,
            torch.eye(2) > 0,
        )
        return {"tensors": tensors, "array": np.full((200, 200), index), "name": str(index)}

    loader = check(Mapped(sample, range(3)), num_workers=workers, collate_fn=None)
    assert counts(loader) == {"plain": 6}


def test_what_a_worker_sends_has_torchs_types_and_is_writable(paths):
    def sample(path):
        image = Image.open(path)
        return (
            image,
            image.crop((1, 1, 9, 9)),
            np.asarray(image),
            np.asarray(image.resize((200, 200), 0)),
        )

    check(Mapped(sample, paths), num_workers=1)


def test_clips_that_are_channels_last_are_collated_as_torch_does():
    clips = [torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)] * 2
    check(clips, collate_fn=None)


def test_a_workers_init_function_changes_the_users_own_dataset(paths):
    class Marked(Mapped):
        def __getitem__(self, index):
            worker = data.get_worker_info()
            return super().__getitem__(index), self.mark, worker.dataset is self, worker.seed

    def init(worker):
        own = data.get_worker_info().dataset
        own.mark = worker, type(own) is Marked, random.random()

    check(Marked(sample_of, paths), num_workers=2, worker_init_fn=init, collate_fn=None)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_give_torchs_batches(paths, tmp_path, method, capfd):
    (script := tmp_path / "train.py").write_text(f"""
import torch
from cv2 import imread
from PIL import Image
from loader_client import DataLoader

class Photos:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        path = {list(map(str, paths))}[index]
        return Image.open(path).convert("RGB").crop((1, 2, 30, 40)), imread(path), torch.rand(20000)

def run(loader):
    torch.manual_seed(0)
    return [(a.tobytes(), b.tolist(), c.tolist(), c.is_shared()) for a, b, c in loader]

if __name__ == "__main__":
    ours = DataLoader(Photos(), None, num_workers=1, multiprocessing_context="{method}")
    torchs = torch.utils.data.DataLoader(Photos(), None, num_workers=1)
    # Only a tensor that has come in a slot is not one of torch's shared ones.
    print(run(ours) == [(*sample[:3], False) for sample in run(torchs)])
    print(ours.stats()["deferred"], ours.stats()["cached"], ours.stats()["cache_bytes"] > 0)
""")
    assert (forked.Script(script).output(), capfd.readouterr().err) == ("True\n4 4 True\n", "")


class Logged(Mapped):
    """It is also its own sampler, and notes each call that either gets."""

    def __init__(self, paths):
        super().__init__(sample_of, paths)
        self.log = []

    def __getitem__(self, index):
        self.log.append(("get", index))
        return super().__getitem__(index)

    def __iter__(self):
        self.log.append("epoch")
        for index in range(len(self)):
            self.log.append(("index", index))
            yield index


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)
def test_the_dataset_and_the_sampler_run_no_earlier_than_under_torch(paths, options):
    def run(kind):
        logged = Logged(paths)
        loader = kind(logged, 2, sampler=logged, **options)
        for _ in range(2):
            logged.log.append("before iter")
            batches = iter(loader)
            logged.log.append("after iter")
            for _ in batches:
                time.sleep(0.003)
                logged.log.append("step")
        return logged.log

    assert run(DataLoader) == run(TorchLoader)


def _fail(path):
    image = Image.open(path).convert("RGB")
    if "palette" in path.name:
        raise KeyError("no label")
    return image


@pytest.mark.parametrize("workers", [0, 1])
def test_a_samples_exception_is_raised_at_its_batch_and_the_pass_goes_on(paths, workers):
    batches = iter(DataLoader(Mapped(_fail, paths[::-1]), None, num_workers=workers))
    with pytest.raises(KeyError, match="(?s)worker process 0.*in _fail.*" * workers + "no label"):
        next(batches)
    assert [type(image) is Image.Image for image in batches] == [True] * 6


@contextlib.contextmanager
def pass_over(loader):
    """An exception keeps torch's iterator in a cycle, from which it takes 5 s to shut down."""
    batches = iter(loader)
    yield batches
    batches._shutdown_workers()


def test_an_exception_of_the_init_function_is_raised(dataset):
    loader = DataLoader(dataset, num_workers=1, worker_init_fn=lambda worker: 1 / worker)
    with pass_over(loader) as batches, pytest.raises(ZeroDivisionError, match="worker process 0"):
        next(batches)


def test_a_workers_death_is_an_error_and_the_next_pass_works(dataset):
    loader, own = DataLoader(dataset, 2, num_workers=1), dataset.function
    dataset.function = lambda path: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        list(loader)
    dataset.function = own
    oracle.assert_same(oracle.epoch(loader), oracle.epoch(TorchLoader(dataset, 2, num_workers=1)))


def test_a_slow_worker_times_out():
    with pytest.raises(RuntimeError, match="timed out after 0.05"):
        list(DataLoader(Mapped(time.sleep, [0.3]), None, num_workers=1, timeout=0.05))


def test_a_batch_that_cannot_be_pickled_is_an_error():
    loader = DataLoader([threading.Lock()], None, num_workers=1, timeout=30)
    with pass_over(loader) as batches, pytest.raises(TypeError, match="cannot pickle"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("inner", [TorchLoader, DataLoader], ids=["torch's", "ours"])
def test_a_dataset_can_run_a_loader_of_its_own(paths, workers, inner):
    def sample(path):
        image = Image.open(path).convert("RGB")
        return list(inner(Mapped(sample_of, paths[:2]), 2)), TRANSFORM(image)

    check(Mapped(sample, paths[:2]), num_workers=workers)


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(self.sampler))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_subclass_can_keep_one_endless_iterator(dataset, workers):
    def run(base):
        class Endless(base):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
                self.iterator = super().__iter__()

            def __len__(self):
                return len(self.batch_sampler.sampler)

            def __iter__(self):
                return itertools.islice(self.iterator, len(self))

        oracle.seed_all(0)
        loader = Endless(dataset, batch_size=2, shuffle=True, num_workers=workers)
        return oracle.epoch([*loader, *loader])

    oracle.assert_same(run(DataLoader), run(TorchLoader))


def test_a_collate_function_that_is_assigned_later_is_used(dataset):
    loader = DataLoader(dataset, 4)
    loader.collate_fn = len
    with warnings.catch_warnings(action="error"):
        assert list(loader) == [4, 3]


@pytest.mark.parametrize(
    ("copied", "workers"),
    [(copy.copy, 1), (copy.deepcopy, 0), (lambda loader: pickle.loads(pickle.dumps(loader)), 1)],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_copy_of_a_used_loader_works_and_so_does_the_loader(dataset, workers, copied):
    loader = DataLoader(dataset, 2, True, num_workers=workers, cache_bytes=10**8)
    expected, other = oracle.epoch(loader), copied(loader)
    assert (type(other), other.cache_bytes) == (DataLoader, 10**8)
    oracle.assert_same(oracle.epoch(other), expected)
    del other
    with warnings.catch_warnings(action="error"):
        oracle.assert_same(oracle.epoch(loader), expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unusable_cache_gives_torchs_batches_and_one_warning(
    paths, workers, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    dataset = Mapped(lambda path: (sample_of(path), cv2.imread(path)), paths)
    with pytest.warns(UserWarning) as caught:
        loader = check(dataset, num_workers=workers, collate_fn=None)
    (text,) = [text for each in caught if "will create" not in (text := str(each.message))]
    assert "XDG_CACHE_HOME" in text and text in str(loader)
    assert loader.stats()["cache_bytes"] == 0


def test_a_subclass_may_have_attributes_with_the_names_of_our_keywords(paths):
    class Own(DataLoader):
        def __init__(self, *args):
            self.device = "mine"
            super().__init__(*args)
            self.cache = {}

    loader = Own(Mapped(sample_of, paths), 4)
    assert len(list(loader)) == 2 and loader.device == "mine"
    assert loader.stats()["cache_bytes"] > sum(3 * 90 * 70 for _ in paths)


@pytest.mark.parametrize(("side", "is_shrunk"), [(800, True), (300, False)])
def test_blocks_shrink_a_large_photo_only_for_crops_that_stay_sharp(tmp_path, side, is_shrunk):
    noise = np.random.default_rng(0).integers(256, size=(150, 200), dtype=np.uint8)
    photo = Image.fromarray(noise).resize((2000, 1500), Image.Resampling.BICUBIC).convert("RGB")
    photo.save(path := tmp_path / "large.jpg", quality=95)
    time.sleep(0.03)

    def sample(path):
        box = Image.open(path).crop((501, 333, 501 + side, 333 + side)).transpose(0)
        return transforms.functional.pil_to_tensor(box.resize((224, 224)))

    loader = DataLoader(Mapped(sample, [path]), cache="blocks")
    cold, warm = (next(iter(loader))[0] for _ in range(2))
    assert torch.equal(cold, warm) and (cold - sample(path).float()).abs().mean() < 2
    assert (loader.stats()["cache_bytes"] < 2000 * 1500 // 2) == is_shrunk
