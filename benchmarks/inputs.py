"""The benchmarks' data, stores and servers, all in a temporary folder."""

import argparse
import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import psutil

from examples.generate import generate
from loader_client import ops
from loader_client.protocol import paths
from loader_server.machine import usable_cores
from loader_server.sources.spec import ListSpec
from loader_server.store.ensure import open_source
from loader_server.store.options import Options

BATCH = 64
_MOST_TRIES = 3
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_NORMALIZE, _FLIP = ops.Normalize(MEAN, STD), ops.RandomHorizontalFlip()
_FACE = [ops.CropToLandmarks(128, 1.3), ops.RandomAffine(30, (0.05, 0.05), (0.9, 1.1)), _FLIP]
_CROP = [ops.RandomResizedCrop(224), _FLIP]
OPS = {
    "faces": [*_FACE, _NORMALIZE],
    "jitter": [*_FACE, ops.ColorJitter(0.4, 0.4, 0.4, 0.1), _NORMALIZE],
    "photos": [*_CROP, _NORMALIZE],
    "bicubic": [ops.RandomResizedCrop(224, interpolation="bicubic"), _FLIP, _NORMALIZE],
    "recipe": [*_CROP, ops.TrivialAugmentWide(), _NORMALIZE, ops.RandomErasing(), ops.MixUp()],
}
COMMAND = [sys.executable, "-m", "loader_server"]
TCP = "--bind=tcp://127.0.0.1:*", "--insecure"  # Keys apply all the same, where they are given.


def parser(description: str) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--faces", help="a list with landmarks (generated)")
    flags.add_argument("--photos", help="a list or folder with classes (generated)")
    flags.add_argument("--samples", type=int, default=4096, help="copy or cut each list to this")
    flags.add_argument("--seconds", type=float, default=4, help="of each timed round")
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--out", type=Path, default="bench-results")
    return flags


class Inputs:
    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self.flags, self.folder = flags, folder
        self.build_seconds: dict[Path, float] = {}

    def source(self, kind: str) -> str:
        generated = self.folder / f"drawn-{kind}"
        if not getattr(self.flags, kind) and not generated.exists():
            generate(kind, generated, min(self.flags.samples, 384))
        return os.path.abspath(getattr(self.flags, kind) or generated / "train.txt")

    def list_of(self, kind: str) -> Path:
        """Return a list of faces, photos, or photos that are small, in pairs or with boxes."""
        file = self.folder / kind / "train.txt"
        if file.exists():
            return file
        spec = ListSpec((self.source("faces" if kind == "faces" else "photos"),))
        table = open_source(spec, Options()).samples
        file.parent.mkdir()
        lines, distinct = [], min(len(table), self.flags.samples)
        for number in range(self.flags.samples):
            row, image = number % distinct, file.parent / f"{number}.jpg"
            beside = {"faces": ".txt", "pairs": ".png", "boxes": ".txt"}.get(kind)
            if number >= distinct:
                for suffix in filter(None, (".jpg", beside)):
                    shutil.copy(file.parent / f"{row}{suffix}", image.with_suffix(suffix))
                _make_distinct(image, number)
            else:
                shutil.copyfile(table.references["image"][row], image)
                _derive(kind, image, table.columns.get("landmarks", [None] * distinct)[row])
            rest = {"faces": "", "boxes": "", "pairs": f" {number}.png"}.get(kind)
            lines.append(image.name + (f" {table.columns['label'][row]}" if rest is None else rest))
        file.write_text("\n".join(lines))
        return file

    def store(self, kind: str, *flags: str, file: Path | None = None) -> Path:
        name = " ".join([kind, *flags])
        folder = self.folder / name.replace(" ", "_")
        folder = folder.with_suffix(".store")
        if not folder.exists():
            self.build_seconds[folder] = build(file or self.list_of(kind), folder, *flags)
        return folder

    def save(self, name: str, results: dict) -> None:
        machine = {"cpu": cpu_name(), "cores": usable_cores()}
        self.flags.out.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"machine": machine, "samples": self.flags.samples} | results, indent=2)
        (self.flags.out / f"{name}.json").write_text(text)


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((x for x in lines if "model name" in x), platform.machine()).split(": ")[-1]


def build(file: Path, store: Path, *flags: str, command: list[str] = COMMAND) -> float:
    """Build a store with the command, and return the seconds that it took."""
    os.sync()
    began, words = time.perf_counter(), ["build", "--list", file, "--store", store, *flags]
    subprocess.run([*command, *words], check=True)
    return time.perf_counter() - began


def tiny_image(rng: np.random.Generator) -> bytes:
    return b"P6 4 4 255\n" + rng.bytes(48)


