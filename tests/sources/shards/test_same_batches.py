"""However the photos are packed, the batches are those of their files."""

import random

import numpy as np
import pytest

from loader_client import LoaderError, ZmqDataset, hugging_face
from loader_server.sources.shards import stream
from loader_server.store.reader import names_of
from tests.support import data, packed
from tests.support.data import PHOTO_OPS
from tests.support.sources import dataset_store, spec_of, store_of

ONE = ["--workers", "1"]


def batch(source, *words):
    with store_of(source, *words) as store:
        assert not store.description.notes and not store.description.skipped
        return data.render(store, PHOTO_OPS)


def same(one, other):
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)


def test_files_tars_parquet_and_archives_give_one_batch(tmp_path):
    wanted = batch(packed.files(tmp_path / "files", 12))
    packed.shards(tmp_path / "tars", 3, 4)
    for at in range(2):
        packed.parquet(tmp_path / f"hub/data/{at}.parquet", packed.dataset(6, 6 * at))
    inside = packed.contents(tmp_path / "files", "photos/")
    sources = [
        tmp_path / "tars/part-*.tar",
        tmp_path / "tars/part-{000..002}.tar",
        tmp_path / "tars",
        packed.shards(tmp_path / "gz", 2, 6, "tar.gz"),
        packed.shard(tmp_path / "one.tar", packed.samples(12)),
        tmp_path / "hub/**/*.parquet",
        tmp_path / "hub",
        *(packed.archive(tmp_path / x, inside) / "train.txt" for x in ("a.zip", "a.tar", "a.tgz")),
        tmp_path / "a.zip/photos/train.txt",
    ]
    assert [source for source in sources if not same(batch(source), wanted)] == []
    one, *others = sorted((tmp_path / "tars").iterdir())
    assert same(batch(one, *(f"--list={each}" for each in others)), wanted)


@pytest.mark.parametrize("seed", range(2))
def test_any_cut_into_shards_and_batches_gives_the_same_store(tmp_path, monkeypatch, seed):
    rng, count = random.Random(seed), 40
    names = sorted(rng.choices(packed.CLASSES, k=count), reverse=True)
    rows = [
        {"__key__": f"d/{at}", "jpg": packed.photo(at), "cls": name, "txt": f"a {name}, é {at}"}
        | {"json": {"score": at + 0.5, "meta": {"by": f"p{at % 3}"}}}
        for at, name in enumerate(names)
    ]
    for row in rows:
        row["cls"] = row["cls"].encode()
    with store_of(packed.shard(tmp_path / "whole.tar", rows)) as store:
        wanted = store.fingerprint
    cuts = [0, *sorted(rng.sample(range(1, count), 4)), count]
    for at in range(5):
        packed.shard(tmp_path / f"{at}.part.tar", rows[cuts[at] : cuts[at + 1]])
    monkeypatch.setattr(stream, "_MOST_ROWS", rng.randrange(2, 9))
    with store_of(tmp_path / "*.part.tar") as store:
        found, classes = data.render(store, PHOTO_OPS), store.schema.get("label").names
        assert store.fingerprint == wanted and classes == tuple(sorted(set(names)))
        assert names_of(store, [7]) == [b"d/7.jpg"]
    assert [classes[label] for label in found["label"]] == names
    assert found["txt"] == [row["txt"] for row in rows]
    assert found["values"][:, 0].tolist() == [at + 0.5 for at in range(count)]
    assert found["meta.by"] == [f"p{at % 3}" for at in range(count)]


def test_a_trainer_gets_a_true_shuffle_and_a_resume_from_shards(tmp_path):
    source = str(packed.shards(tmp_path, 4, 8))
    with ZmqDataset(source, PHOTO_OPS, batch_size=8, shuffle=True, server_args=ONE) as ds:
        batches = iter(ds)
        first, state = next(batches)["index"].tolist(), ds.state_dict()
        rest = [each["index"].tolist() for each in batches]
        ds.load_state_dict(state)
        assert [each["index"].tolist() for each in ds] == rest
    assert sorted(sum(rest, first)) == list(range(32)) and len({at // 8 for at in first}) > 2


def test_a_hugging_face_dataset_is_a_source(tmp_path):
    import datasets

    whole = packed.dataset(600, caption=[f"photo {at}" for at in range(600)])
    whole.save_to_disk(str(tmp_path / "saved"))
    some = datasets.load_from_disk(str(tmp_path / "saved")).filter(
        lambda label: label != 2, input_columns="label"
    )
    numbers = [at for at in range(600) if at % 5 != 2]
    with store_of(packed.files(tmp_path / "files", 12)) as store:
        wanted = data.render(store, [data.ops.Resize((8, 8))], numbers[:9])["image"]
    with ZmqDataset(some, [data.ops.Resize((8, 8))], batch_size=600, server_args=ONE) as ds:
        (found,) = ds
        assert ds.info.classes == packed.CLASSES
    assert found["caption"] == [f"photo {number}" for number in numbers]
    assert found["label"].tolist() == [number % 5 for number in numbers]
    assert np.array_equal(found["image"][:9], wanted)
    for source, count, is_new in (some, len(numbers), False), (whole, 600, True):
        with hugging_face.offered(source, []) as url:
            store = data.build(spec_of(url), built=(built := []))
        with store:
            assert (len(store), bool(built)) == (count, is_new)


def test_a_dataset_of_paths_reads_its_files(tmp_path):
    import datasets

    packed.files(tmp_path, 3)
    paths = [str(tmp_path / f"{at:05}.jpg") for at in range(4)]
    rows = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    with dataset_store(rows) as store:
        assert "00003.jpg does not exist" in str(*store.problems())
        assert list(map(store.name_of, range(3))) == paths[:3]


def test_datasets_that_we_cannot_take_are_told_the_way():
    import datasets

    rows = packed.dataset(2)
    for source, way in (
        (rows.with_transform(lambda batch: batch), "transform="),
        (datasets.DatasetDict(train=rows), r'source\["train"\]'),
        (rows.to_iterable_dataset(), "streaming=True"),
    ):
        with pytest.raises(LoaderError, match=way):
            ZmqDataset(source)
