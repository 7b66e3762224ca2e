"""Refuse a source that has images or labels which no reader has read."""

import os
from collections.abc import Iterable

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading import foreign
from loader_server.sources.reading.document import UNUSUAL
from loader_server.sources.reading.folder import is_image
from loader_server.sources.reading.rows import Request
from loader_server.storage import archives, tree
from loader_server.storage.watch import is_aside

_LISTS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".parquet")


def refuse_unread(request: Request, paths: Iterable[str], format_name: str) -> None:
    """Raise if any of these files may matter, unless the user has named a format.

    The paths are whole, or start at the request's folder. `format_name` is the word of `--format`
    that reads the source without them.
    """
    if request.format:
        return
    files = (path if "://" in path else os.path.join(request.path, path) for path in paths)
    if not (unread := list(filter(_may_matter, files))):
        return
    file = min(unread, key=lambda path: (is_image(path), not path.endswith(_LISTS), path))
    if is_image(file):
        cause, other = "is in no sample", "For the loose images of a folder, pass --format images."
    elif name := foreign.name_of(file):
        cause, other = f"holds labels in a format that we don't read ({name})", UNUSUAL
    else:
        cause = "may hold labels or an image, and is not read"
        other = f"If it lists the images, give it as the source. {UNUSUAL}"
    raise LoaderError(
        f"{printable(file)} {cause}. Pass --format {format_name} to leave out such files "
        f"({len(unread)} in all). {other}"
    )


def _may_matter(file: str) -> bool:
    """An archive that was unpacked beside itself holds nothing new."""
    endings = (ending for ending in archives.ENDINGS if file.endswith(ending))
    is_unpacked = any(tree.is_folder(file.removesuffix(ending)) for ending in endings)
    return not is_unpacked and not is_aside(os.path.basename(file))
