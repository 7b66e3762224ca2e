"""Give each column of a list its role: by `--column`, else by `--like`, else by a guess."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.fields.table import RESERVED
from loader_server.sources import cells
from loader_server.sources import column_names as words
from loader_server.sources.header import Header
from loader_server.sources.like import Reading, lacks
from loader_server.sources.listing import ARRAY_END, IMAGE_END, Listing
from loader_server.sources.overrides import Overrides, column_flag
from loader_server.sources.table import FILE_KEYS, SECOND, location

# Roles that only a guess gives. Numbers become `attributes` or `values` once all are read.
NUMBERS, OPTIONAL_TEXT = "numbers", "optional text"
_SINGLE = (IMAGE, *FILE_KEYS, "label", "split")


@dataclass(frozen=True)
class Column:
    """`at` counts from 0. `origin` is what gave it its role."""

    at: int
    name: str
    role: str
    origin: Literal["flag", "like", "guess"]


@dataclass(frozen=True)
class _Evidence:
    """What a guess goes by: the columns' names, and rows from all over the list."""

    listing: Listing
    header: Header
    keys: list[str]
    probe: list[list[str]]

    @property
    def where(self) -> str:
        return location(self.listing.file, self.header.line)

    def filled(self, at: int) -> list[str]:
        return [row[at] for row in self.probe if at < len(row) and row[at]]

    def mostly(self, at: int, holds: Callable[[str], object]) -> bool:
        filled = self.filled(at)
        return sum(bool(holds(cell)) for cell in filled) > len(filled) / 2


def decide(
    listing: Listing, header: Header, overrides: Overrides, forced: bool, notes: list[str]
) -> list[Column]:
    """All columns, in the order of `--like` or else of the list. `forced` is `--format csv`."""
    like = overrides.like
    keys = [words.key_of(name) for name in header.names]
    seen = _Evidence(listing, header, keys, [header.cells(row) for _, row in listing.probe()])
    names = like.spelled(header.names) if like else header.names
    flagged = overrides.flagged(header.names)
    liked = _liked(like, names, flagged, listing.file) if like else {}
    if IMAGE not in (liked | flagged).values():
        # A glob leaves the image alone, so that '*=skip' means all the others.
        image = _guess_image(seen, liked | overrides.flagged(header.names, globs=False))
        flagged.pop(image, None)
        guessed = {image: IMAGE}
        if not (forced or flagged or liked):
            _check_is_header(seen, image)
    else:
        guessed = {}
    given = liked | flagged | guessed
    _check_names_differ(seen, given)
    rest = [at for at in range(len(names)) if at not in given]
    if like is None:
        guessed |= _guess(seen, given, forced)
        _note_guesses(seen, guessed, notes)
    else:
        guessed |= _guess_like(seen, given, like, forced)
        if left_out := [names[at] for at in rest if guessed[at] == "skip" and _is_of_use(keys[at])]:
            notes.append(
                f"{seen.where}: these columns are left out, as the data of --like lacks them: "
                f"{words.listed(left_out)}. Give one a role with --column to read it."
            )
    columns = [Column(at, names[at], role, "guess") for at, role in guessed.items()]
    columns += [Column(at, names[at], role, "like") for at, role in liked.items()]
    columns += [Column(at, names[at], role, "flag") for at, role in flagged.items()]
    ranks = {name: rank for rank, name in enumerate(like.column_roles if like else ())}
    columns.sort(key=lambda column: (ranks.get(column.name, len(ranks)), column.at))
    _check_conflicts(seen.where, columns)
    return columns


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


def _image_columns(seen: _Evidence, taken: dict[int, str]) -> list[int]:
    free = [at for at in range(len(seen.keys)) if at not in taken]
    images = [at for at in free if seen.mostly(at, IMAGE_END.search)]
    return sorted(
        images, key=lambda at: bool(re.search("mask|target|label|seg|annot", seen.keys[at]))
    )


