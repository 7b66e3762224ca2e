"""Give each sample its split, from a column or from the path of the file that lists it."""

from collections.abc import Mapping, Sequence

import numpy as np

from loader_client.protocol.fields import SPLITS, TEXT
from loader_server.sources.mapping.columns import Bound, Column, flags_for, having, unclear
from loader_server.sources.reading.notation import TRUTHS
from loader_server.sources.samples import Samples
from loader_server.sources.splits import split_in, split_of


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
        if found[place] is None and cell.strip():
            message = (
                f"the split '{cell}' is not train, val, test, 0, 1 or 2. Correct it, or pass "
                f"{flags_for([column], TEXT)}."
            )
            samples.skip(places == place, "bad field", message)
    return np.array([-1 if split is None else split for split in found], np.int64)[places]
