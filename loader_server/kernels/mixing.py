"""Blend each image of a batch with the one before it."""

import numpy as np

from loader_server.kernels.compiler import kernel

_STRIP = 4096


@kernel("void(float32[:, ::1], float32, float32)")
def mix_up(images: np.ndarray, own: float, other: float) -> None:
    """In place, a strip at a time, so that each value crosses the memory bus once each way."""
    carried = np.empty(_STRIP, np.float32)
    for start in range(0, images.shape[1], _STRIP):
        last = images[-1, start : start + _STRIP]
        for at in range(len(last)):
            carried[at] = last[at]
        for image in range(len(images)):
            strip = images[image, start : start + _STRIP]
            for at in range(len(strip)):
                value = strip[at]
                strip[at] = carried[at] * other + value * own
                carried[at] = value
