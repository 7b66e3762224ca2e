"""`AlignToLandmarks` and rounded heatmaps."""

import numpy as np
import pytest

from loader_client import LoaderError, ops
from tests.support import data, richer

ARCFACE = [
    (38.2946, 51.6963),
    (73.5318, 51.5014),
    (56.0252, 71.7366),
    (41.5493, 92.3655),
    (70.7299, 92.2041),
]


def least_squares(points, template):
    x, y, one = *np.transpose(points), np.ones(len(points))
    terms = np.concatenate([np.stack([x, -y, one, 0 * one], 1), np.stack([y, x, 0 * one, one], 1)])
    fit = np.linalg.lstsq(terms, np.transpose(template).ravel(), rcond=None)[0]
    return (terms @ fit).reshape(2, -1).T


@pytest.mark.parametrize("before", [[], [ops.RandomRotation(170)], [ops.RandomHorizontalFlip(1)]])
def test_alignment_is_the_least_squares_similarity(faces, before):
    given = data.render(faces, [*before, ops.CenterCrop(80)])["landmarks"]
    ours = data.render(faces, [*before, ops.AlignToLandmarks("arcface", 112)])
    assert ours["image"].shape[2:] == (112, 112)
    assert np.allclose(
        ours["landmarks"], [least_squares(each, ARCFACE) for each in given], atol=1e-2
    )


def test_arcface_scales_with_the_size_and_a_template_must_fit(faces):
    small, large = (
        data.render(faces, [ops.AlignToLandmarks("arcface", size)]) for size in (112, 224)
    )
    assert np.allclose(small["landmarks"] * 2, large["landmarks"], atol=1e-2)
    with pytest.raises(LoaderError, match="template of 3 points, and the data has 5"):
        data.render(faces, [ops.AlignToLandmarks(ARCFACE[:3], 112)])


def test_alignment_uses_the_labelled_points_alone(tmp_path):
    points = data.FACE * 10 + 40
    sample = {"image": data.picture(0, 90, 90), "landmarks": points}
    samples = [sample | {"labelled": np.arange(5) < count} for count in (3, 1)]
    batch = data.render(richer.store(tmp_path / "s", samples), [ops.AlignToLandmarks(ARCFACE, 112)])
    assert np.allclose(batch["landmarks"][0, :3], least_squares(points[:3], ARCFACE[:3]), atol=1e-2)
    assert np.allclose(batch["affine"][1, :, :2], np.eye(2) * 112 / 90 / 1.25)


def test_a_rounded_heatmap_peaks_at_1_on_the_nearest_pixel(faces):
    batch = data.render(faces, [ops.CropToLandmarks(64), ops.Heatmaps((16, 8), 1.5, rounded=True)])
    nearest = np.floor((batch["landmarks"] + 0.5) * (8 / 64, 16 / 64)).astype(int)
    assert (batch["heatmaps"].max(axis=(2, 3)) == 1).all()
    assert np.array_equal(batch["heatmaps"].reshape(50, 5, -1).argmax(axis=2), nearest @ (1, 8))
