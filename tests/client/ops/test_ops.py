import dataclasses
import inspect
import json
import pickle
import random
import re
import types
import typing

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import LoaderError, ops
from loader_client.ops._arguments import Loose
from loader_client.ops._base import BY_NAME
from loader_client.ops.contract import from_plain, to_plain
from loader_client.recipes.convert import as_ops

PUBLIC = [kind for kind in BY_NAME.values() if "converted" not in kind.__module__]
EVERY_OP = [
    *(
        ops.Resize(5, max_size=9),
        ops.RandomResize(3, 5),
        ops.CenterCrop(3),
        ops.Pad((1, 2), {"mask": 255}),
    ),
    *(ops.RandomCrop(3, 1), ops.RandomResizedCrop((3, 4)), ops.Letterbox(4, (1, 2, 3))),
    *(
        ops.RandomAffine(5, shear=3),
        ops.RandomRotation(4),
        ops.RandomHorizontalFlip(),
        ops.RandomVerticalFlip(),
    ),
    *(
        ops.CropToLandmarks(4),
        ops.CropToBox(4),
        ops.ColorJitter(0.1, hue=0.2),
        ops.Grayscale(),
        ops.ToBGR(),
    ),
    *(
        ops.RandomGrayscale(),
        ops.GaussianBlur(3, 1),
        ops.RandomErasing(),
        ops.RandAugment(),
        ops.TrivialAugmentWide(),
    ),
    *(
        ops.Custom("f", a=[1, {"b": None}]),
        ops.Normalize(0, 1, scale=255),
        ops.NormalizeLandmarks(),
    ),
    *(
        ops.Heatmaps(4, 1),
        ops.OneHotMask(3),
        ops.MixUp(),
        ops.CutMix(alpha=2),
        ops.RandomApply([ops.ToBGR()]),
    ),
    *(
        ops.RandomSolarize(9),
        ops.RandomPosterize(3),
        ops.RandomAdjustSharpness(2),
        ops.RandomInvert(),
    ),
    *(ops.RandomEqualize(), ops.RandomAutocontrast(), ops.AutoAugment("svhn")),
    ops.AlignToLandmarks([(1, 2), (3, 4)], 9),
    *(ops.Mosaic(8), ops.RandomIoUCrop(), ops.RandomZoomOut(), ops.ScaleJitter((3, 4))),
    *(ops.RandomShortestSize([3, 4]), ops.PadToBatch(), ops.SanitizeBoundingBoxes(2, 4, None)),
    *(ops.RandomPhotometricDistort(), ops.RandomHSV()),
    *(ops.InstanceMasks(4), ops.ConvertBoundingBoxFormat("XYWH"), ops.NormalizeBoxes()),
    *(ops.RandomChoice([ops.Pad(1), [ops.Pad(2), ops.Pad(3)]]), ops.Views([[ops.Pad(1)], []])),
]


def test_every_op_survives_the_wire():
    assert {type(op) for op in EVERY_OP} == set(PUBLIC)
    assert {kind.__name__ for kind in PUBLIC} == set(ops.__all__) - {"Op", "Python"}
    assert dir(ops) == ops.__all__
    assert from_plain(json.loads(json.dumps(to_plain(EVERY_OP)))) == tuple(EVERY_OP)


def test_each_view_has_its_own_limit_of_ops():
    views = [ops.Views([[ops.Pad(1)] * 64] * 3)]
    assert from_plain(to_plain(views)) == tuple(views)


def test_every_op_survives_pickling():
    assert pickle.loads(pickle.dumps(EVERY_OP)) == EVERY_OP


@pytest.mark.parametrize("kind", PUBLIC)
def test_an_editor_shows_a_type_and_a_text_for_every_argument(kind):
    parameters = inspect.signature(kind).parameters
    summary, _, section = inspect.cleandoc(kind.__doc__).partition("\n\nArgs:\n")
    # A dataclass without a docstring gets its signature as one.
    assert summary and not summary.startswith(f"{kind.__name__}(")
    listed = re.findall(r"^    \**(\w+): \S", section, re.MULTILINE)
    assert listed == list(parameters) or all(f"`{name}`" in summary for name in parameters)
    kept = {field.name: field.type for field in dataclasses.fields(kind)}
    assert list(kept) == list(parameters)
    for annotation in (*kept.values(), *(each.annotation for each in parameters.values())):
        assert annotation not in (inspect.Parameter.empty, object)
        assert not re.search(r"\bAny\b", str(annotation))


def has_type(value, annotation):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Loose:
        return has_type(value, parts[1])
    if origin in (typing.Union, types.UnionType):
        return any(has_type(value, part) for part in parts)
    if origin is typing.Literal:
        return value in parts
    if origin is tuple and isinstance(value, tuple):
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(parts) == len(value) and all(map(has_type, value, parts))
    return isinstance(value, origin or annotation)


@pytest.mark.parametrize("op", EVERY_OP, ids=lambda op: type(op).__name__)
def test_an_op_keeps_the_types_that_its_fields_declare(op):
    for field in dataclasses.fields(op):
        assert has_type(getattr(op, field.name), field.type), field.name


