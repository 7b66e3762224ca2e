"""Recipes as their users write them, for us and for a `DataLoader`."""

import random
from pathlib import Path

from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as T

from benchmarks.torchvision_baselines import CROP, FLOATS, Photos
from loader_client import ops


def _timm() -> T.Compose:
    import timm  # It takes seconds to import.

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return timm.data.create_transform(224, True, interpolation="bicubic", **options)


def _validation() -> T.Compose:
    return T.Compose([T.Resize(256), T.CenterCrop(224), *FLOATS])


def _trivial() -> T.Compose:
    return T.Compose([*CROP, T.TrivialAugmentWide(), *FLOATS])


def _lambda() -> T.Compose:
    return T.Compose([T.RandomResizedCrop(224), T.Lambda(lambda x: x.convert("RGB")), *FLOATS])


def _opaque() -> object:
    return lambda image: Photos.transform(image)


def _pillows_blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


def _dino_views(blur: object, solarize: object) -> list[T.Compose]:
    def view(size: int, scale: tuple, blurred: float, solarized: float = 0) -> T.Compose:
        crop = T.RandomResizedCrop(size, scale, interpolation=T.InterpolationMode.BICUBIC)
        jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        steps = [crop, T.RandomHorizontalFlip(), jitter, T.RandomGrayscale(0.2)]
        steps.append(T.RandomApply([blur], blurred))
        if solarized:
            steps.append(T.RandomApply([solarize], solarized))
        return T.Compose([*steps, *FLOATS])

    return [
        view(224, (0.4, 1), 1),
        view(224, (0.4, 1), 0.1, 0.2),
        *[view(96, (0.05, 0.4), 0.5)] * 8,
    ]


def _dino() -> ops.Views:
    return ops.Views(_dino_views(T.GaussianBlur(23), T.RandomSolarize(128, 1)))


def _dinos_own() -> object:
    """DINO blurs and solarises with Pillow, which is quicker there than torchvision."""
    views = _dino_views(_pillows_blur, ImageOps.solarize)
    return lambda image: [view(image) for view in views]


OURS = {
    "validation": _validation,
    "trivial": _trivial,
    "timm": _timm,
    "dino": _dino,
    "lambda": _lambda,
    "opaque": _opaque,
}
_THEIRS = OURS | {"dino": _dinos_own}


class Transformed(Photos):
    def __init__(self, file: Path, recipe: str) -> None:
        super().__init__(file)
        self.transform = _THEIRS[recipe]()
