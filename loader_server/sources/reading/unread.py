"""Refuse a source that has images or labels which no reader has read."""

import os
from collections.abc import Iterable

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading import foreign
from loader_server.sources.reading.document import UNUSUAL
from loader_server.sources.reading.rows import Request
from loader_server.storage.watch import is_aside, is_image


def _may_matter(name: str) -> bool:
    return is_image(name) or not (is_aside(name) or name.startswith("."))


def refuse_unread(request: Request, paths: Iterable[str], format_name: str) -> None:
    """Raise if any of these files may matter, unless the user has named a format.

    The paths are whole, or start at the request's folder. `format_name` waives them.
    """
    files = (path if "://" in path else os.path.join(request.path, path) for path in paths)
    if request.format or not (unread := [x for x in files if _may_matter(os.path.basename(x))]):
        return
    file = min(unread, key=lambda path: (is_image(path), not path.endswith(".csv"), path))
    waiver = f"Pass --format {format_name} to leave out such files ({len(unread)} in all)"
    if format_name == "folder":
        waiver += ", and take the folders' names for classes"
    if is_image(file):
        cause, advice = "is in no sample", f"{waiver}. For loose images, pass --format images."
    elif name := foreign.name_of(file):
        cause, advice = f"is {name}", f"Export the labels as COCO, YOLO or VOC. {waiver}."
    else:
        cause = "may hold labels or an image"
        advice = f"If it lists the images, give it as the source. {waiver}."
    raise LoaderError(f"{printable(file)} {cause}, and is not read. {advice} {UNUSUAL}")
