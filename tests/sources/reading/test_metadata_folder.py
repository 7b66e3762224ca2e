"""Hugging Face's image folders are read as `datasets` reads them."""

import os
import random

import datasets
import pandas as pd
import pytest

from loader_client import LoaderError
from tests.sources.reading.test_folder_layouts import cells, lay_out, read, waived
from tests.support import sources

SPLIT_FOLDERS = {
    "train": ["train", "training", "data/train", "my-train_2"],
    "val": ["val", "validation", "data/dev", "valid2017"],
    "test": ["test", "eval", "data/testing"],
}


def write_metadata(folder, records, ending):
    lay_out(folder, " ".join(v for row in records for k, v in row.items() if "file_name" in k))
    frame, file = pd.DataFrame(records), folder / f"metadata.{ending}"
    if ending == "jsonl":
        frame.to_json(file, orient="records", lines=True)
    else:
        getattr(frame, f"to_{ending}")(file, index=False)


@pytest.mark.parametrize("seed", [0, 5, 7])
def test_random_layouts_agree_with_datasets(tmp_path, seed):
    rng, folder = random.Random(seed), tmp_path / "set"
    splits = rng.sample(list(SPLIT_FOLDERS), rng.randint(0, 3))
    for top in [rng.choice(SPLIT_FOLDERS[split]) for split in splits] or [""]:
        for inner in rng.sample(["", "a", "b/c"], rng.randint(1, 2)):
            records = [
                {
                    "file_name": f"{rng.choice(['', 'cat/', 'é/x/'])}{rng.getrandbits(30)}.png",
                    "mask_file_name": f"masks/{rng.getrandbits(30)}.png",
                    "text": f'A "thing", number {rng.random()}',
                }
                for _ in range(rng.randint(1, 4))
            ]
            write_metadata(folder / top / inner, records, ("jsonl", "csv", "parquet")[seed % 3])
    loaded = datasets.load_dataset("imagefolder", data_dir=str(folder), cache_dir=str(tmp_path))
    theirs = [
        (
            *(os.path.relpath(row[key]["path"], folder) for key in ("image", "mask")),
            row["text"],
            split.replace("validation", "val"),
        )
        for split, part in loaded.items()
        for row in part.data.to_pylist()
    ]
    rows = read(folder)
    columns = [cells(rows, name) for name in ("file_name", "mask_file_name", "text")]
    ours = zip(*columns, cells(rows, "split") or ["train"] * len(rows), strict=True)
    assert sorted(ours) == sorted(theirs) and not rows.remarks


def test_metadata_above_the_splits_gives_each_image_its_folders_split(tmp_path):
    records = [{"file_name": f"{split}/a.png", "label": 1} for split in ("test", "train")]
    write_metadata(tmp_path, records, "csv")
    assert cells(read(tmp_path), "split") == ["test", "train"]


def test_what_the_metadata_does_not_name_is_told_of(tmp_path):
    write_metadata(tmp_path, [{"file_name": "a.png"}], "jsonl")
    assert "b.png" in read(lay_out(tmp_path, "b.png")).remarks[0]
    assert len(waived(lay_out(tmp_path, "boxes.json"), "boxes.json")) == 1


@pytest.mark.parametrize("file", ["metadata.csv", "cat/metadata.csv"])
def test_other_metadata_beside_class_folders_is_refused(tmp_path, file):
    lay_out(tmp_path, "cat/a.png dog/b.png", {file: "image,age\na.png,3\n"})
    assert cells(waived(tmp_path, "metadata.csv may hold labels"), "label") == ["cat", "dog"]


def test_damaged_parquet_is_refused(tmp_path):
    with pytest.raises(LoaderError, match="metadata.parquet"):
        read(lay_out(tmp_path, "a.png", {"metadata.parquet": "PAR1"}))


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_its_texts_are_in_each_batch_beside_its_labels(tmp_path, ending):
    records = [{"file_name": f"{x}.png", "label": x, "artist": f"Ann {x}"} for x in range(2)]
    write_metadata(tmp_path / "train", records, ending)
    sources.images(tmp_path / "train", "0.png 1.png")
    opened = sources.source_of(tmp_path)
    wanted = {"label": [0, 1], "split": [0, 0], "artist": ["Ann 0", "Ann 1"]}
    assert sources.lists(opened.samples) == wanted
    assert not any(field.is_optional for field in opened.column_map.schema)


def test_a_lone_text_is_no_class_and_a_conditioning_image_is_the_target(tmp_path):
    records = [{"file_name": f"{x}.png", "kind": "yes"} for x in range(2)]
    write_metadata(tmp_path, records, "jsonl")
    assert sources.lists(sources.source_of(tmp_path).samples) == {"kind": ["yes", "yes"]}
    write_metadata(tmp_path, [x | {"conditioning_file_name": "0.png"} for x in records], "jsonl")
    sources.images(tmp_path, "0.png 1.png")
    assert list(sources.source_of(tmp_path).samples.paths) == ["image", "target_image"]


def test_a_format_whose_metadata_is_missing_is_refused(tmp_path):
    message = sources.refusal(sources.source_of, lay_out(tmp_path, "a.png"), "--format", "csv")
    assert "no metadata.csv" in message


def test_a_header_of_any_spelling_keeps_the_splits(tmp_path):
    contents = {f"{x}/metadata.csv": "File Name,text\na.png,A boat\n" for x in ("test", "train")}
    rows = read(lay_out(tmp_path, "test/a.png train/a.png", contents))
    assert cells(rows, "File Name") == ["test/a.png", "train/a.png"]
    assert cells(rows, "split") == ["test", "train"]
