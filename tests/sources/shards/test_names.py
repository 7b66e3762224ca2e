"""What the names of shards, of their folders and of their members say, and leave in doubt."""

import gzip
import warnings

import pytest

from loader_client import LoaderError, ZmqDataset
from tests.support import packed
from tests.support.sources import confirming, store_of


def settled(source, cause):
    """Its one warning, which the flag that it names ends."""
    with store_of(source) as store:
        (warning,) = store.description.notes
    with store_of(source, *confirming(warning)) as store:
        assert cause in warning and not store.description.notes
    return warning


def test_a_series_that_lacks_a_shard_gets_a_warning_unless_a_range_names_it(tmp_path):
    for at in range(2):
        packed.parquet(
            tmp_path / f"data/train-0000{at}-of-00003-ab1{at}.parquet", packed.dataset(2)
        )
    for source in (tmp_path, tmp_path / "data/train-*"):
        settled(source, "only 2 of the 3 shards")
    with store_of(tmp_path / "data/train-{00000..00001}-*") as store:
        assert len(store) == 4 and not store.description.notes
    packed.parquet(tmp_path / "data/train-00002-of-00003-f.parquet", packed.dataset(2))
    with store_of(tmp_path) as store:
        assert len(store) == 6 and not store.description.notes


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("a-000 a-001 a-003", "a-002"),
        ("8 9 11 12", "10"),
        ("a-0 a-2 b-1", "a-1"),
        ("a-1 a-2 b-4", None),
        ("n01440764 n01440767", None),
    ],
)
def test_a_gap_in_the_numbers_gets_a_warning(tmp_path, names, missing):
    for name in names.split():
        packed.shard(tmp_path / f"{name}.tar", packed.samples(1))
    if missing:
        settled(tmp_path / "*.tar", f"lacks {tmp_path}/{missing}.tar")
    else:
        with store_of(tmp_path / "*.tar") as store:
            assert not store.description.notes


@pytest.mark.parametrize(
    "name", ["a-1.tar.part", "a-1.tar.zst", "a-1.tar.aria2", "a-1.tar_.gstmp", ".a-1.tar.Xy12Ab"]
)
def test_a_file_in_a_shards_place_gets_a_warning_until_the_shard_is_there(tmp_path, name):
    packed.shard(tmp_path / "a-0.tar", packed.samples(1))
    for other in "a-0.tar.md5", ".a-0.tar.crc", "._a-0.tar.md5", "a-0.tar.part", "notes.txt.part":
        (tmp_path / other).write_bytes(b"x")
    (trace := tmp_path / name).write_bytes(b"x")
    if name.endswith("aria2"):
        packed.shard(tmp_path / "a-1.tar", packed.samples(1))
    for source in tmp_path, tmp_path / "a-*", tmp_path / "*.tar":
        settled(source, f"{trace} is not read")
    with store_of(tmp_path / "*0.tar") as store:
        assert not store.description.notes
    trace.unlink()
    packed.shard(tmp_path / "a-1.tar", packed.samples(2))
    with store_of(tmp_path) as store:
        assert len(store) == 3 and not store.description.notes


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "tgz", "parquet", "pq"])
def test_an_unfinished_shard_of_any_kind_is_known(tmp_path, ending):
    (tmp_path / f"0.{ending}.part").write_bytes(b"x")
    with pytest.raises(LoaderError, match="is no shard yet"):
        store_of(tmp_path)


def test_a_cached_store_follows_an_unfinished_split(tmp_path):
    def warned():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with ZmqDataset(tmp_path / "set", server_args=["--workers=1"]) as ds:
                assert ds.num_samples == 2
        return any("0.tar.part is not read" in str(each.message) for each in caught)

    packed.shard(tmp_path / "set/train/0.tar", packed.samples(2))
    (tmp_path / "set/val").mkdir()
    assert not warned()
    (trace := tmp_path / "set/val/0.tar.part").write_bytes(b"x")
    assert warned()
    trace.unlink()
    assert not warned()


def test_labels_whose_tar_is_lost_and_a_tar_beside_its_gzip_get_a_warning(tmp_path):
    packed.shard(tmp_path / "0.tar", packed.samples(1))
    (tmp_path / "0.tar.gz").write_bytes(gzip.compress((tmp_path / "0.tar").read_bytes()))
    settled(tmp_path, "samples may come twice")
    for at in range(2):
        packed.parquet(tmp_path / f"{at}.parquet", packed.dataset(1))
    settled(tmp_path / "*.tar", "1.parquet is not read")


@pytest.mark.parametrize("source", ["", "*.tar", "*.zst", "{0..1}.tar.zst"])
def test_shards_of_another_compression_are_refused_with_the_way(tmp_path, source):
    for at in range(2):
        (tmp_path / f"{at}.tar.zst").write_bytes(b"x")
    with pytest.raises(LoaderError, match=r"\.tar\.zst is no shard yet.*unpack it"):
        store_of(tmp_path / source)


@pytest.mark.parametrize(
    ("names", "splits", "cause"),
    [
        ("train/cat train/test_tube val/bullet_train val/cat", [0, 0, 1, 1], ""),
        ("train/a/0 train/b/0 val/a/0", [0, 0, 1], ""),
        ("train2017/0 val2017/0", [0, 1], ""),
        ("test/train-0 test/val-0", [0, 1], ""),
        ("train/cat train/test_tube", [0, 0], "tell different splits"),
        ("test/test-0 train/train-0 train/val-0", [2, 0, 1], "tell different splits"),
        ("cat test_tube", [-1, 2], "tell no split"),
        ("bullet_train/0 cat/0", None, ""),
    ],
)
def test_a_split_is_that_of_the_folder_or_the_name_or_in_doubt(tmp_path, names, splits, cause):
    for name in names.split():
        packed.shard(tmp_path / f"{name}.tar", packed.samples(1))
    with store_of(tmp_path) as store:
        found = store.splits()
        assert (found if found is None else found.tolist()) == splits
        assert bool(store.description.notes) == bool(cause)
    if cause:
        settled(tmp_path, cause)


