"""The policies, which draw changes of colour and of geometry and make them in that order."""

import functools

import numpy as np

from loader_client import ops
from loader_client.ops.converted import TimmPolicy
from loader_server.kernels import colour
from loader_server.pipeline.operations import geometry
from loader_server.pipeline.operations.colour import adjust
from loader_server.pipeline.passes import Number, Numbers
from loader_server.pipeline.planner import Planner

# These changes of geometry extend those of colour. Their amounts are slopes, pixels and degrees.
_SHEAR_X, _SHEAR_Y, _SHIFT_X, _SHIFT_Y, _ROTATE = range(-5, 0)
# For each name, a table has the change and each sample's amount.
_Table = dict[str, tuple[int, Number]]
_ENHANCED = {
    "Brightness": colour.BRIGHTNESS,
    "Color": colour.SATURATION,
    "Contrast": colour.CONTRAST,
    "Sharpness": colour.SHARPNESS,
}
# Cubuk et al. found these policies (AutoAugment, 2019). Each is 25 pairs of changes, and a change
# is a name, a probability in tenths, and a magnitude from 0 to 9.
_LEARNED = {
    "imagenet": """
        Posterize 4 8 Rotate 6 9,                 Solarize 6 5 AutoContrast 6 0,
        Equalize 8 0 Equalize 6 0,                Posterize 6 7 Posterize 6 6,
        Equalize 4 0 Solarize 2 4,                Equalize 4 0 Rotate 8 8,
        Solarize 6 3 Equalize 6 0,                Posterize 8 5 Equalize 10 0,
        Rotate 2 3 Solarize 6 8,                  Equalize 6 0 Posterize 4 6,
        Rotate 8 8 Color 4 0,                     Rotate 4 9 Equalize 6 0,
        Equalize 0 0 Equalize 8 0,                Invert 6 0 Equalize 10 0,
        Color 6 4 Contrast 10 8,                  Rotate 8 8 Color 10 2,
        Color 8 8 Solarize 8 7,                   Sharpness 4 7 Invert 6 0,
        ShearX 6 5 Equalize 10 0,                 Color 4 0 Equalize 6 0,
        Equalize 4 0 Solarize 2 4,                Solarize 6 5 AutoContrast 6 0,
        Invert 6 0 Equalize 10 0,                 Color 6 4 Contrast 10 8,
        Equalize 8 0 Equalize 6 0,
    """,
    "cifar10": """
        Invert 1 0 Contrast 2 6,                  Rotate 7 2 TranslateX 3 9,
        Sharpness 8 1 Sharpness 9 3,              ShearY 5 8 TranslateY 7 9,
        AutoContrast 5 0 Equalize 9 0,            ShearY 2 7 Posterize 3 7,
        Color 4 3 Brightness 6 7,                 Sharpness 3 9 Brightness 7 9,
        Equalize 6 0 Equalize 5 0,                Contrast 6 7 Sharpness 6 5,
        Color 7 7 TranslateX 5 8,                 Equalize 3 0 AutoContrast 4 0,
        TranslateY 4 3 Sharpness 2 6,             Brightness 9 6 Color 2 8,
        Solarize 5 2 Invert 0 0,                  Equalize 2 0 AutoContrast 6 0,
        Equalize 2 0 Equalize 6 0,                Color 9 9 Equalize 6 0,
        AutoContrast 8 0 Solarize 2 8,            Brightness 1 3 Color 7 0,
        Solarize 4 5 AutoContrast 9 0,            TranslateY 9 9 TranslateY 7 9,
        AutoContrast 9 0 Solarize 8 3,            Equalize 8 0 Invert 1 0,
        TranslateY 7 9 AutoContrast 9 0,
    """,
    "svhn": """
        ShearX 9 4 Invert 2 0,                    ShearY 9 8 Invert 7 0,
        Equalize 6 0 Solarize 6 6,                Invert 9 0 Equalize 6 0,
        Equalize 6 0 Rotate 9 3,                  ShearX 9 4 AutoContrast 8 0,
        ShearY 9 8 Invert 4 0,                    ShearY 9 5 Solarize 2 6,
        Invert 9 0 AutoContrast 8 0,              Equalize 6 0 Rotate 9 3,
        ShearX 9 4 Solarize 3 3,                  ShearY 8 8 Invert 7 0,
        Equalize 9 0 TranslateY 6 6,              Invert 9 0 Equalize 6 0,
        Contrast 3 3 Rotate 8 4,                  Invert 8 0 TranslateY 0 2,
        ShearY 7 6 Solarize 4 8,                  Invert 6 0 Rotate 8 4,
        ShearY 3 7 TranslateX 9 3,                ShearX 1 6 Invert 6 0,
        Solarize 7 2 TranslateY 6 7,              ShearY 8 4 Invert 8 0,
        ShearX 7 9 TranslateY 8 3,                ShearY 8 5 AutoContrast 7 0,
        ShearX 7 2 Invert 1 0,
    """,
}


