"""Make the parts of a store on this machine's workers. Run as a module, this is one of them."""

import contextlib
import contextvars
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Schema
from loader_client.protocol.shortages import Resource, Shortage
from loader_server import machine, processes
from loader_server.messages import Failure
from loader_server.sources.files import Files
from loader_server.storage import secrets, snapshot
from loader_server.storage.objects import Blocks
from loader_server.storage.watch import Watch
from loader_server.store import cache, index, reuse, shards
from loader_server.store.encode import Encoded, Encoder, Failed, Loaded, PixelShards, Task, Work
from loader_server.store.parts import Builder, Part, PartOrder, ShardOrder
from loader_server.workers.pool import Crash, Runner
from loader_server.workers.progress import preparing
from loader_server.workers.worker import serve_jobs

# This file in a stage has an int64 for each part, in which its worker says how much is done.
_METER = "read"
_MOST_WATCHED = 1 << 14
# A task's record with the number of its shard of pixels, or why it has none.
_Outcome = tuple[Encoded, int] | Failed
_donors_in = functools.lru_cache(1)(reuse.Donors)


class _PartJob(NamedTuple):
    order: PartOrder
    stage: bytes


class _PartReply(NamedTuple):
    error: str = ""
    is_failure: bool = False


@snapshot.taken()
def make_part(
    order: PartOrder, stage: Path, progress: np.ndarray, report: Callable[[int], None]
) -> Part:
    """Make a part. `progress[0]` gets the current task's number, and `report` the bytes read."""
    for url in order.secrets:
        secrets.admit(url)
    maker = _Maker(order, stage, progress)
    if order.source:
        maker.add_shard(order.source, report)
    else:
        maker.part.failures = _failures(maker.add_tasks(order.tasks, order.files))
    maker.part.pixels = maker.pixels.finish()
    return maker.part


def _failures(outcomes: list[_Outcome]) -> dict[int, Failed]:
    return {task: outcome for task, outcome in enumerate(outcomes) if isinstance(outcome, Failed)}


class _Maker:
    def __init__(self, order: PartOrder, stage: Path, progress: np.ndarray) -> None:
        self._order, self._stage, self._progress = order, stage, progress
        self._encoder = Encoder(order.plan.schema, order.plan.settings)
        self._work: Work | None = None  # This is the batch of a shard that is in hand.
        self.part, self.pixels = Part(), PixelShards(stage, order.plan.store_bytes)

    def add_shard(self, source: ShardOrder, report: Callable[[int], None]) -> None:
        processes.load_arrow()
        from loader_server.sources.shards.stream import mapper_of, samples_in

        plan, part, shard, watch = self._order.plan, self.part, source.shard, Watch()
        write = functools.partial(shards.write, self._stage)
        indexer = index.Indexer(part, plan, write)
        with preparing():
            mapper = mapper_of(source.column_map, source.joined, source.joined_version)
        with Blocks(shard.path, shard.seen, source.known) as blocks:
            blocks.is_carried = source.is_carried
            batches = samples_in(blocks, shard, mapper, source.folder, watch)
            while True:
                with preparing():  # A slow network has its own bounds, and is no hang.
                    batch = next(batches, None)
                if indexer.is_full or batch is None:
                    indexer.flush(self.pixels.finish())
                if len(watch.stamps) >= _MOST_WATCHED or batch is None:
                    part.sources += map(write, index.of_watched(watch.versions()))
                    watch.stamps.clear()
                if batch is None:
                    return
                samples, files, share = batch
                self._work = work = Work(samples, Schema(plan.schema), plan.assumed)
                outcomes = self.add_tasks(work.tasks(np.arange(len(work))), files)
                work.fail(_failures(outcomes))
                if plan.strict:
                    index.refuse_bad_samples(samples)
                part.problems += samples.problems
                part.dropped += samples.dropped
                placed = (outcomes[task] for task in work.places[samples.is_usable, 0])
                indexer.add(samples, work.places[:, 1], [x for x in placed if isinstance(x, tuple)])
                report(int(share * shard.seen.size))

    def add_tasks(self, tasks: Sequence[Task], files: Files) -> list[_Outcome]:
        """Put the tasks' pixels into shards. What a donor has is linked or copied, not encoded."""
        donors, keys, outcomes = _donors_in(self._stage), list[bytes](), list[_Outcome]()
        for place, task in enumerate(tasks if donors else ()):
            with self._working_on(place):
                loaded = self._load(place, task, files)
                keys.append(b"" if isinstance(loaded, Failed) else self._encoder.key_of(loaded))
        while (place := len(outcomes)) < len(tasks):
            with preparing():
                whole = donors.whole_shard(keys[place:]) if donors else None
            if whole:
                (homes := self.pixels.finish()).append(whole[0])
                outcomes += [(record, len(homes) - 1) for record in whole[1]]
                self.part.reused += len(whole[1])
            elif donors and (found := donors.blobs(keys[place])):
                outcomes.append(self.pixels.add(*found, keys[place]))
                self.part.reused += 1
            else:
                outcomes.append(self._encoded(place, tasks[place], files))
        self.part.tasks += len(tasks)
        return outcomes

    def _load(self, place: int, task: Task, files: Files) -> Loaded | Failed:
        if how := self._order.deadly.get(self.part.tasks + place):
            return Failed(0, "crash", f"stops the decoder ({how}). Replace it.")
        return self._encoder.load(task, files)

    def _encoded(self, place: int, task: Task, files: Files) -> _Outcome:
        with self._working_on(place):
            if isinstance(loaded := self._load(place, task, files), Failed):
                return loaded
            if isinstance(encoded := self._encoder.encode(loaded), Failed):
                return encoded
        self.part.pixel_bytes += len(encoded[1])
        kept = encoded[1] if self._order.plan.keeps_pixels else b""
        return self.pixels.add(encoded[0], kept, self._encoder.key_of(loaded))

    @contextlib.contextmanager
    def _working_on(self, place: int) -> Iterator[None]:
        """Blame a crash in this block on the task. A lack of memory ends the build instead."""
        self._progress[0] = number = self.part.tasks + place
        try:
            yield
        except (cv2.error, MemoryError, Shortage) as error:
            if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
                raise
            lacking = error.lacking if isinstance(error, Shortage) else Resource.MEMORY
            name = printable(self._order.name_of(number))
            if self._work is not None:
                name = self._work.samples.where(self._work.firsts[place])
            raise Shortage(lacking, f"The build stops at {name}.") from None
        self._progress[0] = -1


