"""Find the label file that each image of a YOLO or VOC set has."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import Problem
from loader_server.sources.column_names import says_only, words
from loader_server.sources.companions import Companions
from loader_server.sources.paths import names_in, stem_of
from loader_server.sources.reading import annotated
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.rows import Request, Rows
from loader_server.sources.splits import split_in
from loader_server.storage import tree


@dataclass(frozen=True)
class Layout:
    """A format's label files lie beside the images, or in one of `folders` beside theirs."""

    format: str
    ending: str
    folders: tuple[str, ...]

    def finder(self, request: Request) -> Companions:
        return Companions((self.ending,), self.folders, request.watch)


def labelled(request: Request, layout: Layout, images: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each image that has a label file, with that file."""
    finder = layout.finder(request)
    folders = {image.rpartition("/")[0] for image in images}
    folders = {x for x in folders if any(map(finder.files_in, finder.folders_for(tree.normal(x))))}
    for image in images if folders else ():
        if image.rpartition("/")[0] in folders and (label := finder.label_of(tree.normal(image))):
            yield tree.normal(image), label


def labelled_in(request: Request, layout: Layout, source: Folder) -> Iterator[tuple[str, str]]:
    """Yield those of a folder. Class folders stay classes, whatever lies beside or outside them."""
    folders = {path.rpartition("/")[0] for path in source.images}
    are_classes = sum(not all(map(_is_plain, folder.split("/"))) for folder in folders) > 1
    for image, label in labelled(request, layout, [f"{source.path}/{x}" for x in source.images]):
        is_beside = os.path.dirname(label) == os.path.dirname(image)
        if not are_classes or not is_beside and label.startswith(f"{source.path}/"):
            yield image, label


def _is_plain(name: str) -> bool:
    """Return whether a folder's name is no class. CVAT calls its subsets `obj_NAME_data`."""
    is_subset = split_in(name) is not None or name.startswith("obj_") and name.endswith("_data")
    return not name or is_subset or says_only(name, "image", "jpeg", "data", "rgb")


def rows_in(source: Folder, format_name: str) -> tuple[Rows, list[str]]:
    """Return the rows of a folder's images, and their whole paths. VOC's masks are no samples."""
    paths = [path for path in source.images if not _holds_masks(os.path.dirname(path))]
    paths = paths or source.images
    splits = [
        next((x for x in map(split_in, path.split("/")[:-1]) if x is not None), None)
        for path in paths
    ]
    rows = annotated.with_splits(annotated.image_rows(source.path, format_name, paths), splits)
    return rows, [f"{source.path}/{path}" for path in paths]


def _holds_masks(folder: str) -> bool:
    return any("mask" in words(name) for name in folder.split("/"))


def labels_of(request: Request, layout: Layout, images: Sequence[str]) -> list[str | None]:
    finder = layout.finder(request)
    return [finder.label_of(tree.normal(image)) for image in images]


def refuse_unlabelled(request: Request, layout: Layout, image: str) -> None:
    if not request.format:
        raise LoaderError(
            f"{printable(image)} has no {layout.ending} file of its name, beside it or in a folder "
            f"{layout.folders[0]} beside its folder images. Move the label files there, or pass "
            f"--format {layout.format} to read such images as samples without boxes."
        )


def refuse_no_labels(request: Request, layout: Layout, labels: Sequence[str | None]) -> None:
    if not any(labels):
        raise LoaderError(
            f"{printable(request.path)}: no image has a {layout.ending} file of its name, beside "
            f"it or in a folder {layout.folders[0]} beside its folder images. Move them there."
        )


def without_images(request: Request, layout: Layout, images: Sequence[str]) -> Iterator[str]:
    """Yield the files among these images' label files for which there is no image at all."""
    finder = layout.finder(request)
    for folder in dict.fromkeys(image.rpartition("/")[0] for image in images):
        names = {name for name in names_in(folder) if stem_of(name) != name}
        names |= set(map(stem_of, names))
        for files in map(finder.files_in, finder.folders_for(tree.normal(folder))):
            yield from (label for stem, label in sorted(files.items()) if stem not in names)


def missing_image(label: str) -> Problem:
    message = "it has no image of its name. Add the image, or remove the file."
    return Problem(label, 0, "missing file", message)
