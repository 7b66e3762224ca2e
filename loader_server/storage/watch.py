"""Record what a store was built from, so that a change to any of it makes the store stale."""

import contextlib
import os
import re

import xxhash

from loader_client.protocol.urls import public, scheme_of
from loader_server.storage import objects, secrets, tree
from loader_server.storage.remote import Denied

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".avif", ".heic", ".heif", ".hif", ".mpo"),
    *(".apng", ".jp2", ".j2k", ".jpf", ".jpx"),
)
_OF_ONE_SAMPLE = (*IMAGE_SUFFIXES, ".txt", ".pts", ".xml", ".json", ".npy")
# These hold neither images nor labels: documents, checksums, code, checkpoints, logs and videos.
_ASIDE = re.compile(
    r"(readme|events\.out\.).*|dataset_infos?\.json|thumbs\.db|makefile|dockerfile"
    r"|(licen[cs]e|copying|citation|notice|changelog|requirements|(md5|sha\d+|check)sums?)(\.txt)?"
    r"|.*(~|\.(md|rst|pdf|html?|bib|url|ini|md5|sha\d+|py|pyc|ipynb|sh|pt|pth|ckpt|safetensors|onnx"
    r"|log|out|err|cache|lock|tmp|bak|dvc|mp4|mov|avi|mkv|aae|identifier))",
    re.IGNORECASE | re.DOTALL,
)
# This stands for the version of a file in an archive, as the archive's own version covers it.
COVERED = 1


def stamp(path: str) -> int:
    """Return a number that changes with a file's size or times or a folder's names, or 0 for none.

    An archive is not opened: it covers all that may lie in it.
    """
    if container := tree.container_of(path):
        return container[1].version if container[0] == tree.normal(path) else COVERED
    try:
        seen = objects.probe(tree.normal(path) if scheme_of(path) else path)
        if seen and seen.is_folder:
            # A folder's own times would change with each checkpoint that is saved there.
            shown = (x for x in tree.entries(path).items() if not is_hidden(*x))
            names = sorted(name for name, is_folder in shown if is_folder or not is_aside(name))
            return xxhash.xxh3_64_intdigest(os.fsencode("/".join(names)))
    except (OSError, ValueError):
        return 0
    return seen.version if seen else 0


def is_unchanged(path: str, then: int) -> bool:
    """Return whether its stamp is still `then`. A file that we may not see counts as changed."""
    try:
        return stamp(path) == then
    except (Denied, secrets.UnknownQuery):
        return False


def is_array(name: str) -> bool:
    return name.lower().endswith(".npy")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_aside(name: str) -> bool:
    """Return whether a file's name tells that it holds neither an image nor labels."""
    return not is_image(name) and bool(_ASIDE.fullmatch(name))


def is_hidden(name: str, is_folder: bool = False) -> bool:
    """Return whether a dot hides this name. It hides no image, nor an image's label file."""
    is_data = not is_folder and name.lower().endswith(_OF_ONE_SAMPLE)
    return name.startswith("._" if is_data else ".") or name == "__MACOSX"


class Watch:
    """The stamps of paths. Add a file before reading it, so that an edit in between counts."""

    def __init__(self) -> None:
        self.stamps: dict[str, int] = {}

    def add(self, path: str) -> bool:
        """Stamp a path, and return whether it exists."""
        container = tree.container_of(path)
        watched = container[0] if container else path
        if watched not in self.stamps:
            self.stamps[watched] = stamp(watched)
        return tree.exists(path) if container else bool(self.stamps[path])

    def versions(self) -> dict[bytes, int]:
        """Return the stamps by reference.

        A name that no file has will never change, such as a URL that was joined to a folder.
        """
        found = {}
        for path, version in self.stamps.items():
            name = path.split("/", 3)[-1] if scheme_of(path) else path
            with contextlib.suppress(UnicodeError):
                if "\0" not in path and (version or public(name) == name):
                    found[os.fsencode(path)] = version
        return found
