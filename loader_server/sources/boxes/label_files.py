"""Images that each have a file of boxes, beside them or in a folder of labels beside theirs."""

import os
from collections.abc import Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources.boxes import numbering, voc, yolo, yolo_yaml
from loader_server.sources.companions import IMAGE_FOLDERS, Companions
from loader_server.sources.formats.xml_tree import read_xml
from loader_server.sources.roots import Root, names_in, stem_of
from loader_server.sources.table import Problem, Table, spread
from loader_server.sources.watch import Watch
from loader_server.storage import tree

FORMATS = ("yolo", "voc")
_ENDINGS = {"yolo": ".txt", "voc": ".xml"}
_LABEL_FOLDERS = {
    "yolo": ("labels", "label", "annotations"),
    "voc": ("annotations", "annotation", "labels", "xml", "xmls", "annots", "annotations/xmls"),
}
_NO_LABELS = ("classes", "labels", "readme", "notes", "license", "train", "val", "valid", "test")
_PROBE, _LOOKED_AT = 200, 5


def _companions(name: str, watch: Watch) -> Companions:
    return Companions((_ENDINGS[name],), _LABEL_FOLDERS[name], watch)


def _have_labels(images: list[str], name: str, watch: Watch, of_classes: str | None) -> bool:
    """Whether some of these images have label files, and those are of this format."""
    finder, votes = _companions(name, watch), []
    for image in images:
        if not (label := finder.label_of(image)):
            continue
        is_beside = os.path.dirname(label) == os.path.dirname(image)
        if of_classes and (is_beside or not label.startswith(f"{of_classes}/")):
            continue
        vote = voc.seems_voc(label) if name == "voc" else yolo.seems_yolo(label, is_beside)
        if vote is not None or not is_beside:
            votes.append(vote is not False)
        if len(votes) == _LOOKED_AT:
            break
    return votes.count(True) > votes.count(False)


def detect(images: list[str], watch: Watch, of_classes: str | None = None) -> str | None:
    """The format of these files' labels.

    `of_classes` is a source that may be class folders. Those often have boxes too, beside the
    images or outside it, as ImageNet's do, and stay classes.
    """
    probe = [tree.normal(images[at]) for at in spread(len(images), _PROBE)]
    return next((x for x in FORMATS if _have_labels(probe, x, watch, of_classes)), None)


def read(table: Table, name: str, watch: Watch) -> Table:
    """The table's images, which are found already, with their boxes."""
    finder = _companions(name, watch)
    files = [tree.normal(os.fsdecode(each)) for each in table.references[IMAGE]]
    labels = list(map(finder.label_of, files))
    is_whole = tree.is_folder(table.file) or table.file.lower().endswith(yolo_yaml.ENDINGS)
    strays = _without_images(name, finder, files, labels) if is_whole else []
    for label in filter(None, labels):
        watch.add(label)
    images = list(zip(table.lines.tolist(), table.paths, strict=True))
    if name == "voc":
        found, kept = voc.read_files(table.file, images, labels)
        if table.splits is None and is_whole:
            table.splits = voc.splits_of(labels, watch, table.notes)
    else:
        found, kept = _read_yolo(table, images, labels, watch)
    _doubt_unlabelled(table, name, labels)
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
    top = table.file if tree.is_folder(table.file) else os.path.dirname(table.file)
    # `labels/train` and `train/labels` lie two folders below the set's own.
    near = above if "labels" in first.lower().split("/")[-2:] else above[:1]
    described = yolo_yaml.describe(table.file, [top, *near], watch, table.assumed)
    found, kept = yolo.read_files(table.file, images, labels, table.assumed, described.shape)
    numbering.declare(found, described.names)
    found.mirror_order = None if table.assumed.get("yolo") == "box" else described.mirror_order
    return found, kept


def _without_images(
    name: str, finder: Companions, files: list[str], labels: list[str | None]
) -> list[str]:
    """The label files without an image. One of VOC's that names its image goes into `labels`."""
    free = {os.path.basename(file): at for at, file in enumerate(files) if not labels[at]}
    strays = []
    for label in _unclaimed(finder, files, set(labels)):
        named = _image_named(label) if name == "voc" else ""
        if named in free:
            labels[free.pop(named)] = label
        elif named or name == "yolo" and yolo.seems_yolo(label, is_beside=True):
            strays.append(label)
    return strays


def _unclaimed(finder: Companions, files: list[str], used: set[str | None]) -> Iterator[str]:
    """A file whose image is there, and only not listed, is claimed too."""
    for folder in dict.fromkeys(map(os.path.dirname, files)):
        names = {name for name in names_in(folder) if stem_of(name) != name}
        names |= set(map(stem_of, names))
        for own in map(finder.files_in, finder.folders_for(folder)):
            for stem, label in sorted(own.items()):
                is_other = stem.lower().partition(".")[0] in _NO_LABELS
                if label not in used and stem not in names and not is_other:
                    yield label


def _image_named(label: str) -> str:
    try:
        return os.path.basename(voc.image_named(read_xml(label)))
    except LoaderError:
        return ""


def _doubt_unlabelled(table: Table, name: str, labels: list[str | None]) -> None:
    """To YOLO, an image without a file is a background, but hardly a whole folder of them."""
    lacking = [path for path, label in zip(table.paths, labels, strict=True) if not label]
    if not any(labels):
        raise LoaderError(
            f"{printable(table.file)}: no image has a {_ENDINGS[name]} file of its name, beside it "
            f"or in a folder {_LABEL_FOLDERS[name][0]} beside its folder images. Move the label "
            "files there."
        )
    labelled = {os.path.dirname(x) for x, label in zip(table.paths, labels, strict=True) if label}
    bare = [path for path in lacking if os.path.dirname(path) not in labelled]
    if not lacking:
        return
    said = (
        f"{printable(table.file)}: {len(lacking)} of {len(labels)} images have no label file, "
        f"such as {printable((bare or lacking)[0])}, and are samples without boxes."
    )
    if name == "yolo" and not bare and len(lacking) <= len(labels) / 2:
        table.remarks.append(said)
    else:
        table.doubt(said, "put their files into a folder that is called like theirs")


def images_of_xml(files: list[str], source: str, root: Root, watch: Watch) -> Table:
    """For VOC's files as the source: their images, beside them or in a folder of images nearby."""
    starts = [""]
    for above in ("..", "../.."):
        names = sorted(names_in(f"{root.folder}/{above}"))
        starts += [f"{above}/{name}/" for name in names if name.lower() in IMAGE_FOLDERS]
    paths = []
    for file in files:
        watch.add(file)
        paths.append(next(_images_for(file, root, starts)))
    table = Table.without_lines(source, "images", paths)
    found, kept = voc.read_files(source, [(0, path) for path in paths], [*files])
    table.problems += found.problems
    return attach(table.select(kept), found)


def _images_for(file: str, root: Root, starts: list[str]) -> Iterator[str]:
    """By the file's own name, which tools keep right, then by the one that it states."""
    stem = os.path.splitext(os.path.basename(file))[0]
    yield from (path for start in starts for path in root.with_endings(start + stem))
    named = _image_named(file) or stem
    yield from (path for start in starts for path in root.with_endings(start + named))
    yield named
