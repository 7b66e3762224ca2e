"""Give columns the roles that `--column`, `--like` or the format state, and those of files."""

from collections.abc import Iterable

from msgspec.structs import replace

from loader_client.protocol.fields import BOXES, IMAGE, IMAGE_ID, TEXT
from loader_client.protocol.urls import is_url
from loader_server.fields.table import BARRED_TO_EXTRAS, EXTRA_ROLES, RESERVED, ROLES, second_files
from loader_server.sources import column_names as names
from loader_server.sources.mapping.column_map import (
    CLASS_NAME,
    FILE_ROLES,
    NO_CELLS,
    OPTIONAL_TEXT,
    SINGLE_FILE_ROLES,
    ColumnRole,
    Flags,
)
from loader_server.sources.mapping.columns import Column, first_as, flags_for, unclear
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.spec import Reading

# Only one column of a list can have each of these roles.
_SINGLE = (*SINGLE_FILE_ROLES, "label", "split", BOXES)
_OF_ONE_WIDTH = ("landmarks", "box", "values", "attributes")


class Roles:
    """One list's columns, and the roles that they have so far."""

    def __init__(self, columns: list[Column], flags: Flags) -> None:
        self.columns, self.flags = columns, flags
        self.given: dict[Column, ColumnRole] = {}
        unstated = [column.name for column in columns if not column.hint.role]
        self.has_header = not names.are_numbers(unstated)

    def give(self, columns: Iterable[Column], role: str, why: str, **more: object) -> None:
        for column in list(columns):
            self.given[column] = replace(ColumnRole(column.name, column.number, role, why), **more)

    def free(self, *kinds: str) -> list[Column]:
        """Return the columns without a role, or those of them that are of these kinds."""
        free = (column for column in self.columns if column not in self.given)
        return [column for column in free if not kinds or column.kind in kinds]

    def having(self, *roles: str) -> list[Column]:
        return [x for x in self.columns if x in self.given and self.given[x].role in roles]


def give_explicit(roles: Roles, is_joined: bool) -> None:
    """Give the roles that flags and the format state, and find the image."""
    flags, titles = roles.flags, [column.name for column in roles.columns]
    named = {
        roles.columns[index]: flag.role
        for flag in flags.columns
        for index in (flag.matched if flag.role == IMAGE else flag.named)(titles)
    }
    # The numbers of a joined list without a header mean other columns than those of `--like`.
    liked = _liked(roles, flags.like) if flags.like and (roles.has_header or not is_joined) else {}
    stated = {x: x.hint.role for x in roles.columns if x.hint.role not in ("", OBJECTS)}
    sources = (
        (named, "flag", "--column says so"),
        (liked, "like", "--like says so"),
        (stated, "format", "its format says so"),
    )
    for wishes, origin, why in sources:
        taken = {role.role for role in roles.given.values()} & {*_SINGLE, "box"}
        for column, role in wishes.items():
            if column not in roles.given and (role not in taken or origin == "like"):
                roles.give([column], "skip" if role in taken else role, why, origin=origin)
    if not roles.having(IMAGE):
        roles.give([_image(roles)], IMAGE, "it names the images")
    # A glob leaves the image alone, so that '*=skip' means all the others.
    kept = {*roles.having(IMAGE), *(x for x in roles.columns if x.hint.role in ("skip", "name"))}
    for flag in flags.columns:
        matched = (roles.columns[index] for index in flag.matched(titles))
        roles.give((x for x in matched if x not in kept), flag.role, sources[0][2], origin="flag")


def their_roles(like: Reading) -> dict[str, str]:
    """Return the roles of its columns, or as many of them as its schema tells."""
    if like.roles:
        return like.roles
    lists = (field for field in like.schema if field.name in ("attributes", "values"))
    roles = {name: field.name for field in lists for name in field.names if not name.isdigit()}
    return roles | {field.name: TEXT for field in like.schema if field.kind == TEXT}


def _liked(roles: Roles, like: Reading) -> dict[Column, str]:
    """Return the roles of the other's columns. A format or a layout gives its own again."""
    theirs = their_roles(like) if roles.has_header or like.format == "csv" else {}
    spelled = {name.casefold(): name for name in theirs} | {name: name for name in theirs}
    files = list(second_files(like.schema, theirs).names)
    liked = {}
    for column in roles.columns:
        name = spelled.get(column.name) or spelled.get(column.name.casefold())
        if name is None or theirs[name] == IMAGE_ID or column.hint.role and theirs[name] != "skip":
            continue
        field = like.field(name)
        if theirs[name] == TEXT and field and field.is_optional:
            liked[column] = OPTIONAL_TEXT
        else:
            # A lone second file stays open, so that `--mask-values` can overrule its kind.
            liked[column] = SECOND if [theirs[name]] == files else theirs[name]
    return liked


