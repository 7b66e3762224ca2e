"""Compare random ops with their originals."""

import numpy as np


def assert_same_distribution(ours, others):
    """Kolmogorov and Smirnov's test on each column, at a level of one in a million."""
    for one, other in zip(np.transpose(ours), np.transpose(others), strict=True):
        points = np.concatenate([one, other])
        slack = 1e-3 * np.ptp(points) + 1e-4
        for first, second in ((one, other), (other, one)):
            lead = np.searchsorted(np.sort(first), points) - np.searchsorted(
                np.sort(second), points + slack
            )
            assert lead.max() / len(one) < 2.7 * np.sqrt(2 / len(one))


def features(images):
    images = np.asarray(images, float)
    halves = images[:, :20].mean(axis=(1, 2, 3)), images[:, :, :20].mean(axis=(1, 2, 3))
    return np.rint(
        np.column_stack([images.mean(axis=(1, 2)), images.std(axis=(1, 2, 3)), *halves]) / 4
    )
