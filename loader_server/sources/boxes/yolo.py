"""YOLO: a text file for each image, with a row of a class and fractions for each object."""

import contextlib

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOX_LANDMARKS, BOXES
from loader_server.sources import positions
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.boxes import gather
from loader_server.sources.boxes.yolo_forms import LARGEST_FRACTION, Form, Row, form_of
from loader_server.sources.rows import cells, notation, text
from loader_server.sources.table import Table, location

# For a point, which may lie further out, and for its visibility.
_FAR_OUTSIDE = 3


def _parse(row: str) -> tuple[str, list[float]] | None:
    """None unless it is a class and at least four numbers."""
    name, *others = row.split()
    with contextlib.suppress(ValueError):  # As below, but much sooner.
        if len(others) >= 4 and name.isdigit() and "_" not in row:
            return name, list(map(float, others))
    name, *others = cells.filled(
        row.replace(",", ".") if cells.commas_are_unclear(row) else row
    ) or [""]
    if len(others) < 4 or not all(map(notation.is_number, others)):
        return None
    return name, [notation.number(each, "") for each in others]


def seems_yolo(file: str, is_beside: bool) -> bool | None:
    """None for an empty file. Beside its image, a file may as well hold that image's points."""
    try:
        rows = [_parse(row) for _, row in text.read_rows(file)[:20]]
    except LoaderError:
        return False
    fitting = [row for row in rows if row and _is_object(*row, is_beside)]
    return len(fitting) >= len(rows) / 2 if rows else None


def _is_object(name: str, numbers: list[float], is_beside: bool) -> bool:
    if not notation.is_number(name):
        return len(numbers) == 4
    # With its class, a row of pairs has an odd count.
    if notation.whole(name) is None or is_beside and not name.isdigit() and len(numbers) % 2:
        return False
    are_fractions = max(numbers[:4]) <= LARGEST_FRACTION and min(numbers[2:4]) >= 0
    # VisDrone's rows start with the box, and end in a score, a class and two flags.
    if not are_fractions and len(numbers) == 7 and {numbers[3], *numbers[5:]} <= {0, 1, 2}:
        return False
    is_pose = len(numbers) % 3 == 1 and set(numbers[6::3]) <= {0, 1, 2}
    return (
        not is_beside or len(numbers) == 4 or are_fractions and (is_pose or len(numbers) % 2 == 0)
    )


def read_files(
    file: str,
    images: list[tuple[int, str]],
    labels: list[str | None],
    assumed: Assumptions,
    shape: tuple[int, int] | None,
) -> tuple[Table, list[int]]:
    """As `voc.read_files`. `shape` is the count and the size of the points, if that is known."""
    found, kept, rows = gather.Gatherer(file, "yolo"), [], []
    for row, ((line, path), label) in enumerate(zip(images, labels, strict=True)):
        try:
            written = text.read_rows(label) if label else []
        except LoaderError as error:
            found.skip(line, "bad label file", str(error))
            continue
        gather.check_count(location(label or file, 0), path, len(written))
        kept.append(row)
        image = found.add_image(line, path)
        for number, content in written:
            if parsed := _parse(content):
                rows.append(Row(image, label or "", number, *parsed))
            else:
                why = "a row needs a class, and then x, y, width and height as numbers."
                found.drop(image, number, "bad row", why, label or "")
    assumed.read_as("yolo")
    form = form_of(rows, shape, assumed)
    are_fractions = _settle_unit(rows, assumed)
    if are_fractions:
        _doubt_centres(rows, assumed)
    for each in rows:
        _add(found, each, form, are_fractions, assumed.get("box") or "cxcywh")
    table = found.finish(form.points)
    table.fractions = [BOXES, BOX_LANDMARKS] if are_fractions else []
    return table, kept


def _is_in_pixels(row: Row) -> bool:
    return LARGEST_FRACTION < max(row.numbers[:4]) < 1e30


def _settle_unit(rows: list[Row], assumed: Assumptions) -> bool:
    """Whether they are fractions, as they should be."""
    large = list(filter(_is_in_pixels, rows))
    if len(large) > len(rows) / 2:
        doubt = (
            f"{large[0].where}: YOLO's rows hold fractions from 0 to 1, "
            "and these are larger, so they are read as pixels."
        )
        assumed.settle("coordinates", "pixels", doubt, "percent")
    return assumed.all().get("coordinates", "fractions") == "fractions"


def _doubt_centres(rows: list[Row], assumed: Assumptions) -> None:
    """Many boxes that overhang their images, and would all fit them in another form."""
    plain = [row for row in rows if len(row.numbers) == 4]
    numbers = np.reshape([row.numbers for row in plain], (-1, 4))

    def share_inside(form: str) -> float:
        first, second = np.hsplit(positions.corners(numbers, form), 2)
        return float(((first > -0.02) & (first < second) & (second < 1.02)).all(axis=1).mean())

    if len(plain) < 2 or not np.isfinite(numbers).all() or share_inside("cxcywh") >= 0.75:
        return
    if others := [form for form in ("xyxy", "xywh") if share_inside(form) == 1]:
        doubt = (
            f"{plain[0].where}: the rows are read as a centre and a "
            "size, as YOLO's are, and many boxes then reach past their images."
        )
        assumed.settle("box", "cxcywh", doubt, " or ".join(others))


def _add(found: gather.Gatherer, row: Row, form: Form, are_fractions: bool, order: str) -> None:
    numbers, points = form.read(row.numbers), None
    has_points = form.points > 0 and len(numbers) == 4 + form.points * form.size
    is_polygon = not form.points and len(numbers) > 5 and len(numbers) % 2 == 0
    if are_fractions and (_is_in_pixels(row) or _FAR_OUTSIDE < max(numbers[4:], default=0) < 1e30):
        why = "a row seems to hold pixels, where fractions from 0 to 1 belong."
        found.drop(row.image, row.line, "box in pixels", why, row.file)
        return
    if not (has_points or is_polygon or len(numbers) == 4):
        wanted = f"4 or {4 + form.points * form.size}" if form.points else "4, or a polygon's pairs"
        why = f"a row has {len(numbers)} numbers behind its class, and needs {wanted}."
        found.drop(row.image, row.line, "bad row", why, row.file)
        return
    if has_points:
        own = np.reshape(numbers[4:], (-1, form.size))
        is_known = own[:, 2:] > 0 if form.size == 3 else (own > 0).any(axis=1, keepdims=True)
        points = np.where(is_known, own[:, :2], np.nan)
    box = gather.around(numbers) if is_polygon else gather.corners_of(numbers[:4], order)
    found.add(row.image, row.line, box, row.name, points=points, file=row.file)
