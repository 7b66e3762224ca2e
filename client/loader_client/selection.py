"""Which of the store's samples a dataset uses, from its `indices` and its `split`."""

from dataclasses import dataclass

import numpy as np

from loader_client import arguments
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import SPLITS
from loader_client.transport.session import Session


@dataclass(frozen=True)
class Selection:
    """`given` are the indices as an array, and `part` the `count` samples in use. None is all."""

    given: np.ndarray | None
    part: np.ndarray | None
    count: int


def select(session: Session, indices: arguments.Indices | None, split: str | None) -> Selection:
    total = session.greeting.count
    part = given = None if indices is None else arguments.sample_numbers("indices", indices, total)
    if split is not None:
        if (column := session.column("split")) is None:
            raise LoaderError(
                "split needs a partition file, and this data has none. Join one with "
                'server_args=["--list", FILE], or pass indices.'
            )
        chosen = column == SPLITS.index(split)
        part = np.flatnonzero(chosen) if part is None else part[chosen[part]]
    if part is not None and not len(part):
        raise LoaderError("split and indices leave no samples.")
    return Selection(given, part, total if part is None else len(part))
