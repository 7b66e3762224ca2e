"""What one cell holds, as people write it: a number, true or false, nothing, or several values."""

import ast
import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

from loader_server.sources.rows.cells import unquoted

# float32 holds every whole number up to here.
EXACT_IN_FLOAT32 = 2**24
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_BLANKS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"))
_GROUPING = " '’\xa0\u202f"
# For each decimal mark, the numbers that can have it. India groups by two.
_FORMS = {
    name: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d\d)*([{group}{_GROUPING}]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}
_SPACES = dict.fromkeys(map(ord, _GROUPING))
_PLAIN = {
    "point": _SPACES | {ord(","): None},
    "comma": _SPACES | {ord("."): None, ord(","): ord(".")},
}
_TAG_MARKS = re.compile(r"[|;,]")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_OBJECTS = re.compile(r"""\[\s*[{\[(]|\{\s*["']""")
_BETWEEN_NUMBERS = re.compile(r"[\s,;\[\]()]+")


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANKS


def is_truth(cell: str) -> bool:
    return cell.lower() in TRUTHS


def decimal_marks(cell: str) -> list[str]:
    """Of `point` and `comma`, those under which the cell is a number. `1,250` has both."""
    cell = cell.replace("\u2212", "-")
    return [name for name, form in _FORMS.items() if form.fullmatch(cell)]


def plain(cell: str, mark: str = "point") -> str:
    """A number as Python writes it. `mark` is the decimal mark where the cell fits both.

    Without one, a lone point or comma is.
    """
    mark = mark or ("comma" if "," in cell else "point")
    if not (marks := decimal_marks(cell)):
        return cell
    return cell.replace("\u2212", "-").translate(_PLAIN[mark if mark in marks else marks[0]])


def number(cell: str, mark: str = "point") -> float:
    """NaN for a blank. Raises ValueError."""
    if is_blank(cell):
        return math.nan
    # Python would take 2007_000032 for a number.
    return float(plain(cell, mark).replace("_", "?"))


def is_number(cell: str) -> bool:
    try:
        number(cell)
    except ValueError:
        return False
    return not is_blank(cell) or cell.lower() == "nan"


def is_unclear(cell: str) -> bool:
    """Whether its one mark could be a decimal mark, or stand before thousands."""
    return ("," in cell or "." in cell) and len(decimal_marks(cell)) == 2


def whole(cell: str) -> int | None:
    """The exact value of a `plain` cell, if it is sure to be a whole number that int64 holds."""
    try:
        value = Decimal(cell.replace("_", "?"))
    except ArithmeticError:
        return None
    if not value.is_finite() or not -(2**63) <= value < 2**63 or value != value.to_integral_value():
        return None
    # A spreadsheet's 2.02E+11 has lost its last digits.
    is_rounded = int(value.as_tuple().exponent) > 0 and abs(value) > EXACT_IN_FLOAT32
    return None if is_rounded else int(value)


def numbers_in(cell: str) -> list[str] | None:
    """The parts of a cell such as `[1, 2]` or `1 2`, if they are all numbers."""
    parts = list(filter(None, _BETWEEN_NUMBERS.split(cell)))
    return parts if all(is_number(part) or is_blank(part) for part in parts) else None


def is_list(cell: str) -> bool:
    return cell.startswith("[") and cell.endswith("]")


def holds_objects(cell: str) -> bool:
    """Such as `[{"class": 1}]` or `[[1, 2], [3, 4]]`, as JSON or Python writes them."""
    return bool(_OBJECTS.match(cell))


def tags(cells: Sequence[str], known: Iterable[str] = ()) -> list[list[str]]:
    """The names in each cell. Blanks separate them only where no mark does."""
    has_marks = any(" " in name for name in known) or any(
        _TAG_MARKS.search(cell) or cell.startswith(("['", '["')) for cell in cells
    )
    found = []
    for cell in cells:
        cell = unicodedata.normalize("NFC", cell)
        inner = cell[1:-1] if is_list(cell) else cell
        if is_list(cell) and not _QUOTED.sub("", inner).strip(", \n"):
            parts = list(map(_string, _QUOTED.findall(inner)))
        else:
            parts = _TAG_MARKS.split(inner) if has_marks else inner.split()
        found.append([name for part in parts if (name := unquoted(part))])
    return found


def _string(literal: str) -> str:
    """As JSON or Python has written it. numpy leaves out the commas, so a list is not parsed."""
    if "\\" in literal:
        with contextlib.suppress(ValueError, SyntaxError):
            text = json.loads(literal) if literal[0] == '"' else ast.literal_eval(literal)
            return unicodedata.normalize("NFC", text.encode().decode())
    return literal[1:-1]


def counts_up(cells: Sequence[str]) -> bool:
    """From 0 or from 1, as pandas calls the columns that have no names."""
    counted = ([str(first + at) for at in range(len(cells))] for first in (0, 1))
    return len(cells) > 1 and list(cells) in counted


def has_leading_zero(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == "0"
