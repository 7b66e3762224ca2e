"""Warnings about labels that may not fit their images."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import Schema
from loader_server.fields import objects
from loader_server.fields.kind import SIZES, Doubt, Facts, LabelKind
from loader_server.fields.table import having, kind_of
from loader_server.sources.table import Problem, Table, location


def _share_inside(table: Table, schema: Schema, sizes: np.ndarray) -> np.ndarray:
    least = np.ones(len(sizes)) if table.boxes is None else objects.share_inside(table.boxes, sizes)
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
    is_oblong = (orientations > 4) & (sizes[:, 0] != sizes[:, 1])
    share, share_before = (_share_inside(table, schema, each) for each in (sizes, sizes[:, ::-1]))
    stated = sizes * 0 if table.stated_sizes is None else table.stated_sizes
    differs = (stated != sizes).any(axis=1) & stated.all(axis=1)
    fits_before = is_oblong & (
        (share < 1) & (share_before == 1) | (stated == sizes[:, ::-1]).all(axis=1)
    )
    fits_after = is_oblong & ((share == 1) & (share_before < 1) | (stated == sizes).all(axis=1))
    is_located = any(kind.is_moved for _, kind in having(schema, LabelKind))
    is_located |= table.boxes is not None
    is_unclear = is_located and not (fits_before | fits_after).any()
    doubts = [
        Doubt(
            fits_before,
            "has an EXIF rotation, which is applied, and its labels fit the image only without it",
            "exif=apply",
        ),
        Doubt(
            (orientations > 1) & is_unclear,
            "has an EXIF rotation, and nothing tells whether it was labelled with that or without. "
            "Its labels are read as those of the rotated image",
            "exif=apply",
        ),
        Doubt(
            (share < 0.5) & ~fits_before,
            "has labels that lie mostly outside it. Look for swapped axes, another size of image, "
            "or boxes that need --assume box=cxcywh. They are read as its pixels",
            "coordinates=pixels",
            "percent, or correct the file",
        ),
        Doubt(
            differs & ~fits_before,
            "is not of the size that the annotation states. Check for a resize. Its labels are "
            "read as its own pixels",
            "coordinates=pixels",
            "fractions, once you have divided them by the stated size",
        ),
    ]
    for field in schema:
        columns = table.columns | {SIZES: sizes}
        doubts += kind_of(field).doubts(field, columns, facts.get(field.name, ()))
    doubts += [] if table.boxes is None else objects.doubts(table.boxes, sizes)
    notes = []
    for samples, text, assumed, other in doubts:
        name, _, value = assumed.partition("=")
        if samples.any() and not table.assumed.get(name):
            row, others = int(samples.argmax()), int(samples.sum()) - 1
            where, more = location(table.file, int(table.lines[row])), f" ({others} more like it)"
            note = f"{where}: {printable(table.paths[row])}{more * bool(others)} {text}."
            notes.append(f"{note} {table.assumed.advice(name, value, other)}" if name else note)
    return notes


def of_problems(skipped: Sequence[Problem], dropped: Sequence[Problem]) -> list[str]:
    """One warning for all skipped samples, and one for all dropped boxes."""
    samples = "1 sample is" if len(skipped) == 1 else f"{len(skipped)} samples are"
    boxes = "1 box is" if len(dropped) == 1 else f"{len(dropped)} boxes are"
    said = (f"{samples} skipped", skipped), (f"{boxes} dropped from images that stay", dropped)
    return [
        f"{fate}. `loader-server check` names each bad one.{_first_of_each_cause(problems)}"
        for fate, problems in said
        if problems
    ]


def _first_of_each_cause(problems: Sequence[Problem]) -> str:
    counts = Counter(each.cause for each in problems)
    firsts = {each.cause: each for each in reversed(problems)}
    return "".join(
        f"\n  {firsts[cause]} ({count} in all)" for cause, count in counts.most_common(8)
    )
