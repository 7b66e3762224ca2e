"""The files that a shard or a `Dataset` only names are watched, and so are a `Dataset`'s rows."""

import shutil

import numpy as np
import pytest

from loader_client import LoaderError, hugging_face
from loader_server.store import pool
from tests.support import data, packed
from tests.support.sources import dataset_store, spec_of


def paint(file, level):
    data.save(file, np.full((8, 8, 3), level, np.uint8))


def named(**columns):
    import datasets

    rows = datasets.Dataset.from_dict({key: list(map(str, x)) for key, x in columns.items()})
    return rows.cast(datasets.Features(dict.fromkeys(columns, datasets.Image())))


@pytest.fixture
def shards(tmp_path):
    """Two shards that name three images each, whose levels are 0 to 5."""
    for at in range(6):
        paint(tmp_path / f"{at}.png", at)
    for at in range(2):
        rows = named(image=[f"{3 * at + row}.png" for row in range(3)])
        packed.parquet(tmp_path / f"{at}.parquet", rows)
    return tmp_path / "*.parquet"


def rebuilt(source, *words, folder=None):
    """Return the shards that were built, and each image's level."""
    with data.build(spec_of(source, *words), folder, built=(built := [])) as store:
        store.verify_files()
        return built, data.levels(store, [])[:, 0, 0, 0].tolist()


@pytest.mark.parametrize("rows_at_once", [1, 1000])
def test_a_changed_file_builds_only_its_shard(tmp_path, shards, monkeypatch, rows_at_once):
    monkeypatch.setattr(pool, "_MOST_WATCHED", rows_at_once)
    assert rebuilt(shards) == (["0.parquet", "1.parquet"], [0, 1, 2, 3, 4, 5])
    assert rebuilt(shards)[0] == []
    paint(tmp_path / "1.png", 11)
    assert rebuilt(shards) == (["0.parquet"], [0, 11, 2, 3, 4, 5])
    (tmp_path / "4.png").unlink()
    assert rebuilt(shards) == (["1.parquet"], [0, 11, 2, 3, 5])
    assert rebuilt(shards)[0] == []
    (tmp_path / "4.png").write_bytes(b"junk")
    assert rebuilt(shards) == (["1.parquet"], [0, 11, 2, 3, 5])
    paint(tmp_path / "4.png", 44)
    assert rebuilt(shards) == (["1.parquet"], [0, 11, 2, 3, 44, 5])


def test_another_root_and_a_changed_archive_give_their_own_pixels(tmp_path, shards):
    rebuilt(shards)
    for level in (7, 8):
        paint(tmp_path / "other.png", level)
        members = {f"{at}.png": (tmp_path / "other.png").read_bytes() for at in range(6)}
        root = packed.archive(tmp_path / "other.zip", members)
        assert rebuilt(shards, "--root", root)[1] == [level] * 6


def test_the_parts_of_a_neighbour_and_of_a_stopped_build_are_checked(tmp_path, shards):
    rebuilt(shards)
    paint(tmp_path / "3.png", 33)
    assert rebuilt(tmp_path / "{0..1}.parquet") == (["1.parquet"], [0, 1, 2, 33, 4, 5])
    (tmp_path / "2.parquet").write_bytes(b"cut")
    with pytest.raises(LoaderError, match="2.parquet"):
        rebuilt(shards, folder=tmp_path / "store")
    (tmp_path / "2.parquet").unlink()
    paint(tmp_path / "5.png", 55)
    assert rebuilt(shards, folder=tmp_path / "store") == (["1.parquet"], [0, 1, 2, 33, 4, 55])


def test_a_damaged_record_of_the_files_is_made_again(shards):
    with data.build(shards) as store:
        file = store.folder / "shards" / store.listing.sources[-1].file_name
    file.write_bytes(b"")
    assert rebuilt(shards)[0] == ["1.parquet"]


def test_changed_second_files_set_the_fields_anew(tmp_path):
    paint(tmp_path / "a.png", 9)
    file = packed.parquet(tmp_path / "a.parquet", named(image=["a.png"], large=["b.png"]))
    spec = spec_of(file, "--column", "large=target_image")
    for side in (16, 32):
        data.save(tmp_path / "b.png", data.picture(0, side, side))
        with data.build(spec) as again, data.build(spec, tmp_path / f"{side}") as first:
            assert again.description == first.description


def test_a_dataset_s_paths_start_in_its_own_working_directory(tmp_path, monkeypatch):
    rows = named(image=["0.png"])
    for project, level, builds in (("a", 10, 1), ("b", 20, 1), ("a", 10, 0), ("a", 30, 1)):
        if builds:
            paint(tmp_path / project / "0.png", level)
        monkeypatch.chdir(tmp_path / project)
        with hugging_face.offered(rows, []) as url:
            built, levels = rebuilt(url)
        assert (len(built), levels) == (builds, [level])


def version(rows, *flags):
    with hugging_face.offered(rows, list(flags)) as url:
        return url.partition("?")[0]


def test_the_working_directory_counts_only_where_paths_start_there(tmp_path, monkeypatch):
    def versions(folder):
        monkeypatch.chdir(folder)
        whole, relative = named(image=[tmp_path / "0.png"]), named(image=["0.png"])
        return version(whole), version(packed.dataset(2)), version(relative, "--root=/data")

    assert versions(tmp_path) == versions(tmp_path.parent)


@pytest.mark.parametrize("way", ["generator", "map", "disk", "selection"])
def test_other_rows_under_one_fingerprint_are_another_source(tmp_path, way):
    import datasets

    def read():
        return int((tmp_path / "label").read_text())

    def rows(label):
        (tmp_path / "label").write_text(str(label))
        shutil.rmtree(folder := tmp_path / "arrow", ignore_errors=True)
        if way == "generator":
            return datasets.Dataset.from_generator(lambda: [{"label": read()}], None, str(folder))
        plain = datasets.Dataset.from_dict({"label": [0, 1, 2]})
        if way == "selection":
            return plain.select([label, 0], new_fingerprint="mine")
        mapped = plain.map(lambda row: {"label": read()})
        if way == "map":
            return mapped
        mapped.save_to_disk(str(folder))
        return datasets.load_from_disk(str(folder))

    first = rows(1)
    before, second = version(first), rows(2)
    assert first._fingerprint == second._fingerprint
    assert version(second) == version(second) and version(second) not in (before, version(first))


def test_a_dataset_on_disk_is_not_read_to_learn_its_version(tmp_path, monkeypatch):
    import datasets
    import xxhash

    class Counting:
        size, hexdigest = 0, str

        def update(self, data):
            Counting.size += len(data)

    datasets.Dataset.from_dict({"text": ["x" * 100_000] * 9}).save_to_disk(str(tmp_path / "saved"))
    rows, again = (datasets.load_from_disk(str(tmp_path / "saved")) for _ in range(2))
    assert version(rows) == version(again) != version(rows.select(range(8)))
    assert version(rows) != version(rows.filter(lambda row: False))
    monkeypatch.setattr(xxhash, "xxh3_128", Counting)
    version(rows)
    assert 0 < Counting.size < 10_000


def test_like_watches_the_files_that_its_shards_name(tmp_path, shards):
    source = packed.parquet(tmp_path / "val/0.parquet", named(image=[tmp_path / "0.png"]))
    with data.build(spec_of(source, "--like", str(shards))) as store:
        assert bytes(tmp_path / "5.png") in dict(store.watched())


def test_a_dataset_that_names_urls_is_told_their_root():
    with pytest.raises(LoaderError, match="host as --root"):
        dataset_store(named(image=["https://images.invalid/0.png"]))
