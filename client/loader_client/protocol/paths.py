"""Where things live on this machine."""

import os
import stat
from pathlib import Path

from loader_client.protocol.errors import LoaderError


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
