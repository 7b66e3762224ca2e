"""`retinaface`: a line `# path`, and then a row for each face."""

from collections.abc import Iterator

import numpy as np

from loader_server.sources import positions
from loader_server.sources.boxes import numbering
from loader_server.sources.boxes.gather import corners_of
from loader_server.sources.formats.objects import objects_of
from loader_server.sources.request import Request
from loader_server.sources.rows import cells, notation
from loader_server.sources.rows.listing import IMAGE_END, Listing, split_path
from loader_server.sources.table import Table


def is_retinaface(listing: Listing) -> bool:
    faces = sum(not IMAGE_END.search(row) for row in listing.probe)
    is_named = any(IMAGE_END.search(row) for _, row in listing.comments[:200])
    return is_named and faces > len(listing.probe) / 2


def read(request: Request, listing: Listing) -> Table:
    per_image = request.overrides.per_image
    found, faces, image = objects_of(listing.file, "retinaface", per_image), [], None
    for line, path, written in _rows(listing):
        if path:
            image = found.add_image(line, path)
        elif image is not None and _is_face(written):
            faces.append((image, line, [notation.number(each, "") for each in written]))
        elif image is not None or notation.is_number(written[0]):
            why = "a face needs a line '# path' above it, and 4 or 20 numbers."
            found.drop(image, line, "wrong number of fields", why)
    has_points = any(len(numbers) > 4 for *_, numbers in faces)
    for image, line, numbers in faces:
        points = _points(numbers) if has_points else None
        found.add(image, line, corners_of(numbers[:4], "xywh"), points=points)
    table = found.finish()
    table.usual_roots = ["images"]
    if per_image:
        numbering.declare(table, {"0": "face"})
    return table


def _rows(listing: Listing) -> Iterator[tuple[int, str, list[str]]]:
    """Each line that has a path, or else cells."""
    for line, row in sorted([*listing.comments, *listing.preamble, *listing.rows]):
        if not row.lstrip().startswith("#"):
            if written := cells.filled(row):
                yield line, "", written
        elif IMAGE_END.search(row):
            yield line, split_path(row.lstrip("# \t,;"), last=True)[0], []


def _is_face(written: list[str]) -> bool:
    return len(written) in (4, 19, 20) and all(map(notation.is_number, written))


def _points(numbers: list[float]) -> np.ndarray:
    return positions.missing_as_nan(np.reshape(numbers[4:19] or [np.nan] * 15, (5, 3))[:, :2])