def _is_second(column: Column) -> bool:
    words = names.MASK_WORDS | names.TARGET_WORDS | names.CONTROL_WORDS | {"depth"}
    return not words.isdisjoint(column.words)


def _has_urls(column: Column) -> bool:
    return any(map(is_url, column.paths(1)))


def _image(roles: Roles) -> Column:
    paths = roles.free("file") or roles.free("path")
    paths = [column for column in paths if not _has_urls(column)] or paths
    called = [column for column in paths if column.words == (IMAGE,)]
    inputs = [column for column in paths if not names.INPUT_WORDS.isdisjoint(column.words)]
    found = [column for column in paths if not _is_second(column)] or paths
    # The order of a shard's members is often only that of the alphabet.
    if roles.free("file") and len(found := called or inputs or found) > 1:
        raise unclear(found, "could each be the image", flags_for(found[:1], IMAGE))
    ids = [column for column in roles.free("text", "number") if names.names_path(column.name)]
    # Beside `image_id`, a bare `id` only numbers the rows.
    found += sorted(ids, key=lambda column: (column.words == ("id",), column.kind != "text"))
    found += [column for column in roles.free("text", "number") if column.number == 1]
    if not found:
        raise unclear(roles.columns, "may name no images", "--column NAME=image")
    return found[0]


def give_files(roles: Roles) -> None:
    """Give the roles of further files. What a lone one holds is left to a look at it."""
    image = roles.having(IMAGE)[0]
    # A shard holds its files, so a path or a URL there only tells where one came from.
    kinds = ["file"] if image.kind == "file" and not image.hint.role else ["file", "path"]
    paths = [column for column in roles.free(*kinds) if _has_urls(column) == _has_urls(image)]
    depths = [column for column in paths if "depth" in column.words]
    if len(depths) == 1 and (len(paths) > 1 or roles.having(*FILE_ROLES[1:])):
        roles.give(depths, "depth", "its name says so")
        paths.remove(depths[0])
    open_roles = [role for role in ("mask", "target_image") if not roles.having(role, SECOND)]
    # A column such as `path` beside `filename` may name the image again.
    is_alone = open_roles[1:] and all(
        x in paths and not names.names_path(x.name) for x in roles.free()
    )
    if len(paths) == 1 and (is_alone or _is_second(paths[0]) or paths[0].kind == "file"):
        roles.give(paths, SECOND, "it names a second file")
    elif paths:
        fixes = (first_as(paths, role) for role in open_roles)
        raise unclear(
            paths, "may name masks, targets or other pixels", *fixes, *EXTRA_ROLES, "skip"
        )


def finished(roles: Roles) -> tuple[ColumnRole, ...]:
    """Check the roles against each other and against the cells, and note what those tell."""
    labels, like = roles.having("label"), roles.flags.like
    if sorted(column.kind for column in labels) == ["number", "text"]:
        texts = [column for column in labels if column.kind == "text"]
        roles.give(texts, CLASS_NAME, "it names the classes", origin=roles.given[texts[0]].origin)
    for role in _SINGLE:
        if len(rivals := roles.having(role)) > 1:
            cause = f"have the role {role}, which only one can have"
            others = [*EXTRA_ROLES, "skip"] if role in FILE_ROLES else ["skip"]
            raise unclear(rivals, cause, *(flags_for(rivals[1:], other) for other in others))
    uses = []
    for column in roles.columns:
        use, is_reserved = roles.given[column], column.name in RESERVED
        is_barred = use.role in EXTRA_ROLES and (
            column.name in (*BARRED_TO_EXTRAS, SECOND)
            or column.name in RESERVED
            and roles.having(column.name)
        )
        if use.role in (TEXT, OPTIONAL_TEXT, "integer", "array") and is_reserved or is_barred:
            raise unclear([column], "cannot be served under the name of a batch key", "skip")
        is_opaque = column.holds_bytes or column.kind == "other" and use.role in ROLES
        if is_opaque and use.role not in ("skip", *(FILE_ROLES if column.kind == "file" else ())):
            raise unclear([column], f"cannot be read as {use.role}", "skip")
        if use.role == "attributes":
            use = replace(use, is_signed=column.holds_only(-1, 1) and not column.holds_only(1))
        elif use.role == "values" and not is_reserved and not use.alias:
            is_whole = column.is_rounded and not any(x.any() for x in column.wholes[1:])
            use = replace(use, is_exact=bool(like.field(column.name)) if like else is_whole)
        if use.role in _OF_ONE_WIDTH and column.kind in ("numbers", "lists"):
            use = replace(use, width=column.parsed[0].shape[1])
        if use.role == "split":
            use = replace(use, has_rival=len(set(column.rows.named_splits.values())) > 1)
        if use.role not in (IMAGE, "skip") or use.why == NO_CELLS:
            use = replace(use, kind="blank" if column.is_empty else column.kind)
        uses.append(use)
    return tuple(uses)
