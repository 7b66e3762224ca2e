"""Find the files under a folder or a pattern, such as `train-{000..127}.tar`, here or at a URL.

Hidden names and our own stores are left out, and another tool's LMDB is refused.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import WEB, scheme_of
from loader_server.storage import archives, objects, snapshot, tree
from loader_server.storage.remote import Denied, Look
from loader_server.storage.watch import Watch, is_hidden

RANGE = re.compile(r"\{[^{}/]*(\.\.|,)[^{}]*\}")
_GLOB = re.compile(r"[*?\[]")
_MOST_NAMES, _THREADS = 100_000, 16
_LMDB_MAGIC = 0xBEEFC0DE.to_bytes(4, "little")


def listing(top: str, watch: Watch) -> dict[str, list[str]]:
    """Return the names of each folder's files, in `ImageFolder`'s order, and last the top's.

    A key is a path from the top with a slash behind it, or "" for the top itself. Links are
    followed, unless they lead back to a folder above.
    """

    def walk(inner: str, above: frozenset[str]) -> Iterator[tuple[str, list[str]]]:
        path = f"{top}/{inner}"
        if (real := tree.identity(path)) not in above:
            archives.check_depth(path, len(above))
            folders, names = entries(path, watch)
            yield inner, names
            for name in folders:
                yield from walk(f"{inner}/{name}", above | {real})

    folders, names = entries(top, watch)
    above = frozenset([tree.identity(top)])
    found = (pair for name in folders for pair in sorted(walk(name, above)))
    return {f"{folder}/": files for folder, files in found} | {"": names}


def entries(folder: str, watch: Watch) -> tuple[list[str], list[str]]:
    """Return the sorted names of the visible folders in a folder, and those of its files."""
    watch.add(folder)
    with objects.naming_unreadable(folder, "listed"):
        found = tree.entries(folder)
    names = sorted(name for name in found if not is_hidden(name, found[name]))
    folders = [name for name in names if found[name] and not _is_store(f"{folder}/{name}")]
    return folders, [name for name in names if not found[name]]


def _is_store(folder: str) -> bool:
    if not tree.is_here(folder):  # Three requests for each class would take long.
        return False
    if tree.exists(f"{folder}/manifest.json") and tree.is_folder(f"{folder}/shards"):
        return True
    return any(tree.exists(f"{folder}/loader-server.{end}") for end in ("store", "lock"))


def names_in(folder: str, may_be_denied: bool = False) -> dict[str, bool]:
    """Return a folder's entries, or none if it is missing."""
    try:
        return tree.entries(folder)
    except (OSError, ValueError, Denied) as error:
        if shortages.stated_by(error) or isinstance(error, Denied) and not may_be_denied:
            raise
        return {}


def nearby(folder: str) -> list[str]:
    """Return a bounded number of the folders above, beside and in this one."""

    def inside(parent: str) -> list[str]:
        names = (x for x, is_folder in names_in(parent, may_be_denied=True).items() if is_folder)
        return sorted(os.path.join(parent, name) for name in names if name[0] != ".")

    if scheme_of(folder):  # Each look is a request, and what lies above may be denied.
        return inside(folder)[:10]
    parent = os.path.dirname(folder)
    near = (inside(folder) + inside(parent))[:100]
    below = (inner for outer in near for inner in inside(outer)[:10])
    return [parent, os.path.dirname(parent), *near, *below]


def is_pattern(word: str) -> bool:
    """Return whether this is a glob or a range, and not a file that has such a name."""
    is_glob = "*" in word if scheme_of(word) in WEB else _GLOB.search(word)
    is_like = bool(RANGE.search(word) or is_glob)
    return is_like and not (os.path.exists(word) or tree.container_of(word.rpartition("/")[0]))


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
    names = {file: os.path.basename(file) for file in sorted(_files_under(folder, parts))}
    shown = (file for file, name in names.items() if name[0] != ".")
    paths = [file for file in shown if fnmatch.fnmatchcase(names[file], parts[-1])]
    longer = f"{parts[-1]}[._]*"
    return paths, [x for x in names if fnmatch.fnmatchcase(names[x].removeprefix("."), longer)]


def _files_under(
    folder: str, parts: list[str], above: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Yield all files in the folders that `parts` match, but for their last.

    Unlike a library's glob, this fails on a folder that it cannot list.
    """
    part, *rest = parts
    if (real := tree.identity(folder or "/")) in above:  # A link leads back up.
        return
    archives.check_depth(folder, len(above))
    if part == "**" and rest:
        yield from _files_under(folder, rest, above)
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
            yield from _files_under(f"{folder}/{name}", parts, above | {real})
        elif rest and fnmatch.fnmatchcase(name, part):
            yield from _files_under(f"{folder}/{name}", rest)


def foreign_lmdb(path: str) -> LoaderError:
    return LoaderError(
        f"{printable(path)} is an LMDB that another tool wrote, or a cut copy of a store. It is "
        "left as it is. Copy the store again, or give that tool's reader to build_store once:"
        "\n  from loader_server import build_store"
        '\n  build_store(YourLmdbDataset(...), "data.store")  # (image, label) pairs or dicts'
        '\n  ZmqDataset("data.store", ...)'
    )


def refuse_lmdb(path: str) -> None:
    """Raise if this file or folder, which was given as a list, is an LMDB."""
    file = path if tree.is_file(path) else f"{path}/data.mdb"
    try:
        if not tree.is_file(file) or tree.read(file, 20)[16:] != _LMDB_MAGIC:
            return
    except OSError:  # Its reader will say why it cannot be read.
        return
    folder = os.path.dirname(file)
    if tree.exists(f"{folder}/loader-server.store"):
        raise LoaderError(f"{printable(folder)} is a store. Give it as --store, not as --list.")
    raise foreign_lmdb(path)
