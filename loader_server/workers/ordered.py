"""Run jobs on workers that start as they are needed, and give their outcomes in order."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from loader_server import processes
from loader_server.messages import Failure
from loader_server.workers.pool import Crash, PoolJob, WorkerPool

_Job = TypeVar("_Job")
_Reply = TypeVar("_Reply")
_TICK = 0.1
# So many jobs for each worker may be taken and not yet yielded. Their replies wait in memory.
_READ_AHEAD = 3


@dataclass(eq=False)
class _OrderedJob(PoolJob):
    outcome: Any = None


class Runner(WorkerPool[_OrderedJob], Generic[_Job, _Reply]):
    """Workers for one run of jobs. The first starts at once, while the caller prepares the jobs.

    `module` calls `worker.serve_jobs`. A shortage, or an exception in a worker, is raised and not
    blamed on a sample: which samples a store has must not depend on the machine. That error names
    the sample through `name_of(job, place)`.
    """

    deaths_on_a_sample = 2

    def __init__(
        self,
        module: str,
        reply_type: type[_Reply],
        workers: int,
        name_of: Callable[[_Job, int], str],
        hang_seconds: float = 120.0,
    ) -> None:
        super().__init__(module, reply_type, hang_seconds)
        self._most_workers, self._name_of = workers, name_of
        self._waiting: deque[_OrderedJob] = deque()
        self.grow(1)

    def finished(self, job: _OrderedJob, reply: _Reply) -> None:
        job.outcome = reply

    def put_back(self, job: _OrderedJob) -> None:
        self._waiting.appendleft(job)

    def crashed(self, job: _OrderedJob, crash: Crash) -> None:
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
        unfinished = len(self._waiting) + sum(len(worker.jobs) for worker in self.workers)
        self.grow(min(self._most_workers, unfinished))
        for worker in self.workers:
            if self._waiting and worker.is_ready and not worker.jobs and not worker.is_stopped:
                self.assign(worker, self._waiting.popleft())

    def run(
        self, jobs: Iterable[_Job], tick: Callable[[], None] = lambda: None
    ) -> Generator[_Reply | Crash, None, None]:
        """Yield each job's reply, or a `Crash` if one of its samples has ended two workers.

        `tick` is called ten times a second while it waits. The workers end with the generator.
        """
        taken: deque[_OrderedJob] = deque()
        untaken, ticked = iter(jobs), time.monotonic()
        with contextlib.closing(self):
            while True:
                for job in itertools.islice(untaken, _READ_AHEAD * self._most_workers - len(taken)):
                    taken.append(_OrderedJob(job))
                    self._waiting.append(taken[-1])
                    self._feed()
                if not taken:
                    return
                self.attend(_TICK if taken[0].outcome is None else 0.0)
                now = time.monotonic()
                if now - ticked >= _TICK:
                    # While the caller was busy or suspended, no worker could deliver.
                    self.check(min(now - ticked, 2 * _TICK))
                    ticked = now
                    tick()
                self._feed()
                if taken[0].outcome is not None:
                    yield taken.popleft().outcome
