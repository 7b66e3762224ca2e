"""`--like`: a validation list is read as its training list was."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from loader_client import ops
from loader_server.sources import opening
from loader_server.storage.watch import Watch
from tests.support import data, sources
from tests.support.sources import advice, labels_of, lists, refusal, source_of, write

TRAIN = ["path,label,hat,count,visit,note", "a.jpg,cat,0,0,20240001,x", "b.jpg,dog,1,5,20240003,y"]


def liking(folder, train, val):
    return write(folder, val, "val.csv"), "--like", write(folder, train)


@pytest.mark.parametrize("seed", range(4))
def test_any_part_of_a_list_in_any_order_reads_as_it_did_in_the_whole(tmp_path, seed):
    rng = random.Random(seed)
    draws = {
        "label": lambda: rng.choice(["ant", "bee", "cat", "7"]),
        "hat": lambda: rng.randrange(2),
        "smile": lambda: rng.choice([-1, 1]),
        "count": lambda: rng.randrange(3),
        "age": lambda: rng.choice([1, 30.5]),
        "visit": lambda: rng.choice([1, 2**40 + 1]),
        "words": lambda: rng.choice(["12", "a b", "c", "d", "e"]),
        "kinds": lambda: "|".join(rng.sample(["sea lion", "rain", "road"], rng.randrange(3))),
    }
    columns = {name: draws[name] for name in ["kinds", *rng.sample(list(draws)[:-1], 5)]}
    columns |= dict.fromkeys(["eye_x", "eye_y", "ear_x", "ear_y"], lambda: rng.randrange(1, 80))
    rows = [{"path": "a.png"} | {x: draw() for x, draw in columns.items()} for _ in range(30)]

    def saved(rows, name, spell):
        names = rng.sample(list(rows[0]), len(rows[0]))
        lines = [",".join(str(row[name]) for name in names) for row in rows]
        return write(tmp_path, [",".join(map(spell, names)), *lines], name)

    sources.images(tmp_path, "a.png")
    train, chosen = saved(rows, "train.csv", str), rng.sample(range(30), rng.choice([1, 2, 5]))
    val = saved([rows[row] for row in chosen], "val.csv", str)
    tags = ["--column", "kinds=tags"]
    if seed % 2:
        with sources.store_of(train, *tags) as store:
            part = source_of(val, "--like", store.folder).samples
    else:
        part = source_of(val, "--like", train, *tags).samples
    whole = source_of(train, *tags).samples
    assert lists(part) == lists(whole.select(np.array(chosen)))
    assert part.item_names == whole.item_names


def test_a_class_or_a_tag_that_the_other_never_had_is_a_bad_sample(tmp_path):
    train = ["path,label,t", "a.jpg,cat,rain road", "b.jpg,dog,"]
    val = ["PATH,LABEL,T", "a.jpg,dog,road", "b.jpg,yak,", "c.jpg,cat,fog"]
    samples = labels_of(*liking(tmp_path, train, val), "--column", "t=tags").samples
    assert lists(samples) == {"label": [1], "attributes": [[0, 1]]}
    assert [problem.cause for problem in samples.skipped()] == ["unknown class", "unknown tag"]


@pytest.mark.parametrize(
    ("val", "cause"),
    [
        (["path,label,count,visit", "a.jpg,dog,1,1"], "lacks attributes"),
        (["path,label,hat,visit", "a.jpg,dog,1,1"], "lacks count"),
        (["path,hat,count,visit", "a.jpg,1,1,1"], "lacks label"),
        (["path,label,hat,count,visit,age", "a.jpg,dog,1,1,1,3"], "age is not in the data"),
        (["path,label,hat,count,visit", "a.jpg,dog,2,1,1"], "hat holds other numbers"),
    ],
)
def test_other_columns_are_refused_with_a_flag_that_works(tmp_path, val, cause):
    message = refusal(labels_of, *(words := liking(tmp_path, TRAIN, val)))
    (flags,) = advice(message)
    assert cause in message and lists(labels_of(*words, *flags).samples)["visit"] == [1]


def test_a_lacking_point_is_named_and_can_be_waived(tmp_path):
    train = ["file,ear_x,ear_y,paw_x,paw_y", "a.jpg,5,6,7,8"]
    words = liking(tmp_path, train, ["file,paw_x,paw_y", "a.jpg,3,4"])
    (flags,) = advice(message := refusal(labels_of, *words, "--column", "file=image"))
    assert "lacks ear" in message
    assert lists(labels_of(*words, *flags).samples) == {"landmarks": [[[3, 4]]]}


def test_a_schema_without_roles_is_enough(tmp_path):
    train = write(tmp_path, ["path,label,b,a", "a.jpg,cat,2,3", "b.jpg,dog,2,3"])
    spec = sources.spec_of(write(tmp_path, ["path,a,b,class", "a.jpg,0,1,dog"], "val.csv"))
    like = replace(opening.reading_of_list(str(train), spec, "auto", Watch()), roles={})
    samples = opening.read_labels(spec, Watch(), like).samples
    assert lists(samples) == {"label": [1], "values": [[1, 0]]}


@pytest.mark.parametrize(
    ("train", "val", "wanted"),
    [
        (["a.jpg 0.5", "b.jpg 2.5"], ["a.jpg 1"], {"values": [[1]]}),
        (["a.jpg 1", "b.jpg 10", "c.jpg x", "d.jpg y", "e.jpg z"], ["a.jpg 10"], {"label": [1]}),
        (["a.jpg 5 9 7 3 4 8"], ["a.jpg 3 1 1 3 4 4"], {"landmarks": [[[3, 1], [1, 3], [4, 4]]]}),
        (
            ["file,class_id,class_name", "a.png,0,cat", "b.png,1,dog"],
            ["file,class_id,class_name", "a.png,1,cat", "b.png,0,dog"],
            {"label": [0, 1]},
        ),
    ],
)
def test_the_other_s_layout_and_names_count(tmp_path, train, val, wanted):
    assert lists(labels_of(*liking(tmp_path, train, val)).samples) == wanted


def test_another_count_of_points_is_refused(tmp_path):
    words = liking(tmp_path, ["a.jpg 5 9 7 3 4 8"], ["a.jpg 3 4"])
    assert "has 1 landmarks, and the data of --like has 3" in refusal(labels_of, *words)


def test_a_store_passes_its_assumptions_on(tmp_path):
    sources.images(tmp_path, "a.png")
    val, _, train = liking(tmp_path, *[["file,bbox", 'a.png,"[10, 20, 30, 40]"']] * 2)
    with sources.store_of(train, "--assume", "box=xywh") as store:
        assert lists(labels_of(val, "--like", store.folder).samples) == {"box": [[10, 20, 40, 60]]}


def test_a_folder_gets_the_other_s_class_numbers(tmp_path):
    sources.images(tmp_path, "train/1/a.png train/10/a.png train/2/a.png val/2/a.png val/7/a.png")
    samples = labels_of(tmp_path / "val", "--like", tmp_path / "train").samples
    assert lists(samples) == {"label": [2]} and samples.skipped()[0].cause == "unknown class"


def test_numbered_classes_are_as_many_without_the_highest(tmp_path):
    sources.images(tmp_path, "a.png", 8, 8)
    words = liking(tmp_path, ["a.png 0", "a.png 1", "a.png 2"], ["a.png 0", "a.png 1"])
    with sources.store_of(*words) as store:
        assert data.render(store, [ops.MixUp()])["label"].shape == (2, 3)
