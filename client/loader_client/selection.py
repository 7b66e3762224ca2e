"""Which of the store's samples a dataset uses, from its `indices`, `split` and `fields`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loader_client import arguments
from loader_client.order.permutations import check_gap
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import ALL_SPLITS, BLANK_IN, RENUMBER, SPLITS, Gap
from loader_client.session import Session


@dataclass(frozen=True)
class Selection:
    given: np.ndarray | None  # The user's `indices`.
    part: np.ndarray | None  # The store's numbers of the `count` samples in use, or None for all.
    count: int
    gap: Gap | None  # The first skipped row, by its place among the samples in use.


def take_renumber_flag(flags: Sequence[str]) -> tuple[list[str], bool]:
    """Return the flags without `--assume skipped=renumber`, and whether it was among them.

    The dataset heeds that flag itself, so it needs no other store and works with any source.
    """
    rest: list[str] = []
    for word in flags:
        if word == RENUMBER and rest[-1:] == ["--assume"]:
            rest.pop()
        elif word != f"--assume={RENUMBER}":
            rest.append(word)
    return rest, len(rest) < len(flags)


def select(
    session: Session, indices: arguments.Indices | None, split: str | None, renumbers: bool
) -> Selection:
    """Return the samples in use. With `renumbers`, numbers count without the skipped samples."""
    total, gap = session.greeting.count, None if renumbers else session.greeting.gap
    part = given = None
    if indices is not None:
        given = arguments.whole_numbers("indices", indices)
        check_gap(gap, "indices holds", int(given.max(initial=-1)))
        part, gap = arguments.sample_numbers("indices", given, total), None
    column = None if split == ALL_SPLITS else session.column("split")
    if split in SPLITS:
        if column is None:
            raise LoaderError(
                "split needs a partition file, and this data has none. Join one with "
                'server_args=["--list", FILE], or pass indices.'
            )
        chosen = column == SPLITS.index(split)
        if not chosen.any():
            present = ", ".join(name for code, name in enumerate(SPLITS) if code in column)
            raise LoaderError(f'This source has no split "{split}". It has: {present or "none"}.')
        part = np.flatnonzero(chosen) if part is None else part[chosen[part]]
        gap = gap and Gap(int(part.searchsorted(gap.number)), gap.row)
    if part is not None and not len(part):
        raise LoaderError("split and indices leave no samples.")
    if session.greeting.blanks:
        part, blank_gap = _without_blanks(session, part, has_indices=given is not None)
        if blank_gap and not renumbers and (gap is None or blank_gap.number < gap.number):
            gap = blank_gap
    if column is not None and split not in SPLITS:
        _refuse_mixed(column if part is None else column[part], has_indices=given is not None)
    return Selection(given, part, total if part is None else len(part), gap)


def _without_blanks(
    session: Session, part: np.ndarray | None, has_indices: bool
) -> tuple[np.ndarray, Gap | None]:
    """Return the samples that have no blank in a field of the batches, and the first gap."""
    part = np.arange(session.greeting.count) if part is None else part
    notes = session.greeting.blanks
    columns = {key: session.column(BLANK_IN + key) for key in notes}
    flags = {key: x[part] > 0 for key, x in columns.items() if x is not None and x[part].any()}
    if not flags:
        return part, None
    is_blank = np.any(list(flags.values()), axis=0)
    first, keys = int(is_blank.argmax()), " or ".join(map(printable, flags))
    key = next(key for key in flags if flags[key][first])
    cause = (
        f"sample {part[first]} has a blank in {printable(key)}. The source's first such blank is "
        f"at {printable(notes[key], 600)} To keep such samples, pass fields= without {keys}, "
        "and use no op that reads it."
    )
    if flags.keys() <= {"values", "attributes"}:
        cause += (
            " A blank number can be filled with --blank nan or --blank NUMBER: "
            'server_args=["--blank", "nan"] for a list, or blank= for build_store.'
        )
    if has_indices:
        raise LoaderError(f"indices cannot be served, as {cause}")
    if is_blank.all():
        raise LoaderError(f"No sample is left, as each has a blank in {keys}: {cause}")
    session.notices.add(
        f"{is_blank.sum()} of {len(part)} samples are left out for a blank in {keys}: {cause}"
    )
    session.notices.give()
    return part[~is_blank], Gap(first, cause)


def _refuse_mixed(column: np.ndarray, has_indices: bool) -> None:
    counts = {name: np.count_nonzero(column == code) for code, name in enumerate(SPLITS)}
    # Beside val or test, the samples without a split are most likely those to train on.
    counts["no split"] = np.count_nonzero((column < 0) & (counts["train"] == 0))
    present = [name for name in counts if counts[name]]
    if len(present) > 1:
        listed = ", ".join(f"{counts[name]} of {name}" for name in present)
        unmarked = " To choose those of no split, call them train in the source."
        raise LoaderError(
            f"{'These indices have' if has_indices else 'This source has'} samples of several "
            f'splits: {listed}. Choose one, as in split="{present[0]}", or pass '
            f'split="{ALL_SPLITS}" to mix them.' + (unmarked if "no split" in present else "")
        )
