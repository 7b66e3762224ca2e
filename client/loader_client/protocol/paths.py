"""Where things live on this machine, and when a superseded version of a store goes."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from loader_client.protocol.errors import LoaderError

SUPERSEDED = "superseded"
STORE_MARKER = "loader-server.store"


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loader-server"


def runtime_folder() -> Path:
    """The user's own folder for sockets, locks and logs. Its path is short enough for a socket."""
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    if base and len(os.fsencode(base)) < 56 and os.access(base, os.W_OK):
        folder = Path(base) / "loader-server"
    else:
        folder = Path(f"/tmp/loader-server-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise LoaderError(
            f"{folder} must be a folder of your own with mode 0700. "
            "Remove it, or set XDG_RUNTIME_DIR."
        )
    return folder


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def superseded_versions(store: Path) -> Iterator[Path]:
    return (store / SUPERSEDED).glob(f"{'[0-9a-f]' * 32}-[0-9]*.mdb")


def sweep(store: Path) -> None:
    """Delete the store's superseded versions that nobody reads. Readers hold a shared lock."""
    for version in superseded_versions(store):
        # Another reader may sweep at the same moment, and the store may be read-only.
        with contextlib.suppress(OSError), version.open("rb") as file:
            if try_lock(file.fileno()):
                version.unlink()
