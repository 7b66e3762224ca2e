"""Datasets that are open together must give each class name the same number."""

import gc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LABELS, Schema


@dataclass(frozen=True)
class _Numbering:
    """`of_images` has the samples' own classes, where `classes` are those of their boxes."""

    source: str
    classes: Sequence[str]
    of_images: Sequence[str]


_OPEN: weakref.WeakKeyDictionary[object, _Numbering] = weakref.WeakKeyDictionary()


def join(
    dataset: object, source: str, classes: Sequence[str], schema: Schema, is_given: bool
) -> None:
    """Note an open dataset. Unless its numbers were given, refuse it if another's differ."""
    label = schema.get("label") if schema.get(BOX_LABELS) else None
    own = _Numbering(source, list(classes), label.names if label else ())
    if not is_given and _conflict(own):
        gc.collect()  # A dataset that only a reference cycle keeps is not in use.
        if conflict := _conflict(own):
            raise LoaderError(conflict)
    _OPEN[dataset] = own


def leave(dataset: object) -> None:
    _OPEN.pop(dataset, None)


def _conflict(own: _Numbering) -> str | None:
    for other in list(_OPEN.values()):
        for ours, theirs in (own.classes, other.classes), (own.of_images, other.of_images):
            if (name := _first_moved(ours, theirs)) is not None:
                return (
                    f"The class '{printable(name, 80)}' is {ours.index(name)} in {own.source}, and "
                    f"{theirs.index(name)} in {other.source}, which is open too. Give both the "
                    'same numbers with server_args=["--classes", FILE], where FILE has a name on '
                    'each line, or read the one with fewer classes with ["--like", THE_OTHER]. '
                    "A finished store or a running server needs the flag where it is built, and "
                    "build_store takes classes=. If the two are unrelated, give this one --classes "
                    "with its own names, or close the other first."
                )
    return None


def _first_moved(ours: Sequence[str], theirs: Sequence[str]) -> str | None:
    """Return a name that both lists have, and never in the same place."""
    if ours == theirs:
        return None
    moved = set(theirs) - {name for name, other in zip(ours, theirs, strict=False) if name == other}
    return next((name for name in ours if name in moved), None)
