"""Read one image's points from a `.pts` or `.txt` file: `x y` on each line, or all on one."""

import re
from collections.abc import Mapping

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import location
from loader_server.sources.reading.annotated import MISSING_POINT, point_at
from loader_server.sources.reading.document import lines_of, read_text
from loader_server.sources.reading.notation import numbers_in

_IBUG = re.compile(r"^[ \t]*(version\s*:.*|n_points\s*:|\{)|\}", re.IGNORECASE | re.MULTILINE)
_PLAIN_POINT = re.compile(r"[ \t]+".join([r"-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?"] * 2))


def read_points(file: str, assumed: Mapping[str, str]) -> list[float]:
    """Return an x and a y for each point, from 0. iBUG's header or braces mean from 1."""
    text, is_ibug = _IBUG.subn("", read_text(file, assumed))
    rows: list[list[float]] = []
    for number, line in lines_of(text):
        row = [*map(float, line.split())] if _PLAIN_POINT.fullmatch(line) else numbers_in(line)
        if len(row) == 3 and row[2] in (0, 1, 2):
            row = row[:2] if row[2] else list(MISSING_POINT)
        if row:
            rows.append(row)
        elif line[0] != "#" and (rows or line[0].isdigit()):  # A title may come first.
            message = f"'{printable(line, 40)}' is not a row of numbers. Correct it."
            raise LoaderError(f"{location(file, number)}: {message}")
    stated = rows.pop(0)[0] if len(rows) > 1 and len(rows[0]) == 1 else None
    values = [value for row in rows for value in row]
    if not values or len(values) % 2 or (len(rows) > 1 and set(map(len, rows)) != {2}):
        raise LoaderError(f"{printable(file)} needs x y on each line, or all points on one.")
    if stated not in (None, len(values) // 2):
        raise LoaderError(
            f"{printable(file)} states {stated:g} points, and has {len(values) // 2}."
        )
    if not is_ibug:
        return values
    points = zip(values[::2], values[1::2], strict=True)
    return [value - 1 for x, y in points for value in point_at(x, y)]
