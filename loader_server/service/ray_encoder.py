"""Encode a build's jobs with Ray's tasks."""

from collections import deque
from collections.abc import Generator, Iterable

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.shortages import Resource, Shortage
from loader_server.messages import Failure, say
from loader_server.service.cluster import load_ray
from loader_server.store.carrying import with_files
from loader_server.store.encode import encode_job
from loader_server.store.tasks import Encoded, Failed, Job, Outcome, crashed


def _encode(job: Job) -> Outcome:
    return encode_job(job, np.zeros(1, np.int64))


def encode_on_ray(jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
    ray = load_ray()
    encode = ray.remote(max_retries=5)(_encode)
    most = 2 * max(int(ray.cluster_resources().get("CPU", 1)), 1)
    running: deque[tuple[Job, object]] = deque()
    for job in jobs:
        # The files' bytes go with the job, so that the nodes need no shared disk.
        running.append((job, encode.remote(with_files(job))))
        if len(running) >= most:
            yield _outcome(*running.popleft())
    while running:
        yield _outcome(*running.popleft())


def _outcome(job: Job, pending: object) -> Outcome:
    ray = load_ray()
    while not ray.wait([pending], timeout=30)[0]:
        say("Waiting for Ray to run the build's tasks. Has it free CPUs?")
    try:
        return Outcome(*ray.get(pending))
    except ray.exceptions.WorkerCrashedError:
        return _one_by_one(job) if len(job.tasks) > 1 else Outcome([crashed("on Ray")], b"")
    except ray.exceptions.RayError as error:
        if isinstance(error, ray.exceptions.OutOfMemoryError | MemoryError):
            raise Shortage(Resource.MEMORY, "A build task failed on Ray.") from None
        if isinstance(cause := getattr(error, "cause", None), Shortage):
            raise cause from None
        raise Failure(
            f"A build task failed on Ray. Is loader-server installed on every node?\n{error}"
        ) from None


def _one_by_one(job: Job) -> Outcome:
    """Ray does not say which task was in hand when its worker died."""
    records: list[Encoded | Failed] = []
    chunk = bytearray()
    for (record,), data in encode_on_ray(replace(job, tasks=[task]) for task in job.tasks):
        records.append(replace(record, start=len(chunk)) if isinstance(record, Encoded) else record)
        chunk += data
    return Outcome(records, memoryview(chunk))
