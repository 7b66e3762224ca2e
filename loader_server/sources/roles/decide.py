"""Each column's role: by `--column`, else by `--like`, else by the format, else by a guess."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.fields.table import RESERVED
from loader_server.sources import column_names
from loader_server.sources.conforming import lacks
from loader_server.sources.like import Reading
from loader_server.sources.roles import files, geometry, guesses, layouts
from loader_server.sources.roles.advice import SINGLE, doubts_of
from loader_server.sources.roles.evidence import OPTIONAL_TEXT, Origin, Roles, Verdict, Verdicts
from loader_server.sources.roles.overrides import Overrides, column_flag
from loader_server.sources.roots import Root
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.table import SECOND, Doubt


@dataclass(frozen=True)
class Column:
    """`at` counts from 0. `origin` is what gave it its role, and `meaning` the name to go by."""

    at: int
    name: str
    role: str
    why: str
    doubt: str
    origin: Origin
    meaning: str
    content: str

    @property
    def holds_numbers(self) -> bool:
        return self.content == "numbers"

    @property
    def holds_lists(self) -> bool:
        return self.content == "lists"


class Decision(NamedTuple):
    """The columns are in the order of `--like`, or else of the sheet.

    `is_told` says that the layout was not guessed. Each doubt has the flags that confirm it.
    """

    columns: list[Column]
    layout: str | None
    is_told: bool
    doubts: dict[Doubt, str]

    @property
    def warnings(self) -> list[str]:
        return [doubt.warning(flags) for doubt, flags in self.doubts.items()]

    def having(self, *roles: str) -> list[Column]:
        return [column for column in self.columns if column.role in roles]


def decide(
    sheet: Sheet,
    overrides: Overrides,
    root: Root,
    wanted: str | None,
    stated: Verdicts | None = None,
) -> Decision:
    """`wanted` is the format, if a flag has told it.

    `stated` is what the format or the columns' types say, which only flags and `--like` overrule.
    """
    roles, like = Roles(sheet, root), overrides.like
    flagged = overrides.flagged(sheet.names)
    if like:
        roles.add(_liked(like, sheet, flagged))
    roles.add(
        {at: Verdict(role, "--column says so", origin="flag") for at, role in flagged.items()}
    )
    left_open = _left_open(stated or {}, roles)
    if IMAGE not in roles.taken | {verdict.role for verdict in left_open.values()}:
        _find_image(roles, overrides, root)
    roles.add(left_open)
    layout = _guess(roles, overrides, wanted)
    columns = _columns(roles, like)
    _check_single(sheet.where, columns)
    _check_own_names(sheet.where, columns)
    return Decision(columns, layout, wanted in layouts.LAYOUTS, doubts_of(roles))


def _liked(like: Reading, sheet: Sheet, flagged: dict[int, str]) -> Verdicts:
    """The other's roles, for the columns that no flag speaks of."""
    names, given_away = like.spelled(sheet.names), {*SINGLE, "box"} & set(flagged.values())
    roles = {at: role for at, role in like.roles_of(names).items() if at not in flagged}
    for role in ("landmarks", "box"):
        missing = [name for name in like.roles if like.roles[name] == role and name not in names]
        if missing and role in roles.values() and not flagged:
            raise lacks(sheet.file, missing)
    told = Verdict("skip", "--like says so", origin="like")
    return {
        at: told if role in given_away else told._replace(role=_inherited(like, names[at], role))
        for at, role in roles.items()
    }


def _inherited(like: Reading, name: str, role: str) -> str:
    if role == "text" and (field := like.field(name)) and field.is_optional:
        return OPTIONAL_TEXT
    # A lone second file is left open, so that --mask-values can overrule its kind.
    return SECOND if [role] == like.file_keys else role


def _left_open(stated: Verdicts, told: Roles) -> Verdicts:
    taken = set(SINGLE) & told.taken
    return {at: x for at, x in stated.items() if at not in told.verdicts and x.role not in taken}


