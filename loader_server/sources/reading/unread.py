"""Refuse a source that has images or labels which no reader has read."""

import os
from collections.abc import Iterable

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading import foreign
from loader_server.sources.reading.document import UNUSUAL
from loader_server.sources.reading.rows import Request
from loader_server.storage.watch import is_aside, is_image


def refuse_unread(request: Request, paths: Iterable[str], format_name: str) -> None:
    """Raise if any of these files may matter, unless the user has named a format.

    The paths are whole, or start at the request's folder. `format_name` waives them.
    """
    files = (path if "://" in path else os.path.join(request.path, path) for path in paths)
    if request.format or not (unread := [x for x in files if not is_aside(os.path.basename(x))]):
        return
    file = min(unread, key=lambda path: (is_image(path), not path.endswith(".csv"), path))
    cause, advice = "may hold labels or an image", "If it lists the images, give it as the source."
    if is_image(file):
        cause, advice = "is in no sample", "For a folder's loose images, pass --format images."
    elif name := foreign.name_of(file):
        cause, advice = f"is {name}", "Or export the labels as COCO, YOLO or VOC."
    raise LoaderError(
        f"{printable(file)} {cause}, and is not read. Pass --format {format_name} to leave out "
        f"such files ({len(unread)} in all). {advice} {UNUSUAL}"
    )
