"""Random objects, and a writer for each format and layout of annotations."""

import json
import random
from typing import NamedTuple

import numpy as np

from tests.support import sources

NAMES = ["cat", "dog", "emu"]
WIDTH, HEIGHT = 100, 80


class Known(NamedTuple):
    """`box` is two corners. A point is None if it is missing."""

    label: int
    box: list
    is_crowd: bool = False
    points: tuple = ()


def random_objects(seed, point_count=0):
    """Return objects by the stem of their image. `a` has every class, and `b` has no objects."""
    rng = random.Random(seed)

    def one(label, may_be_crowd):
        x, y = rng.randint(0, 50), rng.randint(0, 40)
        box = [x, y, x + rng.randint(10, 50), y + rng.randint(10, 40)]
        points = [(x + rng.randint(1, 9), y + rng.randint(1, 9)) for _ in range(point_count)]
        if may_be_crowd:
            points[1:] = [point if rng.random() < 0.7 else None for point in points[1:]]
        return Known(label, box, may_be_crowd and rng.random() < 0.3, tuple(points))

    others = [one(rng.randrange(len(NAMES)), True) for _ in range(rng.randint(1, 5))]
    return {"a": [one(label, False) for label in range(len(NAMES))], "b": [], "c": others}


def write(file, lines):
    return sources.write(file.parent, lines, file.name)


def images(folder, stems):
    sources.images(folder, " ".join(f"{stem}.png" for stem in stems), WIDTH, HEIGHT)


def per_image(store, key):
    """Return a list for each of a store's samples, with this key of each of its boxes."""
    boxes = store.all_boxes()
    values = boxes.records[key]
    values = values.astype(float).round(2) if values.dtype.kind == "f" else values
    return [part.tolist() for part in np.split(values, boxes.counts.cumsum()[:-1])]


def boxes_of(source, *flags, key="box"):
    with sources.store_of(source, *flags) as store:
        return per_image(store, key)


def corners(objects):
    return [[known.box for known in listed] for listed in objects.values()]


def yolo_row(known):
    left, top, right, bottom = np.divide(known.box, [WIDTH, HEIGHT] * 2)
    numbers = [known.label, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    for point in known.points:
        numbers += [point[0] / WIDTH, point[1] / HEIGHT, 2] if point else [0, 0, 0]
    return " ".join(f"{number:g}" for number in numbers)


def yolo(folder, objects, of_images="images", of_labels="labels"):
    images(folder / of_images, objects)
    for stem, listed in objects.items():
        write(folder / of_labels / f"{stem}.txt", map(yolo_row, listed))
    return folder


def voc_lines(listed, origin=1, head=""):
    def bndbox(left, top, right, bottom):
        numbers = left + origin, top + origin, right, bottom
        tags = zip(("xmin", "ymin", "xmax", "ymax"), numbers, strict=True)
        return f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in tags)}</bndbox>"

    hand = f"<part><name>hand</name>{bndbox(1, 1, 2, 2)}</part>"
    objects = [
        f"<object>{hand}<name>{NAMES[x.label]}</name><difficult>{x.is_crowd:d}</difficult>"
        f"{bndbox(*x.box)}</object>"
        for x in listed
    ]
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return [f"<annotation>{head}{size}", *objects, "</annotation>"]


def voc(folder, objects, of_images="JPEGImages", of_labels="Annotations", **options):
    images(folder / of_images, objects)
    for stem, listed in objects.items():
        write(folder / of_labels / f"{stem}.xml", voc_lines(listed, **options))
    return folder


def coco_content(objects):
    annotations = [
        {
            "image_id": image,
            "category_id": label,
            "bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]],
            "iscrowd": int(is_crowd),
            "keypoints": [n for point in points for n in ((*point, 2) if point else (0, 0, 0))],
        }
        for image, listed in enumerate(objects.values(), 7)
        for label, box, is_crowd, points in listed
    ]
    return {
        "images": [
            {"id": image, "file_name": f"{stem}.png", "width": WIDTH, "height": HEIGHT}
            for image, stem in enumerate(objects, 7)
        ],
        "annotations": [{"id": number, **x} for number, x in enumerate(annotations)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(NAMES)],
    }


def coco(folder, content, of_images="val2017", name="annotations/instances_val2017.json"):
    images(folder / of_images, [image["file_name"][:-4] for image in content["images"]])
    return write(folder / name, [json.dumps(content)])


def cvat(folder, contents):
    """Write CVAT's XML, where `contents` has the shapes of each image by its stem."""
    images(folder / "images", contents)
    lines = (f"<image name='{stem}.png'>{shapes}</image>" for stem, shapes in contents.items())
    return write(folder / "annotations.xml", ["<annotations>", *lines, "</annotations>"])


def cvat_shapes(listed):
    shapes = ""
    for group, (label, (left, top, right, bottom), _, points) in enumerate(listed, 1):
        shared = f"label='{NAMES[label]}' group_id='{group}'"
        shapes += f"<box {shared} xtl='{left}' ytl='{top}' xbr='{right}' ybr='{bottom}'/>"
        if written := ";".join("{},{}".format(*point or (-1, -1)) for point in points):
            shapes += f"<points {shared} points='{written}'/>"
    return shapes


def dlib(folder, objects):
    images(folder, objects)
    lines = []
    for stem, listed in objects.items():
        lines.append(f"<image file='{stem}.png'>")
        for label, (left, top, right, bottom), is_crowd, points in listed:
            sides = f"left='{left}' top='{top}' width='{right - left}' height='{bottom - top}'"
            lines.append(f"<box {sides} ignore='{is_crowd:d}'><label>{NAMES[label]}</label>")
            lines += [
                f"<part name='{n}' x='{p[0]}' y='{p[1]}'/>" for n, p in enumerate(points) if p
            ]
            lines.append("</box>")
        lines.append("</image>")
    return write(folder / "training.xml", ["<dataset><images>", *lines, "</images></dataset>"])


def csv(folder, objects):
    images(folder, objects)
    rows = [
        f"{stem}.png,{NAMES[x.label]},{','.join(map(str, x.box))},{x.is_crowd:d}"
        if x
        else f"{stem}.png,,,,,,"
        for stem, listed in objects.items()
        for x in listed or [None]
    ]
    return write(folder / "boxes.csv", ["filename,class,xmin,ymin,xmax,ymax,iscrowd", *rows])
