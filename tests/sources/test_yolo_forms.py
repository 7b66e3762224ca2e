"""Each form of YOLO's rows gives its own boxes, and says what it leaves unread."""

import numpy as np
import pytest
from loader_server.store.requests import request_for

from loader_server.store.options import Options
from tests.sources.test_boxes import each, images, write
from tests.support import data
from tests.support.sources import confirming, spec_of, table_of


def inside(rng, low, high, count):
    return rng.uniform(low, high, (count, 2))


def box(rng, low, high):
    return [*(low + high) / 2, *(high - low)]


def pose(count, third):
    def row(rng, low, high):
        points = inside(rng, low, high, count)
        return box(rng, low, high) + [x for point in points for x in (*point, *third(rng))]

    return row


def polygon(fewest, most):
    def row(rng, low, high):
        others = inside(rng, low, high, rng.integers(fewest, most + 1) - 2)
        return list(rng.permutation([low, high, *others]).ravel())

    return row


def outlined(rng, low, high):
    return box(rng, low, high) + polygon(4, 12)(rng, low, high)


# Each with its count of points, and whether it is sure without `kpt_shape`.
BODIES = {
    "box": (box, 0, True),
    "oriented": (polygon(4, 4), 0, True),
    "polygon": (polygon(3, 12), 0, True),
    "resampled": (polygon(20, 20), 0, True),
    "17 with flags": (pose(17, lambda rng: [rng.integers(1, 3)]), 17, True),
    "4 with flags": (pose(4, lambda rng: [2]), 4, True),
    "17 with scores": (pose(17, lambda rng: [rng.uniform(0.3, 1)]), 17, True),
    "4 with scores": (pose(4, lambda rng: [rng.uniform(0.3, 1)]), 4, False),
    "5 pairs": (pose(5, lambda rng: []), 5, False),
}
TAILS = {
    "nothing": lambda rng: [],
    "score": lambda rng: [rng.uniform(0.25, 1)],
    "id": lambda rng: [rng.integers(1, 9)],
    "score and id": lambda rng: [rng.uniform(0.25, 1), rng.integers(1, 9)],
}


def read(folder, body, tail, largest=0.4, seed=0):
    """The table of 30 such rows, once its boxes are seen to be right."""
    rng, rows, known = np.random.default_rng(seed), [], []
    for _ in range(30):
        size = rng.uniform(largest / 2, largest, 2)
        low = rng.uniform(0.01, 0.99 - size)
        rows.append(" ".join(f"{x:g}" for x in [0, *body(rng, low, low + size), *tail(rng)]))
        known.append(np.ravel([low, low + size] * np.array([100, 80])))
    images(folder / "images", "a")
    write(folder / "labels/a.txt", rows)
    table = table_of(folder)
    np.testing.assert_allclose(each(table, "box")[0], known, atol=0.02)
    flags = [flag for warning in table.warnings for flag in confirming(warning)]
    settled = table_of(folder, *flags)
    assert not settled.warnings and each(settled, "box") == each(table, "box")
    return table


@pytest.mark.parametrize("largest", [0.03, 0.4])
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("body", BODIES)
def test_a_row_gives_its_box_and_points_whatever_trails_it(tmp_path, body, tail, largest):
    row, count, is_sure = BODIES[body]
    table = read(tmp_path, row, TAILS[tail], largest)
    assert len(each(table, "points")[0][0]) == count
    assert bool(table.warnings) == (tail != "nothing" or not is_sure)


@pytest.mark.parametrize(
    ("body", "tail"),
    [(outlined, TAILS["nothing"]), (box, lambda rng: [rng.uniform(0, 1), rng.uniform(0.25, 1)])],
    ids=["an outline", "an angle and a score"],
)
def test_what_follows_a_box_is_no_polygon(tmp_path, body, tail):
    (warning,) = read(tmp_path, body, tail).warnings
    assert "--assume yolo=box" in warning


def test_a_stated_shape_allows_a_score_and_yields_to_the_flag(tmp_path):
    lines = ["train: images", "kpt_shape: [4, 3]", "flip_idx: [1, 0, 3, 2]"]
    write(tmp_path / "data.yaml", lines)
    table = read(tmp_path, BODIES["4 with scores"][0], TAILS["score"])
    assert "--assume trailing=1" in str(*table.warnings) and len(each(table, "points")[0][0]) == 4
    boxes = table_of(tmp_path, "--assume", "yolo=box")
    assert each(boxes, "box") == each(table, "box") and not boxes.mirror_order


def test_two_rows_on_one_line_are_no_polygon_with_a_score(tmp_path):
    images(tmp_path / "images", "a")
    write(tmp_path / "labels/a.txt", ["0 .5 .5 .5 .5", "0 .2 .2 .1 .1 1 .7 .7 .1 .1"])
    table = table_of(tmp_path)
    assert each(table, "box") == [[[25, 20, 75, 60]]] and not table.warnings
    assert "a.txt:2: images/a.png: a row has 9 numbers" in str(*table.dropped)


def test_what_trails_one_sets_rows_is_not_cut_from_a_set_like_it(tmp_path):
    read(tmp_path / "tracks", polygon(3, 12), TAILS["score and id"])
    plain = read(tmp_path / "plain", polygon(3, 12), TAILS["nothing"])
    data.build(spec_of(tmp_path / "tracks", "--assume", "trailing=2"), tmp_path / "store").close()
    spec = spec_of(tmp_path / "plain", "--like", tmp_path / "store")
    table = request_for(spec, Options()).source.table
    assert each(table, "box") == each(plain, "box") and not table.warnings


def test_a_rare_pose_among_many_boxes_is_no_polygon(tmp_path):
    images(tmp_path / "images", "a")
    plain = "0 .5 .5 .5 .5"
    write(tmp_path / "labels/a.txt", [plain, f"{plain} .3 .5 2 .6 .25 1", *[plain] * 5000])
    table = table_of(tmp_path)
    assert each(table, "points")[0][1] == [[30, 40], [60, 20]]
    assert each(table, "box") == [[[25, 20, 75, 60]] * 5002]
