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
        if not has_end:
            pool = np.concatenate([pool, step.indices])[-_REMEMBERED:]
        places = order.partner_draws(step.epoch, step.positions) * len(pool)
        yield dataclasses.replace(step, partners=pool[places.astype(np.int64)])
