"""One loader in a process of its own, so that its memory and CPU time are its alone."""

import itertools
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.inputs import BATCH, OPS
from loader_server.machine import usable_cores
from loader_server.service import registry


class Trial:
    """The parent's side. `kind` is ours, ffcv, dali, or a baseline's dataset."""

    def __init__(self, kind: str, path: Path, *details: object) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps([kind, str(path), *details])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._first = json.loads(self._process.stdout.readline())

    def measure(self, seconds: float) -> dict:
        print(seconds, file=self._process.stdin, flush=True)
        return self._first | json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def _maker(kind: str, path: Path, details: list) -> Callable[[int], object]:
    if kind == "ours":
        from loader_client import ZmqDataset

        own = f"--hang-timeout={os.getpid()}"  # Flags of its own give it a server of its own.
        options = {"batch_size": BATCH, "shuffle": True}
        if (transform := OPS.get(details[0])) is None:
            from benchmarks import detection, recipes, richer

            transform = (recipes.OURS | detection.OURS | richer.OURS)[details[0]]()
        if details[0] == "yolo":
            import torch

            options["dtype"] = torch.uint8
        return lambda workers: ZmqDataset(
            path, transform, server_args=[f"--workers={workers}", own], **options
        )
    from benchmarks import baselines, peers, torchvision_baselines

    if kind == "ffcv":
        store = peers.ffcv_store(path, *details, usable_cores())
        return lambda workers: peers.ffcv_loader(store, workers)
    if kind == "dali":
        return lambda workers: peers.Dali(path, workers)
    if kind == "Transformed":
        from benchmarks import recipes

        dataset = recipes.Transformed(path, *details)
    else:
        from benchmarks import detection, richer

        modules = baselines, torchvision_baselines, detection, richer
        dataset = next(vars(module)[kind] for module in modules if kind in vars(module))(path)
    return lambda workers: baselines.loader(dataset, workers)


def _steps(loader: object) -> Iterator[tuple[int, float, bool]]:
    """For each batch: its images, the wait for it, and whether it began a pass."""
    while True:
        began, is_first = time.perf_counter(), True
        for batch in loader:
            images = batch["image"] if isinstance(batch, dict) else batch[0]
            views = images if isinstance(images, list) else [images]
            for view in views:
                float(view[:, 0, 0, 0].sum())
            yield len(views[0]), time.perf_counter() - began, is_first
            began, is_first = time.perf_counter(), False


def _timed(steps: Iterator, seconds: float, forgiven: int) -> tuple[float, int, list]:
    """The first `forgiven` batches of a pass, which wait for its start, are not timed."""
    images, timed, spent, starts, left = 0, 0, 0.0, [], 0
    while spent < seconds:
        count, wait, is_first = next(steps)
        starts += [wait] * is_first
        images, left = images + count, forgiven if is_first else left - 1
        if left <= 0:
            timed, spent = timed + count, spent + wait
    return timed / spent, images, starts


def _processes() -> list[psutil.Process]:
    servers = [each.pid for each in registry.serving() if each.options.hang_timeout == os.getpid()]
    roots = map(psutil.Process, [os.getpid(), *servers])
    family = (process for root in roots for process in (root, *root.children(recursive=True)))
    return [process for process in family if process.status() != psutil.STATUS_ZOMBIE]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _pss(processes: list[psutil.Process]) -> int:
    """As if they ran alone: a mapped file counts once and whole, whichever other loader maps it."""
    own, files = 0, {}
    for process in processes:
        for mapping in process.memory_maps():
            if mapping.path.startswith("/") and not mapping.path.startswith(("/memfd", "/dev")):
                own += mapping.anonymous
                files[mapping.path] = max(
                    files.get(mapping.path, 0), mapping.rss - mapping.anonymous
                )
            else:
                own += mapping.pss
    return own + sum(files.values())


def _main(kind: str, path: str, *details: object) -> None:
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    make, cores, ours = _maker(kind, Path(path), list(details)), usable_cores(), kind == "ours"
    counts = [cores] if ours or kind == "ffcv" else sorted({cores, cores + 1, 2 * cores})
    speeds, first_batch = {}, None
    for workers in counts:
        began = time.perf_counter()
        loader = make(workers)
        steps = _steps(loader)
        next(steps)
        first_batch = first_batch or time.perf_counter() - began
        if len(counts) > 1:
            # Whole rounds of its workers, as their batches arrive together.
            waits = [wait for _, wait, _ in itertools.islice(steps, workers - 1, 4 * workers - 1)]
            speeds[workers] = len(waits) / sum(waits)
            del steps, loader
    if speeds:
        workers = max(speeds, key=speeds.__getitem__)
        steps = _steps(make(workers))
        next(steps)
    longest = next(wait for _, wait, is_first in steps if is_first)
    print(
        json.dumps({"workers": workers, "first_batch_seconds": first_batch}), file=out, flush=True
    )

    for line in sys.stdin:
        for _ in range(2 * workers + 4):  # What lay ready.
            next(steps)
        processes = _processes()
        cpu, own = _cpu_seconds(processes), time.process_time()
        speed, images, starts = _timed(steps, float(line), 0 if ours else workers)
        own, cpu = time.process_time() - own, _cpu_seconds(processes) - cpu
        longest = max(longest, *starts, 0)
        result = {
            "images_per_second": speed,
            "cpu_microseconds_an_image": cpu / images * 1e6,
            "trainer_cpu_ms_a_batch": own / images * BATCH * 1e3,
            "pss_mib": _pss(processes) / 2**20,
            "epoch_start_ms": longest * 1e3,
        }
        # Its workers fill their queues now, and not while the next loader is timed.
        while True:
            before = _cpu_seconds(processes)
            time.sleep(0.15)
            if _cpu_seconds(processes) - before < 0.03:
                break
        print(json.dumps(result), file=out, flush=True)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