def test_a_class_of_minus_one_in_a_tar_gets_a_warning(tmp_path):
    own = [each | {"cls": at - 1} for at, each in enumerate(packed.samples(3))]
    settled(packed.shard(tmp_path / "a.tar", own), "1 samples outside the test split")


@pytest.mark.parametrize("unlabelled", ["test-0.tar", "val-0.tar", "test-0.parquet"])
def test_a_split_without_labels_gets_advice_that_keeps_the_others(tmp_path, unlabelled):
    if unlabelled.endswith(".tar"):
        packed.shard(tmp_path / "train-0.tar", packed.samples(2))
        packed.archive(tmp_path / unlabelled, {"0.jpg": packed.photo(0)})
    else:
        packed.parquet(tmp_path / "train-0.parquet", packed.dataset(2))
        packed.parquet(tmp_path / unlabelled, packed.dataset(2, label=[None, None]))
    with pytest.raises(LoaderError, match=r"others' shards, as in 'train-\*'") as raised:
        store_of(tmp_path)
    assert "--sort" not in str(raised.value)
    with store_of(tmp_path / "train-*") as store:
        assert store.column("label").tolist() == [0, 1]


def test_a_folder_of_several_configurations_gets_a_warning(tmp_path):
    for name in ("full/train", "full/test", "cropped/train"):
        packed.parquet(tmp_path / f"{name}-00000-of-00001.parquet", packed.dataset(2))
    settled(tmp_path, "versions of one set")
    with store_of(tmp_path / "full") as store:
        assert not store.description.notes


@pytest.mark.parametrize("inner", ["{name}/{at}.jpg", "{at}.jpg"])
def test_classes_may_be_the_names_of_folders_or_of_imagenet_s_tars(tmp_path, inner):
    names = ["n01440764", "n01443537"] if inner == "{at}.jpg" else ["ant", "cat"]
    for number, name in enumerate(names):
        members = {inner.format(name=name, at=at): packed.photo(at) for at in range(2)}
        packed.archive(tmp_path / f"{name if inner == '{at}.jpg' else number}.tar", members)
    assert "--column __folder__=label" in settled(tmp_path / "*.tar", ", ".join(names))
    with store_of(tmp_path / "*.tar", "--column", "__folder__=label") as store:
        assert list(store.schema.get("label").names) == names and not store.description.notes
        assert store.column("label").tolist() == [0, 0, 1, 1]


def test_shards_of_images_alone_are_quiet(tmp_path):
    for name in ("a", "b"):
        packed.archive(
            tmp_path / f"{name}.tar", {f"{name}/0.jpg": packed.photo(0), "1.jpg": packed.photo(1)}
        )
    with store_of(tmp_path / "*.tar") as store:
        assert store.schema.names == ["image"] and not store.description.notes


def test_partition_folders_are_columns(tmp_path):
    import pyarrow
    import pyarrow.parquet

    cells = {
        "content": list(map(packed.photo, range(4))),
        "split": ["train", "train", "val", "val"],
    }
    rows = pyarrow.table(cells | {"label": ["a/b c", "dog"] * 2})
    folder = tmp_path / "rate=5/data"
    pyarrow.parquet.write_to_dataset(rows, folder, partition_cols=["split", "label"])
    with store_of(folder) as store:
        assert store.schema.get("label").names == ("a/b c", "dog")
        assert store.column("label").tolist() == [0, 1, 0, 1]
        assert store.schema.names == ["image", "label"]
        assert store.splits().tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("count", [2, 20, 600])
def test_photos_with_dots_in_their_names_are_not_one_sample(tmp_path, count):
    photo = packed.photo(0)
    members = {f"{name}.{at}.jpg": photo for name in ("cat", "dog") for at in range(count)}
    with store_of(packed.archive(tmp_path / "a.tar", members)) as store:
        assert len(store) == 2 * count
    if count > 2:
        with pytest.raises(LoaderError, match="ends at its first dot"):
            store_of(tmp_path / "*.tar")


@pytest.mark.parametrize(
    ("files", "source", "advice"),
    [
        ({"a.tar.xz": b"\xfd7zXZ\0"}, "a.tar.xz", "Unpack it, or pack it again"),
        ({"state.json": b"{}", "dataset_info.json": b"{}"}, "", "load_from_disk"),
        ({"a.parquet": b"version https://git-lfs.github.com/spec/v1\n"}, "", "git lfs pull"),
        ({"a.tar": b"version https://git-lfs.github.com/spec/v1\n"}, "*.tar", "git lfs pull"),
    ],
)
def test_what_is_no_shard_is_told_its_way(tmp_path, files, source, advice):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(LoaderError, match=advice):
        store_of(tmp_path / source)


def test_a_tar_of_tars_is_told_its_way(tmp_path):
    inner = packed.archive(tmp_path / "n01440764.tar", {"0.jpg": packed.photo(0)})
    with pytest.raises(LoaderError, match="Unpack it, and give their folder"):
        store_of(packed.archive(tmp_path / "all.tar", {inner.name: inner.read_bytes()}))
