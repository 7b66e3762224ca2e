"""The colour changes on floats, as torchvision makes them, for pictures of more than 8 bits.

Each takes planes of red, green and blue, or one plane that stands for three equal ones. It may
overwrite them. Only the grey, a blur and a new order of the bands take values past 0 to 1.
"""

from collections.abc import Callable

import cv2
import numpy as np

from loader_server.kernels import colour

_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _grey(planes: np.ndarray) -> np.ndarray:
    if len(planes) == 1:
        return planes[0]
    red, green, blue = planes
    # In this form, a grey pixel stays exactly as it is.
    return blue + (red - blue) * np.float32(0.299) + (green - blue) * np.float32(0.587)


def _blend(planes: np.ndarray, other: np.ndarray | float, factor: float) -> np.ndarray:
    summand = other * np.float32(1 - factor)
    planes *= np.float32(factor)
    planes += summand
    return planes.clip(0, 1, out=planes)


def _in_hsv(planes: np.ndarray, factors: np.ndarray, turn: float) -> np.ndarray:
    planes, factors = planes.clip(0, 1, out=planes), factors.astype(np.float32)
    if len(planes) == 1:
        return (planes * factors[2]).clip(0, 1)
    hue, saturation, value = cv2.split(cv2.cvtColor(cv2.merge(list(planes)), cv2.COLOR_RGB2HSV))
    hue = hue * factors[0] + 360 * turn
    hue = (hue - 360 * np.floor(hue / 360)).astype(np.float32)
    hsv = cv2.merge([hue, (saturation * factors[1]).clip(0, 1), (value * factors[2]).clip(0, 1)])
    return np.array(cv2.split(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)))


def _sharpened(planes: np.ndarray, factor: float) -> np.ndarray:
    smooth = planes.copy()
    for plane in smooth:
        plane[1:-1, 1:-1] = cv2.filter2D(plane, -1, _SMOOTH)[1:-1, 1:-1]
    return _blend(planes, smooth, factor)


def _stretched(planes: np.ndarray) -> np.ndarray:
    low, high = planes.min(axis=(1, 2), keepdims=True), planes.max(axis=(1, 2), keepdims=True)
    return (planes - low * (low < high)) / np.where(low < high, high - low, 1)


# Each takes the planes, and the amounts from its own on.
_CHANGES: dict[int, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    colour.BRIGHTNESS: lambda rgb, amounts: _blend(rgb, 0.0, amounts[0]),
    colour.CONTRAST: lambda rgb, amounts: _blend(rgb, _grey(rgb).mean(), amounts[0]),
    colour.SATURATION: lambda rgb, amounts: _blend(rgb, _grey(rgb), amounts[0]),
    colour.HUE: lambda rgb, amounts: _in_hsv(rgb, np.ones(3), amounts[0]),
    colour.HSV: lambda rgb, amounts: _in_hsv(rgb, amounts, 0),
    colour.GREY: lambda rgb, _: _grey(rgb)[None],
    colour.SWAP: lambda rgb, _: rgb[::-1],
    colour.PERMUTE: lambda rgb, amounts: rgb[int(amounts[0]) // np.array([1, 3, 9]) % len(rgb)],
    colour.SHARPNESS: lambda rgb, amounts: _sharpened(rgb, amounts[0]),
    colour.SOLARIZE: lambda rgb, amounts: np.where(rgb < amounts[0] / 255, rgb, 1 - rgb),
    colour.AUTOCONTRAST: lambda rgb, _: _stretched(rgb),
    colour.INVERT: lambda rgb, _: 1 - rgb,
}


def adjust(canvas: np.ndarray, changes: np.ndarray, amounts: np.ndarray, sample: int) -> None:
    """Do to an H x W x C canvas of floats what `kernels.colour.adjust` does to one of levels."""
    if rows := np.flatnonzero(changes[:, sample]).tolist():
        planes = all_planes = canvas.transpose(2, 0, 1)
        planes = planes[:1] if (planes[1:] == planes[0]).all() else planes
        for row in rows:
            planes = _CHANGES[changes[row, sample] % colour.ROUNDED](planes, amounts[row:, sample])
        all_planes[...] = planes


def blur(canvas: np.ndarray, sigma: float, reach_x: int, reach_y: int) -> None:
    for plane in canvas.transpose(2, 0, 1):
        plane[...] = cv2.GaussianBlur(plane, (2 * reach_x + 1, 2 * reach_y + 1), sigma)
