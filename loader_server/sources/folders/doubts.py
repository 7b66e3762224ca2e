"""What speaks against the way that a folder is read, where no flag has told it."""

import contextlib
import os
import re
from collections.abc import Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import listed
from loader_server.sources.folders import twins, walk
from loader_server.sources.folders.names import holds_labels
from loader_server.sources.folders.pairs import Pairs
from loader_server.sources.rows import text
from loader_server.sources.rows.listing import IMAGE_END
from loader_server.sources.splits import is_split, split_in
from loader_server.sources.table import Doubt, Table
from loader_server.sources.watch import Watch
from loader_server.storage import tree

AS_A_LIST = "give a list with 'image mask' on each line"
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml")


def add_all(
    table: Table, paths: list[str], found: Pairs | None, has_splits: bool, watch: Watch
) -> None:
    """`paths` are all its images, and `found` is what their names say of pairs."""
    root, tops = table.file, sorted({path.partition("/")[0] for path in paths if "/" in path})
    if table.format != "pairs":
        doubt = next(_of_pairs(root, paths, found), None)
        if not doubt and not has_splits:
            doubt = next(_of_classes(printable(root), paths, tops), None)
        table.doubts[:0] = [doubt] if doubt else []
    if has_splits:
        _of_splits(table, tops)
    _of_list(table, watch)
    if _is_one_class(table) and len(walk.entries(f"{root}/{tops[0]}", watch)[0]) > 1:
        table.doubt(
            f"{printable(root)} is read as one class, {printable(tops[0])}.",
            "give that folder, whose own folders are then the classes",
        )


def _is_one_class(table: Table) -> bool:
    return table.format == "folder" and len(table.names["label"]) == 1


def _of_pairs(root: str, paths: list[str], found: Pairs | None) -> Iterator[Doubt]:
    """By the names, and then by the pixels."""
    if found and found.is_possible:
        unread = f", and leaves out {listed(found.names[1:])}" if found.names[1:] else ""
        pairing = f"--format pairs, which pairs {found.count} of {len(found.of)} images{unread}"
        yield Doubt(
            f"{printable(root)}: {printable(found.seconds[0])} may be the other half of a pair, "
            "and is not read so.",
            pairing if found.count else AS_A_LIST,
        )
    if pair := twins.find(root, paths):
        yield Doubt(
            f"{printable(root)}: {printable(pair[0])} and {printable(pair[1])} look like a pair, "
            "and are read as two samples.",
            "give a list with 'input target' or 'image mask' on each line",
        )


def _of_classes(where: str, paths: list[str], tops: list[str]) -> Iterator[Doubt]:
    """The likeliest first."""
    if len(named := list(filter(is_split, tops))) > 1:
        yield Doubt(
            f"{where}: {listed(named)} are read as classes, and may be splits.",
            "give one of these folders as the source",
        )
    for name in filter(holds_labels, tops):
        yield Doubt(
            f"{where}: {printable(name)} is read as a class, and may hold the other images' "
            "labels.",
            AS_A_LIST,
        )
    inner: dict[str, set[str]] = {top: set() for top in tops}
    for top, *folders in (folder.split("/") for folder in set(map(os.path.dirname, paths)) - {""}):
        inner[top].update(folders[:1])
    shared = sorted(set.intersection(*inner.values())) if len(tops) > 1 else []
    if len(shared) > 1 and not all(map(str.isdigit, shared)):
        yield Doubt(
            f"{where}: {listed(tops[:3])} are read as classes, and each has the folders "
            f"{listed(shared[:3])}, which may be the classes, splits or the parts of a sample.",
            "give one of the folders as the source, or a list",
        )


def _of_splits(table: Table, tops: list[str]) -> None:
    said = f'{printable(table.file)} is read with its splits, so choose one with split="train".'
    alike = [top for top in tops if split_in(top) == split_in(tops[0])]
    if len(alike) > 1 and not table.files:
        said += f" {listed(alike)} are one split."
    table.doubt(said, f"--format folder if {listed(tops[:3])} are classes")


def _of_list(table: Table, watch: Watch) -> None:
    """A list in the folder may hold its labels. Where splits have no classes, so may theirs."""
    root = table.file
    inner = walk.entries(root, watch)[0] if table.format == "splits" and not table.columns else []
    lists = map(_list_within, [root, *(f"{root}/{name}" for name in inner)])
    if (file := next(filter(None, lists), None)) is None:
        return
    advice = f"If {printable(file)} holds the labels, give that file in place of the folder."
    if _is_one_class(table):
        raise LoaderError(
            f"{printable(root)} would be read as one class. {advice} Otherwise pass "
            "--format folder."
        )
    said = f"{printable(root)} is read as a folder, without any list."
    if table.format in ("folder", "pairs"):
        table.remarks.append(f"{said} {advice}")
    else:
        table.doubt(said, f"give {printable(file)} in place of the folder, if it holds the labels")


def _list_within(root: str) -> str | None:
    """A label file at the folder's top that names images."""
    names = [name for name in sorted(tree.entries(root)) if name.lower().endswith(_LIST_SUFFIXES)]
    for name in sorted(names, key=lambda name: not name.lower().startswith("train"))[:20]:
        with contextlib.suppress(LoaderError):
            is_table = name.lower().endswith(".csv") and re.match("train|label", name.lower())
            if IMAGE_END.search(text.opening(f"{root}/{name}")) or is_table:
                return f"{root}/{name}"
    return None
