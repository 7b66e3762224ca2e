"""Depth keeps its exact values, from any file, under any geometry."""

import io
import random

import cv2
import numpy as np
import pytest
import torch

from loader_client import LoaderError, ops
from tests.support import data, richer, sources

MILLIMETRES = np.random.default_rng(0).integers(1, 65536, (20, 24)).astype(np.uint16)
METRES = MILLIMETRES / np.float32(-777)


def pair(folder, name, values, header=None):
    data.save(folder / "a.png", data.picture(0, 24, 20))
    if isinstance(values, bytes):
        (folder / name).write_bytes(values)
    elif name.endswith(".npy"):
        np.save(folder / name, values)
    else:
        data.save(folder / name, values)
    return data.listing(folder, [header, f"a.png,{name}"] if header else [f"a.png {name}"])


def npy(values):
    np.save(out := io.BytesIO(), values)
    return out.getvalue()


@pytest.mark.parametrize(("header", "encoding"), [(None, "raw"), ("image,depth", "jpeg")])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("d.png", MILLIMETRES),
        ("d.tiff", MILLIMETRES),
        ("d.tiff", METRES),
        ("d.npy", METRES.astype(np.float16)),
        ("my d.npy", np.asfortranarray(METRES.astype(">f8"))),
        ("d.npy", MILLIMETRES[..., None]),
    ],
    ids=lambda each: getattr(each, "dtype", each).__str__(),
)
def test_each_file_gives_its_values_by_its_column_or_the_flag(
    tmp_path, name, values, header, encoding
):
    file = pair(tmp_path, name, values, header)
    if not header:
        with pytest.raises(LoaderError, match="train.txt:1: .*--mask-values .* depth"):
            data.build(file)
    store = data.build(file, encoding=encoding, mask_values="auto" if header else "depth")
    depth = data.render(store, [])["depth"]
    assert depth.dtype == np.float32 and np.array_equal(depth, values.reshape(1, 1, 20, 24))


def test_it_moves_as_a_mask_does_and_no_colour_op_or_fill_touches_it(tmp_path):
    given = {"image": data.picture(0, 24, 20), "mask": MILLIMETRES, "depth": torch.tensor(METRES)}
    moves = [
        ops.RandomHorizontalFlip(),
        ops.RandomAffine(40, (0.2, 0.2), (0.5, 2), fill={"image": 9, "mask": 0}),
        ops.Pad(3, fill={"image": 9, "mask": 0}),
        ops.Resize(31),
    ]
    rng = random.Random(0)
    for max_side in (0, 15):
        store = richer.store(tmp_path / str(max_side), [given], max_side=max_side)
        for seed in range(20):
            chain = [*rng.sample(moves, 2), ops.ColorJitter(0.5), ops.Normalize(0.5, 0.2)]
            batch = data.render(store, chain, seed=seed)
            wanted = batch["mask"].astype(np.float32) / np.float32(-777)
            assert np.array_equal(batch["depth"][:, 0], wanted), chain
    padded = data.render(store, [ops.Pad(2, fill=200)])
    assert padded["mask"][0, 0, 0] == 200 and padded["depth"][0, 0, 0, 0] == 0


def test_a_depth_column_stands_beside_a_mask(tmp_path):
    pair(tmp_path, "d.npy", METRES)
    data.save(tmp_path / "m.png", (MILLIMETRES % 3).astype(np.uint8))
    file = data.listing(tmp_path, ["image,Depth map,mask", "a.png,d.npy,m.png"])
    batch = data.render(data.build(file), [])
    assert np.array_equal(batch["depth"][0, 0], METRES)
    assert np.array_equal(batch["mask"][0], MILLIMETRES % 3)


def test_few_levels_are_a_mask_unless_a_name_or_the_flag_says_depth(tmp_path):
    few = MILLIMETRES % 3 * 200
    assert "mask" in data.render(data.build(pair(tmp_path, "d.png", few)), [])
    for header, options in (("image,depth", {}), (None, {"mask_values": "depth"})):
        store = data.build(pair(tmp_path, "d.png", few, header), **options)
        assert np.array_equal(data.render(store, [])["depth"][0, 0], few)


def test_a_pair_of_16_bit_pictures_stays_one(tmp_path):
    file = pair(tmp_path, "d.png", MILLIMETRES)
    data.save(tmp_path / "a.png", MILLIMETRES)
    assert "target_image" in data.render(data.build(file), [])


@pytest.mark.parametrize("hole", [np.nan, np.inf])
def test_holes_are_served_as_they_are_unless_the_flag_says_zero(tmp_path, hole):
    holed = np.where(MILLIMETRES % 5, METRES, hole)
    file = pair(tmp_path, "d.npy", holed, "image,depth")
    assert np.array_equal(data.render(data.build(file), [])["depth"][0, 0], holed, equal_nan=True)
    zeroed = data.render(sources.store_of(file, "--assume", "holes=zero"), [])["depth"]
    assert np.array_equal(zeroed[0, 0], np.where(MILLIMETRES % 5, METRES, 0))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (npy(METRES)[:-4], "is cut short"),
        (npy(METRES)[:30], "is cut short"),
        (npy(METRES).replace(b"(20, 24), }" + b" " * 9, b"(20, 24000000000), }"), "is cut short"),
        (npy(np.array([{}], object)), "holds no plain array"),
        (npy(np.stack([METRES] * 2)), "several channels"),
        (npy(METRES.T), "is 20 x 24, and its image is 24 x 20. Every depth"),
        (cv2.imencode(".png", np.dstack([MILLIMETRES] * 3))[1].tobytes(), "several channels"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_depth_map_is_named(tmp_path, content, said):
    with pytest.raises(LoaderError, match=f"train.txt:1: d.npy .*{said}"):
        data.build(pair(tmp_path, "d.npy", content), mask_values="depth", strict=True)


def test_an_array_that_is_no_depth_map_is_named(tmp_path):
    with pytest.raises(LoaderError, match="Sample 0: 'depth': a depth map must be H x W"):
        richer.store(tmp_path, [{"image": data.picture(0, 24, 20), "depth": 3.5}])
