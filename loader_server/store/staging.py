"""One builder's new shards, under a name of its own until it commits them.

The finished shards of a builder that was killed stay, for the next one to go on from.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from loader_server.store import layout, leases, shards, versions
from loader_server.store import manifest as manifests
from loader_server.store.manifest import Manifest, Shard
from loader_server.store.reader import Store


def stages(folder: Path) -> list[Path]:
    return sorted((folder / layout.BUILDING).glob("*.*"))


def offered(folder: Path) -> Iterator[tuple[Path, Shard]]:
    for note in sorted((folder / layout.BUILDING).glob("*.*/*.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            shard = msgspec.json.decode(note.read_bytes(), type=Shard)
            yield note.with_name(shard.file_name), shard


def abandoned(folder: Path) -> list[Path]:
    return [stage for stage in stages(folder) if not leases.has_holder(stage)]


def delete_abandoned(folder: Path) -> None:
    for stage in abandoned(folder):
        shutil.rmtree(stage, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _draft_in(folder: Path) -> Path:
    return folder / f"{secrets.token_hex(8)}.draft"


def write_into(folder: Path, values: shards.Values, samples: int = 0) -> Shard:
    """Any number of processes may write into one stage."""
    draft = _draft_in(folder)
    try:
        shard = shards.write(draft, values, samples)
        draft.replace(folder / shard.file_name)
    finally:
        draft.unlink(missing_ok=True)
    return shard


def offer(stage: Path, shard: Shard) -> None:
    """Let later builds and copies find this shard."""
    (stage / f"{shard.name}.json").write_bytes(msgspec.json.encode(shard))


def adopt(stage: Path, file: Path, shard: Shard) -> bool:
    """Take another folder's shard, if it is whole. A link takes no room."""
    draft = _draft_in(stage)
    try:
        os.link(file, draft)
    except FileNotFoundError:
        return False
    except OSError:
        shutil.copyfile(file, draft)
    return accept(draft, shard)


def accept(draft: Path, shard: Shard) -> bool:
    if is_whole := shards.is_whole(draft, shard):
        sync(draft)
        draft.replace(draft.with_name(shard.file_name))
    draft.unlink(missing_ok=True)
    return is_whole


class BuildStage:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / layout.BUILDING / leases.new_name()
        self.path.mkdir(parents=True)
        self.renew = leases.Heartbeat(self.path)

    def draft(self) -> Path:
        return _draft_in(self.path)

    def file_of(self, shard: Shard) -> Path:
        """Return where the shard is: here, or in a version that we lease."""
        file = self.path / shard.file_name
        return file if file.exists() else versions.shard_file(self.folder, shard)

    def write(self, values: shards.Values, samples: int = 0) -> Shard:
        self.renew()
        return write_into(self.path, values, samples)

    def commit(self, manifest: Manifest) -> Store:
        """Make it the current version. Its shards are here, or in a version that we lease."""
        return self.commit_encoded(manifests.encode(manifest))

    def commit_encoded(self, data: bytes) -> Store:
        """Commit a manifest byte for byte, so that a copy keeps its original's format."""
        folder, manifest = self.folder, manifests.decode(data, self.folder)
        lease = leases.Lease(folder, data)
        # Among the leases, so that it is swept like one if we are killed.
        draft = folder / layout.READERS / leases.new_name()
        try:
            draft.write_bytes(data)
            sync(draft)
            (folder / layout.SHARDS).mkdir(exist_ok=True)
            for shard in manifest.shards:
                own, home = self.path / shard.file_name, folder / layout.SHARDS / shard.file_name
                # On NFS, replacing a file would take it from those who read it.
                if own.exists() and not shards.is_whole(home, shard):
                    own.replace(home)
            sync(folder / layout.SHARDS)
            store = Store(folder, data, lease)
            shutil.rmtree(self.path, ignore_errors=True)
            delete_abandoned(folder)
            leases.keep_for_lockers(folder)
            draft.replace(folder / layout.MANIFEST)
            sync(folder)
        except BaseException:
            lease.release()
            draft.unlink(missing_ok=True)
            raise
        versions.sweep(folder, strays=True)
        return store

    def close(self) -> None:
        """What is finished stays for the next build, even if this process goes on."""
        with contextlib.suppress(OSError):
            if any(self.path.iterdir()):
                self.path.rename(self.path.with_name(leases.new_name(leases.NOBODY)))
            else:
                self.path.rmdir()
