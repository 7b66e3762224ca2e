"""A folder that is given as a source, as its readers see it."""

import functools

from loader_client.protocol.errors import LoaderError
from loader_server.sources.reading.rows import Request
from loader_server.storage import walk
from loader_server.storage.watch import is_array, is_image


class NoImages(LoaderError):
    """A folder holds no images."""


class Folder:
    """It is listed once, when it is first asked. `files` and `images` are paths from here."""

    syntax = "folder"

    def __init__(self, request: Request) -> None:
        self.path, self._watch = request.path, request.watch

    @functools.cached_property
    def listing(self) -> dict[str, list[str]]:
        return walk.listing(self.path, self._watch)

    @functools.cached_property
    def files(self) -> list[str]:
        return [folder + name for folder, names in self.listing.items() for name in names]

    @functools.cached_property
    def images(self) -> list[str]:
        """Arrays count only where there are no other images, as beside those they are labels."""
        return list(filter(is_image, self.files)) or list(filter(is_array, self.files))
