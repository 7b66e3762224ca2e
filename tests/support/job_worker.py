"""A worker for a `Runner` whose samples are orders: sleep, die, hang, or do nothing."""

import os
import signal
import time

import msgspec

from loader_server.workers.worker import serve_jobs


class Job(msgspec.Struct):
    samples: list[str]
    size: int = 0


class Reply(msgspec.Struct):
    samples: list[str]
    pid: int
    payload: bytes


def _obey(order, argument=""):
    if order == "sleep":
        time.sleep(float(argument))
    elif order == "raise":
        raise ValueError("as ordered")
    elif order == "allocate":
        bytes(1 << 60)
    elif order.startswith("SIG") and not os.path.exists(argument):
        if argument:  # A file that makes the order hold only once.
            open(argument, "x").close()
        os.kill(os.getpid(), signal.Signals[order])


def _answer(job, progress):
    for place, sample in enumerate(job.samples):
        progress[0] = place
        _obey(*sample.split(" ", 1))
    return Reply(job.samples, os.getpid(), payload=bytes(range(251)) * job.size)


if __name__ == "__main__":
    serve_jobs(Job, _answer)
