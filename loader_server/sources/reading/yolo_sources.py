"""A YOLO set, given as its `data.yaml` or as its folder."""

import dataclasses
import itertools
import os
from collections.abc import Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.paths import clean_path
from loader_server.sources.reading import annotated, label_files, yolo, yolo_yaml
from loader_server.sources.reading.document import Document
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.rows import Request, Rows
from loader_server.sources.splits import split_in
from loader_server.storage import tree


def claims(request: Request, source: Folder | Document) -> bool:
    if isinstance(source, Document):
        return source.path.lower().endswith(yolo_yaml.ENDINGS)
    labelled = label_files.labelled_in(yolo.finder(request), source)
    return bool(_yaml_in(request, source)) or yolo.are_labels(request, labelled)


def read(request: Request, source: Folder | Document) -> Rows:
    file = source.path if isinstance(source, Document) else _yaml_in(request, source)
    if isinstance(source, Folder) and not file:
        rows, images = label_files.rows_in(request, source, "yolo")
    else:
        request = dataclasses.replace(request, path=file)
        rows, images = _listed_in_yaml(request)
    strays = label_files.without_images(yolo.finder(request), images)
    problems = [
        label_files.missing_image(x) for x in strays if yolo.is_label_file(request, x, True)
    ]
    return yolo.attach(request, dataclasses.replace(rows, problems=problems), images)


def _yaml_in(request: Request, source: Folder) -> str:
    """Return the folder's `data.yaml` or its only YAML, if that says where images lie, or ""."""
    present = [name for name in source.listing[""] if name.lower().endswith(yolo_yaml.ENDINGS)]
    usual = [name for name in yolo_yaml.USUAL_NAMES if request.watch.add(f"{source.path}/{name}")]
    if not usual and len(present) != 1:
        return ""
    try:
        settings = yolo_yaml.load(request, file := f"{source.path}/{(usual or present)[0]}")
    except LoaderError:
        return ""  # It may be another tool's. If the labels are YOLO's, `describe` refuses it.
    return file if settings.subsets and (usual or settings.names) else ""


def _listed_in_yaml(request: Request) -> tuple[Rows, list[str]]:
    """Return the rows of each split's images, and their whole paths."""
    settings, images, splits = yolo_yaml.load(request, request.path), [], []
    for key in sorted(settings.subsets, key=lambda key: (0, 1, 2, None).index(split_in(key))):
        for place in [value] if isinstance(value := settings.subsets[key], str) else value:
            candidates = _candidates(request.root, clean_path(settings.path), clean_path(place))
            found = next(filter(request.watch.add, candidates), None)
            listed = _images_at(request, found) if found else []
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
    paths = [os.path.relpath(image, request.root) for image in images]
    return annotated.with_splits(annotated.image_rows(request.path, "yolo", paths), splits), images


def _candidates(root: str, base: str, place: str) -> Iterator[str]:
    """Yield where a place may be. The file is written for one machine's folders, and then moved."""
    base = os.path.expanduser(base)
    for start in (base, "", os.path.basename(base.rstrip("/"))):
        yield tree.normal(os.path.join(root, start, place))
    parts = place.strip("/").split("/")
    if place.startswith(("/", "../")) or place[1:3] == ":/":
        yield from (tree.normal(os.path.join(root, *parts[cut:])) for cut in range(1, len(parts)))


def _images_at(request: Request, place: str) -> list[str]:
    if tree.is_folder(place):
        folder = Folder(dataclasses.replace(request, path=place))
        # A folder's own images come before those of the folders in it.
        return [f"{place}/{path}" for path in sorted(folder.images, key=os.path.dirname)]
    written = [clean_path(line.strip('"')) for _, line in request.lines_in(place)]
    # CVAT writes `data/` before each path, as Darknet wants it, and has no such folder.
    shortened = [path.removeprefix("data/") for path in written]
    starts = os.path.dirname(place), request.root
    for paths, start in itertools.product((written, shortened), starts):
        if any(tree.exists(os.path.join(start, path)) for path in paths[:20]):
            return [tree.normal(os.path.join(start, path)) for path in paths]
    return [os.path.join(request.root, path) for path in written]
