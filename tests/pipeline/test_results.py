"""A chain without random numbers finds its results in the image cache, with the bytes of a miss."""

import os
import signal
from unittest import mock

import numpy as np
import pytest

from loader_client import LoaderError, ZmqDataset, ops
from loader_server.codecs import jpeg
from loader_server.image_cache import folders, upkeep
from loader_server.store import folder as stores
from tests.support import data, servers

COUNT = 12
VALIDATION = [ops.Resize(40), ops.CenterCrop(32), data.NORMALIZE]


def originals(folder, first_seed=0, points=""):
    """Return a store of JPEG files with masks or else these points, all of one size."""
    lines = []
    for number in range(COUNT):
        data.save(folder / f"{number}.jpg", data.picture(first_seed + number, 90, 70))
        data.save(folder / f"{number}.png", data.picture(number, 90, 70)[..., 0] // 64)
        lines.append(f"{number}.jpg {points or f'{number}.png'}")
    encoding = "auto" if points else "original"  # Only the first has crops around the points.
    with data.build(data.listing(folder, lines), folder / "store", encoding=encoding) as store:
        return store.folder


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return originals(tmp_path_factory.mktemp("originals"))


def decodings(store, chain, indices=None, cache_bytes=None, **spec):
    """Check a batch against one drawn without the cache, and return how many files it decoded."""
    expected = data.render(store, chain, indices, **spec)
    with mock.patch.object(jpeg, "decode", wraps=jpeg.decode) as decode:
        batch = data.render(store, chain, indices, cache_bytes=cache_bytes, **spec)
    for key in expected.keys() - {"notices"}:
        assert np.array(batch[key]).tobytes() == np.array(expected[key]).tobytes(), (key, chain)
    return decode.call_count


def test_each_fixed_chain_has_entries_of_its_own_whatever_the_batch_and_its_type(store):
    for chain in (
        VALIDATION,
        [ops.Resize(40, interpolation="bicubic"), ops.CenterCrop(32)],
        [ops.Resize(41), ops.CenterCrop(32)],
        [ops.Grayscale(3), ops.Resize(40), ops.CenterCrop(32)],
        [ops.Letterbox(35, fill={"image": 7})],
        [ops.Letterbox(35, fill={"image": 8})],
        [ops.Resize((20, 21)), ops.ToBGR(), ops.Resize((33, 50))],
        [ops.Views([[ops.Resize((9, 9))], [ops.CenterCrop(9)]])],
    ):
        assert decodings(store, chain, range(4)) >= 4
        assert decodings(store, chain, [5, 3, 1, 4], dtype="float16", channels_last=True) in (2, 4)
        assert decodings(store, chain, range(6)) == 0


def test_other_chains_and_stores_leave_the_cache_alone(store, photos):
    for chain in (
        [ops.RandomResizedCrop(32)],
        [*VALIDATION[:2], ops.RandomHorizontalFlip()],
        [ops.Resize(40), ops.PadToBatch()],
        [ops.Resize(200)],
    ):
        assert decodings(store, chain) == COUNT
    decodings(photos, VALIDATION)
    decodings(store, VALIDATION, cache_bytes=0)
    assert not folders.existing()


def test_a_file_is_decoded_once_for_random_chains_that_reach_past_its_landmarks(faces):
    assert decodings(faces, [ops.CropToLandmarks(32), ops.RandomAffine(10)]) == 0
    assert not folders.existing()
    wide = [ops.RandomResizedCrop(48, scale=(0.9, 1))]
    assert decodings(faces, wide) == 50
    assert decodings(faces, [*wide, ops.RandomRotation(20)], seed=1) == 0
    # These are decoded at a smaller scale, and so have entries of their own.
    small = [ops.RandomResizedCrop(12, scale=(0.9, 1))]
    assert decodings(faces, small) >= 50 and decodings(faces, small) == 0


def test_a_changed_image_is_decoded_again_and_the_others_are_not(tmp_path):
    assert decodings(originals(tmp_path), VALIDATION) == COUNT
    assert decodings(originals(tmp_path, first_seed=1), VALIDATION) == 1


@pytest.mark.parametrize(
    ("points", "chain"),
    [("", VALIDATION), ("40 30 44 30 42 34", [ops.RandomResizedCrop(48, scale=(0.9, 1))])],
)
def test_pixels_that_change_while_they_are_decoded_are_not_kept(tmp_path, points, chain):
    store, decode = originals(tmp_path, points=points), jpeg.decode
    original = (tmp_path / "0.jpg").read_bytes()
    with stores.open_store(store) as opened:
        file = next(file for file in opened.files() if original in file.read_bytes())
    content = file.read_bytes()

    def changing(*arguments):
        file.chmod(0o600)
        with file.open("r+b") as shard:
            shard.seek(content.index(original) + 900)
            shard.write(b"12345")
        return decode(*arguments)

    with mock.patch.object(jpeg, "decode", changing), pytest.raises(LoaderError):
        data.render(store, chain, [0], cache_bytes=None)
    file.write_bytes(content)
    assert [decodings(store, chain, [0]) for _ in range(2)] == [1, 0]


def test_a_cache_that_is_full_damaged_or_unwritable_only_costs_speed(store, tmp_path, monkeypatch):
    assert [decodings(store, VALIDATION, cache_bytes=1000) for _ in range(2)] == [COUNT] * 2
    assert [decodings(store, VALIDATION) for _ in range(2)] == [COUNT, 0]
    for shard in folders.current().glob("*.shard"):
        shard.write_bytes(bytes(shard.stat().st_size))
    assert [decodings(store, VALIDATION) for _ in range(2)] == [COUNT, 0]
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert decodings(store, VALIDATION) == COUNT
    with stores.open_store(store) as opened:
        renderer, first = data.renderer(opened, VALIDATION, 1, cache_bytes=None), np.arange(1)
        batches = [data.rendered(renderer, renderer.prepare(0, 0, first, first)) for _ in range(2)]
    assert "XDG_CACHE_HOME" in batches[1]["notices"][0]


def test_a_server_fills_the_cache_outlives_a_kill_and_lets_go(store, serve):
    expected = data.render(store, VALIDATION)["image"]
    server = serve("--store", store, "--workers", 2)
    with ZmqDataset(server.address, VALIDATION, batch_size=2) as dataset:
        for epoch in range(3):
            for number, batch in enumerate(dataset):
                if (epoch, number) == (0, 0):
                    os.kill(server.workers()[0], signal.SIGKILL)
                assert batch["image"].numpy().tobytes() == expected[batch["index"]].tobytes()
        assert upkeep.describe()[0].loaders
    servers.until(lambda: not upkeep.describe()[0].loaders, "the leases to end")
    assert decodings(store, VALIDATION) == 0


def test_a_server_keeps_no_results_with_cache_bytes_0(store, serve):
    server = serve("--store", store, "--workers=1", "--cache-bytes=0")
    with ZmqDataset(server.address, VALIDATION, batch_size=2) as dataset:
        assert list(dataset) and not upkeep.describe()
