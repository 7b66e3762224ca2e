"""Put the bytes of a job's files into the job, for a worker that cannot simply open them."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future

from msgspec.structs import replace

from loader_server.codecs.errors import BadImage
from loader_server.sources.readers import Carried
from loader_server.storage import snapshot
from loader_server.store.tasks import Job

_THREADS = 16


def _references(job: Job) -> list[bytes]:
    return [each for task in job.tasks for each in task.references]


def with_files(job: Job) -> Job:
    carried = Carried({}, {})
    for reference in _references(job):
        try:
            carried.files[reference] = job.reader.read(reference)
        except BadImage as error:
            carried.faults[reference] = error.cause, str(error)
    return replace(job, reader=carried)


def where_far(jobs: Iterable[Job]) -> Generator[Job, None, None]:
    """Files in archives and at URLs are read by threads, while the workers encode earlier ones."""
    ahead: deque[Future[Job]] = deque()
    with snapshot.Threads(_THREADS) as threads:
        for job in jobs:
            if not ahead and all(map(job.reader.is_near, _references(job))):
                yield job
                continue
            ahead.append(threads.submit(with_files, job))
            if len(ahead) > _THREADS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
