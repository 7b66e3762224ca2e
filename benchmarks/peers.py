"""FFCV and DALI on the CPU, doing the photos work. `make peers` installs them into .peers."""

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import BATCH, MEAN, STD

sys.path.append(str(Path(__file__).parents[1] / ".peers"))
_MEAN, _STD = np.array(MEAN) * 255, np.array(STD) * 255


def is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:
        return False


class _Photos:
    def __init__(self, file: Path) -> None:
        rows = [line.split() for line in file.read_text().splitlines()]
        self.files = [str(file.parent / row[0]) for row in rows]
        self.labels = [int(row[1]) for row in rows]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple:
        return Image.open(self.files[index]).convert("RGB"), self.labels[index]


def ffcv_store(file: Path, mode: str, side: int, workers: int) -> Path:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    store = file.parent / f"{mode}.beton"
    fields = {"image": RGBImageField(mode, side, jpeg_quality=90), "label": IntField()}
    DatasetWriter(str(store), fields, num_workers=workers).from_indexed_dataset(_Photos(file))
    return store


def ffcv_loader(store: Path, workers: int):
    from ffcv import transforms
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption

    image = [RandomResizedCropRGBImageDecoder((224, 224)), transforms.RandomHorizontalFlip()]
    image += [transforms.NormalizeImage(_MEAN, _STD, np.float32)]
    image += [transforms.ToTensor(), transforms.ToTorchImage()]
    pipelines = {"image": image, "label": [IntDecoder(), transforms.ToTensor()]}
    return Loader(str(store), BATCH, workers, order=OrderOption.RANDOM, pipelines=pipelines)


def dali_pipeline(file: Path, workers: int, batch: int = BATCH, gpu: int | None = None):
    """Return DALI's pipeline. With a GPU, it decodes there too."""
    from nvidia.dali import fn, pipeline_def

    photos = _Photos(file)

    @pipeline_def(batch_size=batch, num_threads=workers, device_id=gpu)
    def work():
        data, label = fn.readers.file(files=photos.files, labels=photos.labels, random_shuffle=True)
        crop = fn.decoders.image_random_crop(data, device="cpu" if gpu is None else "mixed")
        image = fn.resize(crop, size=(224, 224))
        terms = {"mean": _MEAN.tolist(), "std": _STD.tolist(), "mirror": fn.random.coin_flip()}
        return fn.crop_mirror_normalize(image, output_layout="CHW", **terms), label

    pipeline = work()
    pipeline.build()
    return pipeline


class Dali:
    def __init__(self, file: Path, workers: int) -> None:
        self._pipeline, self._steps = dali_pipeline(file, workers), len(_Photos(file)) // BATCH

    def __iter__(self) -> Iterator[tuple]:
        for _ in range(self._steps):
            images, labels = self._pipeline.run()
            # One value of each image, without the copy into a tensor that a trainer would make.
            yield np.array([np.asarray(image)[:1, :1, :1] for image in images]), labels
