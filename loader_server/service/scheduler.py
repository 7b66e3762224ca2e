"""Share the server's workers among its clients' streams, and keep them on the right cores."""

import importlib
import math
import mmap
import os
import socket
import time
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import zmq

from loader_client.ops.contract import from_plain, python_steps
from loader_client.protocol.errors import printable
from loader_client.protocol.limits import HELD_SLOTS
from loader_client.protocol.messages import ClientStatus, Error, Open
from loader_server import machine, processes
from loader_server.service.catalogue import Catalogue
from loader_server.service.memory import RequestWindow, Ring
from loader_server.service.options import ServeOptions
from loader_server.service.worker_messages import (
    Describe,
    Done,
    Forget,
    Prepare,
    RenderBatch,
    Setup,
)
from loader_server.store.stamps import Sentry
from loader_server.workers import progress
from loader_server.workers.pool import Crash, PoolJob, Worker, WorkerPool

# A stream that has paused may catch up on so many seconds of worker time.
_CREDIT = 0.05
_MEASURED_SECONDS = 1.0
# A trainer counts as waiting if it spends this share of its time on that.
_STARVED = 0.05
WORKER_MODULE = "loader_server.service.worker"
# A worker that has 0, 1, 2 or 3 jobs gets another if those take at most so many seconds.
_MOST_BACKLOG = (math.inf, 0.25, 0.012, 0.012)
# The seconds from a reply until its client's next request is with a worker.
_ROUND_TRIP = 0.002

# A client is the ROUTER socket that it talks to, and its identity there.
Peer = tuple[zmq.Socket[bytes], bytes]


@dataclass(eq=False)
class ClientStream:
    """What the server knows of one client.

    Attributes:
        mapped: The ring's bytes, if batches are sent from it as frames.
        window: It is set if the server sizes the stream's window.
        attached: The workers that have been sent the present `opening`.
        used: The seconds of worker time that the stream has had.
        cost: The seconds that its next job will probably take.
    """

    number: int
    peer: Peer
    request: Open
    opening: Prepare
    ring: Ring | None = None
    mapped: memoryview | None = None
    window: RequestWindow | None = None
    lifeline: socket.socket | None = None
    closed: bool = False
    attached: weakref.WeakSet[Worker["Job"]] = field(default_factory=weakref.WeakSet)
    waiting: deque["Job"] = field(default_factory=deque)
    lent_slots: set[int] = field(default_factory=set)
    used: float = 0.0
    cost: float = 0.005
    heard_at: float = field(default_factory=time.monotonic)
    answered_at: float = 0.0
    samples: int = 0
    trainer_waited: float = 0.0
    rate: float = 0.0
    waiting_share: float = 0.0
    _mark: tuple[float, int, float] = field(default_factory=lambda: (time.monotonic(), 0, 0.0))

    @property
    def held_bytes(self) -> int:
        """The most memory that its slots can take at present."""
        if self.ring and self.window:
            return min(self.window.reserved + HELD_SLOTS, self.ring.slots) * self.ring.slot_bytes
        return self.ring.size if self.ring else 0

    def measure(self, now: float) -> None:
        then, samples, waited = self._mark
        if now - then >= _MEASURED_SECONDS:
            self.rate = (self.samples - samples) / (now - then)
            self.waiting_share = min((self.trainer_waited - waited) / (now - then), 1.0)
            self._mark = now, self.samples, self.trainer_waited

    def status(self) -> ClientStatus:
        starved = self.waiting_share > _STARVED or bool(self.lent_slots) and not self.rate
        name, who = printable(self.request.name, 80), "trainer" if starved else "loader"
        return ClientStatus(self.number, name, self.samples, self.rate, self.waiting_share, who)


@dataclass(eq=False)
class Job(PoolJob):
    """A stream's job. `charged` is what the queue took it to cost."""

    stream: ClientStream
    charged: float = 0.0


class FairQueue:
    """The next job is that of the waiting stream that has had the least worker time."""

    def __init__(self) -> None:
        self.streams: set[ClientStream] = set()
        self._clock = 0.0

    def add(self, job: Job, first: bool = False) -> None:
        stream = job.stream
        if not stream.closed:
            stream.used = max(stream.used, self._clock - _CREDIT)
            (stream.waiting.appendleft if first else stream.waiting.append)(job)
            self.streams.add(stream)

    def take(self) -> Job:
        stream = min(self.streams, key=lambda stream: stream.used)
        job = stream.waiting.popleft()
        if not stream.waiting:
            self.streams.remove(stream)
        self._clock = max(self._clock, stream.used)
        job.charged = stream.cost
        stream.used += job.charged
        return job

    def charge(self, job: Job, seconds: float) -> None:
        """Replace the estimate that the job was charged by what it took."""
        job.stream.used += seconds - job.charged
        job.stream.cost += (seconds - job.stream.cost) / 4


