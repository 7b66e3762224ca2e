"""Find the files that a list names."""

import os
import re

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.urls import is_url, scheme_of
from loader_server.sources.watch import IMAGE_SUFFIXES, Watch
from loader_server.storage import secrets, tree
from loader_server.storage.asking import Denied
from loader_server.storage.secrets import origin_of

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
# `a.jpg#0` or `a.jpg?raw=1`.
_TAIL = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})([^\w./][^/]*)$", re.IGNORECASE)
_PROBE = 50
# It stands for a URL of another host. No file can have this name.
ELSEWHERE = "\0elsewhere"
_USUAL_ENDINGS = ("", ".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif", ".tiff", ".bmp", ".webp")


class FilesNotFound(LoaderError):
    """None of a list's files is under the root."""


def stem_of(path: str) -> str:
    """Without its image endings, of which there may be two."""
    while path.lower().endswith(IMAGE_SUFFIXES):
        path = path.rpartition(".")[0]
    return path


class Root:
    """The folder where a list's paths start. What it is asked about is watched."""

    def __init__(self, folder: str, watch: Watch) -> None:
        self.folder, self._watch = folder, watch
        self._origin = origin_of(folder) if scheme_of(folder) else ""
        self._listings: dict[str, dict[str, list[str]]] = {}

    def file_of(self, path: str, drop: int | None = None) -> str:
        """With `drop`, an absolute path loses that many leading folders, and starts here."""
        if ":/" in path:
            if is_url(path):
                return ELSEWHERE if self.lacks_host_of(path) else secrets.admit_row(path)
            path = secrets.name_of(path)
        if drop is not None and _ABSOLUTE.match(path):
            path = path.lstrip("/").split("/", drop)[-1]
        if self._origin:  # A list at a URL never names a file of this machine, or of another host.
            return tree.normal(f"{self.folder}/{path}")
        return path if path.startswith("/") else f"{self.folder}/{path}"

    def lacks_host_of(self, path: str) -> bool:
        """Return whether this is a URL of another host, which is never asked."""
        is_ours = self._origin and is_url(path) and origin_of(secrets.name_of(path)) == self._origin
        return is_url(path) and not is_ours

    def has(self, path: str) -> bool:
        self._watch.add(file := self.file_of(path))
        return tree.is_file(file)

    def with_endings(self, path: str) -> list[str]:
        """The images whose names differ from this one only in their endings."""
        folder, slash, name = path.rpartition("/")
        if (listing := self._listings.get(folder + slash)) is None:
            listing = self._listings[folder + slash] = {}
            self._watch.add(inside := self.file_of(folder + slash))
            for each in sorted(_hints(inside)):
                if (stem := stem_of(each)) != each:
                    listing.setdefault(stem, []).append(each)
        return [folder + slash + each for each in listing.get(stem_of(name), ())]

    def knows(self, path: str) -> bool:
        return self.has(path) or bool(self.with_endings(path))

    def best_drop(self, paths: list[str]) -> tuple[int, int | None]:
        """How many of the paths are found at best, and with which `drop`."""
        depth = max(
            (path.strip("/").count("/") + 1 for path in paths if _ABSOLUTE.match(path)), default=0
        )
        drops = [None, *range(min(depth, 32))]
        found = [sum(tree.is_file(self.file_of(path, drop)) for path in paths) for drop in drops]
        return max(found), drops[found.index(max(found))]


def _entries(folder: str) -> dict[str, bool]:
    try:
        return tree.entries(folder)
    except (OSError, ValueError) as error:
        if shortages.stated_by(error):
            raise
        return {}


def _hints(folder: str) -> dict[str, bool]:
    """Return a folder's entries for mending paths, which needs no right to list it."""
    try:
        return _entries(folder)
    except Denied:
        return {}


def names_in(folder: str) -> list[str]:
    return list(_entries(folder))


def reference_to(path: str) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeError:
        # No file can have this name, so the reader will report it as missing.
        return path.encode(errors="backslashreplace")


def clean_path(path: str) -> str:
    return path.strip().replace("\\", "/")
