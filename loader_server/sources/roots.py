"""Find the files that a list names."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources.table import Table, location

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_PROBE = 50


class FilesNotFound(LoaderError):
    """None of a list's files is under the root."""


def _under(root: str, path: str, drop: int | None) -> str:
    """With `drop`, an absolute path loses that many leading folders, and starts at the root."""
    if drop is not None and _ABSOLUTE.match(path):
        path = path.lstrip("/").split("/", drop)[-1]
    return path if path.startswith("/") else f"{root}/{path}"


def _best_drop(root: str, paths: list[str]) -> tuple[int, int | None]:
    """How many of the paths are found at best, and with which `drop`."""
    depth = max(
        (path.strip("/").count("/") + 1 for path in paths if _ABSOLUTE.match(path)), default=0
    )
    drops = [None, *range(min(depth, 32))]
    found = [sum(os.path.isfile(_under(root, path, drop)) for path in paths) for drop in drops]
    return max(found), drops[found.index(max(found))]


def _nearby(root: str) -> Iterator[str]:
    def inside(folder: str) -> list[str]:
        try:
            with os.scandir(folder) as scan:
                entries = itertools.islice(scan, 2000)
                return sorted(
                    each.path for each in entries if each.name[0] != "." and each.is_dir()
                )
        except OSError:
            return []

    parent = os.path.dirname(root)
    yield from (root, parent, os.path.dirname(parent))
    near = (inside(root) + inside(parent))[:100]
    yield from near
    for folder in near:
        yield from inside(folder)[:10]


def resolve(table: Table, root: str) -> None:
    """Add the references of each pixel field. Finding none of a field's files is one error."""
    for key, paths in {IMAGE: table.paths, **table.files}.items():
        probe = paths[:: len(paths) // _PROBE + 1]
        found, drop = _best_drop(root, probe)
        files = [_under(root, path, drop) for path in paths]
        if not found and not any(map(os.path.isfile, files)):
            raise FilesNotFound(_wrong_root(table, root, files[0], probe[:5]))
        table.references[key] = list(map(reference_to, files))
        if drop:
            table.notes.append(
                f"{printable(paths[0])} is read as {printable(files[0])}, and so on."
            )


def reference_to(path: str) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeError:
        # No file can have this name, so the reader will report it as missing.
        return path.encode(errors="backslashreplace")


def _wrong_root(table: Table, root: str, tried: str, probe: list[str]) -> str:
    folders = itertools.chain(_nearby(root), _nearby(os.path.dirname(table.file)))
    near = next((folder for folder in folders if _best_drop(folder, probe)[0]), None)
    advice = (
        f"They are there with --root {printable(shlex.quote(near))}"
        if near
        else "Pass --root DIR, the folder where the list's paths start."
    )
    where = location(table.file, int(table.lines[0]))
    return f"{where}: none of the {len(table)} images was found. Tried {printable(tried)}. {advice}"
