"""What a store was built from, so that a change to any of it makes the store stale."""

import contextlib
import os
import stat

import xxhash

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
)
LABEL_SUFFIXES = (".txt", ".pts")
_WATCHED = (*IMAGE_SUFFIXES, *LABEL_SUFFIXES, ".xml")


def stamp(path: str) -> int:
    """A number that changes with a file's size or times, or a folder's names. 0 if missing."""
    try:
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            return xxhash.xxh3_64_intdigest(os.fsencode("/".join(_names(path))))
    except (OSError, ValueError):
        return 0
    return xxhash.xxh3_64_intdigest(
        b"%d %d %d" % (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    )


def _names(folder: str) -> list[str]:
    # Not the folder's own times: a checkpoint saved beside the images changes no sample.
    with os.scandir(folder) as entries:
        return sorted(
            entry.name
            for entry in entries
            if not entry.name.startswith(".")
            and (entry.name.lower().endswith(_WATCHED) or entry.is_dir())
        )


class Watch:
    """Stamps by path. Add a file before reading it: an edit in between then counts as one."""

    def __init__(self) -> None:
        self.stamps: dict[str, int] = {}

    def add(self, path: str) -> int:
        if path not in self.stamps:
            self.stamps[path] = stamp(path)
        return self.stamps[path]

    def versions(self) -> dict[bytes, int]:
        """The stamps by reference. A name that no file can have will never change."""
        found = {}
        for path, version in self.stamps.items():
            with contextlib.suppress(UnicodeError):
                if "\0" not in path:
                    found[os.fsencode(path)] = version
        return found
