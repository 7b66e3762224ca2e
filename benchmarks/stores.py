"""What stores cost: their builds, the very first start, and reading them from beyond the caches."""

import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import simplejpeg
import torch
from PIL import Image
from torchvision import datasets

from benchmarks import baselines, inputs
from benchmarks.torchvision_baselines import Photos
from loader_client import ZmqDataset
from loader_server.machine import usable_cores

ENCODINGS = ("blocks", "jpeg")
FIRST_START = """
import sys, time
from benchmarks.inputs import BATCH, OPS
from benchmarks.torchvision_baselines import Photos
from loader_client import ZmqDataset
began = time.perf_counter()
with ZmqDataset(sys.argv[1], OPS["faces"], batch_size=BATCH, shuffle=True) as ds:
    next(iter(ds))
    print(time.perf_counter() - began)
"""
# This runs the command line so that every set counts as large.
_AS_LARGE = """
from unittest import mock
from loader_server.cli import main
with mock.patch("loader_server.store.survey.RAW_BUDGET", 0):
    main.run()
"""


def as_large(file: Path, data: inputs.Inputs) -> Path:
    """Return the default store that this list would get as a part of a large set."""
    if not (store := file.parent.with_suffix(".large")).exists():
        command = [sys.executable, "-c", _AS_LARGE]
        data.build_seconds[store] = inputs.build(file, store, command=command)
    return store


def _decode(path: str) -> None:
    content = Path(path).read_bytes()
    if simplejpeg.is_jpeg(content):
        simplejpeg.decode_jpeg(content)
    else:
        Image.open(path).load()


def blocks_build(data: inputs.Inputs) -> list[tuple]:
    """Time the command that builds blocks, in turns with only decoding its files on all cores."""
    file, store, built, decoded = data.list_of("photos"), data.folder / "built", [], []
    with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
        for _ in range(data.flags.rounds):
            built.append(inputs.build(file, store, "--encoding=blocks"))
            shutil.rmtree(store)
            began = time.perf_counter()
            pool.map(_decode, Photos(file).paths, 16)
            decoded.append(time.perf_counter() - began)
    (few := file.with_name("few.txt")).write_text("\n".join(file.read_text().splitlines()[:8]))
    start = inputs.build(few, store, "--encoding=blocks")
    shutil.rmtree(store)
    blocks, decoding = statistics.median(built), statistics.median(decoded)
    return [
        ("a build of blocks, s", blocks, "<=", None),
        ("... of which the command's start, as a build of 8 photos, s", start, "<=", None),
        ("a build of blocks / only decoding the same files", blocks / decoding, "<=", 1.5),
    ]


def builds(data: inputs.Inputs) -> list[tuple]:
    names = "auto", "raw", *ENCODINGS, "original"
    built = {name: data.store("photos", f"--encoding={name}") for name in names}
    sizes = {name: inputs.served_bytes(store) / data.flags.samples for name, store in built.items()}
    blocks, jpeg = (data.build_seconds[built[name]] for name in ENCODINGS)
    return [
        ("a build of blocks / one of JPEG", blocks / jpeg, "<=", 1),
        *(
            (f"kB a photo, {name}", size / 1000, "<=", 130 if name == "blocks" else None)
            for name, size in sizes.items()
        ),
    ]


def _first_start(data: inputs.Inputs, file: object) -> float:
    cache = data.folder / "empty-cache"
    empty = os.environ | {"XDG_CACHE_HOME": str(cache), "NUMBA_CACHE_DIR": str(cache)}
    seconds = subprocess.check_output([sys.executable, "-c", FIRST_START, file], env=empty)
    time.sleep(4)  # Its server lingers.
    shutil.rmtree(cache)
    return float(seconds)


def start(data: inputs.Inputs) -> list[tuple]:
    """Time the first batch of a list, with no store and no compiled kernel."""
    return [
        (f"very first batch of {name}, s", _first_start(data, file), "<=", most)
        for name, file, most in (
            ("the faces as given", data.source("faces"), 12),
            (f"{data.flags.samples:,} faces", data.list_of("faces"), None),
        )
    ]


def _largest_cache() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max(int(size.read_text().strip(" K\n")) for size in sizes)


