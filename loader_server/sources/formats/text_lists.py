"""A text list, with a header or without, and what is said of the rows above its samples."""

from loader_client.protocol.errors import printable
from loader_server.sources.column_names import key_of
from loader_server.sources.columns.fill import read_columns
from loader_server.sources.formats import headless
from loader_server.sources.request import Request
from loader_server.sources.roles.decide import decide
from loader_server.sources.rows.header import Header, find_header, only_counts, seems_title
from loader_server.sources.rows.listing import Listing, clean_path
from loader_server.sources.table import Table, Unclear, location

_WITH_HEADER = ("celeba", "csv")
FORMATS = (*headless.FORMATS, *_WITH_HEADER)


def read(request: Request, listing: Listing) -> Table:
    expects = request.overrides.expects
    header = find_header(listing, expects) if request.allows(*_WITH_HEADER) else None
    table = _read_columns(request, listing, header) if header else headless.read(request, listing)
    for line, row in listing.preamble:
        if header and line >= header.line or only_counts(row):
            continue
        said = f"{location(listing.file, line)}: '{printable(row, 60)}' is taken for a title"
        if header:
            table.remarks.append(f"{said}, or for a part of the header.")
        elif request.overrides.columns or seems_title(row, listing):
            table.remarks.append(f"{said}.")
        else:
            needs = "A header needs a name for each cell of a row, and a sample an image's ending."
            table.doubt(f"{said}. {needs}", "correct it. A title may also start with '# '")
    # RetinaFace's rows name no image, and its reader has judged them all.
    table.problems += [] if table.format == "retinaface" else listing.problems
    return table


def _read_columns(request: Request, listing: Listing, header: Header) -> Table:
    overrides = request.overrides
    if not (request.wanted or overrides.roles_of(header.names) or header.is_sure):
        raise Unclear(
            f"{location(listing.file, header.line)}: this could be a title or the columns' names. "
            "Start a title with #, or pass --format csv if they are names."
        )
    rows = [*header.samples, *listing.rows]
    sheet = header.dialect.sheet(listing, header.line, header.names, rows)
    sheet.units = dict(enumerate(header.units))
    decision = decide(sheet, overrides, listing.root, request.wanted)
    (image,) = decision.having("image")
    if image.at:
        _doubt_comments(request, listing, header, image.at)
    name = "celeba" if header.is_counted or key_of(image.name) in ("image_id", "") else "csv"
    return read_columns(sheet, decision, name, overrides, request.assumed)


def _doubt_comments(request: Request, listing: Listing, header: Header, image: int) -> None:
    """Where the path is not first, its file cannot tell `#1,a.jpg` from a row that is put aside."""
    for line, row in listing.comments:
        own = header.dialect.cells(row)
        is_whole = len(own) == len(header.names) and not row.lstrip()[1:2].isspace()
        if is_whole and line > header.line and listing.root.knows(clean_path(own[image])):
            doubt = f"{location(listing.file, line)}: the row starts with #, so it is a comment."
            request.assumed.settle("hash", "comment", doubt)
            return
