"""Tell who uses which version of a store, and delete the shards that no version needs.

A lease is a copy of the manifest, named after its holder's process. It is in force while that
process runs, or while anybody has it locked, as the clients of a killed server do. A holder on
another machine shows that it runs by touching the file. A build's stage is named in the same way.

Deleting takes no lock. A shard is first moved aside, and goes only if no lease names it even then.
Whoever takes a lease looks for its shards afterwards, so one of the two always sees the other.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from loader_client.protocol.errors import LoaderError
from loader_server import locks
from loader_server.store.manifest import Damaged, Manifest
from loader_server.store.shards import Shard

MANIFEST, SHARDS, MARKER = "manifest.json", "shards", "loader-server.lock"
READERS, BUILDING, LEAVING = "readers", "building", "leaving"
# This folder has the plugins and mirror pairs that came with a replica's copy.
CARRIED_FILES = "files"
SHARD_NAMES = f"{'[0-9a-f]' * 32}.mdb"
# This stands in a name for a holder that has let go.
NOBODY = "nobody"
_RENEW_SECONDS, _LAPSE_SECONDS = 60.0, 15 * 60.0


def new_name(owner: str = "") -> str:
    return f"{owner or locks.own_name()}.{secrets.token_hex(4)}"


def has_holder(path: Path) -> bool:
    """Return whether the process runs that this lease or stage is named after."""
    owner = path.name.partition(".")[0]
    if (is_running := owner != NOBODY and locks.is_running(owner)) is not None:
        return is_running
    with contextlib.suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime < _LAPSE_SECONDS
    return False


def is_in_force(lease: Path) -> bool:
    return has_holder(lease) or locks.is_locked(lease)


def leases(folder: Path) -> list[Path]:
    return sorted((folder / READERS).glob("*.*"))


def stages(folder: Path) -> list[Path]:
    return sorted((folder / BUILDING).glob("*.*"))


def abandoned(folder: Path) -> list[Path]:
    return [stage for stage in stages(folder) if not has_holder(stage)]


def delete_abandoned(folder: Path) -> None:
    for stage in abandoned(folder):
        shutil.rmtree(stage, ignore_errors=True)


class Holding:
    """A lease or a stage that this process holds."""

    def __init__(self, folder: Path) -> None:
        self.path, self._due = folder / new_name(), time.monotonic() + _RENEW_SECONDS

    def renew(self) -> None:
        """Show other machines that it is still in use. Call this at least once a minute."""
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _RENEW_SECONDS
            with contextlib.suppress(OSError):
                os.utime(self.path)


class Lease(Holding):
    """Keeps a version. In a folder that cannot be written, it is only a lock on the manifest."""

    def __init__(self, folder: Path, manifest: bytes) -> None:
        super().__init__(folder / READERS)
        try:
            self.path.parent.mkdir(exist_ok=True)
            self.path.write_bytes(manifest)
            self.descriptor = os.open(self.path, os.O_RDONLY)
        except OSError:
            with contextlib.suppress(OSError):
                self.path.unlink()
            self.descriptor = os.open(folder / MANIFEST, os.O_RDONLY)
        self.release = weakref.finalize(self, _let_go, self.path, self.descriptor, os.getpid())
        locks.lock(self.descriptor, fcntl.LOCK_SH)


def _let_go(file: Path, descriptor: int, holder: int) -> None:
    os.close(descriptor)
    if os.getpid() == holder:  # A forked child does not end its parent's lease.
        with contextlib.suppress(OSError):
            file.rename(file.with_name(new_name(NOBODY)))


def shard_file(folder: Path, shard: Shard) -> Path:
    """Return where the shard is, also while a sweep has moved it aside."""
    file, aside = (folder / part / shard.file_name for part in (SHARDS, LEAVING))
    return aside if not os.path.exists(file) and os.path.exists(aside) else file


def shard_files(folder: Path, part: str = SHARDS) -> list[Path]:
    return list((folder / part).glob(SHARD_NAMES))


def read(file: Path) -> Manifest | None:
    """Return a manifest or a lease, or None if it is gone or is still being written."""
    with contextlib.suppress(FileNotFoundError, Damaged):
        return Manifest.decode(file.read_bytes(), file)
    return None


def in_use(folder: Path) -> list[Manifest]:
    return list(filter(None, map(read, filter(is_in_force, leases(folder)))))


def _named_by(listings: Iterable[Manifest | None]) -> set[str]:
    return {shard.file_name for listing in listings if listing for shard in listing.shards}


def _needed(folder: Path) -> set[str]:
    # A builder's lease lasts until after its commit, so the manifest is read last.
    return _named_by([*in_use(folder), Manifest.decode((folder / MANIFEST).read_bytes(), folder)])


def sweep(folder: Path, strays: bool = False) -> None:
    """Delete the shards of lapsed leases, unless they are needed.

    With `strays`, also delete those that no version names. A copy under way looks like those.
    """
    # The folder may be read-only, or its manifest may be in the middle of being copied.
    with contextlib.suppress(OSError, LoaderError):
        lapsed = [lease for lease in leases(folder) if not is_in_force(lease)]
        unwanted = _named_by(map(read, lapsed))
        unwanted |= {file.name for file in shard_files(folder)} if strays else set()
        for name in unwanted and unwanted - _needed(folder):
            (folder / LEAVING).mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # Another sweep was first.
                (folder / SHARDS / name).rename(folder / LEAVING / name)
        needed = _needed(folder) if (aside := shard_files(folder, LEAVING)) else set()
        for file in aside:
            with contextlib.suppress(FileNotFoundError):
                if file.name in needed and not (folder / SHARDS / file.name).exists():
                    file.rename(folder / SHARDS / file.name)
                else:
                    file.unlink()
        for lease in lapsed:
            lease.unlink(missing_ok=True)
