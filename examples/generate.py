"""Draw small data sets to try things on: python examples/generate.py faces data/faces

faces: a list with five landmarks beside each image.
shapes: photos of one shape each, in class folders under train and val.
photos: the same photos without splits, in class folders and in a list.
masks, pairs: lists of a photo with its mask, or of a noisy photo with the clean one.
x4: a list of a photo at a quarter of its size, with the whole one.
boxes: photos of up to five shapes, in YOLO's layout with a data.yaml.
instances: photos of shapes that may overlap, with their masks in COCO's train.json and val.json.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as rle

FACE = np.array([[-0.4, -0.3], [0.4, -0.3], [0, 0.15], [-0.35, 0.55], [0.35, 0.55]])
SHAPES = {"disc": 40, "square": 4, "triangle": 3}


def backdrop(rng, width, height):
    """Return noise with detail at every scale, which takes as long to decode as a photo."""
    image = np.full((height, width, 3), 128, np.float32)
    for grain, strength in ((100, 35), (20, 14), (5, 8), (2, 5)):
        noise = rng.standard_normal((height // grain + 2, width // grain + 2, 3), np.float32)
        image += strength * cv2.resize(noise, (width, height))
    return image.clip(0, 255).astype(np.uint8)


def outline(corners, radii, angle, centre):
    turns = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    return placed(np.column_stack([np.cos(turns), np.sin(turns)]) * radii, angle, centre)


def placed(points, angle, centre):
    return points @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] + centre


def paint(image, corners, colour):
    cv2.fillPoly(image, [np.rint(corners * 16).astype(np.int32)], colour, shift=4)


def save_photo(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 92])


def split_of(number):
    return "val" if number % 5 == 4 else "train"


def face(rng):
    image = backdrop(rng, 448, 448)
    size, angle, centre = rng.uniform(70, 120), rng.uniform(-0.3, 0.3), rng.uniform(190, 260, 2)
    points = placed((FACE + rng.normal(0, 0.04, (5, 2))) * size, angle, centre)
    paint(image, outline(40, (0.85 * size, size), angle, centre), rng.uniform(170, 240, 3).tolist())
    for point, radius in zip(points, (0.11, 0.11, 0.07, 0.05, 0.05), strict=True):
        paint(image, outline(20, radius * size, 0, point), (40, 30, 60))
    cv2.line(image, *np.rint(points[3:]).astype(int).tolist(), (40, 30, 120), 4)
    return image, points


def photo(rng, label):
    image, mask = backdrop(rng, 500, 375), np.zeros((375, 500), np.uint8)
    centre = rng.uniform((180, 140), (320, 235))
    corners = outline(list(SHAPES.values())[label], rng.uniform(80, 130), rng.uniform(0, 6), centre)
    paint(image, corners, (np.eye(3)[label] * 120 + rng.uniform(0, 120, 3)).tolist())
    paint(mask, corners, label + 1)
    return image, mask


def add_shape(rng, image, label, centre, radii):
    """Paint a shape whose radius lies between the two `radii`, and return its corners."""
    corners = outline(list(SHAPES.values())[label], rng.uniform(*radii), rng.uniform(0, 6), centre)
    paint(image, corners, (np.eye(3)[label] * 160 + rng.uniform(0, 80, 3)).tolist())
    return corners


def scene(rng):
    """Return a photo, and YOLO's row for each of its shapes."""
    size = rng.integers((280, 200), (400, 300))
    image, rows = backdrop(rng, *size), []
    for cell in rng.permutation(6)[: rng.integers(6)]:
        label, centre = rng.integers(3), (np.divmod(cell, 2) + rng.uniform(0.4, 0.6, 2)) / (3, 2)
        corners = add_shape(rng, image, label, centre * size, (22, 40))
        low, high = (corners.min(axis=0) + 0.5) / size, (corners.max(axis=0) + 0.5) / size
        rows.append([label, *(low + high) / 2, *(high - low)])
    return image, np.reshape(rows, (-1, 5))


