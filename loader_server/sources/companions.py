"""Find each image's own label file by its folder's listing, so that any letter case is found."""

import functools
import os
from collections.abc import Iterator

from loader_server.sources.paths import names_in, stem_of
from loader_server.storage.watch import Watch

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")


class Companions:
    """Files with one of the `endings`, of which the first wins.

    They lie beside the images, or in one of the `folders` in the place of a folder of images.
    """

    def __init__(
        self, endings: tuple[str, ...], folders: tuple[str, ...] = (), watch: Watch | None = None
    ) -> None:
        self._endings, self._folders, self._watch = endings, folders, watch
        self.folders_for = functools.cache(lambda folder: list(self._folders_for(folder)))
        self.files_in = functools.cache(self._files_in)

    def _folders_for(self, folder: str) -> Iterator[str]:
        """`labels/train` for `images/train`, and then the images' own."""
        parts = folder.split("/")
        named = [at for at, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS]
        for at in named[::-1][:2]:
            above = "/".join(parts[:at])
            for name in self._folders:
                for spelled in (name, name.capitalize()):
                    yield "/".join([above, spelled, *parts[at + 1 :]])
        yield folder

    def _files_in(self, folder: str) -> dict[str, str]:
        """By their names without the ending."""
        if self._watch:
            self._watch.add(folder)
        names = [name for name in names_in(folder) if name[0] != "."]
        return {
            name[: -len(ending)]: os.path.join(folder, name)
            for ending in reversed(self._endings)
            for name in names
            if name.lower().endswith(ending)
        }

    def label_of(self, image: str) -> str | None:
        folder, name = os.path.split(image)
        # Some tools keep the image's ending: a.jpg.txt.
        stems = os.path.splitext(name)[0], name, stem_of(name)
        for files in map(self.files_in, self.folders_for(folder)):
            if found := next(filter(None, map(files.get, stems)), None):
                return found
        return None
