import sys

import numpy as np
import pytest

from loader_client import ops
from loader_server import build_store, machine
from loader_server.codecs import blocks
from loader_server.service.catalogue import Catalogue
from loader_server.store.folder import open_store
from tests.support import data


def by_the_layout(blob, width, height, unit):
    """The image that the layout in `codecs.blocks` describes, in floats."""
    down, across = -(-height // 8), -(-width // 32)
    words = np.frombuffer(blob, "<u2").reshape(down, across, unit // 2).astype(int)

    def levels(steps, ends, most):
        """`steps` are [down, across, 4, columns], and `ends` are those of four blocks."""
        ends = ends.repeat(steps.shape[-1] // 4, axis=-1)[:, :, None]
        return (ends & 255) + steps * (ends >> 8) / most

    rows = np.arange(4)[:, None]
    halves = [
        levels(words[:, :, None, 32 * at :][..., :32] >> 4 * rows & 15, ends, 15)
        for at, ends in enumerate((words[..., 64:68], words[..., 68:72]))
    ]
    luma = np.concatenate(halves, axis=2)
    blue = red = 0 * luma
    if unit == 192:
        blue, red = (
            levels(words[:, :, None, 80:] >> 8 * at + 2 * rows & 3, ends, 3)
            .repeat(2, axis=2)
            .repeat(2, axis=3)
            - 128
            for at, ends in enumerate((words[..., 72:76], words[..., 76:80]))
        )
    rgb = np.stack(
        [luma + 1.402 * red, luma - 0.344136 * blue - 0.714136 * red, luma + 1.772 * blue]
    )
    whole = rgb.transpose(1, 3, 2, 4, 0).reshape(down * 8, across * 32, 3)
    return whole[:height, :width].clip(0, 255)


def stored(tmp_path, samples, **options):
    return build_store(samples, tmp_path / "store", encoding="blocks", workers=1, **options)


@pytest.mark.parametrize("grey", [False, True])
def test_an_image_of_any_size_is_what_the_layout_says(tmp_path, grey):
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (32, 8), (33, 9), (70_000, 1), *rng.integers(1, 150, (20, 2)).tolist()]
    pictures = [data.picture(at, *size, grain=1 + at % 9 * 2) for at, size in enumerate(sizes)]
    pictures += [rng.integers(0, 2, (40, 40, 3), np.uint8) * 255]
    pictures = [each[..., [1, 1, 1]] if grey else each for each in pictures]
    with open_store(stored(tmp_path, [(each, 0) for each in pictures], max_side=0)) as store:
        for at, blob in enumerate(data.records(store)["blobs"][:, 0]):
            codec, (height, width, _) = blocks.GREY if grey else blocks.COLOUR, pictures[at].shape
            assert blob["codec"] == codec.number
            kept = store.memory[blob["offset"] :][: blob["size"]].tobytes()
            wanted = by_the_layout(kept, width, height, codec.unit)
            shown = min(width, 4000)
            (ours,) = data.levels(store, [ops.CenterCrop((height, shown))], [at])
            assert np.abs(ours - wanted[:, (width - shown) // 2 :][:, :shown]).max() < 0.6


def test_smooth_images_stay_close_and_flat_ones_flat(tmp_path):
    smooth = data.picture(0, 200, 150, grain=40)
    greys = np.arange(256, dtype=np.uint8).repeat(8)[None, :, None].repeat(3, axis=2)
    drawn = np.random.default_rng(0).integers(0, 2, (30, 50, 1), np.uint8).repeat(3, axis=2) * 255
    colours = (
        np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    store = stored(tmp_path, [(each, 0) for each in (smooth, greys, drawn, colours)], max_side=0)
    first, second, third, fourth = (data.levels(store, [], [at])[0] for at in range(4))
    assert data.psnr(first, smooth) > 38
    assert np.array_equal(second, greys) and np.array_equal(third, drawn)
    assert np.abs(fourth.astype(int) - colours).max() <= 2


def test_targets_are_blocks_too_and_masks_and_depths_stay_exact(tmp_path):
    rng, sharp = np.random.default_rng(0), data.picture(0, 90, 62, grain=30)
    sample = {"image": sharp[::2, ::2], "target_image": sharp}
    store = stored(tmp_path / "pair", [sample])
    with open_store(store) as opened:
        assert data.records(opened)["blobs"]["codec"].tolist() == [[blocks.COLOUR.number] * 2]
    batch = data.render(store, [], dtype="uint8", channels_last=True)
    assert data.psnr(batch["target_image"][0], sharp) > 34
    mask, depth = rng.integers(0, 9, (62, 90)), rng.random((62, 90), np.float32) + 1
    batch = data.render(stored(tmp_path, [{"image": sharp, "mask": mask, "depth": depth}]), [])
    assert np.array_equal(batch["mask"][0], mask) and np.array_equal(batch["depth"][0, 0], depth)


def test_no_python_runs_for_each_sample(tmp_path):
    store = data.build(data.photos(tmp_path, 40), encoding="blocks")

    def calls(count):
        maker, some, events = data.renderer(store, data.PHOTO_OPS, count), np.arange(count), []
        for profile in (None, None, lambda *event: events.append(event[1])):
            sys.setprofile(profile)
            data.rendered(maker, maker.prepare(0, 0, some, some))
        sys.setprofile(None)
        return len(events)

    assert calls(40) <= calls(4) + 20


def test_a_store_that_is_larger_than_the_memory_says_so(tmp_path, monkeypatch):
    store = data.build(data.photos(tmp_path, 30), encoding="blocks")
    assert not Catalogue(store, None, []).facts.warnings
    monkeypatch.setattr(machine, "usable_memory", lambda: 1 << 17)
    (warning,) = Catalogue(store, None, []).facts.warnings
    assert "0.1 MiB of memory" in warning and "--encoding jpeg" in warning


def test_real_photos_meet_the_bars(shared):
    file, chain = shared / "photos/train.txt", [ops.Resize(256), ops.CenterCrop(224)]
    ours, raw = (data.build(file, encoding=encoding) for encoding in ("blocks", "raw"))
    pairs = zip(data.levels(ours, chain), data.levels(raw, chain), strict=True)
    assert np.median([data.psnr(*pair) for pair in pairs]) > 41.5
    assert ours.size() / len(ours) < 130_000
