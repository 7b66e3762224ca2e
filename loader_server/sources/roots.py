"""Find the files that a list names."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_client.protocol.urls import is_url, scheme_of
from loader_server.sources.splits import split_in
from loader_server.sources.table import Table, location
from loader_server.sources.watch import IMAGE_SUFFIXES, Watch
from loader_server.storage import objects, secrets, tree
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


def usual_root(table: Table, root: Root, watch: Watch) -> Root:
    """The folder that has the table's images as its format is downloaded, or else `root`."""
    probe = table.paths[:: len(table) // _PROBE + 1]
    others = (tree.normal(f"{root.folder}/{folder}") for folder in table.usual_roots)
    for each in (root, *(Root(folder, watch) for folder in others)):
        if each.best_drop(probe)[0] or any(map(each.with_endings, probe[:3])):
            return each
    return root


def resolve(table: Table, root: Root) -> Table:
    """Add the references of each pixel field. Finding none of a field's files is one error."""
    unclear: dict[int, str] = {}
    for key, paths in {IMAGE: table.paths, **table.files}.items():
        probe = paths[:: len(paths) // _PROBE + 1]
        found, drop = root.best_drop(probe)
        every = probe if scheme_of(root.folder) else paths
        if not found and not any(tree.is_file(root.file_of(path)) for path in every):
            if not any(map(root.with_endings, probe)):
                raise FilesNotFound(
                    _wrong_root(table, root, paths[0], probe[:: len(probe) // 5 + 1])
                )
            unclear |= _correct_endings(table, paths, root)
        table.references[key] = [reference_to(root.file_of(path, drop)) for path in paths]
        if drop:
            files = [root.file_of(path, drop) for path in paths]
            _check_distinct(table, paths, files)
            table.remarks.append(
                f"{printable(paths[0])} is read as {printable(files[0])}, and so on."
            )
    return table.without("several files of that name", unclear)


def _correct_endings(table: Table, paths: list[str], root: Root) -> dict[int, str]:
    """Give ids their files' endings, in place. Returns the faults of those that fit two files."""
    wanted, faults = (table.assumed.get("ending") or "").lower(), {}
    for row, path in enumerate(paths):
        files = root.with_endings(path)
        files = [file for file in files if file.lower().endswith(wanted)] or files
        if len(files) > 1:
            ending = os.path.splitext(files[0])[1]
            faults[row] = f"it could be {' or '.join(files)}. Pass --assume ending={ending}."
        elif files:
            paths[row] = files[0]
            is_other = not (files[0].lower().startswith(path.lower()) or path.startswith(files[0]))
            if is_other and "ending" not in table.assumed.all():
                where = location(table.file, int(table.lines[row]))
                doubt = f"{where}: {printable(path)} is missing, and {printable(files[0])} is read."
                ending = os.path.splitext(files[0])[1]
                table.assumed.settle("ending", ending, doubt, "ENDING, or another --root")
    return faults


def _check_distinct(table: Table, paths: list[str], files: list[str]) -> None:
    """Paths that have lost their leading folders must still name different files."""
    listed: dict[str, str] = {}
    for row, (path, file) in enumerate(zip(paths, files, strict=True)):
        if listed.setdefault(file, path) != path:
            table.notes.append(
                f"{location(table.file, int(table.lines[row]))}: {printable(path)} and "
                f"{printable(listed[file])} are both read as {printable(file)}. Pass the --root "
                "that holds both folders."
            )
            return


def reference_to(path: str) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeError:
        # No file can have this name, so the reader will report it as missing.
        return path.encode(errors="backslashreplace")


def _nearby(root: str) -> Iterator[str]:
    def inside(folder: str) -> list[str]:
        entries = _hints(folder).items()
        return sorted(os.path.join(folder, x) for x, is_one in entries if is_one and x[0] != ".")

    parent = os.path.dirname(root)
    if scheme_of(root):  # Each look is a request, and what lies above may be denied.
        yield from (root, *inside(root)[:10])
        return
    yield from (root, parent, os.path.dirname(parent))
    near = (inside(root) + inside(parent))[:100]
    yield from near
    for folder in near:
        yield from inside(folder)[:10]


def _without_prefix(path: str, root: str) -> tuple[str, str] | None:
    """The leading folders of a path that an export has left behind, and where the rest lies."""
    parts = path.split("/")
    for count, folder in itertools.product(range(1, min(len(parts), 12)), _nearby(root)):
        if tree.is_file(os.path.join(folder, *parts[count:])):
            return "/".join(parts[:count]) + "/", folder
    return None


def _holders(file: str, root: str, probe: list[str]) -> list[str]:
    """The nearby folders that have these files. `train` and `test` often have the same names."""
    counts = {}
    for folder in dict.fromkeys(itertools.chain(_nearby(root), _nearby(os.path.dirname(file)))):
        other = Root(folder, Watch())
        counts[folder] = other.best_drop([path + x for path in probe for x in _USUAL_ENDINGS])[0]
    most = max(counts.values())
    found = [folder for folder, count in counts.items() if 2 * count > most]
    found = [x for x in found if x.startswith(os.path.join(os.path.dirname(file), ""))] or found
    split = split_in(os.path.basename(file))
    alike = [x for x in found if split is not None and split_in(os.path.basename(x)) == split]
    return alike or found


def _root_advice(folders: list[str]) -> str:
    flags = " or ".join(f"--root {printable(shlex.quote(folder))}" for folder in folders[:4])
    if len(folders) == 1:
        return f"They are there with {flags}"
    return f"{len(folders)} folders have files of those names. Pass the right one, as in {flags}"


def _wrong_root(table: Table, root: Root, first: str, probe: list[str]) -> str:
    where = location(table.file, int(table.lines[0]))
    fault = f"{where}: none of the {len(table)} images was found."
    if root.lacks_host_of(first):
        host = printable(shlex.quote(origin_of(secrets.name_of(first))))
        return f"{fault} They are on another host. To fetch them, pass --root {host}"
    if scheme_of(root.folder):
        objects.look(root.file_of(first))  # It raises if the file is denied, and not missing.
    if stem_of(first) == first and (tail := _TAIL.search(first)):
        advice = f"Remove '{printable(tail[1])}' and its like from behind the files' endings."
    elif folders := _holders(table.file, root.folder, probe):
        advice = _root_advice(folders)
    elif found := _without_prefix(first, root.folder):
        advice = f"It is there without '{printable(found[0])}' in front. Remove that from the paths"
        is_root = found[1] == root.folder
        advice += "." if is_root else f", and pass --root {printable(shlex.quote(found[1]))}"
    else:
        advice = "Pass --root DIR, the folder where the list's paths start."
        if table.roles:
            advice += " If another column names them, pass --column NAME=image."
    return f"{fault} Tried {printable(root.file_of(first))}. {advice}"
