"""A text list without a header: its format, by the flags or else by its rows."""

import dataclasses
import re
from operator import itemgetter

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources.assumptions import confirm_or
from loader_server.sources.columns.fill import read_columns
from loader_server.sources.conforming import only_flags
from loader_server.sources.formats import plain, retinaface, row_kinds
from loader_server.sources.like import Reading
from loader_server.sources.request import Request
from loader_server.sources.roles import advice, layouts, phrases
from loader_server.sources.roles.decide import decide
from loader_server.sources.roles.evidence import Verdict
from loader_server.sources.roles.overrides import Overrides
from loader_server.sources.rows import cells, dialects
from loader_server.sources.rows.dialects import PATH_FIRST, PATH_LAST, Dialect
from loader_server.sources.rows.listing import Listing, bare, split_path
from loader_server.sources.rows.sheet import Sheet, numbered, usual_width
from loader_server.sources.table import SECOND, Doubt, Table, Unclear

_PATH = Verdict(IMAGE, "it is the first")
_SECOND = Verdict(SECOND, "it is a second path")
# The formats whose rows have no delimiter of their own: how each is split, and its paths.
_PLAIN = {
    "class": (plain.split_classes, 2, {0: _PATH}),
    "images": (plain.split_images, 1, {0: _PATH}),
    "pairs": (plain.split_pairs, 2, {0: _PATH, 1: _SECOND}),
}
# The label files of `sibling` are read once the paths are resolved.
_READ_AS: dict[str | None, str | None] = {"sibling": "images", "celeba": "class", "csv": None}
FORMATS = ("sibling", *_PLAIN, "retinaface", *layouts.FORMATS)


def read(request: Request, listing: Listing) -> Table:
    if request.is_joined:  # A format is that of the first list, with `--like` as with `--format`.
        overrides = dataclasses.replace(request.overrides, like=None)
        request = dataclasses.replace(request, overrides=overrides)
    kind = row_kinds.kind_of(listing)
    # At least as many cells as any dialect would find.
    width = usual_width([re.split(r"[\s,;|]", row) for row in listing.probe])
    roles = request.overrides.roles_of(numbered(width))
    name = _told_format(request, bool(roles) and kind != "retinaface")
    told = dataclasses.replace(request, wanted=name or ("wflw" if kind == "wflw" else None))
    if (name or kind) == "retinaface":
        table = retinaface.read(told, listing)
    elif (name or kind) in _PLAIN:
        table = _read_plain(told, listing, name or kind)
        table.header = [] if request.wanted else table.header
    else:
        table = _read_columns(told, listing, _dialect(told, listing, kind, roles))
    if request.wanted == "csv" and table.format != "csv":
        raise LoaderError(
            f"{listing.where}: no header row names these columns. Add one, give their roles by "
            "number with --column, or pass another --format."
        )
    return table


def _told_format(request: Request, has_roles: bool) -> str | None:
    """Roles by number make it `csv`. Without any, that flag only confirms what the rows tell."""
    wanted, like = request.wanted, request.overrides.like
    if has_roles and wanted not in ("sibling", "retinaface", *_PLAIN):
        return wanted if wanted in layouts.LAYOUTS else "csv"
    name = wanted or (_format_of(like) if like else None)
    return _READ_AS.get(name, name)


def _format_of(like: Reading) -> str | None:
    """As it would be detected, if the other list had no header either."""
    if like.format in FORMATS:
        return like.format
    unnamed = [field.name for field in like.schema if field.names[:1] == ("0",)]
    return next((key for key in unnamed if key in ("attributes", "values")), None)


def _read_plain(request: Request, listing: Listing, name: str) -> Table:
    """No flag gives these columns a role, so `--format` settles their doubts."""
    split, width, paths = _PLAIN[name]
    lines = np.fromiter(map(itemgetter(0), listing.rows), np.int64)
    rows = split(map(itemgetter(1), listing.rows), listing.root)
    sheet = Sheet(listing.file, 0, numbered(width), rows, lines)
    overrides = Overrides(knows_classes=request.overrides.knows_classes)
    decision = decide(sheet, overrides, listing.root, request.wanted, paths)
    table = read_columns(sheet, decision._replace(doubts={}), name, overrides, request.assumed)
    table.roles = {}  # `--like` goes by the format.
    classes = [] if overrides.knows_classes else list(filter(None, sheet.probe[-1]))
    if name == "class" and phrases.are_several_cells(classes):
        table.notes.append(
            f"{listing.where}: all of '{printable(classes[0], 60)}' is read as one class. "
            + confirm_or("--classes with a file of the names", advice.APART)
        )
    else:
        table.doubts += map(_for_joined, decision.doubts) if request.is_joined else decision.doubts
    return table


def _for_joined(doubt: Doubt) -> Doubt:
    """A column's number would speak of the other lists too."""
    by_name = doubt.otherwise.replace("--column 2=", "--column NAME=")
    return Doubt(doubt.text, f"{by_name}, under a header row that names the columns")


def _dialect(request: Request, listing: Listing, kind: str, roles: dict[int, str]) -> Dialect:
    name, decimal = request.wanted, request.assumed.get("decimal")
    if name == "wflw":
        return dialects.of_numbers(listing, PATH_LAST, decimal == "comma")
    is_worded = not {"text", "tags"}.isdisjoint(roles.values()) or roles.get(0, "image") != "image"
    if name not in layouts.LAYOUTS and (kind != row_kinds.NUMBER_RUN or is_worded):
        return dialects.without_header(listing, roles)
    if not name and not decimal:
        _check_commas(listing)
    return dialects.of_numbers(listing, PATH_FIRST, decimal == "comma")


def _check_commas(listing: Listing) -> None:
    rests = [split_path(row)[1] for row in listing.probe]
    unclear = [rest for rest in rests if rest[:1] != ";" and cells.commas_are_unclear(bare(rest))]
    if len(unclear) > len(rests) / 2:
        raise Unclear(
            f"{listing.where}: the commas could be decimal marks, or stand between x and y. If "
            "they stand between, pass --format points. Otherwise pass --assume decimal=comma."
        )


def _read_columns(request: Request, listing: Listing, dialect: Dialect) -> Table:
    name, overrides = request.wanted, request.overrides
    probe = [dialect.cells(row) for row in listing.probe]
    width = max(len(cells.trimmed(row)) for row in probe)
    names = numbered(width if dialect.delimiter == "\t" else dialect.most or usual_width(probe))
    sheet = dialect.sheet(listing, 0, names, listing.rows)
    decision = decide(sheet, overrides, listing.root, name)
    found = decision.layout if decision.layout in layouts.FORMATS else "csv"
    table = read_columns(sheet, decision, found, overrides, request.assumed)
    if name == "attributes":
        table = only_flags(table, name, table.names[name], overrides.blank)
    return table
