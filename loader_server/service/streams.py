"""A stream is one client's ops, ring and waiting requests. The queue shares workers among them."""

import socket
import time
import weakref
from collections import deque
from dataclasses import dataclass, field

from loader_client.protocol.errors import printable
from loader_client.protocol.limits import HELD_SLOTS
from loader_client.protocol.messages import ClientStatus, Open
from loader_server.service.endpoints import Peer
from loader_server.service.memory import RequestWindow, Ring
from loader_server.service.worker_messages import Prepare
from loader_server.workers.pool import PoolJob, Worker

# A stream that has paused may catch up on so many seconds of worker time.
_CREDIT = 0.05
_MEASURED_SECONDS = 1.0
# A trainer counts as waiting if it spends this share of its time on that.
_STARVED = 0.05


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
