"""Datasets that are open together must give each class name the same number."""

import gc
import weakref
from collections.abc import Sequence

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LABELS, Schema

# Each open dataset's source, and its lists of classes: those of its boxes, then of its samples.
_OPEN = weakref.WeakKeyDictionary[object, tuple[str, list[Sequence[str]]]]()


def join(
    dataset: object, source: str, classes: Sequence[str], schema: Schema, is_given: bool
) -> None:
    """Note an open dataset. Unless its numbers were given, refuse it if another's differ."""
    label = schema.get("label") if schema.get(BOX_LABELS) else None
    lists = [list(classes), label.names if label else ()]
    if not is_given and _conflict(source, lists):
        gc.collect()  # A dataset that only a reference cycle keeps is not in use.
        if conflict := _conflict(source, lists):
            raise LoaderError(conflict)
    _OPEN[dataset] = source, lists


def leave(dataset: object) -> None:
    _OPEN.pop(dataset, None)


def _conflict(source: str, lists: list[Sequence[str]]) -> str | None:
    """Describe a name that another open dataset has too, and never under the same number."""
    for other, other_lists in list(_OPEN.values()):
        for ours, theirs in zip(lists, other_lists, strict=True):
            moved = set(theirs) - {a for a, b in zip(ours, theirs, strict=False) if a == b}
            for name in filter(moved.__contains__, ours):
                return (
                    f"The class '{printable(name, 80)}' is {ours.index(name)} in {source}, and "
                    f"{theirs.index(name)} in {other}, which is open too. Give both the "
                    'same numbers with server_args=["--classes", FILE], where FILE has a name on '
                    'each line, or read the one with fewer classes with ["--like", THE_OTHER]. '
                    "A finished store or a running server needs the flag where it is built, and "
                    "build_store takes classes=. If the two are unrelated, give this one --classes "
                    "with its own names, or close the other first."
                )
    return None
