"""The policies, which draw changes of colour and of geometry and make them in that order."""

from collections.abc import Callable

import numpy as np

from loader_client import ops
from loader_client.ops.converted import TimmPolicy
from loader_server.kernels import colour
from loader_server.pipeline.operations import geometry, learned
from loader_server.pipeline.operations.colour import adjust
from loader_server.pipeline.planner import Number, Planner

# Changes of geometry. Their amounts are slopes, pixels, shares of the side, and degrees.
_SHEAR_X, _SHEAR_Y, _SHIFT_X, _SHIFT_Y, _SHARE_X, _SHARE_Y, _ROTATE = range(-7, 0)
# For each name, the change and its amount, from a strength and the same with a random sign.
_Table = dict[str, tuple[int, Callable[[np.ndarray, np.ndarray], Number]]]
_ENHANCED = {
    "Brightness": colour.BRIGHTNESS,
    "Color": colour.SATURATION,
    "Contrast": colour.CONTRAST,
    "Sharpness": colour.SHARPNESS,
}
# What `RandAugment` and `TrivialAugmentWide` choose from, in torchvision's order.
_CHOICES = np.array(
    [
        *(colour.NOTHING, _SHEAR_X, _SHEAR_Y, _SHIFT_X, _SHIFT_Y, _ROTATE),
        *(colour.BRIGHTNESS, colour.SATURATION, colour.CONTRAST, colour.SHARPNESS),
        *(colour.POSTERIZE, colour.SOLARIZE, colour.AUTOCONTRAST, colour.EQUALIZE),
    ]
)
_COMMON: _Table = {
    "AutoContrast": (colour.AUTOCONTRAST, lambda *_: 0),
    "Equalize": (colour.EQUALIZE, lambda *_: 0),
    "Invert": (colour.INVERT, lambda *_: 0),
    "Rotate": (_ROTATE, lambda _, signed: 30 * signed),
    "ShearX": (_SHEAR_X, lambda _, signed: 0.3 * signed),
    "ShearY": (_SHEAR_Y, lambda _, signed: 0.3 * signed),
}


def _torchvisions(plan: Planner) -> _Table:
    width, height = plan.sizes * (150 / 331)
    return _COMMON | {
        **{name: (each, lambda _, signed: 1 + 0.9 * signed) for name, each in _ENHANCED.items()},
        "TranslateX": (_SHIFT_X, lambda _, signed: np.trunc(width * signed)),
        "TranslateY": (_SHIFT_Y, lambda _, signed: np.trunc(height * signed)),
        "Posterize": (colour.POSTERIZE, lambda strength, _: np.rint(8 - 4 * strength)),
        "Solarize": (colour.SOLARIZE, lambda strength, _: np.round(255 * (1 - strength), 6)),
    }


def _timms(op: TimmPolicy) -> _Table:
    def increasing(_: np.ndarray, signed: np.ndarray) -> np.ndarray:
        return np.maximum(1 + 0.9 * signed, 0.1)

    def threshold(strength: np.ndarray) -> np.ndarray:
        return np.minimum(np.floor(256 * strength), 256)

    return _COMMON | {
        **{name: (each, lambda own, _: 0.1 + 1.8 * own) for name, each in _ENHANCED.items()},
        **{f"{name}Increasing": (each, increasing) for name, each in _ENHANCED.items()},
        "Desaturate": (colour.SATURATION, lambda own, _: np.maximum(0.5 - 0.5 * own, 0)),
        "TranslateX": (_SHIFT_X, lambda _, signed: op.shift_pixels * signed),
        "TranslateY": (_SHIFT_Y, lambda _, signed: op.shift_pixels * signed),
        "TranslateXRel": (_SHARE_X, lambda _, signed: op.shift_share * signed),
        "TranslateYRel": (_SHARE_Y, lambda _, signed: op.shift_share * signed),
        "Posterize": (colour.POSTERIZE, lambda own, _: np.floor(4 * own)),
        "PosterizeOriginal": (colour.POSTERIZE, lambda own, _: 4 + np.floor(4 * own)),
        "PosterizeIncreasing": (colour.POSTERIZE, lambda own, _: (4 - np.floor(4 * own)).clip(0)),
        "Solarize": (colour.SOLARIZE, lambda own, _: threshold(own)),
        "SolarizeIncreasing": (colour.SOLARIZE, lambda own, _: 256 - threshold(own)),
        "SolarizeAdd": (colour.SOLARIZE_ADD, lambda own, _: np.floor(110 * own)),
    }


def _change(
    op: ops.AutoAugment | TimmPolicy,
    plan: Planner,
    active: np.ndarray,
    table: _Table,
    names: np.ndarray,
    strength: np.ndarray,
) -> None:
    """Each active sample gets the change of its name."""
    uniform = plan.uniform(2)
    signed = np.where(uniform[0] < 0.5, -strength, strength)
    changes, amounts = np.zeros(plan.count, np.int64), np.zeros(plan.count)
    for name in set(names[active].tolist()):
        (change, amount), own = table[name], active & (names == name)
        changes[own] = change
        np.copyto(amounts, amount(strength, signed), where=own)
    plan.close(active)
    _make(op, plan, changes, amounts, is_bilinear=uniform[1] < 0.5)


