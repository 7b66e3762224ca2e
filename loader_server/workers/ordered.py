"""Run jobs on workers that start as they are needed, and give their outcomes in order."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from loader_server import processes
from loader_server.messages import Failure
from loader_server.workers.pool import Crash, Program, WorkerPool

_Job = TypeVar("_Job")
_Reply = TypeVar("_Reply")
_TICK = 0.1
_DEATHS_ON_A_SAMPLE = 2
# Jobs that are taken and not yet given back, for each worker. Their replies wait in memory.
_READ_AHEAD = 3


@dataclass(eq=False)
class _Pending(Generic[_Job, _Reply]):
    message: _Job
    deaths: list[int] = field(default_factory=list)
    outcome: _Reply | Crash | None = None


class _Backlog(Generic[_Job, _Reply]):
    """`taken` has the jobs in their order, and `waiting` those of them that need a worker."""

    def __init__(self, name_of: Callable[[_Job, int], str]) -> None:
        self._name_of = name_of
        self.taken: deque[_Pending[_Job, _Reply]] = deque()
        self.waiting: deque[_Pending[_Job, _Reply]] = deque()

    def finished(self, job: _Pending[_Job, _Reply], reply: _Reply) -> None:
        job.outcome = reply

    def put_back(self, job: _Pending[_Job, _Reply]) -> None:
        self.waiting.appendleft(job)

    def crashed(self, job: _Pending[_Job, _Reply], crash: Crash) -> None:
        name, status = self._name_of(job.message, max(crash.sample, 0)), crash.status
        name = name if crash.sample >= 0 else f"the samples that start with {name}"
        if status and (shortage := processes.shortage_behind(status, f"A worker ends on {name}")):
            raise shortage
        if status is not None and status >= 0:
            raise Failure(f"A build worker failed on {name}; its error is above.")
        if crash.sample < 0:
            raise Failure(f"A build worker ends every time on {name} ({crash.how}).")
        job.outcome = crash


def run_jobs(
    module: str,
    jobs: Iterable[_Job],
    reply_type: type[_Reply],
    workers: int,
    name_of: Callable[[_Job, int], str],
    hang_seconds: float = 120.0,
    tick: Callable[[], None] = lambda: None,
) -> Generator[_Reply | Crash, None, None]:
    """Each job's reply, or a `Crash` if one of its samples has killed or hung two workers.

    `module` calls `worker.serve_jobs`. Closing the generator ends the workers. `tick` is called
    ten times a second while it waits.

    A shortage, or an exception in the worker, is no fault of the sample and is raised: which
    samples a store has must not depend on the machine. That error names the sample through
    `name_of(job, place)`.
    """
    backlog: _Backlog[_Job, _Reply] = _Backlog(name_of)
    taken, waiting, untaken = backlog.taken, backlog.waiting, iter(jobs)
    program = Program(module, hang_seconds, _DEATHS_ON_A_SAMPLE)
    pool: WorkerPool[_Pending[_Job, _Reply], _Reply] = WorkerPool(program, reply_type, backlog)

    def feed() -> None:
        pool.grow(min(workers, len(waiting) + sum(len(each.jobs) for each in pool.workers)))
        for worker in pool.workers:
            if waiting and worker.is_ready and not worker.jobs and not worker.is_stopped:
                pool.assign(worker, waiting.popleft())

    with contextlib.closing(pool):
        ticked = time.monotonic()
        while True:
            for job in itertools.islice(untaken, _READ_AHEAD * workers - len(taken)):
                taken.append(_Pending(job))
                waiting.append(taken[-1])
                feed()
            if not taken:
                return
            pool.attend(_TICK if taken[0].outcome is None else 0.0)
            now = time.monotonic()
            if now - ticked >= _TICK:
                # While the caller was busy or suspended, no worker could deliver.
                pool.check(min(now - ticked, 2 * _TICK))
                ticked = now
                tick()
            feed()
            if (outcome := taken[0].outcome) is not None:
                taken.popleft()
                yield outcome
