"""Find the label file that each image has, and read Pascal VOC's."""

import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar
from xml.etree.ElementTree import Element

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import Problem, location
from loader_server.sources import notation
from loader_server.sources.reading import annotated, foreign
from loader_server.sources.reading.rows import Request, Rows, image_rows
from loader_server.storage import tree
from loader_server.storage.roots import stem_of
from loader_server.storage.texts import line_of, read_bytes, read_xml
from loader_server.storage.walk import names_in
from loader_server.storage.watch import is_hidden

_IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")
_VOC = ".xml", "annotations annotation labels xml xmls annots annotations/xmls"
_T = TypeVar("_T")


class LabelFinder:
    """Finds label files by their folders' listings, so that an ending may have any letter case.

    The first of `endings` wins. The files lie in one of `folders`, or else beside the images.
    """

    def __init__(self, request: Request, endings: str, folders: str = "") -> None:
        self._request, self._endings = request, endings.split()
        self._folders = [x for name in folders.split() for x in (name, name.capitalize())]
        self.files_in = functools.cache(self._files_in)
        self._files_for = functools.cache(lambda folder: list(self._listings(folder)))

    def _files_in(self, folder: str) -> dict[str, str]:
        """Return a folder's label files by their names without the ending."""
        self._request.watch.add(folder)
        names = [name for name in sorted(names_in(folder)) if not is_hidden(name)]
        found = (x for end in reversed(self._endings) for x in names if x.lower().endswith(end))
        return {name.rpartition(".")[0]: os.path.join(folder, name) for name in found}

    def _listings(self, folder: str) -> Iterator[dict[str, str]]:
        """Yield the files of `labels/train` for `images/train`, and then those of that itself."""
        parts = tree.normal(folder).split("/") if self._folders else folder.split("/")
        named = [index for index, part in enumerate(parts) if part.lower() in _IMAGE_FOLDERS]
        for index, name in itertools.product(named[::-1][:2], self._folders):
            yield self.files_in("/".join([*parts[:index], name, *parts[index + 1 :]]))
        yield self.files_in("/".join(parts))

    def label_of(self, image: str) -> str | None:
        folder, _, name = image.rpartition("/")
        for files in filter(None, self._files_for(folder)):
            # Some tools keep the image's ending: a.jpg.txt.
            for stem in os.path.splitext(name)[0], name, stem_of(name):
                if stem in files:
                    return files[stem]
        return None

    def labels(self, images: Iterable[str] | None = None) -> Iterator[tuple[str, bool]]:
        """Yield the label files of these images, each with whether it lies beside its image.

        By default they are the images of the request's folder. Its class folders stay classes,
        whatever lies beside the images or outside the folder.
        """
        top, are_classes = f"{self._request.path}/", False
        if images is None:
            images = (top + path for path in self._request.images)
            folders = {path.rpartition("/")[0] for path in self._request.images}
            are_classes = sum(any(map(_may_be_class, x.split("/"))) for x in folders) > 1
        for image in images:
            if label := self.label_of(image):
                is_beside = os.path.dirname(label) == tree.normal(os.path.dirname(image))
                if not are_classes or not is_beside and label.startswith(top):
                    yield label, is_beside

    def strays(self, images: Sequence[str]) -> Iterator[str]:
        """Yield the files among these images' label files for which there is no image at all."""
        for folder in dict.fromkeys(image.rpartition("/")[0] for image in images):
            names = {name for name in names_in(folder) if stem_of(name) != name}
            names |= set(map(stem_of, names))
            for files in self._files_for(folder):
                yield from (label for stem, label in files.items() if stem not in names)


def _may_be_class(name: str) -> bool:
    # CVAT calls the folder of a subset `obj_NAME_data`.
    is_subset = notation.split_in(name) is not None or name.startswith("obj_")
    return bool(name) and not is_subset and not notation.says_only(name, *notation.PLAIN_WORDS)


def missing_image(label: str) -> Problem:
    message = "it has no image of its name. Add the image, or remove the file."
    return Problem(label, 0, "missing file", message)


