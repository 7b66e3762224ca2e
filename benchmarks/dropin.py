"""Our `DataLoader` beside torch's, on the same `Dataset`s. Whole epochs are timed."""

import functools
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import psutil
import torch
from PIL import Image
from torchvision import transforms

import loader_client
from benchmarks import baselines, inputs
from benchmarks.inputs import BATCH
from benchmarks.torchvision_baselines import CROP, FLOATS, Photos, Torchvision
from loader_server.machine import usable_cores


class Timm(Photos):
    def __init__(self, file: Path) -> None:
        import timm.data

        super().__init__(file)
        self.transform = timm.data.create_transform(
            224, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25
        )


class Albumentations(Photos):
    def __init__(self, file: Path) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        import albumentations as a

        super().__init__(file)
        steps = a.RandomResizedCrop((224, 224)), a.HorizontalFlip(), a.Normalize(), a.ToTensorV2()
        self.transform = a.Compose(steps)

    def __getitem__(self, index: int) -> tuple:
        image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], int(self.rows[index][1])


class InMemory(Photos):
    """As torchvision's CIFAR, it reads no file."""

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.rows *= 4
        self.data = np.random.default_rng(0).integers(256, size=(len(self), 32, 32, 3), dtype="u1")
        self.transform = transforms.Compose([transforms.RandomCrop(32, 4), CROP[1], *FLOATS])

    def __getitem__(self, index: int) -> tuple:
        return self.transform(Image.fromarray(self.data[index])), int(self.rows[index][1])


# Each work's Dataset, data, target and keywords. A `share` is of the set's decoded size.
WORKS = {
    "v1": (Photos, "photos", 20, {}),
    "v2": (Torchvision, "photos", 20, {}),
    "quarter": (Photos, "photos", 2.5, {"share": 0.25}),
    "blocks": (Photos, "photos", 20, {"share": 0.25, "cache": "blocks"}),
    "timm": (Timm, "photos", 2.5, {}),
    "faces": (baselines.PlainFaces, "faces", 2.5, {}),
    "albumentations": (Albumentations, "photos", 2, {}),
    "memory": (InMemory, "photos", 0.95, {}),
}


def epoch(loader: torch.utils.data.DataLoader) -> tuple[float, float]:
    """Return the seconds until the first batch, and those of the whole epoch."""
    began, first = time.perf_counter(), None
    for images, _ in loader:
        float(images[:, 0, 0, 0].sum())
        first = first or time.perf_counter() - began
    return first, time.perf_counter() - began


def _seconds(loader: torch.utils.data.DataLoader) -> float:
    if loader.persistent_workers and loader._iterator is None:
        next(iter(loader))
    return inputs.from_memory(epoch, loader)[1]


def _best(make: Callable) -> torch.utils.data.DataLoader:
    counts = sorted({usable_cores(), usable_cores() + 1, 2 * usable_cores()})
    return min((make(num_workers=count) for count in counts), key=_seconds)


def _decoded_bytes(dataset: Photos) -> int:
    return sum(3 * int(np.prod(Image.open(path).size)) for path in dataset.paths)


def race(work: str, file: Path, rounds: int, is_persistent: bool) -> dict:
    """Time one work with an empty cache. Each loader gets its best number of workers."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    kind, _, _, keywords = WORKS[work]
    dataset, keywords = kind(file), dict(keywords)
    if share := keywords.pop("share", None):
        keywords["cache_bytes"] = int(share * _decoded_bytes(dataset))
    options = {"batch_size": BATCH, "shuffle": True, "persistent_workers": is_persistent}
    makers = {
        "torch": functools.partial(torch.utils.data.DataLoader, dataset, **options),
        "ours": functools.partial(loader_client.DataLoader, dataset, **options, **keywords),
    }
    with tempfile.TemporaryDirectory(dir=file.parent) as os.environ["XDG_CACHE_HOME"]:
        best = {"torch": _best(makers["torch"])}
        cold = makers["ours"](num_workers=usable_cores())
        first_batch, first_epoch = epoch(cold)
        best["ours"] = _best(makers["ours"])
        turns = [{name: _seconds(loader) for name, loader in best.items()} for _ in range(rounds)]
        seconds = {name: statistics.median(turn[name] for turn in turns) for name in best}
        return {
            "torch": len(dataset) / seconds["torch"],
            "ours": len(dataset) / seconds["ours"],
            "first_batch": first_batch,
            "first_epoch": (first_epoch - first_batch) / seconds["torch"],
        }


def _use_fork() -> None:
    multiprocessing.set_start_method("fork", force=True)


def in_new_process(function: object, *arguments: object) -> dict:
    """A new process has loaded no kernel yet. Its own workers are forked, as a trainer's are."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_fork) as pool:
        return pool.submit(function, *arguments).result()


