"""A joined list of 0, 1 and 2 has no header, and may hold splits and no classes."""

import dataclasses
import os
import re

import numpy as np

from loader_client.protocol.errors import printable
from loader_server.sources.table import Table


def settle(tables: list[Table]) -> None:
    """Only the lists together tell this role, so it is decided once all are read."""
    first, second, *_ = tables
    # Beside a list of ids and paths, the first that is joined gives the classes.
    gives_classes = second if first.ids and first.classes is None else first
    for table in tables:
        is_called = bool(re.search("partition|split|eval", os.path.basename(table.file), re.I))
        has_codes = table.format == "class" and set(table.classes or ["?"]) <= {"0", "1", "2"}
        if has_codes and (is_called or table is not first and table is not gives_classes):
            _as_splits(table, is_called)


def _as_splits(table: Table, is_called: bool) -> None:
    table.splits, table.classes = np.array(table.classes, np.int64), None
    why = "it is joined, and holds 0, 1 and 2"
    table.reasons[-1] = dataclasses.replace(table.reasons[-1], role="split", why=why)
    if not is_called or set(table.splits.tolist()) == {0, 1}:
        doubt = (
            f"{printable(table.file)} is read as a partition: 0 train, 1 val, 2 test. In CUB, 1 is "
            "train and 0 test. If these are classes, add the header row 'path label'."
        )
        if table.assumed.settle("train", "0", doubt) == "1":
            table.splits = np.where(table.splits == 1, 0, 2)