def _guess_image(seen: _Evidence, taken: dict[int, str]) -> int:
    named = [at for at, key in enumerate(seen.keys) if key and words.PATH.fullmatch(key)]
    for at in (*_image_columns(seen, taken), *named, 0):
        if at not in taken:
            return at
    raise LoaderError(
        f"{seen.where}: no column is left for the image. Name it with --column NAME=image. The "
        f"columns are: {words.listed(seen.header.names)}."
    )


def _check_is_header(seen: _Evidence, image: int) -> None:
    key = seen.keys[image]
    names_path = (key or seen.header.delimiter != " ") and words.PATH.fullmatch(key)
    if not (seen.header.counted or names_path or any(map(words.is_known, seen.keys))):
        raise LoaderError(
            f"{seen.where}: this could be a title or the columns' names. Start a title with #, or "
            "pass --format csv if they are names."
        )


def _check_names_differ(seen: _Evidence, given: dict[int, str]) -> None:
    earlier: dict[str, int] = {}
    for at, key in enumerate(seen.keys):
        if not key or given.get(at) == "skip" or (first := earlier.setdefault(key, at)) == at:
            continue
        if seen.header.names[first] == seen.header.names[at] or not {first, at} <= given.keys():
            raise LoaderError(
                f"{seen.where}: two columns are called {printable(key)}. Rename one, or pass "
                f"--column {at + 1}=skip."
            )


def _check_conflicts(where: str, columns: Sequence[Column]) -> None:
    for role in _SINGLE:
        names = [column.name or str(column.at + 1) for column in columns if column.role == role]
        if len(names) > 1:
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


def _is_of_use(key: str) -> bool:
    return key not in ("", "id", "index", "box_size") and not key.startswith("unnamed")


def _guess(seen: _Evidence, given: dict[int, str], forced: bool) -> dict[int, str]:
    """A role for each column that has none yet."""
    roles = _guess_files(seen, given)
    free = [at for at in range(len(seen.keys)) if at not in given and at not in roles]
    if "box" not in given.values():
        roles |= dict.fromkeys(_guess_box(seen, free, forced), "box")
    coordinates = {at: words.coordinate_of(key) for at, key in enumerate(seen.keys)}
    points = {
        each[0]
        for at, each in coordinates.items()
        if each and each[1] != "v" and (given | roles).get(at, "landmarks") == "landmarks"
    }
    taken = set(given.values())
    for at in free:
        key, coordinate = seen.keys[at], coordinates[at]
        if at in roles:
            continue
        if "label" not in taken and _is_class(seen, at):
            roles[at] = "label"
        elif "split" not in taken and words.SPLIT.fullmatch(key):
            roles[at] = "split"
        elif coordinate:
            roles[at] = "landmarks" if coordinate[0] in points else NUMBERS
        elif seen.mostly(at, cells.is_number):
            roles[at] = NUMBERS if _is_of_use(key) else "skip"
        elif not _is_of_use(key):
            roles[at] = OPTIONAL_TEXT if key and seen.filled(at) else "skip"
        elif len(seen.keys) == 2:
            roles[at] = "text" if _is_caption(seen, at) else "label"
        else:
            roles[at] = OPTIONAL_TEXT
        taken.add(roles[at])
    return roles


def _guess_files(seen: _Evidence, given: dict[int, str]) -> dict[int, str]:
    """The columns of further files. What a lone one holds is left to a look at its files."""
    free = [at for at in range(len(seen.keys)) if at not in given]
    images = _image_columns(seen, given)
    arrays = [at for at in free if seen.mostly(at, ARRAY_END.search)]
    named = [at for at in (*images, *arrays) if words.DEPTH.fullmatch(seen.keys[at])]
    others = [at for at in images if at not in named]
    if named and others and "depth" not in given.values():
        return {named[0]: "depth", others[0]: SECOND}
    return dict.fromkeys((images or named or arrays * (len(seen.keys) == 2))[:1], SECOND)


