"""The stores in the user's cache, and the room that a build has on its disk."""

import contextlib
import errno
import hashlib
import json
import os
import re
import resource
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from loader_client.protocol import paths, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import scheme_of
from loader_server import locks
from loader_server.messages import Failure, megabytes, say
from loader_server.storage import objects, tree, walk
from loader_server.store import versions
from loader_server.store.manifest import FORMAT, READING, Manifest

# This starts the name of a copy of another store. No list gives a name with an underscore.
COPY = "copy_"
# Every release marks its folders with such a file, and locks that while it builds.
_MARKERS = "loader-server.*"
# Sizes are estimates, so a flag is advised only with this much to spare.
_MARGIN = 1.1
# A build needs `_TO_START` for its folders and notes. Abandoned stages are deleted if it would
# leave less than `_NEARLY_FULL` free.
_TO_START, _NEARLY_FULL = 1 << 20, 1 << 30


def home() -> Path:
    return paths.cache_home() / "stores"


def folder_for(recipe: str) -> Path:
    stem = Path(json.loads(recipe)["lists"][0]).stem
    name = re.sub(r"[^A-Za-z0-9]+", "-", stem).strip("-")[:32] or "data"
    return home() / f"{name}-{hashlib.sha256(f'{FORMAT} {recipe}'.encode()).hexdigest()[:16]}"


def stores() -> list[Path]:
    return sorted({marker.parent for marker in home().glob(f"*/{_MARKERS}")})


def _listing(folder: Path) -> Manifest | None:
    with contextlib.suppress(OSError, LoaderError):
        return versions.read(folder / versions.MANIFEST)
    return None


def earlier_versions(folder: Path, old: Manifest | None) -> list[tuple[Path, Manifest]]:
    """Return a folder's `old` version, and for one in the cache those of the other stores there."""
    others = [other for other in stores() if other != folder] if folder.parent == home() else []
    found = (folder, old), *((other, _listing(other)) for other in others)
    return [(other, listing) for other, listing in found if listing]


class Cached:
    """A folder of the cache, as it is when this is made.

    Attributes:
        description: It is None unless a finished version can be read.
        is_outdated: An earlier release built it, so that its list would be built again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.is_finished = folder, (folder / versions.MANIFEST).exists()
        self.description = found = listing.description if (listing := _listing(folder)) else None
        self.lists: list[str] = json.loads(found and found.recipe or "{}").get("lists", [])
        is_copy = folder.name.startswith(COPY)
        self.is_source_gone = not is_copy and any(map(_is_gone, self.lists))
        self.is_outdated = not is_copy and found is not None and found.reading < READING

    def unfinished(self) -> list[Path]:
        return [file for stage in versions.stages(self.folder) for file in stage.glob("*")]

    def sizes(self) -> dict[Path, os.stat_result]:
        """Return the `stat` of each file of its versions, of any format, and of its builds."""
        found = (self.folder.glob(x) for x in (versions.MANIFEST, "*.mdb", "*/*.mdb"))
        return _stats(file for files in (*found, self.unfinished()) for file in files)

    def superseded(self) -> int:
        """Return how many older versions jobs still read."""
        read = {listing.description.fingerprint for listing in versions.in_use(self.folder)}
        return len(read - {self.description and self.description.fingerprint})

    def is_read(self) -> bool:
        locked = [self.folder / versions.MANIFEST, *self.folder.glob("*.mdb")]
        is_leased = any(map(versions.is_in_force, versions.leases(self.folder)))
        return is_leased or any(map(locks.is_locked, locked))


def _stats(files: Iterable[Path]) -> dict[Path, os.stat_result]:
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            found[file] = file.stat()
    return found


def own_bytes(sizes: dict[Path, os.stat_result]) -> int:
    """Return what deleting these files frees. A file that has a link elsewhere frees nothing."""
    links = Counter((found.st_ino, found.st_nlink, found.st_size) for found in sizes.values())
    return sum(size for (_, total, size), count in links.items() if count == total)


@contextlib.contextmanager
def keeping_builders_out(folder: Path) -> Iterator[bool]:
    """Yield whether nobody builds there. If so, nobody starts to, as far as `flock` works."""
    with contextlib.ExitStack() as stack:
        markers = folder.glob(_MARKERS)
        opened = [stack.enter_context(open(locks.open_to_lock(x), "rb", 0)) for x in markers]
        is_staged = any(map(versions.has_holder, versions.stages(folder)))
        yield not is_staged and all(locks.try_lock(file.fileno()) for file in opened)


def _is_gone(path: str) -> bool:
    """Return whether a local list, or a pattern's folder, is surely missing."""
    while not scheme_of(path) and walk.is_pattern(path):
        path = os.path.dirname(path)
    with contextlib.suppress(OSError):  # We may not look at it, or its disk does not answer.
        return tree.is_here(path) and objects.look(path) is None
    return False


