"""The version of each file of a table's tasks, and the digest of its bytes where that is known."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from loader_server.codecs.errors import BadImage
from loader_server.sources.watch import COVERED
from loader_server.storage import snapshot
from loader_server.store import index_shards, progress, shards
from loader_server.store.manifest import Damaged
from loader_server.store.reader import DIGEST, Store
from loader_server.store.tasks import Work, digest_of

_THREADS, _AT_ONCE, _GROUPS_AHEAD = 8, 16, 64
_UNKNOWN = np.zeros((), DIGEST)


def places_in(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each of `wanted`, where it first is in `known`, or -1."""
    if not len(known):
        return np.full(wanted.shape, -1)
    order = np.argsort(known, kind="stable")
    found = order.take(known.searchsorted(wanted, sorter=order), mode="clip")
    return np.where(known[found] == wanted, found, -1)


def _marks(references: Iterable[bytes], versions: np.ndarray) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_128_digest, references, map(int, versions)), "S16")


class Digests:
    """A row for each task. A file is read only if its version is new to the previous store.

    The versions are taken before any file is read, so that an edit in between counts as one.
    """

    def __init__(self, work: Work) -> None:
        self._work, shape = work, (len(work), len(work.fields))
        self.versions = np.fromiter(map(work.reader.version, self._all()), np.uint64).reshape(shape)
        self.known = np.zeros(shape, DIGEST)

    def _all(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(map(self._work.references, range(len(self._work))))

    def recall(self, old: Store | None) -> None:
        if old is None:
            return
        with contextlib.suppress(Damaged):
            theirs = [(_marks(x, versions), digests) for x, versions, digests in old.sources()]
            if theirs:
                marks, digests = map(np.concatenate, zip(*theirs, strict=True))
                places = places_in(marks, _marks(self._all(), self.versions.ravel()))
                self.known.reshape(-1)[places >= 0] = digests[places[places >= 0]]

    def _read(self, tasks: np.ndarray) -> int:
        for task in tasks.tolist():
            for at, reference in enumerate(self._work.references(task)):
                if self.known[task, at] == _UNKNOWN:
                    with contextlib.suppress(BadImage):  # The encoder reports it.
                        self.known[task, at] = digest_of(self._work.reader.read(reference))
        return len(tasks)

    def learn(self, tasks: np.ndarray) -> None:
        missing = tasks[(self.known[tasks] == _UNKNOWN).any(axis=1)]
        groups = (missing[at : at + _AT_ONCE] for at in range(0, len(missing), _AT_ONCE))
        with (
            snapshot.Threads(_THREADS) as threads,
            progress.progress_bar("Comparing", len(missing)) as advance,
        ):
            while some := list(itertools.islice(groups, _GROUPS_AHEAD)):
                advance(sum(threads.map(self._read, some)))

    def has_all(self, task: int) -> bool:
        return bool((self.known[task] != _UNKNOWN).all())

    def of(self, task: int) -> list[bytes]:
        return list(self.known[task].tolist())

    def as_sources(self) -> Iterator[shards.Values]:
        has_name = np.fromiter((b"\0" not in each for each in self._all()), bool)
        is_kept = has_name & (self.versions.ravel() != COVERED)
        references = list(itertools.compress(self._all(), is_kept))
        return index_shards.of_sources(
            references, self.versions.ravel()[is_kept], self.known.ravel()[is_kept]
        )
