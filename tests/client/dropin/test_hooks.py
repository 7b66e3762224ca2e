"""Our functions stand in for the libraries' only within our own fetch, under any of their names."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cv2
import PIL.Image
import pytest
import torch
from cv2 import imread as imread_by_name
from PIL.Image import open as open_by_name
from PIL.JpegImagePlugin import JpegImageFile
from torchvision.io import decode_image, read_image
from torchvision.transforms import v2
from torchvision.transforms.functional import to_tensor

from loader_client import DataLoader
from loader_client.dropin import tensors
from tests.support import image_files, oracle
from tests.support.oracle import Mapped, check, counts


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return image_files.written(tmp_path_factory.mktemp("images"), ["colour.jpg"] * 4)


def is_real(path):
    with PIL.Image.open(path) as image:
        cv2.imread(path), decode_image(path)
        return type(image) is JpegImageFile and type(to_tensor(image)) is torch.Tensor


def functions():
    return cv2.imread, cv2.imdecode, imread_by_name, PIL.Image.open.__code__, to_tensor.__code__


@pytest.mark.parametrize("workers", [0, 1])
def test_names_that_were_imported_earlier_are_covered(paths, workers):
    def sample(path):
        return open_by_name(path), imread_by_name(path), decode_image(path), read_image(path)

    assert counts(check(Mapped(sample, paths), num_workers=workers)) == {
        "deferred": 8,
        "cached": 24,
    }


def test_a_reader_that_the_dataset_holds_is_covered_and_left_as_it_was(paths):
    dataset = Mapped(cv2.imread, paths)
    assert counts(check(torch.utils.data.Subset(dataset, [0, 1]))) == {"cached": 4}
    assert dataset.function is cv2.imread


def test_a_library_that_is_first_imported_by_a_sample_is_covered_from_the_next_batch(paths):
    code = f"""
from loader_client import DataLoader
from loader_client.dropin import tensors
def read(path):
    import cv2
    return cv2.imread(path).shape
loader = DataLoader({list(map(str, paths))}, None, collate_fn=read)
print(*set(loader), loader.stats()["cached"] >= 3)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(40, 48, 3) True\n", "")


def test_the_trainer_and_the_sampler_see_the_real_functions(paths):
    before = functions()
    sampler = (index for index in range(4) if is_real(paths[0]) and functions() == before)
    loader = DataLoader(Mapped(is_real, paths), None, sampler=sampler)
    steps = [(seen, is_real(paths[0]), functions()) for seen in loader]
    assert steps == [(False, True, before)] * 4
    assert counts(loader) == {"deferred": 4, "cached": 8}


def test_the_real_functions_are_back_after_an_interrupt(paths):
    def sample(path):
        PIL.Image.open(path)
        raise KeyboardInterrupt

    before = functions()
    with pytest.raises(KeyboardInterrupt):
        list(DataLoader(Mapped(sample, paths)))
    assert functions() == before and is_real(paths[0])


@pytest.mark.parametrize("workers", [0, 1])
def test_another_thread_sees_the_real_functions_during_a_fetch(paths, workers):
    def sample(path):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(is_real, path).result()

    assert counts(check(Mapped(sample, paths), num_workers=workers)) == {"plain": 8}


@pytest.mark.parametrize("loaders", [1, 2])
def test_two_threads_can_fetch_at_once(paths, loaders):
    meeting, before = threading.Barrier(2), functions()

    def sample(path, meet=lambda: meeting.wait(30)):
        image = PIL.Image.open(path)
        meet()
        return to_tensor(image), cv2.imread(path)

    ours = [DataLoader(Mapped(sample, paths), 2) for _ in range(loaders)]
    expected = list(oracle.TorchLoader(Mapped(lambda path: sample(path, list), paths), 2))
    with ThreadPoolExecutor(2) as pool:
        for batches in pool.map(list, (ours * 2)[:2]):
            oracle.assert_same(list(oracle.leaves(batches)), list(oracle.leaves(expected)))
    assert sum(loader.stats()["cached"] for loader in ours) == 8 and functions() == before


def test_the_users_own_wrapper_of_a_reader_stays_in_force(paths):
    real = cv2.imread
    with mock.patch.object(cv2, "imread", lambda path: real(path)[::2]):
        check(Mapped(lambda path: cv2.imread(path), paths))
    assert cv2.imread is real


def test_a_reader_that_a_sample_keeps_works_after_the_fetch(paths):
    (read,) = DataLoader([0], None, collate_fn=lambda _: cv2.imread)
    assert (read(paths[0]) == cv2.imread(paths[0])).all()


def test_a_compiled_transform_gives_torchs_batches_and_is_not_compiled_again(paths, monkeypatch):
    monkeypatch.setattr(tensors.Picture, "meets_compiler", False)
    graphs, normalize = [], v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    compiled = torch.compile(
        lambda x: normalize(x).flip(-1), backend=lambda graph, _: graphs.append(graph) or graph
    )
    check(Mapped(lambda path: compiled(to_tensor(PIL.Image.open(path).convert("RGB"))), paths * 3))
    assert 1 <= len(graphs) <= 3
