"""How the rows of a text list tell its format, and the reader that it then goes to."""

import dataclasses
import re
from collections import Counter

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.boxes import faces
from loader_server.sources.columns.fill import read_columns
from loader_server.sources.conforming import only_flags
from loader_server.sources.formats import plain, retinaface
from loader_server.sources.like import Reading
from loader_server.sources.roles import layouts
from loader_server.sources.roles.column_names import is_known, key_of, words
from loader_server.sources.roles.decide import decide
from loader_server.sources.roles.overrides import Overrides
from loader_server.sources.rows import cells, dialects, notation
from loader_server.sources.rows.dialects import PATH_FIRST, PATH_LAST, Dialect
from loader_server.sources.rows.header import Header, find_header
from loader_server.sources.rows.listing import (
    ARRAY_END,
    IMAGE_END,
    Listing,
    bare,
    clean_path,
    split_path,
)
from loader_server.sources.rows.sheet import Sheet, numbered, usual_width
from loader_server.sources.table import Table, location

# `sibling` starts as `images`: its label files are read once the paths are resolved.
_WITHOUT_COLUMNS = {
    "sibling": plain.read_images,
    "class": plain.read_classes,
    "images": plain.read_images,
    "pairs": plain.read_pairs,
    "retinaface": retinaface.read_retinaface,
}
_WITH_HEADER = ("celeba", "csv")
FORMATS = (*_WITHOUT_COLUMNS, *layouts.FORMATS, *_WITH_HEADER)


def read_list(
    listing: Listing, wanted: str | None, overrides: Overrides, assumed: Assumptions, is_first: bool
) -> Table:
    header = find_header(listing, overrides.expects) if wanted in (None, *_WITH_HEADER) else None
    if header:
        table = _read_with_header(listing, header, wanted, overrides, assumed)
    else:
        # A format is that of the first list, with `--like` as with `--format`.
        own = overrides if is_first else dataclasses.replace(overrides, like=None)
        table = _read_without_header(listing, wanted, own, assumed)
    _tell_titles(table, listing, header, bool(wanted or overrides.columns))
    # RetinaFace's rows name no image, and its reader has judged them all.
    table.problems += (
        listing.problems if table.boxes is None or table.format != "retinaface" else []
    )
    return table


def _tell_titles(table: Table, listing: Listing, header: Header | None, is_told: bool) -> None:
    """Of the rows above the samples that are not read, warn of those that look like no title."""
    for line, row in listing.preamble:
        if header and line >= header.line or row.strip(",; \t").isdigit():
            continue
        said = f"{location(listing.file, line)}: '{printable(row, 60)}' is taken for a title"
        parts = cells.filled(row) or [""]
        is_wordy = cells.delimiter_of(row.strip(",; \t")) == cells.BLANKS
        is_file = re.search(r"\w\.[a-zA-Z]\w+$", parts[0]) or listing.root.knows(parts[0])
        if header:
            table.remarks.append(f"{said}, or for a part of the header.")
        elif is_told or is_wordy and not is_file and sum(map(is_known, parts)) < len(parts) / 2:
            table.remarks.append(f"{said}.")
        else:
            table.notes.append(
                f"{said}. A header needs a name for each cell of a row, and a sample an image's "
                f"ending. If it is a title, start it with '# ', or pass --format {table.format}."
            )


def _read_with_header(
    listing: Listing, header: Header, wanted: str | None, overrides: Overrides, assumed: Assumptions
) -> Table:
    dialect, rows = header.dialect, [*header.samples, *listing.rows]
    is_expected = wanted or overrides.roles_of(header.names)
    starts_with_id = not header.names[0] or words(header.names[0])[-1:] == ("id",)
    is_named = starts_with_id and dialect.delimiter != cells.BLANKS
    if not (is_expected or is_named or header.is_counted or any(map(is_known, header.names))):
        raise LoaderError(
            f"{location(listing.file, header.line)}: this could be a title or the columns' names. "
            "Start a title with #, or pass --format csv if they are names."
        )
    sheet = _sheet(listing, dialect, header.line, header.names, rows)
    sheet.units = dict(enumerate(header.units))
    decision = decide(sheet, overrides, listing.root, wanted and "csv")
    image = next(column for column in decision.columns if column.role == "image")
    is_celeba = header.is_counted or key_of(image.name) in ("image_id", "")
    if image.at:
        _doubt_comments(listing, dialect, sheet, image.at, assumed)
    return read_columns(sheet, decision, "celeba" if is_celeba else "csv", overrides, assumed)


def _sheet(
    listing: Listing, dialect: Dialect, line: int, names: list[str], rows: list[tuple[int, str]]
) -> Sheet:
    split = (dialect.cells(row) for _, row in rows)
    is_run = dialect.delimiter in (PATH_FIRST, PATH_LAST)
    delimiter = (
        cells.delimiter_of(listing.probe[0]).replace("\t", ";") if is_run else dialect.delimiter
    )
    return Sheet(listing.file, line, names, split, [line for line, _ in rows], delimiter)


def _doubt_comments(
    listing: Listing, dialect: Dialect, sheet: Sheet, image: int, assumed: Assumptions
) -> None:
    """Where the path is not first, its file cannot tell `#1,a.jpg` from a row that is put aside."""
    for line, row in listing.comments:
        own = dialect.cells(row)
        is_whole = len(own) == len(sheet.names) and not row.lstrip()[1:2].isspace()
        if is_whole and line > sheet.line and listing.root.knows(clean_path(own[image])):
            doubt = f"{location(listing.file, line)}: the row starts with #, so it is a comment."
            assumed.settle("hash", "comment", doubt)
            return


