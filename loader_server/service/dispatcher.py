"""The server's one loop: requests in, jobs to workers, replies out. It touches no pixel."""

import mmap
import os
import time
from collections.abc import Iterator

import zmq
from msgspec.structs import asdict, replace

from loader_client.protocol import limits, messages, shortages
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import PARTNERS
from loader_client.protocol.messages import Error, Malformed, Opened, Rendered, Reply, Request
from loader_server.service import memory
from loader_server.service.catalogue import Catalogue
from loader_server.service.endpoints import Endpoints, Lifelines, receive, send
from loader_server.service.scheduler import ClientStream, Job, Peer, Scheduler
from loader_server.service.worker_messages import Done, Outline, Prepare, RenderBatch
from loader_server.workers import memfd
from loader_server.workers.pool import TICK

_LONGEST_PAUSE = 0.012
_ALIVE_SECONDS, _PROBE_SECONDS = 0.25, 2.0
_BURST = 32
_SLOTS_FOR_DELAY = 40
# Descriptors for one more stream, for replacing a worker, and for refusing the next client.
_SPARE_FILES = 12


class Dispatcher:
    """A server `for_clients` was started by a dataset. It runs Python steps and follows cores."""

    def __init__(
        self, catalogue: Catalogue, endpoints: Endpoints, pool: Scheduler, for_clients: bool
    ) -> None:
        self._catalogue, self._endpoints, self._pool = catalogue, endpoints, pool
        self._for_clients, self._poller = for_clients, zmq.Poller()
        for source in (endpoints.local, endpoints.remote, endpoints.gate, pool.selector.fileno()):
            self._poller.register(source, zmq.POLLIN)
        self._lifelines = Lifelines(endpoints.lifelines, self._poller, catalogue.store.descriptor)
        self.streams: dict[Peer, ClientStream] = {}
        self.opened = self._samples = 0

    def ticks(self) -> Iterator[float]:
        """Serve, and yield the time ten times a second, and as soon as a worker is ready."""
        endpoints, pool = self._endpoints, self._pool
        while True:
            had_served = pool.has_served
            for source, _ in self._poller.poll(int(TICK * 1000)):
                if source is endpoints.local or source is endpoints.remote:
                    self._receive(source)
                elif source is endpoints.gate:
                    endpoints.answer_gate()
                elif source == pool.selector.fileno():
                    self._attend_workers()
                elif stream := self._lifelines.attend(source):
                    self._drop(stream)
            now = time.monotonic()
            if now - pool.checked_at >= TICK or pool.has_served != had_served:
                pool.check()
                pool.sentry.tend()
                self._tend_streams(now)
                self._share_slots()
                yield now
            while pool.replies:
                self._finished(*pool.replies.pop(0))
            pool.feed()
            # Each wake-up, here and in the client, finds the CPU's caches full of pixels, and costs
            # far more than its work. So we let the replies of quick jobs gather.
            if 0 < (slack := pool.slack()) < _LONGEST_PAUSE:
                time.sleep(slack)

    def _attend_workers(self) -> None:
        try:
            self._pool.attend()
        except LoaderError:
            # If a cut shard keeps new workers from starting, the clients hear why we end.
            try:
                self._catalogue.store.look_at_all()
            except LoaderError as damage:
                for peer in list(self.streams):
                    self._reply(peer, Error(error=str(damage)))
                time.sleep(TICK)  # Closing the sockets drops what they have not sent.
            raise

    def _receive(self, router: zmq.Socket[bytes]) -> None:
        for _ in range(_BURST):
            peer, data, request = receive(router)
            try:
                reply = request if isinstance(request, Error) else self._answer(peer, request, data)
            except LoaderError as error:
                reply = Error(error=str(error), id=getattr(request, "id", None))
            if reply is not None:
                self._reply(peer, reply)
            if not messages.has_more(router):
                return

    def _answer(self, peer: Peer, request: Request, data: bytes) -> Reply | None:
        stream = self.streams.get(peer)
        match request:
            case messages.Render() if stream and stream.ring:
                self._render(stream, stream.ring.slots, request)
            case messages.Ping() if stream:
                return messages.Alive()
            case messages.Render() | messages.Ping():
                return messages.Unknown()
            case messages.Open():
                self._open(peer, request, data)
            case messages.Close() if stream:
                self._drop(stream)
            case messages.ConfirmWindow() if stream and stream.window:
                stream.window.confirm(request.grant)
                self._share_slots()
            case messages.AskColumn():
                return messages.Column(id=request.id, values=self._catalogue.column(request))
            case messages.AskStatus():
                return self.status(self._is_local(peer))
        return None

    def _is_local(self, peer: Peer) -> bool:
        return peer[0] is self._endpoints.local

    def _reply(self, peer: Peer, reply: Reply, frame: memoryview | None = None) -> None:
        # If a client that could not be reached returns, it opens anew.
        if not send(peer, reply, frame) and peer in self.streams:
            self._drop(self.streams[peer])

    def _open(self, peer: Peer, request: messages.Open, data: bytes) -> None:
        if peer in self.streams:
            raise LoaderError("This connection has a stream already. Connect anew for another.")
        if len(self.streams) >= limits.CLIENTS:
            raise LoaderError(f"The server is at its limit of {limits.CLIENTS} clients.")
        shortages.require(files=_SPARE_FILES, context="The server can take no more clients.")
        is_local = self._is_local(peer)
        is_shared = request.shared and is_local and memfd.can_share()
        self.opened += 1
        opening = Prepare(self.opened, data, is_shared, is_local and self._for_clients)
        stream = self.streams[peer] = ClientStream(self.opened, peer, request, opening)
        self._follow_cores()
        self._pool.describe(stream)

    def _follow_cores(self) -> None:
        if self._for_clients:  # Whoever starts a server by hand has chosen its cores.
            local = (stream for peer, stream in self.streams.items() if self._is_local(peer))
            self._pool.follow_cores(stream.request.cores for stream in local)

    def _room(self) -> int:
        return memory.budget() - sum(stream.held_bytes for stream in self.streams.values())

    def _share_slots(self) -> None:
        peers = {stream.window: peer for peer, stream in self.streams.items() if stream.window}
        for window in list(memory.share(peers, self._pool.size, self._room(), time.monotonic())):
            resize = messages.ResizeWindow(window=window.size, grant=window.grant)
            self._reply(peers[window], resize)

    def _render(self, stream: ClientStream, slots: int, request: messages.Render) -> None:
        slot, size = request.slot, len(request.indices)
        if slot >= slots:
            raise Malformed(f"slot is {slot}, past the limit of 0 to {slots - 1}")
        if size != len(request.positions) or size % 8 or not size:
            raise Malformed("it needs a position for each index")
        if isinstance(request.partners, bytes) and len(request.partners) != PARTNERS * size:
            raise Malformed(f"it needs {PARTNERS} partners for each index")
        most = limits.BATCH_SAMPLES if stream.request.bucketed else stream.request.batch_size
        if size > 8 * most or slot in stream.lent_slots:
            raise LoaderError("The request is larger than batch_size, or its slot is in use.")
        if 0 <= request.waited < 1e9:
            stream.trainer_waited += request.waited
        stream.lent_slots.add(slot)
        stream.heard_at = time.monotonic()
        self._pool.queue.add(Job(RenderBatch(stream.number, request), stream))
        if stream.window and stream.window.note(len(stream.lent_slots)):
            self._share_slots()

    def _finished(self, job: Job, done: Done) -> None:
        stream, result, frame = job.stream, done.result, done.payload
        if stream.closed:
            return
        stream.answered_at = time.monotonic()
        if isinstance(result, Outline):
            try:
                self._reply(stream.peer, self._greeting(stream, result))
            except (LoaderError, OSError) as error:
                self._finished(job, Done(Error(error=str(shortages.stated_by(error) or error))))
        elif isinstance(job.message, RenderBatch):
            request = job.message.request
            stream.lent_slots.remove(request.slot)
            result.id = request.id
            if isinstance(result, Rendered):
                result.seconds = done.seconds
                stream.samples += len(request.indices) // 8
                self._samples += len(request.indices) // 8
                if frame is None and stream.mapped and stream.ring:
                    frame = stream.mapped[request.slot * stream.ring.slot_bytes :][: result.size]
            self._reply(stream.peer, result, frame)
        else:
            self._reply(stream.peer, result)
            self._drop(stream)

    def _greeting(self, stream: ClientStream, outline: Outline) -> Opened:
        """Give the stream its ring and its window, and return the reply to its `Open`."""
        is_shared, asked = stream.opening.is_shared, stream.request.prefetch
        window = asked or 2 * self._pool.size + memory.LEAST_WINDOW
        spare = limits.HELD_SLOTS if is_shared else 0 if asked else _SLOTS_FOR_DELAY
        ring = stream.ring = memory.Ring(window + spare, outline.slot_bytes, self._room())
        stream.opening.slots = ring.slots
        stream.attached.clear()
        if not is_shared:  # Each frame that is sent from the mapping keeps it alive.
            stream.mapped = memoryview(mmap.mmap(ring.file.fileno(), 0, prot=mmap.PROT_READ))
        elif not asked and stream.request.windows:
            stream.window = memory.RequestWindow.open(min(window, ring.slots - 1), ring.slot_bytes)
        opened = replace(self._catalogue.facts, **asdict(outline))
        opened.slots, opened.slot_bytes, opened.shared = ring.slots, ring.slot_bytes, is_shared
        opened.window = stream.window.size if stream.window else window
        opened.windows, opened.workers = stream.window is not None, self._pool.size
        if self._is_local(stream.peer):
            opened.lifeline = os.fsencode(self._endpoints.lifelines.getsockname())
            opened.token = self._lifelines.expect(stream)
            opened.store = os.fsencode(self._catalogue.store.folder)
        return opened

    def _drop(self, stream: ClientStream) -> None:
        if not stream.closed:
            stream.closed, stream.mapped = True, None
            del self.streams[stream.peer]
            self._pool.forget(stream)
            self._lifelines.release(stream)
            if stream.ring:
                stream.ring.file.close()
            self._follow_cores()

    def _tend_streams(self, now: float) -> None:
        """Show clients that wait that we live, and find remote ones that have gone."""
        for stream in list(self.streams.values()):
            stream.measure(now)
            if stream.window:
                stream.window.age(len(stream.lent_slots), now)
            is_waiting = stream.lent_slots or stream.ring is None
            if not is_waiting and stream.lifeline is not None:
                continue
            if not is_waiting and now - stream.heard_at > limits.FORGET_SECONDS:
                self._drop(stream)
            elif now - stream.answered_at > (_ALIVE_SECONDS if is_waiting else _PROBE_SECONDS):
                stream.answered_at = now
                self._reply(stream.peer, messages.Alive())

    def status(self, is_local: bool = True) -> messages.Status:
        """Return the status. The thread for metrics calls this too, so it loops over copies."""
        return messages.Status(
            pid=os.getpid(),
            addresses=self._endpoints.addresses if is_local else [],
            store=str(self._catalogue.store.folder) if is_local else None,
            fingerprint=self._catalogue.facts.fingerprint,
            samples_served=self._samples,
            worker_restarts=self._pool.restarts,
            workers=[
                messages.WorkerStatus(worker.process.pid, worker.is_ready, bool(worker.jobs))
                for worker in list(self._pool.workers)
            ],
            clients=[stream.status() for stream in list(self.streams.values())],
        )
