"""Seeded, drawn samples of odd sizes, with each kind of field."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from loader_server import build_store

CLASSES, POINTS = 11, 17


@dataclass(frozen=True)
class Size:
    """A set of `count` images whose sides lie in `sides`, for outputs of `side` pixels."""

    name: str
    sides: tuple[int, int]
    count: int
    side: int
    batch_size: int


SIZES = Size("small", (61, 157), 509, 59, 61), Size("large", (431, 907), 41, 381, 13)


@functools.cache
def pictures(size: Size) -> list[np.ndarray]:
    """Return RGB images with smooth areas, edges and grain, which compress as photos do."""
    rng, drawn = np.random.default_rng(size.count), []
    grain = rng.integers(9, size=(size.sides[1], size.sides[1], 3), dtype=np.uint8)
    for _ in range(size.count):
        height, width = rng.integers(*size.sides, size=2).tolist()
        image = cv2.resize(rng.integers(240, size=(7, 9, 3), dtype=np.uint8), (width, height))
        for outline in outlines(rng, image):
            cv2.fillPoly(image, [outline.astype(np.int32)], rng.integers(240, size=3).tolist())
        drawn.append(image + grain[:height, :width])
    return drawn


def outlines(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Return about seven polygons within the image, as [N, POINTS, 2]."""
    count = rng.integers(1, 14)
    radii = rng.uniform(0.06, 0.3, (count, 1, 2))
    turns = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    directions = np.column_stack([np.cos(turns), np.sin(turns)])
    spokes = directions * rng.uniform(0.7, 0.95, (count, POINTS, 1))
    return (rng.uniform(radii, 1 - radii) + spokes * radii) * image.shape[1::-1]


def boxes_of(polygons: np.ndarray) -> np.ndarray:
    return np.concatenate([polygons.min(axis=-2), polygons.max(axis=-2)], axis=-1)


def mask_of(polygons: np.ndarray, image: np.ndarray) -> np.ndarray:
    mask = np.zeros(image.shape[:2], np.uint8)
    for number, polygon in enumerate(polygons):
        cv2.fillPoly(mask, [polygon.astype(np.int32)], 1 + number % (CLASSES - 1))
    return mask


def _objects(image: np.ndarray, polygons: np.ndarray) -> dict:
    return {"boxes": boxes_of(polygons), "box_labels": 1 + np.arange(len(polygons)) % CLASSES}


def _instances(image: np.ndarray, polygons: np.ndarray) -> dict:
    masks = np.stack([mask_of(polygon[None], image) for polygon in polygons])
    return _objects(image, polygons) | {"box_masks": masks}


def _poses(image: np.ndarray, polygons: np.ndarray) -> dict:
    return _objects(image, polygons) | {"box_landmarks": polygons}


def _deep(image: np.ndarray, bands: list[int]) -> np.ndarray:
    return image[..., bands].astype(np.uint16) * 251


@dataclass(frozen=True)
class Kind:
    """`fields` gives a sample's keys from its image and polygons. `options` go to `build_store`."""

    fields: Callable[[np.ndarray, np.ndarray], dict]
    options: dict = field(default_factory=dict)
    has_colours: bool = False
    is_deep: bool = False


_PAIRS = {"landmark_scheme": "coco17"}
# Each role of the product has a line under its own name. The other lines are its variants.
KINDS = {
    "image": Kind(lambda image, _: {}, has_colours=True),
    "target_image": Kind(lambda image, _: {"target_image": 255 - image}),
    "landmarks": Kind(lambda _, polygons: {"landmarks": polygons[0]}, _PAIRS),
    "label": Kind(lambda image, _: {"label": len(image) % CLASSES}),
    "attributes": Kind(lambda image, _: {"attributes": image[0, :41, 0] % 2}),
    "values": Kind(lambda image, _: {"values": image[0, :7, 0] / 7}),
    "box": Kind(lambda _, polygons: {"box": boxes_of(polygons[0])}),
    "boxes": Kind(_objects),
    "mask": Kind(lambda image, polygons: {"mask": mask_of(polygons, image)}),
    "depth": Kind(lambda image, _: {"depth": image[..., 0].astype(np.float32) / 7}),
    "extra_image": Kind(
        lambda image, _: {"right": 255 - image}, {"kinds": {"right": "extra_image"}}, True
    ),
    "extra_mask": Kind(
        lambda image, polygons: {"parts": mask_of(polygons, image)},
        {"kinds": {"parts": "extra_mask"}},
    ),
    "raster": Kind(
        lambda image, _: {"height": image[..., 0].astype(np.float32) / 7},
        {"kinds": {"height": "raster"}},
    ),
    "text": Kind(lambda image, _: {"caption": f"A shape that is {len(image)} pixels high"}),
    "array": Kind(lambda image, _: {"embedding": image[:11, :47, 0].astype(np.float32)}),
    "instance masks": Kind(_instances),
    "boxes with points": Kind(_poses, _PAIRS),
    "16-bit grey": Kind(lambda image, _: {"image": _deep(image, [1])[..., 0]}, {}, True, True),
    "16-bit RGB": Kind(lambda image, _: {"image": _deep(image, [0, 1, 2])}, {}, True, True),
    "13 bands": Kind(lambda image, _: {"image": _deep(image, [0, 1, 2] * 4 + [0])}, is_deep=True),
    "float grey": Kind(
        lambda image, _: {"image": image[..., 1].astype(np.float32) * 7.3 - 900}, is_deep=True
    ),
}


@functools.lru_cache(maxsize=1)
def samples(kind: str, size: Size) -> list[dict]:
    rng = np.random.default_rng(0)
    fields = KINDS[kind].fields
    return [{"image": image} | fields(image, outlines(rng, image)) for image in pictures(size)]


def store(folder: Path, kind: str, size: Size) -> Path:
    """Return the default store of these samples, and build it if that has not been done."""
    path = folder / f"{kind}-{size.name}.store"
    if not path.exists():
        build_store(samples(kind, size), path, workers=1, **KINDS[kind].options)
    return path


def jpegs(folder: Path, size: Size) -> list[Path]:
    """Return the pictures as JPEG files, which `train.txt` in their folder lists with classes."""
    home = folder / f"jpegs-{size.name}"
    files = [home / f"{number}.jpg" for number in range(size.count)]
    if not home.exists():
        home.mkdir()
        for file, image in zip(files, pictures(size), strict=True):
            cv2.imwrite(str(file), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
        lines = (f"{file.name} {number % CLASSES}\n" for number, file in enumerate(files))
        (home / "train.txt").write_text("".join(lines))
    return files
