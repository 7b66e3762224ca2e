"""Which column is the class and which the split."""

from collections.abc import Iterable, Sequence

from loader_server.sources import column_names as names
from loader_server.sources.roles import doubts, phrases
from loader_server.sources.roles.evidence import (
    NUMBERS,
    OPTIONAL_TEXT,
    Profile,
    Verdict,
    Verdicts,
)
from loader_server.sources.roles.geometry import role_for
from loader_server.sources.rows import notation
from loader_server.sources.splits import are_splits, split_of

_NOT_THE_CLASS = frozenset(("is", "has", "n", "id", "pred", "predicted", "prediction", "count"))
_ABOUT_THE_CLASS = ("id", "name", "text", "str")


def guess_split(free: Sequence[Profile]) -> Verdicts:
    called = [column for column in free if names.names_split(column.name)]
    for column in called:
        if column.share(lambda cell: split_of(cell) is not None) > 0.5:
            return {column.at: Verdict("split", "its name and its cells say so")}
    for column in free:
        is_worded = column.content == "text" and are_splits(column.filled)
        # A train may be a class, but not the only one.
        if is_worded and (len(column.counts) > 1 or not names.names_class(column.name)):
            return {column.at: Verdict("split", "its cells are train, val and test")}
    doubt = "is not read as the split, as its cells are not train, val, test, 0, 1 or 2"
    return {
        column.at: Verdict(OPTIONAL_TEXT, "it holds other splits than ours", doubt, "text")
        for column in called
        if column.content != "nothing"
    }


def _may_be_class(column: Profile) -> bool:
    return column.content not in ("nothing", "images") and not column.has_fractions


def _stem(column: Profile) -> tuple[str, ...]:
    return tuple(word for word in column.words if word not in _ABOUT_THE_CLASS)


def _ends_in_class(column: Profile) -> bool:
    """`fine_label` or `animalClassId`, but not `class_weight` or `num_classes`."""
    stem, is_count = _stem(column), column.words[:1] == ("id",)
    return stem[-1:] == ("label",) and not is_count and _NOT_THE_CLASS.isdisjoint(stem)


def _name_of(numbers: Profile, columns: Sequence[Profile]) -> Profile | None:
    """The column that has one name for each of these numbers."""
    if numbers.content != "numbers":
        return None
    texts = [column for column in columns if column.content == "text"]
    for column in sorted(texts, key=lambda column: _stem(column) != _stem(numbers)):
        pairs = set(filter(all, zip(numbers.cells, column.cells, strict=True)))
        named = dict(pairs)
        # Two classes may share a name, but a group of classes is not their name.
        is_own = _stem(column) == _stem(numbers) or len(set(named.values())) == len(named)
        if len(pairs) == len(named) and is_own:
            return column
    return None


def guess_class(free: Sequence[Profile]) -> Verdicts:
    usable = [column for column in free if _may_be_class(column)]
    called = [column for column in usable if names.names_class(column.name)]
    prefixed = list(filter(_ends_in_class, usable))
    if not called and len(set(map(_stem, prefixed))) == 1:
        called = prefixed
    if not called:
        return _guess_named_ids(usable) or _rivals(prefixed)
    first = called[0]
    verdicts = _with_names(called, usable) or {first.at: _class_or_tags(first, "its name says so")}
    doubt = f"could be the class too, but {first.name} is read as that"
    for column in called:
        role = NUMBERS if column.content == "numbers" else OPTIONAL_TEXT
        verdicts.setdefault(column.at, Verdict(role, "another column is the class", doubt, "label"))
    return verdicts


def _rivals(prefixed: list[Profile]) -> Verdicts:
    """`fine_label` beside `coarse_label`. Flags are right as they are, and text has its doubt."""
    doubt = "could be the class, and is read as numbers"
    verdict = Verdict(NUMBERS, "several columns could be the class", doubt, "label")
    return {x.at: verdict for x in prefixed if x.content == "numbers" and not x.holds_flags}


def _with_names(called: list[Profile], usable: list[Profile]) -> Verdicts:
    """The class's number and its name, if the first that is called the class is one of the two."""
    partners = called + [column for column in usable if column.words == ("name",)]
    for numbers in called:
        if (words := _name_of(numbers, partners)) and called[0] in (numbers, words):
            return {
                numbers.at: Verdict("label", "its name says so"),
                words.at: Verdict("label", f"it names each number of {numbers.name}"),
            }
    return {}


