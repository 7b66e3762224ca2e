"""WIDER FACE's blocks of a path, a count and boxes."""

import dataclasses
import itertools
import os
import re

import pyarrow as pa

from loader_server.problems import Problem
from loader_server.sources.reading.annotated import corners_of
from loader_server.sources.reading.document import Document
from loader_server.sources.reading.notation import PATH, numbers_in
from loader_server.sources.reading.objects import OBJECTS, ObjectColumn
from loader_server.sources.reading.rows import Hint, Request, Rows, rows_of
from loader_server.storage.texts import data_lines

# After x, y, width and height come blur, expression, illumination, invalid, occlusion and pose.
_INVALID = 7
_AROUND = " \t,;\"'"


def claims(request: Request, source: Document) -> bool:
    """Return whether the first path stands alone, above a lone count."""
    texts = [text.strip(_AROUND) for _, text in data_lines(source.opening[:4096])]
    following = (below for text, below in itertools.pairwise(texts[:20]) if PATH.search(text))
    return next(following, "").isdigit()


def read(request: Request, source: Document) -> Rows:
    lines = [(line, text.strip(_AROUND)) for line, text in data_lines(source.text)]
    starts = [index for index, (_, text) in enumerate(lines) if PATH.search(text)]
    objects, faults, dropped = ObjectColumn(), {}, []
    for row, (start, stop) in enumerate(itertools.pairwise([*starts, len(lines)])):
        count, *faces = [(line, numbers_in(x)) for line, x in lines[start + 1 : stop]] or [(0, [])]
        # An image without faces has a row of zeros.
        faces = [face for face in faces if count[1] != [0] or any(face[1])]
        if count[1] != [len(faces)]:
            faults[row] = "wrong count", f"its count is not that of its {len(faces)} boxes."
            continue
        for line, numbers in faces:
            if len(numbers) < 4:
                message = "a box needs x, y, width and height as numbers. Correct it."
                dropped.append(Problem(source.path, line, "bad row", message))
                continue
            is_invalid = len(numbers) == 10 and numbers[_INVALID] == 1
            objects.add(row, source.path, line, corners_of(numbers[:4], "xywh"), "0", is_invalid)
    paths = pa.array([lines[start][1] for start in starts], pa.string())
    columns = {"image": paths, OBJECTS: objects.finish(len(starts))}
    hints = {"image": Hint("image"), OBJECTS: Hint(OBJECTS, classes={0: "face"})}
    rows = rows_of(source.path, "wider", columns, [lines[x][0] for x in starts], hints, faults)
    roots = ["images"]
    if part := re.search("train|val|test", os.path.basename(source.path)):
        roots += [f"../WIDER_{part[0]}/images", f"WIDER_{part[0]}/images"]
    return dataclasses.replace(rows, roots=[f"{request.root}/{x}" for x in roots], dropped=dropped)
