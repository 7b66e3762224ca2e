"""RetinaFace's labels: a line `# path`, and then a row for each face."""

import dataclasses
import re

import pyarrow as pa

from loader_server.problems import Problem
from loader_server.sources.reading.annotated import MISSING_POINT, corners_of
from loader_server.sources.reading.document import Document
from loader_server.sources.reading.notation import SUFFIX, numbers_in
from loader_server.sources.reading.objects import OBJECTS, ObjectColumn
from loader_server.sources.reading.rows import Hint, Request, Rows, rows_of

_IMAGE = re.compile(rf"""["']?#[\s,;"']*+(.*{SUFFIX})[\s,;"']*$""")
_OPENING = re.compile(rf"""^[ \t"]*+#.*{SUFFIX}[\s,;"']*\n[-+\d\s.,;"e]{{7,}}$""", re.MULTILINE)


def claims(request: Request, source: Document) -> bool:
    return bool(_OPENING.search(source.opening, 0, 1 << 16))


def read(request: Request, source: Document) -> Rows:
    objects, images, dropped = ObjectColumn(), {}, []
    for line, text in source.lines():
        if image := _IMAGE.match(text):
            images[line] = image[1]
        elif images and len(numbers := numbers_in(text)) in (4, 19, 20):
            box = corners_of(numbers[:4], "xywh")
            objects.add(len(images) - 1, source.path, line, box, points=_points(numbers))
        elif not text.startswith("#") and (images or numbers_in(text)):
            message = "a face needs a line '# path' above it, and 4 or 20 numbers. Correct it."
            dropped.append(Problem(source.path, line, "wrong number of fields", message))
    columns = {
        "image": pa.array(images.values(), pa.string()),
        OBJECTS: objects.finish(len(images)),
    }
    hints = {"image": Hint("image"), OBJECTS: Hint(OBJECTS, classes={0: "face"}, is_exploded=True)}
    rows = rows_of(source.path, "retinaface", columns, list(images), hints)
    return dataclasses.replace(rows, roots=[f"{request.root}/images"], dropped=dropped)


def _points(numbers: list[float]) -> list[float]:
    """Return the five points, of which one at -1 is missing. A flag follows each in the row."""
    points = zip(numbers[4:19:3], numbers[5:19:3], strict=True)
    return [x for point in points for x in (point if point != (-1, -1) else MISSING_POINT)]
