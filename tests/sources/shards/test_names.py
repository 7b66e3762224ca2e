"""What the names of shards, of their folders and of their members say, and leave in doubt."""

import gzip
import json
import subprocess
import sys

import pyarrow.parquet
import pytest

from loader_client import LoaderError
from loader_server.fields.classes import BLANK_CLASS
from loader_server.sources.reading import webdataset
from loader_server.sources.shards import locate
from tests.support import packed
from tests.support.sources import advice, refusal, spec_of, store_of


def waived(source, cause):
    """Return the store that the last flag of the source's refusal gives."""
    message = refusal(store_of, source)
    assert cause in message
    return store_of(source, *advice(message)[-1])


def test_a_series_that_lacks_a_shard_is_refused_unless_a_range_names_it(tmp_path):
    for at in range(2):
        packed.parquet(
            tmp_path / f"data/train-0000{at}-of-00003-ab1{at}.parquet", packed.dataset(2)
        )
    for source in (tmp_path, tmp_path / "data/train-*"):
        waived(source, "Only 2 of the 3 shards").close()
    with store_of(tmp_path / "data/train-{00000..00001}-*") as store:
        assert len(store) == 4
    packed.parquet(tmp_path / "data/train-00002-of-00003-f.parquet", packed.dataset(2))
    with store_of(tmp_path) as store:
        assert len(store) == 6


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
def test_a_gap_in_the_numbers_is_refused(tmp_path, names, missing):
    for name in names.split():
        packed.shard(tmp_path / f"{name}.tar", packed.samples(1))
    if missing:
        waived(tmp_path / "*.tar", f"skip {tmp_path}/{missing}.tar").close()
    else:
        with store_of(tmp_path / "*.tar") as store:
            assert len(store) == len(names.split())


@pytest.mark.parametrize(
    "name", ["a-1.tar.part", "a-1.tar.zst", "a-1.tar_.gstmp", ".a-1.tar.Xy12Ab"]
)
def test_a_file_in_a_shards_place_is_refused_until_the_shard_is_there(tmp_path, name):
    packed.shard(tmp_path / "a-0.tar", packed.samples(1))
    for other in "a-0.tar.md5", ".a-0.tar.crc", "._a-0.tar.md5", "a-0.tar.part", "notes.txt.part":
        (tmp_path / other).write_bytes(b"x")
    (trace := tmp_path / name).write_bytes(b"x")
    for source in tmp_path, tmp_path / "a-*", tmp_path / "*.tar":
        waived(source, f"{trace} stands in a shard's place").close()
    with store_of(tmp_path / "*0.tar") as store:
        assert len(store) == 1
    trace.unlink()
    packed.shard(tmp_path / "a-1.tar", packed.samples(2))
    with store_of(tmp_path) as store:
        assert len(store) == 3


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "tgz", "parquet", "pq"])
def test_an_unfinished_shard_of_any_kind_is_known(tmp_path, ending):
    (tmp_path / f"0.{ending}.part").write_bytes(b"x")
    with pytest.raises(LoaderError, match="Finish its download"):
        store_of(tmp_path)


def test_a_shard_that_aria2_is_still_filling_is_refused(tmp_path):
    for name in "0.tar", "1.tar":
        packed.shard(tmp_path / name, packed.samples(1))
    (tmp_path / "1.tar.aria2").write_bytes(b"x")
    waived(tmp_path, "Finish its download").close()


def test_a_finished_store_follows_an_unfinished_split(tmp_path):
    packed.shard(tmp_path / "set/train/0.tar", packed.samples(2))
    (tmp_path / "set/val").mkdir()
    ((reference, version),) = locate.find(
        spec_of(tmp_path / "set"), in_folders=True
    ).watched.items()
    assert locate.version_of(reference) == version
    (tmp_path / "set/val/0.tar.part").write_bytes(b"x")
    assert locate.version_of(reference) != version


def test_a_version_is_found_without_pyarrow_or_a_reader(tmp_path):
    code = (
        "import sys; from loader_server.sources.shards import locate\n"
        "locate.version_of(locate.WATCHED + sys.argv[1].encode())\n"
        "print(*(name for name in sys.modules if 'arrow' in name or 'reading.' in name))"
    )
    command = [sys.executable, "-c", code, packed.shards(tmp_path, 2, 1)]
    assert subprocess.check_output(command).split() == [b"loader_server.sources.reading.table"]


def test_a_tar_beside_its_gzip_is_refused_and_img2dataset_s_parquet_is_no_shard(tmp_path):
    packed.shard(tmp_path / "0.tar", packed.samples(1))
    packed.parquet(tmp_path / "0.parquet", packed.dataset(3))
    (tmp_path / "0.tar.gz").write_bytes(gzip.compress((tmp_path / "0.tar").read_bytes()))
    with waived(tmp_path, "may repeat the tar beside it") as store:
        assert len(store) == 2


def test_parquet_leaves_out_only_hidden_folders_and_sparks_unfinished_tries(tmp_path):
    for name in ("0", "_background/0", "_temporary/0/attempt/0", ".hidden/0"):
        packed.parquet(tmp_path / f"_set/{name}.parquet", packed.dataset(3))
    for source in "_set", "_set/**/*.parquet":
        with store_of(tmp_path / source) as store:
            assert len(store) == 6


@pytest.mark.parametrize("source", ["", "*.tar", "*.zst", "{0..1}.tar.zst"])
def test_shards_of_another_compression_are_refused_with_the_way(tmp_path, source):
    for at in range(2):
        (tmp_path / f"{at}.tar.zst").write_bytes(b"x")
    with pytest.raises(LoaderError, match=r"\.tar\.zst.*([Uu]npack|may be gzipped)"):
        store_of(tmp_path / source)


