"""Sources in shards: a build's memory and time as they grow, and speed beside the usual loaders."""

import io
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import inputs
from loader_client import ZmqDataset
from loader_server.machine import usable_cores

_A_TINY_SHARD, _A_SHARD = 10_000, 256
_TO_BLOCKS = "--encoding", "blocks"
# Its peak is that of the largest of the build's processes.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""
FIRST_BATCH = """
import sys, time
from loader_client import ZmqDataset, ops
began = time.perf_counter()
with ZmqDataset(sys.argv[1], [ops.Resize((8, 8))], batch_size=256, shuffle=True) as ds:
    next(iter(ds))
    print(time.perf_counter() - began)
"""


def _build(source: Path, *flags: object) -> tuple[float, int]:
    """Build a store, and return the seconds and the bytes of the largest process."""
    os.sync()
    command = [sys.executable, "-c", MEASURED, *inputs.COMMAND, "build", "--list", source, *flags]
    began = time.perf_counter()
    peak = int(subprocess.check_output(command))
    return time.perf_counter() - began, peak


def _first_batch(source: Path) -> float:
    """Return the seconds to the first batch, with a new process and a new server."""
    seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_BATCH, source]))
    subprocess.run([*inputs.COMMAND, "stop"], capture_output=True)
    return seconds


