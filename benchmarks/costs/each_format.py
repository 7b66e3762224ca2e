"""Each format of labels: a build, beside one epoch of the usual reader with Pillow's decoder."""

import csv
import functools
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import datasets
import numpy as np
import pandas
import webdataset
from PIL import Image
from pycocotools.coco import COCO
from torchvision.datasets import ImageFolder, VOCDetection

from benchmarks.costs import data
from benchmarks.costs.meter import Meter, Row, command_cost, cost_of
from loader_server.sources.reading.table import FORMATS


@dataclass(frozen=True)
class Item:
    """An image in the folder `images`, and the polygons from which its labels are made."""

    file: Path
    pixels: np.ndarray
    polygons: np.ndarray

    @property
    def path(self) -> str:
        return f"images/{self.file.name}"

    @property
    def label(self) -> int:
        return int(self.file.stem) % data.CLASSES

    @property
    def boxes(self) -> list[list[int]]:
        """Return each polygon's left, top, width and height."""
        corners = data.boxes_of(self.polygons).astype(int)
        return np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()

    def points(self, count: int) -> np.ndarray:
        return np.resize(self.polygons[0], (count, 2))


def _words(numbers: object) -> str:
    return " ".join(f"{number:.6g}" for number in np.ravel(numbers))


def _write(file: Path, *lines: str) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(lines) + "\n")
    return file


def _lines(line: Callable[[Item], str], *header: str, name: str = "train.txt") -> Callable:
    return lambda folder, items: _write(folder / name, *header, *map(line, items))


def _class_folders(folder: Path, items: list[Item], *splits: str) -> Path:
    for item in items:
        split = splits[int(item.file.stem) % len(splits)] if splits else ""
        (home := folder / "classes" / split / f"c{item.label}").mkdir(parents=True, exist_ok=True)
        item.file.rename(home / item.file.name)
    return folder / "classes"


def _pairs(folder: Path, items: list[Item]) -> Path:
    (folder / "masks").mkdir()
    for item in items:
        mask = Image.fromarray(data.mask_of(item.polygons, item.pixels))
        mask.save(folder / "masks" / f"{item.file.stem}.png", compress_level=1)
    return folder


def _siblings(folder: Path, items: list[Item]) -> Path:
    for item in items:
        _write(item.file.with_suffix(".txt"), *map(_words, item.points(68)))
    return folder / "images"


def _yolo(folder: Path, items: list[Item]) -> Path:
    for item in items:
        boxes = np.array(item.boxes, float)
        boxes[:, :2] += boxes[:, 2:] / 2
        lines = (f"{item.label} {_words(x)}" for x in boxes / (item.pixels.shape[1::-1] * 2))
        _write(folder / "labels" / f"{item.file.stem}.txt", *lines)
    return folder


def _voc(folder: Path, items: list[Item]) -> Path:
    for item in items:
        objects = (
            f"<object><name>c{item.label}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
            f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
            for x, y, width, height in item.boxes
        )
        file = folder / "Annotations" / f"{item.file.stem}.xml"
        _write(file, "<annotation>", *objects, "</annotation>")
    (folder / "images").rename(folder / "JPEGImages")
    return folder


def _coco(folder: Path, items: list[Item]) -> Path:
    images, objects = [], []
    for number, item in enumerate(items):
        height, width = item.pixels.shape[:2]
        images.append({"id": number, "file_name": item.path, "width": width, "height": height})
        for box, polygon in zip(item.boxes, item.polygons, strict=True):
            shapes = {"bbox": box, "segmentation": [polygon.round(2).ravel().tolist()]}
            ids = {"id": len(objects), "image_id": number, "category_id": item.label + 1}
            objects.append(ids | shapes)
    classes = [{"id": number + 1, "name": f"c{number}"} for number in range(data.CLASSES)]
    content = {"images": images, "annotations": objects, "categories": classes}
    return _write(folder / "train.json", json.dumps(content))


def _cvat(folder: Path, items: list[Item]) -> Path:
    lines = []
    for item in items:
        x, y, width, height = item.boxes[0]
        box = (
            f"<box label='c{item.label}' xtl='{x}' ytl='{y}' xbr='{x + width}' ybr='{y + height}'/>"
        )
        lines.append(f"<image name='{item.path}'>{box}</image>")
    return _write(folder / "annotations.xml", "<annotations>", *lines, "</annotations>")


