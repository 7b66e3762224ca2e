"""Each column's role: by `--column`, else by `--like`, else by the format, else by a guess."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE
from loader_server.fields.table import RESERVED
from loader_server.sources.conforming import lacks
from loader_server.sources.like import Reading
from loader_server.sources.roles import column_names as words
from loader_server.sources.roles import files, geometry, labels, layouts, rest, unnamed
from loader_server.sources.roles.evidence import (
    ID,
    NUMBERS,
    OPTIONAL_TEXT,
    Profile,
    Verdict,
    Verdicts,
)
from loader_server.sources.roles.overrides import Overrides, column_flag, column_flags
from loader_server.sources.roots import Root
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.table import FILE_KEYS, SECOND, location

_SINGLE = (IMAGE, *FILE_KEYS, "label", "split")
# How `--column` would confirm a role that only a guess gives.
_CONFIRMED = {NUMBERS: "values", OPTIONAL_TEXT: "skip", ID: "skip", SECOND: "target_image"}


@dataclass(frozen=True)
class Column:
    """`at` counts from 0. `origin` is what gave it its role, and `meaning` the name to go by."""

    at: int
    name: str
    role: str
    why: str
    doubt: str
    origin: Literal["flag", "like", "guess"]
    meaning: str
    sort: str

    @property
    def holds_numbers(self) -> bool:
        return self.sort == "numbers"

    @property
    def holds_lists(self) -> bool:
        return self.sort == "lists"


class Decision(NamedTuple):
    """The columns are in the order of `--like`, or else of the sheet.

    `is_told` says that the layout was not guessed.
    """

    columns: list[Column]
    layout: str | None
    is_told: bool
    warnings: list[str]

    def having(self, *roles: str) -> list[Column]:
        return [column for column in self.columns if column.role in roles]


def decide(
    sheet: Sheet,
    overrides: Overrides,
    root: Root,
    wanted: str | None,
    stated: Verdicts | None = None,
) -> Decision:
    """`wanted` is a layout, or `csv` where the sheet must be read by names.

    `stated` is what the columns' types say, which only flags and `--like` overrule.
    """
    like = overrides.like
    profiles = [Profile(sheet, at) for at in range(len(sheet.names))]
    names = like.spelled(sheet.names) if like else sheet.names
    flagged = overrides.flagged(sheet.names)
    liked = _liked(like, names, flagged, sheet.file) if like else {}
    guessed: Verdicts = {}
    if IMAGE not in (liked | flagged).values():
        # A glob leaves the image alone, so that '*=skip' means all the others.
        guessed = _guess_image(
            sheet, profiles, liked | overrides.flagged(sheet.names, globs=False), root
        )
        flagged.pop(min(guessed), None)
    guessed |= _left_open(stated or {}, liked | flagged)
    given = liked | flagged | {at: each.role for at, each in guessed.items()}
    if overrides.per_image and "box" not in given.values():
        guessed |= geometry.numbered_corners([each for each in profiles if each.at not in given])
        given |= {at: each.role for at, each in guessed.items()}
    layout = None
    if sheet.has_names:
        _check_names_differ(sheet, given)
        guessed |= _guess_named(sheet, profiles, given, like, is_forced=wanted is not None)
    else:
        layout, by_place = _guess_unnamed(sheet, profiles, given, wanted)
        guessed |= by_place
    guessed |= _settled_classes(profiles, given, guessed, overrides)

    def column(at: int, verdict: Verdict, origin: Literal["flag", "like", "guess"]) -> Column:
        meaning = names[at] if sheet.has_names else verdict.alias
        role, why, doubt, *_ = verdict
        return Column(at, names[at], role, why, doubt, origin, meaning, profiles[at].sort_as(role))

    columns = [column(at, verdict, "guess") for at, verdict in guessed.items()]
    columns += [column(at, Verdict(role, "--like says so"), "like") for at, role in liked.items()]
    columns += [
        column(at, Verdict(role, "--column says so"), "flag") for at, role in flagged.items()
    ]
    ranks = {name: rank for rank, name in enumerate(like.column_roles if like else ())}
    columns.sort(key=lambda column: (ranks.get(column.name, len(ranks)), column.at))
    _check_conflicts(sheet.where, columns)
    return Decision(columns, layout, wanted in layouts.LAYOUTS, _warnings(sheet, guessed))


def _left_open(stated: Verdicts, told: dict[int, str]) -> Verdicts:
    taken = set(_SINGLE) & set(told.values())
    return {at: each for at, each in stated.items() if at not in told and each.role not in taken}


def _settled_classes(
    profiles: list[Profile], given: dict[int, str], guessed: Verdicts, overrides: Overrides
) -> Verdicts:
    """What the flags tell of the class. A box's may be called `name`, as in VOC."""
    classes = {at: verdict for at, verdict in guessed.items() if verdict.role == "label"}
    if overrides.per_image and not classes and "label" not in given.values():
        named = (
            x for x in profiles if x.at not in given and x.words == ("name",) and x.sort == "text"
        )
        offered = {at: x._replace(other="label") for at, x in guessed.items() if x.other == "tags"}
        return offered | {
            column.at: Verdict("label", "it names each row's box") for column in named
        }
    return {at: x._replace(doubt="") for at, x in classes.items() if overrides.knows_classes}


