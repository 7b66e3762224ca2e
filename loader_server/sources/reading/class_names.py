"""Read the names that `--classes` gives, in the order of their numbers."""

import re

from loader_client.protocol.errors import LoaderError
from loader_server.problems import as_utf8, location
from loader_server.sources.reading import notation, yolo_yaml
from loader_server.sources.reading.rows import Request
from loader_server.storage import tree, walk
from loader_server.storage.watch import Watch

_MOST_CLASSES = 1 << 20


def read_class_names(path: str, watch: Watch) -> list[str] | None:
    """Return the names, or None if the file is a list of images, which is read as a source."""
    request = Request(path, path, watch=watch)
    if tree.is_folder(path):
        return list(map(as_utf8, walk.entries(path, watch)[0]))
    if path.lower().endswith(yolo_yaml.ENDINGS):
        named = yolo_yaml.load(request, path).classes
        count = max(named, default=-1) + 1
        return [named.get(x, str(x)) for x in range(count if count <= _MOST_CLASSES else 0)]
    lines = request.lines_in(path)
    if any(notation.PATH_END.search(line) for _, line in lines[:20]):
        return None
    numbers: dict[str, int] = {}
    for number, line in lines:
        name = re.sub(r"""^(["'])(.+)\1$""", r"\2", line.rstrip(",;"))
        if numbers.setdefault(name, number) != number:
            raise LoaderError(f"{location(path, number)}: this class is named twice.")
    return list(numbers)
