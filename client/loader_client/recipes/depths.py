"""Refuse a recipe whose conversions would give other numbers than its library's on deep files.

A recipe is converted before its data is known, and as if that had 8 bits. So the conversion notes
the sorts of files on which it would be wrong, and the server's greeting tells which the data has.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, TypeAlias

from loader_client.ops import Op
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import AS_RGB, FRACTIONS, MIXED, UNBOUNDED, WIDE, Field
from loader_client.recipes import callables
from loader_client.recipes.conversion import Theirs
from loader_client.recipes.from_torchvision import by_type
from loader_client.recipes.report import Chain

_Change: TypeAlias = Literal["", "to_tensor", "scaled", "unscaled", "integers", "normalize", "user"]
_CHANGES: dict[str | None, _Change] = {
    "ToTensor": "to_tensor",
    "MaybeToTensor": "to_tensor",
    "ImageClassification": "scaled",
    "Normalize": "normalize",
    None: "user",
}
_SIGNED = "signed"


def _change_of(part: Theirs, is_native: bool) -> _Change:
    """Return what a transform does to the type and the scale of the pixels."""
    name = type(part).__name__ if isinstance(part, Op) else callables.stock_name(part)
    if name not in ("ToDtype", "ConvertImageDtype"):
        return _CHANGES.get(name, "")
    if (dtype := by_type(part.dtype, "torchvision.Image", "torch.Tensor")) is None:
        return ""
    if is_native and not dtype.is_floating_point:
        return "integers"
    return "scaled" if getattr(part, "scale", True) else "unscaled"


def misfits_of(items: Sequence[object], native_count: int) -> dict[str, str]:
    """Return the first transform that goes wrong on each sort of files: a reading, or "signed"."""
    misfits: dict[str, str] = {}
    changes: list[_Change] = []
    for index, item in enumerate(items):
        for part in callables.leaves_of(item):
            change, sorts = _change_of(part, index < native_count), list[str]()
            if change == "integers":  # Our ops keep all bits.
                sorts = [WIDE, MIXED, FRACTIONS, UNBOUNDED]
            elif change == "scaled" and set(changes) <= {"to_tensor"}:  # We never scale these.
                sorts = [_SIGNED]
            elif change in ("unscaled", "user") and changes[-1:] == ["to_tensor"]:
                # Our ToTensor scales 16 bits, and the library's leaves them as they are.
                sorts = [WIDE] if change == "user" else [WIDE, MIXED]
            misfits = dict.fromkeys(sorts, callables.name_of(part)) | misfits
            changes += [change] if change else []
    return misfits


def check(chain: Sequence[Op], schema: Iterable[Field], wanted: Collection[str] | None) -> None:
    """Refuse the chain if it goes wrong on one of the `wanted` pictures. None stands for all."""
    assert isinstance(chain, Chain)
    pictures = (field for field in schema if field.is_picture)
    for view, field in itertools.product(chain.views or [chain], pictures):
        name = view.misfits.get(field.reading) or (field.is_signed and view.misfits.get(_SIGNED))
        if not name or (wanted is not None and field.name not in wanted):
            continue
        cure = "Scale those with Normalize."
        if field.reading in (WIDE, MIXED):
            cure = f"With scale=True they run from 0 to 1. Or pass {AS_RGB} to read all as 8 bits."
        raise LoaderError(
            f"{printable(field.name, 60)} has more than 8 bits or a sign, so at {name} this recipe "
            "would have other numbers than in torchvision. In place of ToTensor and all other "
            "conversions, write v2.ToImage() and v2.ToDtype(torch.float32), which keep the files' "
            f"numbers. {cure}"
        )
