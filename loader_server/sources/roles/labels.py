"""Which column is the class and which the split, and what the remaining ones are."""

from collections.abc import Sequence

from loader_server.fields.table import RESERVED
from loader_server.sources import column_names as names
from loader_server.sources import notation
from loader_server.sources.roles import phrases
from loader_server.sources.roles.evidence import (
    ID,
    NUMBERS,
    OPTIONAL_TEXT,
    Profile,
    Verdict,
    Verdicts,
)
from loader_server.sources.table import split_of

_NOT_THE_CLASS = frozenset(("is", "has", "n", "id", "pred", "predicted", "prediction", "count"))
_ABOUT_THE_CLASS = ("id", "name", "text", "str")


def guess_split(free: Sequence[Profile]) -> Verdicts:
    called = [column for column in free if names.names_split(column.name)]
    for column in called:
        if column.share(lambda cell: split_of(cell) is not None) > 0.5:
            return {column.at: Verdict("split", "its name and its cells say so")}
    for column in free:
        is_worded = column.sort == "text" and phrases.are_splits(column.filled)
        # A train may be a class, but not the only one.
        if is_worded and (len(column.counts) > 1 or not names.names_class(column.name)):
            return {column.at: Verdict("split", "its cells are train, val and test")}
    doubt = "is not read as the split, as its cells are not train, val, test, 0, 1 or 2"
    return {
        column.at: Verdict(OPTIONAL_TEXT, "it holds other splits than ours", doubt, "text")
        for column in called
        if column.sort != "nothing"
    }


def _may_be_class(column: Profile) -> bool:
    return column.sort not in ("nothing", "images") and not column.has_fractions


def _stem(column: Profile) -> tuple[str, ...]:
    return tuple(word for word in column.words if word not in _ABOUT_THE_CLASS)


def _ends_in_class(column: Profile) -> bool:
    """`fine_label` or `animalClassId`, but not `class_weight` or `num_classes`."""
    is_count = column.words[0] == "id" if column.words else False
    return (
        _stem(column)[-1:] == ("label",)
        and not is_count
        and _NOT_THE_CLASS.isdisjoint(_stem(column))
    )


def _name_of(numbers: Profile, columns: Sequence[Profile]) -> Profile | None:
    """The column that has one name for each of these numbers."""
    for column in sorted(columns, key=lambda column: _stem(column) != _stem(numbers)):
        pairs = {pair for pair in zip(numbers.cells, column.cells, strict=True) if all(pair)}
        ids, words = (set(side) for side in zip(*pairs, strict=True)) if pairs else ((), ())
        # Two classes may share a name, but a group of classes is not their name.
        is_own = _stem(column) == _stem(numbers) or len(words) == len(ids)
        if (
            numbers.sort == "numbers"
            and column.sort == "text"
            and len(pairs) == len(ids)
            and is_own
        ):
            return column
    return None


def guess_class(free: Sequence[Profile]) -> Verdicts:
    usable = [column for column in free if _may_be_class(column)]
    called = [column for column in usable if names.names_class(column.name)]
    prefixed = [column for column in usable if _ends_in_class(column)]
    if not called and len(set(map(_stem, prefixed))) == 1:
        called = prefixed
    if not called:
        return _guess_named_ids(usable)
    first = called[0]
    verdicts = {first.at: _class_or_tags(first, "its name says so")}
    partners = called + [column for column in usable if column.words == ("name",)]
    for numbers in called:
        if (words := _name_of(numbers, partners)) and first in (numbers, words):
            verdicts = {
                numbers.at: Verdict("label", "its name says so"),
                words.at: Verdict("label", f"it names each number of {numbers.name}"),
            }
            break
    doubt = f"could be the class too, but {first.name} is read as that"
    for column in called:
        if column.at not in verdicts:
            role = NUMBERS if column.sort == "numbers" else OPTIONAL_TEXT
            verdicts[column.at] = Verdict(role, "another column is the class", doubt, "label")
    return verdicts


def _guess_named_ids(usable: Sequence[Profile]) -> Verdicts:
    """`breed_id` beside `breed`."""
    for numbers in usable:
        alike = [column for column in usable if _stem(column) == _stem(numbers)]
        is_id = "id" in numbers.words and not names.names_path(numbers.name)
        if is_id and (words := _name_of(numbers, alike)):
            verdict = Verdict("label", "one names the other's numbers", "is read as the class")
            return {numbers.at: verdict, words.at: verdict}
    return {}


