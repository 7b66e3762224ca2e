"""Further lists are joined to the first, on a path or an id."""

import pytest

from tests.support import packed, sources
from tests.support.sources import advice, labels_of, lists, refusal, write


def joined(folder, **files):
    """Return the words of a command line for these lists, whose lines have ` / ` between them."""
    paths = [write(folder, lines.split(" / "), f"{name}.txt") for name, lines in files.items()]
    return [word for path in paths for word in ("--list", path)][1:]


@pytest.mark.parametrize(
    ("first", "other", "wanted"),
    [
        ("a.jpg 5 / b.jpg 6", "path,hat / b.jpg,0 / ./a.jpg,1", {"attributes": [[1], [0]]}),
        ("a.jpg 5 / b.jpg 6", "id,age / b,30 / a,31", {"values": [[31], [30]]}),
        ("a.jpg 5 / b.jpg 6", "b.jpg 2 / a.jpg 0", {"split": [0, 2]}),
        ("1 a.jpg / 2 b.jpg", "2 6 / 1 5", {}),
        ("id,file_name / 1,a.jpg / 2,b.jpg", "id,image_id,category_id / 1,2,6 / 2,1,5", {}),
    ],
)
def test_lists_are_joined(tmp_path, first, other, wanted):
    samples = labels_of(*joined(tmp_path, first=first, other=other)).samples
    assert lists(samples) == {"label": [5, 6]} | wanted
    assert samples.names.tolist() == ["a.jpg", "b.jpg"]


def test_a_partition_of_0_and_1_is_refused_until_train_is_named(tmp_path):
    words = joined(tmp_path, images="1 a.jpg / 2 b.jpg", labels="2 1 / 1 0", split="1 1 / 2 0")
    found = [lists(labels_of(*words, *x).samples) for x in advice(refusal(labels_of, *words))]
    assert found == [{"label": [0, 1], "split": [1, 0]}, {"label": [0, 1], "split": [0, 2]}]


@pytest.mark.parametrize("other", ["b.jpg", "path,split,n / b.jpg,val,7"])
def test_a_row_is_skipped_if_a_list_that_chooses_samples_lacks_it(tmp_path, other):
    samples = labels_of(*joined(tmp_path, first="a.jpg 5 / b.jpg 6", other=other)).samples
    assert lists(samples)["label"] == [6] and "other.txt" in str(*samples.skipped())


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("a.jpg 7", "as an earlier --list does"),
        ("path,age / a.jpg,3 / a.jpg,4", "other.txt:3: a.jpg is listed twice"),
        ("a.jpg 5 6 30 40", "give this one a header row"),
        ("path,age / c.jpg,3", "name none of the images"),
    ],
)
def test_lists_that_cannot_be_joined_are_refused(tmp_path, other, cause):
    assert cause in refusal(labels_of, *joined(tmp_path, first="a.jpg 5", other=other))


def test_a_list_is_joined_to_each_shard(tmp_path):
    ages = write(tmp_path, ["file,age", *(f"{row:05}.jpg,{row + 20}" for row in range(4))])
    with sources.store_of(packed.shards(tmp_path, 2, 2), "--list", ages) as store:
        assert store.column("values").tolist() == [[20], [21], [22], [23]]
