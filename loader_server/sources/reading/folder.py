"""A folder that is given as a source, as its readers see it."""

import functools
from collections.abc import Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading.rows import Request
from loader_server.storage import tars, tree
from loader_server.storage.watch import IMAGE_SUFFIXES, Watch


class NoImages(LoaderError):
    """A folder holds no images."""


class Folder:
    """It is listed once, when it is first asked. Hidden names and our stores are left out."""

    syntax = "folder"

    def __init__(self, request: Request) -> None:
        self.path, self._watch = request.path, request.watch

    @functools.cached_property
    def listing(self) -> dict[str, list[str]]:
        """The names of the files in each folder, in `ImageFolder`'s order, and then in this one.

        A key is a path from here with a slash behind it, or "" for this folder.
        """
        folders, names = entries(self.path, self._watch)
        above = frozenset([tree.identity(self.path)])
        inner = (pair for name in folders for pair in sorted(self._walk(name, above)))
        return {f"{folder}/": files for folder, files in inner} | {"": names}

    @functools.cached_property
    def files(self) -> list[str]:
        """The paths of all files from here, in the order of `listing`."""
        return [folder + name for folder, names in self.listing.items() for name in names]

    @functools.cached_property
    def images(self) -> list[str]:
        """Those of `files` that have an image's ending."""
        return list(filter(is_image, self.files))

    def _walk(self, inner: str, above: frozenset[str]) -> Iterator[tuple[str, list[str]]]:
        """Links are followed, unless they lead back to a folder above."""
        path = f"{self.path}/{inner}"
        if (real := tree.identity(path)) not in above:
            tars.check_depth(path, len(above))
            folders, names = entries(path, self._watch)
            yield inner, names
            for name in folders:
                yield from self._walk(f"{inner}/{name}", above | {real})


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: str, watch: Watch) -> tuple[list[str], list[str]]:
    """Return the sorted names of the visible folders in a folder, and those of its files."""
    watch.add(folder)
    try:
        found = tree.entries(folder)
    except OSError as error:
        raise LoaderError(f"{printable(folder)} cannot be listed: {error.strerror}.") from None
    names = sorted(name for name in found if name[0] != "." and name != "__MACOSX")
    folders = [name for name in names if found[name] and not _is_store(f"{folder}/{name}")]
    return folders, [name for name in names if not found[name]]


def _is_store(folder: str) -> bool:
    if not tree.is_here(folder):  # Three requests for each class would take long.
        return False
    if tree.exists(f"{folder}/manifest.json") and tree.is_folder(f"{folder}/shards"):
        return True
    return any(tree.exists(f"{folder}/loader-server.{end}") for end in ("store", "lock"))
