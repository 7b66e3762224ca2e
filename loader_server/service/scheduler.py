"""Give the streams' jobs to the server's workers, and keep those on the right cores."""

import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec

from loader_client.ops.contract import from_plain, python_steps
from loader_client.protocol.messages import Error
from loader_server import machine, processes
from loader_server.service.streams import FairQueue, Job, Stream
from loader_server.service.worker_messages import (
    Attach,
    Describe,
    Done,
    Forget,
    Instruction,
    Prepare,
    RenderBatch,
    Setup,
)
from loader_server.store.reader import Store
from loader_server.store.stamps import Sentry
from loader_server.workers import progress
from loader_server.workers.pool import Crash, Program, Worker, WorkerPool

WORKER_MODULE = "loader_server.service.worker"
_DEATHS_ON_A_SAMPLE = 3
# A second job waits in a worker's socket, unless it would wait behind a long one.
_SHORT_JOB = 0.25


@dataclass(frozen=True)
class Staffing:
    """`workers` is None for one on each usable core. With `follows_clients`, the cores of local
    clients count too.
    """

    workers: int | None
    hang_seconds: float
    follows_clients: bool


def _step_names(stream: Stream) -> str:
    return ", ".join(dict.fromkeys(s.name for s in python_steps(from_plain(stream.request.ops))))


class Scheduler:
    """Owns the pool, the queue, and the workers' shared record of the blobs that they verified."""

    def __init__(
        self, store: Store, setup: Setup, staffing: Staffing, done: Callable[[Job, Done], None]
    ) -> None:
        self._store, self._staffing, self._done = store, staffing, done
        self._first_cores = self._cores = machine.own_cores()
        self.sentry = Sentry(store.stamps, store.verified, store.first_blob)
        descriptors = store.descriptor, *self.sentry.descriptors
        program = Program(
            WORKER_MODULE, staffing.hang_seconds, _DEATHS_ON_A_SAMPLE, setup, descriptors
        )
        self.pool: WorkerPool[Job, Done] = WorkerPool(program, Done, self)
        self.queue = FairQueue()
        # The workers that have mapped each stream's ring.
        self._attached: dict[Stream, weakref.WeakSet[Worker[Job]]] = {}

    def start(self) -> None:
        self.pool.grow(self._staffing.workers or machine.usable_cores())

    def follow_cores(self, of_clients: Iterable[Iterable[int]]) -> None:
        """A launcher such as srun binds each rank to its own cores, and we inherited one rank's.

        The pool grows with the cores, and keeps its size after.
        """
        cores = self._first_cores.union(*of_clients)
        if self._staffing.follows_clients and cores != self._cores:
            self._cores = cores
            machine.bind([os.getpid(), *(each.process.pid for each in self.pool.workers)], cores)
            self.start()

    def describe(self, stream: Stream) -> None:
        """Idle workers help to compile its kernels. Those that serve others go on with that."""
        for worker in self.pool.workers:
            if not worker.jobs:
                self.pool.send(worker, Instruction(Prepare(stream.number, stream.opening)))
        self.queue.add(Job(stream, Instruction(Describe(stream.number, stream.opening))))

    def feed(self) -> None:
        for depth in (0, 1):
            for worker in self.pool.workers:
                if not self.queue:
                    return
                if len(worker.jobs) != depth or not worker.is_ready or worker.is_stopped:
                    continue
                if depth and (worker.jobs[0].charged > _SHORT_JOB or worker.stalled > _SHORT_JOB):
                    continue
                job = self.queue.take()
                if worker not in self._attached.get(job.stream, ()):
                    self._attach(worker, job.stream)
                self.pool.assign(worker, job)

    def _attach(self, worker: Worker[Job], stream: Stream) -> None:
        if stream.ring is not None:
            self._attached.setdefault(stream, weakref.WeakSet()).add(worker)
            attach = Attach(stream.number, stream.opening, stream.ring.slots)
            self.pool.send(worker, Instruction(attach), stream.ring.descriptor)

    def forget(self, stream: Stream) -> None:
        self.queue.drop(stream)
        self._attached.pop(stream, None)
        for worker in self.pool.workers:
            self.pool.send(worker, Instruction(Forget(stream.number)))

    def finished(self, job: Job, reply: Done) -> None:
        self.queue.settle(job, reply.seconds)
        self._done(job, reply)

    def put_back(self, job: Job) -> None:
        if job.deaths and isinstance(action := job.message.action, Describe):
            # A deadly sample is reported if and when it is asked for.
            job.message = Instruction(msgspec.structs.replace(action, may_try=False))
        self.queue.add(job, first=True)

    def crashed(self, job: Job, crash: Crash) -> None:
        self._done(job, Done(0.0, Error(error=self._blame(job, crash))))

    def _blame(self, job: Job, crash: Crash) -> str:
        action, status = job.message.action, crash.status
        if crash.sample == progress.LOADING:
            return (
                f"Loading the Python steps ({_step_names(job.stream)}) ends the worker "
                f"({crash.how}). Look at what runs as they are unpickled, such as a __setstate__ "
                "or an import. If it only needs longer, raise --hang-timeout."
            )
        packed = action.request.indices if isinstance(action, RenderBatch) else bytes(8)
        indices = memoryview(packed).cast("q")
        index = indices[min(max(crash.sample, 0), len(indices) - 1)]
        what = self._store.name_of(min(max(index, 0), len(self._store) - 1))
        what = what if crash.sample >= 0 else f"The batch that starts with {what}"
        if status and (short := processes.shortage_behind(status, "ends its worker every time")):
            return f"{what} {short}"
        code = "Python step" if job.stream.request.steps else "plugin"
        return (
            f"{what} ends its worker every time ({crash.how}). Take it out of the list, or mend "
            f"the {code}. If it only needs longer, raise --hang-timeout."
        )

    def close(self) -> None:
        self.pool.close()
        self.sentry.close()
