"""The build's worker processes. Run as a module, this is one of them."""

import contextlib
import dataclasses
import select
import socket
import struct
import subprocess
import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import cv2
import msgpack

from loader_client.protocol.errors import printable
from loader_server import processes
from loader_server.codecs.settings import Settings, Task
from loader_server.messages import Failure
from loader_server.store.encode import encode_tasks

_LENGTH = struct.Struct("<Q")
_SECONDS_A_TASK = 120.0
_FAILED_STARTS = 5

# The numbers of some tasks, their records, and the chunk that holds their blobs.
Result = tuple[list[int], list[dict[str, Any]], Any]
Encoder = Callable[[list[Task], list[list[int]], Settings], Generator[Result, None, None]]


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")


def unpack(data: Any) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass")


def _send(channel: socket.socket, data: bytes) -> None:
    channel.sendall(_LENGTH.pack(len(data)))
    channel.sendall(data)


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise ConnectionError("the other end is gone")
        rest = rest[count:]
    return data


def _receive(channel: socket.socket) -> bytearray:
    return _read(channel, *_LENGTH.unpack(_read(channel, _LENGTH.size)))


@dataclass
class _Worker:
    process: "subprocess.Popen[bytes]"
    channel: socket.socket
    group: list[int]
    deadline: float = 0.0
    has_started: bool = False

    def end(self, patient: bool = False) -> int:
        """`patient` leaves one that has closed its socket the time to exit with its own status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.channel.close()
            self.process.wait(1.0 if patient else 0.05)
        self.process.kill()
        return self.process.wait()


def encode_locally(
    workers: int, tasks: list[Task], groups: list[list[int]], settings: Settings
) -> Generator[Result, None, None]:
    """Results in any order. A file that kills or hangs its worker twice is a bad sample.

    Running out of memory ends the build: which samples a store has must not depend on the machine.
    """
    waiting, pool = deque(groups), list[_Worker]()
    suspects: set[int] = set()
    failed_starts = 0

    def feed(worker: _Worker) -> None:
        worker.group = waiting.popleft() if waiting else []
        worker.deadline = time.monotonic() + _SECONDS_A_TASK * (1 + len(worker.group) / 16)
        if worker.group:
            job = [dataclasses.asdict(settings), [tasks[at] for at in worker.group]]
            with contextlib.suppress(OSError):  # Reading finds that it is dead.
                _send(worker.channel, pack(job))

    try:
        while waiting or any(worker.group for worker in pool):
            while len(pool) < workers and len(waiting) > sum(not each.group for each in pool):
                pool.append(_Worker(*processes.start_child(__name__), []))
                pool[-1].channel.settimeout(_SECONDS_A_TASK)
            for worker in pool:
                if not worker.group:
                    feed(worker)
            poll = select.poll()
            for worker in pool:
                poll.register(worker.channel, select.POLLIN)
            ready = dict(poll.poll(1000))
            for worker in list(pool):
                group, late = worker.group, worker.group and time.monotonic() > worker.deadline
                if worker.channel.fileno() not in ready and not late:
                    continue
                try:
                    if worker.channel.fileno() not in ready:
                        raise TimeoutError
                    if not worker.has_started:
                        _receive(worker.channel)
                        worker.has_started, failed_starts = True, 0
                        continue
                    records, chunk = unpack(_receive(worker.channel)), _receive(worker.channel)
                except OSError:
                    pool.remove(worker)
                    status = worker.end(patient=not late)
                    if not worker.has_started:
                        failed_starts += 1
                        if status > 0 or failed_starts >= _FAILED_STARTS:
                            raise processes.failure_to_start(status) from None
                        waiting.extendleft([group] if group else [])
                    elif len(group) == 1 and group[0] in suspects:
                        record = _crash_record(tasks[group[0]], None if late else status)
                        yield group, [record], b""
                    else:
                        suspects.update(group)
                        waiting.extendleft([task] for task in group)
                    continue
                feed(worker)
                yield group, records, chunk
    finally:
        for worker in pool:
            worker.process.kill()
        for worker in pool:
            worker.end()


def _crash_record(task: Task, status: int | None) -> dict[str, Any]:
    """For a file that has ended two workers. `status` is None if the second one hung."""
    name = printable(task.image) if isinstance(task.image, str) else "an image"
    if status and (shortage := processes.shortage_behind(status, f"A worker ends on {name}")):
        raise shortage
    if status and status > 0:
        raise Failure(f"A build worker failed on {name}; its error is above.")
    how = processes.describe(status) if status else "no answer"
    return {"cause": "crash", "error": f"stops the decoder ({how}). Replace it.", "second": False}


def _work() -> None:
    channel, _ = processes.join_parent()
    cv2.setNumThreads(0)
    with contextlib.suppress(ConnectionError):
        _send(channel, b"")
        while True:
            settings, tasks = unpack(_receive(channel))
            records, chunk = encode_tasks(tasks, Settings(**settings))
            _send(channel, pack(records))
            _send(channel, chunk)


if __name__ == "__main__":
    _work()
