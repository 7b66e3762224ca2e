"""A soak under random kills, what a killed worker costs, and several jobs on one server."""

import contextlib
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil
import torch
import xxhash

from benchmarks import inputs
from loader_client import LoaderError, ZmqDataset, ops
from loader_server.cli.status import ask
from loader_server.service import registry

JOB = """
import sys, torch
from benchmarks import inputs
from loader_client import ZmqDataset
torch.set_num_threads(1)
ds = ZmqDataset(sys.argv[1], inputs.OPS["faces"], shuffle=True, seed=int(sys.argv[2]))
batches = inputs.forever(ds)
inputs.rate(batches, 1)
print("warm", flush=True)
for line in sys.stdin:
    print(inputs.rate(batches, float(line)), flush=True)
"""
# A client without torch, which starts quickly enough to be killed often.
BYSTANDER = """
import sys
from loader_client.order.permutations import Order
from loader_client.protocol.messages import Open
from loader_client.protocol.notices import Notices
from loader_client.transport.connection import Connection
from loader_client.transport.servers import Servers
from loader_client.transport.connection import Fetcher
request = Open(ops=[{"op": "Resize", "size": [64, 64]}], batch_size=8, dtype="float32",
               channels_last=False, shared=True)
connection = Connection(Servers(sys.argv[1:], 60), request, Notices())
batches = Fetcher(connection)
shuffled = Order(connection.open(request).count, None, True, None, 0, 8, False, 0, 1)
batches.follow(shuffled, shuffled.endless(0, 0), 0)
batches.expects(shuffled, 0, 0)
batches.take()
print(flush=True)
while True:
    batches.ask()
    batches.take()
"""


def digest(batch: dict) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(batch[key].numpy().tobytes() for key in sorted(batch)))


def server_of(store) -> registry.Serving | None:
    return next(
        (each for each in registry.serving() if each.options.data.store == str(store)),
        None,
    )


def _kill_one(store, rng: random.Random) -> str | None:
    entry, victim = server_of(store), rng.choice(["worker", "worker", "server", "bystander"])
    with contextlib.suppress(LoaderError, psutil.Error):
        if entry and victim == "bystander":
            with subprocess.Popen(
                [sys.executable, "-Wignore", "-c", BYSTANDER, entry.address],
                stdout=subprocess.PIPE,
            ) as other:
                other.stdout.readline()
                time.sleep(rng.random() / 20)
                other.kill()
            return victim
        if entry and (workers := psutil.Process(entry.pid).children()):
            (rng.choice(workers) if victim == "worker" else psutil.Process(entry.pid)).kill()
            return victim
    return None


def _footprint(store) -> list[float]:
    processes = [psutil.Process(), psutil.Process(server_of(store).pid)]
    return [
        each
        for process in processes
        for each in (process.memory_info().rss / 2**20, process.num_fds())
    ]


def soak(data: inputs.Inputs) -> list[tuple]:
    store, count, kills = data.store("faces"), data.flags.batches, data.flags.kills
    chain = [ops.CropToLandmarks(32, 1.3), *inputs.OPS["faces"][1:]]
    rng, killed = random.Random(0), Counter()
    with ZmqDataset(store, chain, batch_size=4, shuffle=True) as ds:
        batches = inputs.forever(ds)
        wanted = [digest(next(batches)) for _ in range(count // 10)]
        early = _footprint(store)
        wanted += [digest(next(batches)) for _ in range(count - len(wanted))]
        calm, done = _footprint(store), 0
        due = sorted(rng.sample(range(count * 97 // 100), kills))
        turn = threading.Semaphore(0)

        def strike() -> None:
            for _ in due:
                turn.acquire()
                while not (victim := _kill_one(store, rng)):
                    time.sleep(0.05)
                killed[victim] += 1

        striker = threading.Thread(target=strike, daemon=True)
        striker.start()
        ds.set_epoch(0)
        wrong = 0
        for step, batch in enumerate(itertools.islice(inputs.forever(ds), count)):
            wrong += digest(batch) != wanted[step]
            if done < kills and due[done] == step:
                done += 1
                turn.release()
        striker.join()
        next(batches)
        inputs.rate(inputs.forever(ds), 3)
        late = _footprint(store)
    return [
        (f"soak: batches lost, repeated or changed, of {count:,}", wrong, "<=", 0),
        (
            f"soak: kills ({', '.join(f'{n} of {name}s' for name, n in killed.items())})",
            killed.total(),
            ">=",
            kills,
        ),
        ("soak: growth of the trainer under kills, MiB", late[0] - calm[0], "<=", 10),
        ("soak: more descriptors in the trainer", late[1] - calm[1], "<=", 0),
        (
            "soak: growth of the dispatcher over the run without kills, MiB",
            calm[2] - early[2],
            "<=",
            2,
        ),
        ("soak: more descriptors in the dispatcher", max(calm[3], late[3]) - early[3], "<=", 0),
    ]


def lost_seconds(batches, fault, seconds: float = 5) -> float:
    """Return the images that a fault costs, as seconds at the rate before it."""
    before = inputs.rate(batches, 2)
    fault()
    return (1 - inputs.rate(batches, seconds, skip=0) / before) * seconds


def worker(data: inputs.Inputs) -> list[tuple]:
    with (
        inputs.server(data.store("faces")) as (address, process),
        ZmqDataset(address, inputs.OPS["faces"], shuffle=True) as ds,
    ):
        batches, rows = inputs.forever(ds), []
        inputs.rate(batches, 2)
        for name, number in (("killed", signal.SIGKILL), ("stopped", signal.SIGSTOP)):
            costs = [
                lost_seconds(
                    batches,
                    lambda number=number: os.kill(ask(address).workers[0].pid, number),
                    4,
                )
                for _ in range(data.flags.rounds)
            ]
            rows.append((f"a {name} worker costs, s", statistics.median(costs), "<=", 2))
        began = time.perf_counter()
        process.send_signal(signal.SIGINT)
        process.wait()
        return [*rows, ("Ctrl-C ends the server in, s", time.perf_counter() - began, "<=", 2)]


def jobs(data: inputs.Inputs) -> list[tuple]:
    with inputs.server(data.store("faces")) as (address, _), contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        four = [
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", JOB, address, str(seed)], **pipes)
            )
            for seed in range(4)
        ]
        for job in four:
            job.stdout.readline()

        def rates(running: list) -> list[float]:
            for job in running:
                print(data.flags.seconds, file=job.stdin, flush=True)
            return [float(job.stdout.readline()) for job in running]

        rounds = [(rates(four[:1])[0], rates(four)) for _ in range(data.flags.rounds)]
    return [
        (
            "four jobs together / one job",
            statistics.median(sum(many) / one for one, many in rounds),
            ">=",
            0.9,
        ),
        (
            "the slowest job / the fastest",
            statistics.median(min(many) / max(many) for _, many in rounds),
            ">=",
            0.9,
        ),
    ]


def main() -> None:
    torch.set_num_threads(1)
    flags = inputs.parser(__doc__)
    flags.add_argument("--batches", type=int, default=100_000)
    flags.add_argument("--kills", type=int, default=200)
    inputs.run_parts(
        "faults", __doc__, {part.__name__: part for part in (worker, jobs, soak)}, flags
    )


if __name__ == "__main__":
    main()
