"""Start workers, hand them jobs, and replace those that die or hang.

A dead worker's jobs are handed back only after it was reaped, so no slot ever has two writers.
"""

import contextlib
import mmap
import os
import selectors
import signal
import subprocess
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import msgspec

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_server import processes
from loader_server.messages import say
from loader_server.workers import memfd, progress
from loader_server.workers.channel import Channel, Reader

_STOPPED_SECONDS = 0.5
_FORKS_END_SECONDS = 1.0
_START_SECONDS = 600.0
_DEATHS_ON_A_JOB = 8
# Workers lost in a row, before any has been ready and after. Someone may just be killing them.
_LOSSES_AT_FIRST, _LOSSES_LATER = 5, 20


class Started(msgspec.Struct):
    """A worker's first message. `error` says why no worker can start."""

    error: str | None = None


_STARTED = Reader(Started)


@dataclass(frozen=True)
class Program:
    """What a pool's workers run.

    Attributes:
        module: It calls `worker.join_pool`, sends `Started`, and then answers each job in turn.
        hang_seconds: A worker that spends longer on one sample is replaced.
        deaths_on_a_sample: A job is given up when one sample has ended so many workers.
        setup: A message that each worker gets first, if any.
        descriptors: Each worker inherits them.
    """

    module: str
    hang_seconds: float
    deaths_on_a_sample: int
    setup: msgspec.Struct | None = None
    descriptors: tuple[int, ...] = ()


@dataclass(frozen=True)
class Crash:
    """A job keeps ending its worker.

    Attributes:
        sample: The place in the job of the sample in hand, -1 if there was none, or
            `progress.LOADING`.
        how: In words, such as "SIGSEGV".
        status: The last worker's exit status, or None if it hung.
    """

    sample: int
    how: str
    status: int | None


class _Job(Protocol):
    """`deaths` holds, for each worker that died on it, the place of the sample in hand, or -1."""

    deaths: list[int]

    @property
    def message(self) -> object: ...


Job = TypeVar("Job", bound=_Job)
Reply = TypeVar("Reply")
_GivenJob = TypeVar("_GivenJob", contravariant=True)
_GivenReply = TypeVar("_GivenReply", contravariant=True)


class Owner(Protocol[_GivenJob, _GivenReply]):
    """Whoever chooses the jobs. Each one that it assigns comes back through one of these."""

    def finished(self, job: _GivenJob, reply: _GivenReply) -> None: ...

    def crashed(self, job: _GivenJob, crash: Crash) -> None: ...

    def put_back(self, job: _GivenJob) -> None:
        """Its worker has gone. It goes before the jobs that wait."""


@dataclass(eq=False)
class Worker(Generic[Job]):
    """`progress` has the words of `workers.progress`."""

    process: "subprocess.Popen[bytes]"
    channel: Channel
    progress: memoryview
    is_ready: bool = False
    jobs: deque[Job] = field(default_factory=deque)
    finished: int = 0
    seen: tuple[int, ...] = ()
    stalled: float = 0.0
    is_stopped: bool = False
    awaits_room: bool = False


