"""Encode a build's tasks on this machine's workers. Run as a module, this is one of them."""

import contextlib
from collections.abc import Callable, Generator, Iterator

import cv2
import msgpack
import msgspec
import numpy as np

from loader_client.protocol.errors import printable
from loader_server.store.encode import encode_tasks
from loader_server.store.settings import Settings, Task
from loader_server.workers.channel import WithPayload
from loader_server.workers.ordered import run_jobs
from loader_server.workers.pool import Crash
from loader_server.workers.worker import serve_jobs

# The numbers of some tasks, their records, and the chunk that holds their blobs.
Result = tuple[list[int], list[dict[str, object]], bytes | memoryview]
Encoder = Callable[[list[Task], list[list[int]], Settings], Generator[Result, None, None]]


class _Group(msgspec.Struct):
    settings: Settings
    tasks: list[Task]


class _Encoded(WithPayload):
    records: list[dict[str, object]]


def pack(value: object) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")


def unpack(data: bytes | memoryview) -> list:
    return msgpack.unpackb(data, unicode_errors="surrogatepass")


def encode_locally(
    workers: int, tasks: list[Task], groups: list[list[int]], settings: Settings
) -> Generator[Result, None, None]:
    """A file that kills or hangs its worker twice is a bad sample. Its group's others come last."""
    while groups:
        jobs = (_Group(settings, [tasks[at] for at in group]) for group in groups)
        again = []
        with contextlib.closing(run_jobs(__name__, jobs, _Encoded, workers, _name_of)) as outcomes:
            for group, outcome in zip(groups, outcomes, strict=True):
                if isinstance(outcome, Crash):
                    bad, error = group[outcome.sample], f"stops the decoder ({outcome.how})."
                    record = {"cause": "crash", "error": f"{error} Replace it.", "second": False}
                    yield [bad], [record], b""
                    again.append([at for at in group if at != bad])
                else:
                    yield group, outcome.records, outcome.payload
        groups = [group for group in again if group]


def _name_of(group: _Group, place: int) -> str:
    image = group.tasks[place].image
    return printable(image) if isinstance(image, str) else "an image"


def _encode(group: _Group, progress: np.ndarray) -> _Encoded:
    def in_turn() -> Iterator[Task]:
        for place, task in enumerate(group.tasks):
            progress[0] = place
            yield task

    records, chunk = encode_tasks(in_turn(), group.settings)
    return _Encoded(records, payload=memoryview(chunk))


if __name__ == "__main__":
    cv2.setNumThreads(0)
    serve_jobs(_Group, _encode)
