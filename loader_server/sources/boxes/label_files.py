"""Images that each have a file of boxes, beside them or in a folder of labels beside theirs."""

import functools
import os
from collections.abc import Iterator

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources.boxes import numbering, voc, yolo, yolo_yaml
from loader_server.sources.formats.xml_tree import read_xml
from loader_server.sources.roots import Root, names_in, stem_of
from loader_server.sources.table import Problem, Table, spread
from loader_server.sources.watch import Watch

FORMATS = ("yolo", "voc")
_ENDINGS = {"yolo": ".txt", "voc": ".xml"}
_IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
_LABEL_FOLDERS = {
    "yolo": ("labels", "label", "annotations"),
    "voc": ("annotations", "annotation", "labels", "xml", "xmls", "annots"),
}
_NO_LABELS = ("classes", "labels", "readme", "notes", "license", "train", "val", "valid", "test")
_PROBE, _LOOKED_AT = 200, 5


class Finder:
    """Finds label files of one format by their folders' listings, in any letter case."""

    def __init__(self, name: str, watch: Watch) -> None:
        self.name, self._watch = name, watch
        self.folders_for = functools.cache(lambda folder: list(self._folders_for(folder)))
        self.files_in = functools.cache(self._files_in)

    def _folders_for(self, folder: str) -> Iterator[str]:
        """`labels/train` for `images/train`, and then the images' own."""
        parts = folder.split("/")
        named = [at for at, part in enumerate(parts) if part.lower() in _IMAGE_FOLDERS]
        for at in named[-1:]:
            above = "/".join(parts[:at])
            for name in _LABEL_FOLDERS[self.name]:
                for spelled in (name, name.capitalize()):
                    yield "/".join([above, spelled, *parts[at + 1 :]])
        yield folder

    def _files_in(self, folder: str) -> dict[str, str]:
        """By their names without the ending."""
        self._watch.add(folder)
        ending = _ENDINGS[self.name]
        names = (
            name for name in names_in(folder) if name.lower().endswith(ending) and name[0] != "."
        )
        return {name[: -len(ending)]: f"{folder}/{name}" for name in names}

    def label_of(self, image: str) -> str | None:
        folder, name = os.path.split(os.path.normpath(image))
        stems = os.path.splitext(name)[0], name, stem_of(name)
        for files in map(self.files_in, self.folders_for(folder)):
            if found := next(filter(None, map(files.get, stems)), None):
                return found
        return None

    def tells(self, images: list[str], may_be_beside: bool) -> bool:
        """Whether some of these images have label files, and those are of this format."""
        votes: list[bool | None] = []
        for image in images:
            if len(votes) - votes.count(None) < _LOOKED_AT and (label := self.label_of(image)):
                is_beside = os.path.dirname(label) == os.path.dirname(os.path.normpath(image))
                if self.name == "voc":
                    votes.append((may_be_beside or not is_beside) and voc.seems_voc(label))
                elif may_be_beside or not is_beside:
                    vote = yolo.seems_yolo(label, is_beside)
                    votes.append(None if vote is None and is_beside else vote is not False)
        return votes.count(True) > votes.count(False)


def detect(images: list[str], watch: Watch, may_be_beside: bool = True) -> str | None:
    """The format of these files' labels. Without `may_be_beside`, only their own folder counts."""
    probe = [images[at] for at in spread(len(images), _PROBE)]
    return next((x for x in FORMATS if Finder(x, watch).tells(probe, may_be_beside)), None)


def read(table: Table, name: str, is_told: bool, watch: Watch) -> Table:
    """The table's images, which are found already, with their boxes."""
    finder, files = Finder(name, watch), list(map(os.fsdecode, table.references[IMAGE]))
    labels = list(map(finder.label_of, files))
    is_whole = os.path.isdir(table.file) or table.file.lower().endswith(yolo_yaml.ENDINGS)
    strays = _without_images(finder, files, labels) if is_whole else []
    for label in filter(None, labels):
        watch.add(label)
    images = list(zip(table.lines.tolist(), table.paths, strict=True))
    if name == "voc":
        found, kept = voc.read_files(table.file, images, labels)
        if table.splits is None and is_whole:
            table.splits = voc.splits_of(labels, watch)
    else:
        found, kept = _read_yolo(table, images, labels, watch)
    _doubt_unlabelled(table, name, labels, is_told)
    message = "has no image of its name. Add the image, or remove the file."
    table.problems += found.problems + [
        Problem(x, 0, "missing file", f"it {message}") for x in strays
    ]
    return attach(table.select(kept), found)