def _make(
    op: ops.Op,
    plan: Planner,
    changes: np.ndarray,
    amounts: np.ndarray,
    is_bilinear: np.ndarray | None = None,
) -> None:
    """Make each sample's change. `is_bilinear` picks the filter where timm's op names none."""
    adjust(plan, changes > 0, changes, amounts)
    slope_x, slope_y, shift_x, shift_y, share_x, share_y, degrees = (
        amounts * (changes == each) for each in range(_SHEAR_X, 0)
    )
    shift = -shift_x - plan.sizes[0] * share_x, -shift_y - plan.sizes[1] * share_y
    a, b, c, d, e, f = geometry.about(plan.sizes / 2, geometry.rotation(-degrees), shift)
    matrix, moves = (a, b - slope_x, c, d - slope_y, e, f), changes < 0
    if is_bilinear is None or vars(op)["interpolation"]:
        geometry.warp(op, plan, moves, matrix)
    else:
        geometry.warp(op, plan, moves & is_bilinear, matrix, "bilinear")
        geometry.warp(op, plan, moves & ~is_bilinear, matrix, "bicubic")


def _choose(
    op: ops.Op,
    plan: Planner,
    active: np.ndarray,
    strength: np.ndarray,
    tops: tuple[float, np.ndarray, float, float, int],
) -> None:
    """Make one change. `tops` are the greatest shear, shift, angle, factor and loss of bits."""
    shear, shift, angle, factor, bits = tops
    uniform = plan.uniform(2)
    changes = active * _CHOICES[(uniform[0] * len(_CHOICES)).astype(np.int64)]
    signed = np.where(uniform[1] < 0.5, -strength, strength)
    amounts = 1 + factor * signed
    for change, amount in (
        (_SHEAR_X, shear * signed),
        (_SHEAR_Y, shear * signed),
        (_SHIFT_X, -np.trunc(shift[0] * signed)),
        (_SHIFT_Y, -np.trunc(shift[1] * signed)),
        (_ROTATE, angle * signed),
        (colour.POSTERIZE, np.rint(8 - strength * bits)),
        (colour.SOLARIZE, np.round(255 * (1 - strength), 6)),
    ):
        np.copyto(amounts, amount, where=changes == change)
    _make(op, plan, changes, amounts)


def rand_augment(op: ops.RandAugment, plan: Planner, active: np.ndarray) -> None:
    strength = np.full(plan.count, op.magnitude / (op.num_magnitude_bins - 1))
    for _ in range(op.num_ops):
        _choose(op, plan, active, strength, (0.3, plan.sizes * (150 / 331), 30, 0.9, 4))


def trivial_augment(op: ops.TrivialAugmentWide, plan: Planner, active: np.ndarray) -> None:
    strength = np.floor(plan.uniform(1)[0] * op.num_magnitude_bins) / (op.num_magnitude_bins - 1)
    _choose(op, plan, active, strength, (0.99, np.full((2, 1), 32), 135, 0.99, 6))


def auto_augment(op: ops.AutoAugment, plan: Planner, active: np.ndarray) -> None:
    policy, table = learned.POLICIES[op.policy], _torchvisions(plan)
    pairs = (plan.uniform(1)[0] * policy[0].shape[1]).astype(np.int64)
    for names, chances, magnitudes in zip(*(each[:, pairs] for each in policy), strict=True):
        _change(op, plan, active & (plan.uniform(1)[0] < chances), table, names, magnitudes / 9)


def _drawn_choices(op: TimmPolicy, plan: Planner) -> np.ndarray:
    if op.weights is None:
        return (plan.uniform(op.draws) * len(op.choices)).astype(np.int64)
    # In a race of exponential clocks, they finish as draws without replacement would come.
    with np.errstate(divide="ignore"):
        clocks = -np.log(plan.uniform(len(op.choices))) / np.array(op.weights)[:, None]
    return clocks.argsort(axis=0)[: op.draws]


def timm_policy(op: TimmPolicy, plan: Planner, active: np.ndarray) -> None:
    table = _timms(op)
    columns = [
        [np.array(values) for values in zip(*changes, strict=True)]
        for changes in zip(*op.choices, strict=True)
    ]
    for chosen in _drawn_choices(op, plan):
        for names, chances, magnitudes in ((each[chosen] for each in own) for own in columns):
            chance, first, second = plan.uniform(3)
            if op.spread == "uniform":
                magnitudes = magnitudes * first
            else:
                normal = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
                magnitudes = magnitudes + normal * op.spread
            strength = magnitudes.clip(0, op.ceiling) / 10
            _change(op, plan, active & (chance < chances), table, names, strength)
