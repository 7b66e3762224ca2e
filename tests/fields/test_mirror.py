"""Mirror pairs come from the flag, from the points' names, or from a table that fits."""

import numpy as np
import pytest

from loader_client import LoaderError, ops
from loader_server.fields import mirror
from tests.support import data, sources


def scheme_for(shape, flag=None, names=()):
    points = shape * 20 + np.random.default_rng(0).normal(100, 1, (60, *shape.shape))
    return mirror.choose(flag, points.astype(np.float32), np.ones(points.shape[:2], bool), names)


def test_a_table_must_fit_the_mean_shape_unless_the_flag_names_it():
    assert scheme_for(data.FACE).scheme == "celeba5"
    assert scheme_for(np.array([[2, -1], [1, -1], [-2, -1], [-1, -1], [0, 1]])).scheme == "dlib5"
    assert scheme_for(data.FACE[[2, 0, 3, 4, 1]]).order is None
    assert scheme_for(data.FACE, "dlib5") == mirror.Mirror("dlib5", [2, 3, 0, 1, 4])
    assert scheme_for(data.FACE, "none").order == [0, 1, 2, 3, 4]


def test_names_give_the_pairs_unless_some_hide_one():
    assert scheme_for(data.FACE[:3], names=["Left paw", "tail", "Right paw"]).order == [2, 1, 0]
    names = ["left_eye", "right_eye", "nose", "mouth_1", "mouth_2"]
    assert scheme_for(data.FACE, names=names).scheme == "celeba5"
    assert scheme_for(data.FACE[[0, 1, 3, 4]], names=names[:2] + names[3:]).order is None


def test_a_real_scheme_in_another_order_is_not_trusted(shared):
    points = sources.labels_of(shared / "faces/train.txt").samples.columns["landmarks"]
    labelled = np.ones(points.shape[:2], bool)
    order = [*range(36), *np.roll(range(42, 48), 3), *range(36, 42), *range(48, 68)]
    assert mirror.choose(None, points, labelled, []).scheme == "ibug68"
    assert mirror.choose(None, points[:, order], labelled, []).order is None


@pytest.mark.parametrize(
    "text",
    ["0 4\n1\t3", "\ufeff# eyes\r\n0,4\r\n,\r\n1;3\r\n", "0 - 4\n[3, 1],\n4-0", '"0","4"\n1 3'],
)
def test_a_file_gives_its_pairs(tmp_path, text):
    (tmp_path / "pairs").write_bytes(text.encode())
    assert scheme_for(data.FACE, str(tmp_path / "pairs")).order == [4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"0 1\n1 2", ":2: a point is in another"),
        *((line, ":1: .* 0 to 4") for line in (b"0 5", b"-1 2", b"0.1", b"0 1 2", b"12")),
        ("0 1".encode("utf-16"), "is no file of UTF-8 text"),
    ],
)
def test_a_bad_file_of_pairs_is_named(tmp_path, content, words):
    (tmp_path / "pairs").write_bytes(content)
    with pytest.raises(LoaderError, match=words):
        scheme_for(data.FACE, str(tmp_path / "pairs"))


def test_a_mirror_without_known_pairs_is_refused(tmp_path):
    data.save(tmp_path / "a.png", data.picture(0, 50, 50))
    store = data.build(data.listing(tmp_path, ["a.png 10 12 30 11 20 30"]))
    with pytest.raises(LoaderError, match="which of the 3 landmarks swap.* --landmark-scheme"):
        data.render(store, [ops.RandomHorizontalFlip()])
