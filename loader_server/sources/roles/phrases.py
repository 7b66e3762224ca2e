"""What a column of words holds, by its cells: classes, tags or sentences."""

import re
from collections import Counter

from loader_server.sources.rows import notation
from loader_server.sources.splits import are_splits

_LOOKED_AT, _MANY_CLASSES = 5000, 12
_CODE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d-]{4,}")
_SEVERAL = re.compile(r".*[\t;].*|.*,[^ ].*")


def are_sentences(counts: Counter[str], least_words: int) -> bool:
    """Whether most cells are phrases, and few come twice."""

    def is_phrase(cell: str) -> bool:
        # Chinese, Japanese and Thai have no blanks between their words.
        is_unspaced = len(cell) > 2 * least_words + 1 and min(cell[:5]) > "\u0dff"
        return is_unspaced or cell.startswith('{"') or cell.count(" ") + 1 >= least_words

    some = list(counts)[:_LOOKED_AT]
    return len(counts) > counts.total() / 2 and sum(map(is_phrase, some)) > len(some) / 2


def are_unique(counts: Counter[str]) -> bool:
    """Whether they repeat too rarely for classes. A few do so by chance, unless they are codes."""
    if len(counts) <= 2 / 3 * counts.total():
        return False
    if len(counts) >= _MANY_CLASSES:
        return True
    # `7KX42` beside `AB123`, but not `class1` beside `class2`.
    letters = {re.sub(r"\d+", "0", cell) for cell in counts if _CODE.fullmatch(cell)}
    return len(letters) > max(len(counts) / 2, 2)


def are_digit_codes(counts: Counter[str]) -> bool:
    """`0122` beside `7199`, which are too far apart for numbers of classes with zeros in front."""
    if not are_unique(counts) or not all(re.fullmatch("[0-9]{1,40}", cell) for cell in counts):
        return False
    has_zeros = any(map(notation.has_leading_zero, counts))
    return has_zeros and max(map(int, counts)) > 10 * len(counts)


def are_prose(counts: Counter[str]) -> bool:
    """Sentences of four words, or of three with a full stop."""
    have_stops = len(counts) > 1 and all(cell.endswith(".") for cell in counts)
    return are_sentences(counts, 3 if have_stops else 4)


def are_tags(counts: Counter[str], is_plural: bool) -> bool:
    """Whether cells combine names: `rain road` beside `road`, but not `sea lion` beside `lion`."""
    cells = list(counts)[:_LOOKED_AT]
    marks = set("".join(cells))
    if "|" in marks or any(map(notation.is_list, cells)):
        return True
    parts = notation.tags(cells)
    combined = [part for each in parts if len(each) > 1 for part in each]
    if not combined or " " not in marks and all(map(notation.is_number, cells)):
        return False
    if all(map(notation.is_number, combined)) or is_plural and marks & {",", ";"}:
        return True
    return _names_recur(parts, is_plural)


def _names_recur(cells: list[list[str]], is_plural: bool) -> bool:
    """Under a name in the plural, less of it will do."""
    uses = Counter(name for cell in cells for name in set(cell))
    recurring = {name for name in uses if uses[name] > 1}
    if is_plural:
        return len(recurring) > len(uses) / 4
    combined = [set(cell) for cell in cells if len(cell) > 1]
    alone = {cell[0] for cell in cells if len(cell) == 1}
    is_common = sum(map(recurring.issuperset, combined)) >= len(combined) / 2
    return is_common and any(map(alone.intersection, combined))


def _words_of(names: list[str]) -> list[list[str]]:
    """Empty unless each name has several."""
    rows = [re.split(r"[\s,;]+", name) for name in names[:_LOOKED_AT]]
    return rows if min(map(len, rows), default=0) > 1 else []


def are_several_cells(names: list[str]) -> bool:
    """Whether what follows each path has a tab or several numbers, as no class has."""
    numbers = [sum(map(notation.is_number, row)) for row in _words_of(names)]
    return bool(numbers) and (min(numbers) > 2 or all("\t" in name for name in names))


def may_be_several_cells(names: list[str]) -> bool:
    """Whether it looks like a class and a split, a number or another word."""
    if not (rows := _words_of(names)):
        return False
    ends = [[row[end] for row in rows] for end in (0, -1)]
    if all(map(_SEVERAL.fullmatch, names)) or any(map(are_splits, ends)):
        return True
    words = {tuple(word for word in row if not notation.is_number(word)) for row in rows}
    is_numbered = any(all(map(notation.is_number, end)) for end in ends)
    return is_numbered and len(words) > 1 and max(map(len, words)) == 1
