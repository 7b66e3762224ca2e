"""Gather the objects of an annotation format, in any order, into one column for their images."""

import array
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from loader_server.fields.instances import Segmentation, encode
from loader_server.problems import as_utf8

OBJECTS = "objects"


class ObjectColumn:
    """The column has a list of structs for each image.

    A struct has `box`, `label`, `crowd` and `points`, and `mask` if any object has one. Its `file`
    and `line` are for messages, and its `number` rises in the order in which the objects were
    added, or is -1 for one that is never a sample of its own. The mapping drops bad boxes and
    masks, so a reader adds all that it can parse.
    """

    def __init__(self) -> None:
        self._labels: dict[str | None, int] = {}
        self._files: dict[str, int] = {}
        self._wholes, self._corners = array.array("q"), array.array("d")
        self._points = array.array("d")
        self._masks: list[bytes | None] = []

    def add(
        self,
        row: int,
        file: str,
        line: int,
        box: Sequence[float] | None,
        label: str | None = None,
        is_crowd: bool = False,
        points: Sequence[float] = (),
        is_sample: bool = True,
        mask: Segmentation | None = None,
    ) -> None:
        """Add an object of the image in this row.

        `box` is two corners on pixel edges. `label` is a name, or the digits of a number. `points`
        has an x and a y for each point, which are NaN for a missing one.
        """
        self._corners.extend(() if box is None else box)
        self._points.extend(points)
        self._masks.append(encode(mask) if mask else None)
        label_number = self._labels.setdefault(label, len(self._labels))
        file_number = self._files.setdefault(file, len(self._files))
        number = len(self._wholes) if is_sample and not is_crowd else -1
        self._wholes.extend(
            (row, box is not None, label_number, is_crowd, len(points), file_number, line, number)
        )

    def finish(self, row_count: int) -> pa.Array:
        wholes = np.frombuffer(self._wholes, np.int64).reshape(-1, 8)
        rows, has_box, labels, crowds, point_counts, files, lines, numbers = wholes.T
        corners, points = (pa.array(np.frombuffer(x)) for x in (self._corners, self._points))
        fields = {
            "box": _lists(4 * has_box, corners),
            "label": _texts(list(self._labels)).take(labels),
            "crowd": pa.array(crowds),
            "points": _lists(point_counts, points),
            "file": pa.DictionaryArray.from_arrays(files, _texts(list(self._files))),
            "line": pa.array(lines),
            "number": pa.array(numbers),
        }
        if any(self._masks):
            fields["mask"], self._masks = pa.array(self._masks, pa.large_binary()), []
        objects = pa.StructArray.from_arrays(list(fields.values()), list(fields))
        by_image = objects.take(rows.argsort(kind="stable"))
        return _lists(np.bincount(rows, minlength=row_count), by_image)


def _texts(texts: Sequence[str | None]) -> pa.Array:
    return pa.array([text and as_utf8(text) for text in texts], pa.string())


def _lists(counts: np.ndarray, items: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), items)
