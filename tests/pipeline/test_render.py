"""The renderer is a pure function, in every type and memory order."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from loader_client import LoaderError, ops
from loader_server import plugins
from loader_server.codecs.codec import Blob
from loader_server.store.folder import open_store
from tests.support import data, richer
from tests.support.data import RICH


def test_a_sample_does_not_depend_on_its_batch(photos):
    together = data.render(photos, RICH)["image"]
    for at in range(40):
        assert np.array_equal(
            data.render(photos, RICH, [at], positions=[at])["image"][0], together[at]
        )
    assert not np.array_equal(data.render(photos, RICH, seed=1)["image"], together)


def test_a_sample_does_not_depend_on_whether_others_in_its_batch_are_padded(tmp_path):
    images = [data.picture(at, 21 + at * 7 % 40, 19 + at * 11 % 45, 2) for at in range(12)]
    samples = [{"image": each, "mask": each[..., 0], "box": [2, 3, 15, 17]} for each in images]
    store, rng = open_store(richer.store(tmp_path, samples)), random.Random(0)
    for _ in range(30):
        side, mode = rng.randint(25, 45), rng.choice(["constant", "edge", "reflect"])
        pads = [
            ops.CenterCrop(side),
            ops.Letterbox(side),
            ops.RandomCrop(side, pad_if_needed=True, padding_mode=mode),
            ops.RandomApply([ops.Pad(3, padding_mode=mode)]),
        ]
        others = [ops.RandomRotation(40), ops.Resize(side + 3), ops.RandomVerticalFlip()]
        chain = [*rng.sample(pads + others, 3), ops.Resize((rng.randint(9, 70), 33))]
        together = data.render(store, chain)
        for at in range(12):
            alone = data.render(store, chain, [at], positions=[at])
            for key in ("image", "mask", "box", "affine"):
                assert alone[key][0].tobytes() == together[key][at].tobytes(), (chain, at, key)


@pytest.mark.parametrize("op", [ops.Grayscale(3), ops.RandomGrayscale(1)], ids=str)
def test_grey_is_pillows_and_keeps_every_grey_level(tmp_path, op):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
    colours = np.random.default_rng(0).integers(0, 256, ramp.shape, np.uint8)
    images = data.levels(richer.store(tmp_path, [(ramp, 0), (colours, 0)]), [op])
    assert np.array_equal(images[0], ramp)
    assert np.array_equal(images[1], Image.fromarray(colours).convert("L").convert("RGB"))


@pytest.mark.parametrize("width", [1, 7, 8, 35])
@pytest.mark.parametrize("extra", [[], [ops.Grayscale(3)], [ops.RandomRotation(9)]], ids=str)
def test_every_type_and_order_holds_the_same_values(photos, width, extra):
    moves = [ops.RandomResizedCrop((5, width)), *extra]
    levels = data.render(photos, moves, dtype="uint8")["image"]
    assert np.array_equal(data.levels(photos, moves).transpose(0, 3, 1, 2), levels)
    for chain in ([*moves, data.NORMALIZE], [*moves, ops.Normalize(0.5, 1e4), ops.MixUp()]):
        floats = torch.from_numpy(data.render(photos, chain)["image"])
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            for packed in (False, True):
                image = data.render(photos, chain, dtype=str(dtype)[6:], channels_last=packed)[
                    "image"
                ]
                image = torch.from_numpy(image).view(dtype)
                assert torch.equal(image.permute(0, 3, 1, 2) if packed else image, floats.to(dtype))
    assert np.array_equal(data.render(photos, moves)["image"], levels * np.float32(1 / 255))


def test_views_are_independent_draws_from_one_decode(tmp_path, monkeypatch):
    store = data.build(data.photos(tmp_path, 6), encoding="jpeg")
    loads, load = [], Blob._make  # Each decoding starts with it.
    monkeypatch.setattr(Blob, "_make", lambda *given: loads.append(1) or load(*given))
    large, small = [ops.RandomResizedCrop(32)], [ops.RandomResizedCrop(16), ops.Grayscale()]
    batch = data.render(store, [ops.Views([large, large, small])])
    assert len(loads) == 6 and batch["label"].shape == (6,)
    assert [image.shape[1:] for image in batch["image"]] == [(3, 32, 32), (3, 32, 32), (1, 16, 16)]
    assert not np.array_equal(*batch["affine"][:2])
    assert np.array_equal(batch["image"][0], data.render(store, large)["image"])


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.setattr(plugins, "LOADED", {})
    return plugins.op


def test_a_plugin_sees_moved_labels_and_is_seeded(faces, plugin):
    @plugin
    def mark(sample, rng, level):
        x, y = np.rint(sample["landmarks"][2]).astype(int)
        sample["image"][y, x] = level, rng.integers(256), np.random.randint(256)
        sample["landmarks"] += 1
        return sample

    crop = ops.CropToLandmarks(32)
    chain = [crop, ops.Custom("mark", level=3)]
    images, points = data.levels(faces, chain), data.render(faces, [crop])["landmarks"]
    x, y = np.rint(points[:, 2]).astype(int).T
    marks = images[np.arange(50), y, x]
    assert (marks[:, 0] == 3).all() and len(set(marks[:, 1])) > 30 and len(set(marks[:, 2])) > 30
    assert np.array_equal(images, data.levels(faces, chain))
    assert np.array_equal(data.render(faces, chain)["landmarks"], points + 1)


def test_torch_and_opencv_are_seeded_in_a_plugin_that_imports_them_late(photos):
    code = f"""
