"""A stream is one client's ops, ring and waiting requests. The queue shares workers among them."""

import socket
import time
from collections import deque
from dataclasses import dataclass, field

from loader_client.protocol.errors import printable
from loader_client.protocol.messages import ClientStatus, Open
from loader_server.service.memory import Ring
from loader_server.service.windows import Window
from loader_server.service.wire import Peer
from loader_server.service.worker_messages import Instruction, Opening

# How many worker-seconds a stream that paused may catch up on.
_CREDIT = 0.05
_WINDOW = 1.0
_STARVED = 0.05


@dataclass(eq=False)
class Stream:
    """`used` counts worker-seconds. `window` is set if the server sizes the stream's window."""

    number: int
    peer: Peer
    request: Open
    opening: Opening
    ring: Ring | None = None
    window: Window | None = None
    lifeline: socket.socket | None = None
    closed: bool = False
    waiting: deque["Job"] = field(default_factory=deque)
    lent_slots: set[int] = field(default_factory=set)
    used: float = 0.0
    cost: float = 0.005
    heard_at: float = field(default_factory=time.monotonic)
    told_at: float = 0.0
    samples: int = 0
    trainer_waited: float = 0.0
    rate: float = 0.0
    waiting_share: float = 0.0
    _mark: tuple[float, int, float] = field(default_factory=lambda: (time.monotonic(), 0, 0.0))

    @property
    def held_bytes(self) -> int:
        """The most memory that its slots can take at present."""
        whole = self.ring.size if self.ring else 0
        return min(self.window.held_bytes, whole) if self.window else whole

    def measure(self, now: float) -> None:
        then, samples, waited = self._mark
        if now - then >= _WINDOW:
            self.rate = (self.samples - samples) / (now - then)
            self.waiting_share = min((self.trainer_waited - waited) / (now - then), 1.0)
            self._mark = now, self.samples, self.trainer_waited

    def status(self) -> ClientStatus:
        starved = self.waiting_share > _STARVED or bool(self.lent_slots) and not self.rate
        return ClientStatus(
            id=self.number,
            name=printable(self.request.name, 80),
            samples=self.samples,
            samples_per_second=self.rate,
            trainer_wait_share=self.waiting_share,
            waiting="trainer" if starved else "loader",
        )


@dataclass(eq=False)
class Job:
    """`charged` is what the queue took it to cost. `deaths` is the pool's."""

    stream: Stream
    message: Instruction
    charged: float = 0.0
    deaths: list[int] = field(default_factory=list)


class FairQueue:
    """The next job is that of the waiting stream that has had the least worker time."""

    def __init__(self) -> None:
        self._streams: set[Stream] = set()
        self._clock = 0.0

    def __bool__(self) -> bool:
        return bool(self._streams)

    def add(self, job: Job, first: bool = False) -> None:
        stream = job.stream
        if not stream.closed:
            stream.used = max(stream.used, self._clock - _CREDIT)
            (stream.waiting.appendleft if first else stream.waiting.append)(job)
            self._streams.add(stream)

    def take(self) -> Job:
        stream = min(self._streams, key=lambda stream: stream.used)
        job = stream.waiting.popleft()
        if not stream.waiting:
            self._streams.remove(stream)
        self._clock = max(self._clock, stream.used)
        job.charged = stream.cost
        stream.used += job.charged
        return job

    def settle(self, job: Job, seconds: float) -> None:
        """Replace the estimate that the job was charged by what it took."""
        job.stream.used += seconds - job.charged
        job.stream.cost += (seconds - job.stream.cost) / 4

    def drop(self, stream: Stream) -> None:
        stream.waiting.clear()
        self._streams.discard(stream)