def _find_image(roles: Roles, overrides: Overrides, root: Root) -> None:
    """A glob leaves the image alone, so that '*=skip' means all the others."""
    sheet = roles.sheet
    named = overrides.flagged(sheet.names, globs=False)
    liked = {at for at, verdict in roles.verdicts.items() if verdict.origin == "like"}
    candidates = [each for each in roles.columns if each.at not in named and each.at not in liked]
    if not (found := files.guess_image(candidates, root)):
        raise LoaderError(
            f"{sheet.where}: no column is left for the image. Name it with --column "
            f"NAME=image. The columns are: {column_names.listed(sheet.names)}."
        )
    roles.add(found)


def _guess(roles: Roles, overrides: Overrides, wanted: str | None) -> str | None:
    """Give the remaining columns their roles. Returns the layout, if they have one."""
    if overrides.per_image and "box" not in roles.taken:
        roles.add(geometry.numbered_corners(roles.free))
    guessed, layout = roles.free, None
    _check_names_differ(roles)
    if roles.sheet.has_names and overrides.like:
        guesses.beside_like(roles, overrides.like, is_forced=bool(wanted))
    elif roles.sheet.has_names:
        guesses.by_names(roles, is_forced=bool(wanted))
    elif roles.sheet.delimiter:
        layout = guesses.by_places(roles, wanted)
    else:
        guesses.rest_of_rows(roles, is_told=bool(wanted) or overrides.knows_classes)
    if overrides.per_image and roles.taken & {"box", "label"} == {"box"}:
        guesses.class_of_boxes(roles, guessed)
    if overrides.knows_classes:
        roles.add({x.at: roles.verdicts[x.at]._replace(doubt="") for x in roles.having("label")})
    return layout


def _columns(roles: Roles, like: Reading | None) -> list[Column]:
    sheet, columns = roles.sheet, []
    names = like.spelled(sheet.names) if like else sheet.names
    for at, (role, why, doubt, _, alias, origin) in roles.verdicts.items():
        meaning, content = (
            names[at] if sheet.has_names else alias,
            roles.columns[at].content_as(role),
        )
        columns.append(Column(at, names[at], role, why, doubt, origin, meaning, content))
    ranks = {name: rank for rank, name in enumerate(like.column_roles if like else ())}
    return sorted(columns, key=lambda column: (ranks.get(column.name, len(ranks)), column.at))


def _check_names_differ(roles: Roles) -> None:
    """Names that are only alike will do, where both columns have their roles."""
    earlier: dict[str, int] = {}
    names, skipped = roles.sheet.names, set(roles.having("skip"))
    for column in roles.columns:
        key, at = column_names.key_of(column.name), column.at
        if not key or column in skipped or (first := earlier.setdefault(key, at)) == at:
            continue
        if names[first] == names[at] or not {first, at} <= roles.verdicts.keys():
            raise LoaderError(
                f"{roles.sheet.where}: two columns of the header are called {printable(key)}. "
                f"Rename one, or pass --column {at + 1}=skip."
            )


def _check_single(where: str, columns: Sequence[Column]) -> None:
    for role in SINGLE:
        own = [column for column in columns if column.role == role]
        # A class may have a number and a name.
        is_named = role == "label" and sorted(each.holds_numbers for each in own) == [False, True]
        if len(own) > 1 and not is_named:
            names = [column.name or str(column.at + 1) for column in own]
            raise LoaderError(
                f"{where}: a sample has one {role}, and these columns all have that role: "
                f"{column_names.listed(names)}. Give the others another, as in "
                f"{column_flag(names[-1], 'skip')}."
            )


def _check_own_names(where: str, columns: Sequence[Column]) -> None:
    for column in columns:
        if column.role in ("text", "integer") and (not column.name or column.name in RESERVED):
            fault = f"{printable(column.name)} is a batch key" if column.name else "it has none"
            raise LoaderError(
                f"{where}: column {column.at + 1} would be a field under its own name, but "
                f"{fault}. Rename the column, or give it another role."
            )