def _guess_named_ids(usable: Sequence[Profile]) -> Verdicts:
    """`breed_id` beside `breed`."""
    alike: dict[tuple[str, ...], list[Profile]] = {}
    for column in usable:
        alike.setdefault(_stem(column), []).append(column)
    for numbers in usable:
        is_id = "id" in numbers.words and not names.names_path(numbers.name)
        if is_id and (words := _name_of(numbers, alike[_stem(numbers)])):
            verdict = Verdict("label", "one names the other's numbers", "is read as the class")
            return {numbers.at: verdict, words.at: verdict}
    return {}


def guess_rest_of_row(column: Profile, is_told: bool) -> Verdict:
    """`is_told` says that `--format` calls it the class."""
    verdict = Verdict("label", "it is all that follows the path")
    if is_told:
        return verdict
    if len(column.counts) > 1 and are_splits(column.counts):
        return Verdict("split", "its cells are train, val and test")
    return _doubted_class(column, verdict)


def _doubted_class(column: Profile, verdict: Verdict) -> Verdict:
    """Numbers are classes however rarely they repeat, unless they look like codes."""
    are_numbers = column.content == "numbers" and not any(" " in cell for cell in column.filled)
    if are_numbers and not phrases.are_digit_codes(column.counts):
        return doubts.doubted(verdict, doubts.OF_NUMBERED_CLASSES, column)
    return doubts.doubted(verdict, doubts.OF_CLASSES, column)


def _class_or_tags(column: Profile, why: str) -> Verdict:
    return _several(column) or _doubted_class(column, Verdict("label", why))


def _several(column: Profile) -> Verdict | None:
    """If a cell holds more than one class."""
    if column.content == "lists" and column.length > 1 and column.share(_is_multi_hot) == 1:
        return Verdict("attributes", "each cell has as many flags")
    if _holds_measures(column) and column.length:
        return _measures(column)
    if _holds_measures(column) or column.share(notation.is_list) == 1:
        doubt = "holds lists with fractions, and each number is read as a tag"
        has_fractions = _holds_measures(column) or _has_fractions(notation.tags(column.filled))
        return Verdict("tags", "its cells are lists", doubt if has_fractions else "", "text")
    is_combined = (
        column.content == "lists" or "tag" in column.words and " " in "".join(column.counts)
    )
    if names.is_plural(column.name) and (is_combined or phrases.are_tags(column.counts, True)):
        doubt = "seems to hold several names in a cell, and is read as tags"
        return Verdict("tags", "its cells combine names", doubt, "label")
    return None


def _listed_numbers(cell: str) -> list[float]:
    return [notation.number(x) for x in notation.numbers_in(cell) or () if notation.is_number(x)]


def _holds_measures(column: Profile) -> bool:
    """Lists with fractions, such as soft labels or an embedding."""
    lists = (notation.numbers_in(cell) or () for cell in column.filled)
    return column.content == "lists" and _has_fractions(lists)


def _has_fractions(lists: Iterable[Sequence[str]]) -> bool:
    numbers = (part for parts in lists for part in parts if notation.is_number(part))
    return any(notation.number(each) % 1 > 0 for each in numbers)


def _measures(column: Profile) -> Verdict:
    if all(abs(sum(_listed_numbers(cell)) - 1) < 0.02 for cell in column.filled):
        return Verdict("values", "each cell's numbers add up to 1")
    doubt = "holds lists with fractions, and is read as numbers that no op moves"
    return Verdict(
        "values", "each cell has as many numbers", doubt, role_for(column.length, "tags")
    )


def _is_multi_hot(cell: str) -> bool:
    return set(notation.numbers_in(cell) or "?") <= {"0", "1", "0.0", "1.0"}


def guess_only_text(column: Profile) -> Verdict:
    """Words beside the path alone are its class, unless they are a caption or an id."""
    if names.names_caption(column.name):
        is_long = column.share(lambda cell: cell.count(" ") > 2) > 0.5
        if is_long or len(column.counts) > column.counts.total() / 2:
            return Verdict("text", "its name says so, and its cells are no classes")
        return Verdict(
            "label", "its cells repeat", "is read as classes, as its cells repeat", "text"
        )
    are_lists = _holds_measures(column) or column.share(notation.is_list) == 1
    if not column.name or are_lists or not phrases.are_sentences(column.counts, 4):
        verdict = _class_or_tags(column, "it is the only label")
    else:
        verdict = Verdict("text", "its cells are sentences", "is read as a text", "label")
    if "id" in column.words and column.is_distinct:
        return verdict._replace(
            doubt="may be an id, and each cell is read as a class", other="text"
        )
    return verdict
