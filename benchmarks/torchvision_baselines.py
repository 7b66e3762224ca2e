"""The `DataLoader`s that people write with torchvision, doing the same work as our ops."""

from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.baselines import Listed
from benchmarks.inputs import MEAN, STD

_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


class Torchvision(Listed):
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *_FLOATS])

    def __getitem__(self, index: int) -> tuple:
        return self.transform(Image.open(self.path(index)).convert("RGB")), int(self.rows[index][1])


class Tensors(Torchvision):
    """torchvision's own advice for speed: its decoder, and v2 on uint8 tensors."""

    def __getitem__(self, index: int) -> tuple:
        return self.transform(decode_image(self.path(index), "RGB")), int(self.rows[index][1])


class Recipe(Torchvision):
    transform = v2.Compose(
        [
            *(v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()),
            *(v2.TrivialAugmentWide(interpolation="bilinear"), *_FLOATS, v2.RandomErasing()),
        ]
    )

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.mix = v2.MixUp(num_classes=max(int(row[1]) for row in self.rows) + 1)

    def collate(self, samples: list) -> tuple:
        return self.mix(*default_collate(samples))


class Pairs(Torchvision):
    def __getitem__(self, index: int) -> tuple:
        image = Image.open(self.path(index)).convert("RGB")
        image, mask = self.transform(image, tv_tensors.Mask(Image.open(self.path(index, 1))))
        return image, mask[0].long()