def _torchvision_table(
    strength: np.ndarray, signed: np.ndarray, shift: Numbers, is_wide: bool = False
) -> _Table:
    """Return the changes in torchvision's order. `signed` is the strength with a random sign."""
    shear, angle, factor, bits = (0.99, 135, 0.99, 6) if is_wide else (0.3, 30, 0.9, 4)
    return {
        "Identity": (colour.NOTHING, 0),
        "ShearX": (_SHEAR_X, shear * signed),
        "ShearY": (_SHEAR_Y, shear * signed),
        "TranslateX": (_SHIFT_X, np.trunc(shift[0] * signed)),
        "TranslateY": (_SHIFT_Y, np.trunc(shift[1] * signed)),
        "Rotate": (_ROTATE, angle * signed),
        **{name: (change, 1 + factor * signed) for name, change in _ENHANCED.items()},
        "Posterize": (colour.POSTERIZE, np.rint(8 - bits * strength)),
        "Solarize": (colour.SOLARIZE, np.round(255 * (1 - strength), 6)),
        "AutoContrast": (colour.AUTOCONTRAST, 0),
        "Equalize": (colour.EQUALIZE, 0),
        "Invert": (colour.INVERT, 0),
    }


def _timm_table(op: TimmPolicy, plan: Planner, strength: np.ndarray, signed: np.ndarray) -> _Table:
    increasing, threshold = np.maximum(1 + 0.9 * signed, 0.1), np.floor(256 * strength).clip(0, 256)
    return _torchvision_table(strength, signed, (0, 0)) | {
        **{name: (change, 0.1 + 1.8 * strength) for name, change in _ENHANCED.items()},
        **{f"{name}Increasing": (change, increasing) for name, change in _ENHANCED.items()},
        "Desaturate": (colour.SATURATION, np.maximum(0.5 - 0.5 * strength, 0)),
        "TranslateX": (_SHIFT_X, op.shift_pixels * signed),
        "TranslateY": (_SHIFT_Y, op.shift_pixels * signed),
        "TranslateXRel": (_SHIFT_X, op.shift_share * signed * plan.sizes[0]),
        "TranslateYRel": (_SHIFT_Y, op.shift_share * signed * plan.sizes[1]),
        "Posterize": (colour.POSTERIZE, np.floor(4 * strength)),
        "PosterizeOriginal": (colour.POSTERIZE, 4 + np.floor(4 * strength)),
        "PosterizeIncreasing": (colour.POSTERIZE, (4 - np.floor(4 * strength)).clip(0)),
        "Solarize": (colour.SOLARIZE, threshold),
        "SolarizeIncreasing": (colour.SOLARIZE, 256 - threshold),
        "SolarizeAdd": (colour.SOLARIZE_ADD, np.floor(110 * strength)),
    }


