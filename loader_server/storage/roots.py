"""Tell which file or URL a path leads to from a folder, and whether it is there."""

import re
from collections.abc import Sequence

from loader_client.protocol.urls import is_url, scheme_of
from loader_server.storage import secrets, tree, walk
from loader_server.storage.secrets import origin_of
from loader_server.storage.watch import IMAGE_SUFFIXES, Watch

# Darknet's `data/obj…` starts in that program's own folder, so it counts as absolute too.
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|data/obj[_/]")
# It stands for a URL of another host. No file can have this name.
ELSEWHERE = "\0elsewhere"


def stem_of(path: str) -> str:
    """Return the path without its image endings, of which there may be two."""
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
        """Return where a path leads. An absolute one loses `drop` folders, and starts here."""
        if ":/" in path:
            if is_url(path):
                return ELSEWHERE if self.lacks_host_of(path) else secrets.admit_row(path)
            path = secrets.name_of(path)
        if drop is not None and _ABSOLUTE.match(path):
            path = path.lstrip("/").split("/", drop)[-1]
        if self._origin:  # A list at a URL never names a file of this machine, or of another host.
            return tree.normal(f"{self.folder}/{path}")
        return path if path[:1] == "/" else f"{self.folder}/{path}"

    def lacks_host_of(self, path: str) -> bool:
        """Return whether this is a URL of another host, which is never asked."""
        is_ours = self._origin and is_url(path) and origin_of(secrets.name_of(path)) == self._origin
        return is_url(path) and not is_ours

    def with_endings(self, path: str) -> list[str]:
        """Return the images whose names differ from this one only in their endings."""
        folder, slash, name = path.rpartition("/")
        if (listing := self._listings.get(folder + slash)) is None:
            listing = self._listings[folder + slash] = {}
            self._watch.add(inside := self.file_of(folder + slash))
            for other in sorted(walk.names_in(inside, may_be_denied=True)):
                if (stem := stem_of(other)) != other:
                    listing.setdefault(stem, []).append(other)
        return [folder + slash + other for other in listing.get(stem_of(name), ())]

    def knows(self, path: str) -> bool:
        self._watch.add(file := self.file_of(path))
        return tree.is_file(file) or bool(self.with_endings(path))

    def best_drop(self, paths: Sequence[str]) -> tuple[int, int | None]:
        """Return how many of the paths are found at best, and with which `drop`."""
        depths = [path.strip("/").count("/") + 1 for path in paths if _ABSOLUTE.match(path)]
        drops = [None, *range(min(max(depths, default=0), 32))]
        found = [sum(tree.is_file(self.file_of(path, drop)) for path in paths) for drop in drops]
        return max(found), drops[found.index(max(found))]

    def count(self, paths: Sequence[str]) -> int:
        """Return how many of the paths are found, if need be with other endings."""
        return self.best_drop(paths)[0] or sum(bool(self.with_endings(path)) for path in paths)
