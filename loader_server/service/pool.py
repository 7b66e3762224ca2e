"""The dispatcher's workers: start them, feed them, and replace those that die or hang.

A dead worker's jobs go back to the queue only after it was reaped, so no slot ever has two writers.
"""

import mmap
import os
import signal
import subprocess
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import zmq

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.untyped import Message
from loader_server import machine, processes
from loader_server.messages import say
from loader_server.service.streams import FairQueue, Job, Stream
from loader_server.store.reader import Store
from loader_server.workers import memfd
from loader_server.workers.channel import Channel

WORKER_MODULE = "loader_server.service.worker"
_STOPPED_SECONDS = 0.5
_START_SECONDS = 600.0
_DEATHS_ON_A_SAMPLE, _DEATHS_ON_A_JOB = 3, 8
# Workers lost in a row, before any has been ready and after. Someone may just be killing them.
_LOSSES_AT_FIRST, _LOSSES_LATER = 5, 20
# A second job waits in a worker's socket, unless it would wait behind a long one.
_SHORT_JOB = 0.25
_READ, _WRITE = int(zmq.POLLIN), int(zmq.POLLOUT)


@dataclass(frozen=True)
class Staffing:
    """`workers` is None for one on each usable core. With `follows_clients`, the cores of local
    clients count too.
    """

    workers: int | None
    hang_seconds: float
    follows_clients: bool


@dataclass(eq=False)
class Worker:
    """`progress[0]` is the place in its batch of the sample that it is rendering, or -1."""

    process: "subprocess.Popen[bytes]"
    channel: Channel
    progress: memoryview
    is_ready: bool = False
    jobs: deque[Job] = field(default_factory=deque)
    attached: set[Stream] = field(default_factory=set)
    finished: int = 0
    seen: tuple[int, int] = (0, -1)
    stalled: float = 0.0
    is_stopped: bool = False
    awaits_room: bool = False