def test_loose_arguments_become_one_form():
    assert ops.Resize([np.int64(5)], v2.InterpolationMode.NEAREST) == ops.Resize(5, "nearest")
    assert ops.CenterCrop(torch.tensor([3, 4])).size == (3, 4)
    assert as_ops(ops.RandomApply(v2.Pad(1)))[0].transforms == (ops.Pad((1, 1, 1, 1)),)


def test_any_argument_gives_an_op_or_a_clear_error():
    rng, refused = random.Random(0), 0
    values = [
        None,
        -1,
        0,
        1e99,
        float("nan"),
        "x",
        b"x",
        [],
        [1],
        [[1]],
        [2, 1],
        {},
        {"op": 1},
        True,
        [None] * 3,
    ]
    for _ in range(3000):
        (plain,) = to_plain([rng.choice(EVERY_OP)])
        plain[rng.choice([*plain, "other", "self"])] = rng.choice(values)
        try:
            from_plain([plain])
        except LoaderError:
            refused += 1
    assert 2000 < refused < 3000


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ops.Resize(0), "Resize: size must be a whole number from 1 to 8192"),
        (lambda: ops.Resize(9, "hamming"), "interpolation must be .*'bicubic'.*'nearest'"),
        (lambda: ops.Resize(sise=9), "Its arguments: size"),
        (lambda: ops.RandomHorizontalFlip(2), "p must be from 0 to 1"),
        (lambda: ops.Normalize(0, 0), "std"),
        (lambda: as_ops([ops.ToBGR]), r"Write ToBGR\(...\)"),
        (lambda: ops.Python(ops.ToBGR()), "takes a function or a transform"),
        (lambda: ops.Views([[]] * 33), "33 views, past the limit of 32"),
        (lambda: as_ops(v2.MixUp(labels_getter=lambda batch: batch)), "labels_getter"),
        (lambda: from_plain([{"op": "Resise"}]), "Use Resize"),
        (lambda: from_plain([{"op": "ToBGR"}] * 65), "number 65, past the limit of 64 ops"),
        (
            lambda: from_plain(
                json.loads('[{"op": "RandomApply", "transforms": ' * 5 + "[]" + "}]" * 5)
            ),
            "4 deep",
        ),
    ],
)
def test_a_bad_op_says_what_is_wrong(make, words):
    with pytest.raises(LoaderError, match=words):
        make()


@pytest.mark.parametrize("module", [v1, v2])
def test_a_compose_becomes_the_same_ops(module):
    nearest = v1.InterpolationMode.NEAREST

    def recipe(kit, floats):
        return [
            kit.RandomCrop(32, padding=(1, 2, 3, 4), padding_mode="reflect"),
            kit.Resize(40),
            kit.RandomResizedCrop(24, scale=(0.5, 1)),
            kit.RandomAffine(10, shear=5, interpolation=nearest, fill=7),
            kit.RandomChoice(
                [kit.RandomRotation(5, nearest, fill=7), kit.RandomHorizontalFlip()], [0.5, 0.5]
            ),
            kit.TrivialAugmentWide(interpolation=nearest),
            kit.RandomApply([kit.ColorJitter(0.4, hue=0.1), kit.GaussianBlur(3)], p=0.8),
            *floats,
            kit.Normalize([0.5] * 3, [0.2] * 3),
            kit.RandomErasing(0.1, value="random"),
        ]

    floats = (
        [v1.ToTensor()] if module is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    )
    assert as_ops(module.Compose(recipe(module, floats))) == tuple(recipe(ops, []))


def test_unscaled_floats_and_fills_by_type_keep_their_meaning():
    unscaled = [v2.ToImage(), v2.ToDtype(torch.float32)]
    assert as_ops(v2.Compose(unscaled)) == (ops.Normalize(0, 1, scale=255),)
    assert as_ops(v2.Compose([*unscaled, v2.Normalize([9], [2])])) == (
        ops.Normalize(9, 2, scale=255),
    )
    assert as_ops(v2.Pad(1, {tv_tensors.Mask: 255, "others": 3})) == (
        ops.Pad(1, {"image": 3, "mask": 255}),
    )
    assert as_ops([v1.ToTensor(), v1.Pad(1, fill=1)]) == (ops.Pad(1, {"image": 255, "mask": 1}),)


def test_unscaled_floats_mean_the_same_alone_and_in_a_nested_compose():
    unscaled = v2.ToDtype(torch.float32)
    assert as_ops(unscaled) == (ops.Normalize(0, 1, scale=255),)
    nested = v2.Compose([v2.Compose([unscaled]), v2.Normalize([9], [2])])
    assert as_ops(nested) == (ops.Normalize(9, 2, scale=255),)


def test_a_transform_within_our_choice_is_converted_for_the_image_that_it_gets():
    (choice,) = as_ops([v1.ToTensor(), ops.RandomApply(v1.RandomSolarize(0.5))])
    assert choice.transforms[0].threshold == 127.5
