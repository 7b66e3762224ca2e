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
from typing import Any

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
from loader_server.pipeline.render import PlannedBatch, Renderer, Texts
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.steps import loading
from loader_server.pipeline.steps.renderer import SteppedRenderer
from loader_server.problems import as_utf8
from loader_server.service.worker_messages import (
    Attach,
    Describe,
    Done,
    Forget,
    Instruction,
    Opening,
    Outline,
    Prepare,
    RenderBatch,
    Setup,
)
from loader_server.store import stamps
from loader_server.store.reader import Store
from loader_server.workers import progress
from loader_server.workers.channel import Channel, decode
from loader_server.workers.forks import Fork
from loader_server.workers.worker import join_pool

_CLOSED = Done(0.0, Error(error="The stream has closed."))


def _open_pixels(setup: Setup, descriptors: list[int]) -> BlobReader:
    _, *of_sentry = descriptors  # The first keeps the server's version for as long as we run.
    store = Store(Path(os.fsdecode(setup.folder)), setup.manifest, None)
    store.verified = stamps.join(store.stamps, *of_sentry)
    return BlobReader(store)


def _make_renderer(
    pixels: BlobReader, setup: Setup, opening: Opening
) -> Renderer | SteppedRenderer:
    request = _request_of(opening)
    as_levels = request.levels or not opening.is_shared
    spec = Spec(
        chain=from_plain(request.ops),
        batch_size=request.batch_size,
        dtype=request.dtype,
        channels_last=request.channels_last,
        fields=request.fields,
        as_levels=as_levels,
        is_bucketed=request.bucketed,
        keeps_type=request.keeps_type,
        cache_bytes=setup.cache_bytes,
        is_narrow=as_levels and request.narrow,
    )
    if python_steps(spec.chain):
        digest = request.steps if opening.may_have_steps else ""
        return SteppedRenderer(pixels, setup.mirror, spec, digest)
    return Renderer(pixels, setup.mirror, spec)


def _request_of(opening: Opening) -> Open:
    request = messages.read_request(opening.request)
    assert isinstance(request, Open)
    return request


@dataclass
class _Stream:
    """What a worker holds for one stream.

    Attributes:
        ring: The ring's descriptor, until it is mapped or has gone to the fork.
        fork: It does the stream's jobs, if the stream has Python steps.
        is_loaded: The fork has answered a job.
    """

    opening: Opening
    ring: int | None = None
    slot_count: int = 0
    slots: np.ndarray | None = None
    renderer: Renderer | SteppedRenderer | None = None
    fork: Fork | None = None
    is_loaded: bool = False

    def mapped(self) -> np.ndarray:
        """Return the slots. If they cannot be mapped, that is this stream's fault alone."""
        if self.slots is None:
            assert self.ring is not None
            self.slots = np.frombuffer(mmap.mmap(self.ring, 0), np.uint8)
            self.slots = self.slots.reshape(self.slot_count, -1)
            self.close_ring()
        return self.slots

    def close_ring(self) -> None:
        if self.ring is not None:
            os.close(self.ring)
            self.ring = None


