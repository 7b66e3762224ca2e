"""Expand globs and ranges such as `train-{000..127}.tar`, on this machine or at a URL."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import WEB, scheme_of
from loader_server.storage import objects, snapshot, tars, tree
from loader_server.storage.remote import Look

RANGE = re.compile(r"\{[^{}/]*(\.\.|,)[^{}]*\}")
_GLOB = re.compile(r"[*?\[]")
_MOST_NAMES, _THREADS = 100_000, 16


def is_pattern(word: str) -> bool:
    """Return whether this is a glob or a range, and not a file that has such a name."""
    is_glob = "*" in word if scheme_of(word) in WEB else _GLOB.search(word)
    return bool(RANGE.search(word) or is_glob) and not (
        os.path.exists(word) or tree.container_of(word.rpartition("/")[0])
    )


def expand(word: str) -> tuple[list[str], list[str]]:
    """Return the files that a pattern or a folder names, and those that have a further ending.

    A range keeps its order, and a glob or a folder is sorted and leaves out hidden files.
    """
    if not is_pattern(word):
        return _matches(word, ["**", "*"])
    import bracex

    try:
        patterns = bracex.expand(word, keep_escapes=True, limit=_MOST_NAMES)
    except bracex.ExpansionLimitException:
        raise LoaderError(
            f"{printable(word)} names more than {_MOST_NAMES} shards, the limit. Name fewer."
        ) from None
    found = [_glob(pattern) for pattern in dict.fromkeys(patterns)]
    return [x for paths, _ in found for x in paths], [x for _, longer in found for x in longer]


def look_at_all(paths: list[str]) -> dict[str, Look]:
    """Look at these files, each of which must exist."""
    with snapshot.Threads(_THREADS) as threads:
        looks = threads.map(_look_at, paths) if any(map(scheme_of, paths)) else map(_look_at, paths)
        return dict(zip(paths, looks, strict=True))


def _look_at(path: str) -> Look:
    if (seen := objects.look(path)) is None or seen.is_folder:
        cure = "Unpack it" if tree.container_of(path) else "Check the path, or correct the range"
        raise LoaderError(f"The shard {printable(path)} does not exist as a file. {cure}.")
    return seen


def _glob(pattern: str) -> tuple[list[str], list[str]]:
    if not (_GLOB.search(pattern) and is_pattern(pattern)):
        return [pattern], []
    if scheme_of(pattern) in WEB:
        raise LoaderError(
            f"{printable(pattern)}: a web server cannot be listed. Name the shards with a range, "
            "as in train-{000..127}.tar."
        )
    parts = pattern.split("/")
    start = next(index for index, part in enumerate(parts) if _GLOB.search(part))
    paths, longer = _matches("/".join(parts[:start]), parts[start:])
    if not paths and not longer:
        raise LoaderError(f"{printable(pattern)} matches no file. Check its folder and its name.")
    return paths, longer


def _matches(folder: str, parts: list[str]) -> tuple[list[str], list[str]]:
    names = {file: os.path.basename(file) for file in sorted(_walk(folder, parts))}
    shown = (file for file, name in names.items() if name[0] != ".")
    paths = [file for file in shown if fnmatch.fnmatchcase(names[file], parts[-1])]
    longer = f"{parts[-1]}[._]*"
    return paths, [x for x in names if fnmatch.fnmatchcase(names[x].removeprefix("."), longer)]


def _walk(folder: str, parts: list[str], above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield all files in the folders that `parts` match, but for their last.

    Unlike a library's glob, this fails on a folder that it cannot list.
    """
    part, *rest = parts
    if (real := tree.identity(folder or "/")) in above:  # A link leads back up.
        return
    tars.check_depth(folder, len(above))
    if part == "**" and rest:
        yield from _walk(folder, rest, above)
    entries = {}
    missing = contextlib.suppress(FileNotFoundError, NotADirectoryError)
    with objects.naming_unreadable(folder, "listed"), missing:
        entries = tree.entries(folder or "/")
    for name, is_folder in entries.items():
        if not is_folder and not rest:
            yield f"{folder}/{name}"
        # Spark's unfinished tries repeat the rows of its finished ones.
        if not is_folder or name[0] == "." or name == "_temporary":
            continue
        if part == "**":
            yield from _walk(f"{folder}/{name}", parts, above | {real})
        elif rest and fnmatch.fnmatchcase(name, part):
            yield from _walk(f"{folder}/{name}", rest)
