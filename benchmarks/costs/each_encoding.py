"""Each encoding and each type of image file, beside Pillow and torchvision on the same files."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from PIL import Image
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks import inputs
from benchmarks.costs import data
from benchmarks.costs.each_format import build_cost
from benchmarks.costs.meter import Meter, Row, run
from loader_client import ops
from loader_server.store.options import ENCODINGS

# For each type of file, the options with which Pillow writes it quickly.
_FILE_TYPES = {
    "png": {"compress_level": 1},
    "webp": {"method": 0},
    "bmp": {},
    "tiff": {},
    "avif": {"speed": 10},
}


def _decoded(file: Path) -> Image.Image:
    return Image.open(file).convert("RGB")


@functools.cache
def _files(meter: Meter, suffix: str, size: data.Size) -> list[Path]:
    if suffix == "jpg":
        return data.jpegs(meter.folder, size)
    (folder := meter.folder / f"{suffix}-{size.name}").mkdir()
    files = [folder / f"{number}.{suffix}" for number in range(size.count)]
    for file, pixels in zip(files, data.pictures(size), strict=True):
        Image.fromarray(pixels).save(file, **_FILE_TYPES[suffix])
    (folder / "train.txt").write_text("".join(f"{file.name} 0\n" for file in files))
    return files


def _rows(meter: Meter, name: str, suffix: str, encoding: str, size: data.Size) -> Iterator[Row]:
    files, flag = functools.partial(_files, meter, suffix, size), f"--encoding={encoding}"
    store = meter.folder / f"{suffix}-{encoding}-{size.name}.store"

    def built() -> float:
        return build_cost(meter, files()[0].with_name("train.txt"), size.count, flag)

    def served(chain_in: Callable) -> float:
        if not store.exists():
            source = files()[0].with_name("train.txt")
            run(*inputs.COMMAND, "build", "--list", source, "--store", store, "--workers=1", flag)
        return meter.served(store, chain_in(ops), batch_size=size.batch_size, dtype=torch.uint8)

    def read(chain_in: Callable) -> dict[str, float]:
        transform = v2.Compose([*chain_in(v2), v2.ToImage()])
        costs = {"Pillow": meter.called(lambda file: transform(_decoded(file)), files())}
        if suffix in ("jpg", "png", "webp"):
            costs["decode_image"] = meter.called(lambda x: transform(decode_image(x)), files())
        return costs

    def decoding() -> dict[str, float]:
        return {"Pillow": meter.called(_decoded, files())}

    yield Row(f"{name} build/{size.name}", built, decoding, is_paid_once=True)
    chains = {"training": lambda m: [m.RandomResizedCrop(size.side)]}
    if suffix == "jpg":
        chains["validation"] = lambda m: [m.Resize(size.side * 8 // 7), m.CenterCrop(size.side)]
    for use, chain_in in chains.items():
        ours, theirs = functools.partial(served, chain_in), functools.partial(read, chain_in)
        yield Row(f"{name} {use}/{size.name}", ours, theirs)


def rows(meter: Meter) -> Iterator[Row]:
    for size in data.SIZES:
        for encoding in ENCODINGS:
            yield from _rows(meter, encoding, "jpg", encoding, size)
        for suffix in _FILE_TYPES:
            yield from _rows(meter, f"original {suffix}", suffix, "original", size)
