"""Heatmaps as the papers make them, and the forms and the visibility of boxes."""

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision.ops import box_convert
from torchvision.transforms import v2

from loader_client import LoaderError, ops
from tests.support import data, painted, richer, stepping

POINTS = [(0, 0), (17.9, 30.2), (18, 30), (101.3, 77.7), (191, 255), (-3.5, 100), (-9, -7)]
POINTS += [(-30, 50), (-34.5, 50), (214, 50), (219, 50), (50, 60)]
# These are the results of HRNet's `generate_target` (6f69e46) and of mmpose's `UDPHeatmap.encode`
# (759b39c) for those points, of which the last has no label, from 192 x 256 to 48 x 64. Each is a
# map's peak as x, y and value, and then its sum and its weight.
NONE = (0, 0, 0, 0, 0)
THEIRS = {
    ("msra", 2): [
        *[(0, 0, 1, 9.024, 1), (4, 8, 1, 24.806, 1), (5, 8, 1, 25.026, 1), (25, 19, 1, 25.081, 1)],
        *[(47, 63, 0.7788, 4.016, 1), (0, 25, 1, 15.045, 1), (0, 0, 0.7788, 4.016, 1)],
        *[(0, 0, 0, 0, 1), *[NONE] * 4],
    ],
    ("msra", 1.5): [
        *[(1, 1, 1, 9.909, 1), (5, 8, 1, 13.996, 1), (5, 8, 1, 14.103, 1), (25, 19, 1, 14.103, 1)],
        *[(47, 63, 0.6412, 1.903, 1), (1, 25, 1, 11.822, 1), (0, 0, 1, 5.509, 1), *[NONE] * 5],
    ],
    ("udp", 2): [
        *[(0, 0, 1, 9.024, 1), (4, 7, 0.954, 24.907, 1), (4, 7, 0.9567, 24.913, 1)],
        *[(25, 19, 0.9945, 25.08, 1), (47, 63, 1, 9.024, 1), (0, 25, 0.9016, 10.731, 1)],
        *[(0, 0, 0.3727, 1.296, 1), (0, 12, 0.0011, 0.006, 1), (0, 0, 0, 0, 1)],
        *[(47, 12, 0.018, 0.091, 1), NONE, NONE],
    ],
}


@pytest.mark.parametrize("steps", [[], [A.Blur(p=0)]])
@pytest.mark.parametrize(("convention", "sigma"), THEIRS)
def test_heatmaps_are_those_of_the_papers_code(tmp_path, convention, sigma, steps):
    sample = {
        "image": data.picture(0, 192, 256),
        "landmarks": POINTS,
        "labelled": np.arange(12) < 11,
    }
    assumed = ["coordinates=pixels", "zeros=points"]
    store = richer.store(tmp_path, [sample], landmark_scheme="none", assume=assumed)
    chain = [*steps, ops.NormalizeLandmarks(), ops.Heatmaps((64, 48), sigma, convention=convention)]
    batch = (stepping.render if steps else data.render)(store, chain)
    ours = [
        (*divmod(heatmap.argmax(), 48)[::-1], heatmap.max(), heatmap.sum(), weight)
        for heatmap, weight in zip(batch["heatmaps"][0], batch["heatmap_weights"][0], strict=True)
    ]
    assert np.allclose(ours, THEIRS[convention, sigma], atol=6e-4)
    assert batch["heatmap_weights"].dtype == np.float32


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    return painted.store(tmp_path_factory.mktemp("forms"))


@pytest.mark.parametrize("steps", [[], [A.Blur(p=0)]])
@pytest.mark.parametrize("form", ["XYXY", "xywh", "CXCYWH"])
def test_boxes_are_converted_and_normalised_without_the_padding(boxes, form, steps):
    geometry = [ops.RandomShortestSize((40, 50, 60)), ops.PadToBatch()]
    plain = data.render(boxes, geometry)
    chain = [ops.NormalizeBoxes(), *geometry, *steps, ops.ConvertBoundingBoxFormat(form)]
    ours = (stepping.render if steps else data.render)(boxes, chain, fields=["boxes"])["boxes"]
    wanted = box_convert(torch.from_numpy(plain["boxes"]), "xyxy", form.lower()).numpy()
    assert np.allclose(ours, wanted / np.tile(plain["image_size"][:, None, ::-1], 2), atol=1e-6)


def test_a_single_box_is_converted_too(tmp_path):
    store = richer.store(tmp_path, [{"image": data.picture(0, 40, 20), "box": [4, 2, 12, 18]}])
    chain = [ops.ConvertBoundingBoxFormat("CXCYWH"), ops.NormalizeBoxes()]
    assert np.allclose(data.render(store, chain)["box"], [[0.2, 0.5, 0.2, 0.8]])


def test_torchvisions_conversion_is_native_unless_the_users_code_follows(boxes):
    convert, resize = v2.ConvertBoundingBoxFormat("XYWH"), v2.Resize((32, 32))
    wanted = data.render(boxes, [ops.Resize((32, 32)), ops.ConvertBoundingBoxFormat("XYWH")])
    ours = data.render(boxes, stepping.as_ops([convert, resize]))
    late = stepping.render(boxes, [ops.Python(resize), convert, v2.ToImage()])
    assert all(np.allclose(each["boxes"], wanted["boxes"], atol=1e-4) for each in (ours, late))
    back = stepping.as_ops([convert, resize, v2.ConvertBoundingBoxFormat("XYXY")])
    assert np.array_equal(*(data.render(boxes, x)["boxes"] for x in (back, back[1:2])))
    with pytest.raises(LoaderError, match="Write ConvertBoundingBoxFormat after it"):
        stepping.as_ops([convert, ops.Python(resize)])


@pytest.mark.parametrize(
    ("least", "left"), [(0, [0, 1, 2]), (0.1, [0, 1]), (0.5, [0, 1]), (0.51, [0]), (1, [0])]
)
def test_a_box_of_which_too_little_is_left_is_dropped(tmp_path, least, left):
    corners = [[30, 30, 40, 40], [10, 30, 30, 40], [0, 0, 25, 25]]
    sample = {"image": data.picture(0, 80, 80), "boxes": corners, "box_labels": [0, 1, 2]}
    chain = [ops.CenterCrop(40), ops.Resize(99), ops.Pad(30)]
    chain.append(ops.SanitizeBoundingBoxes(min_visibility=least))
    assert data.render(richer.store(tmp_path, [sample]), chain)["box_labels"].tolist() == [left]


def test_no_visibility_is_guessed_after_a_python_step(boxes):
    with pytest.raises(LoaderError, match="min_visibility before the first step"):
        stepping.render(boxes, [A.CenterCrop(9, 9), ops.SanitizeBoundingBoxes(min_visibility=0.1)])
