"""What the rows of a list without a header hold, by a vote of rows from all over it."""

from collections import Counter

from loader_server.sources.formats import plain, retinaface
from loader_server.sources.rows import cells, dialects, notation
from loader_server.sources.rows.dialects import PATH_FIRST, Dialect
from loader_server.sources.rows.listing import ARRAY_END, IMAGE_END, Listing, bare, split_path

# Any numbers behind a path, and any other cells. All other kinds are formats.
NUMBER_RUN, COLUMNS = "numbers", "columns"


def kind_of(listing: Listing) -> str:
    if retinaface.is_retinaface(listing):
        return "retinaface"
    kind = Counter(map(_of_row, listing.probe)).most_common(1)[0][0]
    if kind == "images" and not IMAGE_END.search(listing.probe[0]):
        return "class" if _are_ids_with_classes(listing) else kind
    return kind if kind == "wflw" or listing.path_leads else COLUMNS


def _are_ids_with_classes(listing: Listing) -> bool:
    """Only the files tell an id and its class from a name with a blank."""
    root = listing.root
    parted = (plain.split_class(row, root) for row in listing.probe)
    has_ids = any(name and (path.isdigit() or root.with_endings(path)) for path, name in parted)
    return has_ids and not any(map(root.knows, listing.probe))


def _of_row(row: str) -> str:
    leading, path = dialects.split_path_last(row)
    if path and len(cells.filled(leading)) > 100:
        return "wflw"
    rest = split_path(row)[1]
    if not bare(rest):
        return "images"
    if IMAGE_END.search(rest) or ARRAY_END.search(rest):
        has_more = bare(split_path(bare(rest), last=True)[1])
        paths = len(IMAGE_END.findall(row)) + len(ARRAY_END.findall(row))
        return COLUMNS if has_more or paths > 2 else "pairs"
    has_marks = cells.delimiter_of(bare(rest)) != cells.BLANKS
    return _of_labels(Dialect(PATH_FIRST).cells(row)[1:], has_marks)


def _of_labels(parts: list[str], has_marks: bool) -> str:
    """One name may have several words, and a number among them."""
    words = [part for part in parts if not notation.is_number(part)]
    if len(parts) > 2:
        words = [word for word in words if not notation.is_blank(word)]
    if parts and not words:
        return NUMBER_RUN if len(parts) > 1 or notation.number(parts[0], "") % 1 > 0 else "class"
    is_sentence, numbers = len(words) > 3, len(parts) - len(words)
    return COLUMNS if not is_sentence and numbers >= (1 if has_marks else 2) else "class"
