"""Landmarks: the same number of points for each sample, each labelled or not."""

import numpy as np

from loader_client.protocol.fields import Field
from loader_server import kernels
from loader_server.fields.kind import Arrays, Geometry, LabelKind

LABELLED, VISIBLE = "labelled", "visible"


def _flags(name: str, field: Field) -> Field:
    return Field(name, "numbers", "bool", field.shape[:1])


class Points(LabelKind):
    name = "points"
    other_keys = (LABELLED, VISIBLE)
    is_moved = True

    def columns(self, field: Field) -> tuple[Field, ...]:
        return field, _flags(LABELLED, field)

    def outputs(self, field: Field) -> tuple[Field, ...]:
        return *self.columns(field), _flags(VISIBLE, field)

    def write(self, field: Field, columns: Arrays, geometry: Geometry, out: Arrays) -> None:
        given = columns[field.name], columns[LABELLED]
        kernels.frames.move_landmarks(
            *geometry, *given, out[field.name], out[LABELLED], out[VISIBLE]
        )

    def subjects(self, field: Field, columns: Arrays) -> np.ndarray:
        points, known = columns[field.name], columns[LABELLED][..., None]
        low, high = np.where(known, points, np.inf), np.where(known, points, -np.inf)
        return np.hstack([low.min(axis=1), high.max(axis=1)])
