"""Read a YOLO set: its `data.yaml`, and each image's rows of a class and fractions."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import yaml
from msgspec import Meta

from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields.instances import segmentation_of
from loader_server.problems import as_utf8, location
from loader_server.sources.notation import clean_path, is_split, split_in
from loader_server.sources.reading import annotated, label_files
from loader_server.sources.reading.annotated import MISSING_POINT
from loader_server.sources.reading.label_files import LabelFinder
from loader_server.sources.reading.rows import Request, Rows, image_rows
from loader_server.sources.samples import LARGEST_FRACTION
from loader_server.sources.spec import ambiguous
from loader_server.storage import tree
from loader_server.storage.texts import lines_of, read_bytes, read_text

LABEL_FOLDERS = "labels label annotations"
YAML_ENDINGS = (".yaml", ".yml")
_USUAL_YAMLS = [stem + ending for stem in ("data", "dataset") for ending in YAML_ENDINGS]
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_BOX_FORMS = ("cxcywh", "xyxy", "xywh")
_Name = Annotated[str, Meta(min_length=1)]


class DataYaml(msgspec.Struct):
    """The keys of a `data.yaml`. `subsets` has those that say where images lie."""

    subsets: dict[str, str | list[str]] = {}
    path: str = ""
    names: list[_Name] | dict[int, _Name] = []
    nc: Annotated[int, Meta(ge=0, le=1 << 20)] = 0
    kpt_shape: tuple[Annotated[int, Meta(gt=0, le=4096)], Literal[2, 3]] | None = None
    flip_idx: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        points, order = list(range(self.kpt_shape[0] if self.kpt_shape else 0)), self.flip_idx
        if points and order and (sorted(order) != points or [order[x] for x in order] != points):
            raise ValueError("flip_idx must give each point its partner in a mirror, from 0")

    @property
    def classes(self) -> dict[int, str]:
        names = self.names or list(map(str, range(self.nc)))
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {number: as_utf8(name) for number, name in pairs}


class _TextLoader(yaml.BaseLoader):
    """Every value stays a text, so that a class may be called `no`, `1.0` or `!`."""

    def fetch_tag(self) -> None:
        self.fetch_plain()


class _LabelRow(NamedTuple):
    """One line of the label file of an image. `numbers` are those behind the class."""

    image: int
    file: str
    line: int
    label: str
    numbers: tuple[float, ...]


def load_yaml(request: Request, file: str) -> DataYaml:
    request.watch.add(file)
    if len(read_bytes(file, (4 << 20) + 1)) > 4 << 20:
        raise LoaderError(f"{printable(file)} is past the limit of 4 MiB for YOLO's data.yaml.")
    try:
        loaded = yaml.load(read_text(file, request.assumed), _TextLoader)
        pairs = loaded.items() if isinstance(loaded, dict) else ()
        content = {key: value for key, value in pairs if value not in ("", "null", "~")}
        # CVAT has a key for each of its subsets, which names a list of the same name.
        subsets = {key: x for key, x in content.items() if is_split(key) or x == f"{key}.txt"}
        return msgspec.convert({**content, "subsets": subsets}, DataYaml, strict=False)
    except (yaml.YAMLError, RecursionError, msgspec.ValidationError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", -1) + 1
        raise LoaderError(
            f"{location(file, line)}: this is not YOLO's data.yaml, which has train, val and names "
            f"({printable(getattr(error, 'problem', error))}). Correct it, and put quotes around "
            "a name that starts with a sign."
        ) from None


def read_folder(request: Request) -> Rows | None:
    """Read a folder by its `data.yaml` or its only YAML, or else by its label files."""
    present = [name for name in request.listing[""] if name.lower().endswith(YAML_ENDINGS)]
    usual = [name for name in _USUAL_YAMLS if request.watch.add(f"{request.path}/{name}")]
    settings = DataYaml()
    if usual or len(present) == 1:
        # It may be another tool's. If the labels are YOLO's, `_settings_near` refuses it.
        with contextlib.suppress(LoaderError):
            settings = load_yaml(request, file := f"{request.path}/{(usual or present)[0]}")
    if settings.subsets and (usual or settings.names):
        return read_yaml(request.for_path(file))
    finder = LabelFinder(request, ".txt", LABEL_FOLDERS)
    if request.format or are_labels(request, finder.labels()):
        return _read_set(request, *label_files.folder_rows(request, "yolo"))
    return None


def read_yaml(request: Request) -> Rows | None:
    if not request.path.lower().endswith(YAML_ENDINGS):
        return None
    settings, images, splits = load_yaml(request, request.path), [], []
    for key in sorted(settings.subsets, key=lambda key: (0, 1, 2, None).index(split_in(key))):
        for place in [value] if isinstance(value := settings.subsets[key], str) else value:
            listed = _images_at(request, clean_path(settings.path), clean_path(place))
            if not listed and not request.format:
                raise LoaderError(
                    f"{printable(request.path)}: no images were found for '{printable(key)}: "
                    f"{printable(place)}'. Correct it, or give --root DIR, the folder where its "
                    "paths start. Pass --format yolo to read the other splits alone."
                )
            images += listed
            splits += [split_in(key)] * len(listed)
    if not images:
        raise LoaderError(f"{printable(request.path)} names no images, as 'train: FOLDER' would.")
    rows = image_rows(request.path, "yolo", [os.path.relpath(x, request.root) for x in images])
    rows.add_splits(splits)
    return _read_set(request, rows, images)


def _images_at(request: Request, base: str, place: str) -> list[str]:
    """Return the images of a folder or a list, whose path was written for another machine."""
    base, parts = os.path.expanduser(base), place.strip("/").split("/")
    tries = [(start, place) for start in (base, "", os.path.basename(base.rstrip("/")))]
    if place.startswith(("/", "../")) or place[1:3] == ":/":
        tries += [("", "/".join(parts[cut:])) for cut in range(1, len(parts))]
    paths = (tree.normal(os.path.join(request.root, *path)) for path in tries)
    if not (found := next(filter(request.watch.add, paths), None)):
        return []
    if tree.is_folder(found):
        # A folder's own images come before those of the folders in it.
        inside = sorted(request.for_path(found).images, key=os.path.dirname)
        return [f"{found}/{path}" for path in inside]
    written = [clean_path(line.strip('"')) for _, line in request.lines_in(found)]
    # CVAT writes `data/` before each path, as Darknet wants it, and has no such folder.
    spellings = written, [path.removeprefix("data/") for path in written]
    for listed, start in itertools.product(spellings, (os.path.dirname(found), request.root)):
        if any(tree.exists(os.path.join(start, path)) for path in listed[:20]):
            return [tree.normal(os.path.join(start, path)) for path in listed]
    return [os.path.join(request.root, path) for path in written]


def _read_set(request: Request, rows: Rows, images: list[str]) -> Rows:
    """Add the objects of a whole set, in which a label file without an image is a problem."""
    finder = LabelFinder(request, ".txt", LABEL_FOLDERS)
    strays = (file for file in finder.strays(images) if is_label_file(request, file, True))
    rows.problems = list(map(label_files.missing_image, strays))
    return _add_objects(request, rows, images, finder)


def attach(request: Request, rows: Rows, images: Sequence[str]) -> Rows | None:
    """Give a list of bare paths the objects of its images, if those have YOLO's files."""
    finder = LabelFinder(request, ".txt", LABEL_FOLDERS)
    is_yolo = request.format or are_labels(request, finder.labels(images))
    return _add_objects(request, rows, images, finder) if is_yolo else None


