"""What one cell of a list holds: a number, a whole number, nothing, or several tags."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from loader_server.sources import text
from loader_server.sources.listing import unquoted

MISSING = ("", "na", "n/a", "null", "none")
# float32 holds every whole number up to here.
EXACT_IN_FLOAT32 = 2**24
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_TAG_MARKS = re.compile(r"[|;,]")


def _plain(cell: str) -> str:
    return cell.replace(",", ".").replace("\u2212", "-")


def number(cell: str) -> float:
    return float(_plain(cell))


def is_number(cell: str) -> bool:
    return text.is_number(_plain(cell))


def is_blank(cell: str) -> bool:
    return cell.lower() in (*MISSING, "nan")


def whole(cell: str) -> int | None:
    """The exact value, if the cell is sure to be a whole number that int64 holds."""
    plain = _plain(cell)
    try:
        value = Decimal(plain)
    except ArithmeticError:
        return None
    if not value.is_finite() or not -(2**63) <= value < 2**63 or value != value.to_integral_value():
        return None
    # 1,000 may be one or a thousand, and a spreadsheet's 2.02E+11 has lost its last digits.
    is_rounded = int(value.as_tuple().exponent) > 0 and abs(value) > EXACT_IN_FLOAT32
    return None if is_rounded or _THOUSANDS.fullmatch(plain) else int(value)


def tags(cells: Sequence[str], known: Sequence[str]) -> list[list[str]]:
    """The names in each cell. Blanks separate them only where no mark does."""
    has_marks = any(" " in name for name in known) or any(
        _TAG_MARKS.search(cell) or cell.startswith(("['", '["')) for cell in cells
    )
    found = []
    for cell in cells:
        cell = unicodedata.normalize("NFC", cell)
        inner = cell[1:-1] if cell.startswith("[") and cell.endswith("]") else cell
        parts = _TAG_MARKS.split(inner) if has_marks else inner.split()
        found.append([name for part in parts if (name := unquoted(part))])
    return found