class _Worker:
    def __init__(self, channel: Channel, words: np.ndarray, descriptors: list[int]) -> None:
        first, *early = channel.receive()
        setup: Setup = decode(first, Setup)
        self._channel, self._progress, self._setup = channel, words, setup
        self._pixels = _open_pixels(setup, descriptors)
        for plugin in setup.plugins:
            plugins.load(plugin)
        self._streams: dict[int, _Stream] = {}
        self._inbox = deque(decode(frame, Instruction) for frame in early)
        # The batch of the job at the head of the inbox, if it is planned already.
        self._planned: PlannedBatch | None = None

    def run(self) -> None:
        while True:
            while not self._inbox:
                self._receive(wait=True)
            action = self._inbox.popleft()
            if isinstance(action, Attach):
                stream = self._stream_of(action)
                stream.ring, stream.slot_count = self._channel.descriptors.popleft(), action.slots
            elif isinstance(action, Prepare):
                with contextlib.suppress(Exception):  # The worker that describes it says why.
                    self._prepare(action.stream, self._stream_of(action))
            elif isinstance(action, Forget):
                self._forget(action.stream)
            else:
                self._channel.send(self._answer(action))

    def _receive(self, wait: bool) -> None:
        for frame in self._channel.receive(wait):
            self._inbox.append(decode(frame, Instruction))

    def _stream_of(self, action: Attach | Prepare | Describe | RenderBatch) -> _Stream:
        if isinstance(action, RenderBatch):
            return self._streams[action.stream]
        return self._streams.setdefault(action.stream, _Stream(action.opening))

    def _forget(self, number: int) -> None:
        if stream := self._streams.pop(number, None):
            stream.renderer = stream.slots = None  # `run` may still refer to the stream.
            stream.close_ring()
            if stream.fork is not None:
                stream.fork.end()

    def _prepare(self, number: int, stream: _Stream) -> Renderer | SteppedRenderer:
        if stream.renderer is None:
            renderer = _make_renderer(self._pixels, self._setup, stream.opening)
            kernels.load(warming.kernels_of(renderer))
            if isinstance(renderer, SteppedRenderer):
                loading.import_libraries(renderer.digest)
                stream.fork = Fork(lambda channel: self._run_as_fork(number, renderer, channel))
            stream.renderer = renderer
        return stream.renderer

    def _run_as_fork(self, number: int, renderer: SteppedRenderer, channel: Channel) -> None:
        """Let go of the other streams, whose memory must be freed when they close, and serve."""
        opening = self._streams[number].opening
        for descriptor in self._channel.descriptors:
            os.close(descriptor)
        for stream in self._streams.values():
            stream.close_ring()
            stream.slots = None
            if stream.fork is not None:
                stream.fork.channel.close()
        self._streams = {number: _Stream(opening, renderer=renderer)}
        self._channel, self._inbox, self._planned = channel, deque(), None
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        progress.count_imports()
        with contextlib.suppress(Exception):  # It is raised again for the first job.
            renderer.load()
        self.run()

    def _pass_on(self, job: Describe | RenderBatch, stream: _Stream, fork: Fork) -> Done:
        """Wait for the fork's reply, but not for a stream that has closed meanwhile."""
        if not stream.is_loaded:
            self._progress[0] = progress.LOADING  # The fork overwrites this as it takes up the job.
        fork.follow_cores()
        if stream.ring is not None:
            attach = Attach(job.stream, stream.opening, stream.slot_count)
            fork.channel.send(attach, stream.ring)
            stream.close_ring()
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
        began = time.perf_counter()
        try:
            done = self._do(job)
        except LoaderError as error:
            done = Done(0.0, Error(error=str(error)))
        except Exception as error:
            traceback.print_exc()
            unknown = f"The server failed, and has logged why: {printable(repr(error))}"
            done = Done(0.0, Error(error=str(shortages.behind(error) or unknown)))
        self._progress[0] = -1
        done.seconds = time.perf_counter() - began
        if isinstance(done.result, Rendered):
            done.result.seconds = done.seconds
        return done

    def _do(self, job: Describe | RenderBatch) -> Done:
        planned, self._planned = self._planned, None
        self._progress[0] = -1
        if Forget(job.stream) in self._inbox:
            return _CLOSED
        stream = self._stream_of(job)
        renderer = self._prepare(job.stream, stream)
        if stream.fork is not None:
            return self._pass_on(job, stream, stream.fork)
        if isinstance(job, Describe):
            return self._describe(job, renderer)
        if isinstance(renderer, SteppedRenderer):
            return self._render_steps(job, renderer, stream.mapped()[job.request.slot])
        batch = renderer.prepare(*self._asked(job)) if planned is None else planned
        return self._render(job, renderer, batch, stream.mapped()[job.request.slot])

    def _describe(self, job: Describe, renderer: Renderer | SteppedRenderer) -> Done:
        probe, notes = None, self._pixels.store.description.blanks
        blanks = {key: notes[key] for key in renderer.blanks}
        if isinstance(renderer, SteppedRenderer):
            size, schema, as_written = renderer.outlook(self._progress, job.may_try)
            affines = [list(terms) for terms in renderer.level_terms]
            return Done(
                0.0,
                Outline(
                    slot_bytes=size,
                    affines=affines,
                    probe=None,
                    schema=tuple(schema),
                    blanks=blanks,
                    as_written=as_written,
                ),
            )
        if _request_of(job.opening).probe:
            # A sample that cannot be rendered is reported if and when it is asked for.
            with contextlib.suppress(LoaderError):
                first = np.zeros(1, np.int64)
                probe = xxhash.xxh3_64_hexdigest(
                    self._inline(renderer, renderer.prepare(0, 0, first, first))[0]
                )
        description = Outline(
            slot_bytes=renderer.slot_bytes(),
            affines=[list(map(float, program.level_terms)) for program in renderer.programs],
            probe=probe,
            schema=tuple(renderer.schema),
            blanks=blanks,
        )
        return Done(0.0, description)

    def _inline(self, renderer: Renderer, batch: PlannedBatch) -> tuple[memoryview, Texts]:
        out = np.zeros(batch.arrangement.size, np.uint8)
        return out.data, renderer.render(batch, out, self._progress)

    def _asked(
        self, job: RenderBatch
    ) -> tuple[int, int, np.ndarray, np.ndarray, np.ndarray | None]:
        request, count = job.request, len(self._pixels.store)
        positions = np.frombuffer(request.positions, "<i8")
        indices = np.frombuffer(request.indices, "<i8")
        partners = None
        if isinstance(request.partners, bytes):
            partners = np.frombuffer(request.partners, "<i8").reshape(-1, PARTNERS)
        for named in (indices,) if partners is None else (indices, partners):
            if not 0 <= named.min() <= named.max() < count:
                raise LoaderError(f"A request names a sample outside 0 to {count - 1}.")
        return request.seed, request.epoch, positions, indices, partners

    def _render_steps(self, job: RenderBatch, renderer: SteppedRenderer, slot: np.ndarray) -> Done:
        seed, epoch, positions, indices, partners = self._asked(job)
        batch = renderer.render(seed, epoch, positions, indices, slot, self._progress, partners)
        arranged = Arrangement(batch.arrays, batch.size, msgspec.msgpack.encode(batch.arrays))
        fields = {"texts": batch.texts, "slow_step": renderer.slow_step}
        return _reply(job, renderer.spec, arranged, batch.out, slot, batch.notices, **fields)

    def _render(
        self, job: RenderBatch, renderer: Renderer, batch: PlannedBatch, slot: np.ndarray
    ) -> Done:
        if self._pixels.is_cold:
            self._look_ahead()
        arranged = batch.arrangement
        out = slot if arranged.size <= len(slot) else np.zeros(arranged.size, np.uint8)
        fields = {"texts": renderer.render(batch, out, self._progress), "changes": batch.changes}
        return _reply(job, renderer.spec, arranged, out, slot, batch.inputs.notices, **fields)

    def _look_ahead(self) -> None:
        """Plan the next job now, so that the disk reads its samples while this one renders."""
        self._receive(wait=False)
        if self._inbox and isinstance(job := self._inbox[0], RenderBatch):
            with contextlib.suppress(LoaderError):  # It is raised again in its turn.
                if isinstance(renderer := self._streams[job.stream].renderer, Renderer):
                    self._planned = renderer.prepare(*self._asked(job))


def _reply(
    job: RenderBatch,
    spec: Spec,
    arranged: Arrangement,
    out: np.ndarray,
    slot: np.ndarray,
    notices: list[str],
    **fields: Any,
) -> Done:
    """Describe a batch that lies in `out`. Unless that is its slot, the reply carries its bytes."""
    _, size, arrays = narrowed(arranged, out) if spec.is_narrow else arranged
    notices = notices + cache.TROUBLES
    rendered = Rendered(
        id=job.request.id, size=size, seconds=0.0, notices=notices, arrays=arrays, **fields
    )
    return Done(0.0, rendered) if out is slot else Done(0.0, rendered, payload=out[:size].data)


def _main() -> None:
    channel, words, descriptors = join_pool()
    cv2.setNumThreads(0)
    with contextlib.suppress(ConnectionError):
        try:
            worker = _Worker(channel, words, descriptors)
        except LoaderError as error:
            if shortages.stated_by(error):
                raise
            channel.send(as_utf8(str(error)))
            sys.exit(2)
        channel.send(None)
        worker.run()


if __name__ == "__main__":
    _main()
