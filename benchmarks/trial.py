"""One loader in a process of its own, so that its memory and CPU time are its alone."""

import contextlib
import functools
import importlib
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

from benchmarks import inputs
from benchmarks.inputs import BATCH, OPS
from loader_server.machine import usable_cores
from loader_server.service import registry

_OUR_KINDS = ("ours", "tcp", "dropin")


class Trial:
    """A handle to the process that runs one loader.

    `kind` says what runs there, and what the other arguments are:

    - "ours" or "tcp": a `ZmqDataset` of a store, with the name of a work.
    - "dropin": our `DataLoader` on a list, with a baseline's name and its arguments.
    - "ffcv" or "dali": that peer on a list.
    - The name of a baseline's `Dataset`: torch's `DataLoader` on a list.
    """

    def __init__(self, kind: str, path: Path, *details: object) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps([kind, str(path), *details])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._first = self._reply()

    def _reply(self) -> dict:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"The trial {self._process.args[-1]} failed. Its error is above.")
        return json.loads(line)

    def measure(self, seconds: float) -> dict:
        print(seconds, file=self._process.stdin, flush=True)
        return self._first | self._reply()

    def close(self) -> None:
        self._process.communicate()


def _modules(*names: str) -> Iterator:
    """Import these benchmarks one by one, so that a trial loads no library that it does not use."""
    return (importlib.import_module(f"benchmarks.{name}") for name in names)


def _dataset(name: str, path: Path, *details: object) -> object:
    modules = _modules("baselines", "torchvision_baselines", "recipes", "detection", "richer")
    return next(vars(module)[name] for module in modules if name in vars(module))(path, *details)


def _transform(work: str) -> object:
    if work in OPS:
        return OPS[work]
    modules = _modules("recipes", "detection", "richer")
    return next(module.OURS[work] for module in modules if work in module.OURS)()


def _maker(kind: str, path: Path, details: tuple, stack: contextlib.ExitStack) -> Callable:
    """Return a function that makes the loader with a given number of workers."""
    import torch

    import loader_client
    from benchmarks import baselines, peers

    options = {"batch_size": BATCH, "shuffle": True}
    if kind == "tcp":
        address, _ = stack.enter_context(inputs.server(path, *inputs.TCP))
        return lambda _: loader_client.ZmqDataset(address, _transform(*details), **options)
    if kind == "ours":
        if details[0] == "yolo":
            options["dtype"] = torch.uint8
        # Flags that no other trial has give it a server of its own.
        options["server_args"] = [f"--hang-timeout={os.getpid()}"]
        transform = _transform(*details)
        return lambda _: loader_client.ZmqDataset(path, transform, **options)
    if kind == "dropin":
        dataset = _dataset(details[0], path, *details[1:])
        return functools.partial(baselines.loader, dataset, kind=loader_client.DataLoader)
    if kind == "ffcv":
        store = peers.ffcv_store(path, *details, usable_cores())
        return functools.partial(peers.ffcv_loader, store)
    if kind == "dali":
        return functools.partial(peers.Dali, path)
    return functools.partial(baselines.loader, _dataset(kind, path, *details))


def _steps(loader: object) -> Iterator[tuple[int, float, bool]]:
    """Yield each batch's number of images, the wait for it, and whether it began a pass."""
    while True:
        began, is_first = time.perf_counter(), True
        for batch in loader:
            images = batch["image"] if isinstance(batch, dict) else batch[0]
            views = images if isinstance(images, list) else [images]
            for view in views:
                float(view[:, 0, 0, 0].sum())
            yield len(views[0]), time.perf_counter() - began, is_first
            began, is_first = time.perf_counter(), False


def _timed(steps: Iterator, seconds: float, workers: int, forgiven: int) -> tuple[float, int]:
    """Return the images a second, and the number of images taken.

    The first `forgiven` batches of a pass, which wait for its start, are not timed. Timing ends
    after a whole round of the workers, as their batches arrive together.
    """
    images, timed, spent, left = 0, [], 0.0, 0
    while spent < seconds or len(timed) % workers:
        count, wait, is_first = next(steps)
        images, left = images + count, forgiven if is_first else left - 1
        if left <= 0:
            timed.append(count)
            spent += wait
    return sum(timed) / spent, images


def _processes() -> list[psutil.Process]:
    servers = [each.pid for each in registry.serving() if each.options.hang_timeout == os.getpid()]
    roots = map(psutil.Process, [os.getpid(), *servers])
    family = (process for root in roots for process in (root, *root.children(recursive=True)))
    return [process for process in family if process.status() != psutil.STATUS_ZOMBIE]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _pss(processes: list[psutil.Process]) -> int:
    """Return their memory. A mapped file counts once and whole, even if another loader maps it."""
    private, files = 0, {}
    for process in processes:
        for mapping in process.memory_maps():
            if mapping.path.startswith("/") and not mapping.path.startswith(("/memfd", "/dev")):
                private += mapping.anonymous
                files[mapping.path] = max(
                    files.get(mapping.path, 0), mapping.rss - mapping.anonymous
                )
            else:
                private += mapping.pss
    return private + sum(files.values())


def _best_workers(make: Callable) -> int:
    def speed(workers: int) -> float:
        batches = itertools.islice(_steps(make(workers)), workers, 4 * workers)
        return 3 * workers / sum(wait for _, wait, _ in batches)

    cores = usable_cores()
    return max({cores, cores + 1, 2 * cores}, key=speed)


def _pass(steps: Iterator) -> float:
    """Run to the start of the next pass, and return the images a second."""
    batches = list(itertools.takewhile(lambda step: not step[2], steps))
    return sum(count for count, _, _ in batches) / sum(wait for _, wait, _ in batches)


def _wait_until_idle(processes: list[psutil.Process]) -> None:
    """Let the workers fill their queues now, and not while the next loader is timed."""
    while True:
        before = _cpu_seconds(processes)
        time.sleep(0.15)
        if _cpu_seconds(processes) - before < 0.03:
            return


def _run(kind: str, make: Callable) -> Iterator[dict]:
    """Yield the figures of the start, and then of one round for each duration that stdin gives."""
    is_ours = kind in _OUR_KINDS
    has_store = is_ours or kind == "ffcv"
    workers = usable_cores() if has_store else _best_workers(make)
    began = time.perf_counter()
    steps = _steps(make(workers))
    next(steps)
    start = {"workers": workers, "first_batch_seconds": time.perf_counter() - began}
    if has_store:
        start["first_epoch_images_per_second"] = _pass(steps)
        _pass(steps)
    _wait_until_idle(_processes())
    yield start

    for line in sys.stdin:
        for _ in range(2 * workers + 4):  # These lay ready.
            next(steps)
        processes = _processes()
        cpu, trainer = _cpu_seconds(processes), time.process_time()
        speed, images = _timed(steps, float(line), workers, 0 if is_ours else workers)
        trainer, cpu = time.process_time() - trainer, _cpu_seconds(processes) - cpu
        memory = _pss(processes)
        _wait_until_idle(processes)
        yield {
            "images_per_second": speed,
            "cpu_microseconds_an_image": cpu / images * 1e6,
            "trainer_cpu_ms_a_batch": trainer / images * BATCH * 1e3,
            "pss_mib": memory / 2**20,
        }


def _main(kind: str, path: str, *details: object) -> None:
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with contextlib.ExitStack() as stack:
        for figures in _run(kind, _maker(kind, Path(path), details, stack)):
            print(json.dumps(figures), file=out, flush=True)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
