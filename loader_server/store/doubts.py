"""Warnings about labels that may not fit their images."""

from collections.abc import Mapping, Sequence

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import Schema
from loader_server.fields.kind import Doubt, Facts, LabelKind
from loader_server.fields.table import having, kind_of
from loader_server.sources.table import Table, location


def _share_inside(table: Table, schema: Schema, sizes: np.ndarray) -> np.ndarray:
    least = np.ones(len(sizes))
    for field, kind in having(schema, LabelKind):
        if (share := kind.share_inside(field, table.columns, sizes)) is not None:
            least = np.minimum(least, share)
    return least


def of_samples(
    table: Table,
    schema: Schema,
    sizes: np.ndarray,
    orientations: np.ndarray,
    facts: Mapping[str, Sequence[Facts]],
) -> list[str]:
    """One warning for each kind of doubt, which names its first sample."""
    is_rotated = (orientations > 4) & (sizes[:, 0] != sizes[:, 1])
    share, share_before = (_share_inside(table, schema, each) for each in (sizes, sizes[:, ::-1]))
    stated = sizes if table.stated_sizes is None else table.stated_sizes
    differs = (stated != sizes).any(axis=1) & stated.all(axis=1)
    fits_before = is_rotated & (
        (share < 1) & (share_before == 1) | (stated == sizes[:, ::-1]).all(axis=1)
    )
    doubts = [
        Doubt(
            fits_before,
            "is turned by its EXIF tag, and its labels fit the image before that turn. Labels "
            "must refer to the image as it is shown: turn them, or remove the tag",
        ),
        Doubt(
            (share < 0.5) & ~fits_before,
            "has labels that lie mostly outside it. Look for swapped axes or another size of image",
        ),
        Doubt(
            differs & ~fits_before,
            "is not of the size that the annotation states. Check for a resize",
        ),
    ]
    for field in schema:
        doubts += kind_of(field).doubts(field, table.columns, facts.get(field.name, ()))
    notes = []
    for samples, text in doubts:
        if samples.any():
            row, others = int(samples.argmax()), int(samples.sum()) - 1
            where, more = location(table.file, int(table.lines[row])), f" ({others} more like it)"
            notes.append(f"{where}: {printable(table.paths[row])} {text}{more if others else ''}.")
    return notes
