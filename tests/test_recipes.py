"""Published recipes as their users write them, but for the statement that makes the loader."""

import contextlib
import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageFilter, ImageOps
from timm.data import create_transform
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

from loader_client import ZmqDataset, ops, show
from tests.support import data
from tests.support.stepping import KeptServers, built

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIZES = [(120, 80), (80, 120), (100, 100)]
FLAGS = {"server_args": ["--workers", "1"]}
PAIRS = {"fields": ("image", "label"), "batch_size": 6} | FLAGS


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    for at in range(12):
        data.save(folder / f"images/{'abc'[at // 4]}/{at}.png", data.picture(at, *SIZES[at % 3]))
    return folder / "images"


@pytest.fixture(scope="module")
def kept(root):
    with contextlib.ExitStack() as stack:
        kept = KeptServers(stack)
        kept.keep(ImageFolder(root), **FLAGS)
        yield kept


@pytest.fixture(autouse=True)
def _uses_kept(kept):
    with kept.in_use():
        yield


def both(root, transform, slow):
    """A `DataLoader`'s first images and ours, once the labels and the steps have been compared."""
    dataset = ImageFolder(root, transform)
    wanted, wanted_labels = next(iter(DataLoader(dataset, batch_size=6)))
    with ZmqDataset(dataset, **PAIRS) as loader:
        images, labels = next(iter(loader))
        assert [step.name for step in loader.steps() if not step.is_native] == slow
    assert labels.equal(wanted_labels) and isinstance(images, list) == isinstance(wanted, list)
    assert [(each.shape, each.dtype) for each in images] == [
        (each.shape, each.dtype) for each in wanted
    ]
    return images, wanted


def test_timm_training(root):
    transform = create_transform(
        64,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="random",
        re_prob=0.25,
        re_mode="pixel",
    )
    ours, wanted = both(root, transform, [])
    assert abs(ours.std() - wanted.std()) < 0.5


@pytest.mark.parametrize(
    "transform",
    [
        create_transform(64, interpolation="bicubic", crop_pct=0.95),
        ResNet50_Weights.DEFAULT.transforms(),
    ],
)
def test_evaluation_with_timm_and_torchvisions_presets(root, transform):
    ours, wanted = both(root, transform, [])
    assert (ours - wanted).abs().max() < 3.5 / 255 / 0.224


@pytest.mark.parametrize(
    ("policy", "slow"), [(T.TrivialAugmentWide, []), (T.AutoAugment, []), (T.AugMix, ["AugMix"])]
)
def test_torchvisions_training_presets(root, policy, slow):
    interpolation = T.InterpolationMode.BILINEAR
    transform = T.Compose(
        [
            T.RandomResizedCrop(64, interpolation=interpolation, antialias=True),
            T.RandomHorizontalFlip(0.5),
            policy(interpolation=interpolation),
            T.PILToTensor(),
            T.ConvertImageDtype(torch.float),
            T.Normalize(mean=MEAN, std=STD),
            T.RandomErasing(p=0.1),
        ]
    )
    both(root, transform, slow)


class ContrastiveViews:
    def __init__(self, base_transform, n_views=2):
        self.base_transform, self.n_views = base_transform, n_views

    def __call__(self, x):
        return [self.base_transform(x) for _ in range(self.n_views)]


def test_simclr(root):
    view = T.Compose(
        [
            T.RandomResizedCrop(48),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
            T.RandomGrayscale(p=0.2),
            T.GaussianBlur(kernel_size=5),
            T.ToTensor(),
        ]
    )
    (first, second), _ = both(root, ContrastiveViews(view), ["ContrastiveViews"])
    assert not first.equal(second)
    with ZmqDataset(ImageFolder(root), ops.Views([view, view]), **PAIRS) as loader:
        assert all(step.is_native for step in loader.steps()) and "view 1: ToTensor" in repr(loader)


class Blur:
    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


class MultiCrop:
    def __init__(self, local_crops):
        colour = T.Compose(
            [T.RandomHorizontalFlip(), T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)]
        )
        floats = T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])
        self.large = T.Compose(
            [
                T.RandomResizedCrop(64, (0.4, 1), interpolation=Image.BICUBIC),
                colour,
                Blur(),
                lambda x: ImageOps.solarize(x),
                floats,
            ]
        )
        self.small = T.Compose([T.RandomResizedCrop(24, (0.05, 0.4)), colour, Blur(), floats])
        self.local_crops = local_crops

    def __call__(self, image):
        return [
            self.large(image),
            self.large(image),
            *(self.small(image) for _ in range(self.local_crops)),
        ]


def test_dinos_multi_crop(root):
    crops, _ = both(root, MultiCrop(8), ["MultiCrop"])
    assert [each.shape[-1] for each in crops] == [64] * 2 + [24] * 8


