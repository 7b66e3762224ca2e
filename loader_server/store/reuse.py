"""Find pixels that were encoded before, by the content of their files.

They come from the folder's previous version, from builds in it that did not finish, and, for a
store in the cache, from the other stores there. A shard is kept only while all of it is in use, so
that nothing of a removed sample stays. Otherwise the blobs in use are copied.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loader_server.codecs.settings import Settings
from loader_server.sources.table import spread
from loader_server.store import cache, pixel_shards, shards, staging, versions
from loader_server.store.digests import Digests, places_in
from loader_server.store.manifest import Shard, with_originals
from loader_server.store.pixel_shards import NAMED_KEY, name_hash
from loader_server.store.reader import Store
from loader_server.store.results import Stored
from loader_server.store.staging import Stage
from loader_server.store.tasks import Encoded, Work

_PROBES = 64
_UNUSABLE = (OSError, shards.BadShard)


class _Donor(NamedTuple):
    """`is_own` says that it belongs to the previous version, which the build has leased."""

    file: Path
    shard: Shard
    keys: np.ndarray
    is_own: bool

    def files(self) -> list[tuple[Path, Shard]]:
        """Return its shard of pixels, and then that of its originals if it has one."""
        return [(self.file.with_name(x.file_name), x) for x in with_originals([self.shard])]


def _donors(found: Iterable[tuple[Path, Shard]], is_own: bool = False) -> Iterator[_Donor]:
    for file, shard in found:
        with contextlib.suppress(*_UNUSABLE):
            yield _Donor(file, shard, pixel_shards.read_keys(file, shard), is_own)


def _pixels_in(folder: Path, listed: list[Shard]) -> list[tuple[Path, Shard]]:
    return [(versions.shard_file(folder, shard), shard) for shard in listed]


def reuse(
    work: Work, settings: Settings, digests: Digests, old: Store | None, stage: Stage, found: Stored
) -> Callable[[], None]:
    """Give `found` the tasks that need no encoding.

    Those that must be copied take room, so the returned function gives them.
    """

    def keys_of(tasks: np.ndarray) -> np.ndarray:
        digests.learn(tasks)
        keys = (
            (found.keys(digests.of(task), work.subjects(task)), name_hash(work.name(task)))
            for task in map(int, tasks)
        )
        return np.fromiter(keys, NAMED_KEY, len(tasks))

    donors = list(_donors(staging.offered(stage.folder)))
    if old is not None and old.description.settings == settings:
        donors += _donors(_pixels_in(old.folder, old.listing.pixels), is_own=True)
    for other, listing in cache.neighbours(stage.folder):
        if listing.description.settings == settings:
            # A few files tell whether it has our data, before all are read for their digests.
            probes = keys_of(np.array(spread(len(work), _PROBES)))["key"]
            theirs = list(_donors(_pixels_in(other, listing.pixels)))
            if any(np.isin(donor.keys["key"], probes).any() for donor in theirs):
                donors += theirs
    if not donors:
        return lambda: None
    places = _places(donors, keys_of(np.arange(len(work))))
    order, starts = (
        np.argsort(places, kind="stable"),
        np.cumsum([0, *(len(x.keys) for x in donors)]),
    )
    ends = places.searchsorted(starts, sorter=order)

    def give(may_copy: bool) -> None:
        for at, donor in enumerate(donors):
            tasks = order[ends[at] : ends[at + 1]]
            if len(tasks := tasks[found.homes[tasks] < 0]):
                own = zip(tasks.tolist(), (places[tasks] - starts[at]).tolist(), strict=True)
                _take(donor, dict(own), stage, found, may_copy)

    give(may_copy=False)
    return lambda: give(may_copy=True)


def _places(donors: list[_Donor], wanted: np.ndarray) -> np.ndarray:
    """Where among all the donors' keys each one is, under its own name if it can, or else -1."""
    known, whole = np.concatenate([donor.keys for donor in donors]), f"S{NAMED_KEY.itemsize}"
    places = places_in(known.view(whole), wanted.view(whole))
    places[places < 0] = places_in(known["key"], wanted["key"][places < 0])
    return places


def _take(
    donor: _Donor, places: dict[int, int], stage: Stage, found: Stored, may_copy: bool
) -> None:
    """What a damaged or vanished shard cannot give is encoded again."""
    keys = donor.keys["key"]
    is_all_used = np.isin(keys, keys[list(places.values())]).all()
    is_kept = is_all_used and (donor.is_own or all(stage.adopt(*x) for x in donor.files()))
    if not is_kept and not may_copy:
        return
    try:
        records = pixel_shards.read_records(donor.file, donor.shard)
    except _UNUSABLE:
        return
    if is_kept:
        if not donor.is_own:
            stage.offer(donor.shard)
        home = found.pixels.keep(donor.shard)
        for task, place in places.items():
            found.keep(task, records[place], home)
        return
    wanted = {task: records[place] for task, place in places.items()}
    for task, data in _intact(donor, wanted):
        found.add(task, wanted[task], data)


def _intact(donor: _Donor, wanted: dict[int, Encoded]) -> Iterator[tuple[int, memoryview]]:
    with contextlib.suppress(*_UNUSABLE), contextlib.ExitStack() as stack:
        values = []
        for file, shard in donor.files():
            descriptor = stack.enter_context(file.open("rb")).fileno()
            values.append((descriptor, shards.read_contents(descriptor, shard)["pixels"].offset))
        for task, record in wanted.items():
            quick = record.start, record.length - record.original_length
            spans = quick, (record.original_start, record.original_length)
            data = b"".join(
                os.pread(descriptor, length, offset + start)
                for (descriptor, offset), (start, length) in zip(values, spans, strict=False)
            )
            if record.is_intact(memoryview(data)):
                yield task, memoryview(data)
