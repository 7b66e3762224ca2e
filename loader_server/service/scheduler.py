"""Give the streams' jobs to the server's workers, and keep those on the right cores."""

import importlib
import math
import mmap
import os
from collections.abc import Iterable

from loader_client.ops.contract import from_plain, python_steps
from loader_client.protocol import shortages
from loader_client.protocol.messages import Error
from loader_server import machine, processes
from loader_server.service.catalogue import Catalogue
from loader_server.service.options import ServeOptions
from loader_server.service.streams import ClientStream, FairQueue, Job
from loader_server.service.worker_messages import Describe, Done, Forget, RenderBatch, Setup
from loader_server.store.stamps import Sentry
from loader_server.workers import progress
from loader_server.workers.pool import Crash, WorkerPool

WORKER_MODULE = "loader_server.service.worker"
# A worker that has 0, 1, 2 or 3 jobs gets another if those take at most so many seconds.
_MOST_BACKLOG = (math.inf, 0.25, 0.012, 0.012)
# The seconds from a reply until its client's next request is with a worker.
_ROUND_TRIP = 0.001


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
        # Under a limit on memory, a library that fails to allocate as it loads just crashes.
        if as_forks := processes.is_safe_to_fork() and not shortages.memory_ulimit():
            importlib.import_module("loader_server.pipeline.warming")
            self._store.map.madvise(mmap.MADV_DONTFORK)  # Each worker maps the shards itself.
        self.grow(self._data.worker_count, as_forks and processes.is_safe_to_fork())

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
