"""Pair the images of a YOLO or VOC set with the label file that each of them has."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import Problem
from loader_server.sources.column_names import PLAIN_WORDS, says_only, words
from loader_server.sources.companions import Companions
from loader_server.sources.reading.annotated import image_rows, with_splits
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.rows import Request, Rows
from loader_server.sources.reading.unread import refuse_unread
from loader_server.sources.splits import split_in
from loader_server.storage import tree
from loader_server.storage.roots import stem_of
from loader_server.storage.walk import names_in


def labelled(finder: Companions, images: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each image that has a label file, with that file."""
    return ((image, label) for image in images if (label := finder.label_of(image)))


def labelled_in(finder: Companions, source: Folder) -> Iterator[tuple[str, str]]:
    """Yield those of a folder. Class folders stay classes, whatever lies beside or outside them."""
    folders = {path.rpartition("/")[0] for path in source.images}
    are_classes = sum(any(map(_may_be_class, folder.split("/"))) for folder in folders) > 1
    for image, label in labelled(finder, (f"{source.path}/{path}" for path in source.images)):
        is_beside = os.path.dirname(label) == os.path.dirname(image)
        if not are_classes or not is_beside and label.startswith(f"{source.path}/"):
            yield image, label


def _may_be_class(name: str) -> bool:
    """CVAT calls the folder of a subset `obj_NAME_data`."""
    is_subset = split_in(name) is not None or name.startswith("obj_")
    return bool(name) and not is_subset and not says_only(name, *PLAIN_WORDS)


def rows_in(request: Request, source: Folder, format_name: str) -> tuple[Rows, list[str]]:
    """Return the rows of a folder's images, and their whole paths. VOC's masks are no samples."""
    paths, splits = list[str](), list[int | None]()
    for folder, images in itertools.groupby(source.images, os.path.dirname):
        if "mask" not in words(folder):
            paths += images
            split = next((x for x in map(split_in, folder.split("/")) if x is not None), None)
            splits += [split] * (len(paths) - len(splits))
        elif not folder.endswith(("SegmentationClass", "SegmentationObject")):
            refuse_unread(request, images, format_name)
    rows = with_splits(image_rows(source.path, format_name, paths), splits)
    return rows, [f"{source.path}/{path}" for path in paths]


def refuse_unlabelled(request: Request, name: str, images: Sequence[str], has_any: bool) -> None:
    """Refuse these images, which lack label files, unless others have some and a flag allows it."""
    image = next(filter(request.watch.add, images), None)
    if not has_any or image and not request.format:
        raise LoaderError(
            f"{printable(image or request.path)} has no label file of its name, beside it or in a "
            "folder labels or Annotations beside its folder of images. Move the files there."
            + (f" To read such images without boxes, pass --format {name}." if has_any else "")
        )


def without_images(finder: Companions, images: Sequence[str]) -> Iterator[str]:
    """Yield the files among these images' label files for which there is no image at all."""
    for folder in dict.fromkeys(image.rpartition("/")[0] for image in images):
        names = {name for name in names_in(folder) if stem_of(name) != name}
        names |= set(map(stem_of, names))
        for files in map(finder.files_in, finder.folders_for(tree.normal(folder))):
            yield from (label for stem, label in sorted(files.items()) if stem not in names)


def missing_image(label: str) -> Problem:
    message = "it has no image of its name. Add the image, or remove the file."
    return Problem(label, 0, "missing file", message)
