"""Lists of boxes follow their paint through every op, and through a mosaic."""

import numpy as np
import pytest

from loader_client import LoaderError, ops
from loader_server.store.folder import open_store
from tests.support import data, painted, richer

NEAREST = {"interpolation": "nearest"}
LEVELS = {"dtype": "uint8", "channels_last": True}
COUNT = 20


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with open_store(
        painted.store(tmp_path_factory.mktemp("boxes") / "store", COUNT, True)
    ) as opened:
        yield opened


def upright_op(rng):
    side = int(rng.integers(40, 90))
    return rng.choice(
        [
            ops.Resize(side, **NEAREST),
            ops.RandomResize(40, 100, **NEAREST),
            ops.RandomResizedCrop(side, (0.3, 1), **NEAREST),
            ops.RandomCrop(side, padding=4, pad_if_needed=True),
            ops.CenterCrop(side),
            ops.Pad((3, 9, 0, 5)),
            ops.Letterbox(side),
            ops.RandomHorizontalFlip(),
            ops.RandomVerticalFlip(),
            ops.RandomAffine(0, (0.3, 0.3), (0.6, 1.5)),
            ops.RandomZoomOut(side_range=(1, 2)),
            ops.ScaleJitter((80, 70), (0.7, 1.5), **NEAREST),
            ops.RandomShortestSize([50, 64], 90, **NEAREST),
            ops.RandomApply([ops.RandomRotation((90, 90), expand=True)]),
        ]
    )


def chain_of(seed, rotates=False, start=()):
    rng = np.random.default_rng(seed)
    chain = [upright_op(rng) for _ in range(rng.integers(1, 5))]
    if rotates:
        chain.insert(rng.integers(len(chain) + 1), ops.RandomAffine(180, shear=10))
    ends = [ops.PadToBatch(8)], [ops.Resize((64, 80), **NEAREST)]
    return [*start, ops.RandomAffine(0, **NEAREST), *chain, *ends[seed % 2]]


def mosaics(store, chain, seed=0, indices=range(COUNT), **spec):
    """Each has four different samples."""
    indices = np.array(indices)
    maker, partners = (
        data.renderer(store, chain, len(indices), **LEVELS | spec),
        indices[:, None] + (3, 7, 11),
    )
    return data.rendered(maker, maker.prepare(seed, 0, indices, indices, partners % COUNT))


def checked(batch, **options):
    return sum(
        painted.check(
            image, painted.boxes_of(batch, at), within=batch["drift"][at] + 0.5, **options
        )
        for at, image in enumerate(batch["image"])
    )


@pytest.mark.parametrize("seed", range(30))
def test_without_a_rotation_each_box_hugs_its_paint(store, seed):
    batch = data.render(store, chain_of(seed), seed=seed, **LEVELS)
    assert checked(batch) > 0
    assert batch["boxes"].shape[1] == (batch["box_labels"] >= 0).sum(axis=1).max()


@pytest.mark.parametrize("seed", range(15))
def test_with_a_rotation_each_box_holds_its_paint(store, seed):
    assert checked(data.render(store, chain_of(seed, True), seed=seed, **LEVELS), hugs=False) > 0


@pytest.mark.parametrize("seed", range(20))
def test_a_mosaics_boxes_hug_or_hold_their_paint(store, seed):
    rotates = seed % 4 > 1
    chain = chain_of(seed, rotates, [ops.Mosaic((60, 70), p=0.8, fill=0)])
    assert checked(mosaics(store, chain, seed), hugs=not rotates) > 0


@pytest.mark.parametrize("seed", range(5))
def test_points_stay_on_their_box_and_swap_in_a_mirror(store, seed):
    flips = [ops.RandomHorizontalFlip(), ops.RandomAffine(10, (0.2, 0.2), **NEAREST)]
    batch = mosaics(store, [ops.Mosaic(100), *flips, ops.CenterCrop(130)], seed)
    points, visible = batch["box_landmarks"], batch["box_visible"]
    assert 0.2 < visible[batch["box_labels"] >= 0].mean() < 0.95
    for at, box, point in zip(*visible.nonzero(), strict=True):
        x, y = np.rint(points[at, box, point]).astype(int).clip(0, 129)
        assert tuple(batch["image"][at, y, x]) == painted.colour_of(batch["box_labels"][at, box])
    assert (points[..., 0, 0] <= points[..., 1, 0]).all()
    assert not visible[batch["box_labels"] < 0].any()