def _read_without_header(
    listing: Listing, wanted: str | None, overrides: Overrides, assumed: Assumptions
) -> Table:
    kind = _kind(listing)
    roles = overrides.roles_of(numbered(usual_width([_widest(row) for row in listing.probe])))
    name = _told_format(listing, wanted, overrides.like, bool(roles) and kind != "retinaface")
    if (name or kind) == "retinaface" and overrides.per_image:
        return faces.read_retinaface(listing)
    if (reader := _WITHOUT_COLUMNS.get(name or kind)) is not None:
        table = reader(listing, bool(name) or overrides.knows_classes)
        table.header = [] if wanted else numbered(len(table.reasons))
        return table
    name = name or (kind if kind == "wflw" else None)
    return _read_unnamed(
        listing, _dialect(listing, name, kind, roles, assumed), name, overrides, assumed
    )


def _told_format(
    listing: Listing, wanted: str | None, like: Reading | None, has_roles: bool
) -> str | None:
    """What the flags make of a list without a header. Roles by number make it `csv`."""
    if has_roles and wanted not in _WITHOUT_COLUMNS:
        return wanted if wanted in layouts.LAYOUTS else "csv"
    if wanted == "csv":
        raise LoaderError(
            f"{listing.where}: no header row names these columns. Add one, give their roles by "
            "number with --column, or pass another --format."
        )
    if wanted == "celeba":
        return "class"
    return wanted or (_format_of(like) if like else None)


def _read_unnamed(
    listing: Listing, dialect: Dialect, name: str | None, overrides: Overrides, assumed: Assumptions
) -> Table:
    probe = [dialect.cells(row) for row in listing.probe]
    width = max(len(cells.trimmed(row)) for row in probe)
    names = numbered(width if dialect.delimiter == "\t" else dialect.most or usual_width(probe))
    sheet = _sheet(listing, dialect, 0, names, listing.rows)
    decision = decide(sheet, overrides, listing.root, name)
    found = decision.layout if decision.layout in layouts.FORMATS else "csv"
    table = read_columns(sheet, decision, found, overrides, assumed)
    is_guess = not name and not overrides.knows_classes
    if is_guess and table.classes and len(names) == 2 and listing.path_leads:
        table.notes += plain.doubt_classes(
            listing, Counter(table.classes), False, "--column 2=label"
        )
    if name == "attributes":
        table = only_flags(table, name, table.names[name], overrides.blank)
    return table


def _widest(row: str) -> list[str]:
    """At least as many cells as any dialect would find."""
    return re.split(r"[\s,;|]", row)


def _dialect(
    listing: Listing, name: str | None, kind: str, roles: dict[int, str], assumed: Assumptions
) -> Dialect:
    keeps_commas = assumed.get("decimal") == "comma"
    if name == "wflw":
        return dialects.of_numbers(listing, PATH_LAST, keeps_commas)
    is_worded = not {"text", "tags"}.isdisjoint(roles.values()) or roles.get(0, "image") != "image"
    if name not in layouts.LAYOUTS and (kind != "numbers" or is_worded):
        return dialects.without_header(listing, roles)
    rests = [split_path(row)[1] for row in listing.probe]
    is_unclear = sum(rest[:1] != ";" and cells.commas_are_unclear(bare(rest)) for rest in rests)
    if not (name or assumed.get("decimal")) and is_unclear > len(rests) / 2:
        raise LoaderError(
            f"{listing.where}: the commas could be decimal marks, or stand between x and y. If "
            "they stand between, pass --format points. Otherwise pass --assume decimal=comma."
        )
    return dialects.of_numbers(listing, PATH_FIRST, keeps_commas)


def _format_of(like: Reading) -> str | None:
    """As it would be detected, if the other list had no header either."""
    if like.format in (*_WITHOUT_COLUMNS, *layouts.FORMATS):
        return like.format
    unnamed = [field.name for field in like.schema if field.names[:1] == ("0",)]
    return next((key for key in unnamed if key in ("attributes", "values")), None)


def _kind(listing: Listing) -> str:
    """A format without columns, `wflw`, `numbers` behind a path, or any other `columns`."""
    if retinaface.is_retinaface(listing):
        return "retinaface"
    kind = Counter(map(_row_kind, listing.probe)).most_common(1)[0][0]
    if kind == "images" and not IMAGE_END.search(listing.probe[0]):
        # Only the files tell an id and its class from a name with a blank.
        splits = (plain.split_class(row, listing.root) for row in listing.probe)
        is_class = any(
            name and (path.isdigit() or listing.root.with_endings(path)) for path, name in splits
        )
        return "class" if is_class and not any(map(listing.root.knows, listing.probe)) else kind
    return kind if kind == "wflw" or listing.path_leads else "columns"


def _row_kind(row: str) -> str:
    leading, path = dialects.split_path_last(row)
    if path and len(cells.filled(leading)) > 100:
        return "wflw"
    rest = split_path(row)[1]
    if not bare(rest):
        return "images"
    if IMAGE_END.search(rest) or ARRAY_END.search(rest):
        return (
            "columns" if bare(split_path(bare(rest), last=True)[1]) or _are_three(row) else "pairs"
        )
    parts = Dialect(PATH_FIRST).cells(row)[1:]
    count = sum(
        notation.is_number(part) or len(parts) > 2 and notation.is_blank(part) for part in parts
    )
    if count == len(parts) == 1:
        return "numbers" if notation.number(parts[0], "") % 1 > 0 else "class"
    if count == len(parts) > 1:
        return "numbers"
    has_marks = cells.delimiter_of(bare(rest)) != cells.BLANKS
    is_sentence = len(parts) - count > 3
    return "columns" if not is_sentence and (count > 1 or count and has_marks) else "class"


def _are_three(row: str) -> bool:
    return len(IMAGE_END.findall(row)) + len(ARRAY_END.findall(row)) > 2