def is_label_file(request: Request, file: str, is_beside: bool) -> bool | None:
    """Return whether a file has a row of YOLO's, or None if it is empty or broken."""
    try:
        lines = request.lines_in(file)[:20]
    except LoaderError:
        return None
    for label, numbers in filter(None, (_parse(text) for _, text in lines)):
        # Beside its image, a row with an even number of cells could also be that image's points.
        may_be_points = is_beside and len(numbers) % 2 and not _has_visibilities(numbers)
        are_fractions = label.isdecimal() and max(numbers[:4]) <= LARGEST_FRACTION
        if len(numbers) == 4 or are_fractions and not may_be_points:
            return True
    return False if lines else None


def are_labels(request: Request, labels: Iterable[tuple[str, bool]]) -> bool:
    """Return whether these files are YOLO's, by the first five that are not empty.

    One is enough in a folder of labels. Beside its image, it may be a caption such as `A 1 2 3 4`.
    """
    has_folder, verdicts = False, list[bool]()
    for label, is_beside in labels:
        has_folder |= not is_beside
        if (verdict := is_label_file(request, label, is_beside)) is not None:
            verdicts.append(verdict)
        if len(verdicts) == 5:
            break
    if has_folder:
        return any(verdicts) or not verdicts
    return 2 * sum(verdicts) >= len(verdicts) > 0


