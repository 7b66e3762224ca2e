"""A VOC set, given as its folder, its `Annotations`, one XML file or a list in `ImageSets/Main`."""

import dataclasses
import itertools
import os
from collections.abc import Sequence

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.companions import IMAGE_FOLDERS
from loader_server.sources.paths import Root, names_in, stem_of
from loader_server.sources.reading import annotated, label_files, voc
from loader_server.sources.reading.document import Document, lines_of, read_text
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.rows import Request, Rows
from loader_server.sources.splits import is_split, split_of
from loader_server.storage import tree


def claims(request: Request, source: Folder | Document) -> bool:
    if isinstance(source, Document) and source.syntax == "text":
        is_set = os.path.dirname(source.path).lower().endswith("/imagesets/main")
        return is_set and all(len(name.split()) == 1 for _, name in _ids_in(source.text))
    if isinstance(source, Document):
        return request.format == "voc" or voc.is_voc(source.xml)
    if request.format == "voc":
        return True
    labels = (label for _, label in label_files.labelled_in(request, voc.LAYOUT, source))
    first = next(labels if source.images else iter(_xml_in(source)), None)
    return first is not None and voc.is_label_file(request, first)


def read(request: Request, source: Folder | Document) -> Rows:
    if isinstance(source, Folder):
        return (
            _read_folder(request, source) if source.images else _read_xml(request, _xml_in(source))
        )
    if source.syntax == "xml":
        return _read_xml(request, [source.path])
    ids, root = _ids_in(source.text), Root(request.root, request.watch)
    starts = _image_folders(root)
    paths = [_image_for(root, starts, name) or name for _, name in ids]
    rows = annotated.image_rows(source.path, "voc", paths, [line for line, _ in ids])
    return voc.attach(request, rows, list(map(root.file_of, paths)))


def _ids_in(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip(',; \t"')) for number, line in lines_of(text) if line[0] != "#"]


def _xml_in(source: Folder) -> list[str]:
    return [f"{source.path}/{x}" for x in source.listing[""] if x.lower().endswith(".xml")]


def _image_folders(root: Root) -> list[str]:
    """Return the root and the folders of images near it, as starts of paths."""
    return [""] + [
        f"{above}/{name}/"
        for above in ("..", "../..")
        for name in sorted(names_in(f"{root.folder}/{above}"))
        if name.lower() in IMAGE_FOLDERS
    ]


def _image_for(root: Root, starts: list[str], name: str) -> str | None:
    return next((path for start in starts for path in root.with_endings(start + name)), None)


def _read_xml(request: Request, files: list[str]) -> Rows:
    """Find each file's image by the file's name, which tools keep right, or by the stated one."""
    root, paths = Root(request.root, request.watch), []
    starts = _image_folders(root)
    for file in files:
        stem = os.path.splitext(os.path.basename(file))[0]
        if not (path := _image_for(root, starts, stem)):
            name = voc.image_named(request, file) or stem
            path = _image_for(root, starts, name) or name
        paths.append(path)
    return voc.with_objects(request, annotated.image_rows(request.path, "voc", paths), paths, files)


def _read_folder(request: Request, source: Folder) -> Rows:
    rows, images = label_files.rows_in(source, "voc")
    labels, problems = label_files.labels_of(request, voc.LAYOUT, images), []
    free = {os.path.basename(images[row]): row for row, label in enumerate(labels) if not label}
    for file in label_files.without_images(request, voc.LAYOUT, images):
        if (name := voc.image_named(request, file)) in free:
            labels[free.pop(name)] = file
        elif name:
            problems.append(label_files.missing_image(file))
    if "split" not in rows.hints:
        rows = annotated.with_splits(rows, _splits_of(request, labels))
    return voc.with_objects(request, dataclasses.replace(rows, problems=problems), images, labels)


def _splits_of(request: Request, labels: Sequence[str | None]) -> list[int | None]:
    """Return each label file's split, by `ImageSets/Main` beside its folder."""
    places = [os.path.split(label or "") for label in labels]
    sets = {
        folder: _read_sets(request, f"{os.path.dirname(folder)}/ImageSets/Main")
        for folder in sorted({folder for folder, _ in places if folder})
    }
    return [sets.get(folder, {}).get(stem_of(name[:-4])) for folder, name in places]


def _read_sets(request: Request, folder: str) -> dict[str, int | None]:
    ids = {}
    for name in sorted(names_in(folder)) if request.watch.add(folder) else ():
        word, file = name.lower().removesuffix(".txt"), f"{folder}/{name}"
        if (
            (is_split(word) or word == "trainval")
            and request.watch.add(file)
            and tree.is_file(file)
        ):
            ids[word] = {stem_of(x) for _, x in _ids_in(read_text(file, request.assumed))}
    # `trainval` has the images of `val` too, so it counts only for those that no other list has.
    splits: dict[str, int | None] = dict.fromkeys(ids.pop("trainval", ()), 0)
    for first, second in itertools.combinations(ids, 2):
        if split_of(first) != split_of(second) and (shared := ids[first] & ids[second]):
            raise LoaderError(
                f"{printable(folder)}: {len(shared)} images are in both {first}.txt and "
                f"{second}.txt, such as {printable(min(shared))}. Give one list as the source."
            )
    return splits | {name: split_of(word) for word, names in ids.items() for name in names}