def attach(table: Table, found: Table) -> Table:
    """Give the table the boxes of `found`, which has the same samples."""
    table.format, table.boxes, table.stated_sizes = found.format, found.boxes, found.stated_sizes
    table.names |= found.names
    table.class_names, table.mirror_order = found.class_names, found.mirror_order
    table.dropped += found.dropped
    table.fractions += found.fractions
    return table


def _read_yolo(
    table: Table, images: list[tuple[int, str]], labels: list[str | None], watch: Watch
) -> tuple[Table, list[int]]:
    first = os.path.dirname(next(filter(None, labels), table.file))
    above = [first, os.path.dirname(first), os.path.dirname(os.path.dirname(first))]
    top = table.file if os.path.isdir(table.file) else os.path.dirname(table.file)
    # `labels/train` and `train/labels` lie two folders below the set's own.
    near = above if "labels" in first.lower().split("/")[-2:] else above[:1]
    described = yolo_yaml.describe(table.file, [top, *near], watch)
    found, kept = yolo.read_files(table.file, images, labels, table.assumed, described.shape)
    numbering.declare(found, described.names)
    found.mirror_order = described.mirror_order
    return found, kept


def _without_images(finder: Finder, files: list[str], labels: list[str | None]) -> list[str]:
    """The label files without an image. One of VOC's that names its image goes into `labels`."""
    used, strays = set(labels), []
    free = {os.path.basename(file): at for at, file in enumerate(files) if not labels[at]}
    folders = (
        x for file in files for x in finder.folders_for(os.path.dirname(os.path.normpath(file)))
    )
    for folder in dict.fromkeys(folders):
        own = finder.files_in(folder)
        for stem, label in sorted(own.items()) if free or not used.isdisjoint(own.values()) else ():
            if label in used or stem.lower().partition(".")[0] in _NO_LABELS:
                continue
            named = _image_named(label) if finder.name == "voc" else ""
            if named in free:
                labels[free.pop(named)] = label
            elif named or finder.name == "yolo" and yolo.seems_yolo(label, is_beside=True):
                strays.append(label)
    return strays


def _image_named(label: str) -> str:
    try:
        return os.path.basename(voc.image_named(read_xml(label)))
    except LoaderError:
        return ""


def _doubt_unlabelled(table: Table, name: str, labels: list[str | None], is_told: bool) -> None:
    """To YOLO, an image without a file is a background. VOC has a file for each."""
    lacking = [path for path, label in zip(table.paths, labels, strict=True) if not label]
    if lacking:
        table.doubt(
            f"{printable(table.file)}: {len(lacking)} of {len(labels)} images have no label file, "
            f"such as {printable(lacking[0])}, and are samples without boxes. Pass --format {name} "
            "if that is right, or else add their files or remove them.",
            is_told or name == "yolo" and len(lacking) <= len(labels) / 2,
        )


def images_of_xml(files: list[str], source: str, watch: Watch) -> Table:
    """For VOC's files as the source: their images, with paths from the files' folder."""
    folder = os.path.dirname(files[0])
    root, paths = Root(folder, watch), []
    above = [
        name for name in sorted(names_in(os.path.dirname(folder))) if name.lower() in _IMAGE_FOLDERS
    ]
    starts = ["", *(f"../{name}/" for name in above)]
    for file in files:
        stem = os.path.splitext(os.path.basename(file))[0]
        found = (path for start in starts for path in root.with_endings(start + stem))
        path = next(found, "") or starts[-1] + (_image_named(file) or stem)
        paths.append(path)
    table = Table(source, "images", np.zeros(len(paths), np.int64), paths)
    for file in files:
        watch.add(file)
    found_boxes, kept = voc.read_files(source, [(0, path) for path in paths], [*files])
    table.problems += found_boxes.problems
    return attach(table.select(kept), found_boxes)
