"""Measuring the CPU time of this process and of all that it starts."""

import contextlib
import ctypes
import itertools
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import inputs
from loader_client import ZmqDataset

_SET_CHILD_SUBREAPER = 36
_ROUNDS = 3
# A stream's first batches also map its slots.
_WARM_BATCHES = 8


@dataclass(frozen=True)
class Row:
    """One line of the table. Both functions return CPU seconds, the second for each library.

    The seconds are for one `unit`. A cost that `is_paid_once` does not return with each epoch.
    """

    name: str
    ours: Callable[[], float]
    libraries: Callable[[], dict[str, float]]
    unit: str = "sample"
    is_paid_once: bool = False


def adopt_orphans() -> None:
    """Keep a server that a dataset detaches among our descendants, so that its time counts."""
    if ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("This process cannot adopt its orphans, so their time would be missed.")


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _spent(processes: Sequence[psutil.Process]) -> float:
    """Return the CPU seconds of these processes and of the children that they have reaped."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            times = process.cpu_times()
            # This is Linux's number for a process's CPU clock, which is finer than psutil's ticks.
            total += time.clock_gettime(~process.pid << 3 | 2)
            total += times.children_user + times.children_system
    return total


def cost_of(work: Callable[[], object]) -> float:
    """Return the CPU seconds of one call."""
    before = _spent(_family())
    work()
    return _spent(_family()) - before


def run(*words: object) -> None:
    """Run a program, and show its output only if it fails."""
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, words))} failed:\n{result.stdout}{result.stderr}")


def command_cost(*words: object) -> float:
    return cost_of(lambda: run(*inputs.COMMAND, *words))


class Meter:
    """It times steady work for about `seconds` of CPU, and owns the server that was last used."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.seconds = folder, seconds
        self._server = contextlib.ExitStack()
        self._store: Path | None = None
        self._addresses = ("", "")

    def close(self) -> None:
        self._server.close()
        self._store = None

    def address(self, store: Path, over_tcp: bool = False) -> str:
        """Return an address of a server with one worker for this store."""
        if store != self._store:
            self.close()
            with socket.create_server(("127.0.0.1", 0)) as free:
                tcp = f"tcp://127.0.0.1:{free.getsockname()[1]}"
            plugin = Path(__file__).with_name("plugin.py")
            flags = "--workers=1", f"--bind={tcp}", "--insecure", f"--plugin={plugin}"
            self._server.enter_context(inputs.server(store, *flags))
            # A dataset that is given the store's path finds the server that was started for it.
            self._store, self._addresses = store, (str(store), tcp)
        return self._addresses[over_tcp]

    def served(self, store: Path, chain: object, over_tcp: bool = False, **options) -> float:
        """Return the CPU seconds of a sample from a `ZmqDataset`, after its first epoch."""
        address = self.address(store, over_tcp)
        with ZmqDataset(address, chain, shuffle=True, drop_last=True, **options) as dataset:
            counts = (len(batch["index"]) for batch in inputs.forever(dataset))
            sum(itertools.islice(counts, max(len(dataset), _WARM_BATCHES)))
            return self.steady(lambda: next(counts), _family(), self.seconds)

    def epochs(self, loader: object, count: int) -> float:
        """Return the CPU seconds of a sample from a `DataLoader`, after its first epoch."""

        def epoch() -> int:
            for _ in loader:
                pass
            return count

        epoch()
        return self.steady(epoch, _family(), self.seconds)

    def called(self, function: Callable, samples: Sequence) -> float:
        """Return the CPU seconds of a library's function on one of these samples."""
        stream: Iterator = itertools.cycle(samples)
        function(next(stream))

        def step() -> int:
            for sample in itertools.islice(stream, 4):
                function(sample)
            return 4

        return self.steady(step, [], self.seconds / 3)

    @staticmethod
    def steady(step: Callable[[], int], processes: list[psutil.Process], seconds: float) -> float:
        """Return the median cost of a sample over some rounds of `step`, which counts its samples.

        Without `processes`, only this one counts.
        """
        clock = (lambda: _spent(processes)) if processes else time.process_time
        costs = []
        for _ in range(_ROUNDS):
            count, spent, began, steps = 0, 0.0, clock(), 1
            while spent < seconds / _ROUNDS:
                # The steps between two looks at the clocks double, as looking costs time too.
                count += sum(step() for _ in range(steps))
                spent = clock() - began
                steps *= 2 if spent < seconds / _ROUNDS / 4 else 1
            costs.append(spent / count)
        return statistics.median(costs)
