"""A worker process: it renders what the dispatcher hands it into the slot that it names."""

import contextlib
import mmap
import os
import sys
import time
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import msgpack
import numpy as np
import xxhash

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.untyped import Message
from loader_server import plugins, processes
from loader_server.pipeline.outputs import Spec
from loader_server.pipeline.pixels import Pixels
from loader_server.pipeline.render import Batch, Renderer
from loader_server.sources.mirror import Mirror
from loader_server.store.reader import Store
from loader_server.workers.channel import Channel


@dataclass
class _Stream:
    """`slots` is an error if the ring could not be mapped, which is that stream's fault alone."""

    spec: Message
    slots: np.ndarray | shortages.Shortage
    renderer: Renderer | None = None


class _Worker:
    def __init__(self, channel: Channel, descriptors: list[int], setup: Message) -> None:
        store, verified, progress = descriptors
        self._channel = channel
        flags = np.frombuffer(mmap.mmap(verified, 0), np.uint8)
        self._pixels = Pixels(Store(Path(setup["store"]), store), flags)
        self._progress = np.frombuffer(mmap.mmap(progress, 0), np.int64)
        self._mirror = Mirror(*setup["mirror"])
        for plugin in setup["plugins"]:
            plugins.load(plugins.Plugin(*plugin))
        self._streams: dict[int, _Stream] = {}
        self._inbox: deque[Message] = deque()

    def run(self) -> None:
        while True:
            while not self._inbox:
                self._inbox.extend(self._channel.receive())
            job = self._inbox.popleft()
            if job["type"] == "attach":
                self._attach(job)
            elif job["type"] == "forget":
                del self._streams[job["stream"]]
            else:
                self._channel.send(self._answer(job))

    def _attach(self, job: Message) -> None:
        descriptor = self._channel.descriptors.popleft()
        try:
            slots = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(job["slots"], -1)
            self._streams[job["stream"]] = _Stream(job["spec"], slots)
        except OSError as error:
            if (shortage := shortages.stated_by(error)) is None:
                raise
            self._streams[job["stream"]] = _Stream(job["spec"], shortage)
        os.close(descriptor)

    def _answer(self, job: Message) -> Message:
        began = time.perf_counter()
        try:
            reply = self._render(job) if job["type"] == "render" else self._describe(job)
        except LoaderError as error:
            reply = {"error": str(error)}
        except Exception as error:
            traceback.print_exc()
            unknown = f"The server failed, and has logged why: {printable(repr(error))}"
            reply = {"error": str(shortages.behind(error) or unknown)}
        self._progress[0] = -1
        return reply | {"type": "done", "seconds": time.perf_counter() - began}

    def _renderer(self, spec: Message) -> Renderer:
        return Renderer(self._pixels, self._mirror, Spec.from_message(spec))

    def _describe(self, job: Message) -> Message:
        renderer = self._renderer(job["spec"])
        spec, probe = renderer.spec, None
        if job["spec"].get("probe"):
            # A sample that cannot be rendered is reported if and when it is asked for.
            with contextlib.suppress(LoaderError):
                first = np.zeros(1, np.int64)
                probe = xxhash.xxh3_64_hexdigest(
                    self._inline(renderer, renderer.prepare(0, 0, first, first))
                )
        return {
            "batch_bytes": renderer.slot_bytes(),
            "affines": [program.affine for program in renderer.programs],
            "probe": probe,
            "batch_size": spec.batch_size,
        }

    def _inline(self, renderer: Renderer, batch: Batch) -> Any:
        out = np.zeros(batch.size, np.uint8)
        renderer.render(batch, out, self._progress)
        return out.data

    def _prepare(self, job: Message) -> tuple[_Stream, Renderer, Batch]:
        stream = self._streams[job["stream"]]
        stream.renderer = stream.renderer or self._renderer(stream.spec)
        if "batch" not in job:
            positions, indices = (
                np.frombuffer(job[key], "<i8") for key in ("positions", "indices")
            )
            count = len(self._pixels.store)
            if not 0 <= indices.min() <= indices.max() < count:
                raise LoaderError(f"A request names a sample outside 0 to {count - 1}.")
            job["batch"] = stream.renderer.prepare(job["seed"], job["epoch"], positions, indices)
        return stream, stream.renderer, job["batch"]

    def _render(self, job: Message) -> Message:
        stream, renderer, batch = self._prepare(job)
        if isinstance(stream.slots, shortages.Shortage):
            return {"error": str(stream.slots)}
        if self._pixels.is_cold:
            self._look_ahead()
        reply = {
            "arrays": msgpack.packb(batch.arrays),
            "size": batch.size,
            "notices": batch.notices,
        }
        if batch.size > stream.slots.shape[1]:
            return reply | {"inline": self._inline(renderer, batch)}
        renderer.render(batch, stream.slots[job["slot"]], self._progress)
        return reply

    def _look_ahead(self) -> None:
        """Plan the next job now, so that the disk reads its samples while this one renders."""
        self._inbox.extend(self._channel.receive(wait=False))
        if self._inbox and self._inbox[0]["type"] == "render":
            with contextlib.suppress(LoaderError):  # It is raised again in its turn.
                self._prepare(self._inbox[0])


def _main() -> None:
    connection, descriptors = processes.join_parent()
    cv2.setNumThreads(0)
    channel = Channel(connection)
    with contextlib.suppress(ConnectionError):
        setup: list[Message] = []
        while not setup:
            setup = channel.receive()
        try:
            worker = _Worker(channel, descriptors, setup[0])
        except LoaderError as error:
            if shortages.stated_by(error):
                raise
            channel.send({"type": "failed", "error": str(error)})
            sys.exit(2)
        channel.send({"type": "ready"})
        worker.run()


if __name__ == "__main__":
    _main()
