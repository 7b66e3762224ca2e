"""What speaks against a column's plain reading. Of a table, the first that holds counts."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from loader_server.sources import column_names as names
from loader_server.sources.roles import phrases
from loader_server.sources.roles.advice import APART
from loader_server.sources.roles.evidence import Profile, Verdict
from loader_server.sources.rows import notation

_MEASURE = re.compile(r"[$€£¥]\s?[\d.,]+|[\d.,]+\s?(%|[$€£¥°]|[kmc]?[mg]|ms|px|years?)")
# `60_30_1`, but no date or time.
_JOINED = re.compile(r"-?[\d.]+(([_|&]-?[\d.]+)+|([-/:][\d.]+){3,})")


class Sign(NamedTuple):
    """`text` follows the column's name in the warning, which offers the role `other`."""

    holds: Callable[[Profile], object]
    text: str
    other: str


def doubted(verdict: Verdict, signs: Sequence[Sign], column: Profile) -> Verdict:
    found = next((sign for sign in signs if sign.holds(column)), None)
    return verdict._replace(doubt=found.text, other=found.other) if found else verdict


OF_NUMBERED_CLASSES = [
    Sign(
        lambda c: c.counts.keys() in ({"-1", "1"}, {"-1", "+1"}),
        "holds -1 and 1, and no class has the number -1",
        "attributes",
    )
]
OF_CLASSES = [
    Sign(
        lambda c: not c.name and phrases.may_be_several_cells(list(c.counts)),
        "may be several cells, and all of it is read as one class",
        APART,
    ),
    Sign(
        lambda c: phrases.are_prose(c.counts),
        "seems to hold sentences, and each is read as a class",
        "text",
    ),
    Sign(
        lambda c: phrases.are_tags(c.counts, is_plural=False),
        "seems to hold several names in a cell, and each cell is read as one class",
        "tags",
    ),
    Sign(
        lambda c: all(map(_MEASURE.fullmatch, c.counts)),
        "seems to hold numbers with units, and each is read as a class",
        "text",
    ),
    Sign(
        lambda c: phrases.are_unique(c.counts),
        "differs in nearly every row, and each cell is read as a class",
        "text",
    ),
]


def _are_dotted_codes(column: Profile) -> bool:
    codes = [cell for cell in column.counts if re.fullmatch(r"\d+\.\d+", cell)]
    return len(codes) == len(column.counts) > len(set(map(float, codes)))


_SPACED = "has blanks between its digits, and each cell is read as one number"
OF_NUMBERS = [
    Sign(lambda c: c.has_unclear_blanks and c.length == 2, _SPACED, "landmarks"),
    Sign(lambda c: c.has_unclear_blanks, _SPACED, "tags"),
    Sign(
        lambda c: names.names_class(c.name) and c.has_quoted_commas,
        "has commas, which are read as decimal marks",
        "tags",
    ),
    Sign(
        lambda c: names.names_class(c.name) and _are_dotted_codes(c),
        "holds codes such as 1.1 and 1.10, which are read as one number",
        "label",
    ),
    Sign(lambda c: c.is_text_of_digits, "is called a text, and is read as numbers", "text"),
]


def _is_long_run(cell: str) -> bool:
    """Such as a mask in run-length code. Tags are few, and none comes twice."""
    numbers = notation.numbers_in(cell) or []
    return len(numbers) > 12 or len(set(numbers)) < len(numbers)


_SEVERAL = "holds several numbers, and is in no batch"
OF_TEXT = [
    Sign(lambda c: c.content == "lists" and c.length, _SEVERAL, "values"),
    Sign(lambda c: c.content == "lists" and c.share(_is_long_run) > 0.5, _SEVERAL, "text"),
    Sign(lambda c: c.content == "lists", _SEVERAL, "tags"),
    Sign(
        lambda c: c.share(_MEASURE.fullmatch) > 0.5,
        "holds numbers with units, and is in no batch until those are removed",
        "text",
    ),
    Sign(
        lambda c: c.share(_JOINED.fullmatch) > 0.5 and not names.names_aside(c.name),
        f"{_SEVERAL} until each has a column of its own",
        "text",
    ),
    Sign(lambda c: names.is_plural(c.name), "may hold tags, and is in no batch", "tags"),
]


def _holds_captions(column: Profile) -> bool:
    """Flickr30k calls its captions comments, which are otherwise few or short."""
    long = sum(cell.count(" ") > 4 for cell in column.filled)
    return names.names_caption(column.name) and long > 0.9 * len(column.cells)


_UNREAD = "holds text, and is in no batch unless fields= names it"
# Where no column is the class, any text may be what the user trains on.
OF_TEXT_WITHOUT_CLASS = [
    *OF_TEXT,
    Sign(_holds_captions, _UNREAD, "text"),
    Sign(lambda c: not c.is_aside and names.names_caption(c.name), _UNREAD, "text"),
    Sign(lambda c: not c.is_aside, _UNREAD, "label"),
]