def _class_or_tags(column: Profile, why: str) -> Verdict:
    if column.sort == "numbers" and not any(" " in cell for cell in column.filled):
        return Verdict("label", why)
    if column.sort == "lists" and column.length > 1 and column.share(_is_multi_hot) == 1:
        return Verdict("attributes", "each cell has as many flags")
    if column.share(notation.is_list) == 1:
        return Verdict("tags", "its cells are lists")
    is_combined = column.sort == "lists" or "tag" in column.words and " " in "".join(column.counts)
    if names.is_plural(column.name) and (is_combined or phrases.are_tags(column.counts, True)):
        doubt = "seems to hold several names in a cell, and is read as tags"
        return Verdict("tags", "its cells combine names", doubt, "label")
    return Verdict("label", why, *(phrases.doubt_classes(column.counts) or ()))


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
    if not column.name or not phrases.are_sentences(column.counts, 4):
        verdict = _class_or_tags(column, "it is the only label")
    else:
        verdict = Verdict("text", "its cells are sentences", "is read as a text", "label")
    if "id" in column.words and column.is_distinct:
        return verdict._replace(
            doubt="may be an id, and each cell is read as a class", other="text"
        )
    return verdict


def _guess_numbers(column: Profile) -> Verdict:
    numbers = Verdict(NUMBERS, "its cells are numbers")
    if column.has_unclear_blanks:
        doubt = "has blanks between its digits, and each cell is read as one number"
        return numbers._replace(doubt=doubt, other="landmarks" if column.length == 2 else "tags")
    if names.names_class(column.name) and column.has_quoted_commas:
        return numbers._replace(doubt="has commas, which are read as decimal marks", other="tags")
    if names.names_caption(column.words[-1]) and column.share(str.isdigit) == 1:
        if any(len(cell) > 1 and cell[0] == "0" for cell in column.filled):
            return Verdict("text", "its name says so, and its digits start with zeros")
        return numbers._replace(doubt="is called a text, and is read as numbers", other="text")
    return numbers


def guess_plain(column: Profile, has_class: bool, wants_captions: bool) -> Verdict:
    """A column that no other guess has taken. Text that release 1 ignored stays out of batches."""
    is_id = names.says_only(column.name, "id") or column.words[:1] in ((), ("unnamed",))
    if column.sort == "nothing":
        is_field = column.name and not is_id and column.name not in RESERVED
        return Verdict(OPTIONAL_TEXT if is_field else "skip", "it is empty")
    if column.sort == "numbers":
        if is_id and names.key_of(column.name) in ("", "id", "index") or "unnamed" in column.words:
            return Verdict(ID, "it only numbers the rows")
        if names.key_of(column.name) == "box_size":
            return Verdict("skip", "HRNet's scale says the same")
        return _guess_numbers(column)
    if not column.name or "unnamed" in column.words:
        return Verdict("skip", "it has no name")
    if column.sort == "truths" and column.share(lambda cell: cell.lower() in notation.TRUTHS) == 1:
        return Verdict("attributes", "its cells are true and false")
    if column.name in RESERVED:
        return Verdict("skip", "its name is a batch key", "holds text, and is not read", "label")
    if wants_captions and names.names_caption(column.name):
        return Verdict("text", "its name says so")
    left_out = Verdict(OPTIONAL_TEXT, "it holds text, which fields= can ask for")
    if column.sort == "lists":
        other = "values" if column.length else "tags"
        return left_out._replace(doubt="holds several numbers, and is in no batch", other=other)
    if column.share(phrases.MEASURE.fullmatch) > 0.5:
        doubt = "holds numbers with units, and is in no batch until those are removed"
        return left_out._replace(doubt=doubt, other="text")
    if names.is_plural(column.name):
        return left_out._replace(doubt="may hold tags, and is in no batch", other="tags")
    is_aside = names.names_aside(column.name) or len(column.filled) < len(column.cells) / 2
    if has_class or is_aside or column.words[-1:] == ("id",) or names.names_path(column.name):
        return left_out
    other = "text" if names.names_caption(column.name) else "label"
    return left_out._replace(
        doubt="holds text, and is in no batch unless fields= names it", other=other
    )
