"""Inputs that tests make for themselves, and a way to render them without a server."""

import contextlib
import io
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
from PIL import Image

from loader_client import ops
from loader_server.pipeline.pixels import BlobReader
from loader_server.pipeline.render import Renderer
from loader_server.pipeline.spec import Spec
from loader_server.sources.spec import ListSpec
from loader_server.store import folder as folders
from loader_server.store import pool, reuse
from loader_server.store.encode import Encoder
from loader_server.store.ensure import ensure_store
from loader_server.store.options import Options
from loader_server.store.pool import make_part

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


def building_here(built, encoded):
    """A builder that works in this process, and notes the shards and the images that it encodes."""
    encode = Encoder.encode

    def builder(orders, folder, report):
        for order in orders:
            built.extend([Path(order.source.shard.path).name] if order.source else [])
            progress = np.zeros(1, np.int64)

            def noting(self, loaded, order=order, progress=progress):
                encoded.append(Path(order.name_of(int(progress[0]))).name)
                return encode(self, loaded)

            with mock.patch.object(Encoder, "encode", noting):
                reuse.put_note(folder, order.key, make_part(order, folder, progress, report))
            yield order

    return builder


@pytest.fixture(autouse=True)
def without_workers(monkeypatch):
    """Where this fixture is imported, builds in the test's own process start no worker."""
    monkeypatch.setattr(pool, "Runner", mock.MagicMock())
    monkeypatch.setattr(pool, "_build_all", lambda runner, *given: building_here([], [])(*given))


def build(file, folder=None, strict=False, built=None, encoded=None, **options):
    """The store for a list, built in this process.

    `built` gets the names of the shards that were read, and `encoded` those of the images.
    """
    spec = file if isinstance(file, ListSpec) else ListSpec((str(file),))
    with contextlib.redirect_stderr(io.StringIO()):
        builder = building_here(*([] if x is None else x for x in (built, encoded)))
        return ensure_store(spec, Options(**options), folder, 1, strict, builder=builder)


def records(store):
    """Every sample's row."""
    return store.rows(np.arange(len(store))).records


def renderer(store, chain, batch_size, **spec):
    pixels = BlobReader(store)
    return Renderer(pixels, store.description.mirror, Spec(chain, batch_size, **spec))


def render(store, chain, indices=None, seed=0, positions=None, **spec):
    """One batch as numpy arrays, with the server's `notices`."""
    if isinstance(store, Path):
        with folders.open_store(store) as opened:
            return render(opened, chain, indices, seed, positions, **spec)
    indices = np.array(range(len(store)) if indices is None else indices, np.int64)
    positions = np.arange(len(indices)) if positions is None else np.array(positions)
    maker = renderer(store, chain, len(indices), **spec)
    return rendered(maker, maker.prepare(seed, 0, positions, indices))


def drift_of(view):
    """How far the nearest pixels of all passes can take a sample's edges, in output pixels."""
    drift = np.zeros(view.plan.count)
    for each in view.passes:
        zoom = np.abs(each.matrices[:, [[0, 1], [3, 4]]]).sum(axis=2).max(axis=1)
        drift = np.where(each.active, drift * zoom + 0.5, drift)
    return drift


def rendered(maker, batch):
    out = np.zeros(batch.arrangement.size + 64, np.uint8)
    out = out[-out.ctypes.data % 64 :]
    result = maker.render(batch, out, np.zeros(1, np.int64)) | {"notices": batch.inputs.notices}
    result["drift"] = drift_of(batch.views[0])
    for array in batch.arrangement.arrays:
        if array.view < 0:
            result[array.key] = array.values(out)
        else:
            result.setdefault(array.key, []).append(array.values(out))
    return result


def levels(store, chain, indices=None, **options):
    """Images as [B, H, W, C] uint8."""
    return render(store, chain, indices, dtype="uint8", channels_last=True, **options)["image"]


def psnr(one, other):
    error = np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-10))
