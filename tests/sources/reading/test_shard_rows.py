"""The rows of shards are those that `webdataset` and `datasets` read from them."""

import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader_client import hugging_face
from loader_server.sources.reading.rows import UNREAD, Hint, concatenate
from loader_server.sources.shards import locate, stream
from loader_server.storage import objects
from tests.support import packed
from tests.support.sources import spec_of


def batches(source, most_bytes=1 << 20):
    shards = locate.find(spec_of(source))
    for shard in shards.members:
        with objects.Blocks(shard.path, shard.seen) as blocks:
            yield from stream.batches(shards.format, blocks, most_bytes)


def rows_of(source):
    return concatenate([rows for rows, _ in batches(source)])


@pytest.mark.parametrize("seed", range(2))
def test_random_tars_read_as_webdataset_reads_them(tmp_path, monkeypatch, seed):
    import webdataset

    rng = random.Random(seed)
    monkeypatch.setattr(stream, "_MOST_ROWS", rng.randrange(2, 9))
    samples = [
        {"__key__": f"{rng.choice('ab')}/{number}", "jpg": rng.randbytes(rng.randrange(1, 2000))}
        | {"cls": rng.randrange(99), "json": {"meta": {"score": rng.random()}, "label": "x"}}
        | ({"txt": f" é {number}\r\n"} if rng.random() < 0.7 else {})
        for number in range(30)
    ]
    file = packed.shard(tmp_path / rng.choice(["a.tar", "a.tar.gz"]), samples)
    rows = rows_of(file)
    assert rows.lines.tolist() == list(range(1, 31)) and not rows.faults
    assert rows.hint("label") == Hint(role="label", is_written=True)
    assert rows.table.to_pylist() == [
        {
            "image": {"bytes": sample["jpg"], "path": f"{sample['__key__']}.jpg".encode()},
            "label": sample["cls"].decode(),
            "txt": sample["txt"].decode() if "txt" in sample else None,
            "meta.score": json.loads(sample["json"])["meta"]["score"],
            "json.label": "x",
            "__folder__": sample["__key__"][0],
        }
        for sample in webdataset.WebDataset(str(file), shardshuffle=False)
    ]


def test_features_become_hints_in_parquet_and_in_a_dataset(tmp_path):
    import datasets

    kind = datasets.ClassLabel(names=["a", "b"])
    features = {"image": datasets.Image(), "kind": kind, "seen": datasets.List(kind)}
    features |= {"objects": {"category": datasets.List(kind)}, "more": {"view": datasets.Image()}}
    cells = {
        "image": [{"bytes": b"1", "path": None}, {"bytes": None, "path": "b.jpg"}, None],
        "kind": [1, 0, -1],
        "seen": [[0], [], [0, 1]],
        "objects": [{"category": [1, 1]}] * 3,
        "more": [{"view": {"bytes": b"2", "path": "v.jpg"}}] * 3,
    }
    whole = datasets.Dataset.from_dict(cells, datasets.Features(features))
    with hugging_face.offered(whole, []) as url:
        offered = rows_of(url)
    written = rows_of(packed.parquet(tmp_path / "a.parquet", whole))
    classes = {0: "a", 1: "b"}
    for rows, name in (offered, b"row#0"), (written, b"a.parquet#0"):
        assert rows.table["image"].to_pylist() == [
            {"bytes": b"1", "path": name},
            {"bytes": None, "path": b"b.jpg"},
            {"bytes": None, "path": None},
        ]
        assert rows.table["more"][0].as_py() == {"view": {"bytes": b"2", "path": b"v.jpg"}}
        assert rows.hints == {
            "kind": Hint(role="label", classes=classes),
            "seen": Hint(role="tags", classes=classes),
            "objects.category": Hint(classes=classes),
        }


def test_audio_and_bytes_that_are_no_image_are_not_files(tmp_path):
    features = {"info": {"features": {"sound": {"_type": "Audio"}}}}
    cells = {"photo": [packed.photo(0)], "blob": [b"?"], "sound": [{"bytes": b"?", "path": "a"}]}
    table = pa.table(cells, metadata={"huggingface": json.dumps(features)})
    pq.write_table(table, tmp_path / "a.parquet")
    types = rows_of(tmp_path / "a.parquet").table.schema.types
    assert [kind == UNREAD for kind in types[:3]] == [False, True, True]


@pytest.mark.parametrize(("most_bytes", "lengths"), [(1 << 20, [64, 6]), (1, [1] * 70)])
def test_a_batch_ends_at_its_rows_or_its_bytes(tmp_path, monkeypatch, most_bytes, lengths):
    monkeypatch.setattr(stream, "_MOST_ROWS", 64)
    pq.write_table(pa.table({"label": range(70)}), tmp_path / "a.parquet", row_group_size=20)
    packed.archive(tmp_path / "a.tar", {f"{number}.jpg": b"1" for number in range(70)})
    for file in tmp_path / "a.parquet", tmp_path / "*.tar":
        found, shares = zip(*batches(file, most_bytes), strict=True)
        assert list(map(len, found)) == lengths and list(shares) == sorted(shares)
        assert concatenate(found).lines.tolist() == list(range(1, 71)) and shares[-1] == 1


def test_a_build_spares_pandas_which_can_still_be_imported():
    code = (
        "import sys; from loader_server.processes import load_arrow; load_arrow()\n"
        "import pyarrow; array = pyarrow.array([1.5]); print('pandas' in sys.modules)\n"
        "print(array.to_pandas().sum())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"False", b"1.5"]
