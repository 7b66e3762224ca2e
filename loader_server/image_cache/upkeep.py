"""What `loader-server status` and `clean` need of the image caches."""

import contextlib
import errno
from dataclasses import dataclass
from pathlib import Path

import lmdb

from loader_server.image_cache import folders, lease
from loader_server.image_cache.index import DamagedCache, Index


@dataclass(frozen=True)
class CacheSummary:
    """A count is None if it cannot be had, as from another machine's cache."""

    path: str
    bytes: int
    images: int | None
    loaders: int | None
    owner: str


def describe() -> list[CacheSummary]:
    """Return a summary of each cache that takes any room."""
    return [_describe(folder) for folder in folders.existing() if folders.size(folder)]


def _describe(folder: Path) -> CacheSummary:
    images = loaders = None
    if folder == folders.current():
        owner = "this boot"
        with contextlib.suppress(OSError, lmdb.Error, DamagedCache):
            loaders = lease.claims(folder).loaders
            with (index := Index.of(folder)).locked():
                tallies = index.tallies(folders.shard_sizes(folder))
            images = sum(tally.images for tally in tallies.values())
    else:
        owner = "an earlier boot" if folders.is_outlived(folder) else "another machine"
    return CacheSummary(str(folder), folders.size(folder), images, loaders, owner)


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