@pytest.mark.parametrize(
    ("names", "splits", "cause"),
    [
        ("train/cat train/test_tube val/bullet_train val/cat", [0, 0, 1, 1], ""),
        ("train/a/0 train/b/0 val/a/0", [0, 0, 1], ""),
        ("train2017/0 val2017/0", [0, 1], ""),
        ("test/train-0 test/val-0", [0, 1], ""),
        ("train/cat train/test_tube", [0, 0], ""),
        ("test/test-0 train/train-0 train/val-0", [2, 0, 1], ""),
        ("cat test_tube", [-1, 2], "tells none"),
        ("bullet_train/0 cat/0", None, ""),
    ],
)
def test_a_split_is_that_of_the_folder_or_the_name_or_in_doubt(tmp_path, names, splits, cause):
    for name in names.split():
        packed.shard(tmp_path / f"{name}.tar", packed.samples(1))
    with waived(tmp_path, cause) if cause else store_of(tmp_path) as store:
        found = store.splits()
        assert (found if found is None else found.tolist()) == splits


def test_a_class_of_minus_one_in_a_tar_stays(tmp_path):
    samples = [sample | {"cls": row - 1} for row, sample in enumerate(packed.samples(3))]
    with store_of(packed.shard(tmp_path / "a.tar", samples)) as store:
        assert store.column("label").tolist() == [-1, 0, 1]


def labels_in(source, *words):
    with store_of(source, *words) as store:
        assert store.description.blanks.keys() == {"label"}
        return sorted(store.column("label").tolist())


def test_tars_without_classes_have_blanks_wherever_they_sort(tmp_path):
    packed.shard(tmp_path / "train-0.tar", packed.samples(2))
    unlabelled = packed.archive(tmp_path / "val-0.tar", {"0.jpg": packed.photo(0)})
    assert labels_in(tmp_path) == [BLANK_CLASS, 0, 1]
    unlabelled.rename(tmp_path / "test-0.tar")
    assert labels_in(tmp_path) == [BLANK_CLASS, 0, 1]


@pytest.mark.parametrize("unlabelled", ["test", "val"])
@pytest.mark.parametrize("classes", [[1, 0], ["dog", "cat"]])
def test_a_split_whose_classes_are_null_has_blanks(tmp_path, unlabelled, classes):
    table = pyarrow.table({"image": [packed.photo(0)] * 3, "label": [None, *classes]})
    pyarrow.parquet.write_table(table[:1], tmp_path / f"{unlabelled}-0.parquet")
    pyarrow.parquet.write_table(table[1:], tmp_path / "train-0.parquet")
    assert labels_in(tmp_path) == [BLANK_CLASS, 0, 1]


def test_objects_may_first_appear_in_a_later_shard(tmp_path):
    for number, objects in enumerate([([], []), ([[1, 2, 3, 4]], [7])]):
        labels = json.dumps({"objects": dict(zip(("bbox", "category"), objects, strict=True))})
        files = {"0.jpg": packed.photo(0), "0.json": labels.encode()}
        packed.archive(tmp_path / f"{number}.tar", files)
    with store_of(tmp_path, "--assume", "box=xywh") as store:
        boxes = store.all_boxes()
    assert boxes.counts.tolist() == [0, 1] and boxes.records["label"].tolist() == [7]
    assert boxes.records["box"].tolist() == [[1, 2, 4, 6]]


def test_a_batch_keys_column_that_only_later_shards_fill_is_refused(tmp_path):
    table = pyarrow.table({"image": [packed.photo(0)] * 2, "box": [None, [1, 2, 3, 4]]})
    for number in range(2):
        pyarrow.parquet.write_table(table[number : number + 1], tmp_path / f"{number}.parquet")
    assert "box has cells, unlike in the first samples" in refusal(store_of, tmp_path)


def test_a_folder_of_several_configurations_is_refused(tmp_path):
    for name in ("full/train", "full/test", "cropped/train"):
        packed.parquet(tmp_path / f"{name}-00000-of-00001.parquet", packed.dataset(2))
    waived(tmp_path, "versions of one set").close()
    with store_of(tmp_path / "full") as store:
        assert len(store) == 4


@pytest.mark.parametrize("inner", ["{name}/{at}.jpg", "{at}.jpg"])
def test_classes_may_be_the_names_of_folders_or_of_imagenet_s_tars(tmp_path, inner):
    names = ["n01440764", "n01443537"] if inner == "{at}.jpg" else ["ant", "cat"]
    for number, name in enumerate(names):
        members = {inner.format(name=name, at=at): packed.photo(at) for at in range(2)}
        packed.archive(tmp_path / f"{name if inner == '{at}.jpg' else number}.tar", members)
    with store_of(tmp_path / "*.tar") as store:
        assert store.schema.names == ["image"]
    with store_of(tmp_path / "*.tar", "--column", "__folder__=label") as store:
        assert list(store.schema.get("label").names) == names
        assert store.column("label").tolist() == [0, 0, 1, 1]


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


@pytest.mark.parametrize("count", [2, 20])
def test_photos_with_dots_in_their_names_are_not_one_sample(tmp_path, monkeypatch, count):
    monkeypatch.setattr(webdataset, "_MOST_ENDINGS", 16)
    photo = packed.photo(0)
    members = {f"{name}.{at}.jpg": photo for name in ("cat", "dog") for at in range(count)}
    with store_of(packed.archive(tmp_path / "a.tar", members)) as store:
        assert len(store) == 2 * count
    cause = "ends at its first dot" if count > 16 else "could each be the image"
    assert cause in refusal(store_of, tmp_path / "*.tar")


@pytest.mark.parametrize("name", ["a.parquet", "a.tar"])
def test_a_pointer_of_git_lfs_is_told_from_damage(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(store_of, tmp_path / "a.*")
