"""A folder that holds a set for detection, in YOLO's layout or VOC's."""

import os

import numpy as np

from loader_server.sources.boxes import label_files, voc
from loader_server.sources.folders import walk
from loader_server.sources.folders.names import folder_of, is_no_class
from loader_server.sources.roots import Root, names_in
from loader_server.sources.splits import split_in
from loader_server.sources.table import Table
from loader_server.sources.watch import Watch


def read(root: str, wanted: str | None, of_images: Root, watch: Watch) -> Table | None:
    """Its images under the name of their labels' format, or None if they have no such labels."""
    files = walk.images_under(root, watch)
    if not files:
        return None if wanted == "yolo" else _of_xml_alone(root, of_images, watch)
    paths = [file[len(root) + 1 :] for file in files]
    name = wanted or label_files.detect(files, watch, root if _may_be_classes(paths) else None)
    return _images(root, name, paths) if name else None


def _of_xml_alone(root: str, of_images: Root, watch: Watch) -> Table | None:
    xml = [f"{root}/{name}" for name in sorted(names_in(root)) if name.lower().endswith(".xml")]
    is_voc = xml and voc.seems_voc(xml[0])
    return label_files.images_of_xml(xml, root, of_images, watch) if is_voc else None


def _may_be_classes(paths: list[str]) -> bool:
    folders = set(map(os.path.dirname, paths))
    return sum(not all(map(_is_no_class, folder.split("/"))) for folder in folders) > 1


def _images(root: str, name: str, paths: list[str]) -> Table:
    # VOC has its masks beside its images.
    kept = [path for path in paths if not folder_of(path, True).second] or paths
    table = Table.without_lines(root, name, kept)
    if len(kept) < len(paths):
        table.remarks.append(f"{len(paths) - len(kept)} files in folders of masks are not read.")
    splits = [_split_of(os.path.dirname(path)) for path in kept]
    table.splits = np.array(splits, np.int64) if max(splits) >= 0 else None
    return table


def _is_no_class(name: str) -> bool:
    return is_no_class(name) or split_in(name) is not None


def _split_of(folder: str) -> int:
    return next((split for split in map(split_in, folder.split("/")) if split is not None), -1)
