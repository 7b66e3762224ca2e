"""List all files under a folder, without hidden names and without our own stores."""

import os
from collections.abc import Iterator

from loader_client.protocol import shortages
from loader_client.protocol.urls import scheme_of
from loader_server.storage import objects, tars, tree
from loader_server.storage.remote import Denied
from loader_server.storage.watch import Watch, is_hidden


def listing(top: str, watch: Watch) -> dict[str, list[str]]:
    """Return the names of each folder's files, in `ImageFolder`'s order, and last the top's.

    A key is a path from the top with a slash behind it, or "" for the top itself. Links are
    followed, unless they lead back to a folder above.
    """

    def walk(inner: str, above: frozenset[str]) -> Iterator[tuple[str, list[str]]]:
        path = f"{top}/{inner}"
        if (real := tree.identity(path)) not in above:
            tars.check_depth(path, len(above))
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
