"""Seed all that a Python step may draw from, so that a sample repeats after a crash."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from loader_client.protocol import hashing
from loader_server.pipeline.operations.custom import seed_libraries


def _is_albumentations(item: object) -> bool:
    kinds = () if isinstance(item, type) else type(item).__mro__
    return any(
        kind.__module__.startswith("albumentations") and "set_random_state" in vars(kind)
        for kind in kinds
    )


class Generators:
    """The libraries' own, and those among the `objects` that the steps are made of."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._transforms = [each for each in objects if _is_albumentations(each)]
        # Albumentations gets one pair for all its transforms, so theirs need no seed.
        theirs = [value for each in self._transforms for value in vars(each).values()]
        theirs += [each.bit_generator for each in theirs if isinstance(each, np.random.Generator)]
        kinds = random.Random, np.random.BitGenerator, np.random.RandomState
        kinds += (sys.modules["torch"].Generator,)  # type: ignore[assignment]
        skipped = set(map(id, theirs))
        # numpy 1 pickles a Generator without its bit generator, so that is not among the objects.
        found = (x.bit_generator if isinstance(x, np.random.Generator) else x for x in objects)
        own = {id(each): each for each in found if isinstance(each, kinds)}
        self._own = [each for key, each in own.items() if key not in skipped]

    def adopt(self, transform: object) -> None:
        """An Albumentations transform that we have made ourselves."""
        self._transforms.append(transform)

    def seed(self, key: int) -> None:
        seed_libraries(key >> 32)
        for number, each in enumerate(self._own):
            seed = hashing.key(key, number)
            if isinstance(each, np.random.BitGenerator):
                each.state = type(each)(seed).state
            elif hasattr(each, "manual_seed"):
                each.manual_seed(seed)
            elif isinstance(each, random.Random):
                each.seed(seed)
            else:
                each.seed(np.random.SeedSequence(seed).generate_state(2))
        if self._transforms:
            pair = np.random.default_rng([key, 1]), random.Random(key)
            for each in self._transforms:
                each.set_random_state(*pair)
