"""Our `DataLoader` beside torch's, with one worker, on each way that a `Dataset` reads an image."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import albumentations as alb
import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.io import decode_image
from torchvision.transforms import v2

import loader_client
from benchmarks.costs import data
from benchmarks.costs.meter import Meter, Row
from benchmarks.inputs import MEAN, STD


class Mapped(torch.utils.data.Dataset):
    def __init__(self, files: Sequence[Path], read: Callable[[Path], object]) -> None:
        self.files, self.read = files, read

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple:
        return self.read(self.files[index]), index


def _readers(size: data.Size) -> dict[str, Callable[[Path], object]]:
    side, normalize = size.side, v1.Normalize(MEAN, STD)
    v2_floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    crop, pixels = v1.RandomResizedCrop(side), data.pictures(size)

    def pillow(*chain: Callable) -> Callable[[Path], object]:
        transform = v1.Compose(chain)
        return lambda file: transform(Image.open(file).convert("RGB"))

    def then_floats(*chain: Callable) -> Callable[[Path], object]:
        return pillow(*chain, v1.ToTensor(), normalize)

    on_tensors = v2.Compose([v2.RandomResizedCrop(side), *v2_floats])
    on_arrays = alb.Compose(
        [alb.RandomResizedCrop((side, side)), alb.Normalize(), alb.ToTensorV2()]
    )
    in_memory = v1.Compose([crop, v1.ToTensor(), normalize])
    return {
        "v1": then_floats(crop, v1.RandomHorizontalFlip()),
        "v2": pillow(v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), *v2_floats),
        "validation": then_floats(v1.Resize(side * 8 // 7), v1.CenterCrop(side)),
        "jittered": then_floats(crop, v1.ColorJitter(0.4, 0.4, 0.4)),
        "rotated": then_floats(v1.RandomRotation(30), crop),
        "as an array": pillow(np.array, lambda image: image[:side, :side].copy()),
        "imread": lambda file: on_arrays(image=cv2.imread(str(file)))["image"],
        "decode_image": lambda file: on_tensors(decode_image(str(file))),
        "in memory": lambda file: in_memory(Image.fromarray(pixels[int(file.stem)])),
    }


def _cost(meter: Meter, loader: type, read: Callable, size: data.Size, **options: object) -> float:
    dataset = Mapped(data.jpegs(meter.folder, size), read)
    batches = loader(dataset, size.batch_size, num_workers=1, persistent_workers=True, **options)
    return meter.epochs(batches, size.count)


def _row(meter: Meter, name: str, read: Callable, size: data.Size, **options: object) -> Row:
    ours = functools.partial(_cost, meter, loader_client.DataLoader, read, size, **options)
    theirs = functools.partial(_cost, meter, torch.utils.data.DataLoader, read, size)
    return Row(f"{name}/{size.name}", ours, lambda: {"torch": theirs()})


def rows(meter: Meter) -> Iterator[Row]:
    for size in data.SIZES:
        readers = _readers(size)
        for name, read in readers.items():
            yield _row(meter, name, read, size)
        yield _row(meter, "v1 from blocks", readers["v1"], size, cache="blocks")
        yield _row(meter, "v1 without a cache", readers["v1"], size, cache=None)
