"""Samples with instance masks, further images and deep pixels, and random chains of our ops."""

import contextlib
import io
import json
from unittest import mock

import numpy as np
from pycocotools import mask as coco

from loader_client import ops
from loader_server.store import from_python, pool
from tests.support import data


def store(folder, samples, **options):
    """Do what `build_store` does, but in this process."""

    def here(workers):
        return contextlib.nullcontext(data.building_here([], []))

    with (
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.object(pool, "local_builder", here),
    ):
        return from_python.build_store(samples, folder, **options)


def star(rng, width, height):
    """A polygon that is not convex, and may reach a little past the image."""
    turns = np.sort(rng.uniform(0, 2 * np.pi, 9) / 9 + np.arange(9) * 2 * np.pi / 9)
    reach = rng.uniform(0.15, 0.35, 9) * min(width, height)
    centre = rng.uniform(0.2, 0.8, 2) * (width, height)
    return (centre + np.column_stack([np.cos(turns), np.sin(turns)]) * reach[:, None]).ravel()


def filled(polygons, width, height):
    return coco.decode(coco.merge(coco.frPyObjects(polygons, height, width))).astype(bool)


def plain_runs(mask):
    edges = np.flatnonzero(np.diff(np.concatenate([[0], mask.ravel("F"), [2]])))
    return np.diff([0, *edges]).tolist()


def scenes(folder, count, seed=0):
    """Write a COCO file whose images have three objects that overlap, each in its own channel.

    Return the file, and each image's masks. An object's class is its channel and 1. The objects
    are polygons, plain run lengths and compressed ones in turn.
    """
    rng, images, annotations, masks = np.random.default_rng(seed), [], [], []
    for number in range(count):
        width, height = rng.integers(70, 130, 2).tolist()
        masks.append([])
        for channel in range(3):
            polygons = [star(rng, width, height).tolist() for _ in range(1 + channel % 2)]
            masks[-1].append(mask := filled(polygons, width, height))
            packed = coco.encode(np.asfortranarray(mask, np.uint8))
            counts = (None, plain_runs(mask), packed["counts"].decode())[(number + channel) % 3]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": channel + 1,
                    "bbox": coco.toBbox(packed).tolist(),
                    "segmentation": {"counts": counts, "size": [height, width]}
                    if counts
                    else polygons,
                }
            )
        data.save(folder / f"{number}.png", np.dstack(masks[-1]).astype(np.uint8) * 255)
        images.append(
            {"id": number, "file_name": f"{number}.png", "width": width, "height": height}
        )
    categories = [{"id": number, "name": name} for number, name in enumerate("rgb", 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(content))
    return folder / "instances.json", masks


def box_of(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def random_geometry(rng, filters=("bilinear",), may_mosaic=True):
    """Return up to five of our geometric ops, which end at 64 x 56."""

    def side():
        return int(rng.integers(48, 120))

    def some_filter():
        return str(rng.choice(filters))

    makers = [
        lambda: ops.Resize((side(), side()), some_filter()),
        lambda: ops.RandomResizedCrop(side(), (0.3, 1), interpolation=some_filter()),
        lambda: ops.RandomCrop(side(), pad_if_needed=True),
        lambda: ops.CenterCrop(side()),
        lambda: ops.Pad(7, padding_mode=str(rng.choice(["constant", "reflect", "edge"]))),
        lambda: ops.RandomAffine(30, (0.1, 0.1), (0.8, 1.3), 10, interpolation=some_filter()),
        lambda: ops.RandomRotation(180, some_filter(), expand=bool(rng.integers(2))),
        lambda: ops.RandomHorizontalFlip(),
        lambda: ops.RandomVerticalFlip(),
        lambda: ops.ScaleJitter(90, (0.6, 1.6), some_filter()),
        lambda: ops.RandomZoomOut(0, (1, 1.5)),
        lambda: ops.RandomApply([ops.RandomRotation(20, some_filter())]),
    ]
    first = [ops.Mosaic(64, fill=0)] if may_mosaic and rng.random() < 0.3 else []
    middle = [makers[number]() for number in rng.integers(len(makers), size=rng.integers(4))]
    last = [ops.Resize((56, 64)), ops.Letterbox((56, 64)), ops.CenterCrop((56, 64))]
    return [*first, *middle, last[rng.integers(3)]]


def mixed(count, seed=0):
    """Samples with every new sort of field, for `KINDS`."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        masks = np.stack([filled([star(rng, 60, 44).tolist()], 60, 44) for _ in range(3)])
        yield {
            "image": data.picture(number, 60, 44),
            "right": rng.integers(65536, size=(44, 60, 3), dtype=np.uint16),
            "parts": rng.integers(5, size=(88, 120)),
            "radar": rng.normal(size=(44, 60, 5)).astype(np.float32),
            "box_masks": masks[: number % 4],
            "box_labels": [1, 2, 3][: number % 4],
        }


KINDS = {"right": "extra_image", "parts": "extra_mask", "radar": "raster"}