def tiny_list(folder: Path, count: int) -> Path:
    """Write a list of distinct paths, which lead to 1,000 files under 1,000 linked folders."""
    if not (files := folder / "tiny-files").exists():
        files.mkdir()
        for at in range(1000):
            (files / f"n_{at}.ppm").write_bytes(tiny_image(np.random.default_rng(at)))
            (folder / f"n{at:08}").symlink_to(files.name)
    lines = (f"n{at // 1000:08}/n_{at % 1000}.ppm {at // 1000}\n" for at in range(count))
    (folder / f"tiny-{count}.txt").write_text("".join(lines))
    return folder / f"tiny-{count}.txt"


def _make_distinct(image: Path, number: int) -> None:
    """Give a copy bytes of its own, so that no cache by content takes it for the first one."""
    content, mark = image.read_bytes(), b"%08d" % number
    if content.startswith(b"\xff\xd8"):  # A JPEG takes them as a comment.
        image.write_bytes(content[:2] + b"\xff\xfe\x00\x0a" + mark + content[2:])
    else:
        image.write_bytes(content + mark)


def _derive(kind: str, image: Path, landmarks: np.ndarray | None) -> None:
    if kind == "faces":
        np.savetxt(image.with_suffix(".txt"), landmarks, "%.3f")
    elif kind == "boxes":  # About seven, as COCO has.
        rng = np.random.default_rng(int(image.stem))
        sides = rng.uniform(0.05, 0.6, (rng.integers(1, 14), 2))
        rows = [rng.integers(80, size=len(sides)), rng.uniform(sides / 2, 1 - sides / 2), sides]
        np.savetxt(image.with_suffix(".txt"), np.column_stack(rows), "%d %.5f %.5f %.5f %.5f")
    elif kind == "small":
        pixels = cv2.imread(str(image))
        scale = min(256 / max(pixels.shape), 1)
        small = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(image), small, [cv2.IMWRITE_JPEG_QUALITY, 90])
    elif kind == "pairs":
        grey = cv2.blur(cv2.imread(str(image), cv2.IMREAD_GRAYSCALE), (41, 41))
        cv2.imwrite(str(image.with_suffix(".png")), grey // 32)


@contextlib.contextmanager
def prepared(flags: argparse.Namespace) -> Iterator[Inputs]:
    """Compile the kernels, and yield inputs whose stores stay out of the user's cache."""
    subprocess.run([*COMMAND, "compile"], check=True)
    warnings.filterwarnings("ignore", "These ops")
    with tempfile.TemporaryDirectory(prefix="loader-bench-") as folder:
        os.environ.setdefault("NUMBA_CACHE_DIR", str(paths.cache_home()))
        os.environ["XDG_CACHE_HOME"] = folder
        yield Inputs(flags, Path(folder))


@contextlib.contextmanager
def server(
    store: Path, *flags: object, command: list[str] = COMMAND
) -> Iterator[tuple[str, subprocess.Popen]]:
    words = [*command, "--store", *map(str, (store, *flags))]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1], process
        finally:
            process.terminate()


def served_bytes(store: Path) -> int:
    return sum(shard.stat().st_size for shard in (store / "shards").iterdir())


def forever(batches) -> Iterator:
    while True:
        yield from batches


def rate(batches: Iterator, seconds: float, skip: int = 50) -> float:
    """Return the images a second of an endless stream, after the batches that lay ready."""
    for _ in range(skip):
        next(batches)
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        images = next(batches)["image"]
        images[:, 0, 0, 0].sum().item()
        count += len(images)
    return count / elapsed


def from_memory(measure: Callable, *arguments: object) -> object:
    """Run a measurement, and repeat it if it had to read the disk."""
    for _ in range(_MOST_TRIES):
        before, result = psutil.disk_io_counters(), measure(*arguments)
        if not before or psutil.disk_io_counters().read_bytes - before.read_bytes < 4 << 20:
            break
    return result


def report(rows: list[tuple[str, float, str, float | None]]) -> list[dict]:
    """Print what was measured beside its target: a name, a figure, ">=" or "<=", and a bound."""
    results = []
    for name, figure, sense, bound in rows:
        met = None if bound is None else bool(figure >= bound if sense == ">=" else figure <= bound)
        verdict = "" if met is None else f"{sense} {bound:<6g} {'met' if met else 'MISSED'}"
        print(f"{name:88}{figure:10.{0 if abs(figure) >= 1000 else 2}f}  {verdict}", flush=True)
        results.append({"name": name, "figure": figure, "target": bound, "met": met})
    return results


def run_parts(
    name: str,
    description: str,
    parts: dict,
    flags: argparse.ArgumentParser | None = None,
    on_request: Sequence[str] = (),
) -> None:
    """Run each part, a function from `Inputs` to rows for `report`, and save what they found."""
    flags = flags or parser(description)
    flags.add_argument(
        "--only", nargs="+", choices=parts, default=[x for x in parts if x not in on_request]
    )
    with prepared(flags.parse_args()) as data:
        data.save(name, {part: report(parts[part](data)) for part in data.flags.only})
