"""A list as a source: its schema, its units and what it watches."""

import json

import numpy as np

from tests.support import sources
from tests.support.sources import labels_of, noise, save, source_of, store_of, write


def test_a_sample_may_have_a_mask_and_a_larger_target(tmp_path):
    save(tmp_path / "a.png", noise(8, 6))
    save(tmp_path / "large.png", noise(24, 18))
    save(tmp_path / "m.png", np.eye(6, 8, dtype=np.uint8))
    file = write(tmp_path, ["image,seg,hr,label", "a.png,m.png,large.png,1"])
    source = source_of(file, "--column", "hr=target_image")
    scales = {field.name: field.scale for field in source.column_map.schema}
    assert scales == {"image": 1, "target_image": 3, "label": 0, "mask": 1}
    assert bytes(file) in source.watch.versions()


def test_a_row_of_units_is_refused_until_a_flag_says_what_to_do(tmp_path):
    sources.images(tmp_path, "a.png")
    for unit, expected in ("%", [[50, 20]]), ("(mm)", [[50, 25]]):
        file = write(tmp_path, ["file,nose_x,nose_y", f",{unit},{unit}", "a.png,50,25"])
        flags = sources.advice(sources.refusal(labels_of, file))[0]
        assert store_of(file, *flags).column("landmarks")[0].tolist() == expected


def test_a_point_that_is_null_is_missing(tmp_path):
    line = json.dumps({"file": "a.png", "keypoints": [[30, 40], None, [20, 25]]})
    samples = labels_of(write(tmp_path, [line], "a.jsonl")).samples
    assert samples.columns["labelled"].tolist() == [[True, False, True]]