def _dlib(folder: Path, items: list[Item]) -> Path:
    lines = []
    for item in items:
        box = "<box left='{}' top='{}' width='{}' height='{}'>".format(*item.boxes[0])
        points = enumerate(item.points(68).astype(int))
        parts = "".join(f"<part name='{number:02}' x='{x}' y='{y}'/>" for number, (x, y) in points)
        lines.append(f"<image file='{item.path}'>{box}{parts}</box></image>")
    return _write(folder / "train.xml", "<dataset><images>", *lines, "</images></dataset>")


def _celeba(folder: Path, items: list[Item]) -> Path:
    names = "Bald Bangs Smiling Young"
    flags = (_words(np.where(item.label & np.array([1, 2, 4, 8]), 1, -1)) for item in items)
    lines = (f"{item.path} {row}" for item, row in zip(items, flags, strict=True))
    return _write(folder / "list_attr.txt", str(len(items)), names, *lines)


def _webdataset(folder: Path, items: list[Item]) -> Path:
    with webdataset.TarWriter(str(folder / "train-0.tar")) as writer:
        for item in items:
            writer.write(
                {"__key__": item.file.stem, "jpg": item.file.read_bytes(), "cls": item.label}
            )
    return folder / "train-0.tar"


def _parquet(folder: Path, items: list[Item]) -> Path:
    images = [{"bytes": item.file.read_bytes(), "path": item.file.name} for item in items]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(data.CLASSES))
    columns = {"image": images, "label": [item.label for item in items]}
    datasets.Dataset.from_dict(columns, features).to_parquet(folder / "train-0.parquet")
    return folder / "train-0.parquet"


def _decode_all(folder: Path) -> None:
    for file in [*folder.rglob("*.jpg"), *folder.rglob("*.png")]:
        Image.open(file).load()


def _read_rows(source: Path) -> None:
    with source.open(newline="") as lines:
        for row in csv.reader(lines, delimiter=" "):
            np.array([cell for cell in row if cell[0] in "-0123456789"], np.float32)
    _decode_all(source.parent)


def _read_beside(source: Path) -> None:
    for file in source.rglob("*.txt"):
        np.loadtxt(file)
    for file in source.rglob("*.xml"):
        VOCDetection.parse_voc_xml(ElementTree.parse(file).getroot())
    _decode_all(source)


def _after(parse: Callable[[Path], object]) -> Callable[[Path], object]:
    return lambda source: (parse(source), _decode_all(source.parent))


def _read_tar(source: Path) -> None:
    for sample in webdataset.WebDataset(str(source), shardshuffle=False):
        Image.open(io.BytesIO(sample["jpg"])).load()


def _read_parquet(source: Path) -> None:
    for _ in datasets.Dataset.from_parquet(str(source), cache_dir=str(source.parent / "cache")):
        pass


def _read_folder(source: Path) -> None:
    for _ in ImageFolder(source):
        pass


def _corners(item: Item) -> np.ndarray:
    return data.boxes_of(item.polygons[0]).astype(int)


def _retinaface(item: Item) -> str:
    points = np.column_stack([item.points(5), np.zeros(5)])
    return f"# {item.path}\n{_words(item.boxes[0])} {_words(points)} 0.9"


def _wider(item: Item) -> str:
    boxes = (f"{_words(box)} 0 0 0 0 0 0" for box in item.boxes)
    return "\n".join([item.path, str(len(item.boxes)), *boxes])


def _pfld(item: Item) -> str:
    fractions = item.points(98) / item.pixels.shape[1::-1]
    return f"{item.path} {_words(fractions)} 0 1 0 0 1 0 1.5 -2.5 {item.label}.5"


