"""Which of the store's samples a dataset uses, from its `indices` and its `split`."""

from dataclasses import dataclass

import numpy as np

from loader_client import arguments
from loader_client.order import gaps
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import ALL_SPLITS, SPLITS, Gap
from loader_client.transport.session import Session


@dataclass(frozen=True)
class Selection:
    """The samples in use.

    Attributes:
        given: The indices as an array, or None without any.
        part: The store's numbers of the `count` samples in use, or None for all.
        gap: The first skipped row as a sampler would meet it, by its place among those in use.
    """

    given: np.ndarray | None
    part: np.ndarray | None
    count: int
    gap: Gap | None


def select(
    session: Session, indices: arguments.Indices | None, split: str | None, renumbers: bool
) -> Selection:
    """With `renumbers`, the user has said that numbers count without the skipped samples."""
    total, gap = session.greeting.count, None if renumbers else session.greeting.gap
    part = given = None
    if indices is not None:
        given = arguments.whole_numbers("indices", indices)
        gaps.check(gap, "indices holds", int(given.max(initial=-1)))
        part, gap = arguments.sample_numbers("indices", given, total), None
    column = None if split == ALL_SPLITS else session.column("split")
    if split in SPLITS:
        if column is None:
            raise LoaderError(
                "split needs a partition file, and this data has none. Join one with "
                'server_args=["--list", FILE], or pass indices.'
            )
        chosen = column == SPLITS.index(split)
        part = np.flatnonzero(chosen) if part is None else part[chosen[part]]
        gap = gap and Gap(int(part.searchsorted(gap.number)), gap.row)
    elif column is not None:
        _refuse_mixed(column if part is None else column[part], has_indices=part is not None)
    if part is not None and not len(part):
        raise LoaderError("split and indices leave no samples.")
    return Selection(given, part, total if part is None else len(part), gap)


def _refuse_mixed(column: np.ndarray, has_indices: bool) -> None:
    counts = {name: np.count_nonzero(column == at) for at, name in enumerate(SPLITS)}
    present = [name for name in SPLITS if counts[name]]
    if len(present) > 1:
        listed = ", ".join(f"{counts[name]} of {name}" for name in present)
        raise LoaderError(
            f"{'These indices have' if has_indices else 'This source has'} samples of several "
            f'splits: {listed}. Choose one, as in split="{present[0]}", or pass '
            f'split="{ALL_SPLITS}" to mix them.'
        )
