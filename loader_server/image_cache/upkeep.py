"""Keeps the cache within its bound, and serves `loader-server status` and `clean`."""

import contextlib
import errno
from dataclasses import dataclass
from pathlib import Path

import lmdb

from loader_server.image_cache import folders, lease
from loader_server.image_cache.index import DamagedCache, Index

_INDEX_HEADROOM = 4 << 20


def tidy(index: Index) -> None:
    """Delete the caches of earlier boots, and what lies beyond the running loaders' bound."""
    for folder in filter(folders.is_outlived, folders.existing()):
        with contextlib.suppress(OSError):
            folders.delete(folder)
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
    sizes = folders.shard_sizes(index.folder)
    usage = index.usage(sizes)
    # The index grows after the shards do, so some room is kept for it.
    for_index = folders.size_of(index.folder / folders.INDEX) * 5 // 4
    free = claims.bound - for_index - min(claims.bound // 8, _INDEX_HEADROOM) - sum(sizes.values())
    live = {shard for shard, (_, dead) in usage.items() if 2 * dead <= sizes[shard]}
    needed = {shard for shard, (images, _) in usage.items() if images and shard in claims.shards}
    spare = sizes.keys() - (live & claims.shards)
    if size <= max(free + sum(sizes[shard] for shard in spare), 0):
        for shard in sorted(spare, key=lambda shard: (shard in needed, shard in live, shard)):
            if free < size:
                folders.shard_path(index.folder, shard).unlink(missing_ok=True)
                free += sizes[shard]
    return free


@dataclass(frozen=True)
class CacheSummary:
    """What `status` shows. A count is None if it cannot be had, as from another machine's cache."""

    path: str
    bytes: int
    images: int | None
    loaders: int | None
    owner: str


def describe() -> list[CacheSummary]:
    """Return a summary of each cache that takes any room."""
    summaries = []
    for folder in filter(folders.size, folders.existing()):
        images = loaders = None
        owner = "an earlier boot" if folders.is_outlived(folder) else "another machine"
        if folder == folders.current():
            owner = "this boot"
            with contextlib.suppress(OSError, lmdb.Error, DamagedCache):
                loaders = lease.claims(folder).loaders
                with (index := Index.of(folder)).locked():
                    images = sum(n for n, _ in index.usage(folders.shard_sizes(folder)).values())
        summaries.append(CacheSummary(str(folder), folders.size(folder), images, loaders, owner))
    return summaries


def delete_unused(folder: Path) -> tuple[int, bool]:
    """Delete what no running loader has used. Return its bytes, and whether any images are kept."""
    before = folders.size(folder)
    if folder != folders.current():
        # Another machine's locks may not reach this one, so any lease counts as running.
        if folders.leases(folder):
            return 0, True
        folders.delete(folder)
        return before, False
    try:
        with Index.of(folders.make()).locked():
            held = lease.claims(folder).shards & folders.shard_sizes(folder).keys()
            for shard in folders.shard_sizes(folder).keys() - held:
                folders.shard_path(folder, shard).unlink(missing_ok=True)
            if not held:
                folders.delete_images(folder)
            return max(before - folders.size(folder), 0), bool(held)
    except BlockingIOError:
        raise OSError(errno.EBUSY, "a job that seems stopped has locked it") from None
