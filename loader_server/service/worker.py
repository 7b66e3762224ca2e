"""A worker process: it renders what the dispatcher hands it into the slot that it names.

A worker runs no Python step itself. It forks once for each stream that has any, and passes that
stream's jobs on, so whatever a step sets in its process reaches no other stream.
"""

import contextlib
import io
import mmap
import os
import select
import sys
import time
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import cv2
import msgspec
import numpy as np
import xxhash

from loader_client.ops.contract import from_plain, python_steps
from loader_client.protocol import messages, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import PARTNERS
from loader_client.protocol.messages import Error, Open, Rendered
from loader_server import kernels, plugins
from loader_server.kernels import cache
from loader_server.pipeline import warming
from loader_server.pipeline.arrangement import Arrangement, narrowed
from loader_server.pipeline.pixels import BlobReader
from loader_server.pipeline.render import PlannedBatch, Renderer
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.steps import loading
from loader_server.pipeline.steps.renderer import SteppedRenderer
from loader_server.service import worker_messages as said
from loader_server.service.worker_messages import Describe, Done, Forget, Prepare, RenderBatch
from loader_server.store import stamps
from loader_server.store.reader import Store
from loader_server.workers import progress
from loader_server.workers.channel import Channel, decode
from loader_server.workers.worker import Fork, join_pool

_CLOSED = Done(Error(error="The stream has closed."))


@dataclass
class _WorkerStream:
    """What a worker holds for one stream.

    Attributes:
        ring: The file of its slots, until that is mapped or has gone to the fork.
        fork: It does the stream's jobs, if the stream has Python steps.
        is_loaded: The fork has answered a job.
    """

    opening: Prepare
    ring: io.FileIO | None = None
    slots: np.ndarray | None = None
    renderer: Renderer | SteppedRenderer | None = None
    fork: Fork | None = None
    is_loaded: bool = False

    def request(self) -> Open:
        request = messages.read_request(self.opening.request)
        assert isinstance(request, Open)
        return request

    def slot(self, number: int) -> np.ndarray:
        """Return a slot. The ring is mapped here, so that a failure is this stream's error."""
        if self.slots is None:
            assert self.ring is not None
            mapped = np.frombuffer(mmap.mmap(self.ring.fileno(), 0), np.uint8)
            self.release_ring()
            self.slots = mapped.reshape(self.opening.slots, -1)
        return self.slots[number]

    def release_ring(self) -> None:
        if self.ring is not None:
            self.ring.close()
        self.ring = self.slots = None


