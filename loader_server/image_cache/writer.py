"""Appends entries to a shard, and keeps the cache within its bound as the shard grows.

A shard is an LMDB file with one writer at a time. Its room is allocated before it is written, with
the cache locked, so the sizes of the files are all the accounting that there is.
"""

import contextlib
import errno
import mmap
import os
import shutil
import time

from loader_server import locks
from loader_server.image_cache import folders, lease
from loader_server.image_cache.handles import GUARD, Handle
from loader_server.image_cache.index import Index
from loader_server.pages import MADV_POPULATE_READ, round_up
from loader_server.store.values import put_value

_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 << 20
# What LMDB may add to a value for its trees. It also leaves the kernels their slack.
_SPARE = 12 * _PAGE
_SHARDS, _SMALLEST_CAP, _LARGEST_STEP = 32, 1 << 20, 16 << 20
_INDEX_HEADROOM = 4 << 20
# After finding no room, a writer does not look again for so many seconds.
_PAUSE = 1.0


class Writer:
    """Owns the shard to which one process appends for one loader."""

    def __init__(self, ticket: lease.Ticket) -> None:
        self._ticket = ticket
        self._folder = ticket.file.parent
        self._shard: Handle | None = None
        self._number = self._room = 0
        self._refused_size, self._refused_until = 0, 0.0

    def has_room(self, index: Index, size: int) -> bool:
        """Return whether a value of this size can be appended, after making room if need be."""
        size += _SPARE
        is_hopeless = size >= self._refused_size and time.monotonic() < self._refused_until
        if size > self._room and is_hopeless:
            return False
        if self._shard and not (self._shard.is_current() and self._shard.is_sealed()):
            self.close()
        if size > self._room:
            self._grow(index, size)
        if size > self._room:
            self._refused_size, self._refused_until = size, time.monotonic() + _PAUSE
        return size <= self._room

    def look_again(self) -> None:
        self._refused_until = 0.0

    def append(self, value: bytes) -> tuple[int, int]:
        """Write a value that `has_room`, and return its shard and its offset."""
        assert self._shard
        with GUARD:
            database = self._shard.database()
            key = database.info()["last_txnid"].to_bytes(8, "big")
            with database.begin(write=True, buffers=True) as transaction:
                offset = put_value(transaction, database.stat()["psize"], key, value)
            self._shard.seal()
            self._room = self._shard.size() - _end_of(self._shard)
        return self._number, offset

    def close(self) -> None:
        if self._shard:
            self._shard.close()
        self._shard, self._room = None, 0

    def _grow(self, index: Index, size: int) -> None:
        new_shard = size + 3 * _PAGE
        with index.locked():
            claims = lease.claims(self._folder)
            free = make_room(index, claims, new_shard)
            if free < new_shard:
                total, _, unused = shutil.disk_usage(self._folder)
                if total and unused < new_shard:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return
            cap = max(claims.bound // _SHARDS, _SMALLEST_CAP)
            if not (self._shard and self._shard.is_current() and self._shard.size() < cap):
                self.close()
                self._shard = self._adopt(cap) or self._create()
                self._number = int(self._shard.path.stem)
                lease.claim(self._ticket, self._number)
            shard = self._shard
            before, end = shard.size(), _end_of(shard)
            if (needed := round_up(end + size, _PAGE)) > before:
                wanted = needed + min(needed // 8, _LARGEST_STEP)
                wanted = round_up(wanted, _HUGE_PAGE if wanted > _HUGE_PAGE // 2 else _PAGE)
                # Only a shard that is full reaches the cap.
                most = min(cap - 1, before + free - 2 * _PAGE) // _PAGE * _PAGE
                _allocate(shard, before, max(needed, min(wanted, most)))
        self._room = shard.size() - end
        shard.database().set_mapsize(shard.size())
        _ask_for_huge_pages(shard, round_up(before, _HUGE_PAGE))

    def _adopt(self, cap: int) -> Handle | None:
        """Take over a shard that has no writer, so that each epoch's workers add no files."""
        own = lease.shards_of(self._ticket.file)
        for number, size in folders.shard_sizes(self._folder).items():
            # Writing to a shard keeps all of it from eviction, so it must be ours or small.
            if size < (cap if number in own else cap // 8):
                shard = Handle(folders.shard_path(self._folder, number))
                if locks.try_lock(shard.descriptor) and shard.is_sealed():
                    return shard
                shard.close()
        return None

    def _create(self) -> Handle:
        shard = Handle(folders.shard_path(self._folder, time.time_ns()), os.O_CREAT | os.O_EXCL)
        try:
            locks.lock(shard.descriptor)
            shard.database()
        except BaseException:
            shard.path.unlink()
            raise
        shard.seal()
        return shard


def _end_of(shard: Handle) -> int:
    database = shard.database()
    return (database.info()["last_pgno"] + 1) * database.stat()["psize"]


def _allocate(shard: Handle, start: int, end: int) -> None:
    try:
        os.posix_fallocate(shard.descriptor, start, end - start)
    except OSError:
        os.ftruncate(shard.descriptor, start)  # It may have taken all that the disk had left.
        raise
    finally:
        shard.seal()


def _ask_for_huge_pages(shard: Handle, start: int) -> None:
    """Bring new room into the page cache as huge pages, where the kernel can, for writes to fill.

    Each epoch's new workers then take one page fault for 2 MiB, and not several for each image.
    """
    if (size := (shard.size() - start) // _HUGE_PAGE * _HUGE_PAGE) > 0:
        with (
            contextlib.suppress(OSError, ValueError),
            mmap.mmap(shard.descriptor, size, prot=mmap.PROT_READ, offset=start) as room,
        ):
            for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_RANDOM, MADV_POPULATE_READ):
                room.madvise(advice)


def shrink(index: Index) -> None:
    """Evict what lies beyond the bound, which may be lower than that of earlier loaders."""
    with index.locked():
        claims = lease.claims(index.folder)
        is_too_large = folders.size_of(index.folder / folders.INDEX) > claims.bound // 4
        if is_too_large and claims.loaders and not claims.shards:  # An LMDB file never shrinks.
            index.start_afresh()
        make_room(index, claims, 0)


def make_room(index: Index, claims: lease.Claims, size: int) -> int:
    """Evict shards until `size` bytes are free, and return how many are. The index must be locked.

    Those that no running loader needs go first: the mostly dead, and then the oldest. Last go the
    mostly dead that one does need, which frees more room than their live entries will take again.
    """
    if not claims.loaders:  # A worker has outlived its trainer.
        return 0
    folder = index.folder
    sizes = folders.shard_sizes(folder)
    tallies = index.tallies(sizes)
    # The index grows after the shards do, so some room is kept for it.
    for_index = folders.size_of(folder / folders.INDEX) * 5 // 4
    for_index += min(claims.bound // 8, _INDEX_HEADROOM)
    free = claims.bound - for_index - sum(sizes.values())
    is_live = {shard: 2 * tallies[shard].dead_bytes <= sizes[shard] for shard in sizes}
    needed = {shard for shard in claims.shards & sizes.keys() if tallies[shard].images}
    spare = [shard for shard in sizes if not (is_live[shard] and shard in claims.shards)]
    if size > max(free + sum(sizes[shard] for shard in spare), 0):
        return free
    for shard in sorted(spare, key=lambda shard: (shard in needed, is_live[shard], shard)):
        if free < size:
            folders.shard_path(folder, shard).unlink(missing_ok=True)
            free += sizes[shard]
    return free
