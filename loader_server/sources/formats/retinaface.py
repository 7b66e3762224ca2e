"""`retinaface`: a line `# path`, and then a row for each face."""

from typing import NamedTuple

import numpy as np

from loader_server.sources.collector import Collector
from loader_server.sources.rows import cells, notation
from loader_server.sources.rows.listing import IMAGE_END, Listing, split_path
from loader_server.sources.table import Problem, Table


class Block(NamedTuple):
    """An image's line and path, and each face's line and numbers. A bad row has None."""

    line: int
    path: str
    faces: list[tuple[int, list[float] | None]]


def is_retinaface(listing: Listing) -> bool:
    faces = sum(not IMAGE_END.search(row) for row in listing.probe)
    is_named = any(IMAGE_END.search(row) for _, row in listing.comments[:200])
    return is_named and faces > len(listing.probe) / 2


def blocks(listing: Listing) -> list[Block]:
    """The first has no path, and holds any numbers above the first `# path`."""
    found = [Block(0, "", [])]
    for line, row in sorted([*listing.comments, *listing.preamble, *listing.rows]):
        if row.lstrip().startswith("#"):
            if IMAGE_END.search(row):
                found.append(Block(line, split_path(row.lstrip("# \t,;"), last=True)[0], []))
            continue
        numbers, (_, path, faces) = cells.filled(row), found[-1]
        if path and len(numbers) in (4, 19, 20) and all(map(notation.is_number, numbers)):
            faces.append((line, [notation.number(each, "") for each in numbers]))
        elif numbers and (path or notation.is_number(numbers[0])):
            faces.append((line, None))
    return found


def misfit(file: str, line: int) -> Problem:
    message = "a face needs a line '# path' above it, and 4 or 20 numbers."
    return Problem(file, line, "wrong number of fields", message)


def read_retinaface(listing: Listing, is_told: bool) -> Table:
    found = Collector(listing.file, "retinaface")
    faces = [(line, path, values) for _, path, own in blocks(listing) for line, values in own]
    has_points = any(values and len(values) > 4 for *_, values in faces)
    for line, path, values in faces:
        if values is None:
            problem = misfit(listing.file, line)
            found.skip(line, problem.cause, problem.message)
            continue
        x, y, width, height = values[:4]
        labels = {"box": [x, y, x + width, y + height]}
        if has_points:
            triples = np.reshape(values[4:19] or [-1.0] * 15, (5, 3))
            labels["landmarks"] = triples[:, :2].ravel().tolist()
        found.add(line, path, labels)
    return found.finish(marks_missing=True)