def _make(
    op: ops.Op,
    plan: Planner,
    active: np.ndarray,
    table: _Table,
    names: np.ndarray,
    is_bilinear: np.ndarray | None = None,
) -> None:
    """Give each sample the change of its name. `is_bilinear` picks a filter if the op has none."""
    changes, amounts = np.zeros(plan.count, np.int64), np.zeros(plan.count)
    for name in set(names[active].tolist()):
        (change, amount), chosen = table[name], active & (names == name)
        changes[chosen] = change
        np.copyto(amounts, amount, where=chosen)
    adjust(plan, changes > 0, changes, amounts)
    slope_x, slope_y, x, y, degrees = amounts * (changes == np.arange(_SHEAR_X, 0)[:, None])
    a, b, c, d, e, f = geometry.about(plan.sizes / 2, geometry.rotation(-degrees), (-x, -y))
    matrix, moves = (a, b - slope_x, c, d - slope_y, e, f), changes < 0
    if is_bilinear is None or vars(op)["interpolation"]:
        geometry.warp(op, plan, moves, matrix)
    else:
        geometry.warp(op, plan, moves & is_bilinear, matrix, "bilinear")
        geometry.warp(op, plan, moves & ~is_bilinear, matrix, "bicubic")


def _make_any(
    op: ops.Op, plan: Planner, active: np.ndarray, strength: np.ndarray, shift: Numbers
) -> None:
    """Give each sample one of torchvision's changes, which is never the last, `Invert`."""
    choice, sign = plan.uniform(2)
    signed, is_wide = np.where(sign < 0.5, -strength, strength), type(op) is ops.TrivialAugmentWide
    table = _torchvision_table(strength, signed, shift, is_wide)
    _make(op, plan, active, table, np.array([*table])[(choice * (len(table) - 1)).astype(np.int64)])


def rand_augment(op: ops.RandAugment, plan: Planner, active: np.ndarray) -> None:
    strength = np.full(plan.count, op.magnitude / (op.num_magnitude_bins - 1))
    for _ in range(op.num_ops):
        _make_any(op, plan, active, strength, plan.sizes * (-150 / 331))


def trivial_augment(op: ops.TrivialAugmentWide, plan: Planner, active: np.ndarray) -> None:
    strength = np.floor(plan.uniform(1)[0] * op.num_magnitude_bins) / (op.num_magnitude_bins - 1)
    _make_any(op, plan, active, strength, (-32, -32))


@functools.cache
def learned_policy(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the names, probabilities and magnitudes, each with a row for each half of a pair."""
    names, tenths, magnitudes = np.reshape(_LEARNED[name].replace(",", "").split(), (-1, 2, 3)).T
    return names, tenths.astype(int) / 10, magnitudes.astype(int)


def auto_augment(op: ops.AutoAugment, plan: Planner, active: np.ndarray) -> None:
    policy = learned_policy(op.policy)
    pairs = (plan.uniform(1)[0] * policy[0].shape[1]).astype(np.int64)
    for names, chances, magnitudes in zip(*(part[:, pairs] for part in policy), strict=True):
        chosen, strength = active & (plan.uniform(1)[0] < chances), magnitudes / 9
        signed = np.where(plan.uniform(2)[0] < 0.5, -strength, strength)
        table = _torchvision_table(strength, signed, plan.sizes * (150 / 331))
        plan.close(chosen)
        _make(op, plan, chosen, table, names)


def timm_policy(op: TimmPolicy, plan: Planner, active: np.ndarray) -> None:
    if op.weights is None:
        drawn = (plan.uniform(op.draws) * len(op.choices)).astype(np.int64)
    else:  # In a race of exponential clocks, they finish as draws without replacement would come.
        with np.errstate(divide="ignore"):
            clocks = -np.log(plan.uniform(len(op.choices))) / np.array(op.weights)[:, None]
        drawn = clocks.argsort(axis=0)[: op.draws]
    for choices in drawn:
        for changes in zip(*op.choices, strict=True):
            names, chances, magnitudes = (np.array(x)[choices] for x in zip(*changes, strict=True))
            (chance, first, second), (sign, filter_choice) = plan.uniform(3), plan.uniform(2)
            if op.spread == "uniform":
                magnitudes = magnitudes * first
            else:
                normal = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
                magnitudes = magnitudes + normal * op.spread
            chosen, strength = active & (chance < chances), magnitudes.clip(0, op.ceiling) / 10
            table = _timm_table(op, plan, strength, np.where(sign < 0.5, -strength, strength))
            plan.close(chosen)
            _make(op, plan, chosen, table, names, is_bilinear=filter_choice < 0.5)
