"""Inputs that tests make for themselves, and a way to render them without a server."""

import contextlib
import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from loader_client import ops
from loader_server.pipeline.outputs import Spec
from loader_server.pipeline.pixels import Pixels
from loader_server.pipeline.render import Renderer
from loader_server.sources.mirror import Mirror
from loader_server.sources.read import Source, read_labels, read_source
from loader_server.sources.watch import Watch
from loader_server.store import folder as folders
from loader_server.store.encode import encode_tasks
from loader_server.store.ensure import ensure_store
from loader_server.store.options import Options

FACE = np.array([[-1, -1.1], [1, -1.1], [0, 0.1], [-0.8, 1.1], [0.8, 1.1]])
NORMALIZE = ops.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
FACE_OPS = [
    ops.CropToLandmarks(32, scale=1.3),
    ops.RandomAffine(30, translate=(0.05, 0.05), scale=(0.9, 1.1)),
    ops.RandomHorizontalFlip(),
    NORMALIZE,
]
PHOTO_OPS = [ops.RandomResizedCrop(32), ops.RandomHorizontalFlip(), NORMALIZE]
RICH = [
    ops.RandomResizedCrop((27, 35)),
    ops.RandomApply([ops.Pad(2, padding_mode="reflect"), ops.CenterCrop((27, 35))]),
    ops.RandAugment(),
    ops.ColorJitter(0.4, 0.4, 0.4, 0.1),
    NORMALIZE,
    ops.RandomErasing(value="random"),
]


def picture(seed, width, height, grain=8):
    """Smooth random colours."""
    coarse = np.random.default_rng(seed).integers(
        0, 256, (height // grain + 2, width // grain + 2, 3)
    )
    return cv2.resize(coarse.astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def listing(folder, lines, name="train.txt"):
    (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return folder / name


def faces(folder, count):
    rng = np.random.default_rng(0)
    for at in range(count):
        save(folder / f"images/{at}.jpg", picture(at, 100 + at % 7, 90 + at % 5))
        points = FACE * rng.uniform(10, 14) + rng.uniform(40, 50, 2) + rng.normal(0, 0.4, (5, 2))
        np.savetxt(folder / f"images/{at}.txt", points, "%.3f")
    return listing(folder, [f"images/{at}.jpg" for at in range(count)])


def photos(folder, count):
    for at in range(count):
        save(folder / f"images/{at}.jpg", picture(at, 80 + at % 9 * 5, 60 + at % 4 * 13))
    return listing(folder, [f"images/{at}.jpg {at % 5}" for at in range(count)])


def labels(*files, **source):
    return read_labels(Source(tuple(map(str, files)), **source), Watch())


def table(*files, **source):
    return read_source(Source(tuple(map(str, files)), **source), Watch())


def encode_here(tasks, groups, settings):
    for group in groups:
        yield group, *encode_tasks([tasks[at] for at in group], settings)


def build(file, folder=None, encoder=encode_here, strict=False, **options):
    """The store for a list, built in this process."""
    source = file if isinstance(file, Source) else Source((str(file),))
    with contextlib.redirect_stderr(io.StringIO()):
        return ensure_store(source, Options(**options), folder, 1, strict, encoder=encoder)


def render(store, chain, indices=None, seed=0, positions=None, **spec):
    """One batch as numpy arrays, with the server's `notices`."""
    store = folders.open_store(store) if isinstance(store, Path) else store
    indices = np.array(range(len(store)) if indices is None else indices, np.int64)
    pixels = Pixels(store, np.zeros(len(store.blobs), np.uint8))
    renderer = Renderer(pixels, Mirror(**store.header["mirror"]), Spec(chain, len(indices), **spec))
    positions = np.arange(len(indices)) if positions is None else np.array(positions)
    batch = renderer.prepare(seed, 0, positions, indices)
    out = np.zeros(batch.size + 64, np.uint8)
    out = out[-out.ctypes.data % 64 :]
    renderer.render(batch, out, np.zeros(1, np.int64))
    result = {"notices": batch.notices}
    for array in batch.arrays:
        if array.view < 0:
            result[array.key] = array.within(out)
        else:
            result.setdefault(array.key, []).append(array.within(out))
    return result


def levels(store, chain, indices=None, **options):
    """Images as [B, H, W, C] uint8."""
    return render(store, chain, indices, dtype="uint8", channels_last=True, **options)["image"]


def psnr(one, other):
    error = np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-10))
