"""A mosaic's partners under a user's sampler: samples that the sampler yields, and no others."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from loader_client.order.permutations import Order, Step

_REMEMBERED = 1 << 14


def added(
    steps: Iterator[Step], skipped: np.ndarray, order: Order, has_end: bool
) -> Iterator[Step]:
    """From the whole epoch or, without an end, from its latest samples.

    `skipped` are those before the first step, so that a resumed epoch draws the same.
    """
    pool = skipped
    if has_end:
        coming = list(steps)
        pool, steps = np.concatenate([skipped, *(step.indices for step in coming)]), iter(coming)
    for step in steps:
        draws = order.partner_draws(step.epoch, step.positions)
        if has_end:
            places = (draws * len(pool)).astype(np.int64)
        else:  # Each sample looks back from its own place, so the batch size changes nothing.
            pool = np.concatenate([pool[-_REMEMBERED:], step.indices])
            own = np.arange(len(pool) - len(step.indices), len(pool))[:, None]
            places = own - (draws * np.minimum(own + 1, _REMEMBERED)).astype(np.int64)
        yield dataclasses.replace(step, partners=pool[places])