def folder_rows(request: Request, format_name: str) -> tuple[Rows, list[str]]:
    """Return the rows of a folder's images, and their whole paths. VOC's masks are no samples."""
    paths, splits = list[str](), list[int | None]()
    for folder, images in itertools.groupby(request.images, os.path.dirname):
        if "mask" not in notation.words(folder):
            paths += images
            said = (x for x in map(notation.split_in, folder.split("/")) if x is not None)
            splits += [next(said, None)] * (len(paths) - len(splits))
        elif not folder.endswith(("SegmentationClass", "SegmentationObject")):
            foreign.refuse_unread(request, images, format_name)
    rows = image_rows(request.path, format_name, paths)
    rows.add_splits(splits)
    return rows, [f"{request.path}/{path}" for path in paths]


def refuse_unlabelled(request: Request, name: str, images: Iterable[str], has_any: bool) -> None:
    """Refuse images without label files, unless `--format` is given and others have such files."""
    image = next(filter(request.watch.add, images), None)
    if not has_any or image and not request.format:
        raise LoaderError(
            f"{printable(image or request.path)} has no label file of its name, beside it or in a "
            "folder labels or Annotations beside its folder of images. Move the files there."
            + (f" To read such images without boxes, pass --format {name}." if has_any else "")
        )


def read_each(
    request: Request, rows: Rows, files: Sequence[str | None], read: Callable[[str], _T]
) -> Iterator[tuple[int, str, _T]]:
    """Yield each row that has a label file, with the file and its content. A bad one is a fault."""
    for row, file in enumerate(files):
        try:
            if file and request.watch.add(file):
                yield row, file, read(file)
        except LoaderError as error:
            rows.faults[row] = "bad label file", str(error)


def _are_voc(files: Iterable[str]) -> bool:
    """Return whether one of the first files has VOC's root element, in whichever UTF."""
    starts = (read_bytes(file, 4096).replace(b"\0", b"") for file in itertools.islice(files, 5))
    return any(re.search(rb"(?i)<annotation[\s>]", start) for start in starts)


def read_voc_ids(request: Request) -> Rows | None:
    """Read one of the lists in `ImageSets/Main`."""
    is_set = os.path.dirname(request.path).lower().endswith("/imagesets/main")
    ids = _ids_in(request, request.path) if is_set else {}
    if not is_set or any(len(name.split()) > 1 for name in ids.values()):
        return None
    rows = image_rows(request.path, "voc", ids.values(), list(ids))
    top, finder = request.path.rsplit("/", 3)[0], LabelFinder(request, *_VOC)
    rows.roots = [f"{top}/JPEGImages", f"{top}/images"]
    labels = [finder.label_of(f"{top}/JPEGImages/{name}.jpg") for name in ids.values()]
    return _add_voc(request, rows, [request.path] * len(ids), labels)


def read_voc(request: Request) -> Rows | None:
    """Read a set's folder, or its `Annotations`."""
    finder = LabelFinder(request, *_VOC)
    files = finder.files_in(request.path)
    labels = (label for label, _ in finder.labels()) if request.images else files.values()
    if not (request.format or _are_voc(labels)):
        return None
    if not request.images:
        near, stems = ("../JPEGImages/", "../images/"), sorted(files)
        start = next((x for x in near if tree.is_folder(f"{request.root}/{x}")), "")
        rows = image_rows(request.path, "voc", [start + stem for stem in stems])
        return _add_voc(request, rows, stems, [files[stem] for stem in stems])
    rows, images = folder_rows(request, "voc")
    found = list(map(finder.label_of, images))
    rows.problems = [missing_image(file) for file in finder.strays(images) if _are_voc([file])]
    if "split" not in rows.hints and any(found):
        splits_in = functools.cache(functools.partial(_splits_in, request))
        # An image without a label file, as of a test split, goes by the lists of the others.
        usual, names = next(filter(None, found)), map(stem_of, map(os.path.basename, images))
        sets = (splits_in(os.path.dirname(label or usual)) for label in found)
        rows.add_splits(list(map(dict.get, sets, names)))
    return _add_voc(request, rows, images, found)


