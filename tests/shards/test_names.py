"""What the names of shards, of their folders and of their members say, and leave in doubt."""

import warnings

import pytest

from loader_client import LoaderError, ZmqDataset
from tests.support import data, packed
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


def test_a_folder_of_several_configurations_gets_a_warning(tmp_path):
    for name in ("full/train", "full/test", "cropped/train"):
        packed.parquet(tmp_path / f"{name}-00000-of-00001.parquet", packed.dataset(2))
    settled(tmp_path, "versions of one set")
    with store_of(tmp_path / "full") as store:
        assert not store.description.notes


def test_only_a_trainer_that_mixes_the_splits_is_warned(tmp_path):
    for split in ("train", "test"):
        packed.shard(tmp_path / f"{split}/0.tar", packed.samples(3))
    with pytest.warns(UserWarning, match='splits train, test.*split="train"'):
        whole = ZmqDataset(tmp_path, data.PHOTO_OPS)
    with whole, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for chosen, count in (({"split": "train"}, 3), ({"indices": range(6)}, 6)):
            with ZmqDataset(tmp_path, data.PHOTO_OPS, **chosen) as ds:
                assert ds.num_samples == count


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