class _ServingWorker:
    def __init__(self, channel: Channel, words: np.ndarray, descriptors: list[int]) -> None:
        first, *early = channel.receive()
        setup: said.Setup = decode(first, said.Setup)
        self._channel, self._progress, self._setup = channel, words, setup
        store = Store(Path(os.fsdecode(setup.folder)), setup.manifest, None)
        # The first descriptor keeps the server's version of the store for as long as we run.
        store.verified = stamps.join(store.stamps, *descriptors[1:])
        self._pixels = BlobReader(store)
        for plugin in setup.plugins:
            plugins.load(plugin)
        self._streams: dict[int, _WorkerStream] = {}
        self._inbox = deque(decode(frame, said.Instruction) for frame in early)
        # The batch of the job at the head of the inbox, if it is planned already.
        self._planned: PlannedBatch | None = None

    def run(self) -> None:
        while True:
            if not self._inbox:
                self._receive(wait=True)
            match action := self._inbox.popleft():
                case RenderBatch() | Describe():
                    self._channel.send(self._answer(action))
                case Prepare():
                    self._prepare(action)
                case Forget() if action.stream in self._streams:
                    self._forget(self._streams.pop(action.stream))

    def _receive(self, wait: bool) -> None:
        for frame in self._channel.receive(wait):
            self._inbox.append(decode(frame, said.Instruction))

    def _prepare(self, opening: Prepare) -> None:
        stream = self._streams.setdefault(opening.stream, _WorkerStream(opening))
        if opening.slots:
            stream.opening, stream.ring = opening, io.FileIO(self._channel.descriptors.popleft())
        if Forget(opening.stream) not in self._inbox:
            with contextlib.suppress(Exception):  # It is raised again for the first job.
                self._renderer_of(stream)

    def _forget(self, stream: _WorkerStream) -> None:
        stream.renderer = None  # It may hold a lease on the image cache.
        stream.release_ring()
        if stream.fork is not None:
            stream.fork.end()

    def _renderer_of(self, stream: _WorkerStream) -> Renderer | SteppedRenderer:
        """Return the stream's renderer. The first call makes it, and a fork if it has steps."""
        if stream.renderer is not None:
            return stream.renderer
        request, mirror = stream.request(), self._setup.mirror
        as_levels = request.levels or not stream.opening.is_shared
        spec = Spec(
            chain=from_plain(request.ops),
            batch_size=request.batch_size,
            dtype=request.dtype,
            channels_last=request.channels_last,
            fields=request.fields,
            as_levels=as_levels,
            is_bucketed=request.bucketed,
            keeps_type=request.keeps_type,
            cache_bytes=self._setup.cache_bytes,
            is_narrow=as_levels and request.narrow,
        )
        if not python_steps(spec.chain):
            stream.renderer = Renderer(self._pixels, mirror, spec)
            kernels.load(warming.kernels_of(stream.renderer))
            return stream.renderer
        digest = request.steps if stream.opening.may_have_steps else ""
        stepped = SteppedRenderer(self._pixels, mirror, spec, digest)
        kernels.load(warming.kernels_of(stepped))
        loading.import_libraries(digest)
        stream.fork = Fork(lambda channel: self._run_as_fork(stream.opening, stepped, channel))
        stream.renderer = stepped
        return stepped

    def _run_as_fork(self, opening: Prepare, renderer: SteppedRenderer, channel: Channel) -> None:
        """Serve one stream. Release the others first, or their memory would outlive them."""
        for descriptor in self._channel.descriptors:
            os.close(descriptor)
        for stream in self._streams.values():
            stream.release_ring()
            if stream.fork is not None:
                stream.fork.channel.close()
        self._streams = {opening.stream: _WorkerStream(opening, renderer=renderer)}
        self._channel, self._inbox, self._planned = channel, deque(), None
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        progress.count_imports()
        with contextlib.suppress(Exception):  # It is raised again for the first job.
            renderer.load()
        self.run()

    def _pass_on(self, job: Describe | RenderBatch, stream: _WorkerStream, fork: Fork) -> Done:
        """Wait for the fork's reply, but not for a stream that has closed meanwhile."""
        if not stream.is_loaded:
            self._progress[0] = progress.LOADING  # The fork overwrites this as it takes up the job.
        fork.follow_cores()
        if stream.ring is not None:
            fork.channel.send(stream.opening, stream.ring.fileno())
            stream.release_ring()
        fork.channel.send(job)
        either = select.poll()
        for channel in (self._channel, fork.channel):
            either.register(channel.socket, select.POLLIN)
        while Forget(job.stream) not in self._inbox:
            try:
                if frames := fork.channel.receive(wait=False):
                    stream.is_loaded = True
                    return decode(frames[0], Done)
            except ConnectionError:
                fork.share_its_end()
            either.poll()
            self._receive(wait=False)
        return _CLOSED

    def _answer(self, job: Describe | RenderBatch) -> Done:
        planned, self._planned, began = self._planned, None, time.perf_counter()
        if Forget(job.stream) in self._inbox:
            return _CLOSED
        stream, self._progress[0] = self._streams[job.stream], -1
        try:
            renderer = self._renderer_of(stream)
            if stream.fork is not None:
                done = self._pass_on(job, stream, stream.fork)
            elif isinstance(job, Describe):
                done = Done(self._outline(stream, renderer, job.may_try))
            else:
                done = self._render(job.request, renderer, planned, stream.slot(job.request.slot))
        except LoaderError as error:
            done = Done(Error(error=str(error)))
        except Exception as error:
            traceback.print_exc()
            unknown = f"The server failed, and has logged why: {printable(repr(error))}"
            done = Done(Error(error=str(shortages.behind(error) or unknown)))
        self._progress[0], done.seconds = -1, time.perf_counter() - began
        return done

    def _outline(
        self, stream: _WorkerStream, renderer: Renderer | SteppedRenderer, may_try: bool
    ) -> said.Outline:
        blanks = {key: self._pixels.store.description.blanks[key] for key in renderer.blanks}
        if isinstance(renderer, SteppedRenderer):
            size, schema, as_written = renderer.outlook(self._progress, may_try)
            affines = list(map(list, renderer.level_terms))
            return said.Outline(size, affines, tuple(schema), blanks, as_written=as_written)
        probe, first = None, np.zeros(1, np.int64)
        if stream.request().probe:
            # A sample that cannot be rendered is reported if and when it is asked for.
            with contextlib.suppress(LoaderError):
                batch = renderer.prepare(0, 0, first, first)
                out = np.zeros(batch.arrangement.size, np.uint8)
                renderer.render(batch, out, self._progress)
                probe = xxhash.xxh3_64_hexdigest(out.data)
        affines = [list(map(float, program.level_terms)) for program in renderer.programs]
        return said.Outline(renderer.slot_bytes(), affines, tuple(renderer.schema), blanks, probe)

    def _render(
        self,
        request: messages.Render,
        renderer: Renderer | SteppedRenderer,
        planned: PlannedBatch | None,
        slot: np.ndarray,
    ) -> Done:
        """Render a batch into its slot or, if it is too large for that, into the reply."""
        reply = Rendered(id=request.id, size=0, seconds=0.0, notices=[], arrays=b"")
        if isinstance(renderer, SteppedRenderer):
            seed, epoch, positions, indices, partners = self._samples_of(request)
            made = renderer.render(seed, epoch, positions, indices, slot, self._progress, partners)
            arranged = Arrangement(made.arrays, made.size, msgspec.msgpack.encode(made.arrays))
            out, notices = made.out, made.notices
            reply.texts, reply.slow_step = made.texts, renderer.slow_step
        else:
            batch = planned or renderer.prepare(*self._samples_of(request))
            if self._pixels.is_cold:
                self._look_ahead()
            arranged, notices = batch.arrangement, batch.inputs.notices
            out = slot if arranged.size <= len(slot) else np.zeros(arranged.size, np.uint8)
            reply.texts, reply.changes = renderer.render(batch, out, self._progress), batch.changes
        arranged = narrowed(arranged, out) if renderer.spec.is_narrow else arranged
        _, reply.size, reply.arrays = arranged
        reply.notices = notices + cache.TROUBLES
        return Done(reply, None if out is slot else out[: reply.size].data)

    def _samples_of(
        self, request: messages.Render
    ) -> tuple[int, int, np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the seed, the epoch, the positions, the indices and the partners of a request."""
        positions = np.frombuffer(request.positions, "<i8")
        indices = np.frombuffer(request.indices, "<i8")
        count, partners = len(self._pixels.store), None
        if isinstance(request.partners, bytes):
            partners = np.frombuffer(request.partners, "<i8").reshape(-1, PARTNERS)
        for named in (indices,) if partners is None else (indices, partners):
            if named.view("<u8").max() >= count:  # A negative number is huge as unsigned.
                raise LoaderError(f"A request names a sample outside 0 to {count - 1}.")
        return request.seed, request.epoch, positions, indices, partners

    def _look_ahead(self) -> None:
        """Plan the next job now, so that the disk reads its samples while this one renders."""
        self._receive(wait=False)
        if self._inbox and isinstance(job := self._inbox[0], RenderBatch):
            with contextlib.suppress(LoaderError):  # It is raised again in its turn.
                if isinstance(renderer := self._streams[job.stream].renderer, Renderer):
                    self._planned = renderer.prepare(*self._samples_of(job.request))


def _main() -> None:
    channel, words, descriptors = join_pool()
    cv2.setNumThreads(0)
    with contextlib.suppress(ConnectionError):
        try:
            worker = _ServingWorker(channel, words, descriptors)
        except LoaderError as error:
            if shortages.stated_by(error):
                raise
            channel.send(str(error))
            sys.exit(2)
        channel.send(None)
        worker.run()


if __name__ == "__main__":
    _main()
