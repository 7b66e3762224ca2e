"""Cut a source into parts. A shard is one, and a list has one for each run of its images."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

import msgspec
import numpy as np
import xxhash

from loader_server import plain_json
from loader_server.problems import Fault
from loader_server.sources.files import Files
from loader_server.sources.opening import Source
from loader_server.sources.shards.stream import Start
from loader_server.storage import secrets, snapshot, tree
from loader_server.storage.watch import COVERED
from loader_server.store import index_shards, pixel_shards, shards
from loader_server.store.encode import Encoder
from loader_server.store.parts.orders import BuildPlan, PartOrder, ShardOrder, key_of
from loader_server.store.survey import Forecast
from loader_server.store.tasks import Work

_THREADS = 16
# A part has about as many images as fill a shard of pixels, within these bounds.
_LEAST_TASKS, _USUAL_TASKS, _MOST_PARTS = 8, 1024, 4096


class ShardParts:
    """A part holds one shard's pixels and rows. Its key has the whole map, for the rows' sake."""

    def __init__(self, source: Source, start: Start, work: Work, plan: BuildPlan) -> None:
        self._start, self._work, self._plan = start, work, plan
        self._column_map, shards = plain_json.dumps(source.column_map), start.shards
        others = [x for x in source.watch.versions().items() if x[0] not in shards.watched]
        self._joined = joined = key_of(ascii(others if shards.joined else []))
        common = key_of(self._column_map, plan.settings, plan.keeps_pixels, start.root, joined)
        self.keys = [key_of(common, shard) for shard in shards.each]
        self.sizes = [shard.seen.size for shard in shards.each]

    def known_tasks(self, numbers: Iterable[int]) -> np.ndarray:
        """Return the tasks that stand for these parts, which are those of the first samples."""
        return np.arange(len(self._work))

    def orders(self, numbers: Iterable[int]) -> Iterator[PartOrder]:
        start, shards = self._start, self._start.shards
        for number in numbers:
            shard = shards.each[number]
            known = start.fetched if shard is start.first else []
            source = ShardOrder(
                shard, self._column_map, shards.joined, self._joined, start.folder_of(shard), known
            )
            yield PartOrder(
                *(self.keys[number], number, self.sizes[number], self._plan),
                source=source,
                secrets=secrets.for_worker(),
            )


class ListParts:
    """A part holds the pixels of some tasks. Its key has no label but those that pixels depend on.

    The files' versions are taken before any is read, so that an edit in between counts as one.
    """

    def __init__(self, work: Work, files: Files, plan: BuildPlan, forecast: Forecast) -> None:
        self._work, self._files, self._plan = work, files, plan
        cost = max(forecast.size, forecast.files) / max(len(work), 1)
        least = min(pixel_shards.usual_bytes(cost * len(work)) / max(cost, 1), _USUAL_TASKS)
        # A power of two seldom changes, and so the cuts stay as a list grows.
        least = 1 << int(np.log2(max(least, len(work) / _MOST_PARTS, _LEAST_TASKS)))
        names = map(os.fsencode, work.samples.names[work.firsts])
        self._cuts = list(index_shards.cuts(names, np.zeros(len(work)), least))
        self.sizes = list(map(len, self._cuts))
        archives = sorted(seen.version for seen in tree.archives_in_use().values())
        common = Encoder(plan.schema, plan.settings).key, plan.keeps_pixels, archives
        self.keys, self._versions = [], []
        for numbers in self._cuts:
            tasks = work.tasks(numbers)
            versions = [files.version(x) for task in tasks for x in task.references]
            self.keys.append(
                xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode((common, tasks, versions)))
            )
            self._versions.append(np.array(versions, np.uint64))

    def known_tasks(self, numbers: Iterable[int]) -> np.ndarray:
        return np.concatenate([self._cuts[number] for number in numbers])

    def sources(self) -> Iterator[shards.Values]:
        """Yield the values that list the files whose change makes the store stale."""
        tasks = itertools.chain.from_iterable(map(self._work.tasks, self._cuts))
        references = [reference for task in tasks for reference in task.references]
        versions = np.concatenate(self._versions)
        is_kept = (versions != COVERED) & [b"\0" not in reference for reference in references]
        return index_shards.of_sources(
            list(itertools.compress(references, is_kept)), versions[is_kept]
        )

    def orders(self, numbers: Iterable[int]) -> Iterator[PartOrder]:
        """Threads read files in archives and at URLs, while the workers encode earlier parts."""
        ahead: deque[tuple[PartOrder, dict[bytes, Future[bytes | Fault]]]] = deque()
        with snapshot.Threads(_THREADS) as threads:
            for number in numbers:
                tasks = self._work.tasks(self._cuts[number])
                far = self._files.far(x for task in tasks for x in task.references)
                order = PartOrder(self.keys[number], number, len(tasks), self._plan, tasks)
                ahead.append((order, {x: threads.submit(self._files.fetch, x) for x in far}))
                while len(ahead) > (2 if far else 0):
                    yield self._carrying(*ahead.popleft())
            yield from itertools.starmap(self._carrying, ahead)

    def _carrying(self, order: PartOrder, reads: dict[bytes, Future[bytes | Fault]]) -> PartOrder:
        carried = {reference: read.result() for reference, read in reads.items()}
        return msgspec.structs.replace(order, files=Files(carried, self._files.spool))


def cut(source: Source, work: Work, plan: BuildPlan, forecast: Forecast) -> ShardParts | ListParts:
    if source.start:
        return ShardParts(source, source.start, work, plan)
    return ListParts(work, source.files, plan, forecast)
