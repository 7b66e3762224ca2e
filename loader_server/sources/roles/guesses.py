"""The order of the guesses, for the columns that nothing else has given a role."""

from loader_client.protocol.fields import BOXES, IMAGE
from loader_server.sources.like import Reading
from loader_server.sources.roles import files, geometry, labels, layouts, rest, unnamed
from loader_server.sources.roles.advice import as_flag
from loader_server.sources.roles.evidence import ID, Profile, Roles, Verdict
from loader_server.sources.table import SECOND

_LOCATED_OR_CLASS = ("label", "landmarks", "box")


def by_names(roles: Roles, is_forced: bool) -> None:
    """`is_forced` is `--format csv`."""
    roles.add(files.guess_files(roles.free, roles.having(IMAGE)[0], roles.taken))
    if "box" not in roles.taken:
        roles.add(geometry.guess_box(roles.free, roles.sheet.where, is_forced))
    roles.add(geometry.guess_points(roles.free, roles.having("landmarks")))
    is_pair = sum(column.content != "nothing" for column in roles.columns) == 2
    roles.add(rest.guess_objects(roles.free, is_pair))
    if "split" not in roles.taken:
        roles.add(labels.guess_split(roles.free))
    if "label" not in roles.taken:
        roles.add(labels.guess_class(roles.free))
    roles.add(geometry.doubt_others(roles.free, bool(roles.taken & {"box", "landmarks"})))
    has_class, is_json = "label" in roles.taken, not roles.sheet.delimiter
    for column in roles.free:
        if is_pair and column.name and column.content in ("text", "truths", "lists"):
            roles.add({column.at: labels.guess_only_text(column)})
        else:
            roles.add({column.at: rest.guess(column, has_class, wants_captions=is_json)})


def beside_like(roles: Roles, like: Reading, is_forced: bool) -> None:
    """A guess counts only for a field whose columns `--like` does not know."""
    wanted, guessed = _without_columns(like) - roles.taken, roles.free
    by_names(roles, is_forced or "box" not in wanted)
    for column in guessed:
        verdict = roles.verdicts[column.at]
        role = "label" if verdict.role in ("text", "tags") else verdict.role
        kept = Verdict(role, verdict.why)
        roles.add({column.at: kept if role in wanted else _left_out(column, role)})


def _without_columns(like: Reading) -> set[str]:
    roles = {key for key in _LOCATED_OR_CLASS if like.field(key) or like.field(BOXES)}
    if set(like.file_keys) - set(like.roles.values()):
        roles.add(SECOND)
    if not like.roles:
        roles.add("split")
    return roles - set(like.roles.values())


def _left_out(column: Profile, role: str) -> Verdict:
    is_of_use = role not in (ID, "skip") and column.content != "nothing"
    doubt = "is left out, as the data of --like lacks it" if is_of_use else ""
    return Verdict("skip", "the data of --like lacks it", doubt, as_flag(role))


def rest_of_rows(roles: Roles, is_told: bool) -> None:
    """For a list whose rows have no delimiter, so that only a class can follow its paths."""
    roles.add({column.at: labels.guess_rest_of_row(column, is_told) for column in roles.free})


def by_places(roles: Roles, wanted: str | None) -> str | None:
    """For columns without names. Returns their layout, if they have one."""
    where, image = roles.sheet.opening, roles.having(IMAGE)[0]
    free = [column for column in roles.free if any(column.cells)]
    layout = wanted if wanted in layouts.LAYOUTS else None
    if layout:
        numbers = [column for column in roles.columns if column is not image and any(column.cells)]
        verdicts = layouts.assign(layout, numbers, where, f"that is the format {layout}", "")
    elif len(roles.verdicts) > 1 or wanted:
        verdicts = {column.at: rest.guess_beside_flags(column) for column in free}
        verdicts |= files.guess_files(free, image, roles.taken)
    elif image.at == 0 and _are_numbers(free):
        layout, why, doubt = layouts.detect(free, where)
        verdicts = layouts.assign(layout, free, where, why, doubt)
    else:
        verdicts = unnamed.guess_or_refuse(free, image, where)
    empty = Verdict("skip", "it is empty")
    roles.add({column.at: verdicts.get(column.at, empty) for column in roles.free})
    return layout


def _are_numbers(columns: list[Profile]) -> bool:
    return bool(columns) and all(column.content in ("numbers", "nothing") for column in columns)


def class_of_boxes(roles: Roles, guessed: list[Profile]) -> None:
    """Where a row is a box without a class: that may be called `name`, as in VOC, or seem tags."""
    for column in guessed:
        verdict = roles.verdicts[column.at]
        if column.words == ("name",) and column.content == "text":
            roles.add({column.at: Verdict("label", "it names each row's box")})
        elif verdict.other == "tags":
            roles.add({column.at: verdict._replace(other="label")})
