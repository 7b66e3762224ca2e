"""What is deferred, and what `stats()` and `print` say of it."""

import inspect
import io

import cv2
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image, ImageOps
from torchvision import io as vision
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from loader_client import DataLoader
from loader_client.dropin import drawing
from loader_server import kernels
from tests.support import image_files
from tests.support.oracle import Mapped, check, counts

MEANS = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    kinds = ["colour.jpg", "grey.jpg", "cmyk.jpg", "alpha.png", "palette.png", "colour.webp"]
    return image_files.written(tmp_path_factory.mktemp("images"), kinds)


def from_file(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def in_block(path):
    with Image.open(path) as image:
        image.load()
        return image.convert("RGB")


def closing(path):
    image = Image.open(path)
    image.getexif()
    kept = image.copy()
    image.close()
    return kept.convert("RGB")


def rgb(path):
    return Image.open(path).convert("RGB")


def after_rgb(*steps):
    return v1.Compose([rgb, *steps])


def to_tensor(*steps):
    return v1.Compose([*steps, v1.ToTensor()])


DEFERRED = {
    "a path": to_tensor(rgb),
    "a string": to_tensor(str, rgb),
    "an open file": to_tensor(from_file),
    "bytes": to_tensor(lambda path: io.BytesIO(path.read_bytes()), rgb),
    "load in a block": to_tensor(in_block),
    "getexif, copy and close": to_tensor(closing),
    "exif_transpose": to_tensor(Image.open, ImageOps.exif_transpose, lambda im: im.convert("RGB")),
    "crop": to_tensor(rgb, lambda im: im.crop((1.4, 2, 30, 31))),
    "crop beyond the edge": to_tensor(rgb, lambda im: im.crop((-3, 2, 60, 31))),
    "two resizes": to_tensor(rgb, lambda im: im.resize((30, 31)).resize((40, 35), Image.LANCZOS)),
    "nearest": to_tensor(rgb, lambda im: im.resize((30, 31), Image.NEAREST)),
    "transposes": to_tensor(rgb, lambda im: im.transpose(0).transpose(1).transpose(2)),
    "v1": after_rgb(
        v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(*MEANS)
    ),
    "v1 in place": after_rgb(v1.ToTensor(), v1.Normalize(*MEANS, inplace=True)),
    "v1 from levels": after_rgb(
        v1.Resize(36), v1.CenterCrop(32), v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)
    ),
    "v2": after_rgb(
        *(v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.ToImage()),
        *(v2.ToDtype(torch.float32, scale=True), v2.Normalize(*MEANS)),
    ),
    "v2 from levels": after_rgb(
        *(v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)),
        *(v2.Normalize(*MEANS), v2.ToPureTensor()),
    ),
    "timm": after_rgb(timm.data.create_transform(32)),
    "timm for training": after_rgb(timm.data.create_transform(32, True, color_jitter=None)),
    "timm's levels": after_rgb(timm.data.create_transform(32, normalize=False)),
    "arithmetic": after_rgb(v1.PILToTensor(), lambda x: (x.float() / 127.5 - 1).clamp_(-1, 1)),
}


