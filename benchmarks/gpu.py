"""`make gpu-check`: the CUDA tests, and our speed into a GPU beside `DataLoader(pin_memory=True)`.

It needs only torch and our dependencies, and draws its own data.
"""

import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from benchmarks import baselines, inputs
from loader_client import ZmqDataset
from loader_server.machine import usable_cores
from tests.gpu import checks, dropin_checks

BLOCKS, RAW = ("photos", "--encoding=blocks"), ("photos", "--encoding=raw")
# With start-up and the benchmark, the whole stays under eight minutes even if checks hang.
_SECONDS_FOR_CHECKS = 150
Work = Callable[[torch.Tensor, torch.Tensor], object]


def run_checks(data: inputs.Inputs) -> Iterator[tuple[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        remote = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    binds = f"--bind=ipc://{data.folder}/socket", f"--bind={remote}", "--insecure"
    with inputs.server(data.store(*BLOCKS), "--workers=2", *binds) as (local, _):
        deadline = time.monotonic() + _SECONDS_FOR_CHECKS
        for check in checks.CHECKS + dropin_checks.CHECKS:
            addresses = (local, remote) if check in checks.CHECKS else ()
            is_late = time.monotonic() > deadline
            outcome = "FAILED: no time was left" if is_late else checks.run(check, *addresses)
            name = check.__name__.replace("_", " ")
            print(f"{name}: {outcome}", file=sys.stderr)
            yield name, "FAILED" if outcome.startswith("FAILED") else outcome


def training_step(device: str) -> Work:
    """A small network, so that the GPU is quick enough to wait for its loader."""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128), (128, 256), (256, 512)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images), labels % 1000)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def rate(batches: Iterator, work: Work, seconds: float, device: str) -> float:
    """Images a second, once what lay ready is used up."""

    def one() -> int:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in next(batches))
        work(images, labels)
        return len(images)

    wait = getattr(torch, device).synchronize
    for _ in range(4 * usable_cores() + 8):
        one()
    wait()
    count, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        count += one()
    wait()
    return count / (time.perf_counter() - began)


def race(data: inputs.Inputs, device: str = "cuda") -> Iterator[tuple[str, str]]:
    """The loaders take turns. The `DataLoader`'s pass is endless, so no epoch's start slows it."""
    plain = baselines.Tuned(data.list_of("photos"))
    endless = torch.utils.data.RandomSampler(plain, replacement=True, num_samples=10**9)
    options = {"shuffle": True, "fields": ("image", "label"), "device": device}
    peer = "DataLoader(pin_memory=True), OpenCV, full files"
    loaders = {
        peer: baselines.loader(
            plain, usable_cores(), shuffle=False, sampler=endless, pin_memory=True
        ),
        "ours, blocks 512": ZmqDataset(data.store(*BLOCKS), inputs.OPS["photos"], **options),
        "ours, raw 512": ZmqDataset(data.store(*RAW), inputs.OPS["photos"], **options),
    }
    streams = {name: inputs.forever(loader) for name, loader in loaders.items()}
    on_gpu = [tensor.to(device) for tensor in next(streams[peer])]
    step = training_step(device)
    for title, work in (("into the GPU", lambda *_: None), ("training", step)):
        rounds = [
            {name: rate(each, work, data.flags.seconds, device) for name, each in streams.items()}
            for _ in range(data.flags.rounds)
        ]
        speeds = {name: statistics.median(each[name] for each in rounds) for name in streams}
        for name, speed in speeds.items():
            yield f"{title}: {name}", f"{speed:,.0f} images/s, {speed / speeds[peer]:.2f}x"
    alone = rate(inputs.forever([on_gpu]), step, data.flags.seconds, device)
    yield "training: no loader", f"{alone:,.0f} images/s"


def main() -> None:
    flags = inputs.parser(__doc__)
    flags.set_defaults(seconds=3)
    chosen = flags.parse_args()
    # is_available() would start CUDA, and the checks fork.
    if not torch.cuda.device_count():
        sys.exit("torch finds no GPU, so nothing was checked. See nvidia-smi, and torch's build.")
    torch.set_num_threads(1)
    rows: list[tuple[str, str]] = []
    with inputs.prepared(chosen) as data:
        try:
            for part in (run_checks, race):
                for row in part(data):
                    rows.append(row)
            data.save("gpu", {"gpu": torch.cuda.get_device_name(), "rows": dict(rows)})
        finally:
            table = Table(f"torch {torch.__version__}, {usable_cores()} cores", "Result")
            for row in rows:
                table.add_row(*map(Text, row))
            Console(width=120).print(table)
    sys.exit(any(outcome == "FAILED" for _, outcome in rows))


if __name__ == "__main__":
    main()