class Scheduler(WorkerPool[Job]):
    """The server's pool. Finished jobs gather in `replies`, for the dispatcher to take."""

    deaths_on_a_sample = 3

    def __init__(self, catalogue: Catalogue, options: ServeOptions) -> None:
        self._store = store = catalogue.store
        self._data, self._first_cores = options.data, machine.own_cores()
        self.sentry = Sentry(store.stamps, store.verified, store.first_blob)
        folder, mirror, plugins = os.fsencode(store.folder), catalogue.mirror, catalogue.plugins
        setup = Setup(folder, store.manifest, mirror, plugins, options.cache_bytes)
        descriptors = store.descriptor, *self.sentry.descriptors
        super().__init__(WORKER_MODULE, Done, options.hang_timeout, descriptors, setup)
        self.queue = FairQueue()
        self.replies: list[tuple[Job, Done]] = []

    def start(self) -> None:
        """Start the first workers as forks if that is safe, so that they share our imports."""
        if processes.is_safe_to_fork():
            importlib.import_module("loader_server.pipeline.warming")
            self._store.map.madvise(mmap.MADV_DONTFORK)  # Each worker maps the shards itself.
        self.grow(self._data.worker_count, processes.is_safe_to_fork())

    def follow_cores(self, of_clients: Iterable[Iterable[int]]) -> None:
        """Run on the clients' cores too, since a launcher such as srun has given us one rank's.

        The pool grows with the cores, and keeps its size after.
        """
        if (cores := self._first_cores.union(*of_clients)) != machine.own_cores():
            machine.bind([os.getpid(), *(worker.process.pid for worker in self.workers)], cores)
            self.grow(self._data.worker_count)

    def describe(self, stream: ClientStream) -> None:
        """Ask for a new stream's outline. Idle workers help to compile its kernels."""
        for worker in self.workers:
            if not worker.jobs:
                self.send(worker, stream.opening)
        self.queue.add(Job(Describe(stream.number), stream))

    def feed(self) -> None:
        """Give a job to each idle worker, and then further ones to wait in the workers' sockets."""
        for depth, most in enumerate(_MOST_BACKLOG):
            for worker in self.workers:
                if not self.queue.streams:
                    return
                if len(worker.jobs) != depth or not worker.is_ready or worker.is_stopped:
                    continue
                if worker.stalled + sum(job.charged for job in worker.jobs) > most:
                    continue
                job = self.queue.take()
                stream, ring = job.stream, job.stream.ring
                if worker not in stream.attached:
                    stream.attached.add(worker)
                    self.send(worker, stream.opening, ring.file.fileno() if ring else None)
                self.assign(worker, job)

    def slack(self) -> float:
        """Return for how many seconds replies can wait without any worker running out of jobs."""
        waiting = (list(worker.jobs)[1:] for worker in self.workers)
        return min(sum(job.charged for job in jobs) for jobs in waiting) - _ROUND_TRIP

    def forget(self, stream: ClientStream) -> None:
        stream.waiting.clear()
        self.queue.streams.discard(stream)
        for worker in self.workers:
            self.send(worker, Forget(stream.number))

    def finished(self, job: Job, reply: Done) -> None:
        self.queue.charge(job, reply.seconds)
        self.replies.append((job, reply))

    def put_back(self, job: Job) -> None:
        if job.deaths and isinstance(job.message, Describe):
            job.message.may_try = False  # A deadly sample is reported if and when it is asked for.
        self.queue.add(job, first=True)

    def crashed(self, job: Job, crash: Crash) -> None:
        self.replies.append((job, Done(Error(error=self._blame(job, crash)))))

    def _blame(self, job: Job, crash: Crash) -> str:
        request, status = job.stream.request, crash.status
        if crash.sample == progress.LOADING:
            names = dict.fromkeys(step.name for step in python_steps(from_plain(request.ops)))
            return (
                f"Loading the Python steps ({', '.join(names)}) ends the worker ({crash.how}). "
                "Look at what runs as they are unpickled, such as a __setstate__ or an import. If "
                "it only needs longer, raise --hang-timeout."
            )
        packed = job.message.request.indices if isinstance(job.message, RenderBatch) else bytes(8)
        indices = memoryview(packed).cast("q")
        index = indices[min(max(crash.sample, 0), len(indices) - 1)]
        what = self._store.name_of(min(max(index, 0), len(self._store) - 1))
        what = what if crash.sample >= 0 else f"The batch that starts with {what}"
        if status and (short := processes.shortage_behind(status, "ends its worker every time")):
            return f"{what} {short}"
        return (
            f"{what} ends its worker every time ({crash.how}). Take it out of the list, or mend "
            f"the {'Python step' if request.steps else 'plugin'}. If it only needs longer, raise "
            "--hang-timeout."
        )

    def close(self) -> None:
        super().close()
        self.sentry.close()