@pytest.mark.parametrize("recipe", DEFERRED)
def test_a_recorded_call_counts_as_deferred(paths, recipe):
    loader = check(Mapped(DEFERRED[recipe], paths), resizes=True, collate_fn=None)
    assert counts(loader) == {"deferred": 2 * len(paths)}, str(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_stacks_of_several_images_in_a_sample_are_deferred(paths, workers):
    def sample(path):
        image, crop = rgb(path), to_tensor(v1.RandomCrop(30))
        return torch.stack([crop(image), crop(image), crop(rgb(paths[0]))])

    loader = check(Mapped(sample, paths), collate_fn=torch.stack, num_workers=workers)
    assert counts(loader) == {"deferred": 4 * len(paths)}


@pytest.mark.parametrize("workers", [0, 2])
def test_each_level_has_its_count(paths, workers):
    readers = [rgb] + [lambda path: np.array(rgb(path))] * 2 + [str] * 5
    readers += [vision.read_image, lambda path: cv2.imread(path), vision.decode_image]
    loader = DataLoader(
        Mapped(lambda read: read(paths[0]), readers), 3, collate_fn=list, num_workers=workers
    )
    names = "deferred", "drawn_early", "cached", "plain", "cache_bytes"
    assert loader.stats() == dict.fromkeys(names, 0)
    list(loader)
    assert counts(loader) == {"deferred": 1, "drawn_early": 2, "cached": 3, "plain": 5}
    assert loader.stats()["cache_bytes"] >= 48 * 40 * 3
    assert "1 deferred, 2 drawn early, 3 cached" in str(loader)


def test_a_sample_with_several_images_hides_no_plain_one(paths):
    loader = DataLoader(Mapped(lambda n: [*map(rgb, paths[:n])], [3, 0, 0]), 3, collate_fn=list)
    list(loader)
    assert counts(loader) == {"deferred": 3, "plain": 2}


@pytest.mark.parametrize("batch_size", [None, 2])
def test_images_that_are_read_ahead_count_for_later_samples(paths, batch_size):
    class Buffered(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from [rgb(path).size for path in paths[:3]]
            yield 0, 0

    list(loader := DataLoader(Buffered(), batch_size))
    assert counts(loader) == {"deferred": 3, "plain": 1}


def test_a_batch_sampler_may_give_iterators():
    loader = DataLoader(range(4), batch_sampler=[iter([0, 1]), iter([2, 3])])
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert counts(loader) == {"plain": 4}


def test_only_batches_that_were_handed_out_are_counted(paths):
    loader = DataLoader(Mapped(DEFERRED["v1"], paths), 2, num_workers=1)
    next(iter(loader))
    assert counts(loader) == {"deferred": 2}


JITTER = v1.Compose([v1.RandomHorizontalFlip(), v1.ColorJitter(0.4)])
EARLY = {
    "Image.rotate": lambda image: image.rotate(5),
    "ColorJitter": lambda image: JITTER(image),
    "GaussianBlur": lambda image: v2.GaussianBlur(3)(image),
    "torch's mean": lambda image: v1.ToTensor()(image).mean(),
}


@pytest.mark.parametrize("call", EARLY)
def test_print_names_the_call_and_the_users_line_that_ended_deferring(paths, call):
    loader = DataLoader(Mapped(after_rgb(EARLY[call]), paths), None, num_workers=int("." in call))
    list(loader)
    assert f"for 6 by {call}, at {__file__}:{EARLY[call].__code__.co_firstlineno}." in str(loader)


def test_print_names_the_loaders_line_if_only_libraries_ran(paths):
    folder = paths[0].parent
    (parent := folder.with_name("classes")).mkdir()
    (parent / "only").symlink_to(folder)
    loader, line = DataLoader(ImageFolder(parent, JITTER), None), inspect.currentframe().f_lineno
    list(loader)
    assert f"by ColorJitter, in the dataset of the loader at {__file__}:{line}." in str(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_without_its_kernels_the_loader_is_torchs_and_says_so_once(paths, workers, monkeypatch):
    def fail(names):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(kernels, "load", fail)
    monkeypatch.setattr(drawing, "load_kernels", drawing.load_kernels.__wrapped__)
    dataset = Mapped(lambda path: v1.ToTensor()(from_file(path).resize((9, 7))), paths)
    loader = DataLoader(dataset, 2, num_workers=workers)
    with pytest.warns(UserWarning, match="kernels cannot be loaded.*no compiler") as caught:
        batches = [*loader, *loader]
    assert len(caught) == 1
    assert torch.equal(torch.cat(batches), torch.stack([dataset[at] for at in range(6)] * 2))
