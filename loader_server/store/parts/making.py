"""Make one part of a store. Build workers run this."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import Schema
from loader_client.protocol.shortages import Resource, Shortage
from loader_server import processes
from loader_server.sources.files import Files
from loader_server.storage import secrets, snapshot
from loader_server.storage.objects import Blocks
from loader_server.storage.watch import Watch
from loader_server.store import index, index_shards, staging
from loader_server.store.encode import Encoder, Loaded
from loader_server.store.parts.orders import Part, PartOrder, ShardOrder
from loader_server.store.pixel_shards import PixelShards
from loader_server.store.reuse import Donors
from loader_server.store.tasks import Encoded, Failed, Task, Work
from loader_server.workers.progress import preparing

_MOST_WATCHED = 1 << 14
# A task's record with the number of its shard of pixels, or why it has none.
_Outcome = tuple[Encoded, int] | Failed
_donors_in = functools.lru_cache(1)(Donors)


@snapshot.taken()
def make_part(
    order: PartOrder, stage: Path, progress: np.ndarray, report: Callable[[int], None]
) -> Part:
    """`progress[0]` follows the number of the task in hand. `report` hears of bytes read."""
    secrets.take_over(order.secrets)
    with contextlib.closing(_Maker(order, stage, progress)) as maker:
        if order.source:
            maker.add_shard(order.source, report)
        else:
            outcomes = enumerate(maker.add_tasks(order.tasks, order.files))
            maker.part.failures = {task: x for task, x in outcomes if isinstance(x, Failed)}
        with preparing():
            maker.part.pixels = maker.pixels.finish()
    return maker.part


class _Maker:
    def __init__(self, order: PartOrder, stage: Path, progress: np.ndarray) -> None:
        self._order, self._stage, self._progress = order, stage, progress
        self._encoder = Encoder(order.plan.schema, order.plan.settings)
        # This is the batch of a shard that is in hand.
        self._work: Work | None = None
        self.part, self.pixels = Part(), PixelShards(stage, order.plan.store_bytes)

    def close(self) -> None:
        self.pixels.close()

    def add_shard(self, source: ShardOrder, report: Callable[[int], None]) -> None:
        processes.load_arrow()
        from loader_server.sources.shards.stream import mapper_of, samples_in

        plan, part, shard, watch = self._order.plan, self.part, source.shard, Watch()
        write = functools.partial(staging.write_into, self._stage)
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
                        part.sources += map(write, index_shards.of_watched(watch.versions()))
                        watch.stamps.clear()
                if batch is None:
                    return
                samples, files, share = batch
                self._work = work = Work(samples, Schema(plan.schema), plan.assumed)
                outcomes = self.add_tasks(work.tasks(np.arange(len(work))), files)
                work.fail({task: x for task, x in enumerate(outcomes) if isinstance(x, Failed)})
                if plan.strict:
                    index.refuse_bad_samples(samples)
                part.problems += samples.problems
                part.dropped += samples.dropped
                placed = (outcomes[task] for task in work.places[samples.is_usable, 0])
                indexer.add(samples, work.places[:, 1], [x for x in placed if isinstance(x, tuple)])
                report(int(share * shard.seen.size))

    def add_tasks(self, tasks: Sequence[Task], files: Files) -> list[_Outcome]:
        """Put the tasks' pixels into shards. What a donor has is linked or copied, not encoded."""
        donors, keys = _donors_in(self._stage), list[bytes]()
        outcomes: list[_Outcome] = []
        for place, task in enumerate(tasks if donors else ()):
            with self._working_on(place):
                loaded = self._load(place, task, files)
                keys.append(b"" if isinstance(loaded, Failed) else self._encoder.key_of(loaded))
        while (place := len(outcomes)) < len(tasks):
            with preparing():
                whole = donors.whole_shard(keys[place:]) if donors else None
            if whole:
                home = self.pixels.keep(whole[0])
                outcomes += [(record, home) for record in whole[1]]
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
        record, data = encoded
        self.part.pixel_bytes += len(data)
        kept = data if self._order.plan.keeps_pixels else b""
        return self.pixels.add(record, kept, self._encoder.key_of(loaded))

    @contextlib.contextmanager
    def _working_on(self, place: int) -> Iterator[None]:
        """A crash in here is the task's fault. A lack of memory is not, and ends the build."""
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
