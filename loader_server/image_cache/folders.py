"""Where the cache lies, and what its folder holds.

Each boot of each machine has a folder of its own. So what a process has written is what the others
read, whether or not it has reached the disk, and nothing needs `fsync`.
"""

import contextlib
import os
import shutil
import socket
from pathlib import Path

import xxhash

from loader_client.protocol import paths
from loader_server import locks

INDEX, LOCK, SHARD, LEASE = "index.mdb", "lock", ".shard", ".lease"
_FORMAT = 1


def current() -> Path:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return paths.cache_home().resolve() / f"images-{_FORMAT}-{boot}"


def existing() -> list[Path]:
    """Return this boot's cache, those of earlier boots, and those of machines that share a home."""
    return sorted(folder for folder in current().parent.glob("images-*") if folder.is_dir())


def _host_note(folder: Path) -> Path:
    return folder / f"{xxhash.xxh3_64_hexdigest(os.fsencode(socket.gethostname()))}.host"


def make() -> Path:
    folder = current()
    paths.make_private(folder)
    for file in (_host_note(folder), folder / LOCK):
        file.touch(0o600)
    return folder


def is_outlived(folder: Path) -> bool:
    """Return whether a cache is from an earlier boot of this machine."""
    is_earlier = folder != current() and _host_note(folder).exists()
    return is_earlier and not any(map(locks.is_locked, leases(folder)))


def delete_outlived() -> None:
    for other in filter(is_outlived, existing()):
        with contextlib.suppress(OSError):
            delete(other)


def delete(other: Path) -> None:
    delete_images(other)  # The host's note goes later, so a deletion that is cut short is resumed.
    shutil.rmtree(other)


def delete_images(folder: Path) -> None:
    for file in (*folder.glob(f"*{SHARD}"), folder / INDEX):
        file.unlink(missing_ok=True)


def leases(folder: Path) -> list[Path]:
    return list(folder.glob(f"*{LEASE}"))


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"{shard}{SHARD}"


def shard_sizes(folder: Path) -> dict[int, int]:
    """Return each shard's size by its number, which is the time at which it was made."""
    files = (file for file in folder.glob(f"*{SHARD}") if file.stem.isdecimal())
    return {int(file.stem): size_of(file) for file in files}


def size_of(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def size(folder: Path) -> int:
    return size_of(folder / INDEX) + sum(shard_sizes(folder).values())
