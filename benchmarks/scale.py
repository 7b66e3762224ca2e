"""How parsing, memory, slots and the dispatcher hold up as data sets and machines grow."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import inputs
from loader_client import ZmqDataset, ops
from loader_server.cli.status import ask
from tests.support.servers import slots_held

CLIENT = """
import json, sys, psutil
from loader_client import ZmqDataset, ops
def private(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))
ds = ZmqDataset(sys.argv[1], [ops.Resize((8, 8))], shuffle=True)
for _ in ds:
    pass
server = psutil.Process(int(sys.argv[2]))
print(json.dumps([private(pid) for pid in ("self", server.pid, server.children()[0].pid)]))
"""
PARSER = """
import sys, time
from loader_server.sources.opening import ListSpec, Watch, read_labels
began = time.perf_counter()
assert len(read_labels(ListSpec((sys.argv[1],)), Watch()).samples) == int(sys.argv[2])
print(time.perf_counter() - began)
"""
SLEEPY = """
import time, loader_server
@loader_server.op
def sleep(sample, rng):
    time.sleep(0.02)
    return sample
"""


def _parse(file: Path, count: int) -> float:
    return float(subprocess.check_output([sys.executable, "-c", PARSER, file, str(count)]))


def parsing(data: inputs.Inputs) -> list[tuple]:
    """Each list is parsed in a new process."""
    small, large = (data.folder / f"{count}.txt" for count in (100_000, 1_000_000))
    lines = [f"n{at % 1000:08}/n_{at}.JPEG {at % 1000}\n" for at in range(1_000_000)]
    small.write_text("".join(lines[:100_000]))
    large.write_text("".join(lines))
    runs = [(small, 100_000), (large, 1_000_000)]
    few, many = np.median([[_parse(*run) for run in runs] for _ in range(5)], axis=0)
    return [
        ("parse 1,000,000 lines, s", many, "<=", 5),
        ("... against 100,000 lines", many / few, "<=", 13),
    ]


def memory(data: inputs.Inputs) -> list[tuple]:
    used = []
    for count in (100_000, 1_000_000):
        inputs.build(inputs.tiny_list(data.folder, count), store := data.folder / f"{count}.store")
        with inputs.server(store) as (address, process):
            used.append(
                json.loads(
                    subprocess.check_output(
                        [sys.executable, "-c", CLIENT, address, str(process.pid)]
                    )
                )
            )
    client, dispatcher, worker = (np.array(used[1]) - used[0]) / 900_000
    return [
        ("private bytes a sample, client", client, "<=", 32),
        ("private bytes a sample, dispatcher", dispatcher, "<=", None),
        ("private bytes a sample, worker (0, within the noise of 1)", worker, "<=", 1),
    ]


def dispatcher(data: inputs.Inputs) -> list[tuple]:
    os.environ["PYTHONPATH"] = os.getcwd()
    command = [sys.executable, "-m", "benchmarks.idle_server"]
    with inputs.server(data.store("faces"), "--workers=64", command=command) as (address, process):
        while not all(worker.ready for worker in ask(address).workers):
            time.sleep(0.5)
        with ZmqDataset(address) as ds:
            server = psutil.Process(process.pid)
            batches, count = inputs.forever(ds), 0
            cpu, began = sum(server.cpu_times()[:2]), time.perf_counter()
            while (elapsed := time.perf_counter() - began) < data.flags.seconds:
                next(batches)
                count += 1
            cpu = sum(server.cpu_times()[:2]) - cpu
    return [
        (
            "dispatcher with 64 idle workers and a client on the same cores, batches/s",
            count / elapsed,
            ">=",
            5000,
        ),
        ("... its own CPU a batch, µs", cpu / count * 1e6, "<=", 200),
    ]


def slots(data: inputs.Inputs) -> list[tuple]:
    """Compare eight ranks on 16 workers with ranks that each ask for all of those.

    Workers that sleep stand for 16 cores, so that too narrow a window shows on any machine.
    """
    (plugin := data.folder / "sleepy.py").write_text(SLEEPY)
    rows, flags = [], ["--workers=16", f"--plugin={plugin}"]
    with inputs.server(data.store("faces"), *flags) as (address, _):
        while not all(worker.ready for worker in ask(address).workers):
            time.sleep(0.5)

        def run(chain: list, size: int, prefetch: int | None) -> tuple[float, int]:
            options = {"batch_size": size, "shuffle": True, "prefetch": prefetch, "world_size": 8}
            with contextlib.ExitStack() as stack:
                ranks = [
                    stack.enter_context(ZmqDataset(address, chain, rank=rank, **options))
                    for rank in range(8)
                ]
                steps = itertools.chain.from_iterable(zip(*map(inputs.forever, ranks), strict=True))
                return inputs.rate(steps, data.flags.seconds, 8 * 40), slots_held(ranks)

        asleep = [ops.CropToLandmarks(32), ops.Custom("sleep")]
        for name, work in (("faces", (inputs.OPS["faces"], 64)), ("workers asleep", (asleep, 2))):
            rounds = [(run(*work, None), run(*work, 33)) for _ in range(data.flags.rounds)]
            ratio = statistics.median(ours[0] / wide[0] for ours, wide in rounds)
            rows += [
                (f"{name}: slots held", max(ours[1] for ours, _ in rounds), "<=", 2 * 16 + 6 * 8),
                ("... with prefetch=33", max(wide[1] for _, wide in rounds), "<=", None),
                ("... speed / speed with prefetch=33", ratio, ">=", 0.97),
            ]
    return rows


def main() -> None:
    parts = {part.__name__: part for part in (parsing, dispatcher, slots, memory)}
    inputs.run_parts("scale", __doc__, parts)


if __name__ == "__main__":
    main()