def _guess_image(
    sheet: Sheet, profiles: list[Profile], taken: dict[int, str], root: Root
) -> Verdicts:
    if found := files.guess_image([each for each in profiles if each.at not in taken], root):
        return found
    raise LoaderError(
        f"{sheet.where}: no column is left for the image. Name it with --column "
        f"NAME=image. The columns are: {words.listed(sheet.names)}."
    )


def _liked(like: Reading, names: list[str], flagged: dict[int, str], file: str) -> dict[int, str]:
    """The other's roles, for the columns that no flag speaks of."""
    roles = {}
    for at, role in like.roles_of(names).items():
        field = like.field(names[at])
        if at in flagged:
            continue
        if role in (*_SINGLE, "box") and role in flagged.values():
            roles[at] = "skip"
        elif role == "text" and field and field.is_optional:
            roles[at] = OPTIONAL_TEXT
        else:
            # A lone second file is left open, so that --mask-values can overrule its kind.
            roles[at] = SECOND if [role] == like.file_keys else role
    for role in ("landmarks", "box"):
        missing = [name for name in like.roles if like.roles[name] == role and name not in names]
        if missing and role in roles.values() and not flagged:
            raise lacks(file, missing)
    return roles


def _guess(
    sheet: Sheet, profiles: list[Profile], given: dict[int, str], is_forced: bool
) -> Verdicts:
    """A role for each named column that has none yet. Each step sees what the others left."""
    verdicts: Verdicts = {}

    def free() -> list[Profile]:
        return [each for each in profiles if each.at not in given and each.at not in verdicts]

    def has(*roles: str) -> bool:
        return not {*given.values(), *(each.role for each in verdicts.values())}.isdisjoint(roles)

    def having(role: str) -> list[Profile]:
        return [profiles[at] for at in given if given[at] == role]

    verdicts |= files.guess_files(free(), having(IMAGE)[0], set(given.values()))
    if not has("box"):
        verdicts |= geometry.guess_box(free(), sheet.where, is_forced)
    verdicts |= geometry.guess_points(free(), having("landmarks"))
    is_pair = sum(each.sort != "nothing" for each in profiles) == 2
    verdicts |= rest.guess_objects(free(), is_pair)
    if not has("split"):
        verdicts |= labels.guess_split(free())
    if not has("label"):
        verdicts |= labels.guess_class(free())
    verdicts |= geometry.doubt_others(free(), has("box", "landmarks"))
    has_class = has("label")
    for column in free():
        if is_pair and column.name and column.sort in ("text", "truths", "lists"):
            verdicts[column.at] = labels.guess_only_text(column)
        else:
            verdicts[column.at] = rest.guess(column, has_class, not sheet.delimiter)
    return verdicts


def _guess_named(
    sheet: Sheet,
    profiles: list[Profile],
    given: dict[int, str],
    like: Reading | None,
    is_forced: bool,
) -> Verdicts:
    """Under `--like`, guess only for the fields whose columns it does not know."""
    if like is None:
        return _guess(sheet, profiles, given, is_forced)
    wanted = {field.name for field in like.schema if field.name in ("label", "landmarks", "box")}
    wanted |= {"label", "landmarks", "box"} if like.field(BOXES) else set()
    wanted |= {SECOND} if set(like.file_keys) - set(like.roles.values()) else set()
    wanted |= set() if like.roles else {"split"}
    wanted -= {*like.roles.values(), *given.values()}
    verdicts = _guess(sheet, profiles, given, is_forced or "box" not in wanted)
    for at, verdict in verdicts.items():
        role = "label" if verdict.role in ("text", "tags") else verdict.role
        is_of_use = role not in (ID, "skip") and profiles[at].sort != "nothing"
        doubt = "is left out, as the data of --like lacks it" if is_of_use else ""
        left_out = Verdict("skip", "the data of --like lacks it", doubt, _CONFIRMED.get(role, role))
        verdicts[at] = Verdict(role, verdict.why) if role in wanted else left_out
    return verdicts