def _add_objects(request: Request, rows: Rows, images: Sequence[str], finder: LabelFinder) -> Rows:
    """Add each image's objects. One without a file has none, if others in its folder have one."""
    labels, assumed = list(map(finder.label_of, images)), request.assumed
    folders = set(map(os.path.dirname, itertools.compress(images, labels)))
    bare = (image for image in images if os.path.dirname(image) not in folders)
    label_files.refuse_unlabelled(request, "yolo", bare, any(labels))
    settings = _settings_near(request, os.path.dirname(next(filter(None, labels))))
    found, trailing = list[_LabelRow](), int(assumed.get("trailing", 0))
    for image, file, lines in label_files.read_each(request, rows, labels, request.lines_in):
        seen = set()
        for line, text in lines:
            if not (parsed := _parse(text)):
                rows.drop(file, line, "a row needs a class, and then x, y, width and height.")
            elif parsed not in seen:
                seen.add(parsed)
                count = 4 if assumed.get("yolo") == "box" else max(4, len(parsed[1]) - trailing)
                found.append(_LabelRow(image, file, line, parsed[0], parsed[1][:count]))
    if assumed.get("coordinates", "fractions") == "fractions":
        in_pixels = [row for row in found if max(row.numbers[:4]) > LARGEST_FRACTION]
        if found and len(in_pixels) == len(found):
            where = location(found[0].file, found[0].line)
            doubt = f"{where}: YOLO's rows hold fractions from 0 to 1, and these are larger"
            raise ambiguous(doubt, "coordinates", "pixels", "percent")
        for row in in_pixels:
            rows.drop(row.file, row.line, "a row holds pixels, not fractions.", "box in pixels")
        found = [row for row in found if not max(row.numbers[:4]) > LARGEST_FRACTION]
    point_count, point_size = _pose_of(request, found, settings)
    objects, box_form = annotated.ObjectColumn(), assumed.get("box") or _box_form_of(found)
    for image, file, line, label, numbers in found:
        if len(numbers) in (4, 4 + point_count * point_size):
            box = annotated.corners_of(numbers[:4], box_form)
            points = [value for point in _points(numbers, point_size) for value in point]
            objects.add(image, file, line, box, label, points=points)
        elif not point_count and len(numbers) % 2 == 0:
            box = annotated.box_around(numbers)
            objects.add(image, file, line, box, label, mask=segmentation_of([numbers]))
        else:
            rows.drop(file, line, f"a row has {len(numbers)} numbers behind its class.")
    rows.format, mirror = "yolo", settings.flip_idx if settings.kpt_shape and point_count else ()
    return objects.add_to(rows, classes=settings.classes, mirror=mirror, unit="fractions")


def _settings_near(request: Request, labels: str) -> DataYaml:
    """Return what the source states, or else a file near it or near this folder of label files."""
    folders = [request.path if tree.is_folder(request.path) else os.path.dirname(request.path)]
    # `labels/train` and `train/labels` lie two folders below the set's own.
    depth = 3 if "labels" in labels.lower().split("/")[-2:] else 1
    folders += [labels.rsplit("/", up)[0] for up in range(depth)]
    near = (f"{folder}/{name}" for folder in folders for name in (*_USUAL_YAMLS, *_NAME_LISTS))
    is_yaml = request.path.lower().endswith(YAML_ENDINGS)
    file = request.path if is_yaml else next(filter(request.watch.add, near), "")
    if file.lower().endswith(YAML_ENDINGS):
        return load_yaml(request, file)
    lines = lines_of(read_text(file, request.assumed)) if file else ()
    return DataYaml(names=[line.strip('"') or line for _, line in lines])


def _parse(line: str) -> tuple[str, tuple[float, ...]] | None:
    """Return a line's class and numbers, or None unless it has at least four."""
    cells = line.split()
    if re.search('[,;"]', line):
        spaced = re.findall(r'[^\s;",]+(?:,[^\s;",]+)*', line)
        cells = [x.replace(",", ".") for x in spaced] if len(spaced) > 4 else line.split(",")
        cells = [cell.strip('" ') for cell in cells if cell]
    try:
        label, numbers = cells[0], tuple(map(float, cells[1:]))
        # NumPy writes the class 1 as 1.000e+00.
        if label[0].isdigit() and "." in label and float(label).is_integer():
            label = str(int(float(label)))
    except (ValueError, IndexError):
        return None
    return (label, numbers) if len(numbers) >= 4 else None