import sys
from loader_client import ops
from loader_server import op
from tests.support import data

@op
def noise(sample, rng):
    import cv2, torch
    sample["image"][0, :, 0] = torch.randint(256, (16,))
    sample["image"][1, :, 0] = cv2.randu(sample["image"][1, :, 0].copy(), 0, 256).ravel()
    return sample

assert "torch" not in sys.modules
chain = [ops.CenterCrop(16), ops.Custom("noise")]
first, again = (data.levels(data.Path({str(photos)!r}), chain, [0, 0]) for _ in range(2))
assert (first == again).all() and (first[0, :2] != first[1, :2]).any(axis=(1, 2)).all()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_plugin_can_change_the_mask_and_the_target(tmp_path, plugin):
    @plugin
    def blank(sample, rng, key):
        return sample | {key: sample[key] * 0 + 1}

    image = data.picture(0, 20, 20)
    for key, second in (("mask", image[..., 0]), ("target_image", image)):
        store = richer.store(tmp_path / key, [{"image": image, key: second}] * 2)
        assert (data.render(store, [ops.Custom("blank", key=key)], dtype="uint8")[key] == 1).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda sample: None, "must return the sample"),
        (lambda sample: sample | {"image": sample["image"][1:]}, "must stay"),
        (lambda sample: sample | {"image": sample["image"] / 255}, "must stay"),
    ],
)
def test_a_plugin_must_keep_shapes(photos, plugin, change, words):
    @plugin
    def bad(sample, rng):
        return change(sample)

    with pytest.raises(LoaderError, match=f"images/3.jpg, .*{words}"):
        data.render(photos, [ops.Custom("bad")], [3])


def test_only_the_coming_samples_are_announced_to_the_kernel(tmp_path):
    store = data.build(data.photos(tmp_path, 30))
    asked = []
    store.map = type("Map", (), {"madvise": lambda _, *advice: asked.append(advice[1:])})()
    data.render(store, data.PHOTO_OPS, [4, 20])
    blobs = data.records(store)["blobs"][[4, 20], 0]
    assert asked[1:] == [
        (start - start % 4096, size + start % 4096)
        for start, size in blobs[["offset", "size"]].tolist()
    ]
