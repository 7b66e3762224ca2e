"""`Custom`: hand one sample to the user's function, and take back what it made of it."""

import copy
import random
import sys
from typing import Any

import cv2
import numpy as np

from loader_client import ops
from loader_client.protocol.errors import LoaderError, printable
from loader_server import plugins
from loader_server.pipeline.plan import Arrays, Plan


def _seed_libraries(seed: int) -> None:
    """Libraries that a plugin calls draw from their global generators."""
    random.seed(seed)
    np.random.seed(seed)
    cv2.setRNGSeed(seed >> 1)
    if torch := sys.modules.get("torch"):
        # With the same seed, torch's Mersenne Twister would repeat numpy's numbers.
        torch.default_generator.manual_seed(seed ^ 0x9E3779B9)


def custom(op: ops.Custom, plan: Plan, active: np.ndarray) -> None:
    function, generator = plugins.LOADED[op.name], plan.generators()
    seeds = plan.uniform(1)[0] * 2.0**32
    channels = plan.channels

    def seeded_call(homes: Arrays, sample: int) -> Any:
        _seed_libraries(int(seeds[sample]))
        given = {key: home.copy() for key, home in homes.items()}
        return function(given, generator(sample), **copy.deepcopy(op.params))

    def call(canvas: np.ndarray, sample: int, arrays: Arrays) -> None:
        if not active[sample]:
            return
        homes = {key: array[sample, ...] for key, array in arrays.items()}
        homes["image"] = canvas[..., :channels]
        where = f"The plugin op {printable(op.name)}, on {plan.name_of(sample)},"
        had_torch = "torch" in sys.modules
        try:
            result = seeded_call(homes, sample)
            if not had_torch and "torch" in sys.modules:
                # The function imported torch itself, after the seeding.
                result = seeded_call(homes, sample)
        except (Exception, SystemExit) as error:
            raise LoaderError(f"{where} failed:\n{plugins.traceback_of(error)}") from None
        if not isinstance(result, dict) or result.keys() != homes.keys():
            raise LoaderError(f"{where} must return the sample, with its keys: {', '.join(homes)}.")
        for key, home in homes.items():
            value = np.asarray(result[key])
            exact = home.dtype == np.uint8
            if value.shape != home.shape or not np.can_cast(
                value.dtype, home.dtype, "no" if exact else "same_kind"
            ):
                raise LoaderError(
                    f"{where} returned {key} as {value.shape} {value.dtype}. It must stay "
                    f"{home.shape} {home.dtype}."
                )
            home[...] = value
        if channels == 1:
            canvas[..., 1:3] = canvas[..., :1]

    plan.canvas_steps.append(call)
