"""Policies whose changes run in their drawn order: `AutoAugment`, and timm's."""

from collections.abc import Callable

import numpy as np

from loader_client import ops
from loader_client.ops._arguments import FILL_KEYS
from loader_client.ops._rules import own_fill
from loader_client.ops._timm import TimmPolicy
from loader_server.kernels import colour
from loader_server.pipeline.filters import packed_fill
from loader_server.pipeline.operations import geometry, learned, warps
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
    adjust(plan, changes > 0, changes, amounts)

    slope_x, slope_y, shift_x, shift_y, share_x, share_y, degrees = (
        amounts * (changes == each) for each in range(_SHEAR_X, 0)
    )
    (a, b, d, e), (x, y) = geometry.rotation(degrees), plan.sizes / 2
    across = x - a * x - b * y + shift_x + 2 * x * share_x
    down = y - d * x - e * y + shift_y + 2 * y * share_y
    either = np.where(uniform[1] < 0.5, "bilinear", "bicubic")
    filters = np.broadcast_to(op.interpolation or either, plan.count)
    fills = {key: packed_fill(own_fill(op, key, is_image=True) or 0) for key in FILL_KEYS}
    back = a, b + slope_x, across, d + slope_y, e, down
    warps.warp(plan, (changes < 0) & (amounts != 0), back, filters, fills)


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
