"""Find each image's label file by its folder's listing, so that any letter case is found."""

import functools
import os

from loader_server.storage.roots import stem_of
from loader_server.storage.walk import names_in
from loader_server.storage.watch import Watch, is_hidden

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")


class Companions:
    """The first of `endings` wins. The files lie in one of `folders`, or else beside the images."""

    def __init__(self, endings: tuple[str, ...], folders: tuple[str, ...], watch: Watch) -> None:
        self._endings, self._watch = endings, watch
        self._folders = [spelled for name in folders for spelled in (name, name.capitalize())]
        self.folders_for = functools.cache(self._folders_for)
        self.files_in = functools.cache(self._files_in)

    def _folders_for(self, folder: str) -> list[str]:
        """Return `labels/train` for `images/train`, and then the images' own folder."""
        parts = folder.split("/")
        named = [index for index, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS]
        others = ([*parts[:i], x, *parts[i + 1 :]] for i in named[::-1][:2] for x in self._folders)
        return [*map("/".join, others), folder]

    def _files_in(self, folder: str) -> dict[str, str]:
        """Return a folder's label files by their names without the ending."""
        self._watch.add(folder)
        names = [name for name in names_in(folder) if not is_hidden(name)]
        return {
            name[: -len(ending)]: os.path.join(folder, name)
            for ending in reversed(self._endings)
            for name in names
            if name.lower().endswith(ending)
        }

    def label_of(self, image: str) -> str | None:
        folder, _, name = image.rpartition("/")
        for files in filter(None, map(self.files_in, self.folders_for(folder))):
            # Some tools keep the image's ending: a.jpg.txt.
            for stem in os.path.splitext(name)[0], name, stem_of(name):
                if stem in files:
                    return files[stem]
        return None
