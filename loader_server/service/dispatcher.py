"""The server's one loop: requests in, jobs to workers, replies out. It touches no pixel."""

import dataclasses
import os
import time
from collections.abc import Callable

import zmq

from loader_client.protocol import limits, messages, shortages
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import PARTNERS
from loader_client.protocol.messages import Error, Malformed, Rendered, Reply, Request
from loader_server.service import memory, windows, wire
from loader_server.service.catalogue import Catalogue
from loader_server.service.endpoints import Endpoints
from loader_server.service.greeting import Delivery, greet
from loader_server.service.lifelines import Lifelines
from loader_server.service.scheduler import Scheduler, Staffing
from loader_server.service.streams import Job, Stream
from loader_server.service.wire import Peer
from loader_server.service.worker_messages import (
    Description,
    Done,
    Instruction,
    Opening,
    RenderBatch,
)
from loader_server.workers import memfd

_TICK = 0.1
_ALIVE_SECONDS, _PROBE_SECONDS = 0.25, 2.0
_BURST = 32
_SLOTS_FOR_DELAY = 40
# Descriptors for one more stream, for replacing a worker, and for refusing the next client.
_SPARE_FILES = 12
_READ = int(zmq.POLLIN)


class Dispatcher:
    """`runs_steps` says that local clients may have Python steps."""

    def __init__(
        self, catalogue: Catalogue, endpoints: Endpoints, staffing: Staffing, runs_steps: bool
    ) -> None:
        self._catalogue, self._endpoints, self._runs_steps = catalogue, endpoints, runs_steps
        store, setup = catalogue.store, catalogue.worker_setup()
        self._folder = store.folder
        self._scheduler = Scheduler(store, setup, staffing, self._finished)
        self.pool = self._scheduler.pool
        self._poller = zmq.Poller()
        for each in (endpoints.local, endpoints.remote, endpoints.gate, self.pool.fileno()):
            if each is not None:
                self._poller.register(each, _READ)
        self._lifelines = Lifelines(endpoints.lifelines, self._poller, store.descriptor, self._drop)
        self.streams: dict[Peer, Stream] = {}
        self.opened = self._samples = 0
        self._budget = memory.budget()

    def run(self, goes_on: Callable[[], bool]) -> None:
        """Serve until `goes_on`, which is asked at each tick, says no."""
        self._scheduler.start()
        endpoints, workers, ticked = self._endpoints, self.pool.fileno(), time.monotonic()
        while True:
            for source, _ in self._poller.poll(int(_TICK * 1000)):
                if source is endpoints.local or source is endpoints.remote:
                    self._receive(source)
                elif source is endpoints.gate:
                    endpoints.answer_gate()
                elif source == workers:
                    self._attend_workers()
                else:
                    self._lifelines.attend(source)
            now = time.monotonic()
            if now - ticked >= _TICK:
                # While this process was suspended, the workers had no chance either.
                self.pool.check(min(now - ticked, 2 * _TICK))
                self._tend_streams(now)
                self._scheduler.sentry.tend()
                self._share_slots()
                ticked = now
                if not goes_on():
                    return
            self._scheduler.feed()

    def _attend_workers(self) -> None:
        """A cut shard kills its readers, and no new worker can start. Clients hear why we end."""
        try:
            self.pool.attend()
        except LoaderError:
            try:
                self._catalogue.store.look_at_all()
            except LoaderError as damage:
                for peer in list(self.streams):
                    self._reply(peer, Error(error=str(damage)))
                time.sleep(_TICK)  # Closing the sockets drops what they have not sent.
            raise

    def close(self) -> None:
        self._scheduler.close()
        for stream in list(self.streams.values()):
            self._release(stream)
        self._lifelines.close()

    def _receive(self, router: zmq.Socket[bytes]) -> None:
        for _ in range(_BURST):
            peer, data = wire.receive(router)
            reply: Reply | None
            if data is None:
                reply = Error(error="A request is one frame, within the limit of 16 MiB.")
            elif isinstance(request := wire.read(data), Error):
                reply = request
            else:
                try:
                    reply = self._answer(peer, request, data)
                except LoaderError as error:
                    reply = Error(error=str(error), id=getattr(request, "id", None))
            if reply is not None:
                self._reply(peer, reply)
            if not messages.has_more(router):
                return

    def _answer(self, peer: Peer, request: Request, data: bytes) -> Reply | None:
        stream = self.streams.get(peer)
        match request:
            case messages.Render() if stream is not None and stream.ring is not None:
                self._render(stream, stream.ring.slots, request)
            case messages.Ping() if stream is not None:
                return messages.Alive()
            case messages.Render() | messages.Ping():
                return messages.Unknown()
            case messages.Open():
                self._open(peer, request, data)
            case messages.Close() if stream is not None:
                self._drop(stream)
            case messages.ConfirmWindow() if stream is not None and stream.window is not None:
                stream.window.confirm(request.grant)
                self._share_slots()
            case messages.AskColumn():
                return self._catalogue.column(request)
            case messages.AskStatus():
                return self.status(self._is_local(peer))
        return None

    def _is_local(self, peer: Peer) -> bool:
        return peer.router is self._endpoints.local

    def _reply(self, peer: Peer, reply: Reply, frame: memoryview | None = None) -> None:
        # If a client that could not be reached returns, it opens anew.
        if not wire.send(peer, reply, frame) and peer in self.streams:
            self._drop(self.streams[peer])

    def _open(self, peer: Peer, request: messages.Open, data: bytes) -> None:
        if peer in self.streams:
            raise LoaderError("This connection has a stream already. Connect anew for another.")
        if len(self.streams) >= limits.CLIENTS:
            raise LoaderError(f"The server is at its limit of {limits.CLIENTS} clients.")
        shortages.require(files=_SPARE_FILES, context="The server can take no more clients.")
        is_local = self._is_local(peer)
        is_shared = request.shared and is_local and memfd.can_share()
        opening = Opening(data, is_shared, may_have_steps=is_local and self._runs_steps)
        self.opened += 1
        stream = self.streams[peer] = Stream(self.opened, peer, request, opening)
        self._follow_cores()
        self._scheduler.describe(stream)

    def _follow_cores(self) -> None:
        self._scheduler.follow_cores(
            stream.request.cores for peer, stream in self.streams.items() if self._is_local(peer)
        )

    def _room(self) -> int:
        return self._budget - sum(stream.held_bytes for stream in self.streams.values())

    def _share_slots(self) -> None:
        owners = {stream.window: stream for stream in self.streams.values() if stream.window}
        for window in list(windows.share(owners, self.pool.size, self._room(), time.monotonic())):
            resize = messages.ResizeWindow(window=window.size, grant=window.grant)
            self._reply(owners[window].peer, resize)

    def _render(self, stream: Stream, slots: int, request: messages.Render) -> None:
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
        self._scheduler.queue.add(Job(stream, Instruction(RenderBatch(stream.number, request))))
        if stream.window is not None and stream.window.note(len(stream.lent_slots)):
            self._share_slots()

    def _finished(self, job: Job, done: Done) -> None:
        stream, action, result = job.stream, job.message.action, done.result
        if stream.closed:
            return
        stream.told_at = time.monotonic()
        if isinstance(result, Description):
            self._greet(stream, result)
        elif isinstance(action, RenderBatch):
            self._deliver(stream, action.request, result, done.payload)
        else:
            self._reply(stream.peer, result)
            self._drop(stream)

    def _deliver(
        self, stream: Stream, request: messages.Render, result: Rendered | Error, inline: memoryview
    ) -> None:
        stream.lent_slots.remove(request.slot)
        result.id, frame = request.id, inline or None
        if isinstance(result, Rendered):
            count = len(request.indices) // 8
            stream.samples += count
            self._samples += count
            if frame is None and stream.ring and not stream.opening.is_shared:
                frame = stream.ring.frame(request.slot, result.size)
        self._reply(stream.peer, result, frame)

    def _greet(self, stream: Stream, description: Description) -> None:
        try:
            delivery = self._allot(stream, description.batch_bytes)
        except (LoaderError, OSError) as error:
            self._reply(stream.peer, Error(error=str(shortages.stated_by(error) or error)))
            self._drop(stream)
            return
        if self._is_local(stream.peer):
            delivery = dataclasses.replace(
                delivery,
                lifeline=os.fsencode(self._endpoints.lifeline_path),
                token=self._lifelines.expect(stream),
                store=os.fsencode(self._folder),
            )
        facts = self._catalogue.facts
        self._reply(stream.peer, greet(facts, description, delivery))

    def _allot(self, stream: Stream, batch_bytes: int) -> Delivery:
        """Give the stream its ring and its window."""
        is_shared, asked = stream.opening.is_shared, stream.request.prefetch
        window = asked or 2 * self.pool.size + 1
        spare = limits.HELD_SLOTS if is_shared else 0 if asked else _SLOTS_FOR_DELAY
        ring = stream.ring = memory.Ring.make(window + spare, batch_bytes, self._room())
        if not is_shared:
            ring.map()
        elif not asked and stream.request.windows:
            stream.window = windows.Window.open(min(window, ring.slots - 1), ring.slot_bytes)
            window = stream.window.size
        return Delivery(ring, is_shared, self.pool.size, window, stream.window is not None)

    def _drop(self, stream: Stream) -> None:
        if not stream.closed:
            self._release(stream)
            self._follow_cores()

    def _release(self, stream: Stream) -> None:
        stream.closed = True
        del self.streams[stream.peer]
        self._scheduler.forget(stream)
        self._lifelines.release(stream)
        if stream.ring is not None:
            stream.ring.close()

    def _tend_streams(self, now: float) -> None:
        """Show clients that wait that we live, and find remote ones that have gone."""
        for stream in list(self.streams.values()):
            stream.measure(now)
            if stream.window is not None:
                stream.window.age(len(stream.lent_slots), now)
            is_waiting = stream.lent_slots or stream.ring is None
            if not is_waiting and stream.lifeline is not None:
                continue
            if not is_waiting and now - stream.heard_at > limits.FORGET_SECONDS:
                self._drop(stream)
            elif now - stream.told_at > (_ALIVE_SECONDS if is_waiting else _PROBE_SECONDS):
                stream.told_at = now
                self._reply(stream.peer, messages.Alive())

    def status(self, is_local: bool = True) -> messages.Status:
        """The thread that serves metrics calls this too, so it copies what it loops over."""
        return messages.Status(
            pid=os.getpid(),
            addresses=self._endpoints.addresses if is_local else [],
            store=str(self._folder) if is_local else None,
            fingerprint=self._catalogue.facts.fingerprint,
            samples_served=self._samples,
            worker_restarts=self.pool.restarts,
            workers=[
                messages.WorkerStatus(each.process.pid, each.is_ready, bool(each.jobs))
                for each in list(self.pool.workers)
            ],
            clients=[stream.status() for stream in list(self.streams.values())],
        )