def _points(numbers: Sequence[float], size: int) -> list[tuple[float, float]]:
    points = (numbers[start : start + size] for start in range(4, len(numbers), size))
    return [(x, y) if max(flag or (x, y)) > 0 else MISSING_POINT for x, y, *flag in points]


def _has_visibilities(numbers: Sequence[float]) -> bool:
    return len(numbers) % 3 == 1 and set(numbers[6::3]) <= {0, 1, 2}


def _may_be_pose(numbers: Sequence[float]) -> bool:
    """Return whether these could be a box in the image, and x y pairs in that box."""
    (x, y, width, height), points = numbers[:4], _points(numbers, 2)
    is_inside = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) < 0.55
    are_apart = (abs(u - x) > 0.6 * width or abs(v - y) > 0.6 * height for u, v in points)
    return is_inside and not any(are_apart)


def _pose_of(request: Request, rows: list[_LabelRow], settings: DataYaml) -> tuple[int, int]:
    """Return how many points a long row has, and how many numbers each. A polygon has no points."""
    kind, stated = request.assumed.get("yolo"), settings.kpt_shape
    long = [row.numbers for row in rows if len(row.numbers) > 4]
    extras = {len(numbers) - 4 for numbers in long}
    if kind in ("box", "polygon") or not (long or stated):
        return 0, 3
    if stated and (not long or stated[0] * stated[1] in extras):
        return stated
    if not stated and len(extras) == 1:
        extra, size = min(extras), len(request.assumed.get("points", "")) if kind else 0
        if not size and all(map(_has_visibilities, long)):
            # No polygon has an odd count of numbers, or a 2 among them.
            size = 3 if kind or extra % 2 or any(2 in numbers[6::3] for numbers in long) else 0
        elif not size and kind and (extra % 6 or all(map(_may_be_pose, long))):
            size = 3 if extra % 2 else 2
        if size and extra % size == 0:
            return extra // size, size
    are_even = extras != {2} and not any(extra % 2 for extra in extras)
    are_fractions = (min(x) > -1 and max(x) <= LARGEST_FRACTION for x in long)
    if not (stated or kind) and are_even and all(are_fractions):
        # Poses all have one length, and so have the four corners of Ultralytics' oriented boxes.
        is_likely = len(extras) > 1 or settings.subsets and extras == {4}
        poses = (_may_be_pose(numbers[:6]) for numbers in long)
        if not (all(poses) if is_likely else any(poses)):
            return 0, 3
    row = max(rows, key=lambda row: (len(row.numbers) % 2, len(row.numbers) > 4))
    raise LoaderError(
        f"{location(row.file, row.line)}: the row has {len(row.numbers)} numbers "
        "behind its class, and no kpt_shape in a data.yaml says what follows the first four. "
        "Pass --assume yolo=pose, or --assume yolo=polygon, or --assume yolo=box to read those "
        "four alone. A pose may need --assume points=xy or xyv, and a score or an id at the end "
        "needs --assume trailing=1 or 2."
    )


def _box_form_of(rows: list[_LabelRow]) -> str:
    """Return YOLO's own form of boxes, or refuse them if they fit another much better."""
    numbers = np.reshape([row.numbers for row in rows if len(row.numbers) == 4], (-1, 4))
    are_fractions = abs(numbers).max(initial=0) <= LARGEST_FRACTION
    # Pixels are doubtful if all could be corners, and fractions if many would leave their image.
    is_doubtful = not are_fractions and (numbers[:, :2] < numbers[:, 2:]).all()
    if are_fractions and len(numbers) > 1:
        corners = (np.array(annotated.corners_of(list(numbers.T), form)) for form in _BOX_FORMS)
        shares = [((abs(x - 0.5) < 0.52).all(0) & (x[:2] < x[2:]).all(0)).mean() for x in corners]
        is_doubtful = shares[0] < 0.75 and max(shares) == 1
    if is_doubtful:
        doubt = "the boxes may have another form than YOLO's centre and size"
        raise ambiguous(f"{location(rows[0].file, rows[0].line)}: {doubt}", "box", *_BOX_FORMS)
    return "cxcywh"
