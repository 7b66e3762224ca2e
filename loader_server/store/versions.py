"""Which shards a folder still needs: those of its manifest, and of the leases in force.

Deleting takes no lock. A shard is first moved aside, and goes only if no lease names it even then.
Whoever takes a lease looks for its shards afterwards, so one of the two always sees the other.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from loader_client.protocol.errors import LoaderError
from loader_server.store import layout, leases
from loader_server.store import manifest as manifests
from loader_server.store.manifest import Manifest, Shard

SHARD_NAMES = f"{'[0-9a-f]' * 32}.mdb"


def shard_file(folder: Path, shard: Shard) -> Path:
    """Where the shard is, also while a sweep has moved it aside."""
    file, aside = (folder / part / shard.file_name for part in (layout.SHARDS, layout.LEAVING))
    return aside if not os.path.exists(file) and os.path.exists(aside) else file


def shard_files(folder: Path, part: str = layout.SHARDS) -> list[Path]:
    return list((folder / part).glob(SHARD_NAMES))


def read(file: Path) -> Manifest | None:
    """None if it is gone, or is still being written."""
    try:
        return manifests.decode(file.read_bytes(), file)
    except (FileNotFoundError, manifests.Damaged):
        return None


def _named_by(listings: Iterable[Manifest | None]) -> set[str]:
    return {shard.file_name for each in listings if each for shard in each.shards}


def in_use(folder: Path) -> list[Manifest]:
    listings = (read(each) for each in leases.all_in(folder) if leases.is_in_force(each))
    return [each for each in listings if each]


def _needed(folder: Path) -> set[str]:
    # A builder's lease lasts until after its commit, so the manifest is read last.
    leased = in_use(folder)
    current = manifests.decode((folder / layout.MANIFEST).read_bytes(), folder)
    return _named_by([*leased, current])


def sweep(folder: Path, strays: bool = False) -> None:
    """Delete the shards of lapsed leases, unless they are needed.

    With `strays`, also those that no version names. A copy under way looks like those.
    """
    # The folder may be read-only, or its manifest may be in the middle of being copied.
    with contextlib.suppress(OSError, LoaderError):
        lapsed = [each for each in leases.all_in(folder) if not leases.is_in_force(each)]
        unwanted = _named_by(map(read, lapsed))
        unwanted |= {file.name for file in shard_files(folder)} if strays else set()
        if unwanted:
            _move_aside(folder, unwanted - _needed(folder))
        if aside := shard_files(folder, layout.LEAVING):
            needed = _needed(folder)
            for file in aside:
                _settle(file, folder / layout.SHARDS / file.name if file.name in needed else None)
        for lease in lapsed:
            lease.unlink(missing_ok=True)


def _move_aside(folder: Path, names: set[str]) -> None:
    for name in names:
        (folder / layout.LEAVING).mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (folder / layout.SHARDS / name).rename(folder / layout.LEAVING / name)


def _settle(file: Path, home: Path | None) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another sweep was first.
        if home is None or home.exists():
            file.unlink()
        else:
            file.rename(home)
