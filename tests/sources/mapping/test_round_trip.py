"""Random labels give the same samples in each format, and under many names."""

import csv
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader_client import LoaderError
from loader_server.cli.check import explain
from tests.support import data, packed, sources

COUNT = 8
CLASSES, TAGS, SPLITS = (
    ["ant", "sea lion", "zebra"],
    ["fog", "rain", "sun"],
    ["train", "val", "test"],
)
FLAGS = ["--column", "caption=text", "--column", "tags=tags"]
BOXES = {
    "corners": [
        "x min,y min,x max,y max",
        "left,top,right,bottom",
        "x1,y1,x2,y2",
        "top left x,top left y,bottom right x,bottom right y",
        "start x,start y,end x,end y",
    ],
    "size": ["x,y,w,h", "left,top,width,height", "x1,y1,w,h"],
    "centre": ["cx,cy,w,h", "x center,y center,width,height"],
}
STYLES = ["_".join, " ".join, "".join, lambda words: "".join(map(str.title, words))]


def random_labels(seed, is_plain=False):
    """Return columns of cells by their names' words, and what a store must make of them."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    labels, splits = (numbers.permutation(np.arange(COUNT) % 3) for _ in range(2))
    flags = np.vstack([np.eye(4, dtype=int), numbers.integers(0, 2, (COUNT - 4, 4))])
    prices, points = numbers.integers(9, 999, COUNT) / 4, numbers.integers(9, 99, (COUNT, 3, 2)) / 4
    corner, size = (numbers.integers(2, 7, (COUNT, 2)) * 2 for _ in range(2))
    form = rng.choice(list(BOXES))
    box = [
        corner + size // 2 if form == "centre" else corner,
        corner + size if form == "corners" else size,
    ]
    prefix = "bbox " if is_plain else rng.choice(["", "face ", "bbox "])
    sides = (BOXES[form][0] if is_plain else rng.choice(BOXES[form])).split(",")
    columns = {
        "label": [CLASSES[label] for label in labels] if seed % 2 else labels.tolist(),
        "is blurred": flags[:, 0].astype(bool if seed % 2 else int).tolist(),
        "tags": [[tag for tag, flag in zip(TAGS, row[1:], strict=True) if flag] for row in flags],
        "price": prices.tolist(),
        "split": [SPLITS[split] for split in splits],
        "caption": [rng.choice(['A "red" boat, far', "湖上的船", "two\nlines"]) for _ in labels],
    }
    columns |= dict(zip((prefix + x for x in sides), np.hstack(box).T.tolist(), strict=True))
    for part, point in zip(
        ("left eye", "right eye", "nose"), points.transpose(1, 2, 0), strict=True
    ):
        columns |= {f"{part} x": point[0].tolist(), f"{part} y": point[1].tolist()}
    known = {"label": labels, "attributes": flags, "values": prices[:, None], "landmarks": points}
    known |= {"box": np.hstack([corner, corner + size]), "split": splits}
    return columns, {key: array.tolist() for key, array in known.items()}


def write(folder, columns, kind):
    """Return the source, which has an image for each row."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    image = packed.encoded(sources.noise(40, 40), "PNG")
    if kind == "tar":
        samples = [{"__key__": str(n), "png": image, "json": row} for n, row in enumerate(rows)]
        for half in range(2):
            packed.shard(folder / f"{half}.tar", samples[half * COUNT // 2 :][: COUNT // 2])
        return folder / "*.tar"
    (folder / "a.png").write_bytes(image)
    file, rows = folder / f"labels.{kind}", [{"file": "a.png"} | row for row in rows]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    elif kind == "jsonl":
        sources.write(folder, map(json.dumps, rows), file.name)
    else:
        with file.open("w", newline="") as out:
            csv.writer(out).writerows([rows[0], *(row.values() for row in rows)])
    return file


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "tar"])
@pytest.mark.parametrize("seed", range(2))
def test_each_format_gives_the_labels_that_were_written(tmp_path, seed, kind):
    columns, known = random_labels(seed, is_plain=True)
    with sources.store_of(write(tmp_path, columns, kind), *FLAGS) as store:
        found = {key: store.column(key).tolist() for key in known if key != "split"}
        assert found | {"split": store.splits().tolist()} == known
        assert data.render(store, [])["caption"] == columns["caption"]


def test_a_list_that_is_read_in_several_blocks_gives_the_same(tmp_path):
    columns, known = random_labels(1, is_plain=True)
    file = write(tmp_path, {name: cells * 600 for name, cells in columns.items()}, "csv")
    found = sources.lists(sources.labels_of(file, *FLAGS).samples)
    assert found == {key: x * 600 for key, x in (known | {"caption": columns["caption"]}).items()}


@pytest.mark.parametrize("seed", range(16))
def test_any_spelling_is_read_right_or_refused_with_advice_that_opens_it(tmp_path, seed):
    columns, known = random_labels(seed)
    style = STYLES[seed % len(STYLES)]
    file = write(tmp_path, {style(name.split()): x for name, x in columns.items()}, "csv")

    def readings(words):
        """Return what the source gives under each line of advice, followed to its end.

        The flags that `check` prints must give that too.
        """
        try:
            source = sources.labels_of(file, *words)
        except LoaderError as error:
            pieces = sources.advice(str(error))
            assert pieces and len(words) < 60, error
            return [found for piece in pieces for found in readings(words + piece)]
        kept = sources.labels_of(file, *explain(source, source.samples).flags)
        assert sources.lists(kept.samples) == sources.lists(source.samples)
        return [sources.lists(source.samples)]

    found = readings(FLAGS)
    assert len(found) > 1 or known.items() <= found[0].items()
    assert all(reading["label"] == known["label"] for reading in found)
