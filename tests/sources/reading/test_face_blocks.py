"""RetinaFace's and WIDER FACE's blocks give each image its faces."""

import numpy as np
import pytest

from loader_server.sources.reading.rows import Request
from loader_server.sources.shards.stream import read_list
from tests.sources.reading.test_folder_layouts import cells


def read(folder, text, format_name):
    (folder / "a").write_text(text)
    rows = read_list(Request(str(folder / "a"), str(folder)))
    assert rows.format == format_name
    return rows


@pytest.mark.parametrize(("between", "mark"), [" .", ",.", "\t.", ";,", " ,"])
def test_retinaface_has_boxes_and_points(tmp_path, between, mark):
    face = ("1 2 3 4" + " 5.5 6 0.0" * 4 + " -1 -1 -1 0.9").replace(".", mark).replace(" ", between)
    rows = read(tmp_path, f"# a b.jpg\n{face}\n1 2\n# c.jpg\n# d.jpg\n5 6 7 8", "retinaface")
    (first,), none, (last,) = rows.table["objects"].to_pylist()
    assert cells(rows, "image") == ["a b.jpg", "c.jpg", "d.jpg"] and not none
    assert (first["box"], last["box"]) == ([1, 2, 4, 6], [5, 6, 12, 14])
    np.testing.assert_equal(first["points"], [5.5, 6] * 4 + [np.nan] * 2)
    assert [problem.line for problem in rows.dropped] == [3]


def test_wider_has_crowds_empty_images_and_counts(tmp_path):
    blocks = "a.jpg\n2\n1 2 3 4 0 0 0 1 0 0\nx\n", "b.jpg\n0\n0 0 0 0 0 0 0 0 0 0\n", "c.jpg\n1\n"
    rows = read(tmp_path, "".join(blocks), "wider")
    (face,), *others = rows.table["objects"].to_pylist()
    assert (face["box"], face["crowd"], others) == ([1, 2, 4, 6], True, [[], []])
    assert list(rows.faults) == [2] and [problem.line for problem in rows.dropped] == [4]
