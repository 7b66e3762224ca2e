"""Find the files that a list names."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import is_url, scheme_of
from loader_server.problems import Fault, encoded_path
from loader_server.sources.assumptions import assume_flag
from loader_server.storage import objects, secrets, tree, walk
from loader_server.storage.secrets import origin_of
from loader_server.storage.watch import IMAGE_SUFFIXES, Watch

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_PROBE = 50
# It stands for a URL of another host. No file can have this name.
ELSEWHERE = "\0elsewhere"


class FilesNotFound(LoaderError):
    """None of a list's files is under the root."""


@dataclass(frozen=True)
class Resolved:
    """A column's paths with any ending that was added, and where their files are, by row."""

    names: list[str]
    files: list[bytes]
    faults: dict[int, Fault]
    remarks: list[str]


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
            for other in sorted(walk.hints(inside)):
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


def resolve(
    listed: Sequence[str],
    folders: Sequence[str],
    where: str,
    assumed: Mapping[str, str],
    watch: Watch,
) -> Resolved:
    """Find a column's files in the first of the folders that has some. "" names no file."""
    names, faults, remarks = list(listed), {}, []
    present = names if all(names) else list(filter(None, names))
    probe = present[:: len(present) // _PROBE + 1]
    root, *others = (Root(folder, watch) for folder in folders)
    if others:
        root = next((other for other in (root, *others) if other.count(probe)), root)
    found, drop = root.best_drop(probe)
    further = () if found or scheme_of(root.folder) else present
    if present and not found and not any(tree.is_file(root.file_of(path)) for path in further):
        if not any(map(root.with_endings, probe)):
            fault = f"{where}: none of the {len(present)} images was found."
            raise FilesNotFound(f"{fault} {_advice_on_root(root, probe)}")
        faults = _mend_endings(names, root, where, assumed.get("ending", ""))
    files = [encoded_path(root.file_of(name, drop)) if name else b"" for name in names]
    if drop:
        _check_distinct(names, files, where)
        first = printable(root.file_of(present[0], drop))
        remarks.append(f"{printable(present[0])} is read as {first}, and so on.")
    return Resolved(names, files, faults, remarks)


def _mend_endings(names: list[str], root: Root, where: str, wanted: str) -> dict[int, Fault]:
    """Give the names their files' endings, in place. Return the faults of those that fit two."""
    faults = {}
    for row, name in enumerate(names):
        files = root.with_endings(name) if name else []
        if not (files := [x for x in files if x.lower().endswith(wanted.lower())] or files):
            continue
        found = files[0]
        if len(files) == 1 and (wanted or name.lower() in found.lower() or found in name):
            names[row] = found
            continue
        flag = assume_flag("ending", os.path.splitext(found)[1])
        message = f"it could be {' or '.join(files)}. Pass {flag}."
        if len(files) == 1:
            raise LoaderError(f"{where}: {printable(name)} is missing, and {printable(message)}")
        faults[row] = "several files of that name", message
    return faults


def _check_distinct(names: list[str], files: list[bytes], where: str) -> None:
    """Refuse paths that name the same file once they have lost their leading folders."""
    seen: dict[bytes, str] = {}
    for name, file in zip(names, files, strict=True):
        if seen.setdefault(file, name) != name:
            raise LoaderError(
                f"{where}: {printable(name)} and {printable(seen[file])} would both be read as "
                f"{printable(os.fsdecode(file))}. Pass the --root that holds both folders."
            )


def _advice_on_root(root: Root, probe: list[str]) -> str:
    if root.lacks_host_of(probe[0]):
        host = printable(shlex.quote(origin_of(secrets.name_of(probe[0]))))
        return f"They are on another host. To fetch them, pass --root {host}"
    if scheme_of(root.folder):
        objects.look(root.file_of(probe[0]))  # It raises if the file is denied, and not missing.
    some = probe[:: len(probe) // 5 + 1]
    counts = {folder: Root(folder, Watch()).count(some) for folder in walk.nearby(root.folder)}
    # `train` and `test` often have files of the same names, so each good folder is offered.
    folders = [folder for folder, count in counts.items() if 2 * count > max(counts.values())]
    flags = " or ".join(f"--root {printable(shlex.quote(folder))}" for folder in folders[:4])
    usual = "Pass --root DIR, the folder where the paths start, or --column NAME=image."
    advice = f"They are there with {flags}" if flags else usual
    return f"Tried {printable(root.file_of(probe[0]))}. {advice}"


def clean_path(path: str) -> str:
    return path.strip().replace("\\", "/")
