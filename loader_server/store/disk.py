"""Whether a store will fit its disk. Builds that did not finish give way to one that runs."""

import contextlib
import errno
import resource
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from loader_client.protocol import shortages
from loader_client.protocol.errors import printable
from loader_server.messages import Failure, megabytes, say
from loader_server.store import cache, staging

# Sizes are estimates, so a flag is advised only with this much to spare.
_MARGIN = 1.1
# A build needs the first for its folders and notes. One that has filled the disk leaves less than
# the second, which its unfinished shards took.
_TO_START, _NEARLY_FULL = 1 << 20, 1 << 30


def _existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if each.exists())


def _abandoned_near(folder: Path) -> list[Path]:
    """Return this folder's abandoned stages, and then those of the cache if it is on this disk."""
    found = staging.abandoned(folder)
    with contextlib.suppress(OSError):  # The cache may be another user's.
        for other in cache.stores():
            if other != folder and other.stat().st_dev == _existing(folder).stat().st_dev:
                found += staging.abandoned(other)
    return found


def _held_by(stages: Iterable[Path]) -> int:
    """Return what deleting these stages frees. A file that has a link elsewhere frees nothing."""
    links: Counter[int] = Counter()
    size = 0
    for file in (file for stage in stages for file in stage.glob("*")):
        with contextlib.suppress(OSError):
            found = file.stat()
            links[found.st_ino] += 1
            size += found.st_size if links[found.st_ino] == found.st_nlink else 0
    return size


def make_room_to_start(folder: Path) -> None:
    """On a full disk, delete a few abandoned shards, so that a build can look for what it needs."""

    def is_full() -> bool:
        total, _, free = shutil.disk_usage(_existing(folder))
        return free < min(_TO_START, total)

    for stage in _abandoned_near(folder) if is_full() else ():
        for file in stage.glob("*.mdb"):
            if is_full():
                file.unlink(missing_ok=True)


def require_room(folder: Path, size: float, by_encoding: Mapping[str, float] | None = None) -> None:
    """Make room for what will be written, or refuse it and delete nothing.

    Abandoned stages go only if room is short, and the caller has taken what it wants of them.
    `by_encoding` has what other encodings would take.
    """
    total, _, unused = shutil.disk_usage(folder)
    stages = _abandoned_near(folder)
    free = unused + _held_by(stages)
    if size <= free or not total:  # Some network file systems report no size.
        for stage in stages if total else ():
            if shutil.disk_usage(folder)[2] < size * _MARGIN + _NEARLY_FULL:
                shutil.rmtree(stage, ignore_errors=True)
        say(f"This needs about {megabytes(max(size, 1 << 20))} of disk.")
        return
    for_another = unused + _held_by({*stages, *staging.stages(folder)})
    others = "".join(
        f" --encoding {name} would need about {megabytes(own)}."
        for name, own in (by_encoding or {}).items()
        if own * _MARGIN <= for_another
    )
    raise Failure(
        f"The store in {printable(folder)} needs about {megabytes(size)} more, and its disk has "
        f"{megabytes(free)} free. Make room, or choose a larger disk: with --store for a list, or "
        f"with XDG_CACHE_HOME for the cache.{others}"
    )


@contextlib.contextmanager
def explaining_failures(folder: Path) -> Iterator[None]:
    """LMDB's errors carry no number, so the cause is found by looking at the machine."""
    import lmdb

    try:
        yield
    except lmdb.MemoryError:
        raise shortages.Shortage(shortages.Resource.MEMORY) from None
    except (lmdb.Error, OSError) as error:
        if shortage := shortages.behind(error):
            raise shortage from None
        largest, free = resource.getrlimit(resource.RLIMIT_FSIZE)[0], shutil.disk_usage(folder).free
        if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
            cure = "Make the folder and its files writable, or pass another --store."
        elif 0 <= largest < free:
            cure = f"`ulimit -f` holds a file to {megabytes(largest)}. Raise it."
        else:
            cure = (
                f"The disk has {megabytes(free)} free. Make room, or pass another --store or "
                "--encoding jpeg."
            )
        raise Failure(
            f"The store in {printable(folder)} cannot be written: {printable(error)}. {cure} The "
            "next build goes on from here, and the previous store is whole."
        ) from None