def _guess_unnamed(
    sheet: Sheet, profiles: list[Profile], given: dict[int, str], wanted: str | None
) -> tuple[str | None, Verdicts]:
    """The layout, if the sheet has one, and a role for each column that has none yet."""
    where = location(sheet.file, int(sheet.lines[0]))
    image = profiles[min(given, key=lambda at: given[at] != IMAGE)]
    others = [each for each in profiles if each is not image and any(each.cells)]
    free = [each for each in others if each.at not in given]
    layout = wanted if wanted in layouts.LAYOUTS else None
    if layout:
        verdicts = layouts.assign(layout, others, where, f"that is the format {layout}", "")
    elif len(given) > 1 or wanted:
        verdicts = {each.at: rest.guess_beside_flags(each) for each in free}
        verdicts |= files.guess_files(free, image, set(given.values()))
    elif image.at == 0 and free and all(each.sort in ("numbers", "nothing") for each in free):
        layout, why, doubt = layouts.detect(free, where)
        verdicts = layouts.assign(layout, free, where, why, doubt)
    else:
        verdicts = unnamed.guess_or_refuse(free, image, where)
    empty = Verdict("skip", "it is empty")
    return layout, {at: verdicts.get(at, empty) for at in range(len(profiles)) if at not in given}


def _check_names_differ(sheet: Sheet, given: dict[int, str]) -> None:
    earlier: dict[str, int] = {}
    for at, key in enumerate(map(words.key_of, sheet.names)):
        if not key or given.get(at) == "skip" or (first := earlier.setdefault(key, at)) == at:
            continue
        if sheet.names[first] == sheet.names[at] or not {first, at} <= given.keys():
            raise LoaderError(
                f"{sheet.where}: two columns of the header are called {printable(key)}. Rename "
                f"one, or pass --column {at + 1}=skip."
            )


def _check_conflicts(where: str, columns: Sequence[Column]) -> None:
    for role in _SINGLE:
        own = [column for column in columns if column.role == role]
        # A class may have a number and a name.
        is_named = role == "label" and sorted(each.holds_numbers for each in own) == [False, True]
        if len(own) > 1 and not is_named:
            names = [column.name or str(column.at + 1) for column in own]
            raise LoaderError(
                f"{where}: a sample has one {role}, and these columns all have that role: "
                f"{words.listed(names)}. Give the others another, as in "
                f"{column_flag(names[-1], 'skip')}."
            )
    for column in columns:
        if column.role in ("text", "integer") and (not column.name or column.name in RESERVED):
            fault = f"{printable(column.name)} is a batch key" if column.name else "it has none"
            raise LoaderError(
                f"{where}: column {column.at + 1} would be a field under its own name, but "
                f"{fault}. Rename the column, or give it another role."
            )


def _warnings(sheet: Sheet, verdicts: Verdicts) -> list[str]:
    """One for each doubt, with the flags that confirm the reading, and those that change it."""
    groups: dict[tuple[str, str, str], list[tuple[int, str]]] = {}
    for at, (role, _, doubt, other, _) in sorted(verdicts.items()):
        if doubt:
            key = doubt, _CONFIRMED.get(role, role), other
            groups.setdefault(key, []).append((at, sheet.names[at] if sheet.has_names else ""))
    warnings = []
    for (doubt, role, other), columns in groups.items():
        shown = [name or str(at + 1) for at, name in columns]
        named = words.listed(shown) if len(shown) < 7 else printable(f"{shown[0]} to {shown[-1]}")
        subject = f"the column {named}" if len(shown) == 1 else f"each of the columns {named}"
        changing = column_flags(columns[:1] if other in _SINGLE else columns, other)
        if other == "text" and shown[0] in RESERVED:
            changing = "--column caption=text, once you have renamed the column to caption"
        warnings.append(
            f"{sheet.where}: {subject} {printable(doubt)}. Pass {column_flags(columns, role)} if "
            f"that is right{f', or else another role, as in {changing}' if other else ''}."
        )
    return warnings