def _guess_box(seen: _Evidence, free: list[int], forced: bool) -> list[int]:
    bare = {seen.keys[at].replace("_", ""): at for at in free}
    fitting = [form for form in words.BOXES if set(form) <= set(bare)]
    # A width that stands before the corner is the image's.
    form = next(
        (form for form in fitting if form[2] != "width" or bare["width"] > bare[form[0]]), ()
    )
    if form[:1] == ("x1",) and "x2" in bare:
        form = ()
    corners = {"x1", "y1", "x2", "y2"}, {"x0", "y0", "x1", "y1"}
    numbered = {key for key in bare if re.fullmatch(r"[xy]\d+", key)}
    if not form and numbered in corners and not forced:
        flags = " ".join(
            column_flag(seen.header.names[bare[key]], "box") for key in sorted(numbered)
        )
        raise LoaderError(
            f"{seen.where}: these four columns could be a box or two points. For a box, call them "
            f"xmin, ymin, xmax, ymax, or pass {flags}. For two points, pass --format csv."
        )
    return [bare[name] for name in form]


def _is_class(seen: _Evidence, at: int) -> bool:
    key = seen.keys[at]
    is_id = key == "id" and len(seen.keys) == 2 and not seen.mostly(at, cells.is_number)
    if not (is_id or words.CLASS.fullmatch(key)):
        return False
    return not any(cells.is_number(cell) and cells.number(cell) % 1 > 0 for cell in seen.filled(at))


def _is_caption(seen: _Evidence, at: int) -> bool:
    def is_phrase(cell: str) -> bool:
        # Chinese, Japanese and Thai have no blanks between their words.
        return " " in cell or len(cell) > 5 and min(cell[:5]) > "\u0dff"

    if not (words.CAPTION.fullmatch(seen.keys[at]) and seen.mostly(at, is_phrase)):
        return False
    # All rows count: in a few of them, a thousand classes would look distinct too.
    texts = [
        cell for _, row in seen.listing.rows for cell in seen.header.cells(row)[at : at + 1] if cell
    ]
    return len(set(texts)) > len(texts) / 2


def _guess_like(
    seen: _Evidence, given: dict[int, str], like: Reading, forced: bool
) -> dict[int, str]:
    """Guess only for the fields whose columns `--like` does not know."""
    wanted = {field.name for field in like.schema if field.name in ("label", "landmarks", "box")}
    wanted |= {SECOND} if set(like.file_keys) - set(like.roles.values()) else set()
    wanted |= set() if like.roles else {"split"}
    wanted -= {*like.roles.values(), *given.values()}
    if not wanted:
        return {at: "skip" for at in range(len(seen.keys)) if at not in given}
    roles = {}
    for at, role in _guess(seen, given, forced or "box" not in wanted).items():
        role = "label" if role == "text" else role
        roles[at] = role if role in wanted else "skip"
    return roles


def _note_guesses(seen: _Evidence, guessed: dict[int, str], notes: list[str]) -> None:
    """Say what is not read as it may be meant. A text that cannot be a field becomes `skip`."""
    names = seen.header.names
    texts = [at for at, role in guessed.items() if role == OPTIONAL_TEXT]
    if clashing := [at for at in texts if names[at] in RESERVED]:
        guessed |= dict.fromkeys(clashing, "skip")
        notes.append(
            f"{seen.where}: these columns hold text and are not read, as their names are batch "
            f"keys: {words.listed([names[at] for at in clashing])}. Rename one to read it."
        )
    if kept := [names[at] for at in texts if at not in clashing and _is_of_use(seen.keys[at])]:
        notes.append(
            f"{seen.where}: these columns hold text and are in no batch: {words.listed(kept)}. To "
            f"get one, name it in fields=, or pass {column_flag(kept[0], 'text')}. For a column "
            f"of classes, pass {column_flag(kept[0], 'label')}."
        )
    if not seen.header.line and (
        numbers := [names[at] for at in guessed if guessed[at] == NUMBERS]
    ):
        notes.append(
            f"{seen.where} has no header, and these columns are read as numbers that no op moves: "
            f"{words.listed(numbers)}. Give them their roles with --column."
        )