class WorkerPool:
    def __init__(
        self,
        store: Store,
        setup: Message,
        staffing: Staffing,
        poller: zmq.Poller,
        done: Callable[[Job, Message], None],
    ) -> None:
        self._store, self._setup, self._poller, self._done = store, setup, poller, done
        self._hang_seconds, self._may_grow = staffing.hang_seconds, staffing.workers is None
        self._cores = machine.own_cores()
        self._verified = memfd.anonymous_file(len(store.blobs))
        self._losses, self._has_served = 0, False
        self.queue = FairQueue()
        self.workers: dict[int, Worker] = {}
        self.size, self.restarts = staffing.workers or machine.usable_cores(), 0

    @property
    def is_ready(self) -> bool:
        return any(worker.is_ready for worker in self.workers.values())

    def use_cores(self, cores: set[int]) -> None:
        """Move the server to these cores. The pool grows with them, and keeps its size after."""
        if cores != self._cores:
            self._cores = cores
            machine.bind([os.getpid(), *(w.process.pid for w in self.workers.values())], cores)
            if self._may_grow:
                self.size = max(self.size, machine.usable_cores())
                self.fill()

    def fill(self) -> None:
        while len(self.workers) < self.size:
            try:
                self._start()
            except (OSError, shortages.Shortage) as error:
                shortage = shortages.stated_by(error)
                if shortage is None or not self._has_served or not self.workers:
                    raise
                self._shrink(len(self.workers), shortage)

    def _start(self) -> None:
        descriptor = memfd.anonymous_file(8)
        try:
            progress = memoryview(mmap.mmap(descriptor, 0)).cast("q")
            progress[0] = -1
            shared = self._store.descriptor, self._verified, descriptor
            process, connection = processes.start_child(WORKER_MODULE, *shared)
        finally:
            os.close(descriptor)
        connection.setblocking(False)
        worker = self.workers[connection.fileno()] = Worker(process, Channel(connection), progress)
        self._poller.register(connection.fileno(), _READ)
        self._send(worker, self._setup)

    def _send(self, worker: Worker, message: Message | None, descriptor: int | None = None) -> None:
        if message is None:
            worker.channel.flush()
        else:
            worker.channel.send(message, descriptor)
        if worker.channel.has_unsent != worker.awaits_room:
            worker.awaits_room = worker.channel.has_unsent
            self._poller.modify(worker.channel.socket.fileno(), _READ | _WRITE * worker.awaits_room)

    def feed(self) -> None:
        for depth in (0, 1):
            for worker in self.workers.values():
                if not self.queue:
                    return
                if len(worker.jobs) != depth or not worker.is_ready or worker.is_stopped:
                    continue
                if depth and (worker.jobs[0].charged > _SHORT_JOB or worker.stalled > _SHORT_JOB):
                    continue
                job = self.queue.peek()
                self.queue.take(job)
                stream = job.stream
                if stream.ring and stream not in worker.attached:
                    worker.attached.add(stream)
                    attach = {
                        "stream": stream.number,
                        "spec": stream.spec,
                        "slots": stream.ring.slots,
                    }
                    self._send(worker, attach | {"type": "attach"}, stream.ring.descriptor)
                worker.jobs.append(job)
                self._send(worker, job.message)

    def forget(self, stream: Stream) -> None:
        self.queue.drop(stream)
        for worker in self.workers.values():
            if stream in worker.attached:
                worker.attached.remove(stream)
                self._send(worker, {"type": "forget", "stream": stream.number})

    def attend(self, worker: Worker) -> None:
        """Its socket has something to read, or room to write."""
        if worker.awaits_room:
            self._send(worker, None)
        try:
            replies = worker.channel.receive()
        except ConnectionError:
            self._replace(worker)
            return
        for reply in replies:
            worker.stalled = 0.0
            if reply["type"] == "ready":
                worker.is_ready = self._has_served = True
                if all(each.is_ready for each in self.workers.values()):
                    self._losses = 0
            elif reply["type"] == "failed":
                raise LoaderError(reply["error"])
            else:
                job = worker.jobs.popleft()
                worker.finished += 1
                self.queue.settle(job, reply["seconds"])
                self._done(job, reply)

    def check(self, elapsed: float) -> None:
        """Find workers that were stopped, or that have spent too long on one sample."""
        for worker in list(self.workers.values()):
            if worker not in self.workers.values():  # The pool has shrunk meanwhile.
                continue
            self._note_stops(worker)
            seen = worker.finished, worker.progress[0]
            is_idle = worker.is_ready and not worker.jobs and not worker.is_stopped
            worker.stalled = 0.0 if is_idle or seen != worker.seen else worker.stalled + elapsed
            worker.seen = seen
            limit = self._hang_seconds if worker.is_ready else _START_SECONDS
            if worker.process.poll() is not None:
                self._replace(worker)
            elif worker.stalled > (_STOPPED_SECONDS if worker.is_stopped else limit):
                self._replace(worker, hung=True)

    def _note_stops(self, worker: Worker) -> None:
        if hasattr(os, "waitid") and worker.process.returncode is None:
            try:
                change = os.waitid(
                    os.P_PID, worker.process.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG
                )
            except ChildProcessError:  # It has exited.
                return
            if change:
                worker.is_stopped, worker.stalled = change.si_code != os.CLD_CONTINUED, 0.0

    def _end(self, worker: Worker) -> int:
        descriptor = worker.channel.socket.fileno()
        del self.workers[descriptor]
        self._poller.unregister(descriptor)
        worker.process.kill()
        worker.channel.close()
        return worker.process.wait()

    def _replace(self, worker: Worker, hung: bool = False) -> None:
        status = self._end(worker)
        how = processes.describe(status)
        if hung:
            how = "stopped" if worker.is_stopped else f"no progress for {self._hang_seconds:g} s"
        say(f"Worker {worker.process.pid} is replaced ({how}).")
        self.restarts += 1
        # Where memory is short, a worker that starts has one that was ready killed in its place.
        if not worker.is_ready or status == -signal.SIGKILL and not hung:
            self._count_loss(status)
        jobs = worker.jobs
        if jobs and not worker.is_stopped:
            sample, deaths = worker.progress[0], jobs[0].deaths
            deaths.append(sample)
            if (
                deaths.count(sample) >= _DEATHS_ON_A_SAMPLE
                and sample >= 0
                or len(deaths) >= _DEATHS_ON_A_JOB
            ):
                job = jobs.popleft()
                self._done(job, {"error": self._blame(job, sample, how, None if hung else status)})
        for job in reversed(jobs):
            self.queue.add(job, first=True)
        self.fill()

    def _count_loss(self, status: int) -> None:
        """If the pool never becomes whole, go on with fewer workers, or end."""
        self._losses += 1
        if self._losses < max(_LOSSES_LATER if self._has_served else _LOSSES_AT_FIRST, self.size):
            return
        failure = processes.failure_to_start(status)
        if not self._has_served or self.size == 1:
            raise failure
        ready = sum(worker.is_ready for worker in self.workers.values())
        self._shrink(max(ready, self.size // 2), failure)

    def _shrink(self, size: int, reason: LoaderError) -> None:
        say(f"{reason} Going on with {size} of {self.size} workers.")
        self.size, self._losses, self._may_grow = size, 0, False
        starting = [worker for worker in self.workers.values() if not worker.is_ready]
        while starting and len(self.workers) > size:
            self._end(starting.pop())

    def _blame(self, job: Job, sample: int, how: str, status: int | None) -> str:
        indices = memoryview(job.message.get("indices", bytes(8))).cast("q")
        index = min(max(indices[min(max(sample, 0), len(indices) - 1)], 0), len(self._store) - 1)
        what = self._store.name_of(index)
        what = what if sample >= 0 else f"The batch that starts with {what}"
        if status and (short := processes.shortage_behind(status, "ends its worker every time")):
            return f"{what} {short}"
        return (
            f"{what} ends its worker every time ({how}). Take it out of the list, or mend the "
            "plugin. If it only needs longer, raise --hang-timeout."
        )

    def close(self) -> None:
        for worker in self.workers.values():
            worker.process.kill()
        for worker in list(self.workers.values()):
            self._end(worker)
        os.close(self._verified)
