"""The colour changes on floats, as torchvision makes them, for pictures of more than 8 bits.

A canvas is H x W x C. Only the grey, a blur and a new order of the bands take values past 0 to 1.
"""

from collections.abc import Callable

import cv2
import numpy as np

from loader_server.kernels import colour

_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _grey(canvas: np.ndarray) -> np.ndarray:
    """Written in this way, it leaves a grey pixel exactly as it is."""
    red, green, blue = (canvas[..., band : band + 1] for band in range(3))
    return blue + (red - blue) * np.float32(0.299) + (green - blue) * np.float32(0.587)


def _blend(canvas: np.ndarray, other: np.ndarray | float, factor: float) -> np.ndarray:
    return (canvas * np.float32(factor) + other * np.float32(1 - factor)).clip(0, 1)


def _in_hsv(canvas: np.ndarray, factors: np.ndarray | tuple[float, ...], turn: float) -> np.ndarray:
    hsv = cv2.cvtColor(canvas.clip(0, 1), cv2.COLOR_RGB2HSV) * np.asarray(factors, np.float32)
    hsv[..., 0] = (hsv[..., 0] + 360 * turn) % 360
    hsv[..., 1:] = hsv[..., 1:].clip(0, 1)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def _sharpened(canvas: np.ndarray, factor: float) -> np.ndarray:
    """The outermost pixels stay as they are."""
    smooth = canvas.copy()
    smooth[1:-1, 1:-1] = cv2.filter2D(smooth, -1, _SMOOTH)[1:-1, 1:-1]
    return _blend(canvas, smooth, factor)


def _stretched(canvas: np.ndarray) -> np.ndarray:
    low, high = canvas.min(axis=(0, 1)), canvas.max(axis=(0, 1))
    return (canvas - low * (low < high)) / np.where(low < high, high - low, 1)


# Each takes the canvas, and the amounts from its own on.
_CHANGES: dict[int, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    colour.BRIGHTNESS: lambda canvas, amounts: _blend(canvas, 0.0, amounts[0]),
    colour.CONTRAST: lambda canvas, amounts: _blend(canvas, _grey(canvas).mean(), amounts[0]),
    colour.SATURATION: lambda canvas, amounts: _blend(canvas, _grey(canvas), amounts[0]),
    colour.HUE: lambda canvas, amounts: _in_hsv(canvas, (1, 1, 1), amounts[0]),
    colour.HSV: lambda canvas, amounts: _in_hsv(canvas, amounts[:3], 0),
    colour.GREY: lambda canvas, _: _grey(canvas),
    colour.SWAP: lambda canvas, _: canvas[..., ::-1],
    colour.PERMUTE: lambda canvas, amounts: canvas[..., int(amounts[0]) // np.array([1, 3, 9]) % 3],
    colour.SHARPNESS: lambda canvas, amounts: _sharpened(canvas, amounts[0]),
    colour.SOLARIZE: lambda canvas, amounts: np.where(
        canvas < amounts[0] / 255, canvas, 1 - canvas
    ),
    colour.AUTOCONTRAST: lambda canvas, _: _stretched(canvas),
    colour.INVERT: lambda canvas, _: 1 - canvas,
}


def adjust(canvas: np.ndarray, changes: np.ndarray, amounts: np.ndarray, sample: int) -> None:
    """As `kernels.colour.adjust`."""
    for row in np.flatnonzero(changes[:, sample]).tolist():
        canvas[...] = _CHANGES[changes[row, sample] % colour.ROUNDED](canvas, amounts[row:, sample])


def blur(canvas: np.ndarray, sigma: float, reach_x: int, reach_y: int) -> None:
    """As `kernels.blur.blur`."""
    for plane in canvas.transpose(2, 0, 1):
        plane[...] = cv2.GaussianBlur(plane, (2 * reach_x + 1, 2 * reach_y + 1), sigma)