def test_five_crop_with_a_lambda(root):
    transform = T.Compose(
        [
            T.Resize(80),
            T.FiveCrop(40),
            T.Lambda(lambda crops: torch.stack([T.ToTensor()(crop) for crop in crops])),
        ]
    )
    ours, wanted = both(root, transform, ["FiveCrop", "Lambda"])
    assert ours.shape == (6, 5, 3, 40, 40) and (ours - wanted).abs().max() < 3.5 / 255
    with ZmqDataset(ImageFolder(root, transform), batch_size=4, **FLAGS) as loader:
        assert show(next(iter(loader)), view=4).width > 500


def _convert_image_to_rgb(image):
    return image.convert("RGB")


def test_a_native_end_that_must_run_as_written_is_reported_so(root):
    transform = T.Compose([T.CenterCrop(16), lambda image: image.convert("L"), T.ToTensor()])
    with ZmqDataset(ImageFolder(root, transform), **FLAGS) as loader:
        assert [step.is_native for step in loader.steps()] == [True, False, False]
        assert "<lambda>    Python: there is no op for it" in repr(loader)


def test_clips_preprocessing_with_a_caption(root, tmp_path):
    preprocess = T.Compose(
        [
            T.Resize(64, interpolation=T.InterpolationMode.BICUBIC),
            T.CenterCrop(64),
            _convert_image_to_rgb,
            T.ToTensor(),
            T.Normalize((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),
        ]
    )
    files = sorted(root.glob("a/*"))
    rows = [f"{file},A photo of thing {file.stem}." for file in files]
    listed = data.listing(tmp_path, ["image,caption", *rows], "pairs.csv")
    with ZmqDataset(listed, preprocess, fields=("image", "caption"), **FLAGS) as loader:
        ((images, captions),) = loader
        assert [step.is_native for step in loader.steps()] == [True, True, False, True, True]
    assert captions == [f"A photo of thing {at}." for at in range(4)]
    assert (
        images - torch.stack([preprocess(Image.open(file)) for file in files])
    ).abs().max() < 0.04


class AspectBuckets:
    def __init__(self, sizes, pixels):
        self.buckets = {}
        for number, (height, width) in enumerate(sizes):
            self.buckets.setdefault(round(width / height, 1), []).append(number)
        self.lengths = {shape: pixels if shape == 1 else pixels - 1 for shape in self.buckets}

    def __iter__(self):
        for shape, numbers in self.buckets.items():
            for at in range(0, len(numbers), self.lengths[shape]):
                yield numbers[at : at + self.lengths[shape]]


def to_bucket(image):
    size = {1.5: (48, 32), 0.7: (32, 48), 1.0: (40, 40)}[round(image.width / image.height, 1)]
    return ImageOps.fit(image, size)


@pytest.mark.parametrize(("resize", "slow"), [(v2.Resize(32), []), (to_bucket, ["to_bucket"])])
def test_a_diffusion_models_aspect_buckets(root, resize, slow):
    dataset = ImageFolder(root, T.Compose([resize, T.ToTensor(), T.Normalize([0.5], [0.5])]))
    with ZmqDataset(dataset, **FLAGS) as plain:
        buckets = AspectBuckets(plain.sizes().tolist(), 4)
    with ZmqDataset(dataset, batch_sampler=buckets, fields=("image", "label"), **FLAGS) as loader:
        for ours, wanted in zip(loader, DataLoader(dataset, batch_sampler=buckets), strict=True):
            assert ours[1].equal(wanted[1]) and (ours[0] - wanted[0]).abs().max() < 7 / 255
        assert [step.name for step in loader.steps() if not step.is_native] == slow


def test_albumentations_segmentation_and_keypoints(tmp_path):
    pictures = [data.picture(at, 90, 70) for at in range(4)]
    points = data.FACE * 10 + 35
    samples = [
        {"image": each, "mask": each[..., 0] // 100, "landmarks": points} for each in pictures
    ]
    transform = A.Compose(
        [A.Affine(rotate=(20, 20), p=1), A.CenterCrop(48, 48), A.Normalize(), ToTensorV2()],
        keypoint_params=A.KeypointParams(format="xy", remove_invisible=False),
    )
    with ZmqDataset(built(samples, tmp_path / "store"), transform, **FLAGS) as loader:
        (batch,) = loader
    for at, sample in enumerate(samples):
        wanted = transform(image=sample["image"], mask=sample["mask"], keypoints=points)
        assert batch["image"][at].equal(wanted["image"]) and batch["mask"][at].equal(
            wanted["mask"].long()
        )
        assert np.allclose(batch["landmarks"][at], wanted["keypoints"], atol=1e-3)
