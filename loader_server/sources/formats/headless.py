"""A text list without a header: its format, by the flags or else by its rows."""

import dataclasses
import re
from collections import Counter

from loader_client.protocol.errors import LoaderError
from loader_server.sources.columns.fill import read_columns
from loader_server.sources.conforming import only_flags
from loader_server.sources.formats import plain, retinaface, row_kinds
from loader_server.sources.like import Reading
from loader_server.sources.request import Request
from loader_server.sources.roles import layouts
from loader_server.sources.roles.decide import decide
from loader_server.sources.rows import cells, dialects
from loader_server.sources.rows.dialects import PATH_FIRST, PATH_LAST, Dialect
from loader_server.sources.rows.listing import Listing, bare, split_path
from loader_server.sources.rows.sheet import numbered, usual_width
from loader_server.sources.table import Table

# `sibling` starts as `images`: its label files are read once the paths are resolved.
_WITHOUT_COLUMNS = {
    "sibling": plain.read_images,
    "class": plain.read_classes,
    "images": plain.read_images,
    "pairs": plain.read_pairs,
    "retinaface": retinaface.read,
}
FORMATS = (*_WITHOUT_COLUMNS, *layouts.FORMATS)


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
    if reader := _WITHOUT_COLUMNS.get(name or kind):
        table = reader(told, listing)
        table.header = [] if request.wanted else numbered(len(table.reasons))
    else:
        table = _read_columns(told, listing, _dialect(told, listing, kind, roles))
    if request.wanted == "csv" and table.format != "csv":
        raise LoaderError(
            f"{listing.where}: no header row names these columns. Add one, give their roles by "
            "number with --column, or pass another --format."
        )
    return table


def _told_format(request: Request, has_roles: bool) -> str | None:
    """Roles by number make it `csv`."""
    wanted, like = request.wanted, request.overrides.like
    if has_roles and wanted not in _WITHOUT_COLUMNS:
        return wanted if wanted in layouts.LAYOUTS else "csv"
    if wanted == "csv":  # It only confirms what the rows tell.
        return None
    if wanted == "celeba":
        return "class"
    return wanted or (_format_of(like) if like else None)


def _format_of(like: Reading) -> str | None:
    """As it would be detected, if the other list had no header either."""
    if like.format in FORMATS:
        return like.format
    unnamed = [field.name for field in like.schema if field.names[:1] == ("0",)]
    return next((key for key in unnamed if key in ("attributes", "values")), None)


def _dialect(request: Request, listing: Listing, kind: str, roles: dict[int, str]) -> Dialect:
    name, decimal = request.wanted, request.assumed.get("decimal")
    if name == "wflw":
        return dialects.of_numbers(listing, PATH_LAST, decimal == "comma")
    is_worded = not {"text", "tags"}.isdisjoint(roles.values()) or roles.get(0, "image") != "image"
    if name not in layouts.LAYOUTS and (kind != row_kinds.NUMBERS or is_worded):
        return dialects.without_header(listing, roles)
    if not name and not decimal:
        _check_commas(listing)
    return dialects.of_numbers(listing, PATH_FIRST, decimal == "comma")


def _check_commas(listing: Listing) -> None:
    rests = [split_path(row)[1] for row in listing.probe]
    unclear = [rest for rest in rests if rest[:1] != ";" and cells.commas_are_unclear(bare(rest))]
    if len(unclear) > len(rests) / 2:
        raise LoaderError(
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
    if table.classes and len(names) == 2 and listing.path_leads:
        doubts = plain.doubts_of_classes(request, listing, Counter(table.classes))
        table.notes += [each.warning("--column 2=label") for each in doubts]
    if name == "attributes":
        table = only_flags(table, name, table.names[name], overrides.blank)
    return table
