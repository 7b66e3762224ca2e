"""YOLO's text file for each image, with a row of a class and fractions for each object."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from loader_client.protocol.errors import LoaderError
from loader_server.fields.instances import segmentation_of
from loader_server.problems import Problem, location
from loader_server.sources.companions import Companions
from loader_server.sources.reading import label_files, yolo_rows, yolo_yaml
from loader_server.sources.reading.objects import OBJECTS, ObjectColumn
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.sources.reading.yolo_rows import LabelRow
from loader_server.sources.samples import LARGEST_FRACTION
from loader_server.storage import tree

LABEL_FOLDERS = ("labels", "label", "annotations")


def finder(request: Request) -> Companions:
    return Companions((".txt",), LABEL_FOLDERS, request.watch)


def is_label_file(request: Request, file: str, is_beside: bool) -> bool | None:
    """Return whether a file has a row of YOLO's, or None if it is empty or broken."""
    try:
        rows = [yolo_rows.parse(line) for _, line in request.lines_in(file)[:20]]
    except LoaderError:
        return None
    return any(row and _is_object(*row, is_beside) for row in rows) if rows else None


def _is_object(label: str, numbers: Sequence[float], is_beside: bool) -> bool:
    if len(numbers) == 4:
        return True
    # Beside its image, a row of an even count may as well be that image's points.
    may_be_points = is_beside and len(numbers) % 2 and not yolo_rows.has_visibilities(numbers)
    return label.isdecimal() and max(numbers[:4]) <= LARGEST_FRACTION and not may_be_points


def are_labels(request: Request, labelled: Iterable[tuple[str, str]]) -> bool:
    """Return whether the label files of these images are YOLO's, by the first that tell.

    Beside its image, a lone one may be a caption such as `Gate 5 2019 10 12`.
    """
    has_folder, verdicts = False, list[bool]()
    for image, label in labelled:
        is_beside = os.path.dirname(image) == os.path.dirname(label)
        verdict, has_folder = is_label_file(request, label, is_beside), has_folder or not is_beside
        verdicts += [] if verdict is None else [verdict]
        if len(verdicts) == 5:
            break
    if has_folder:
        return any(verdicts) or not verdicts
    return 2 * sum(verdicts) >= len(verdicts) > 0


def has_labels(request: Request, images: Sequence[str]) -> bool:
    return are_labels(request, label_files.labelled(finder(request), map(tree.normal, images)))


def attach(request: Request, rows: Rows, images: Sequence[str]) -> Rows:
    """Add the objects of each row's image. An image without a label file is a background."""
    labels = list(map(finder(request).label_of, map(tree.normal, images)))
    folders = set(map(os.path.dirname, itertools.compress(images, labels)))
    bare = [image for image in images if os.path.dirname(image) not in folders]
    label_files.refuse_unlabelled(request, "yolo", bare, any(labels))
    settings = yolo_yaml.settings_for(request, os.path.dirname(next(filter(None, labels))))
    faults, dropped, found = dict(rows.faults), list(rows.dropped), list[LabelRow]()
    for index, label in enumerate(labels):
        try:
            found += _rows_in(request, index, label, dropped) if label else ()
        except LoaderError as error:
            faults[index] = "bad label file", str(error)
    found = _without_pixels(request, found, dropped)
    form = yolo_rows.form_of(found, settings.kpt_shape, bool(settings.subsets), request.assumed)
    objects, box_form = ObjectColumn(), yolo_rows.box_form_of(found, request.assumed)
    for row in found:
        if shape := form.shape_of(row.numbers, box_form):
            box, points = shape
            mask = segmentation_of([row.numbers]) if row.numbers[4:] and not points else None
            objects.add(row.image, row.file, row.line, box, row.label, points=points, mask=mask)
        else:
            message = f"a row has {len(row.numbers)} numbers behind its class. Correct it."
            dropped.append(Problem(row.file, row.line, "bad row", message))
    mirror = settings.flip_idx if settings.kpt_shape and form.point_count else ()
    hint = Hint(role=OBJECTS, classes=settings.classes, mirror=mirror, unit="fractions")
    rows = rows.with_column(OBJECTS, objects.finish(len(rows)), hint)
    return dataclasses.replace(rows, format="yolo", faults=faults, dropped=dropped)


def _rows_in(request: Request, image: int, file: str, dropped: list[Problem]) -> Iterator[LabelRow]:
    """Yield a file's rows, without repeated ones and without the numbers that flags leave out."""
    is_box, trailing = request.assumed.get("yolo") == "box", int(request.assumed.get("trailing", 0))
    seen = set()
    for number, line in request.lines_in(file):
        if not (parsed := yolo_rows.parse(line)):
            message = "a row needs a class, and then x, y, width and height as numbers. Correct it."
            dropped.append(Problem(file, number, "bad row", message))
        elif parsed not in seen:
            seen.add(parsed)
            label, numbers = parsed
            count = 4 if is_box else max(4, len(numbers) - trailing)
            yield LabelRow(image, file, number, label, numbers[:count])


def _is_in_pixels(row: LabelRow) -> bool:
    return max(row.numbers[:4]) > LARGEST_FRACTION


def _without_pixels(
    request: Request, rows: list[LabelRow], dropped: list[Problem]
) -> list[LabelRow]:
    """Drop the rows that hold pixels among those of fractions, and refuse a set of only such."""
    if request.assumed.get("coordinates", "fractions") != "fractions":
        return rows
    if rows and all(map(_is_in_pixels, rows)):
        raise LoaderError(
            f"{location(rows[0].file, rows[0].line)}: YOLO's rows hold fractions from 0 to 1, and "
            "these are larger. Pass --assume coordinates=pixels, or --assume coordinates=percent. "
            "They are read as a centre and a size, unless `--assume box` says otherwise."
        )
    message = "a row seems to hold pixels, where fractions from 0 to 1 belong. Correct it."
    dropped += [Problem(x.file, x.line, "box in pixels", message) for x in rows if _is_in_pixels(x)]
    return [row for row in rows if not _is_in_pixels(row)]
