"""Look at folders and read files, wherever those are. An archive is a folder.

So `data.zip/train.csv` is a path, and so is `s3://bucket/data.zip/train.csv`.
"""

import errno
import functools
import os
import posixpath
import re

from loader_client.protocol.urls import scheme_of
from loader_server.storage import archives, objects, remote, snapshot
from loader_server.storage.archives import LARGEST_FILE, Archive
from loader_server.storage.remote import Look

_ARCHIVE = re.compile(rf"(?:{'|'.join(map(re.escape, archives.ENDINGS))})(?=/|$)", re.IGNORECASE)


class FileTooLarge(OSError):
    """A whole file was asked for that is past the limit."""


class _Archives:
    """The archives that one snapshot has read from, as they were at first. A few stay open."""

    def __init__(self) -> None:
        self.in_use: dict[str, Look] = {}
        self.opened = functools.lru_cache(8)(Archive)


def normal(path: str) -> str:
    """Normalise a path as `os.path.normpath` does, but keep a URL's two slashes."""
    if not (scheme := scheme_of(path)):
        return os.path.normpath(path)
    return f"{scheme}:/{posixpath.normpath('/' + path[len(scheme) + 1 :].lstrip('/'))}"


def container_of(path: str) -> tuple[str, Look] | None:
    """Return the archive that this path is or lies in, without opening it."""
    if not _ARCHIVE.search(path):
        return None
    path = normal(path)
    for ending in _ARCHIVE.finditer(path):
        outer = path[: ending.end()]
        try:
            seen = snapshot.kept(_Archives).in_use.get(outer) or objects.probe(outer)
        except OSError:
            return None
        if seen and not seen.is_folder:
            return outer, seen
    return None


def is_here(path: str) -> bool:
    """Return whether any process of this machine can simply open it."""
    return not scheme_of(path) and container_of(path) is None


def archive_of(path: str) -> tuple[Archive, str] | None:
    """Return the open archive and the name in it. A path may leave out its single top folder."""
    if not (container := container_of(path)):
        return None
    known = snapshot.kept(_Archives)
    known.in_use[container[0]] = container[1]
    archive, name = known.opened(*container), normal(path)[len(container[0]) + 1 :]
    is_whole = name.partition("/")[0] in archive.folders[""]
    under_top = archive.resolve((archive.top + name).rstrip("/"))
    # In `data/data/a.jpg`, the path from the root is meant first.
    is_under = under_top in archive.files or under_top in archive.folders
    return archive, archive.resolve(name) if is_whole and not is_under else under_top


def archives_in_use() -> dict[str, Look]:
    """Return the archives that this snapshot has read from, each as it was then."""
    return dict(snapshot.kept(_Archives).in_use)


def refused_in(path: str) -> list[str]:
    """Return the names that lead out of this archive."""
    inside = archive_of(path)
    return inside[0].refused if inside else []


def _is_folder(path: str) -> bool | None:
    """Return whether a path in an archive or at a URL is a folder, or None if nothing is there."""
    if inside := archive_of(path):
        archive, name = inside
        return False if name in archive.files else name in archive.folders or None
    return seen.is_folder if (seen := remote.probe(normal(path))) else None


def is_file(path: str) -> bool:
    return os.path.isfile(path) if is_here(path) else _is_folder(path) is False


def is_folder(path: str) -> bool:
    return os.path.isdir(path) if is_here(path) else _is_folder(path) is True


def exists(path: str) -> bool:
    return os.path.exists(path) if is_here(path) else _is_folder(path) is not None


def entries(folder: str) -> dict[str, bool]:
    """Return its names, each with whether it is a folder, or raise OSError or ValueError."""
    if inside := archive_of(folder):
        found = inside[0].entries(inside[1])
    elif scheme_of(folder):
        listed = remote.listing(normal(folder))
        found = None if listed is None else {name: x.is_folder for name, x in listed.items()}
    else:
        with os.scandir(folder) as scan:
            return {entry.name: entry.is_dir() for entry in scan}
    if found is None:
        raise FileNotFoundError(errno.ENOENT, "No such folder")
    return found


def identity(folder: str) -> str:
    """Return a name that is the same for all ways to a folder."""
    if inside := archive_of(folder):
        return f"{inside[0].path}/{inside[1]}"
    return normal(folder) if scheme_of(folder) else os.path.realpath(folder)


def read(path: str, limit: int = -1) -> bytes:
    """Read a file of at most 2 GiB, or the start of any. A bad one raises OSError or ValueError."""
    if inside := archive_of(path):
        archive, name = inside
        if name not in archive.files:
            raise FileNotFoundError(errno.ENOENT, "No such file in the archive")
        _check_size(archive.files[name].size, limit)
        return archive.read(name, limit)
    if not scheme_of(path):
        with objects.open_local(path) as file:
            _check_size(size := os.fstat(file.fileno()).st_size, limit)
            return file.read(min(limit, size))
    if (seen := remote.look(normal(path))) is None or seen.is_folder:
        raise FileNotFoundError(errno.ENOENT, "No such file")
    _check_size(seen.size, limit)
    if 0 <= limit < seen.size:
        return remote.read_range(normal(path), seen, 0, limit)[1][:limit]
    return remote.read(normal(path))


def _check_size(size: int, limit: int) -> None:
    if size > LARGEST_FILE and limit < 0:
        raise FileTooLarge(errno.EFBIG, "it is past the limit of 2 GiB for a file")
