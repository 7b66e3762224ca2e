"""The `Dataset`s that people write with torchvision, doing the same work as our ops."""

import functools
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms, tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.baselines import Listed
from benchmarks.inputs import MEAN, STD

FLOATS = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
CROP = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
_V2_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
_V2_CROP = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]


class Photos(Listed):
    """The `Dataset` of most image classifiers."""

    transform = transforms.Compose([*CROP, *FLOATS])

    def __getitem__(self, index: int) -> tuple:
        return self.transform(self.read(self.paths[index])), int(self.rows[index][1])

    def read(self, path: str) -> object:
        return Image.open(path).convert("RGB")

    @functools.cached_property
    def paths(self) -> list[str]:
        return [f"{self.folder}/{row[0]}" for row in self.rows]


class Torchvision(Photos):
    transform = v2.Compose([*_V2_CROP, *_V2_FLOATS])


class Tensors(Torchvision):
    """This follows torchvision's advice for speed: its own decoder, and v2 on uint8 tensors."""

    def read(self, path: str) -> object:
        return decode_image(path, "RGB")


class Recipe(Photos):
    transform = v2.Compose(
        [
            *_V2_CROP,
            v2.TrivialAugmentWide(interpolation="bilinear"),
            *_V2_FLOATS,
            v2.RandomErasing(),
        ]
    )

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.mix = v2.MixUp(num_classes=max(int(row[1]) for row in self.rows) + 1)

    def collate(self, samples: list) -> tuple:
        return self.mix(*default_collate(samples))


class Pairs(Torchvision):
    def __getitem__(self, index: int) -> tuple:
        mask = tv_tensors.Mask(Image.open(self.path(index, 1)))
        image, mask = self.transform(self.read(self.paths[index]), mask)
        return image, mask[0].long()