def generate_boxes(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        name = f"{split_of(number)}/{number}"
        (folder / "labels" / name).parent.mkdir(parents=True, exist_ok=True)
        image, rows = scene(rng)
        save_photo(folder / f"images/{name}.jpg", image)
        np.savetxt(folder / f"labels/{name}.txt", rows, "%d %.5f %.5f %.5f %.5f")
    text = f"train: images/train\nval: images/val\nnames: [{', '.join(SHAPES)}]\n"
    (folder / "data.yaml").write_text(text)
    return folder / "data.yaml"


def add_instance(rng, image):
    """Paint a shape, and return its COCO annotation without the ids of itself and its image."""
    height, width = image.shape[:2]
    label, centre = int(rng.integers(3)), rng.uniform(0.2, 0.8, 2) * (width, height)
    polygons = [(add_shape(rng, image, label, centre, (35, 60)) + 0.5).round(2).ravel().tolist()]
    [runs] = rle.frPyObjects(polygons, height, width)
    # COCO has two ways to write a mask, so one shape in ten has run lengths instead of a polygon.
    is_polygon = rng.random() > 0.1
    return {
        "category_id": label + 1,
        "segmentation": polygons if is_polygon else runs | {"counts": runs["counts"].decode()},
        "bbox": rle.toBbox(runs).tolist(),
        "area": int(rle.area(runs)),
        "iscrowd": 0,
    }


def generate_instances(folder, count):
    rng = np.random.default_rng(0)
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)]
    splits = {"train": ([], []), "val": ([], [])}
    for number in range(count):
        images, annotations = splits[split_of(number)]
        width, height = rng.integers((280, 200), (400, 300)).tolist()
        image, name = backdrop(rng, width, height), f"images/{number}.jpg"
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for _ in range(rng.integers(2, 5)):
            ids = {"id": len(annotations) + 1, "image_id": number}
            annotations.append(ids | add_instance(rng, image))
        save_photo(folder / name, image)
    for split, (images, annotations) in splits.items():
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(content))
    return folder / "train.json"


def generate_shapes(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        label = number % len(SHAPES)
        path = folder / split_of(number) / list(SHAPES)[label] / f"{number}.jpg"
        save_photo(path, photo(rng, label)[0])
    return folder


def generate(kind, folder, count):
    """Draw so many samples into the folder, and return the path to give as a source."""
    if kind == "shapes":
        return generate_shapes(folder, count)
    if kind == "boxes":
        return generate_boxes(folder, count)
    if kind == "instances":
        return generate_instances(folder, count)
    rng, lines = np.random.default_rng(0), []
    for number in range(count):
        label = number % len(SHAPES)
        name = f"images/{number}" if kind == "faces" else f"images/{list(SHAPES)[label]}/{number}"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image, labels = face(rng) if kind == "faces" else photo(rng, label)
        rest = {"faces": "", "photos": f" {label}"}.get(kind, f" {name}.png")
        if kind == "x4":
            image = cv2.GaussianBlur(image[:372], (0, 0), 2)
        if kind == "faces":
            np.savetxt(folder / f"{name}.txt", labels, "%.2f")
        elif kind != "photos":
            cv2.imwrite(str(folder / f"{name}.png"), labels if kind == "masks" else image)
        if kind == "pairs":
            image = (image + rng.normal(0, 25, image.shape)).clip(0, 255).astype(np.uint8)
        elif kind == "x4":
            image = cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
        save_photo(folder / f"{name}.jpg", image)
        lines.append(f"{name}.jpg{rest}\n")
    (folder / "train.txt").write_text("".join(lines))
    return folder / "train.txt"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["faces", "shapes", "photos", "masks", "pairs", "x4", "boxes", "instances"]
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--count", type=int, default=400)
    flags = parser.parse_args()
    if flags.folder.exists() and any(flags.folder.iterdir()):
        parser.error(f"{flags.folder} is not empty")
    print(generate(flags.kind, flags.folder, flags.count))