def delete(store: Cached) -> None:
    """Delete what we wrote in a store's folder."""
    folder = store.folder
    for file in (*store.sizes(), *versions.leases(folder)):
        file.unlink(missing_ok=True)
    versions.delete_abandoned(folder)
    shutil.rmtree(folder / versions.CARRIED_FILES, ignore_errors=True)
    for part in folder.glob("*/"):
        with contextlib.suppress(OSError):
            part.rmdir()
    # Beside somebody's own files the marker stays, or the next build would refuse the folder.
    if set(folder.iterdir()) <= (markers := set(folder.glob(_MARKERS))):
        for marker in markers:
            marker.unlink()
        with contextlib.suppress(OSError):  # A build has just claimed it, or it is a link.
            folder.rmdir()


def _existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _abandoned_near(folder: Path) -> list[Path]:
    """Return this folder's abandoned stages, and then those of the cache if it is on this disk."""
    near, disk = [folder], _existing(folder).stat().st_dev
    with contextlib.suppress(OSError):  # The cache may be another user's.
        near += (other for other in stores() if other != folder and other.stat().st_dev == disk)
    return [stage for other in near for stage in versions.abandoned(other)]


def make_room_to_start(folder: Path) -> None:
    """On a full disk, delete a few abandoned shards, so that a build can look for what it needs."""

    def is_full() -> bool:
        total, _, free = shutil.disk_usage(_existing(folder))
        return free < min(_TO_START, total)

    for stage in _abandoned_near(folder) if is_full() else ():
        for file in stage.glob("*.mdb"):
            if is_full():
                file.unlink(missing_ok=True)


def require_room(folder: Path, size: float, by_encoding: Mapping[str, float] = {}) -> None:
    """Make room for what will be written, or refuse it and delete nothing.

    Abandoned stages go only if room is short, and the caller has taken what it wants of them.
    `by_encoding` has what other encodings would take.
    """
    (total, _, unused), abandoned = shutil.disk_usage(folder), _abandoned_near(folder)
    free, for_another = (
        unused + own_bytes(_stats(file for stage in stages for file in stage.glob("*")))
        for stages in (abandoned, abandoned + versions.stages(folder))
    )
    if total and size > free:  # Some network file systems report no size.
        fitting = {x: need for x, need in by_encoding.items() if need * _MARGIN <= for_another}
        raise Failure(
            f"The store in {printable(folder)} needs about {megabytes(size)} more, and its disk "
            f"has {megabytes(free)} free. Make room, or choose a larger disk: with --store for a "
            "list, or with XDG_CACHE_HOME for the cache."
            + "".join(f" --encoding {x} would need about {megabytes(fitting[x])}." for x in fitting)
        )
    for stage in abandoned if total else ():
        if shutil.disk_usage(folder)[2] < size * _MARGIN + _NEARLY_FULL:
            shutil.rmtree(stage, ignore_errors=True)
    say(f"This needs about {megabytes(max(size, 1 << 20))} of disk.")


@contextlib.contextmanager
def explaining_failures(folder: Path) -> Iterator[None]:
    """Say why a store cannot be written. LMDB's errors have no number, so look at the machine."""
    import lmdb

    try:
        yield
    except lmdb.MemoryError:
        raise shortages.Shortage(shortages.Resource.MEMORY) from None
    except (lmdb.Error, OSError) as error:
        if shortage := shortages.behind(error):
            raise shortage from None
        largest, free = resource.getrlimit(resource.RLIMIT_FSIZE)[0], shutil.disk_usage(folder).free
        cure = f"The disk has {megabytes(free)} free. Make room, or pass another --store or "
        cure += "--encoding jpeg."
        if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
            cure = "Make the folder and its files writable, or pass another --store."
        elif 0 <= largest < free:
            cure = f"`ulimit -f` holds a file to {megabytes(largest)}. Raise it."
        raise Failure(
            f"The store in {printable(folder)} cannot be written: {printable(error)}. {cure} The "
            "next build goes on from here, and the previous store is whole."
        ) from None
