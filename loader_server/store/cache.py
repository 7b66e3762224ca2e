"""The stores in the user's cache: their names, what each holds, and deleting one."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.urls import scheme_of
from loader_server import locks
from loader_server.sources.shards import locate
from loader_server.storage import tree
from loader_server.store import freshness, layout, leases, staging, versions
from loader_server.store.manifest import FORMAT, READING, Description, Manifest

# This starts the name of a copy of another store. No list gives a name with an underscore.
COPY = "copy_"
# Every release marks its folders with such a file, and locks that while it builds.
_MARKERS = "loader-server.*"


def home() -> Path:
    return paths.cache_home() / "stores"


def folder_for(recipe: str) -> Path:
    stem = Path(freshness.lists_of(recipe)[0]).stem
    name = re.sub(r"[^A-Za-z0-9]+", "-", stem).strip("-")[:32] or "data"
    digest = hashlib.sha256(f"{FORMAT} {recipe}".encode()).hexdigest()
    return home() / f"{name}-{digest[:16]}"


def stores() -> list[Path]:
    return sorted({marker.parent for marker in home().glob(f"*/{_MARKERS}")})


def neighbours(folder: Path) -> Iterator[tuple[Path, Manifest]]:
    """The other stores of the cache, if this one is there."""
    for other in stores() if folder.parent == home() else ():
        with contextlib.suppress(OSError, LoaderError):
            if listing := versions.read(other / layout.MANIFEST) if other != folder else None:
                yield other, listing


@dataclass(frozen=True)
class Cached:
    """`description` is None unless a finished version can be read."""

    folder: Path
    description: Description | None

    @property
    def lists(self) -> list[str]:
        return freshness.lists_of(self.description.recipe) if self.description else []

    @property
    def is_source_gone(self) -> bool:
        return not self.folder.name.startswith(COPY) and any(map(_is_gone, self.lists))

    @property
    def is_finished(self) -> bool:
        return (self.folder / layout.MANIFEST).exists()

    @property
    def is_outdated(self) -> bool:
        """Return whether an earlier release built it, so that its list would be built again."""
        is_copy = self.folder.name.startswith(COPY)
        return not is_copy and self.description is not None and self.description.reading < READING

    def unfinished(self) -> list[Path]:
        return [file for stage in staging.stages(self.folder) for file in stage.glob("*")]

    def files(self) -> list[Path]:
        """Return the files of all its versions, of any format, and of its builds."""
        patterns = layout.MANIFEST, "*.mdb", "*/*.mdb"
        return [*(file for each in patterns for file in self.folder.glob(each)), *self.unfinished()]

    def sizes(self) -> dict[Path, os.stat_result]:
        sizes = {}
        for file in self.files():
            with contextlib.suppress(FileNotFoundError):
                sizes[file] = file.stat()
        return sizes

    def superseded(self) -> int:
        """How many older versions jobs still read."""
        read = {each.description.fingerprint for each in versions.in_use(self.folder)}
        current = self.description and self.description.fingerprint
        return len(read - {current})

    def is_read(self) -> bool:
        locked = [self.folder / layout.MANIFEST, *self.folder.glob("*.mdb")]
        is_leased = any(map(leases.is_in_force, leases.all_in(self.folder)))
        return is_leased or any(map(locks.is_locked, locked))


def own_bytes(sizes: dict[Path, os.stat_result]) -> int:
    """What deleting these files frees. Stores share shards through links."""
    return sum(found.st_size for found in sizes.values() if found.st_nlink == 1)


@contextlib.contextmanager
def keeping_builders_out(folder: Path) -> Iterator[bool]:
    """Yield whether nobody builds there. If so, nobody starts to, as far as `flock` works."""
    with contextlib.ExitStack() as stack:
        markers = folder.glob(_MARKERS)
        opened = [stack.enter_context(open(locks.open_to_lock(each), "rb", 0)) for each in markers]
        is_staged = any(map(leases.has_holder, staging.stages(folder)))
        yield not is_staged and all(locks.try_lock(each.fileno()) for each in opened)


def _is_gone(path: str) -> bool:
    """A file that we may not look at, or whose disk does not answer, is not gone.

    No URL is asked for. Of a pattern, the folder counts.
    """
    if scheme_of(path) or tree.container_of(path):
        return False
    while locate.is_pattern(path):
        path = os.path.dirname(path)
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def describe(folder: Path) -> Cached:
    with contextlib.suppress(LoaderError, OSError):
        if listing := versions.read(folder / layout.MANIFEST):
            return Cached(folder, listing.description)
    return Cached(folder, None)


def delete(store: Cached) -> None:
    """Delete what we wrote there."""
    folder = store.folder
    for file in (*store.files(), *leases.all_in(folder)):
        file.unlink(missing_ok=True)
    staging.delete_abandoned(folder)
    shutil.rmtree(folder / layout.CARRIED_FILES, ignore_errors=True)
    for part in folder.glob("*/"):
        with contextlib.suppress(OSError):
            part.rmdir()
    # Beside somebody's own files the marker stays, or the next build would refuse the folder.
    if set(folder.iterdir()) <= (markers := set(folder.glob(_MARKERS))):
        for marker in markers:
            marker.unlink()
        with contextlib.suppress(OSError):  # A build has just claimed it, or it is a link.
            folder.rmdir()
