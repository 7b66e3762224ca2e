"""The table of formats, and how a file's content tells which it is."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import coco, columns, dlib, folders, numeric, plain, text
from loader_server.sources.header import Header, find_header, numbered_header
from loader_server.sources.like import Reading, only_flags
from loader_server.sources.listing import ARRAY_END, IMAGE_END, Listing, read_listing, split_path
from loader_server.sources.overrides import NO_OVERRIDES, Overrides
from loader_server.sources.table import Table, location
from loader_server.sources.watch import Watch

# `sibling` starts as `images`: its label files are read once the paths are resolved.
_LISTS: dict[str, Callable[[Listing], Table]] = {
    "sibling": plain.read_images,
    "class": plain.read_classes,
    "images": plain.read_images,
    "pairs": plain.read_pairs,
    "points": numeric.read_points,
    "wflw": numeric.read_wflw,
    "pfld": numeric.read_pfld,
    "mtfl": numeric.read_mtfl,
    "cuhk": numeric.read_cuhk,
    "retinaface": numeric.read_retinaface,
}
_DOCUMENTS = {"coco": coco.read_coco, "dlib": dlib.read_dlib}
FORMATS = (*_LISTS, *columns.FORMATS, *_DOCUMENTS, "folder")


def parse(
    file: str,
    wanted: str | None,
    watch: Watch,
    overrides: Overrides = NO_OVERRIDES,
    is_first: bool = True,
) -> Table:
    """One list, annotation file or folder, with its paths as they are written."""
    if os.path.isdir(file) != (wanted == "folder") and wanted not in (None, "images", "sibling"):
        raise LoaderError(f"{printable(file)} cannot be read as --format {wanted}. Leave it out.")
    if os.path.isdir(file):
        return folders.read_folder(file, wanted, watch)
    watch.add(file)
    wanted = wanted or _document_kind(file)
    if wanted in _DOCUMENTS:
        return _DOCUMENTS[wanted](file)
    notes: list[str] = []
    listing = read_listing(file, notes)
    header = find_header(listing, overrides.expects)
    if wanted in _LISTS:
        table = _LISTS[wanted](listing)
    elif header:
        table = columns.read_columns(listing, header, overrides, forced=wanted is not None)
    else:
        table = _read_without_header(listing, wanted, overrides, is_first)
    for line, row in listing.preamble:
        if not (header and line == header.line or row.isdigit()):
            notes.append(f"{location(file, line)}: '{printable(row, 60)}' is taken for a title.")
    table.notes += notes
    return table


def _read_without_header(
    listing: Listing, wanted: str | None, overrides: Overrides, is_first: bool
) -> Table:
    # A format is that of the first list, with `--like` as with `--format`.
    like = overrides.like if is_first else None
    header: Header | None = None
    if (overrides.columns or like and like.roles) and not numeric.is_retinaface(listing):
        own = dataclasses.replace(overrides, like=like)
        header = numbered_header(listing, own.roles_of)
        if own.roles_of(header.names):
            return columns.read_columns(listing, header, own, forced=True)
    if wanted == "csv":
        raise LoaderError(
            f"{location(listing.file, listing.rows[0][0])}: no header row names these columns. "
            "Add one, give their roles by number with --column, or pass another --format."
        )
    name = "class" if wanted else like and _format_of(like)
    table = _read_as(listing, name) if name else _read_detected(listing)
    if name == "attributes" and len(table):
        table = only_flags(table, "attributes", table.names["attributes"])
    table.header = header.names if header else []
    return table


def _format_of(like: Reading) -> str | None:
    """As `_detect` would have it, if the other list had no header either."""
    if like.format in _LISTS:
        return like.format
    unnamed = [field.name for field in like.schema if field.names[:1] == ("0",)]
    return next((key for key in unnamed if key in ("attributes", "values")), None)


def _read_as(listing: Listing, name: str) -> Table:
    return _LISTS[name](listing) if name in _LISTS else numeric.read_unnamed(listing, name)


def _read_detected(listing: Listing) -> Table:
    name = _detect(listing)
    table = _read_as(listing, name)
    if name not in _LISTS:
        file = printable(listing.file)
        table.notes.append(f"{file} has no header, and its numbers are read as {name}.")
    return table


def _document_kind(file: str) -> str | None:
    start = text.read_bytes(file, 2000)
    opening = start.decode(text.encoding_of(start), "ignore").lstrip()
    if opening.startswith("{") or opening[:1] == "[" and opening[1:].lstrip()[:1] in ("{", "]"):
        return "coco"
    if opening.startswith(("<?xml", "<!", "<dataset")):
        return "dlib"
    return None


def _detect(listing: Listing) -> str:
    if numeric.is_retinaface(listing):
        return "retinaface"
    kind = Counter(_row_kind(row) for _, row in listing.probe()).most_common(1)[0][0]
    if kind == "mixed":
        raise LoaderError(
            f"{location(listing.file, listing.rows[0][0])}: words and numbers follow the path. "
            "Add a header row that names the columns, give their roles by number, as in --column "
            "2=label, or pass --format class if they are one name."
        )
    return numeric.detect(listing) if kind == "numbers" else kind


def _row_kind(row: str) -> str:
    path, leading = numeric.split_path_last(row)
    if path and len(text.cells(leading)) > 100:
        return "wflw"
    rest = split_path(row)[1]
    if not rest:
        return "images"
    if IMAGE_END.search(rest) or ARRAY_END.search(rest):
        return "pairs"
    cells = text.cells(rest)
    count = sum(map(text.is_number, cells))
    if len(cells) > 1 and count > len(cells) * 0.75:
        return "numbers"
    if len(cells) > 1 and (count > 1 or count and any(mark in rest for mark in ",;\t")):
        return "mixed"
    is_fraction = count == len(cells) == 1 and float(cells[0]) % 1 > 0
    return "numbers" if is_fraction else "class"
