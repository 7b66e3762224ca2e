"""Start workers, hand them jobs, and replace those that die or hang.

A dead worker's jobs are handed back only after it was reaped, so no slot ever has two writers.
"""

import abc
import contextlib
import itertools
import mmap
import os
import selectors
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_server import processes
from loader_server.messages import Failure, say
from loader_server.workers import memfd, progress
from loader_server.workers.channel import Channel, decode

_STOPPED_SECONDS = 0.5
_FORKS_END_SECONDS = 1.0
_START_SECONDS = 600.0
_DEATHS_ON_A_JOB = 8
# So many workers may be lost in a row, before any has been ready and after.
_LOSSES_AT_FIRST, _LOSSES_LATER = 5, 20
_Job = TypeVar("_Job", bound="PoolJob")
_Message = TypeVar("_Message")
_Reply = TypeVar("_Reply")
TICK, _MOST_FORKS = 0.1, 8
# So many jobs for each worker may be taken and not yet yielded. Their replies wait in memory.
_READ_AHEAD = 3


@dataclass(frozen=True)
class Crash:
    """How a job keeps ending its worker.

    Attributes:
        sample: The place in the job of the sample in hand, -1 for none, or `progress.LOADING`.
        how: The cause in words, such as "SIGSEGV".
        status: The last worker's exit status, or None if it hung.
    """

    sample: int
    how: str
    status: int | None


@dataclass(eq=False)
class PoolJob:
    """A message for a worker. `deaths` has the sample that each worker died on while running it."""

    message: Any
    deaths: list[int] = field(default_factory=list, kw_only=True)


@dataclass(eq=False)
class Worker(Generic[_Job]):
    """A worker as its pool sees it. `stalled` is the seconds since its `progress` last changed."""

    process: processes.Child
    channel: Channel
    progress: memoryview
    jobs: deque[_Job] = field(default_factory=deque)
    last_progress: bytes = b""
    stalled: float = 0.0
    is_ready: bool = False
    is_stopped: bool = False
    awaits_room: bool = False


