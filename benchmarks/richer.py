"""Instance masks, a stereo pair with depth, and tiles of 13 bands, for us and for `DataLoader`s."""

import json
from pathlib import Path

import cv2
import numpy as np
import tifffile
import torch
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from benchmarks import baselines, inputs
from loader_client import ops

_MEANS, _STDS = np.linspace(0.02, 0.05, 13).tolist(), np.linspace(0.01, 0.03, 13).tolist()
_TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
_FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
RECIPES = {
    "instances": [
        v2.ScaleJitter((640, 640)),
        v2.RandomCrop(640, pad_if_needed=True),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        *_TO_FLOATS,
    ],
    "stereo": [
        v2.RandomCrop((256, 320), pad_if_needed=True),
        v2.ColorJitter(0.4, 0.4, 0.4),
        *_TO_FLOATS,
        v2.Normalize(inputs.MEAN, inputs.STD),
    ],
    "tiles": [
        *_TO_FLOATS,
        v2.RandomResizedCrop(224, (0.2, 1)),
        *_FLIPS,
        v2.Normalize(_MEANS, _STDS),
    ],
    "flipped_tiles": [*_TO_FLOATS, *_FLIPS, v2.Normalize(_MEANS, _STDS)],
}
OURS = {work: recipe.copy for work, recipe in RECIPES.items()}
OURS["instances"] = lambda: [*RECIPES["instances"], ops.InstanceMasks()]
# For each work, its baseline's class, the name of its data, and the flags of our default store.
WORKS = {
    "instances": ("Instances", "instances", ()),
    "stereo": ("Stereo", "stereo", ("--column=2=extra_image", "--column=3=depth")),
    "tiles": ("Tiles", "tiles", ()),
    "flipped_tiles": ("FlippedTiles", "tiles", ()),
}


def _annotations(number: int, width: int, height: int) -> list[dict]:
    """Return about seven polygons of 24 corners, as COCO has."""
    rng, found = np.random.default_rng(number), []
    for _ in range(rng.integers(1, 14)):
        radii = rng.uniform(0.025, 0.3, 2)
        turns, centre = np.linspace(0, 2 * np.pi, 24, endpoint=False), rng.uniform(radii, 1 - radii)
        spokes = np.column_stack([np.cos(turns), np.sin(turns)]) * rng.uniform(0.7, 1, (24, 1))
        corners = ((centre + spokes * radii) * (width, height)).round(2)
        box = [*corners.min(axis=0), *np.ptp(corners, axis=0)]
        shapes = {"bbox": box, "segmentation": [corners.ravel().tolist()], "iscrowd": 0}
        found.append({"image_id": number, "category_id": int(rng.integers(1, 81)), **shapes})
    return found


def _write_instances(photos: baselines.Listed, folder: Path) -> Path:
    images, annotations = [], []
    for number in range(len(photos)):
        (folder / f"{number}.jpg").hardlink_to(photos.path(number))
        with Image.open(photos.path(number)) as image:
            size = dict(zip(("width", "height"), image.size, strict=True))
        images.append({"id": number, "file_name": f"{number}.jpg", **size})
        annotations += _annotations(number, **size)
    content = {
        "images": images,
        "annotations": [{"id": number, **x} for number, x in enumerate(annotations)],
        "categories": [{"id": number, "name": f"c{number}"} for number in range(1, 81)],
    }
    (folder / "train.json").write_text(json.dumps(content))
    return folder / "train.json"


def _write_stereo(photo: np.ndarray, stem: Path) -> str:
    """Write three PNGs of 512 x 384, as most stereo sets have them."""
    left = cv2.resize(photo, (512, 384))
    depth = cv2.blur(left[..., 1].astype(np.uint16) * 200, (15, 15))
    for name, pixels in ("l", left), ("r", np.roll(left, 9, axis=1)), ("d", depth):
        cv2.imwrite(f"{stem}{name}.png", pixels)
    return " ".join(f"{stem.name}{name}.png" for name in "lrd")


def _write_tile(photo: np.ndarray, stem: Path) -> str:
    """Write a TIFF without compression, which the baseline reads fastest."""
    weights = np.random.default_rng(0).uniform(0, 12, (3, 13))
    bands = (cv2.resize(photo, (256, 256)) @ weights).astype(np.uint16)
    tifffile.imwrite(f"{stem}.tif", bands, photometric="minisblack", planarconfig="contig")
    return f"{stem.name}.tif 0"


def list_of(kind: str, data: inputs.Inputs) -> Path:
    """Write this data from the photos, unless that is done."""
    folder, photos = data.folder / kind, baselines.Listed(data.list_of("photos"))
    if folder.exists():
        return next(folder.glob("train.*"))
    folder.mkdir()
    if kind == "instances":
        return _write_instances(photos, folder)
    write = _write_stereo if kind == "stereo" else _write_tile
    lines = [write(cv2.imread(photos.path(n)), folder / str(n)) for n in range(len(photos))]
    (folder / "train.txt").write_text("\n".join(lines))
    return folder / "train.txt"


class Instances(torch.utils.data.Dataset):
    def __init__(self, file: Path) -> None:
        coco = datasets.CocoDetection(
            file.parent, file, transforms=v2.Compose(RECIPES["instances"])
        )
        self.wrapped = datasets.wrap_dataset_for_transforms_v2(coco, ["boxes", "labels", "masks"])

    def __len__(self) -> int:
        return len(self.wrapped)

    def __getitem__(self, index: int) -> tuple:
        return self.wrapped[index]

    @staticmethod
    def collate(samples: list[tuple]) -> tuple:
        """One tensor of all masks travels sooner than one for each image."""
        images, targets = zip(*samples, strict=True)
        joined = {key: torch.cat([target[key] for target in targets]) for key in targets[0]}
        return torch.utils.data.default_collate(images), joined


class Stereo(baselines.Listed):
    transform = v2.Compose(RECIPES["stereo"])

    def __getitem__(self, index: int) -> tuple:
        left, right, depth = (Image.open(self.path(index, column)) for column in range(3))
        return self.transform(left, right, tv_tensors.Mask(np.asarray(depth, np.float32)[None]))


class Tiles(baselines.Listed):
    transform = v2.Compose(RECIPES["tiles"])

    def __getitem__(self, index: int) -> tuple:
        return self.transform(tifffile.imread(self.path(index))), 0


class FlippedTiles(Tiles):
    transform = v2.Compose(RECIPES["flipped_tiles"])