def test_a_mosaic_is_four_fitted_images_that_meet_in_its_middle_half(tmp_path):
    greys, sizes = [10, 20, 30, 40], [(30, 60), (80, 40), (50, 50), (20, 20)]
    samples = [
        {
            "image": np.full((*size, 3), grey, np.uint8),
            "mask": np.full(size, grey, np.uint8),
            "label": grey,
        }
        for grey, size in zip(greys, sizes, strict=True)
    ]
    store, meetings = richer.store(tmp_path, samples, mask_values="index"), []
    for seed in range(50):
        batch = data.render(store, [ops.Mosaic(40)], seed=seed, **LEVELS)
        assert batch["image"].shape == (4, 80, 80, 3) and batch["label"].tolist() == greys
        image = batch["image"][0, ..., 0]
        assert set(np.unique(image)) == {*greys, 114}
        assert np.array_equal(batch["mask"][0], np.where(image == 114, 0, image))
        spans = np.array(
            [[(at.min(), at.max() + 1) for at in np.nonzero(image == x)] for x in greys]
        )
        (y,), (x,) = (set.intersection(*map(set, spans[:, axis].tolist())) for axis in (0, 1))
        meetings += [x, y]
        assert spans[0, 0, 1] - spans[0, 0, 0] == 20
        (a, _, c), (_, e, f) = batch["affine"][0]
        assert image[round(e * 14.5 + f), np.clip(round(a * 29.5 + c), 0, 79)] == 10
    assert 20 <= min(meetings) < 24 and 56 < max(meetings) <= 60


def test_a_mosaic_that_is_not_drawn_is_its_sample_in_the_middle(store):
    alone = mosaics(store, [ops.Mosaic(64, p=0), ops.CenterCrop(64)])
    boxed = data.render(store, [ops.Letterbox(64, fill=114)], **LEVELS)
    assert np.array_equal(alone["image"], boxed["image"])
    assert np.allclose(alone["boxes"], boxed["boxes"], atol=1e-3)


@pytest.mark.parametrize("encoding", ["raw", "blocks", "jpeg", "original"])
def test_a_mosaic_and_an_affine_are_one_pass_from_any_encoding(tmp_path, encoding):
    with data.build(data.photos(tmp_path, COUNT), tmp_path / "store", encoding=encoding) as store:
        whole = mosaics(store, [ops.Mosaic(64)])["image"]
        shift = [ops.Mosaic(64), ops.RandomAffine(0, (0.3, 0.3)), ops.CenterCrop(32)]
        maker, indices = data.renderer(store, shift, COUNT, **LEVELS), np.arange(COUNT)
        planned = maker.prepare(0, 0, indices, indices, (indices[:, None] + (3, 7, 11)) % COUNT)
        (view,), batch = planned.views, data.rendered(maker, planned)
        assert 0 < len(view.composition.inputs.rows.indices) < 2 * COUNT
        assert view.composition.places[:, 2:].prod(axis=1).sum() <= COUNT * 32 * 32
        moves = mosaics(store, [ops.Mosaic(64)])["affine"][:, :, 2] - batch["affine"][:, :, 2]
        for at, (x, y) in enumerate(np.rint(moves).astype(int)):
            assert (
                np.abs(whole[at, y : y + 32, x : x + 32] - batch["image"][at].astype(int)).max()
                <= 1
            )


def test_a_mosaics_fill_is_that_of_later_ops_and_has_no_fringe(tmp_path):
    samples = [(np.full((40, 50, 3), 200, np.uint8), 0)] * 4
    chain = [ops.Mosaic(64), ops.RandomAffine(30, scale=(0.5, 0.9)), ops.Pad(3)]
    store = richer.store(tmp_path, samples)
    assert set(np.unique(data.levels(store, chain))) == {114, 200}
    assert set(np.unique(data.levels(store, [ops.Mosaic(64), ops.Pad(3, fill=9)]))) == {9, 114, 200}


