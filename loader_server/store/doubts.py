"""Warnings about labels that may not fit their images."""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import Schema
from loader_server.fields import objects
from loader_server.fields.kind import SIZES, Doubt, LabelKind
from loader_server.fields.table import having
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.table import Problem, Table, location

_EXIF_UNCLEAR = (
    "has an EXIF rotation, and nothing tells whether it was labelled with that or without. Its "
    "labels are read as those of the rotated image"
)
_EXIF_SHOWN = "shows whether the set was labelled with its EXIF rotations"


class Raised(msgspec.Struct, array_like=True):
    """A `Doubt`, with the first sample that it holds for, and how many there are."""

    first: str
    count: int
    text: str
    assumed: str
    other: str


def _share_inside(table: Table, schema: Schema, sizes: np.ndarray) -> np.ndarray:
    least = np.ones(len(sizes)) if table.boxes is None else objects.share_inside(table.boxes, sizes)
    for field, kind in having(schema, LabelKind):
        if (share := kind.share_inside(field, table.columns, sizes)) is not None:
            least = np.minimum(least, share)
    return least


def sample_at(table: Table, row: int) -> str:
    return f"{location(table.file, int(table.lines[row]))}: {printable(table.paths[row])}"


def of_labels(
    table: Table, schema: Schema, sizes: np.ndarray, orientations: np.ndarray
) -> dict[str, Raised]:
    """The doubts that hold for some of these samples, by their texts."""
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
    doubts = [
        Doubt(
            fits_before,
            "has an EXIF rotation, which is applied, and its labels fit the image only without it",
            "exif=apply",
        ),
        Doubt((orientations > 1) & is_located, _EXIF_UNCLEAR, "exif=apply"),
        Doubt(fits_before | fits_after, _EXIF_SHOWN),
        Doubt(
            (share < 0.5) & ~fits_before,
            "has labels that lie mostly outside it. Look for swapped axes, another size of image, "
            "or boxes that need --assume box=cxcywh, xyxy or xywh. They are read as its pixels",
            "coordinates=pixels",
        ),
        Doubt(
            differs & ~fits_before,
            "is not of the size that the annotation states. Check for a resize. Its labels are "
            "read as its own pixels",
            "coordinates=pixels",
        ),
    ]
    for field, kind in having(schema, LabelKind):
        doubts += kind.doubts(field, table.columns | {SIZES: sizes}, ())
    doubts += [] if table.boxes is None else objects.doubts(table.boxes, sizes)
    return {
        text: Raised(sample_at(table, int(holds.argmax())), int(holds.sum()), text, assumed, "")
        for holds, text, assumed in doubts
        if holds.any()
    }


def still_open(raised: Mapping[str, Raised]) -> list[Raised]:
    """One sample that shows how the set was labelled speaks for all."""
    closed = (_EXIF_SHOWN, _EXIF_UNCLEAR) if _EXIF_SHOWN in raised else ()
    return [each for text, each in raised.items() if text not in closed]


def as_warnings(raised: Sequence[Raised], assumed: Assumptions) -> list[str]:
    """One for each doubt that no flag has settled, which names its first sample."""
    warnings = []
    for each in raised:
        name, _, value = each.assumed.partition("=")
        if not assumed.get(name):
            more = f" ({each.count - 1} more like it)" if each.count > 1 else ""
            note = f"{each.first}{more} {each.text}."
            warnings.append(f"{note} {assumed.advice(name, value, each.other)}" if name else note)
    return warnings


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
