"""The server's one loop: requests in, jobs to workers, replies out. It touches no pixel."""

import os
import secrets
import time
from collections.abc import Callable
from typing import Any

import zmq

from loader_client.protocol import limits, shortages, untyped
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.untyped import Message
from loader_server import machine
from loader_server.service import memory, windows
from loader_server.service.catalogue import Catalogue
from loader_server.service.endpoints import Endpoints
from loader_server.service.lifelines import Lifelines
from loader_server.service.pool import Staffing, WorkerPool
from loader_server.service.streams import Job, Stream
from loader_server.workers import memfd

_TICK = 0.1
_ALIVE_SECONDS, _PROBE_SECONDS = 0.25, 2.0
_BURST = 32
_SLOTS_FOR_DELAY = 40
# Descriptors for one more stream, for replacing a worker, and for refusing the next client.
_SPARE_FILES = 12
_MOST_CORES = 1 << 16
_READ, _NOW, _MORE = int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.SNDMORE)

Peer = tuple[Any, bytes]


class Dispatcher:
    def __init__(self, catalogue: Catalogue, endpoints: Endpoints, staffing: Staffing) -> None:
        self._catalogue, self._endpoints = catalogue, endpoints
        self._poller = zmq.Poller()
        for each in (endpoints.local, endpoints.remote, endpoints.gate):
            if each is not None:
                self._poller.register(each, _READ)
        store, setup = catalogue.store, catalogue.worker_setup()
        self.pool = WorkerPool(store, setup, staffing, self._poller, self._finished)
        self._lifelines = Lifelines(endpoints.lifelines, self._poller, store.descriptor, self._drop)
        self.streams: dict[Peer, Stream] = {}
        self.opened = self._samples = 0
        self._budget = memory.budget()
        self._cores = machine.own_cores() if staffing.follows_clients else None
        self._handlers: dict[str, Callable[[Peer, Message], Message | None]] = {
            "render": self._render,
            "open": self._open,
            "ping": lambda peer, _: {"type": "alive" if peer in self.streams else "unknown"},
            "close": self._close,
            "window": self._confirm_window,
            "column": lambda _, request: catalogue.column(request) | {"id": request.get("id")},
            "status": lambda peer, _: self.status(peer[0] is endpoints.local),
        }

    def run(self, goes_on: Callable[[], bool]) -> None:
        """Serve until `goes_on`, which is asked at each tick, says no."""
        self.pool.fill()
        endpoints, ticked = self._endpoints, time.monotonic()
        while True:
            for source, _ in self._poller.poll(int(_TICK * 1000)):
                if source is endpoints.local or source is endpoints.remote:
                    self._receive(source)
                elif source is endpoints.gate:
                    endpoints.answer_gate()
                elif source in self.pool.workers:
                    self.pool.attend(self.pool.workers[source])
                else:
                    self._lifelines.attend(source)
            now = time.monotonic()
            if now - ticked >= _TICK:
                # While this process was suspended, the workers had no chance either.
                self.pool.check(min(now - ticked, 2 * _TICK))
                self._tend_streams(now)
                self._share_slots()
                ticked = now
                if not goes_on():
                    return
            self.pool.feed()

    def close(self) -> None:
        self._cores = None
        self.pool.close()
        for stream in list(self.streams.values()):
            self._drop(stream)
        self._lifelines.close()

    def _receive(self, router: zmq.Socket[bytes]) -> None:
        for _ in range(_BURST):
            # A frame knows whether more follow. Asking the socket costs more than the rest.
            identity, frames = router.recv(), [router.recv(copy=False)]
            while frames[-1].more:
                frames.append(router.recv(copy=False))
            peer, request = (router, identity), {}
            try:
                if len(frames) != 1 or len(frames[0]) > limits.REQUEST_BYTES:
                    raise LoaderError("A request is one frame, within the limit of 16 MiB.")
                request = untyped.unpack(frames[0].bytes)
                if request.get("version") != untyped.VERSION:
                    raise LoaderError(
                        f"The client speaks protocol version {printable(request.get('version'))}, "
                        f"and this server version {untyped.VERSION}. Upgrade the older one."
                    )
                if request["type"] not in self._handlers:
                    raise LoaderError(f"There is no request {printable(request['type'], 40)}.")
                reply = self._handlers[request["type"]](peer, request)
            except LoaderError as error:
                number = request.get("id")
                reply = {
                    "type": "error",
                    "error": str(error),
                    "id": number if type(number) is int else None,
                }
            if reply is not None:
                self._reply(peer, reply)
            if not untyped.has_more(router):
                return

    def _reply(self, peer: Peer, message: Message, frame: Any = None) -> None:
        router, identity = peer
        try:
            router.send(identity, _NOW | _MORE)
            router.send(untyped.pack(message), _NOW if frame is None else _NOW | _MORE)
            if frame is not None:
                router.send(frame, _NOW, copy=False)
        except zmq.ZMQError:
            # It has gone, or has thousands of replies unread. If it returns, it opens anew.
            if peer in self.streams:
                self._drop(self.streams[peer])

    def _open(self, peer: Peer, request: Message) -> None:
        if peer in self.streams:
            raise LoaderError("This connection has a stream already. Connect anew for another.")
        if len(self.streams) >= limits.CLIENTS:
            raise LoaderError(f"The server is at its limit of {limits.CLIENTS} clients.")
        shortages.require(files=_SPARE_FILES, context="The server can take no more clients.")
        is_local = peer[0] is self._endpoints.local
        shares = untyped.field(request, "shared", bool) and is_local
        request["shared"] = shares and memfd.can_share()
        cores = untyped.field(request, "cores", list) if is_local and "cores" in request else []
        if not all(type(core) is int and 0 <= core < _MOST_CORES for core in cores):
            raise untyped.Malformed("cores must be a list of CPU numbers")
        if request.get("prefetch") is not None:
            untyped.bounded(request, "prefetch", 1, limits.SLOTS)
        self.opened += 1
        stream = self.streams[peer] = Stream(self.opened, peer, request, cores=frozenset(cores))
        self._follow_cores()
        self.pool.queue.add(Job(stream, {"type": "describe", "spec": request}))

    def _follow_cores(self) -> None:
        """A launcher such as srun binds each rank to its own cores, and we inherited one rank's."""
        if self._cores is not None:
            self.pool.use_cores(self._cores.union(*(each.cores for each in self.streams.values())))

    def _room(self) -> int:
        return self._budget - sum(stream.held_bytes for stream in self.streams.values())

    def _share_slots(self) -> None:
        owners = {stream.window: stream for stream in self.streams.values() if stream.window}
        for window in list(windows.share(owners, self.pool.size, self._room(), time.monotonic())):
            message = {"type": "window", "window": window.size, "grant": window.grant}
            self._reply(owners[window].peer, message)

    def _confirm_window(self, peer: Peer, request: Message) -> None:
        stream = self.streams.get(peer)
        if stream is not None and stream.window is not None:
            stream.window.confirm(untyped.field(request, "grant", int))
            self._share_slots()

    def _described(self, stream: Stream, described: Message) -> Message:
        shared, asked = stream.spec["shared"], stream.spec.get("prefetch")
        window = asked or 2 * self.pool.size + 1
        spare = limits.HELD_SLOTS if shared else 0 if asked else _SLOTS_FOR_DELAY
        ring = stream.ring = memory.Ring.make(
            window + spare, described["batch_bytes"], self._room()
        )
        if not shared:
            ring.map()
        elif not asked and stream.spec.get("windows") is True:
            stream.window = windows.Window.open(min(window, ring.slots - 1), ring.slot_bytes)
            window = stream.window.size
        stream.batch_size = described["batch_size"]
        reply = {key: described[key] for key in ("affines", "probe")}
        reply |= {"slots": ring.slots, "slot_bytes": ring.slot_bytes, "window": window}
        reply |= {"windows": stream.window is not None}
        if stream.peer[0] is self._endpoints.local:
            token = secrets.token_bytes(16)
            self._lifelines.expect(token, stream)
            reply |= {"lifeline": os.fsencode(self._endpoints.lifeline_path), "token": token}
            reply |= {"store": os.fsencode(self._catalogue.store.folder)}
        reply |= {"type": "opened", "version": untyped.VERSION, "workers": self.pool.size}
        return self._catalogue.greeting | reply | {"shared": shared}

    def _render(self, peer: Peer, request: Message) -> Message | None:
        stream = self.streams.get(peer)
        if stream is None or stream.ring is None:
            return {"type": "unknown"}
        slot = untyped.bounded(request, "slot", 0, stream.ring.slots - 1)
        job = {"type": "render", "stream": stream.number, "slot": slot}
        for name in ("id", "seed", "epoch"):
            job[name] = untyped.bounded(request, name, 0, 2**64 - 1)
        indices = job["indices"] = untyped.field(request, "indices", bytes)
        positions = job["positions"] = untyped.field(request, "positions", bytes)
        if len(indices) != len(positions) or len(indices) % 8 or not indices:
            raise untyped.Malformed("it needs a position for each index")
        if len(indices) > 8 * stream.batch_size or slot in stream.lent_slots:
            raise LoaderError("The request is larger than batch_size, or its slot is in use.")
        if isinstance(waited := request.get("waited"), float) and 0 <= waited < 1e9:
            stream.trainer_waited += waited
        stream.lent_slots.add(slot)
        stream.heard_at = time.monotonic()
        self.pool.queue.add(Job(stream, job))
        if stream.window is not None and stream.window.note(len(stream.lent_slots)):
            self._share_slots()
        return None

    def _finished(self, job: Job, result: Message) -> None:
        stream, request = job.stream, job.message
        if stream.closed:
            return
        stream.told_at = time.monotonic()
        if request["type"] == "describe":
            try:
                if "error" in result:
                    raise LoaderError(result["error"])
                self._reply(stream.peer, self._described(stream, result))
            except (LoaderError, OSError) as error:
                reason = str(shortages.stated_by(error) or error)
                self._reply(stream.peer, {"type": "error", "error": reason, "id": None})
                self._drop(stream)
            return
        stream.lent_slots.remove(request["slot"])
        if "error" in result:
            self._reply(
                stream.peer, {"type": "error", "error": result["error"], "id": request["id"]}
            )
            return
        count = len(request["indices"]) // 8
        stream.samples += count
        self._samples += count
        frame = result.pop("inline", None)
        if frame is None and stream.ring and not stream.spec["shared"]:
            frame = stream.ring.frame(request["slot"], result["size"])
        result.update(type="batch", id=request["id"])
        self._reply(stream.peer, result, frame)

    def _close(self, peer: Peer, request: Message) -> None:
        if peer in self.streams:
            self._drop(self.streams[peer])

    def _drop(self, stream: Stream) -> None:
        if stream.closed:
            return
        stream.closed = True
        del self.streams[stream.peer]
        self.pool.forget(stream)
        self._lifelines.release(stream)
        if stream.ring is not None:
            stream.ring.close()
        self._follow_cores()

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
                self._reply(stream.peer, {"type": "alive"})

    def status(self, is_local: bool = True) -> Message:
        workers = list(self.pool.workers.values())
        return {
            "type": "status",
            "pid": os.getpid(),
            "addresses": self._endpoints.addresses if is_local else [],
            "store": str(self._catalogue.store.folder) if is_local else None,
            "fingerprint": self._catalogue.greeting["fingerprint"],
            "samples_served": self._samples,
            "worker_restarts": self.pool.restarts,
            "workers": [
                {"pid": each.process.pid, "ready": each.is_ready, "busy": bool(each.jobs)}
                for each in workers
            ],
            "clients": [stream.status() for stream in list(self.streams.values())],
        }
