"""The build's worker processes. Run as a module, this is one of them."""

import contextlib
import dataclasses
import select
import signal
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

from loader_server import processes
from loader_server.messages import Failure
from loader_server.store.encode import encode_tasks
from loader_server.store.settings import Settings, Task

_LENGTH = struct.Struct("<Q")
_SECONDS_A_TASK = 120.0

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

    def end(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.channel.close()
            self.process.wait(0.05)
        self.process.kill()
        return self.process.wait()


def encode_locally(
    workers: int, tasks: list[Task], groups: list[list[int]], settings: Settings
) -> Generator[Result, None, None]:
    """Results in any order. A file that kills or hangs its worker twice is a bad sample."""
    waiting, pool = deque(groups), list[_Worker]()
    suspects: set[int] = set()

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
                    records, chunk = unpack(_receive(worker.channel)), _receive(worker.channel)
                except OSError:
                    pool.remove(worker)
                    if (status := worker.end()) > 0:
                        raise Failure("A build worker failed; its error is above.") from None
                    if len(group) == 1 and group[0] in suspects:
                        how = signal.Signals(-status).name if status and not late else "no answer"
                        error = f"stops the decoder ({how}). Replace it."
                        yield group, [{"cause": "crash", "error": error, "second": False}], b""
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


def _work() -> None:
    channel, _ = processes.join_parent()
    cv2.setNumThreads(0)
    with contextlib.suppress(ConnectionError):
        while True:
            settings, tasks = unpack(_receive(channel))
            records, chunk = encode_tasks(tasks, Settings(**settings))
            _send(channel, pack(records))
            _send(channel, chunk)


if __name__ == "__main__":
    _work()
