"""Tell the samples' splits, from a column or from the path of the file that lists them."""

from collections.abc import Mapping, Sequence

import numpy as np

from loader_client.protocol.fields import SPLITS, TEXT
from loader_server.sources import column_names
from loader_server.sources.mapping.columns import Bound, Column, flags_for, having, unclear
from loader_server.sources.mapping.roles import Roles
from loader_server.sources.reading.notation import BLANKS, TRUTHS
from loader_server.sources.samples import Samples
from loader_server.sources.splits import are_splits, is_split, split_in, split_of

# Beside one of these words, a flag's `train` is no vehicle.
_OF_A_SPLIT = {"is", "in", "for", "flag", "set", "split"}


def give_split(roles: Roles) -> None:
    """Find the column of splits, and refuse flags that may stand for one."""
    for column in roles.free("text", "number"):
        is_called = column_names.names_split(column.name)
        if (is_called or holds_splits(column)) and not roles.having("split"):
            roles.give([column], "split", "its name or its cells say so")
    given = roles.having("split")
    if any(split_in(column.name) is None for column in given):
        return
    flags = [x for x in roles.free("truth", "number") if _may_be_split(x) and x.holds_only(0, 1)]
    if len({split_in(column.name) for column in given + flags}) > 1:
        cause = "may each tell a split. If so, write one column of train, val and test instead"
        raise unclear(flags or given, cause, "attributes")
    for column in flags:
        is_varied = len(column.distinct) > 1 or column.rows.is_shard
        if is_varied and not given and _OF_A_SPLIT.intersection(column_names.tokens(column.name)):
            fixes = [] if split_in(column.name) is None else ["split"]
            raise unclear([column], "may tell the split", *fixes, "attributes")


def _may_be_split(column: Column) -> bool:
    said = column_names.tokens(column.name)
    is_told = len(said) == 1 or not _OF_A_SPLIT.isdisjoint(said)
    return column_names.names_split(column.name) or is_told and split_in(column.name) is not None


def holds_splits(column: Column) -> bool:
    """Return whether its cells are splits, of which at least one is a plain word such as `val`."""
    first = [cell for cell in column.texts(20) if cell.lower() not in BLANKS]
    if first and all(split_in(cell) is None for cell in first):
        return False
    written = [cell for cell in column.distinct if cell.lower() not in BLANKS]
    if column_names.names_class(column.name):  # A train may be a class, but not the only one.
        return are_splits(written) and len(written) > 1
    found = [split_in(cell) for cell in written]
    has_several = len({*found} - {None}) > 1 and 2 * found.count(None) <= len(found)
    is_clear = are_splits(written) or has_several and not column.name.isdigit()
    return is_clear and any(map(is_split, written))


def splits_of(
    samples: Samples, bound: Sequence[Bound], assumed: Mapping[str, str]
) -> np.ndarray | None:
    """Return an index of `SPLITS` or -1 for each sample, or None if nothing tells any.

    A column wins over paths that all tell one split, as the hub calls all undivided data train.
    """
    named = bound[0].column.rows.named_splits
    by_path = np.array([named.get(file, -1) for file in samples.files]) if named else None
    for column, use in having(bound, "split"):
        splits = _written(samples, column, assumed.get("train"))
        if by_path is None or not use.has_rival:
            return splits
        differs = (splits != by_path) & (splits >= 0) & (by_path >= 0)
        if differs.any() and use.origin != "flag":
            row = int(differs.argmax())
            cause = f"hold another split than {SPLITS[by_path[row]]}, which the path tells"
            raise unclear([column], cause, "skip", "split", row=row)
        return np.where(splits < 0, by_path, splits)
    return by_path


def _written(samples: Samples, column: Column, train: str | None) -> np.ndarray:
    written, places = column.encoded
    # CUB has 1 for train and 0 for test.
    others = {"1": 0, "0": 2} if train == "1" else {}
    if train is None and (called := split_in(column.name)) is not None and column.holds_only(0, 1):
        # A flag such as `is_valid` or `is_train` is true for the split of its name.
        others = {"1": called, "0": 0 if called else 2}
    others |= {word: others[digit] for word, digit in TRUTHS.items() if others}
    cells = [cell.strip() for cell in written]
    found = [others.get(x.lower(), split_of(x) if x.isdigit() else split_in(x)) for x in cells]
    for place, cell in enumerate(written):
        if found[place] is None and cell.strip().lower() not in BLANKS:
            message = (
                f"the split '{cell}' is not train, val, test, 0, 1 or 2. Correct it, or pass "
                f"{flags_for([column], TEXT)}."
            )
            samples.skip(places == place, "bad field", message)
    return np.array([-1 if split is None else split for split in found], np.int64)[places]
