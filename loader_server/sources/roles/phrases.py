"""What a column of words holds, by its cells: classes, splits, tags or sentences."""

import re
from collections import Counter
from collections.abc import Iterable

from loader_server.sources.rows import notation
from loader_server.sources.table import split_of

_LOOKED_AT = 5000
_SEVERAL = re.compile(r".*[\t;].*|.*,[^ ].*")


def are_splits(names: Iterable[str]) -> bool:
    """Whether all are words for train, val and test."""
    return all(split_of(name) is not None and not name.isdigit() for name in names)


def are_sentences(counts: Counter[str], least_words: int) -> bool:
    """Whether most cells are phrases, and few come twice."""

    def is_phrase(cell: str) -> bool:
        # Chinese, Japanese and Thai have no blanks between their words.
        is_unspaced = len(cell) > 2 * least_words + 1 and min(cell[:5]) > "\u0dff"
        return is_unspaced or cell.startswith('{"') or cell.count(" ") + 1 >= least_words

    some = list(counts)[:_LOOKED_AT]
    return len(counts) > counts.total() / 2 and sum(map(is_phrase, some)) > len(some) / 2


def are_prose(counts: Counter[str]) -> bool:
    """Sentences of four words, or of three with a full stop."""
    have_stops = len(counts) > 1 and all(cell.endswith(".") for cell in counts)
    return are_sentences(counts, 3 if have_stops else 4)


def are_tags(counts: Counter[str], is_plural: bool) -> bool:
    """Whether cells combine names: `rain road` beside `road`, but not `sea lion` beside `lion`."""
    cells = list(counts)[:_LOOKED_AT]
    parts = notation.tags(cells)
    combined = [each for each in parts if len(each) > 1]
    if any(map(notation.is_list, cells)) or any("|" in cell for cell in cells):
        return True
    if not combined or all(map(notation.is_number, cells)) and not any(" " in c for c in cells):
        return False
    if all(notation.is_number(part) for each in combined for part in each):
        return True
    uses = Counter(part for each in parts for part in set(each))
    reused = sum(all(uses[part] > 1 for part in each) for each in combined)
    if is_plural:
        is_marked = any("," in cell or ";" in cell for cell in cells)
        return is_marked or sum(uses[part] > 1 for part in uses) > len(uses) / 4
    alone = {each[0] for each in parts if len(each) == 1}
    return reused >= len(combined) / 2 and any(alone.intersection(each) for each in combined)


def are_several_cells(names: list[str], is_told: bool) -> bool:
    """Whether what follows each path is a class and more: a box, a split or another word.

    Where a flag has called it one name, only several numbers or a tab speak against that.
    """
    rows = [re.split(r"[\s,;]+", name) for name in names[:_LOOKED_AT]]
    if min(map(len, rows)) < 2:
        return False
    numeric = [list(map(notation.is_number, row)) for row in rows]
    if min(map(sum, numeric)) > 2 or all("\t" in name for name in names):
        return True
    words = {tuple(word for word in row if not notation.is_number(word)) for row in rows}
    is_numbered = any(all(row[end] for row in numeric) for end in (0, -1))
    return not is_told and (
        all(map(_SEVERAL.fullmatch, names))
        or any(are_splits(row[end] for row in rows) for end in (0, -1))
        or (is_numbered and len(words) > 1 and max(map(len, words)) == 1)
    )
