"""The stores in the user's cache: what each holds, and deleting one that nobody uses."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError
from loader_server.store import folder as folders
from loader_server.store import layout


@dataclass(frozen=True)
class Cached:
    """`samples` is None unless a finished version can be read."""

    folder: Path
    lists: list[str]
    samples: int | None

    @property
    def is_source_gone(self) -> bool:
        return any(map(_is_gone, self.lists))

    def files(self) -> list[Path]:
        """The current version, a build in progress, and superseded versions."""
        own = (self.folder / name for name in (layout.DATA, folders.BUILDING))
        return [*filter(Path.exists, own), *self.superseded()]

    def superseded(self) -> list[Path]:
        return list(paths.superseded_versions(self.folder))

    def size(self) -> int:
        size = 0
        for file in self.files():
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
        return size


def _is_gone(path: str) -> bool:
    """A file that we may not look at, or whose disk does not answer, is not gone."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def stores() -> list[Path]:
    markers = (paths.cache_home() / "stores").glob(f"*/{folders.MARKER}")
    return sorted(marker.parent for marker in markers)


def describe(folder: Path) -> Cached:
    with contextlib.suppress(LoaderError), folders.open_store(folder) as store:
        return Cached(
            folder, json.loads(store.header["recipe"] or "{}").get("lists", []), len(store)
        )
    return Cached(folder, [], None)


@contextlib.contextmanager
def locked_if_free(files: list[Path]) -> Iterator[bool]:
    """Whether nobody holds a lock on any of these files. If so, nobody can take one meanwhile."""
    with contextlib.ExitStack() as stack:
        # On NFS, an exclusive lock needs a descriptor that can write.
        opened = (file.open("r+b" if os.access(file, os.W_OK) else "rb") for file in files)
        yield all(paths.try_lock(stack.enter_context(each).fileno()) for each in opened)


def delete(store: Cached) -> bool:
    """Delete what we wrote there, unless a job reads it. The caller holds the marker's lock."""
    files = store.files()
    with locked_if_free(files) as is_free:
        if not is_free:
            return False
        for file in files:
            file.unlink()
    shutil.rmtree(store.folder / folders.CARRIED_FILES, ignore_errors=True)
    with contextlib.suppress(OSError):
        (store.folder / paths.SUPERSEDED).rmdir()
    # Beside somebody's own files the marker stays, or the next build would refuse the folder.
    if os.listdir(store.folder) == [folders.MARKER]:
        (store.folder / folders.MARKER).unlink()
        with contextlib.suppress(OSError):  # A build has just claimed it, or it is a link.
            store.folder.rmdir()
    return True
