"""Where things live on this machine."""

import contextlib
import os
import stat
from pathlib import Path

from loader_client.protocol.errors import LoaderError, printable


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loader-server"


def make_private(folder: Path) -> None:
    """Make the cache and this folder in it, closed to other users even if they were open.

    Only folders are closed, since a file may be linked into a store that is shared.
    """
    for path in (cache_home(), folder):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_ours = (found := path.stat()).st_uid == os.geteuid()
        if is_ours and found.st_mode & 0o077:
            with contextlib.suppress(OSError):
                path.chmod(found.st_mode & 0o700)
        if not is_ours or path.stat().st_mode & 0o077:
            raise LoaderError(
                f"The cache {printable(path)} must be a folder of your own with mode 0700, as it "
                "holds copies of your data. Set XDG_CACHE_HOME to another folder."
            )


def runtime_folder() -> Path:
    """Return the user's folder for sockets, locks and logs. Its path fits a socket's address."""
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