def attach_voc(request: Request, rows: Rows, images: Sequence[str]) -> Rows | None:
    """Give a list of bare paths the objects of its images, if those have VOC's files."""
    finder = LabelFinder(request, *_VOC)
    if request.format or _are_voc(label for label, _ in finder.labels(images)):
        return _add_voc(request, rows, images, list(map(finder.label_of, images)))
    return None


def _ids_in(request: Request, file: str) -> dict[int, str]:
    return {line: stem_of(text.strip(',;"')) for line, text in request.lines_in(file)}


def _splits_in(request: Request, annotations: str) -> dict[str, int | None]:
    """Return the split of each id, by the lists in `ImageSets/Main` beside this folder."""
    request.watch.add(folder := f"{os.path.dirname(annotations)}/ImageSets/Main")
    splits, either = dict[str, int | None](), list[str]()
    for name in sorted(names_in(folder)):
        word, file = name.lower().removesuffix(".txt"), f"{folder}/{name}"
        if word == "trainval":
            either += _ids_in(request, file).values()
        for line, image in _ids_in(request, file).items() if notation.is_split(word) else ():
            if splits.setdefault(image, notation.split_of(word)) != notation.split_of(word):
                raise LoaderError(
                    f"{location(file, line)}: {printable(image)} is in another split's list "
                    "too. Correct that, or give one list as the source."
                )
    return dict.fromkeys(either, 0) | splits


def _add_voc(
    request: Request, rows: Rows, images: Sequence[str], labels: Sequence[str | None]
) -> Rows:
    bare = (image for image, label in zip(images, labels, strict=True) if not label)
    refuse_unlabelled(request, "voc", bare, any(labels))
    objects, sizes = annotated.ObjectColumn(), [("", "")] * len(rows)
    is_in_pixels = request.assumed.get("coordinates", "pixels") == "pixels"
    for row, file, root in read_each(request, rows, labels, lambda x: read_xml(x, request.assumed)):
        for element in root.iter():
            element.tag = element.tag.lower()
        sizes[row] = root.findtext("size/width", ""), root.findtext("size/height", "")
        # Pixels count from 1, unless CVAT has exported the file.
        is_cvat = root.findtext("source/annotation") == root.findtext("source/image") == "Unknown"
        is_cvat |= request.watch.add(f"{os.path.dirname(os.path.dirname(file))}/labelmap.txt")
        for element in root.findall("object"):
            name = element.findtext("name", "").strip() or None
            is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true", "yes")
            try:
                box = _box_of(file, element, origin=int(is_in_pixels and not is_cvat))
                objects.add(row, file, line_of(element), box, name, is_difficult)
            except ValueError:
                rows.drop(file, line_of(element), "xmin, ymin, xmax and ymax must be numbers.")
    rows.format = "voc"
    annotated.add_sizes(objects.add_to(rows), sizes)
    return rows


def _box_of(file: str, element: Element, origin: int) -> annotated.Box:
    def numbers(parent: Element, tags: str) -> list[float]:
        return [float(parent.findtext(tag, "").replace(",", ".")) for tag in tags.split()]

    if (turned := element.find("robndbox")) is not None:
        *box, radians = numbers(turned, "cx cy w h angle")
        return annotated.upright(annotated.corners_of(box, "cxcywh"), math.degrees(radians))
    if (corners := element.find("bndbox")) is None:
        name = foreign.name_of(file) or "an <object> without a <bndbox>"
        raise LoaderError(f"{location(file, line_of(element))}: this is {name}. {foreign.ADVICE}")
    left, top, right, bottom = numbers(corners, "xmin ymin xmax ymax")
    # Fractions are not shifted, so that they are known as such, and refused.
    shift = origin if max(right, bottom) > 1 or min(left, top) >= 1 else 0
    degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    return annotated.upright((left - shift, top - shift, right, bottom), degrees)