def _speed_of_pass(ds: ZmqDataset) -> float:
    began = time.perf_counter()
    return sum(len(batch["image"]) for batch in ds) / (time.perf_counter() - began)


def _reading(data: inputs.Inputs, encoding: str) -> list[tuple]:
    store, count = data.store("photos", f"--encoding={encoding}"), data.flags.samples
    for shard in (store / "shards").iterdir():
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    work, size = inputs.OPS["photos"], inputs.served_bytes(store)
    # Evenly spread samples that fill a quarter of the CPU's largest cache.
    few = list(range(0, count, max(4 * size // _largest_cache(), 1)))
    shuffled = random.Random(0).sample(range(count), count)
    with (
        inputs.server(store) as (address, process),
        ZmqDataset(address, work, batch_size=inputs.BATCH, sampler=shuffled) as ds,
        ZmqDataset(address, work, batch_size=inputs.BATCH, sampler=(few * count)[:count]) as cached,
    ):
        workers = psutil.Process(process.pid).children()
        time.sleep(1)
        read = -sum(worker.io_counters().read_bytes for worker in workers)
        cold = _speed_of_pass(ds)
        read += sum(worker.io_counters().read_bytes for worker in workers)
        rounds = [
            (_speed_of_pass(ds), _speed_of_pass(cached)) for _ in range(3 * data.flags.rounds)
        ]
    warm = statistics.median(speed for speed, _ in rounds)
    return [
        (f"{encoding}: the store / the CPU's largest cache", size / _largest_cache(), ">=", 4),
        ("... from memory, images/s", warm, ">=", None),
        (
            "... / samples that fit that cache",
            statistics.median(a / b for a, b in rounds),
            ">=",
            None,
        ),
        ("... not in memory, images/s", cold, ">=", None),
        ("... the disk gave, MB/s", read * cold / count / 1e6, ">=", None),
        ("... bytes read / the store's", read / size, "<=", 1.2),
    ]


def reading(data: inputs.Inputs) -> list[tuple]:
    return [row for encoding in ENCODINGS for row in _reading(data, encoding)]


def collages(data: inputs.Inputs, count: int) -> Path:
    """Return a list of 12-megapixel JPEGs, each of 64 photos. A camera's have less detail."""
    photos, rng = baselines.Listed(data.list_of("photos")), random.Random(0)
    (folder := data.folder / f"collages-{count}" / "0").mkdir(parents=True)
    for number in range(count):
        collage = Image.new("RGB", (4000, 3000))
        for place in range(64):
            photo = Image.open(photos.path(rng.randrange(len(photos)))).resize((500, 375))
            collage.paste(photo, (place % 8 * 500, place // 8 * 375))
        collage.save(folder / f"{number}.jpg", quality=90)
    (file := folder.parent / "train.txt").write_text(
        "".join(f"0/{x}.jpg 0\n" for x in range(count))
    )
    return file


def large_photos(data: inputs.Inputs) -> list[tuple]:
    """Train on 12-megapixel photos from a default store, beside torchvision's DataLoader."""
    file, count = collages(data, 64), 64
    chain = Photos.transform
    folder, draws = datasets.ImageFolder(file.parent, chain), list(range(count))
    loader = torch.utils.data.DataLoader(folder, 8, sampler=draws * 3, num_workers=usable_cores())
    began = time.perf_counter()
    theirs = sum(len(images) for images, _ in loader) / (time.perf_counter() - began)
    inputs.build(file, small := file.parent.with_suffix(".store"))
    rows = [("12-megapixel photos: torchvision, images/s", theirs, ">=", None)]
    for name, store in (("small", small), ("large", as_large(file, data))):
        with ZmqDataset(store, chain, batch_size=inputs.BATCH, sampler=draws * 100) as ds:
            ours = inputs.rate(inputs.forever(ds), data.flags.seconds)
        rows += [
            (f"... a {name} set's default store / torchvision", ours / theirs, ">=", 50),
            ("... MB a photo", inputs.served_bytes(store) / count / 1e6, "<=", None),
        ]
    return rows


if __name__ == "__main__":
    parts = {part.__name__: part for part in (blocks_build, builds, start, reading, large_photos)}
    inputs.run_parts("stores", __doc__, parts)
