"""Landmarks as shapes, apart from their place, size and turn. A point is a complex number."""

import numpy as np

# Eyes, nose and the corners of the mouth, as five-point face sets order them.
_FACE = np.array([-1 - 1.1j, 1 - 1.1j, 0.1j, -0.8 + 1.1j, 0.8 + 1.1j])
_MOST = 2000


def _standard(shapes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Centred, with a root mean square radius of 1. Unknown points are 0."""
    count = np.maximum(known.sum(axis=-1, keepdims=True), 1)
    centred = (shapes - (shapes * known).sum(axis=-1, keepdims=True) / count) * known
    size = np.sqrt((np.abs(centred) ** 2).sum(axis=-1, keepdims=True) / count)
    return centred / np.maximum(size, 1e-9)


def turned_to(shapes: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Each shape, rotated to lie closest to the model."""
    overlap = (shapes.conj() * model).sum(axis=-1, keepdims=True)
    return shapes * np.exp(1j * np.angle(overlap))


def _complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0].astype(np.float64) + 1j * points[..., 1]


def mean_shape(points: np.ndarray, labelled: np.ndarray) -> tuple[np.ndarray, int]:
    """The mean of the best-labelled samples, and how many there were."""
    if not len(points):
        return np.zeros(points.shape[1], complex), 1
    counts = labelled.sum(axis=1)
    rows = np.flatnonzero(counts >= 0.9 * counts.max())
    rows = rows[:: len(rows) // _MOST + 1]
    known = labelled[rows]
    shapes = _standard(_complex(points[rows]), known)
    mean = shapes[0]
    for _ in range(3):
        mean = turned_to(shapes, mean).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    mean = _standard(mean, known.sum(axis=0) > 0)
    return turned_to(mean, shapes.mean(axis=0)), len(rows)


def face_misfit(points: np.ndarray) -> float:
    """How far five points lie from an upright face: about 0.2 for real ones."""
    known = np.ones(5, bool)
    mean = _standard(_standard(_complex(points), known).mean(axis=0), known)
    return float(np.sqrt(np.mean(np.abs(mean - _standard(_FACE, known)) ** 2)))
