"""`make gpu-check`: the CUDA tests, and our speed into a GPU and under two ResNets.

It draws its own data, and needs only our dependencies. The ResNets also need torchvision, and the
last part needs DALI.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

import loader_client
from benchmarks import inputs, peers
from loader_client import ZmqDataset, ops
from loader_server.machine import usable_cores
from tests.gpu import checks, dropin_checks

BATCH, SIDE, TRAINING_CORES = 256, 224, 4
LEAST_SHARE, LEAST_OVER_DALI = 0.97, 2
_MIXES = ops.RandomChoice([ops.MixUp(num_classes=1000), ops.CutMix(num_classes=1000)])
MIXED = [*inputs.OPS["photos"], ops.RandomErasing(0.25, value="random"), _MIXES]
Rows = Iterator[tuple[str, str]]
Work = Callable[[torch.Tensor, torch.Tensor], object]


def run_checks(data: inputs.Inputs) -> Rows:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        remote = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    binds = f"--bind=ipc://{data.folder}/socket", f"--bind={remote}", "--insecure"
    with inputs.server(data.store("photos"), "--workers=2", *binds) as (local, _):
        for check in checks.CHECKS + dropin_checks.CHECKS:
            addresses = (local, remote) if check in checks.CHECKS else ()
            yield check.__name__.replace("_", " "), checks.run(check, *addresses)


def rate(batches: Iterator, seconds: float, work: Work = lambda *_: None, skip: int = 40) -> float:
    """Return images a second, once the batches that lay ready are used up."""

    def one() -> int:
        images, labels = (tensor.cuda(non_blocking=True) for tensor in next(batches))
        work(images, labels)
        return len(images)

    for _ in range(skip):
        one()
    torch.cuda.synchronize()
    count, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        count += one()
    torch.cuda.synchronize()
    return count / (time.perf_counter() - began)


def medians(data: inputs.Inputs, runs: dict[str, Callable[[float], float]]) -> dict[str, float]:
    """Let the runs take turns, and return the median rate of each."""
    rounds = [[run(data.flags.seconds) for run in runs.values()] for _ in range(data.flags.rounds)]
    return dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


@contextlib.contextmanager
def ours(data: inputs.Inputs, workers: int, chain: list, **options: object) -> Iterator[Iterator]:
    """Give endless batches from the default store, whose server has this many workers."""
    options |= {"batch_size": BATCH, "shuffle": True, "drop_last": True, "device": "cuda"}
    with (
        inputs.server(data.store("photos"), f"--workers={workers}") as (address, _),
        ZmqDataset(address, chain, fields=("image", "label"), **options) as dataset,
    ):
        yield inputs.forever(dataset)


def link(data: inputs.Inputs) -> Rows:
    pinned = torch.zeros(BATCH, 3, SIDE, SIDE, dtype=torch.uint8).pin_memory()
    most = rate(inputs.forever([(pinned, pinned[:0])]), data.flags.seconds)
    gigabytes = most * pinned[0].nbytes / 1e9
    yield "The link alone, with uint8 images", f"{most:,.0f} images/s, {gigabytes:.1f} GB/s"
    cores = usable_cores()
    counts = sorted({min(2**power, cores) for power in range(7)})
    runs = [(f"{count} workers", count, inputs.OPS["photos"]) for count in counts]
    for name, workers, chain in [*runs, (f"{cores} workers, erasing and mixing", cores, MIXED)]:
        with ours(data, workers, chain) as batches:
            speed = medians(data, {name: functools.partial(rate, batches)})[name]
        yield f"ZmqDataset into the GPU, {name}", f"{speed:,.0f} images/s, {speed / most:.2f} of it"


def training_step(name: str) -> Work:
    """Return a step of SGD on one of torchvision's models, in bfloat16 and with channels last."""
    import torchvision

    model = torchvision.models.get_model(name).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels % 1000)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def resnets(data: inputs.Inputs) -> Rows:
    """The trainer and its loader share four cores. Each `DataLoader` has one endless pass."""
    if not peers.is_installed("torchvision"):
        yield "ResNets", "not run: it needs torchvision"
        return
    from benchmarks.dropin import Photos

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:TRAINING_CORES])
    cores, photos = usable_cores(), Photos(data.list_of("photos"))
    endless = torch.utils.data.RandomSampler(photos, num_samples=10**9)
    options = {"batch_size": BATCH, "sampler": endless, "num_workers": cores}
    streams = {
        "our DataLoader": iter(loader_client.DataLoader(photos, device="cuda", **options)),
        "torch's DataLoader": iter(torch.utils.data.DataLoader(photos, pin_memory=True, **options)),
    }
    rate(streams["our DataLoader"], 0, skip=2 * len(photos) // BATCH)  # This fills its cache.
    with ours(data, cores, inputs.OPS["photos"]) as batches:
        streams = {"no loader": inputs.forever([next(batches)]), "ZmqDataset": batches} | streams
        for model in ("resnet18", "resnet50"):
            timed = functools.partial(rate, work=training_step(model), skip=2 * cores + 4)
            runs = {name: functools.partial(timed, stream) for name, stream in streams.items()}
            for name, speed in (speeds := medians(data, runs)).items():
                share = speed / speeds["no loader"]
                has_target = name in ("ZmqDataset", "our DataLoader")
                verdict = against(share, LEAST_SHARE) if has_target else f"{share:.2f}"
                yield f"{model} on {cores} cores, {name}", f"{speed:,.0f} images/s, {verdict}"


def dali(data: inputs.Inputs) -> Rows:
    """DALI decodes the files on the GPU, and we read the default store."""
    if not peers.is_installed("nvidia.dali"):
        yield "DALI's GPU pipeline", "not run: DALI is not installed"
        return
    theirs = peers.dali_pipeline(data.list_of("photos"), usable_cores(), BATCH, gpu=0)

    def their_rate(seconds: float) -> float:
        nothing = torch.empty(BATCH, 0, device="cuda")
        return rate(inputs.forever([(nothing, nothing)]), seconds, lambda *_: theirs.run())

    with ours(data, usable_cores(), inputs.OPS["photos"]) as batches:
        speeds = medians(data, {"DALI": their_rate, "ours": functools.partial(rate, batches)})
    verdict = against(speeds["ours"] / speeds["DALI"], LEAST_OVER_DALI)
    yield "DALI's GPU pipeline", f"{speeds['DALI']:,.0f} images/s"
    yield "ZmqDataset beside it", f"{speeds['ours']:,.0f} images/s, {verdict}"


def against(ratio: float, target: float) -> str:
    return f"{ratio:.3f} ({target} {'met' if ratio >= target else 'MISSED'})"


# Each part, and the seconds after which it is ended. With the start, they stay under eight minutes.
PARTS = {
    "checks": (run_checks, 130),
    "link": (link, 80),
    "resnets": (resnets, 150),
    "dali": (dali, 50),
}


def in_own_process(name: str, data: inputs.Inputs) -> Rows:
    """Run a part in a fork, so that it starts CUDA afresh, and can be ended if it hangs."""
    part, seconds = PARTS[name]

    def child() -> None:
        os.setpgid(0, 0)
        try:
            for row in part(data):
                theirs.send(row)
        except BaseException:
            theirs.send((name, f"FAILED: {traceback.format_exc()}"))
        theirs.send(None)

    rows, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    deadline = time.monotonic() + seconds
    try:
        while (is_in_time := rows.poll(deadline - time.monotonic())) and (row := rows.recv()):
            yield row
        if not is_in_time:
            yield name, f"FAILED: it did not end in {seconds} s"
    finally:
        process.join(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its servers and workers too.


def main() -> None:
    flags = inputs.parser(__doc__)
    flags.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    flags.set_defaults(seconds=2)
    chosen = flags.parse_args()
    # is_available() would start CUDA, and the parts fork.
    if not torch.cuda.device_count():
        sys.exit("torch finds no GPU, so nothing was checked. See nvidia-smi, and torch's build.")
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    rows: dict[str, str] = {}
    with inputs.prepared(chosen) as data:
        data.store("photos")
        for part in chosen.only:
            for name, outcome in in_own_process(part, data):
                print(f"{name}: {outcome}", file=sys.stderr)
                rows[name] = "FAILED" if outcome.startswith("FAILED") else outcome
        gpu = torch.cuda.get_device_name()
        data.save("gpu", {"gpu": gpu, "rows": rows})
    table = Table(f"{gpu}, torch {torch.__version__}, {usable_cores()} cores", "Result")
    for row in rows.items():
        table.add_row(*map(Text, row))
    Console(width=120).print(table)
    sys.exit("FAILED" in rows.values())


if __name__ == "__main__":
    main()
