"""How people write a number, a blank or a path in a cell."""

import re
import unicodedata

from loader_server.storage.watch import IMAGE_SUFFIXES

BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
GROUPING = " '’"
# These are the numbers that can have each decimal mark. Both Python and Arrow read the patterns.
NUMBERS = {
    name: (
        rf"^[-+]?(((\d+|[1-9]\d{{0,2}}([{group}{GROUPING}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?|(?i:inf|infinity))$"
    )
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}
_FORMS = {name: re.compile(pattern) for name, pattern in NUMBERS.items()}
SUFFIX = rf"\.(?i:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)}|npy|pfm)"
PATH = re.compile(rf"{SUFFIX}([?#]\S*)?$")
# This finds where a path ends within a row.
PATH_END = re.compile(rf"""{SUFFIX}(?=["']?(?:[\s,;|]|$))""")
# Few captions have four numbers in a row, as the boxes of most tools do.
BOX = re.compile(rb"(?:(?<![^\s,;(\[])-?[\d.]++(?:[\s,;()\[\]]++(?:- \()?|$)){4}")


def decimal_marks(cell: str) -> list[str]:
    """Return those of `point` and `comma` under which the cell is a number. `1,250` has both."""
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    return [name for name, form in _FORMS.items() if form.match(cell)]


def is_number(cell: str) -> bool:
    return bool(_FORMS["point"].match(cell) or decimal_marks(cell)) or cell.lower() == "nan"


def numbers_in(line: str) -> list[float]:
    """Return the numbers of a line, between whatever marks, or none if it holds anything else."""
    line = line.partition("#")[0].replace('"', "").strip(" \t,;")
    if re.search(r"[;\t]", line) or "." not in line and re.search(r"\d \d.*,|,.*\d \d", line):
        line = line.replace(",", ".")
    try:
        return [float(word) for word in re.split(r"[\s,;]+", line.replace("_", "?"))]
    except ValueError:
        return []
