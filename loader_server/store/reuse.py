"""Find pixels that were encoded before, by the content of their files.

They come from the folder's previous version, from builds in it that did not finish, and, for a
store in the cache, from the other stores there.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from loader_client.protocol.errors import LoaderError
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Settings
from loader_server.sources.readers import Reader
from loader_server.sources.table import spread
from loader_server.store import cache, layout, pixel_shards, progress, shards, staging, versions
from loader_server.store.format2 import DIGEST_BYTES, ShardedStore
from loader_server.store.manifest import Damaged, Shard
from loader_server.store.pixel_shards import Keys, PixelShards
from loader_server.store.reader import Store
from loader_server.store.staging import Stage
from loader_server.store.tasks import Encoded, Work, digest_of

# A shard is kept as it is while this much of it is in use. Otherwise that part is copied.
_LEAST_IN_USE = 7 / 8
_PROBES, _THREADS, _AT_ONCE = 64, 4, 64
_UNUSABLE = (OSError, shards.BadShard)


class _Donor(NamedTuple):
    """`is_own` says that it belongs to the previous version, which the build has leased."""

    file: Path
    shard: Shard
    keys: list[tuple[bytes, int]]
    is_own: bool


class Digests:
    """Of the references' bytes. A file is read only if its version is new to the previous store."""

    def __init__(self, reader: Reader, versions: dict[bytes, int], old: Store | None) -> None:
        self._reader = reader
        self.known: dict[bytes, bytes] = {}
        with contextlib.suppress(Damaged):
            for reference, version, digest in (
                old.sources() if isinstance(old, ShardedStore) else ()
            ):
                if versions.get(reference) == version and digest != bytes(DIGEST_BYTES):
                    self.known[reference] = digest

    def _of(self, references: list[bytes]) -> dict[bytes, bytes]:
        found = {}
        for reference in references:
            with contextlib.suppress(BadImage):  # The encoder reports it.
                found[reference] = digest_of(self._reader.read(reference))
        return found

    def learn(self, work: Work, tasks: Iterable[int]) -> None:
        wanted = dict.fromkeys(each for task in tasks for each in work.tasks[task].references)
        missing = [each for each in wanted if each not in self.known]
        groups = [missing[at : at + _AT_ONCE] for at in range(0, len(missing), _AT_ONCE)]
        threads = ThreadPoolExecutor(_THREADS)
        try:
            with progress.progress_bar("Comparing", len(missing)) as advance:
                for group, found in zip(groups, threads.map(self._of, groups), strict=True):
                    self.known |= found
                    advance(len(group))
        finally:
            threads.shutdown(cancel_futures=True)

    def of(self, work: Work, task: int) -> list[bytes]:
        return [self.known.get(each, b"") for each in work.tasks[task].references]


def _donors(found: Iterable[tuple[Path, Shard]], is_own: bool = False) -> Iterator[_Donor]:
    for file, shard in found:
        with contextlib.suppress(*_UNUSABLE):
            yield _Donor(file, shard, pixel_shards.read_keys(file, shard), is_own)


def _pixels_in(folder: Path, listed: list[Shard]) -> list[tuple[Path, Shard]]:
    return [(versions.shard_file(folder, shard), shard) for shard in listed]


def _neighbours(folder: Path, settings: Settings) -> Iterator[list[tuple[Path, Shard]]]:
    for other in cache.stores() if folder.parent == cache.home() else ():
        with contextlib.suppress(OSError, LoaderError):
            listing = versions.read(other / layout.MANIFEST) if other != folder else None
            if listing and listing.description.settings == settings:
                yield _pixels_in(other, listing.pixels)


def reuse(
    work: Work,
    settings: Settings,
    names: Sequence[int],
    digests: Digests,
    old: Store | None,
    stage: Stage,
    found: PixelShards,
) -> None:
    """Give `found` each task that needs no encoding."""
    keys, count = Keys(work, settings), len(work.tasks)

    def key_of(task: int) -> bytes:
        return keys(digests.of(work, task), work.tasks[task].subjects)

    donors: list[_Donor] = []
    if isinstance(old, ShardedStore) and old.description.settings == settings:
        donors += _donors(_pixels_in(old.folder, old.listing.pixels), is_own=True)
    donors += _donors(staging.finished_pixels(stage.folder))
    for pixels in _neighbours(stage.folder, settings):
        # A few files tell whether it has our data, before all are read for their digests.
        digests.learn(work, probes := spread(count, _PROBES))
        wanted, theirs = set(map(key_of, probes)), list(_donors(pixels))
        if any(key in wanted for donor in theirs for key, _ in donor.keys):
            donors += theirs
    if not donors:
        return
    digests.learn(work, range(count))
    places: dict[bytes | tuple[bytes, int], tuple[int, int]] = {}
    for number, donor in enumerate(donors):
        for place, named in enumerate(donor.keys):
            places.setdefault(named, (number, place))
            places.setdefault(named[0], (number, place))
    wanted_of: dict[int, dict[int, int]] = defaultdict(dict)
    for task in range(count):
        key = key_of(task)
        if hit := places.get((key, names[task])) or places.get(key):
            wanted_of[hit[0]][task] = hit[1]
    for number, tasks in wanted_of.items():
        _take(donors[number], tasks, stage, found)


def _take(donor: _Donor, places: dict[int, int], stage: Stage, found: PixelShards) -> None:
    """What a damaged or vanished shard cannot give is encoded again."""
    try:
        records = pixel_shards.read_records(donor.file, donor.shard)
    except _UNUSABLE:
        return
    used = sum(records[place].length for place in set(places.values()))
    is_worth_keeping = used >= _LEAST_IN_USE * sum(record.length for record in records)
    if is_worth_keeping and (donor.is_own or stage.adopt(donor.file, donor.shard)):
        for task, place in places.items():
            found.keep(task, records[place], donor.shard)
        return
    wanted = {task: records[place] for task, place in places.items()}
    for task, data in _intact(donor, wanted):
        found.add(task, wanted[task], data)


def _intact(donor: _Donor, wanted: dict[int, Encoded]) -> Iterator[tuple[int, memoryview]]:
    with contextlib.suppress(*_UNUSABLE), donor.file.open("rb") as file:
        start = shards.read_contents(file.fileno(), donor.shard)["pixels"].offset
        for task, record in wanted.items():
            file.seek(start + record.start)
            if record.is_intact(data := memoryview(file.read(record.length))):
                yield task, data
