"""Find the first skipped row of a source, from which on its rows and its samples count apart."""

from collections.abc import Sequence

import numpy as np

from loader_client.protocol.fields import Gap
from loader_server.sources.table import Problem, Table, as_utf8


def first_gap(kept: Table, problems: Sequence[Problem]) -> Gap | None:
    """Return the gap that these problems leave. One that cannot be placed stands before all."""
    if not problems:
        return None
    lined = [each for each in problems if each.line and each.file == kept.file]
    unlined = [each for each in problems if not each.line or each.file != kept.file]
    places = [(0, min(lined, key=lambda each: each.line))] if lined else []
    if kept.first_left_out:
        places.append(kept.first_left_out)
    gaps = [
        Gap(_rows_before(kept, problem.line) if problem.line else row, as_utf8(str(problem)))
        for row, problem in places
    ]
    if len(unlined) > kept.left_out:
        gaps.append(Gap(0, as_utf8(str(unlined[0]))))
    return min(gaps, key=lambda gap: gap.number)


def _rows_before(table: Table, line: int) -> int:
    return int(np.append(table.lines >= line, True).argmax())