def test_pad_to_batch_pads_right_and_below_and_colours_leave_that_alone(store):
    colours = [ops.ColorJitter(contrast=(0.5, 0.5)), ops.RandomInvert(1), ops.GaussianBlur(3)]
    for chain in [*colours, ops.PadToBatch(16)], [ops.PadToBatch(16), *colours]:
        batch = data.render(store, chain, range(6), **LEVELS)
        alone = [data.render(store, colours, [at], positions=[at], **LEVELS) for at in range(6)]
        sizes = [each["image"].shape[1:3] for each in alone]
        assert batch["image_size"].tolist() == list(map(list, sizes))
        assert batch["image"].shape[1:3] == tuple(-(-np.max(sizes, axis=0) // 16) * 16)
        for image, (height, width), own in zip(batch["image"], sizes, alone, strict=True):
            assert np.array_equal(image[:height, :width], own["image"][0])
            assert not image[height:].any() and not image[:, width:].any()


def test_a_dropped_boxs_object_does_not_come_back_into_view(store):
    crop = ops.RandomIoUCrop(sampler_options=[0.0])
    chain = [crop, ops.Resize((64, 64), **NEAREST), ops.RandomAffine(0, scale=(0.4, 0.4))]
    plain = data.render(store, chain[:2], **LEVELS)
    batch = data.render(store, chain, **LEVELS)
    for at, image in enumerate(batch["image"]):
        unlabelled = painted.paint_of(image).keys() - painted.boxes_of(batch, at).keys()
        assert unlabelled <= painted.paint_of(plain["image"][at]).keys()


def test_sanitize_measures_boxes_where_it_stands(store):
    small, large, sane = ops.Resize((20, 20)), ops.Resize((200, 200)), ops.SanitizeBoundingBoxes(8)
    everything = data.render(store, [small])
    is_kept = (everything["boxes"][..., 2:] - everything["boxes"][..., :2]).min(axis=2) >= 8
    assert 0 < is_kept.sum() < (everything["box_labels"] >= 0).sum()
    early, late = (
        data.render(store, x)["box_labels"] for x in ([small, sane, large], [small, large, sane])
    )
    assert early[early >= 0].tolist() == everything["box_labels"][is_kept].tolist()
    assert np.array_equal(late, everything["box_labels"])


def test_each_view_has_its_own_boxes(store):
    views = [
        [ops.Mosaic(50), ops.RandomAffine(0, **NEAREST)],
        [ops.Mosaic(90, p=0.5), ops.Resize(70, **NEAREST)],
    ]
    batch = mosaics(store, [ops.Views(views)])
    for view in range(2):
        assert checked(
            {key: batch[key][view] for key in ("image", "boxes", "box_labels", "box_crowd")}
            | {"drift": batch["drift"]}
        )


@pytest.mark.parametrize(
    ("chain", "said"),
    [
        ([ops.Resize(9), ops.Mosaic(9)], "Mosaic is the first op"),
        ([ops.RandomApply([ops.Mosaic(9)])], "must apply to every sample"),
        ([ops.PadToBatch(), ops.RandomHorizontalFlip()], "PadToBatch is the last geometry"),
        ([ops.Resize((9, 9)), ops.MixUp()], "needs label"),
        ([ops.Resize(40)], "PadToBatch"),
    ],
)
def test_an_order_that_cannot_work_is_refused(store, chain, said):
    with pytest.raises(LoaderError, match=said):
        data.render(store, chain)


def test_a_mirror_needs_the_pairs_of_the_boxes_points(tmp_path):
    store = richer.store(tmp_path, painted.samples(5, True))
    with pytest.raises(LoaderError, match="which of the 3 landmarks swap"):
        data.render(store, [ops.RandomHorizontalFlip()], [1])