def _rows(work: str, data: inputs.Inputs) -> list[tuple]:
    _, kind, target, _ = WORKS[work]
    flags = data.flags
    file = data.list_of(kind)
    subprocess.run([*inputs.COMMAND, "compile"], check=True, capture_output=True)  # It reads numba.
    result = in_new_process(race, work, file, flags.rounds, flags.persistent)
    return [
        (f"{work}: torch, images/s", result["torch"], "", None),
        (f"{work}: ours, images/s", result["ours"], "", None),
        (f"{work}: ours / torch", result["ours"] / result["torch"], ">=", target),
        (f"{work}: first batch with an empty cache, s", result["first_batch"], "<=", 4),
        (f"{work}: the rest of that epoch / torch's epoch", result["first_epoch"], "<=", 1.25),
    ]


def _private_memory(file: Path, count: int) -> dict:
    """Return the most private and shared memory, without the cache, over two epochs."""
    most, subset = 0, torch.utils.data.Subset(Photos(file), range(count))
    with tempfile.TemporaryDirectory(dir=file.parent) as os.environ["XDG_CACHE_HOME"]:
        loader = loader_client.DataLoader(subset, BATCH, True, num_workers=usable_cores())
        for step, _ in enumerate(batch for _ in range(2) for batch in loader):
            if step % 4 == 3:
                family = psutil.Process(), *psutil.Process().children()
                rollups = [Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in family]
                lines = [line.split() for text in rollups for line in text.splitlines()]
                own = [int(line[1]) for line in lines if line[0] in ("Pss_Anon:", "Pss_Shmem:")]
                most = max(most, sum(own))
    return {"mib": most / 1024}


def _growth(data: inputs.Inputs) -> list[tuple]:
    file, count = data.list_of("photos"), data.flags.samples
    small, large = (in_new_process(_private_memory, file, n)["mib"] for n in (count // 4, count))
    return [
        ("growth: memory beyond the cache, MiB", large, "", None),
        ("growth: the same / with a quarter of the set", large / small, "<=", 1.1),
    ]


def _first_batch(file: Path, count: int) -> dict:
    dataset = Photos(file)
    dataset.rows *= -(-count // len(dataset))
    with tempfile.TemporaryDirectory(dir=file.parent) as os.environ["XDG_CACHE_HOME"]:
        began = time.perf_counter()
        next(iter(loader_client.DataLoader(dataset, BATCH, True, num_workers=usable_cores())))
        return {"seconds": time.perf_counter() - began}


def _large_set(data: inputs.Inputs) -> list[tuple]:
    seconds = in_new_process(_first_batch, data.list_of("photos"), 1_280_000)["seconds"]
    return [("large: first batch of 1,280,000 samples with an empty cache, s", seconds, "<=", 4)]


if __name__ == "__main__":
    parser = inputs.parser(__doc__)
    parser.add_argument("--persistent", action="store_true", help="keep the workers of both")
    parts = {work: functools.partial(_rows, work) for work in WORKS}
    parts |= {"growth": _growth, "large": _large_set}
    inputs.run_parts("dropin", __doc__, parts, parser)
