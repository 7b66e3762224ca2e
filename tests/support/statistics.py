"""Compare random ops with their originals."""

import numpy as np


def assert_same_distribution(ours, others):
    """Kolmogorov and Smirnov's test on each column, at a level of one in a million."""
    for one, other in zip(np.transpose(ours), np.transpose(others), strict=True):
        points = np.concatenate([one, other])
        slack = 1e-3 * np.ptp(points) + 1e-4
        for first, second in ((one, other), (other, one)):
            shares = np.searchsorted(np.sort(first), points) / len(first)
            lead = shares - np.searchsorted(np.sort(second), points + slack) / len(second)
            assert lead.max() < 2.7 * np.sqrt(1 / len(one) + 1 / len(other))


def features(images):
    images = np.asarray(images, float)
    halves = images[:, :20].mean(axis=(1, 2, 3)), images[:, :, :20].mean(axis=(1, 2, 3))
    return np.rint(
        np.column_stack([images.mean(axis=(1, 2)), images.std(axis=(1, 2, 3)), *halves]) / 4
    )


def distinct(images):
    """Do what `np.unique(images, axis=0)` does, but quickly and in any order."""
    return np.array(list({image.tobytes(): image for image in images}.values()))