class WorkerPool(abc.ABC, Generic[_Job]):
    """Workers, for which a subclass chooses the jobs. The pool starts empty.

    Its user calls `attend` when `selector` is readable, and `check` at each `TICK`. The workers run
    `module`, which calls `worker.join_pool`. They inherit `descriptors`, and first get `setup`.
    A worker's first message is None, or the reason why none can start. Then it answers each job in
    turn. It is replaced if it spends more than `hang_seconds` on one sample.
    """

    # A job is given up when one of its samples has ended so many workers.
    deaths_on_a_sample: int

    def __init__(
        self,
        module: str,
        reply_type: type,
        hang_seconds: float,
        descriptors: tuple[int, ...] = (),
        setup: object = None,
    ) -> None:
        self._module, self._reply_type, self._hang_seconds = module, reply_type, hang_seconds
        self._descriptors, self._setup = descriptors, setup
        self._losses, self._has_shrunk = 0, False
        self.selector = selectors.DefaultSelector()
        self.workers: list[Worker[_Job]] = []
        self.size = self.restarts = 0
        self.has_served, self.checked_at = False, time.monotonic()

    @abc.abstractmethod
    def finished(self, job: _Job, reply: Any) -> None: ...

    @abc.abstractmethod
    def crashed(self, job: _Job, crash: Crash) -> None: ...

    @abc.abstractmethod
    def put_back(self, job: _Job) -> None:
        """Queue a job whose worker has gone, before those that wait."""

    def grow(self, size: int, as_forks: bool = False) -> None:
        """Have at least so many workers, unless the machine has proved too small for more."""
        if not self._has_shrunk:
            self.size = max(size, self.size)
        while len(self.workers) < self.size:
            try:
                self._start(as_forks)
            except (OSError, shortages.Shortage) as error:
                shortage = shortages.stated_by(error)
                if shortage is None or not self.has_served or not self.workers:
                    raise
                self._shrink(len(self.workers), shortage)

    def _start(self, as_fork: bool) -> None:
        ours, theirs = socket.socketpair()
        with theirs, open(memfd.anonymous_file(progress.BYTES), "rb", 0) as shared:
            words = memoryview(mmap.mmap(shared.fileno(), 0)).cast("q")
            words[progress.SAMPLE] = -1
            descriptors = theirs.fileno(), shared.fileno(), *self._descriptors
            process = processes.start_child(self._module, descriptors, as_fork)
        ours.setblocking(False)
        worker: Worker[_Job] = Worker(process, Channel(ours), words)
        self.selector.register(ours, selectors.EVENT_READ, worker)
        self.workers.append(worker)
        if self._setup is not None:
            self.send(worker, self._setup)

    def assign(self, worker: Worker[_Job], job: _Job) -> None:
        worker.jobs.append(job)
        self.send(worker, job.message)

    def send(self, worker: Worker[_Job], message: object, descriptor: int | None = None) -> None:
        worker.channel.send(message, descriptor)
        if worker.channel.unsent:
            self._await_room(worker, True)

    def _await_room(self, worker: Worker[_Job], awaits_room: bool) -> None:
        worker.awaits_room = awaits_room
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if awaits_room else 0)
        self.selector.modify(worker.channel.socket, events, worker)

    def attend(self, seconds: float = 0.0) -> None:
        """Take in the replies that have arrived, or that arrive within `seconds`."""
        for key, _ in self.selector.select(seconds):
            worker: Worker[_Job] = key.data
            if worker.channel.socket.fileno() < 0:  # The pool has shrunk meanwhile.
                continue
            if worker.awaits_room:
                worker.channel.flush()
                self._await_room(worker, bool(worker.channel.unsent))
            try:
                frames = worker.channel.receive()
            except ConnectionError:
                self._replace(worker)
                continue
            worker.stalled = 0.0
            for frame in frames:
                if worker.is_ready:
                    self.finished(worker.jobs.popleft(), decode(frame, self._reply_type))
                elif refusal := decode(frame, str | None):
                    raise LoaderError(refusal)
                else:
                    worker.is_ready = self.has_served = True
                    if all(other.is_ready for other in self.workers):
                        self._losses = 0

    def check(self) -> None:
        """Replace the workers that have ended, were stopped, or spend too long on one sample."""
        # While our user was busy or suspended, no worker could deliver.
        elapsed = min(time.monotonic() - self.checked_at, 2 * TICK)
        self.checked_at = time.monotonic()
        for worker in list(self.workers):
            if worker not in self.workers:  # The pool has shrunk meanwhile.
                continue
            state, words = _state_of(worker.process.pid), bytes(worker.progress)
            was_stopped, worker.is_stopped = worker.is_stopped, state == os.CLD_STOPPED
            is_idle = worker.is_ready and not worker.jobs and not worker.is_stopped
            has_moved = words != worker.last_progress or was_stopped != worker.is_stopped
            worker.stalled = 0.0 if is_idle or has_moved else worker.stalled + elapsed
            worker.last_progress = words
            is_starting = not worker.is_ready or worker.progress[progress.PREPARING]
            limit = _START_SECONDS if is_starting else self._hang_seconds
            if state and not worker.is_stopped:
                self._replace(worker)
            elif worker.stalled > (_STOPPED_SECONDS if worker.is_stopped else limit):
                self._replace(worker, hung=True)

    def _end(self, worker: Worker[_Job]) -> int:
        self.workers.remove(worker)
        self.selector.unregister(worker.channel.socket)
        _kill(worker)
        # Its forks hold the socket too, so at its end none of them can write to a slot any more.
        worker.channel.socket.settimeout(_FORKS_END_SECONDS)
        with contextlib.suppress(OSError):
            while worker.channel.socket.recv(1 << 20):
                pass
        worker.channel.close()
        return worker.process.wait()

    def _replace(self, worker: Worker[_Job], hung: bool = False) -> None:
        status, jobs = self._end(worker), worker.jobs
        how = processes.describe(status)
        if hung:
            how = "stopped" if worker.is_stopped else f"no progress for {self._hang_seconds:g} s"
        say(f"Worker {worker.process.pid} is replaced ({how}).")
        self.restarts += 1
        # Where memory is short, each worker that starts gets another one killed.
        if not worker.is_ready or status == -signal.SIGKILL and not hung:
            self._count_loss(status)
        if jobs and not worker.is_stopped:
            sample, deaths = worker.progress[progress.SAMPLE], jobs[0].deaths
            deaths.append(sample)
            is_deadly = sample != -1 and deaths.count(sample) >= self.deaths_on_a_sample
            if is_deadly or hung and sample == progress.LOADING or len(deaths) >= _DEATHS_ON_A_JOB:
                self.crashed(jobs.popleft(), Crash(sample, how, None if hung else status))
        for job in reversed(jobs):
            self.put_back(job)
        self.grow(self.size)

    def _count_loss(self, status: int) -> None:
        """Go on with fewer workers, or raise, if the pool keeps losing them as they start."""
        self._losses += 1
        if self._losses < max(_LOSSES_LATER if self.has_served else _LOSSES_AT_FIRST, self.size):
            return
        failure = processes.failure_to_start(status)
        if not self.has_served or self.size == 1:
            raise failure
        ready = sum(worker.is_ready for worker in self.workers)
        self._shrink(max(ready, self.size // 2), failure)

    def _shrink(self, size: int, reason: LoaderError) -> None:
        say(f"{reason} Going on with {size} of {self.size} workers.")
        self.size, self._losses, self._has_shrunk = size, 0, True
        starting = [worker for worker in self.workers if not worker.is_ready]
        while starting and len(self.workers) > size:
            self._end(starting.pop())

    def close(self) -> None:
        for worker in self.workers:
            _kill(worker)
        for worker in list(self.workers):
            self._end(worker)
        self.selector.close()


def _kill(worker: Worker[_Job]) -> None:
    """Kill a worker and its forks. One that has only just been forked has no group yet."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(worker.process.pid, signal.SIGKILL)


def _state_of(pid: int) -> int:
    """Return the `CLD_` code of a child that has ended or is stopped, or else 0. Reap none."""
    try:
        found = os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):  # Its socket's end then tells that it has ended.
        return 0
    return found.si_code if found else 0


@dataclass(eq=False)
class _OrderedJob(PoolJob):
    outcome: Any = None


class Runner(WorkerPool[_OrderedJob], Generic[_Message, _Reply]):
    """Workers that start as one run of jobs needs them. The first starts at once.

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
        name_of: Callable[[_Message, int], str],
        hang_seconds: float = 120.0,
    ) -> None:
        super().__init__(module, reply_type, hang_seconds)
        self._most_workers, self._name_of = workers, name_of
        self._waiting: deque[_OrderedJob] = deque()
        # Forks are cheap, but can be made only now, before the caller reads its source.
        as_forks = processes.is_safe_to_fork()
        self.grow(min(workers, _MOST_FORKS) if as_forks else 1, as_forks)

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
        self, jobs: Iterable[_Message], tick: Callable[[], None] = lambda: None
    ) -> Generator[_Reply | Crash, None, None]:
        """Yield each job's reply, or a `Crash` if one of its samples has ended two workers.

        `tick` is called ten times a second while it waits. The workers end with the generator.
        """
        taken: deque[_OrderedJob] = deque()
        untaken = iter(jobs)
        with contextlib.closing(self):
            while True:
                for job in itertools.islice(untaken, _READ_AHEAD * self._most_workers - len(taken)):
                    taken.append(_OrderedJob(job))
                    self._waiting.append(taken[-1])
                    self._feed()
                if not taken:
                    return
                self.attend(TICK if taken[0].outcome is None else 0.0)
                if time.monotonic() - self.checked_at >= TICK:
                    self.check()
                    tick()
                self._feed()
                if taken[0].outcome is not None:
                    yield taken.popleft().outcome
