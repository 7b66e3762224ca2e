"""Serving over TCP on loopback, with the client on the same cores as the servers."""

import contextlib
import statistics
import subprocess
import sys
import time

import psutil
import torch

from benchmarks import inputs
from benchmarks.inputs import TCP
from loader_client import ZmqDataset
from loader_client.protocol import keys

RELAY = """
import sys
from benchmarks.relay import Relay
with Relay(sys.argv[1], float(sys.argv[2])) as relay:
    print(relay.address, flush=True)
    sys.stdin.read()
"""


def stream(stack: contextlib.ExitStack, source, work: str = "faces", **options):
    chain = inputs.OPS[work][: -1 if options.get("dtype") == torch.uint8 else None]
    batches = inputs.forever(
        stack.enter_context(ZmqDataset(source, chain, shuffle=True, **options))
    )
    inputs.rate(batches, 1.5, skip=0)
    return batches


def race(data: inputs.Inputs, *streams) -> list[float]:
    rounds = [
        [inputs.rate(each, data.flags.seconds, 30) for each in streams]
        for _ in range(data.flags.rounds)
    ]
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def transport(data: inputs.Inputs) -> list[tuple]:
    store, folder = data.store("faces"), data.folder / "keys"
    keys.generate(folder)
    with contextlib.ExitStack() as stack:
        local, plain, curve = (
            stack.enter_context(inputs.server(store, *flags))[0]
            for flags in ([], TCP, [*TCP, f"--keys={folder}"])
        )
        rates = race(
            data,
            stream(stack, local),
            stream(stack, plain),
            stream(stack, plain, dtype=torch.uint8),
            stream(stack, curve, keys=folder),
        )
    return [
        ("faces, local, images/s", rates[0], ">=", None),
        ("faces over TCP / local", rates[1] / rates[0], ">=", 0.7),
        ("... without the client's conversion to floats", rates[2] / rates[0], ">=", None),
        ("faces over TCP with CURVE / without", rates[3] / rates[1], ">=", None),
    ]


def delay(data: inputs.Inputs) -> list[tuple]:
    """Both streams pass through a relay, so that the relay's own cost is in both."""
    with contextlib.ExitStack() as stack:
        address, streams = stack.enter_context(inputs.server(data.store("faces"), *TCP))[0], []
        for seconds in ("0", "0.02"):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            relay = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", RELAY, address, seconds], **pipes)
            )
            streams.append(stream(stack, relay.stdout.readline().strip()))
        prompt, delayed = race(data, *streams)
    return [("faces with 20 ms of delay / without", delayed / prompt, ">=", 0.8)]


def several(data: inputs.Inputs) -> list[tuple]:
    """On faces over TCP, the client needs most of a core itself, so local sockets are timed too."""
    rows, jpeg = [], data.store("photos", "--encoding=jpeg")
    for work, store, way in (
        ("photos", jpeg, "tcp://127.0.0.{}:*"),
        ("faces", data.store("faces"), "tcp://127.0.0.{}:*"),
        ("faces", data.store("faces"), f"ipc://{data.folder}/{{}}"),
    ):
        with contextlib.ExitStack() as stack:
            (first, _), (second, process) = (
                stack.enter_context(
                    inputs.server(store, "--workers=1", "--insecure", "--bind", way.format(at))
                )
                for at in (1, 2)
            )
            both, name = stream(stack, [first, second], work), f"{work}, {way[:3]}"
            one, two = race(data, stream(stack, first, work), both)
            rows.append((f"{name}: two one-worker servers / one", two / one, ">=", 1.6))
            inputs.rate(both, 1)
            psutil.Process(process.pid).suspend()
            lost = (1 - inputs.rate(both, 5, skip=0) / one) * 5
            process.kill()
            rows.append(
                (f"{name}: a server that goes silent costs, beyond its share, s", lost, "<=", 3)
            )
    return rows


def sizing(data: inputs.Inputs) -> list[tuple]:
    """Measure the CPU time of server and client for an image that is sent over TCP."""
    rows, folder = [], data.folder / "sizing-keys"
    keys.generate(folder)
    for work, store in (
        ("faces", data.store("faces")),
        ("photos", data.store("photos", "--encoding=jpeg")),
    ):
        for name, flags, options in (
            ("plain", [], {}),
            ("CURVE", [f"--keys={folder}"], {"keys": folder}),
        ):
            with contextlib.ExitStack() as stack:
                address, process = stack.enter_context(inputs.server(store, *TCP, *flags))
                batches = stream(stack, address, work, dtype=torch.uint8, **options)
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                cpu, own = -sum(sum(each.cpu_times()[:2]) for each in family), -time.process_time()
                images = inputs.rate(batches, data.flags.seconds, skip=0) * data.flags.seconds
                cpu += sum(sum(each.cpu_times()[:2]) for each in family)
                own += time.process_time()
                rows.append(
                    (f"{work}, {name}: server's CPU an image, µs", cpu / images * 1e6, "<=", None)
                )
                rows.append(
                    (
                        f"{work}, {name}: client's CPU an image, as uint8, µs",
                        own / images * 1e6,
                        "<=",
                        None,
                    )
                )
        size = inputs.served_bytes(store) / data.flags.samples
        rows.append((f"{work}: stored kB an image", size / 1000, "<=", None))
    return rows


def main() -> None:
    torch.set_num_threads(1)
    inputs.run_parts(
        "network", __doc__, {part.__name__: part for part in (transport, delay, several, sizing)}
    )


if __name__ == "__main__":
    main()