def _tiny_shards(folder: Path, count: int) -> Path:
    """Write the missing tars of so many distinct samples, and return their range."""
    size = min(count, _A_TINY_SHARD)
    (folder := folder / f"tiny-{size}").mkdir(exist_ok=True)
    for number in range(count // size):
        if (file := folder / f"{number:04}.tar").exists():
            continue
        rng = np.random.default_rng(number)
        with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as archive:
            for at in range(number * size, (number + 1) * size):
                for ending, content in (
                    ("ppm", inputs.tiny_image(rng)),
                    ("cls", b"%d" % (at % 1000)),
                ):
                    member = tarfile.TarInfo(f"{at:09}.{ending}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return folder / f"{{0000..{count // size - 1:04}}}.tar"


def growth(data: inputs.Inputs) -> list[tuple]:
    """The machine's speed drifts, so small builds stand on both sides of the large one."""
    rows, store = [], data.folder / "grown.store"
    for name, make, most in (("a list", inputs.tiny_list, 400), ("shards", _tiny_shards, 100)):
        builds = []
        for count in (100_000, 100_000, 1_000_000, 100_000, 100_000):
            builds.append(_build(make(data.folder, count), "--store", store))
            shutil.rmtree(store)
        seconds, peak = builds.pop(2)
        few_seconds, few_bytes = np.median(builds, axis=0)
        rows += [
            (f"build 1,000,000 from {name}, s", seconds, "<=", None),
            ("... against 100,000", seconds / few_seconds, "<=", 11),
            ("... its largest process, MiB", peak / 2**20, "<=", None),
            ("... more than at 100,000, bytes a sample", (peak - few_bytes) / 900_000, "<=", most),
        ]
    return rows


def opening(data: inputs.Inputs) -> list[tuple]:
    sources = [_tiny_shards(data.folder, count) for count in (1000, 1_000_000)]
    for source in sources:
        _build(source)
    few, many = np.median([list(map(_first_batch, sources)) for _ in range(7)], axis=0)
    return [
        ("first batch from an unchanged store of 1,000,000 in shards, s", many, "<=", None),
        ("... against 1,000", many / few, "<=", 1.5),
    ]


def ten_million(data: inputs.Inputs) -> list[tuple]:
    """Build and open ten million samples, which needs 30 GB of disk."""
    source = _tiny_shards(data.folder, 10_000_000)
    seconds, peak = _build(source)
    size = max(map(inputs.served_bytes, data.folder.glob("loader-server/stores/*")))
    firsts = [_first_batch(source) for _ in range(4)]
    return [
        ("build 10,000,000 from shards, s", seconds, "<=", None),
        ("... its largest process, MiB", peak / 2**20, "<=", None),
        ("... its store, bytes a sample", size / 1e7, "<=", None),
        ("... first batch, the first time, s", firsts[0], "<=", None),
        ("... first batch after that, s", statistics.median(firsts[1:]), "<=", None),
    ]


def _packed(data: inputs.Inputs) -> tuple[list[str], object]:
    """Return the photos as tars, and as a `Dataset` that is read from Parquet."""
    import datasets
    import webdataset

    file = data.list_of("photos")
    rows = [line.split() for line in file.read_text().splitlines()]
    pattern = str(data.folder / "photos-%03d.tar")
    with webdataset.ShardWriter(pattern, maxcount=_A_SHARD, verbose=0) as writer:
        for name, label in rows:
            writer.write(
                {"__key__": name[:-4], "jpg": (file.parent / name).read_bytes(), "cls": int(label)}
            )
    images = [{"bytes": (file.parent / name).read_bytes(), "path": name} for name, _ in rows]
    whole = datasets.Dataset.from_dict({"image": images, "label": [int(x) for _, x in rows]})
    whole, count = whole.cast_column("image", datasets.Image()), -(-len(rows) // _A_SHARD)
    files = [str(data.folder / f"photos-{at:03}.parquet") for at in range(count)]
    for at, name in enumerate(files):
        whole.shard(count, at).to_parquet(name)
    loaded = datasets.Dataset.from_parquet(files, cache_dir=str(data.folder / "arrow"))
    return [pattern % at for at in range(count)], loaded


def _their_loaders(tars: list[str], rows: object) -> dict[str, list[DataLoader]]:
    """Return each library's loader with one worker for each core, and with two."""
    import webdataset

    from benchmarks.torchvision_baselines import Torchvision

    transform = Torchvision.transform

    def transformed(batch: dict) -> dict:
        return batch | {"image": [transform(each.convert("RGB")) for each in batch["image"]]}

    stream = webdataset.WebDataset(tars, shardshuffle=len(tars)).shuffle(1000).decode("pil")
    stream = stream.to_tuple("jpg", "cls").map_tuple(transform, None).batched(inputs.BATCH)
    options = [
        {"num_workers": count, "persistent_workers": True}
        for count in (usable_cores(), 2 * usable_cores())
    ]
    mapped = rows.with_transform(transformed)
    return {
        "webdataset": [webdataset.WebLoader(stream, batch_size=None, **each) for each in options],
        "datasets": [DataLoader(mapped, inputs.BATCH, shuffle=True, **each) for each in options],
    }


def _epoch(loader: object, count: int) -> float:
    began, seen = time.perf_counter(), 0
    for batch in loader:
        images = batch["image"] if isinstance(batch, dict) else batch[0]
        float(images[:, 0, 0, 0].sum())
        seen += len(images)
    assert seen == count
    return time.perf_counter() - began


def _our_epoch(store: Path, count: int) -> float:
    """Return the mean of ten epochs, as the start of each is fetched during the one before."""
    with ZmqDataset(store, inputs.OPS["photos"], batch_size=inputs.BATCH, shuffle=True) as ds:
        return statistics.mean([_epoch(ds, count) for _ in range(11)][1:])


def photos(data: inputs.Inputs) -> list[tuple]:
    torch.set_num_threads(1)
    count, theirs = data.flags.samples, _their_loaders(*_packed(data))
    for loader in itertools.chain(*theirs.values()):
        _epoch(loader, count)
    rounds = []
    for number in range(data.flags.rounds):
        figures = {name: min(_epoch(x, count) for x in pair) for name, pair in theirs.items()}
        for ending in ("tar", "parquet"):
            store = data.folder / f"{ending}-{number}.store"
            source = data.folder / f"photos-*.{ending}"
            figures[f"build {ending}"] = _build(source, "--store", store, *_TO_BLOCKS)[0]
            figures[ending] = _our_epoch(store, count)
        rounds.append(figures)
    took = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    return [
        ("webdataset's loader, images/s", count / took["webdataset"], ">=", None),
        ("a DataLoader over datasets, images/s", count / took["datasets"], ">=", None),
        ("first build from tars to blocks, images/s", count / took["build tar"], ">=", None),
        ("... in epochs of webdataset's loader", took["build tar"] / took["webdataset"], "<=", 1.5),
        ("... from Parquet, in the same", took["build parquet"] / took["webdataset"], "<=", 1.5),
        ("an epoch after it, images/s", count / took["tar"], ">=", None),
        ("... against webdataset's loader", took["webdataset"] / took["tar"], ">=", 20),
        ("... from Parquet, against datasets", took["datasets"] / took["parquet"], ">=", 20),
    ]


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
    parts = {part.__name__: part for part in (photos, growth, opening, ten_million)}
    inputs.run_parts("shards", __doc__, parts, on_request=["ten_million"])


if __name__ == "__main__":
    main()
