"""Shards are plain LMDB, and no damage to a store goes unnoticed."""

import os
import shutil
import subprocess

import lmdb
import numpy as np
import pytest

from loader_client import LoaderError
from loader_server import build_store
from loader_server.store import build, index, publishing, shards
from loader_server.store import folder as folders
from tests.support import data


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(build, "_USUAL_TASKS", 2)
    monkeypatch.setattr(build, "_LEAST_TASKS", 2)
    monkeypatch.setattr(index, "_LEAST_ROWS", 4)


def test_lmdb_walks_every_shard_and_nothing_is_appended(photos):
    with folders.open_store(photos) as store:
        for shard, file in zip(store.listing.shards, store.files(), strict=True):
            with (
                lmdb.open(str(file), subdir=False, readonly=True, lock=False) as database,
                database.begin() as reading,
                file.open("rb") as opened,
            ):
                walked = dict(reading.cursor())
                pages = database.info()["last_pgno"] + 1
                assert file.stat().st_size == pages * database.stat()["psize"]
                contents = shards.read_contents(opened.fileno(), shard)
            assert set(walked) == {b"contents", *(name.encode() for name in contents)}
            for name, value in zip(contents, store.values(shard, *contents), strict=True):
                assert walked[name.encode()].startswith(value)


@pytest.mark.skipif(not shutil.which("mdb_stat"), reason="needs LMDB's tools")
def test_lmdbs_own_tools_open_a_shard(photos, tmp_path):
    with folders.open_store(photos) as store:
        copy = shutil.copy(store.files()[0], tmp_path)
    assert b"Entries: 3" in subprocess.check_output(["mdb_stat", "-n", copy])


def test_many_shards_give_the_same_samples_as_few_and_keep_no_descriptor(tmp_path, request):
    samples = [
        {"image": data.picture(at, 9, 8), "label": "abc"[at % 3], "caption": "é" * at}
        | {"mask": np.full((8, 9), at), "id": at, "path": f"{at}.png"}
        for at in range(41)
    ]
    few = build_store(samples, tmp_path / "few", workers=1)
    request.getfixturevalue("small_shards")
    many = build_store(samples, tmp_path / "many", workers=1)
    before = len(os.listdir("/proc/self/fd"))
    with folders.open_store(many) as store:
        assert len(store.listing.index) == 11 and len(store.listing.pixels) == 21
        assert len(os.listdir("/proc/self/fd")) == before + 1
        assert store.fingerprint == folders.open_store(few).fingerprint
    order = np.random.default_rng(0).permutation(41)
    ours, wanted = (data.render(each, [], order) for each in (many, few))
    assert all(np.array_equal(ours[key], wanted[key]) for key in wanted)
    assert ours["id"].tolist() == order.tolist() and ours["caption"] == ["é" * at for at in order]


def test_any_damage_is_an_error_or_harmless_and_a_full_check_finds_it(photos, tmp_path):
    folder, rng = tmp_path / "copy", np.random.default_rng(0)
    shutil.copytree(photos, folder, ignore=shutil.ignore_patterns("readers"))
    wanted, caught = data.render(photos, data.PHOTO_OPS), 0
    with folders.open_store(folder) as store:
        files = [folder / "manifest.json", *store.files()]
    for file in files:
        whole = file.read_bytes()
        cuts = [whole[:size] for size in (0, 100, len(whole) // 2, len(whole) - 1)]
        flips = [
            whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]
            for at in rng.integers(0, len(whole), 8)
        ]
        for content in (None, *cuts, *flips):
            file.unlink(missing_ok=True)
            if content is not None:
                file.write_bytes(content)
            with (
                pytest.raises(LoaderError, match="damaged|format"),
                folders.open_store(folder) as store,
            ):
                caught += 1
                store.verify_index()
                batch = data.render(store, data.PHOTO_OPS)
                assert all(np.array_equal(batch[key], wanted[key]) for key in wanted)
                caught -= 1
                store.verify_files()
        file.write_bytes(whole)
    assert caught > 5


def test_a_newer_format_is_neither_read_nor_built_over(tmp_path):
    file = data.photos(tmp_path, 2)
    manifest = data.build(file).folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format":3', '"format":4', 1))
    with pytest.raises(LoaderError, match="format 4, .* Upgrade"):
        data.build(file)


def test_the_manifest_and_the_shards_are_all_that_a_copy_needs(photos, tmp_path):
    shutil.copytree(photos / "shards", tmp_path / "copy/shards")
    with pytest.raises(LoaderError, match="manifest.json is missing"):
        folders.open_store(tmp_path / "copy")
    shutil.copy(photos / "manifest.json", tmp_path / "copy")
    assert np.array_equal(*(data.levels(each, [], [3]) for each in (photos, tmp_path / "copy")))


def test_a_folder_of_images_with_a_manifest_of_its_own_is_no_store(tmp_path):
    data.save(tmp_path / "shards/0.png", data.picture(0, 4, 4))
    (tmp_path / "manifest.json").write_text("{}")
    assert not folders.is_store(tmp_path)


def test_a_copy_in_pieces_is_checked_and_made_only_once(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "_PIECE_BYTES", 50_000)
    with folders.open_store(photos) as store:
        *pieces, last = publishing.pieces(store)
    with publishing.Copy(tmp_path / "copy", store.manifest) as copy:
        assert copy.is_needed()
        for piece in (*pieces, last._replace(data=bytes(len(last.data)))):
            copy.write(piece)
        with pytest.raises(LoaderError, match="fails its checksum"):
            copy.commit()
        copy.write(last)
        copy.commit()
    with publishing.Copy(tmp_path / "copy", store.manifest) as copy:
        assert not copy.is_needed()
    assert np.array_equal(*(data.levels(each, [], [3]) for each in (photos, tmp_path / "copy")))
