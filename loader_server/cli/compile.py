"""`loader-server compile`. Run as a module, this is one of its workers."""

import time
from argparse import Namespace

import numpy as np

from loader_client.protocol.errors import printable
from loader_server import kernels, machine
from loader_server.kernels import cache
from loader_server.messages import Failure, say
from loader_server.workers.ordered import Runner
from loader_server.workers.worker import serve_jobs

# Each one takes a compiler's memory, and more gain little.
_MOST_WORKERS = 8


def run(flags: Namespace) -> None:
    began, names, folder = time.monotonic(), kernels.names(), printable(cache.FOLDER, 1000)
    workers = flags.workers or min(machine.usable_cores(), _MOST_WORKERS)
    runner = Runner[list[str], list[str]](__name__, list[str], workers, lambda *_: "the kernels")
    for troubles in runner.run([names] * workers):
        if isinstance(troubles, list) and troubles:
            raise Failure(troubles[0])
    say(f"{len(names)} kernels are ready in {folder}, after {time.monotonic() - began:.1f} s.")


def _load(names: list[str], progress: np.ndarray) -> list[str]:
    kernels.load(names, lambda: not cache.TROUBLES)
    return cache.TROUBLES


if __name__ == "__main__":
    serve_jobs(list[str], _load)
