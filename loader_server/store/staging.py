"""A stage has one builder's new shards, under a name of its own, until it commits them.

The finished shards of a builder that was killed stay, for the next one to go on from.
"""

import contextlib
import os
import shutil
from pathlib import Path

import xxhash

from loader_server.store import shards, versions
from loader_server.store.manifest import Manifest
from loader_server.store.reader import Store
from loader_server.store.shards import Shard


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def adopt(stage: Path, file: Path, shard: Shard) -> bool:
    """Take another folder's shard into a stage, if it is whole. A link takes no room."""
    try:
        os.link(file, draft := shards.draft_in(stage))
    except FileNotFoundError:
        return False
    except OSError:
        shutil.copyfile(file, draft)
    if is_whole := shards.is_whole(draft, shard):
        draft.replace(stage / shard.file_name)
    draft.unlink(missing_ok=True)
    return is_whole


class BuildStage(versions.Holding):
    """A stage. The caller holds a lease on the `old` version, which this one will replace."""

    def __init__(self, folder: Path, old: Manifest | None = None) -> None:
        super().__init__(folder / versions.BUILDING)
        self.path.mkdir(parents=True)
        self.folder, self.old, self._known = folder, old, dict[object, Shard]()
        for shard in (*old.index, *old.sources, old.report) if old else ():
            file = versions.shard_file(folder, shard)
            with contextlib.suppress(OSError, shards.BadShard), file.open("rb") as opened:
                contents = shards.read_contents(opened.fileno(), shard).items()
                self._known[shard.samples, *((x, y.size, y.checksum) for x, y in contents)] = shard

    def file_of(self, shard: Shard) -> Path:
        """Return where the shard is: here, or in the old version."""
        file = self.path / shard.file_name
        return file if file.exists() else versions.shard_file(self.folder, shard)

    def write(self, values: shards.Values, samples: int = 0) -> Shard:
        """Write a shard, unless the old version has one with the same values."""
        self.renew()
        contents = ((name, len(x), xxhash.xxh3_64_intdigest(x)) for name, x in values.items())
        known = self._known.get((samples, *contents))
        if known and shards.is_whole(self.file_of(known), known):
            return known
        return shards.write(self.path, values, samples)

    def commit(self, manifest: bytes) -> Store:
        """Make this the current version. Each of its shards is here, or in the old version."""
        folder, lease = self.folder, versions.Lease(self.folder, manifest)
        # The draft lies among the leases, so that it is swept like one if we are killed.
        draft = lease.path.with_name(versions.new_name())
        try:
            draft.write_bytes(manifest)
            _sync(draft)
            (folder / versions.SHARDS).mkdir(exist_ok=True)
            for shard in Manifest.decode(manifest, folder).shards:
                new, home = (x / shard.file_name for x in (self.path, folder / versions.SHARDS))
                # On NFS, replacing a file would take it from those who read it.
                if new.exists() and not shards.is_whole(home, shard):
                    _sync(new)
                    new.replace(home)
            _sync(folder / versions.SHARDS)
            store = Store(folder, manifest, lease)
            shutil.rmtree(self.path, ignore_errors=True)
            versions.delete_abandoned(folder)
            # Readers that cannot write here have locked the old manifest, so it becomes a lease.
            with contextlib.suppress(OSError):
                name = versions.new_name(versions.NOBODY)
                os.link(folder / versions.MANIFEST, draft.with_name(name))
            draft.replace(folder / versions.MANIFEST)
            _sync(folder)
        except BaseException:
            lease.release()
            draft.unlink(missing_ok=True)
            raise
        versions.sweep(folder, strays=True)
        return store

    def close(self) -> None:
        """Leave what is finished to the next build, even if this process goes on."""
        with contextlib.suppress(OSError):
            if any(self.path.iterdir()):
                self.path.rename(self.path.with_name(versions.new_name(versions.NOBODY)))
            else:
                self.path.rmdir()
