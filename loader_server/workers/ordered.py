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


class Runner(Generic[_Job, _Reply]):
    """Workers for one run of jobs. The first starts at once, while the caller prepares the jobs.

    `module` calls `worker.serve_jobs`. A shortage, or an exception in a worker, is no fault of a
    sample and is raised: which samples a store has must not depend on the machine. That error
    names the sample through `name_of(job, place)`.
    """

    def __init__(
        self,
        module: str,
        reply_type: type[_Reply],
        workers: int,
        name_of: Callable[[_Job, int], str],
        hang_seconds: float = 120.0,
    ) -> None:
        self._count, self._name_of = workers, name_of
        self._waiting: deque[_Pending[_Job, _Reply]] = deque()
        program = Program(module, hang_seconds, _DEATHS_ON_A_SAMPLE)
        self._pool = WorkerPool[_Pending[_Job, _Reply], _Reply](program, reply_type, self)
        self._pool.grow(1)

    def finished(self, job: _Pending[_Job, _Reply], reply: _Reply) -> None:
        job.outcome = reply

    def put_back(self, job: _Pending[_Job, _Reply]) -> None:
        self._waiting.appendleft(job)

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

    def _feed(self) -> None:
        pool, waiting = self._pool, self._waiting
        pool.grow(min(self._count, len(waiting) + sum(len(each.jobs) for each in pool.workers)))
        for worker in pool.workers:
            if waiting and worker.is_ready and not worker.jobs and not worker.is_stopped:
                pool.assign(worker, waiting.popleft())

    def run(
        self, jobs: Iterable[_Job], tick: Callable[[], None] = lambda: None
    ) -> Generator[_Reply | Crash, None, None]:
        """Yield each job's reply, or a `Crash` if one of its samples has ended two workers.

        `tick` is called ten times a second while it waits. The workers end with the generator.
        """
        taken: deque[_Pending[_Job, _Reply]] = deque()
        untaken, ticked = iter(jobs), time.monotonic()
        with contextlib.closing(self):
            while True:
                for job in itertools.islice(untaken, _READ_AHEAD * self._count - len(taken)):
                    taken.append(_Pending(job))
                    self._waiting.append(taken[-1])
                    self._feed()
                if not taken:
                    return
                self._pool.attend(_TICK if taken[0].outcome is None else 0.0)
                now = time.monotonic()
                if now - ticked >= _TICK:
                    # While the caller was busy or suspended, no worker could deliver.
                    self._pool.check(min(now - ticked, 2 * _TICK))
                    ticked = now
                    tick()
                self._feed()
                if (outcome := taken[0].outcome) is not None:
                    taken.popleft()
                    yield outcome

    def close(self) -> None:
        self._pool.close()