@contextlib.contextmanager
def local_builder(workers: int) -> Iterator[Builder]:
    """Yield a builder for one build, whose first worker starts while the source is being read."""
    runner = Runner[_PartJob, _PartReply](
        __name__, _PartReply, workers, lambda job, task: printable(job.order.name_of(task))
    )
    with contextlib.closing(runner):
        yield functools.partial(_build_all, runner)


def _build_all(
    runner: Runner, orders: Iterable[PartOrder], stage: Path, report: Callable[[int], None]
) -> Generator[PartOrder, None, None]:
    """Make the parts. One with a sample that twice ends its worker is made again without it."""
    (given, sent), meter = itertools.tee(orders), stage / _METER
    jobs = (_PartJob(order, bytes(stage)) for order in sent)
    replies = runner.run(jobs, lambda: report(int(np.fromfile(meter, np.int64).sum())))
    try:
        meter.touch()
        for reply, order in zip(replies, given, strict=True):
            if isinstance(reply, Crash):
                deadly = order.deadly | {reply.sample: reply.how}
                with local_builder(1) as builder:
                    yield from builder([replace(order, deadly=deadly)], stage, report)
                meter.touch()
            elif reply.error:
                raise (Failure if reply.is_failure else LoaderError)(reply.error)
            else:
                yield order
    finally:
        replies.close()
        meter.unlink(missing_ok=True)


def _answer(job: _PartJob, progress: np.ndarray) -> _PartReply:
    order, stage = job.order, Path(os.fsdecode(job.stage))

    def report(count: int) -> None:
        with contextlib.suppress(OSError), open(stage / _METER, "r+b", 0) as meter:
            os.pwrite(meter.fileno(), np.int64(count).tobytes(), 8 * order.number)

    try:
        with cache.explaining_failures(stage.parents[1]):
            reuse.put_note(stage, order.key, make_part(order, stage, progress, report))
    except LoaderError as error:
        return _PartReply(str(error), isinstance(error, Failure | Shortage))
    report(order.size)
    return _PartReply()


if __name__ == "__main__":
    cv2.setNumThreads(0)
    machine.keep_freed_memory()
    # A forked worker must not go on with its parent's snapshot.
    contextvars.Context().run(lambda: serve_jobs(_PartJob, _answer))