class WorkerPool(Generic[Job, Reply]):
    """It starts empty. Its owner calls `attend` when `fileno` is readable, and `check` often."""

    def __init__(self, program: Program, reply_type: type[Reply], owner: Owner[Job, Reply]) -> None:
        self._program, self._replies, self._owner = program, Reader(reply_type), owner
        self._selector = selectors.DefaultSelector()
        self._losses, self._has_served, self._has_shrunk = 0, False, False
        self.workers: list[Worker[Job]] = []
        self.size = self.restarts = 0

    @property
    def is_ready(self) -> bool:
        return any(worker.is_ready for worker in self.workers)

    def fileno(self) -> int:
        return self._selector.fileno()

    def grow(self, size: int) -> None:
        """Have at least so many workers, unless the machine has proved too small for more."""
        if size > self.size and not self._has_shrunk:
            self.size = size
            self._fill()

    def _fill(self) -> None:
        while len(self.workers) < self.size:
            try:
                self._start()
            except (OSError, shortages.Shortage) as error:
                shortage = shortages.stated_by(error)
                if shortage is None or not self._has_served or not self.workers:
                    raise
                self._shrink(len(self.workers), shortage)

    def _start(self) -> None:
        program, descriptor = self._program, memfd.anonymous_file(progress.BYTES)
        try:
            words = memoryview(mmap.mmap(descriptor, 0)).cast("q")
            words[progress.SAMPLE] = -1
            process, connection = processes.start_child(
                program.module, descriptor, *program.descriptors
            )
        finally:
            os.close(descriptor)
        connection.setblocking(False)
        worker: Worker[Job] = Worker(process, Channel(connection), words)
        self._selector.register(connection, selectors.EVENT_READ, worker)
        self.workers.append(worker)
        if program.setup is not None:
            self.send(worker, program.setup)

    def assign(self, worker: Worker[Job], job: Job) -> None:
        worker.jobs.append(job)
        self.send(worker, job.message)

    def send(self, worker: Worker[Job], message: object, descriptor: int | None = None) -> None:
        worker.channel.send(message, descriptor)
        self._await_room(worker)

    def _await_room(self, worker: Worker[Job]) -> None:
        if worker.channel.has_unsent != worker.awaits_room:
            worker.awaits_room = worker.channel.has_unsent
            events = selectors.EVENT_READ | selectors.EVENT_WRITE * worker.awaits_room
            self._selector.modify(worker.channel.socket, events, worker)

    def attend(self, seconds: float = 0.0) -> None:
        """Take in the replies that have arrived, or that arrive within `seconds`."""
        for key, _ in self._selector.select(seconds):
            worker: Worker[Job] = key.data
            if worker.channel.socket.fileno() >= 0:  # The pool may have shrunk meanwhile.
                self._attend(worker)

    def _attend(self, worker: Worker[Job]) -> None:
        if worker.awaits_room:
            worker.channel.flush()
            self._await_room(worker)
        try:
            frames = worker.channel.receive()
        except ConnectionError:
            self._replace(worker)
            return
        worker.stalled = 0.0
        for frame in frames:
            if worker.is_ready:
                worker.finished += 1
                self._owner.finished(worker.jobs.popleft(), self._replies.read(frame))
            else:
                self._welcome(worker, _STARTED.read(frame))

    def _welcome(self, worker: Worker[Job], started: Started) -> None:
        if started.error is not None:
            raise LoaderError(started.error)
        worker.is_ready = self._has_served = True
        if all(each.is_ready for each in self.workers):
            self._losses = 0

    def check(self, elapsed: float) -> None:
        """Find workers that were stopped, or that have spent too long on one sample."""
        for worker in list(self.workers):
            if worker not in self.workers:  # The pool has shrunk meanwhile.
                continue
            self._note_stops(worker)
            seen = worker.finished, *worker.progress
            is_idle = worker.is_ready and not worker.jobs and not worker.is_stopped
            worker.stalled = 0.0 if is_idle or seen != worker.seen else worker.stalled + elapsed
            worker.seen = seen
            is_starting = not worker.is_ready or worker.progress[progress.PREPARING]
            limit = _START_SECONDS if is_starting else self._program.hang_seconds
            if worker.process.poll() is not None:
                self._replace(worker)
            elif worker.stalled > (_STOPPED_SECONDS if worker.is_stopped else limit):
                self._replace(worker, hung=True)

    def _note_stops(self, worker: Worker[Job]) -> None:
        if hasattr(os, "waitid") and worker.process.returncode is None:
            try:
                change = os.waitid(
                    os.P_PID, worker.process.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG
                )
            except ChildProcessError:  # It has exited.
                return
            if change:
                worker.is_stopped, worker.stalled = change.si_code != os.CLD_CONTINUED, 0.0

    def _end(self, worker: Worker[Job]) -> int:
        self.workers.remove(worker)
        self._selector.unregister(worker.channel.socket)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.process.pid, signal.SIGKILL)
        # Its forks hold the socket too, so at its end none of them can write to a slot any more.
        worker.channel.socket.settimeout(_FORKS_END_SECONDS)
        with contextlib.suppress(OSError):
            while worker.channel.socket.recv(1 << 20):
                pass
        worker.channel.close()
        return worker.process.wait()

    def _replace(self, worker: Worker[Job], hung: bool = False) -> None:
        program, status = self._program, self._end(worker)
        how = processes.describe(status)
        if hung:
            how = "stopped" if worker.is_stopped else f"no progress for {program.hang_seconds:g} s"
        say(f"Worker {worker.process.pid} is replaced ({how}).")
        self.restarts += 1
        # Where memory is short, a worker that starts has one that was ready killed in its place.
        if not worker.is_ready or status == -signal.SIGKILL and not hung:
            self._count_loss(status)
        jobs = worker.jobs
        if jobs and not worker.is_stopped:
            sample, deaths = worker.progress[progress.SAMPLE], jobs[0].deaths
            deaths.append(sample)
            is_deadly = sample != -1 and deaths.count(sample) >= program.deaths_on_a_sample
            is_deadly |= hung and sample == progress.LOADING
            if is_deadly or len(deaths) >= _DEATHS_ON_A_JOB:
                self._owner.crashed(jobs.popleft(), Crash(sample, how, None if hung else status))
        for job in reversed(jobs):
            self._owner.put_back(job)
        self._fill()

    def _count_loss(self, status: int) -> None:
        """If the pool never becomes whole, go on with fewer workers, or end."""
        self._losses += 1
        if self._losses < max(_LOSSES_LATER if self._has_served else _LOSSES_AT_FIRST, self.size):
            return
        failure = processes.failure_to_start(status)
        if not self._has_served or self.size == 1:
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
            worker.process.kill()
        for worker in list(self.workers):
            self._end(worker)
        self._selector.close()
