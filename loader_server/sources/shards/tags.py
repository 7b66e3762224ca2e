"""Lists of Hugging Face's `ClassLabel`: a flag for each of its names, whichever of them occur."""

import json
from dataclasses import replace

import numpy as np

from loader_server.sources.shards.samples import Sample
from loader_server.sources.table import Table

_NONE = -1


def add(table: Table, samples: list[Sample], column: str, names: list[str]) -> Table:
    """They come behind the table's other flags."""
    cells = {sample.number: sample.cells.get(column) for sample in samples}
    flags, faults = np.zeros((len(table), len(names)), np.float32), {}
    for row, number in enumerate(table.lines.tolist()):
        numbers = json.loads(cells[number] or "[null]")
        if all(type(each) is int and _NONE <= each < len(names) for each in numbers):
            flags[row, [each for each in numbers if each != _NONE]] = 1
        else:
            faults[row] = f"its {column} is null, or is past the {len(names)} names. Correct it."
    earlier = table.names.get("attributes", [])
    own = [f"{column}.{name}" if name in earlier else name for name in names]
    table.columns["attributes"] = np.hstack([table.columns.get("attributes", flags[:, :0]), flags])
    table.names["attributes"], table.roles[column] = earlier + own, "tags"
    table.reasons = [replace(x, role="tags") if x.name == column else x for x in table.reasons]
    return table.without("unknown class", faults)
