"""From the flags that name a list to its table of samples."""

import os
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import classes, formats, join, roots, siblings
from loader_server.sources.table import Table
from loader_server.sources.watch import Watch


@dataclass(frozen=True)
class ListSpec:
    """Paths are absolute. `format` is that of the first list; the others are detected."""

    lists: tuple[str, ...]
    root: str | None = None
    format: str | None = None
    classes: str | None = None


def read_labels(spec: ListSpec, watch: Watch) -> Table:
    """All that the label files say, without a look at any image."""
    tables = [
        _not_empty(formats.parse(file, None if at else spec.format, watch))
        for at, file in enumerate(spec.lists)
    ]
    known = classes.read_class_names(spec.classes, watch) if spec.classes else None
    return _not_empty(classes.number_classes(join.join(tables), known))


def find_files(table: Table, spec: ListSpec, watch: Watch) -> Table:
    """Resolve the paths, and read the label files that lie beside the images."""
    first = spec.lists[0]
    if spec.root and os.path.isdir(first):
        raise LoaderError(f"{printable(first)} is a folder of images, so it takes no --root.")
    roots.resolve(table, first if os.path.isdir(first) else spec.root or os.path.dirname(first))
    if table.format != "images" or spec.format == "images" or "landmarks" in table.columns:
        return table
    if spec.format != "sibling" and not siblings.mostly_have_labels(table, watch):
        return table
    labelled = _not_empty(siblings.read_siblings(table, watch))
    rows = {path: row for row, path in enumerate(table.paths)}
    joined = table.select([rows[path] for path in labelled.paths])
    labelled.columns |= joined.columns
    labelled.texts |= joined.texts
    labelled.names |= joined.names
    return labelled


def read_source(spec: ListSpec, watch: Watch) -> Table:
    return find_files(read_labels(spec, watch), spec, watch)


def _not_empty(table: Table) -> Table:
    if not len(table):
        reasons = "".join(f"\n{problem}" for problem in table.problems[:3])
        raise LoaderError(
            f"{printable(table.file)} gives no samples when it is read as {table.format}. "
            f"If that is the wrong format, pass --format.{reasons}"
        )
    return table