_ROWS, _BESIDE, _XML = ("csv", _read_rows), ("numpy", _read_beside), _after(ElementTree.parse)
# For each word of `--format`: what writes such a source, and a library with what reads it.
WRITERS: dict[str, tuple[Callable[[Path, list[Item]], Path], str, Callable]] = {
    "class": (_lines(lambda x: f"{x.path} {x.label}"), *_ROWS),
    "images": (_lines(lambda x: x.path), *_ROWS),
    "points": (_lines(lambda x: f"{x.path} {_words(x.points(68))}"), *_ROWS),
    "wflw": (
        _lines(lambda x: f"{_words(x.points(98))} {_words(_corners(x))} 0 1 0 0 1 0 {x.path}"),
        *_ROWS,
    ),
    "pfld": (_lines(_pfld), *_ROWS),
    "mtfl": (_lines(lambda x: f"{x.path} {_words(x.points(5).T + 1)} 1 2 1 3"), *_ROWS),
    "cuhk": (
        _lines(lambda x: f"{x.path} {_words(_corners(x)[[0, 2, 1, 3]])} {_words(x.points(5))}"),
        *_ROWS,
    ),
    "celeba": (_celeba, *_ROWS),
    "retinaface": (_lines(_retinaface), *_ROWS),
    "wider": (_lines(_wider), *_ROWS),
    "csv": (
        _lines(lambda x: f"{x.path},c{x.label},{x.label / 7}", "file,label,score", name="a.csv"),
        "pandas",
        _after(pandas.read_csv),
    ),
    "jsonl": (
        _lines(lambda x: json.dumps({"file": x.path, "label": x.label}), name="a.jsonl"),
        "pandas",
        _after(lambda source: pandas.read_json(source, lines=True)),
    ),
    "sibling": (_siblings, *_BESIDE),
    "yolo": (_yolo, *_BESIDE),
    "pairs": (_pairs, "Pillow", _decode_all),
    "voc": (_voc, "torchvision", _read_beside),
    "coco": (_coco, "pycocotools", _after(COCO)),
    "cvat": (_cvat, "ElementTree", _XML),
    "dlib": (_dlib, "ElementTree", _XML),
    "folder": (_class_folders, "torchvision", _read_folder),
    "splits": (
        lambda folder, items: _class_folders(folder, items, "train", "val"),
        "torchvision",
        _read_folder,
    ),
    "webdataset": (_webdataset, "webdataset", _read_tar),
    "parquet": (_parquet, "datasets", _read_parquet),
}


@functools.cache
def _start_of_a_build(meter: Meter) -> float:
    """Return the cost of building a list of three images, which the rows leave out."""
    files = data.jpegs(meter.folder, data.SIZES[0])[:3]
    source = _write(meter.folder / "few.txt", *(f"{file} 0" for file in files))
    return min(_build(meter, source) for _ in range(3))


def _build(meter: Meter, source: Path, *flags: str) -> float:
    with tempfile.TemporaryDirectory(dir=meter.folder) as store:
        words = "build", "--list", source, "--store", store, "--workers=1", "--strict"
        return command_cost(*words, *flags)


def build_cost(meter: Meter, source: Path, count: int, *flags: str) -> float:
    """Return what each sample adds to the cost of a build."""
    return max(_build(meter, source, *flags) - _start_of_a_build(meter), 0) / count


def _row(meter: Meter, word: str, size: data.Size) -> Row:
    write, library, read = WRITERS[word]
    folder = meter.folder / f"{word}-{size.name}"
    # A small set is repeated, so that its samples outweigh the noise of a build's start.
    count = size.count * (4 if size is data.SIZES[0] else 2)

    @functools.cache
    def source() -> Path:
        (folder / "images").mkdir(parents=True)
        rng, items, files = np.random.default_rng(0), [], data.jpegs(meter.folder, size)
        for number in range(count):
            file, pixels = (
                folder / "images" / f"{number}.jpg",
                data.pictures(size)[number % size.count],
            )
            # Bytes after a JPEG's end keep the copies from being stored as one.
            file.write_bytes(files[number % size.count].read_bytes() + file.name.encode())
            items.append(Item(file, pixels, data.outlines(rng, pixels)))
        return write(folder, items)

    def theirs() -> dict[str, float]:
        cost = cost_of(functools.partial(read, source())) / count
        shutil.rmtree(folder)
        return {library: cost}

    def ours() -> float:
        return build_cost(meter, source(), count, f"--format={word}")

    return Row(f"{word}/{size.name}", ours, theirs, is_paid_once=True)


def rows(meter: Meter) -> Iterator[Row]:
    datasets.disable_progress_bars()
    for size in data.SIZES:
        for word in FORMATS:
            yield _row(meter, word, size)
