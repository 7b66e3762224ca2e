"""Build the parts of a store with Ray's tasks, to the same bytes as on one machine."""

import io
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.shortages import Resource, Shortage
from loader_client.protocol.urls import scheme_of
from loader_server.messages import Failure, say
from loader_server.service.cluster import load_ray
from loader_server.sources.files import Files
from loader_server.storage import objects
from loader_server.store import pool, reuse
from loader_server.store.encode import Encoder, Loaded
from loader_server.store.parts import Part, PartOrder
from loader_server.store.pool import make_part
from loader_server.store.reuse import Donors
from loader_server.store.shards import Shard

# A larger file of this machine is built here, as its bytes would crowd Ray's memory.
_LARGEST_CARRIED = 1 << 30


def _build(order: PartOrder) -> Iterator[tuple[Shard, bytes] | Part | str]:
    """Yield each of the part's shards with its bytes and then the part, or an error's text."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            part = make_part(order, Path(folder), np.zeros(1, np.int64), lambda count: None)
        except LoaderError as error:
            yield str(error)
            return
        for shard in part.shards:
            yield shard, Path(folder, shard.file_name).read_bytes()
    yield part


def _carried(order: PartOrder, stage: Path) -> PartOrder | None:
    """Return the order with this machine's files in it, so that the nodes need no shared disk.

    Return None for a part that is better made here: one that is huge, or that can reuse pixels.
    """
    if not (source := order.source):
        references = (reference for task in order.tasks for reference in task.references)
        files = Files({reference: order.files.fetch(reference) for reference in references})
        encoder, donors = Encoder(order.plan.schema, order.plan.settings), Donors(stage)
        loaded = (encoder.load(task, files) for task in (order.tasks if donors else ()))
        if any(isinstance(x, Loaded) and donors.having(encoder.key_of(x)) for x in loaded):
            return None
        return replace(order, files=files)
    path, seen = source.shard.path, source.shard.seen
    if scheme_of(path):
        return order
    if seen.size > _LARGEST_CARRIED:
        return None
    with io.BufferedReader(objects.Blocks(path, seen)) as file:
        content = file.read()
    objects.check_unchanged(path, seen)
    return replace(order, source=replace(source, known=[(0, content)], is_carried=True))


def build_on_ray(
    orders: Iterable[PartOrder], folder: Path, report: Callable[[int], None]
) -> Generator[PartOrder, None, None]:
    ray = load_ray()
    build = ray.remote(max_retries=2)(_build)
    most, done = max(int(ray.cluster_resources().get("CPU", 1)), 1) + 1, 0
    running: deque[tuple[PartOrder, Any]] = deque()
    untaken = iter(orders)
    while True:
        while len(running) < most and (order := next(untaken, None)):
            carried = _carried(order, folder)
            running.append((order, carried and build.remote(carried)))
        if not running:
            return
        order, results = running.popleft()
        if not results or not _receive(order, results, folder):
            if results or order.source:
                say(f"{printable(order.name_of(0))} is built on this machine, as Ray failed at it.")
            with pool.local_builder(1) as builder:
                list(builder([order], folder, lambda count: report(0)))
        done += order.size
        report(done)
        yield order


def _receive(order: PartOrder, results: Any, folder: Path) -> bool:
    """Write what Ray has built of a part. Return False if only this machine can build it.

    Ray does not say which sample ended a worker, and a node may lack a file that a shard names,
    or have another in its place.
    """
    ray = load_ray()
    try:
        while True:
            while not ray.wait([results], timeout=60)[0]:
                say("Waiting for Ray to run the build's tasks. Has it free CPUs?")
            if not isinstance(result := ray.get(next(results)), tuple):
                break
            shard, content = result
            (folder / shard.file_name).write_bytes(content)
    except ray.exceptions.WorkerCrashedError:
        return False
    except ray.exceptions.RayError as error:
        if isinstance(error, ray.exceptions.OutOfMemoryError | MemoryError):
            raise Shortage(Resource.MEMORY, "A build task failed on Ray.") from None
        raise Failure(
            f"A build task failed on Ray. Is loader-server installed on every node?\n{error}"
        ) from None
    if is_built := isinstance(result, Part) and reuse.is_current(result, folder):
        reuse.put_note(folder, order.key, result)
    return is_built
