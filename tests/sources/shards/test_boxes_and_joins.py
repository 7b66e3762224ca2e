"""Shards have any number of boxes and take joined lists. Parquet without files is a list."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader_server.sources.shards import stream
from tests.support import data, packed
from tests.support.sources import dataset_store, refusal, store_of, write

COUNT = 12


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(stream, "_MOST_ROWS", 4)


def random_objects(seed):
    """Return each sample's boxes as corners, with their classes."""
    rng = random.Random(seed)

    def box():
        return [float(rng.randrange(low, low + 10)) for low in (1, 1, 15, 15)]

    counts = [rng.choice([0, 1, 2, 7]) for _ in range(COUNT - 1)]
    return [
        {"bbox": [box() for _ in range(n)], "category": [rng.randrange(5) for _ in range(n)]}
        for n in [3, *counts]
    ]


def dataset_with(objects, as_structs=False):
    import datasets

    rows = packed.dataset(COUNT).remove_columns("label")
    kinds = {"bbox": datasets.List(datasets.Value("float32"), 4)}
    kinds["category"] = datasets.ClassLabel(names=packed.CLASSES)
    feature = {name: datasets.List(kind) for name, kind in kinds.items()}
    if as_structs:
        feature = datasets.List(kinds)
        objects = [
            [dict(zip(x, y, strict=True)) for y in zip(*x.values(), strict=True)] for x in objects
        ]
    features = datasets.Features({"image": datasets.Image(), "objects": feature})
    cells = {"image": rows.data["image"].to_pylist(), "objects": objects}
    return datasets.Dataset.from_dict(cells, features)


def objects_in(batch):
    """Return the objects of a batch of one sample."""
    boxes, labels = batch["boxes"][0], batch["box_labels"][0]
    return {"bbox": boxes[labels >= 0].tolist(), "category": labels[labels >= 0].tolist()}


def served(store):
    """Return the objects of each sample, at its own size."""
    return [objects_in(data.render(store, [], [row])) for row in range(len(store))]


@pytest.mark.parametrize("way", ["tar", "lists", "structs"])
def test_random_boxes_come_back_from_shards(tmp_path, way):
    objects = random_objects(way)
    for part in range(2):
        if way == "tar":
            samples = [
                {"__key__": str(row), "jpg": packed.photo(row), "json": {"objects": objects[row]}}
                for row in range(6 * part, 6 * part + 6)
            ]
            packed.shard(tmp_path / f"{part}.tar", samples)
        else:
            rows = dataset_with(objects, way == "structs").shard(2, part)
            packed.parquet(tmp_path / f"{part}.parquet", rows)
    with store_of(tmp_path / "?.*", "--assume", "box=xyxy") as store:
        assert served(store) == objects
        assert way == "tar" or list(store.schema.get("boxes").names) == packed.CLASSES


def test_a_dataset_gives_the_objects_that_it_gives_itself():
    rows = dataset_with(random_objects(2))
    with dataset_store(rows, "--assume", "box=xyxy") as store:
        assert served(store) == [row["objects"] for row in rows]


def test_per_image_is_refused_for_shards_with_a_box_in_each_row(tmp_path):
    rows = packed.dataset(2, bbox_xyxy=[[1.0, 2, 9, 9]] * 2)
    file = packed.parquet(tmp_path / "a.parquet", rows)
    assert "shards need a list of each image's boxes" in refusal(store_of, file, "--per-image")
    with store_of(file) as store:
        assert store.column("box").tolist() == [[1, 2, 9, 9]] * 2


def photos_in_shards(folder, ending):
    for part in range(2):
        if ending == "tar":
            members = {f"{row:05}.jpg": packed.photo(row) for row in range(6 * part, 6 * part + 6)}
            packed.archive(folder / f"part-{part}.tar", members)
        else:
            rows = packed.dataset(6, 6 * part).remove_columns("label")
            packed.parquet(folder / f"part-{part}.parquet", rows)
    return folder / f"part-*.{ending}"


@pytest.mark.parametrize(
    ("ending", "listed"), [("tar", "csv"), ("parquet", "csv"), ("tar", "parquet")]
)
def test_a_joined_list_labels_the_samples_and_follows_an_edit(tmp_path, ending, listed):
    source, file = photos_in_shards(tmp_path, ending), tmp_path / f"labels.{listed}"
    rows = random.Random(0).sample(range(COUNT), COUNT - 1)
    labels = {f"{row:05}.jpg": packed.CLASSES[row % 5] for row in rows}
    for edit in ({}, {"00009.jpg": "ant"}):
        labels |= edit
        if listed == "csv":
            write(tmp_path, ["file,label", *map(",".join, labels.items())], file.name)
        else:
            pq.write_table(pa.table({"file": list(labels), "label": list(labels.values())}), file)
        with store_of(source, "--list", file) as store:
            names = store.schema.get("label").names
            numbers = enumerate(store.column("label"))
            found = {store.name_of(row): names[x] for row, x in numbers if x >= 0}
            assert found == labels and store.blanks_in("label").sum() == COUNT - len(labels)


def test_coco_is_joined_to_tars(tmp_path):
    objects = random_objects(3)
    annotations = [
        {"image_id": row, "category_id": label, "bbox": [x, y, right - x, bottom - y]}
        for row, found in enumerate(objects)
        for (x, y, right, bottom), label in zip(*found.values(), strict=True)
    ]
    images = [{"id": row, "file_name": f"{row:05}.jpg"} for row in range(COUNT)]
    categories = [{"id": number, "name": name} for number, name in enumerate(packed.CLASSES)]
    document = {"images": images[::-1], "annotations": annotations, "categories": categories}
    file = write(tmp_path, [json.dumps(document)], "coco.json")
    with store_of(photos_in_shards(tmp_path, "tar"), "--list", file, "--per-image") as store:
        assert served(store) == objects
    with store_of(tmp_path / "*.tar", "--list", file) as store:
        assert served(store) == objects


def test_parquet_of_paths_is_the_list_that_it_holds(tmp_path):
    with store_of(packed.files(tmp_path / "files", COUNT)) as store:
        wanted = data.render(store, data.PHOTO_OPS)
    for split, rows in (("train", range(9)), ("val", range(9, COUNT))):
        cells = {"path": [f"{row:05}.jpg" for row in rows], "label": [row % 5 for row in rows]}
        pq.write_table(pa.table(cells), tmp_path / f"{split}.parquet")
    assert "--root" in refusal(store_of, tmp_path / "*.parquet")
    with store_of(tmp_path / "*.parquet", "--root", tmp_path / "files") as store:
        found = data.render(store, data.PHOTO_OPS)
        assert store.splits().tolist() == [0] * 9 + [1] * 3
    assert all((found[key] == wanted[key]).all() for key in ("image", "label"))


def test_parquet_of_paths_may_have_a_row_for_each_box(tmp_path):
    objects = [found for found in random_objects(4) if found["bbox"]]
    packed.files(tmp_path, len(objects))
    rows = [
        {"path": f"{row:05}.jpg", "bbox": box, "label": label}
        for row, found in enumerate(objects)
        for box, label in zip(*found.values(), strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "a.parquet")
    with store_of(file, "--per-image", "--assume", "box=xyxy") as store:
        assert served(store) == objects
